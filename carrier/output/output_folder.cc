#include "carrier/output/output_folder.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>

#include "base/text.h"
#include "carrier/checkpoint/checkpoint_folder.h"
#include "carrier/output/metrics.h"
#include "carrier/output/model_folder.h"
#include "carrier/output/reporter.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

namespace fs = std::filesystem;

constexpr std::array kOwnFiles{kJobFile,     kMetricsFile, kModelFile, kOutputsFile,
                               kTimingsFile, kTraceFile,   kReportFile};
// These describe a run, so they must not stay beside another run's job.
constexpr std::array kAccounts{kMetricsFile, kTimingsFile, kTraceFile, kReportFile};
constexpr std::string_view kAside = ".replaced-";
// Tells a job.pbtxt that may be deleted from one that a person wrote.
constexpr std::string_view kJobMark = "# Written by Sortie";
constexpr std::string_view kVolumesOwn = "lost+found";  // a new volume counts as empty
constexpr std::string_view kTaken = "another run is writing to it";

[[noreturn]] void refuse(const std::string& folder, std::string_view cause) {
  throw InputError(about_file(
      folder, fmt::format("cannot be the output folder: {}. Choose another --out.", cause)));
}

std::string last_error() {
  return std::generic_category().message(errno);
}

bool is_there(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

std::vector<std::string> names_in(const std::string& folder, std::error_code& error) {
  std::vector<std::string> names;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  std::ranges::sort(names);
  return names;
}

// Checks the folder itself, or else the one that it would be made in.
void check_writable(const std::string& folder) {
  std::error_code error;
  if (fs::symlink_status(folder, error).type() == fs::file_type::none) {
    refuse(folder, error.message());
  }
  fs::path nearest = folder;
  while (!nearest.empty() && !is_there(nearest)) nearest = nearest.parent_path();
  if (nearest.empty()) nearest = ".";
  const std::string subject = nearest == folder ? "it" : printable(nearest.native());
  if (!fs::exists(nearest, error)) refuse(folder, subject + " is a link to nothing");
  if (!fs::is_directory(nearest, error)) refuse(folder, subject + " is a file");
  if (faccessat(AT_FDCWD, nearest.c_str(), W_OK | X_OK, AT_EACCESS) != 0) {
    const std::string cause = last_error();
    refuse(folder, fmt::format("{} is not writable ({})", subject, cause));
  }
}

bool was_moved_aside(std::string_view name, std::string_view original) {
  const std::string prefix = fmt::format("{}{}", original, kAside);
  return name.size() > prefix.size() && name.starts_with(prefix) &&
         name.find_first_not_of("0123456789", prefix.size()) == std::string_view::npos;
}

bool has_job_mark(const std::string& path) {
  try {
    return InputFile(path).head().starts_with(kJobMark);
  } catch (const InputError&) {
    return false;
  }
}

bool has_checkpoints(const fs::path& folder) {
  return !checkpoint_steps(folder / kCheckpointsFolder).empty();
}

// Other programs have a `checkpoints` and a metrics.jsonl too, so those names alone prove nothing.
bool is_of_a_run(const fs::path& folder) {
  std::error_code ignored;  // check_output_folder will say
  const std::vector<std::string> names = names_in(folder, ignored);
  const auto is_stored_job = [&](const std::string& name) {
    return name.starts_with(kJobFile) &&
           (StagedFile::target_of(name) == kJobFile || has_job_mark(folder / name));
  };
  // A kill may have come before the job was stored.
  const auto is_not_at_risk = [&](const std::string& name) {
    return name == kCheckpointsFolder || name == kVolumesOwn ||
           (name.starts_with(kMetricsFile) && fs::is_empty(folder / name, ignored));
  };
  return std::ranges::all_of(names, is_not_at_risk) || std::ranges::any_of(names, is_stored_job) ||
         has_checkpoints(folder);
}

}  // namespace

void check_output_folder(const std::string& folder, bool overwrite) {
  if (folder.empty()) return;
  check_writable(folder);
  if (!is_there(folder)) return;

  std::error_code error;
  std::vector<std::string> names = names_in(folder, error);
  if (error) refuse(folder, error.message());
  std::erase(names, kVolumesOwn);
  if (!overwrite && !names.empty()) {
    throw InputError(about_file(
        folder,
        fmt::format("the output folder is not empty: it has {}{}. Choose another --out, or "
                    "add {}--overwrite to replace an earlier run's files.",
                    quote(names[0]),
                    names.size() > 1 ? fmt::format(" and {} more", names.size() - 1) : "",
                    has_checkpoints(folder) ? "--resume to go on from its checkpoints, or " : "")));
  }
  for (const std::string& name : names) {
    const bool own = std::ranges::count(kOwnFiles, name) > 0 || is_model_file(name);
    if (own && fs::is_directory(fs::path(folder) / name, error)) {
      refuse(folder, fmt::format("it has a folder named {}", name));
    }
  }
}

