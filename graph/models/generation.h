#pragma once

#include <span>
#include <string>
#include <vector>

#include "graph/models/model.h"
#include "graph/source_map.h"

namespace sortie {

// A job's `generation`, checked against its model.
struct Decoding {
  Generation settings;  // with its defaults, and with ids for every prompt
  std::vector<int64_t> end_tokens;
  ModelLimits limits;
  std::string config_path;

  // Throws InputError unless the model can take `ids`. `name` is "prompt 2".
  void check_prompt(std::span<const int64_t> ids, const std::string& name) const;
  // How many tokens can follow a prompt. The last need not fit in the cache.
  int64_t room_after(int64_t prompt_length) const {
    return settings.max_length() - prompt_length + 1;
  }
};

// A sentence for each setting of the model's generation_config.json with which transformers would
// choose other tokens, even greedily. Throws InputError.
std::vector<std::string> ignored_generation_settings(const std::string& folder);

// Without prompts, the defaults leave room for those that a Generator is fed. Throws InputError.
Decoding read_decoding(const Job& job, const SourceMap& map);

}  // namespace sortie
