#pragma once

#include <memory>
#include <string>
#include <vector>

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
  virtual std::vector<std::string> warnings() const { return {}; }  // of publish()
};

// These write no file yet, and throw InputError for what cannot be saved. `plan` must
// outlive the result.

// Every parameter whole, from its shards, in a ModelFolder.
std::unique_ptr<ResultFile> make_model_file(const plan::Plan& plan, const Job& job,
                                            std::string folder);
// Every fetch, with its rows in data order: by step, then replica, then arrival.
std::unique_ptr<ResultFile> make_outputs_file(const plan::Plan& plan, std::string path);

}  // namespace sortie
