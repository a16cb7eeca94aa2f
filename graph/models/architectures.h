// One file for each architecture; model.cc lists them by model_type.
#pragma once

#include "graph/models/model_config.h"
#include "graph/models/model_writer.h"

namespace sortie {

Program write_gpt2(const ModelConfig& config, ModelWriter& writer);

}  // namespace sortie
