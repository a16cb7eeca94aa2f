#pragma once

#include <cstddef>
#include <cstdint>
#include <fstream>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "carrier/output/weight_parts.h"
#include "runtime/io/weights_stream.h"
#include "runtime/io/weights_writer.h"
#include "sortie/job.pb.h"

namespace sortie {

// The weights, the config, or a file of the tokenizer or of generation.
bool is_model_file(std::string_view name);

// The config of the model in `folder`, and then the files that travel with its weights, relative to
// it. Empty if the folder has no model's config.
std::vector<std::string> companions_of_weights(const std::string& folder);

// A trained job's weights, and for a `model` all else that transformers needs to load them. It
// needs no running job, and changes none of the folder's files before it has all weights.
// Throws RunError.
class ModelFolder {
 public:
  struct Parameter {
    std::string name;
    Shape shape;
  };

  // Of the job it reads model.path, save_dtype and save_shard_bytes. It opens the model's files
  // now, so they may go away before save(). Throws InputError.
  ModelFolder(std::string folder, const Job& job, const std::vector<Parameter>& parameters);

  std::string weights_path() const { return weights_.path(); }

  // The folder must exist by now. Returns warnings.
  std::vector<std::string> save(const WeightSource& source);

 private:
  struct Source {
    std::string path;
    std::ifstream stream;
  };

  void open_sources(const std::string& model);
  std::vector<std::string> publish_model();
  void remove_earlier_files() const;

  std::string folder_;
  WeightsWriter weights_;
  bool in_place_ = false;                  // the folder is the model's own
  std::string config_;                     // empty for a program
  std::map<std::string, Source> sources_;  // by the name of the copy
};

// The same weights for a stream: one file, whatever save_shard_bytes says.
class ModelStream {
 public:
  // Of the job it reads save_dtype. Writes nothing yet, and throws InputError.
  ModelStream(std::ostream& out, const Job& job,
              const std::vector<ModelFolder::Parameter>& parameters);

  // Returns warnings. Throws RunError.
  std::vector<std::string> save(const WeightSource& source);

 private:
  WeightsStream weights_;
};

}  // namespace sortie
