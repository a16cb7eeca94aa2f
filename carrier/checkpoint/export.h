#pragma once

#include <functional>
#include <string>

#include "sortie/job.pb.h"

namespace sortie {

struct ExportRequest {
  // A checkpoint, or an output folder or its checkpoints/, which stand for the newest sound one.
  std::string source;
  std::string out;
  bool overwrite = false;
  Job settings;  // its save_dtype and save_shard_bytes
};

// Writes a checkpoint's weights as a run writes its model, and returns the checkpoint's path.
// Throws InputError or RunError.
std::string export_checkpoint(const ExportRequest& request,
                              const std::function<void(const std::string&)>& warn);

}  // namespace sortie
