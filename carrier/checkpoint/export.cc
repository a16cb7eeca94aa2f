#include "carrier/checkpoint/export.h"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>

#include "base/temporary_folder.h"
#include "base/text.h"
#include "carrier/checkpoint/checkpoint_folder.h"
#include "carrier/checkpoint/stored_checkpoint.h"
#include "carrier/output/model_folder.h"
#include "carrier/output/output_folder.h"
#include "carrier/output/reporter.h"
#include "graph/loader/text_file.h"

namespace sortie {
namespace {

namespace fs = std::filesystem;
using Warn = std::function<void(const std::string&)>;

constexpr int64_t kChunkElements = 1 << 18;

// Newest first.
std::vector<std::string> candidates_in(const fs::path& source) {
  std::error_code error;
  if (!fs::exists(source, error)) throw InputError(about_file(source.native(), "no such folder."));
  if (source.filename() == kManifestFile) return {fs::absolute(source).parent_path()};
  std::vector<std::string> paths;
  for (const fs::path& folder : {source, source / kCheckpointsFolder}) {
    for (const int64_t step : checkpoint_steps(folder))
      paths.push_back(checkpoint_path(folder, step));
  }
  if (!paths.empty()) return paths;
  if (fs::exists(source / kManifestFile, error)) return {source};
  throw InputError(
      about_file(source.native(),
                 fmt::format("this has no {}, and no checkpoints in it. Name an output folder "
                             "of a run with --checkpoint-every, or a checkpoint in one.",
                             kManifestFile)));
}

// The tokenizer comes from the model's folder, unless that has gone or become another model's.
bool is_still_there(const checkpoint::ModelFolder& model) try {
  const std::string path = fs::path(model.path()) / "config.json";
  return decode_text(read_small_file(path, "config"), path) == model.config();
} catch (const InputError&) {
  return false;
}

void export_one(const std::string& path, const ExportRequest& request, const Warn& warn) {
  StoredCheckpoint stored(path);
  stored.verify(1, 0, [] {});
  const checkpoint::Manifest& manifest = stored.manifest();

  Job job = request.settings;
  std::optional<TemporaryFolder> stand_in;
  if (manifest.has_model()) {
    if (!is_still_there(manifest.model())) {
      stand_in.emplace().write("config.json", manifest.model().config());
    }
    job.mutable_model()->set_path(stand_in ? stand_in->path() : manifest.model().path());
  }
  std::vector<ModelFolder::Parameter> parameters;
  for (const checkpoint::Parameter& parameter : manifest.parameters()) {
    parameters.push_back({parameter.name(), shape_from(parameter.shape())});
  }
  ModelFolder model(request.out, job, parameters);
  std::error_code ignored;  // the first file's own error will say more
  fs::create_directories(request.out, ignored);

  std::vector<float> buffer(kChunkElements);
  for (int index = 0; index < std::ssize(parameters); ++index) {
    const int64_t elements = parameters[index].shape.elements();
    for (int64_t first = 0; first < elements; first += kChunkElements) {
      const Range chunk{first, std::min(kChunkElements, elements - first)};
      stored.read(parameters[index].name, kWeightSlot, Placement::of(chunk), buffer.data());
      model.write(index, first, std::as_bytes(std::span(buffer).first(chunk.size)));
    }
  }
  std::ranges::for_each(model.publish(), warn);
  if (!stand_in) return;
  warn(fmt::format("the model in {} is gone or has changed, so no tokenizer is copied from it.",
                   printable(manifest.model().path())));
}

}  // namespace

std::string export_checkpoint(const ExportRequest& request, const Warn& warn) {
  const std::vector<std::string> candidates = candidates_in(request.source);
  check_output_folder(request.out, request.overwrite);
  for (size_t tried = 0;; ++tried) {
    try {
      export_one(candidates[tried], request, warn);
      return candidates[tried];
    } catch (const DamagedCheckpoint& damage) {
      if (tried + 1 == candidates.size()) throw;
      warn(
          fmt::format("a checkpoint is damaged, so the one before it is tried: {}", damage.what()));
    }
  }
}

}  // namespace sortie
