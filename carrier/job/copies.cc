#include "carrier/job/copies.h"

#include <fmt/core.h>

#include <map>

#include "carrier/control/meeting.h"
#include "carrier/job/data_watch.h"
#include "carrier/job/job_files.h"
#include "carrier/job/prepare.h"
#include "runtime/io/checksum.h"

namespace sortie {
namespace {

using Files = DataWatch::Files;

// Stands for the checksum of a file that is gone or has changed, which its readers will report.
constexpr std::string_view kUnknown = "????????????????";

// Equal on ranks that share the files. Huge ones also count as shared if they were copied with
// their times.
std::string outward_look(const Files& files) {
  int64_t bytes = 0;
  std::string kept_by_a_copy;
  std::string of_the_original;
  for (const WatchedFile* file : files) {
    const FileStamp& stamp = file->stamp();
    bytes += stamp.bytes;
    kept_by_a_copy += fmt::format("{} {} ", stamp.bytes, stamp.modified_ns);
    of_the_original += fmt::format("{} {} ", stamp.inode, stamp.status_changed_ns);
  }
  return checksum_of(kept_by_a_copy + (bytes > kMostAwaitedBytes ? "" : of_the_original));
}

// The first rank with each copy reads it, if there are several.
bool is_chosen_to_read(const Files& files, Meeting& meeting) {
  const std::vector<std::string> looks = meeting.gather(outward_look(files));
  std::map<std::string, int> first;
  for (int rank = 0; rank < std::ssize(looks); ++rank) first.emplace(looks[rank], rank);
  const auto order = [&](int rank) { return first.size() > 1 && first[looks[rank]] == rank; };
  return !meeting.scatter([&](int rank) { return order(rank) ? "read" : ""; }).empty();
}

void compare(const Files& files, Meeting& meeting) {
  std::string own;
  if (is_chosen_to_read(files, meeting)) {
    for (WatchedFile* file : files) {
      const std::string checksum = file->read_checksum([&] { meeting.working(); });
      own += checksum.empty() ? kUnknown : checksum;
    }
  }
  const std::vector<std::string> all = meeting.gather(own);
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank].size() != own.size()) continue;
    for (size_t at = 0; at < own.size(); at += kUnknown.size()) {
      const std::string ours = own.substr(at, kUnknown.size());
      const std::string theirs = all[rank].substr(at, kUnknown.size());
      if (ours == theirs || ours == kUnknown || theirs == kUnknown) continue;
      throw InputError(about_file(
          files[at / kUnknown.size()]->path(),
          fmt::format("rank {} has a copy of this file that differs from rank 0's. Copy it again.",
                      rank)));
    }
  }
}

}  // namespace

void compare_copies(const PreparedJob& prepared, Meeting& meeting) {
  if (prepared.watch) compare(prepared.watch->all(), meeting);
  std::deque<WatchedFile> opened;
  Files weights;
  for (const std::string& path : weight_files_of(prepared.job)) {
    weights.push_back(&opened.emplace_back(path, /*keep_open=*/false));
  }
  compare(weights, meeting);
  meeting.barrier();
}

}  // namespace sortie
