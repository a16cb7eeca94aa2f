#include "drivers/train/data_record.h"

#include <fmt/core.h>

#include "base/text.h"

namespace sortie {
namespace {

checkpoint::DataFile record_of(const WatchedFile& file) {
  checkpoint::DataFile record;
  record.set_path(file.path());
  record.set_checksum(file.checksum());
  record.set_bytes(file.stamp().bytes);
  record.set_modified_ns(file.stamp().modified_ns);
  record.set_status_changed_ns(file.stamp().status_changed_ns);
  record.set_inode(file.stamp().inode);
  return record;
}

FileStamp recorded_stamp(const checkpoint::DataFile& record) {
  return {record.bytes(), record.modified_ns(), record.status_changed_ns(), record.inode()};
}

// Completes "FILE ...", or is empty.
std::string difference(const checkpoint::DataFile& was, WatchedFile& file) {
  if (was.bytes() != file.stamp().bytes) {
    return fmt::format("had {} and now has {}", counted(was.bytes(), "byte"), file.stamp().bytes);
  }
  if (recorded_stamp(was) == file.stamp() && file.checksum().empty()) {
    file.set_checksum(was.checksum());
    return "";
  }
  std::string checksum = was.checksum();
  if (checksum.empty()) {
    // The run was saved before it had read the file to its end.
    if (was.modified_ns() == file.stamp().modified_ns) return "";
    WatchedFile original(was.path(), /*keep_open=*/false);
    if (original.stamp() == recorded_stamp(was)) checksum = original.read_checksum([] {});
  }
  if (checksum.empty()) {
    constexpr int64_t kSecond = 1'000'000'000;
    return fmt::format(
        "has another time of modification, and the checkpoint has no checksum of it (if it is the "
        "same, `touch -d @{}.{:09}` says so)",
        was.modified_ns() / kSecond, was.modified_ns() % kSecond);
  }
  return file.read_checksum([] {}) == checksum ? "" : "has other contents than at the checkpoint";
}

}  // namespace

void record_data_files(const DataWatch& watch, checkpoint::Manifest& manifest) {
  manifest.clear_training_files();
  manifest.clear_validation_files();
  for (const WatchedFile* file : watch.training()) {
    *manifest.add_training_files() = record_of(*file);
  }
  for (const WatchedFile* file : watch.validation()) {
    *manifest.add_validation_files() = record_of(*file);
  }
}

std::string difference_in_files(
    const google::protobuf::RepeatedPtrField<checkpoint::DataFile>& recorded,
    const DataWatch::Files& files) {
  for (int i = 0; i < std::max<int64_t>(recorded.size(), std::ssize(files)); ++i) {
    if (i == recorded.size()) return printable(files[i]->path()) + " is new";
    if (i == std::ssize(files)) return printable(recorded[i].path()) + " is left out";
    const std::string found = difference(recorded[i], *files[i]);
    if (!found.empty()) return printable(files[i]->path()) + ' ' + found;
  }
  return "";
}

}  // namespace sortie
