#include "graph/models/model.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <filesystem>

#include "base/text.h"
#include "graph/loader/text_file.h"
#include "graph/models/architectures.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

struct Architecture {
  std::string_view model_type;
  std::string_view language_model;  // the class of transformers
  std::string_view headless;
  Program (*write)(const ModelConfig&, ModelWriter&);
};

constexpr std::array kArchitectures{
    Architecture{"gpt2", "GPT2LMHeadModel", "GPT2Model", write_gpt2},
    Architecture{"llama", "LlamaForCausalLM", "LlamaModel", write_llama},
};

const Architecture& find_architecture(const ModelConfig& config) {
  const std::string model_type = config.text("model_type", "");
  std::vector<std::string> known;
  for (const Architecture& architecture : kArchitectures) {
    if (architecture.model_type == model_type) return architecture;
    known.push_back(quote(architecture.model_type));
  }
  config.fail(
      "model_type",
      fmt::format("is {}, and Sortie can build only {}.",
                  model_type.empty() ? "missing" : quote(shortened(model_type)), join(known)));
}

// A classifier, say, shares its model_type with the language model.
void refuse_other_heads(const ModelConfig& config, const Architecture& architecture) {
  for (const std::string& key : config.items("architectures")) {
    const std::string name = config.text(key, "");
    // The first Llama files spell it "LLaMAForCausalLM".
    const auto is = [&](std::string_view known) {
      return std::ranges::equal(name, known, [](unsigned char a, unsigned char b) {
        return std::tolower(a) == std::tolower(b);
      });
    };
    if (is(architecture.language_model) || is(architecture.headless)) continue;
    config.fail("architectures",
                fmt::format("names {}, and Sortie can build only {}.", quote(shortened(name)),
                            quote(architecture.language_model)));
  }
}

}  // namespace

Program build_model(const ModelRequest& request) {
  const ModelConfig config(request.folder);
  const Architecture& architecture = find_architecture(config);
  refuse_other_heads(config, architecture);
  config.refuse_if_on("quantization_config", "quantized weights");
  if (request.sequence_length < 1 && request.generation == nullptr) {
    throw InputError(fmt::format("{}: a model needs a data.sequence_length of 1 or more, not {}.",
                                 printable(request.folder), request.sequence_length));
  }
  ModelWriter writer(request, config);
  return architecture.write(config, writer);
}

ModelLimits model_limits(const std::string& folder) {
  const ModelConfig config(folder);
  ModelWriter writer({.folder = folder, .sequence_length = 1}, config);
  find_architecture(config).write(config, writer);
  return writer.limits();
}

bool has_tokenizer(const std::string& folder) {
  constexpr std::array kFiles{"tokenizer.json", "tokenizer.model", "tokenizer_config.json",
                              "vocab.json",     "merges.txt",      "spiece.model"};
  return std::ranges::any_of(kFiles, [&](const char* name) {
    std::error_code error;
    return std::filesystem::exists(std::filesystem::path(folder) / name, error);
  });
}

}  // namespace sortie
