#pragma once

#include <memory>
#include <string>

#include "sortie/messages.pb.h"
#include "sortie/plan.pb.h"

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

// These touch no file yet, and throw InputError for a name that cannot be saved. `plan` must
// outlive the result.

// Every parameter whole, from its shards.
std::unique_ptr<ResultFile> make_model_file(const plan::Plan& plan, std::string path);
// Every fetch, with its rows in data order: by step, then replica, then arrival.
std::unique_ptr<ResultFile> make_outputs_file(const plan::Plan& plan, std::string path);

}  // namespace sortie
