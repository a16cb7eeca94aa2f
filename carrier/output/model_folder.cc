#include "carrier/output/model_folder.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <deque>
#include <filesystem>
#include <functional>
#include <limits>

#include "base/text.h"
#include "graph/models/model_config.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kUsualShardBytes = 5'000'000'000;
constexpr int64_t kCopyBytes = 256 << 10;

constexpr std::string_view kConfig = "config.json";
constexpr std::string_view kTemplates = "additional_chat_templates";
constexpr std::array<std::string_view, 12> kCarried{
    "added_tokens.json", "chat_template.jinja",     "chat_template.json", "generation_config.json",
    "merges.txt",        "special_tokens_map.json", "spiece.model",       "tokenizer.json",
    "tokenizer.model",   "tokenizer_config.json",   "vocab.json",         "vocab.txt"};

struct SavedType {
  DType dtype;
  const char* in_config;
};

SavedType saved_type(const Job& job) {
  if (job.save_dtype() == "bf16") return {DType::kBF16, "bfloat16"};
  if (job.save_dtype() == "f16") return {DType::kF16, "float16"};
  return {DType::kF32, "float32"};
}

// A program's readers expect model.safetensors, whatever its size.
int64_t shard_bytes(const Job& job) {
  if (job.has_save_shard_bytes()) return job.save_shard_bytes();
  return job.has_model() ? kUsualShardBytes : std::numeric_limits<int64_t>::max();
}

std::vector<WeightsWriter::Entry> entries_of(const std::vector<ModelFolder::Parameter>& parameters,
                                             DType dtype) {
  std::vector<WeightsWriter::Entry> entries;
  entries.reserve(parameters.size());
  for (const auto& [name, shape] : parameters) entries.push_back({name, {dtype, shape}});
  return entries;
}

bool is_there(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

// The files of a folder that travel with its weights unchanged, relative to it.
std::vector<std::string> carried_files(const fs::path& folder) {
  std::vector<std::string> names;
  for (const std::string_view name : kCarried) {
    if (is_there(folder / name)) names.emplace_back(name);
  }
  std::error_code error;
  for (fs::directory_iterator entry(folder / kTemplates, error), end; entry != end;
       entry.increment(error)) {
    if (entry->path().extension() == ".jinja")
      names.push_back(kTemplates / entry->path().filename());
  }
  return names;
}

void copy_all(std::istream& from, const std::string& path, const File& to) {
  std::vector<char> buffer(kCopyBytes);
  for (int64_t offset = 0; from.read(buffer.data(), kCopyBytes).gcount() > 0;
       offset += from.gcount()) {
    to.write(offset, std::as_bytes(std::span(buffer).first(from.gcount())));
  }
  if (from.bad()) throw RunError(about_file(path, "cannot read it, to save it with the weights."));
}

// Returns the new path.
std::string set_aside(const std::string& path) {
  for (int number = 1;; ++number) {
    std::string aside = fmt::format("{}.replaced-{}", path, number);
    if (is_there(aside)) continue;
    std::error_code error;
    fs::rename(path, aside, error);
    if (error) throw RunError(about_file(path, "cannot move it aside: " + error.message() + "."));
    return aside;
  }
}

std::vector<std::string> with_overflows(std::vector<std::string> warnings,
                                        const std::vector<std::string>& parameters) {
  for (const std::string& name : parameters) {
    warnings.push_back(fmt::format(
        "parameter {} has values beyond the range of save_dtype, and they are saved as infinite. "
        "bf16 and f32 reach further than f16.",
        quote(name)));
  }
  return warnings;
}

}  // namespace

bool is_model_file(std::string_view name) {
  return is_weights_file(name) || name == kConfig || std::ranges::count(kCarried, name) > 0;
}

std::vector<std::string> companions_of_weights(const std::string& folder) {
  try {
    if (!ModelConfig(folder).is_set("model_type")) return {};
  } catch (const InputError&) {
    return {};
  }
  std::vector<std::string> names = carried_files(folder);
  names.emplace(names.begin(), kConfig);
  return names;
}

ModelFolder::ModelFolder(std::string folder, const Job& job,
                         const std::vector<Parameter>& parameters)
    : folder_(std::move(folder)),
      weights_(folder_, entries_of(parameters, saved_type(job).dtype), shard_bytes(job)) {
  if (!job.has_model()) return;
  config_ = config_with_dtype(job.model().path(), saved_type(job).in_config);
  std::error_code error;
  in_place_ = fs::equivalent(job.model().path(), folder_, error);
  if (!in_place_) open_sources(job.model().path());
}

void ModelFolder::open_sources(const std::string& model) {
  for (const std::string& name : carried_files(model)) {
    Source& source = sources_[name];
    source.path = fs::path(model) / name;
    const auto refuse = [&](std::string_view cause) {
      return InputError(about_file(
          source.path,
          fmt::format(
              "this should be saved with the weights, but {}. Fetch it again, or remove it.",
              cause)));
    };
    std::error_code error;
    if (!fs::exists(source.path, error)) throw refuse("it is a link to nothing");
    if (!fs::is_regular_file(source.path, error)) throw refuse("it is not a regular file");
    source.stream.open(source.path, std::ios::binary);
    if (!source.stream) throw refuse("cannot be read: " + std::generic_category().message(errno));
  }
}

std::vector<std::string> ModelFolder::save(const WeightSource& source) {
  source(std::bind_front(&WeightsWriter::write, &weights_));
  std::vector<std::string> warnings;
  if (config_.empty()) {
    weights_.publish();
  } else {
    warnings = publish_model();
  }
  return with_overflows(std::move(warnings), weights_.overflowed());
}

std::vector<std::string> ModelFolder::publish_model() {
  const fs::path folder = folder_;
  std::deque<StagedFile> staged;
  staged.emplace_back(folder / kConfig).file().write(0, std::as_bytes(std::span(config_)));
  for (auto& [name, source] : sources_) {
    std::error_code ignored;  // the file's own error will say more
    fs::create_directories((folder / name).parent_path(), ignored);
    copy_all(source.stream, source.path, staged.emplace_back(folder / name).file());
  }
  for (const StagedFile& file : staged) file.file().sync();

  // Files beside earlier weights belong to those. In any other folder they are the user's.
  const bool replacing =
      in_place_ || is_there(folder / kWholeWeightsFile) || is_there(folder / kWeightsIndexFile);
  weights_.publish();
  std::vector<std::string> warnings;
  for (StagedFile& file : staged) {
    if (const std::string& path = file.file().path(); !replacing && is_there(path)) {
      warnings.push_back(fmt::format("the folder's own {} is kept as {}.",
                                     fs::path(path).filename().native(), set_aside(path)));
    }
    file.publish();
  }
  if (replacing && !in_place_) remove_earlier_files();
  return warnings;
}

// Another model's tokenizer would load without a word.
void ModelFolder::remove_earlier_files() const {
  for (const std::string& name : carried_files(folder_)) {
    std::error_code ignored;  // the weights are saved, so the run has not failed
    if (!sources_.contains(name)) fs::remove(fs::path(folder_) / name, ignored);
  }
}

ModelStream::ModelStream(std::ostream& out, const Job& job,
                         const std::vector<ModelFolder::Parameter>& parameters)
    : weights_(out, entries_of(parameters, saved_type(job).dtype)) {}

std::vector<std::string> ModelStream::save(const WeightSource& source) {
  source(std::bind_front(&WeightsStream::write, &weights_));
  weights_.finish();
  return with_overflows({}, weights_.overflowed());
}

}  // namespace sortie