bool may_reuse_folder(const std::string& folder, bool overwrite, bool resume) {
  if (!resume) return overwrite;
  if (folder.empty())
    throw InputError("--resume needs --out, the folder that has the checkpoints.");
  return overwrite || is_of_a_run(folder);
}

OutputFolder::OutputFolder(std::string path, bool overwrite)
    : path_(std::move(path)), overwrite_(overwrite) {
  check_writable(path_);
  std::error_code error;
  fs::create_directories(path_, error);
  if (error) refuse(path_, error.message());
  lock();
  check_output_folder(path_, overwrite);
}

void OutputFolder::begin(std::string_view job_text, int64_t steps_done) {
  StagedFile job(this->path(kJobFile));
  const std::string text =
      fmt::format("{}: the job, with all flags folded in.\n{}", kJobMark, job_text);
  job.file().write(0, std::as_bytes(std::span(text)));

  for (const std::string_view name : kAccounts) {
    if (overwrite_ && (steps_done == 0 || name != kMetricsFile)) move_aside(name);
  }
  open_metrics(steps_done);

  if (steps_done == 0 || !has_job_mark(this->path(kJobFile))) {
    const std::string earlier_job = move_aside(kJobFile);
    if (!earlier_job.empty() && !has_job_mark(earlier_job)) kept_job_ = earlier_job;
  }
  job.publish();
}

void OutputFolder::open_metrics(int64_t steps_done) {
  const std::string metrics = path(kMetricsFile);
  // O_EXCL also settles a race on a file system that has no locks.
  const int descriptor =
      open(metrics.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | (steps_done == 0 ? O_EXCL : 0), 0666);
  if (descriptor < 0) refuse(path_, errno == EEXIST ? std::string(kTaken) : last_error());
  metrics_ = File(descriptor, metrics);
  if (steps_done == 0) return;
  metrics_bytes_ = metrics_bytes_through(metrics, steps_done);
  if (ftruncate(descriptor, metrics_bytes_) != 0) refuse(path_, last_error());
}

std::string OutputFolder::path(std::string_view name) const {
  return fs::path(path_) / name;
}

void OutputFolder::append_metrics(std::string_view line) {
  try {
    metrics_.write(metrics_bytes_, std::as_bytes(std::span(line)));
  } catch (const RunError&) {
    std::error_code ignored;  // half a line would spoil the file for its readers
    fs::resize_file(metrics_.path(), metrics_bytes_, ignored);
    throw;
  }
  metrics_bytes_ += std::ssize(line);
}

void OutputFolder::conclude(std::string_view result, const std::vector<std::string>& inputs) {
  std::error_code ignored;  // a stale file that stays is no reason to fail a finished run
  const auto is_input = [&](const std::string& name) {
    return std::ranges::any_of(inputs, [&](const std::string& input) {
      return fs::equivalent(input, path(name), ignored);
    });
  };
  const auto remove_all = [&](const std::vector<std::string>& names) {
    for (const std::string& name : names) {
      if (!is_input(name)) fs::remove(path(name), ignored);
    }
  };
  std::vector<std::string> stale = names_in(path_, ignored);
  std::erase_if(stale, [&](const std::string& name) { return !is_stale(name, result); });

  // A model goes whole, config first: without its weights, that would load as fresh ones. It stays
  // whole if the job reads any of its weights.
  const auto is_read = [&](const std::string& name) {
    return is_weights_file(name) && is_input(name);
  };
  if (std::ranges::any_of(stale, is_weights_file)) {
    const std::vector<std::string> companions = companions_of_weights(path_);
    if (std::ranges::none_of(stale, is_read)) {
      remove_all(companions);
    } else if (!companions.empty()) {
      std::erase_if(stale, is_weights_file);
    }
  }
  remove_all(stale);
  lock_.close();
}

// The kernel drops the lock when the process dies, so a killed run leaves no claim behind.
void OutputFolder::lock() {
  const int descriptor = open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) refuse(path_, last_error());
  lock_ = File(descriptor, path_);
  if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) refuse(path_, kTaken);
}

// Returns the file's new path; empty if there is no such file.
std::string OutputFolder::move_aside(std::string_view name) const {
  const std::string original = path(name);
  if (!is_there(original)) return "";
  for (int number = 1;; ++number) {
    std::string aside = fmt::format("{}{}{}", original, kAside, number);
    if (is_there(aside)) continue;
    if (rename(original.c_str(), aside.c_str()) != 0) refuse(path_, last_error());
    return aside;
  }
}

bool OutputFolder::is_stale(const std::string& name, std::string_view result) const {
  if (is_weights_file(name)) return result != kModelFile;  // a new model replaces an earlier one
  if (name == kOutputsFile) return name != result;
  if (is_model_file(StagedFile::target_of(name))) return true;
  if (was_moved_aside(name, kJobFile)) return has_job_mark(path(name));
  const auto is_earlier = [&](std::string_view account) { return was_moved_aside(name, account); };
  return std::ranges::any_of(kAccounts, is_earlier) ||
         std::ranges::count(kOwnFiles, StagedFile::target_of(name)) > 0;
}

}  // namespace sortie
