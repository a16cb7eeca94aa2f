#pragma once

#include <memory>
#include <string>

#include "carrier/job/prepare.h"
#include "sortie/messages.pb.h"

namespace sortie {

// A safetensors file put together from the ranks' pieces, in memory that does not grow with its
// size. Nothing appears at its path before publish(). Throws RunError that names the file.
class ResultFile {
 public:
  virtual ~ResultFile() = default;

  virtual void take(const wire::Result& piece) = 0;
  // Throws if a piece is missing.
  virtual void publish() = 0;
};

// Every fetch, with its rows in data order: by step, then replica, then arrival. Writes no file
// yet, and throws InputError for what cannot be saved. `plan` must outlive the result.
std::unique_ptr<ResultFile> make_outputs_file(const plan::Plan& plan, std::string path);

// Throws InputError unless they fit at `path`, if their rows are known before the job runs.
void check_room_for_outputs(const std::string& path, const PreparedJob& prepared);

}  // namespace sortie
