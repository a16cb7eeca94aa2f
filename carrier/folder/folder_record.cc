#include "carrier/folder/folder_record.h"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>

#include "carrier/folder/json_file.h"
#include "carrier/folder/model_folder.h"
#include "carrier/folder/output_folder.h"
#include "carrier/job/job_files.h"
#include "graph/load/job_loader.h"
#include "runtime/io/folder.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

namespace fs = std::filesystem;

constexpr int kRecordVersion = 1;
static_assert(kRecordVersion == kTimingsVersion, "read_json_file() knows one version");

record::Folder record_from_job(const fs::path& folder, const Job& job) {
  std::vector<std::string> names = names_in_folder(folder);
  std::erase_if(names, [&](const std::string& name) {
    return job.has_optimizer() ? !is_weights_file(name) : name != kOutputsFile;
  });
  const fs::path model = job.model().path();
  std::error_code error;
  if (job.has_optimizer() && job.has_model() && !fs::equivalent(model, folder, error)) {
    for (const std::string& name : companions_of_weights(folder)) {
      if (name == kConfigFile || is_there(model / name)) names.push_back(name);
    }
  }
  record::Folder record;
  for (const std::string& name : names) {
    if (!fs::is_regular_file(folder / name, error)) continue;
    (*record.mutable_files())[name] = digest_of_file(folder / name);
  }
  return record;
}

bool leaves_folder(const fs::path& name) {
  return name.is_absolute() || std::count(name.begin(), name.end(), "..") > 0;
}

}  // namespace

bool has_job_mark(const std::string& path) try {
  return InputFile(path).head().starts_with(kJobMark);
} catch (const InputError&) {
  return false;
}

std::optional<Job> stored_job(const std::string& folder) try {
  const std::string path = fs::path(folder) / kJobFile;
  if (!has_job_mark(path)) return std::nullopt;
  return read_job(path).job;
} catch (const InputError&) {
  return std::nullopt;
}

record::Folder read_record(const std::string& folder) {
  const std::string path = fs::path(folder) / kRecordFile;
  if (!is_there(path)) {
    const std::optional<Job> job = stored_job(folder);
    return job ? record_from_job(folder, *job) : record::Folder();
  }
  record::Folder record;
  const auto damaged = [&] {
    return InputError(about_file(
        path, "this record of what Sortie wrote is damaged. Remove it, or choose another --out."));
  };
  try {
    read_json_file(path, record, /*ignore_unknown=*/true);
  } catch (const InputError&) {
    throw damaged();
  }
  const auto is_outside = [](const auto& file) { return leaves_folder(file.first); };
  if (std::any_of(record.files().begin(), record.files().end(), is_outside) ||
      std::ranges::any_of(record.obsolete(), leaves_folder)) {
    throw damaged();
  }
  return record;
}

void write_record(const std::string& folder, record::Folder record) {
  record.set_version(kRecordVersion);
  write_json_file(fs::path(folder) / kRecordFile, record);
}

std::string digest_of_file(const std::string& path) {
  return digest_of_files({&path, 1});
}

bool is_as_written(const record::Folder& record, const std::string& folder,
                   const std::string& name) try {
  const auto known = record.files().find(name);
  return known != record.files().end() && known->second == digest_of_file(fs::path(folder) / name);
} catch (const InputError&) {
  return false;
}

}  // namespace sortie
