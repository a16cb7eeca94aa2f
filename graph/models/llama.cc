// Llama, with the names, layouts and defaults of transformers' LlamaForCausalLM.
#include <fmt/core.h>

#include "base/text.h"
#include "graph/load/text_file.h"
#include "graph/models/architectures.h"

namespace sortie {
namespace {

constexpr double kLargestSetting = 1e30;

struct LlamaSettings {
  int64_t vocabulary = 0;
  int64_t width = 0;
  int64_t inner = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  double epsilon = 0;
  double deviation = 0;
  double attention_dropout = 0;
  bool attention_bias = false;
  bool mlp_bias = false;
  bool tied = false;
  Attributes embedding;
  Attributes rope;
};

// Old files have `rope_theta` at the top and the scaling in `rope_scaling`; new ones have both in
// `rope_parameters`. Where a file mixes them, this reads it as transformers does.
class RopeReader {
 public:
  explicit RopeReader(const ModelConfig& config) : config_(config) {
    for (const std::string group : {"rope_parameters", "rope_scaling"}) {
      if (config.has_object(group)) group_ = group + ".";
    }
  }

  Attributes read(int64_t head_size, int64_t context) const {
    const std::string partial = inside_or_top("partial_rotary_factor");
    if (config_.is_set(partial) && config_.number(partial, 1, kLargestSetting) != 1) {
      config_.fail(partial, "is not 1, and Sortie rotates only whole heads.");
    }
    const std::string theta = inside_or_top("rope_theta");
    Attributes rope{{"head_dim", head_size},
                    {"theta", config_.is_set(theta) ? positive(theta) : 10'000.0}};

    const std::string key = config_.aliased(group_ + "type", group_ + "rope_type");
    const std::string type = config_.text(key, "default");
    if (type != "default" && type != "linear" && type != "llama3") {
      config_.fail(key, fmt::format(R"(is {}, and Sortie has only "default", "linear" and )"
                                    R"("llama3".)",
                                    quote(shortened(type))));
    }
    if (type != "default") rope.set("factor", positive(group_ + "factor"));
    if (type == "llama3") add_bands(rope, context);
    return rope;
  }

 private:
  void add_bands(Attributes& rope, int64_t context) const {
    const double low = positive(group_ + "low_freq_factor");
    const double high = positive(group_ + "high_freq_factor");
    if (high <= low) {
      config_.fail(group_ + "high_freq_factor",
                   fmt::format(R"(is {}, and must be above "low_freq_factor", {}.)", high, low));
    }
    const std::string original = "original_max_position_embeddings";
    rope.set("low_freq_factor", low);
    rope.set("high_freq_factor", high);
    rope.set("original_positions",
             config_.size(config_.aliased(group_ + original, original), context, kWidest));
  }

  std::string inside_or_top(const std::string& key) const {
    return config_.aliased(key, group_ + key);
  }

  double positive(const std::string& key) const {
    if (!config_.is_set(key)) config_.fail(key, "is missing, and this kind of scaling needs it.");
    const double value = config_.number(key, 0, kLargestSetting);
    if (value == 0) config_.fail(key, "must be above 0.");
    return value;
  }

  const ModelConfig& config_;
  std::string group_ = "rope_parameters.";
};

void refuse_unsupported(const ModelConfig& config) {
  const std::string activation = config.text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") {
    config.fail("hidden_act", fmt::format(R"(is {}, and Sortie's Llama has only "silu".)",
                                          quote(shortened(activation))));
  }
  config.refuse_if_on("rope_interleaved", "RoPE that pairs neighbouring elements");
}

void read_heads(const ModelConfig& config, LlamaSettings& settings) {
  const auto size_or = [&](const std::string& key, int64_t fallback) {
    return config.is_set(key) ? config.size(key, 0, kWidest) : fallback;
  };
  const std::string heads = "num_attention_heads";
  settings.heads = config.size(heads, 32, kWidest);
  if (!config.is_set("head_dim") && settings.width % settings.heads != 0) {
    config.fail(heads, fmt::format(R"(is {}, which does not divide "hidden_size", {}.)",
                                   settings.heads, settings.width));
  }
  settings.head_size = size_or("head_dim", settings.width / settings.heads);
  if (settings.head_size % 2 != 0 || settings.heads * settings.head_size > kWidest) {
    config.fail(config.is_set("head_dim") ? "head_dim" : heads,
                fmt::format("gives {} of {}. RoPE needs an even size, and all heads together may "
                            "have {} elements.",
                            counted(settings.heads, "head"), counted(settings.head_size, "element"),
                            kWidest));
  }
  settings.kv_heads = size_or("num_key_value_heads", settings.heads);
  if (settings.heads % settings.kv_heads != 0) {
    config.fail("num_key_value_heads",
                fmt::format("is {}, which does not divide {}, {}.", settings.kv_heads, quote(heads),
                            settings.heads));
  }
}

LlamaSettings read_llama_settings(const ModelConfig& config, ModelWriter& writer) {
  refuse_unsupported(config);
  LlamaSettings settings{
      .vocabulary = config.size("vocab_size", 32000, kWidest),
      .width = config.size("hidden_size", 4096, kWidest),
      .inner = config.size("intermediate_size", 11008, kWidest),
      .layers = config.size("num_hidden_layers", 32, kMostLayers),
      .epsilon = config.number("rms_norm_eps", 1e-6, 1),
      .deviation = config.number("initializer_range", 0.02, 1e3),
      .attention_dropout =
          config.is_set("attention_dropout") ? config.number("attention_dropout", 0, 1) : 0,
      .attention_bias = config.flag("attention_bias", false),
      .mlp_bias = config.flag("mlp_bias", false),
      .tied = config.flag("tie_word_embeddings", false),
  };
  read_heads(config, settings);
  settings.rope =
      RopeReader(config).read(settings.head_size, writer.context("max_position_embeddings", 2048));
  if (config.is_set("pad_token_id")) {
    // As in torch.nn.Embedding, a negative one counts from the end.
    const int64_t pad =
        config.integer("pad_token_id", 0, -settings.vocabulary, settings.vocabulary - 1);
    settings.embedding.set("padding_index", pad < 0 ? pad + settings.vocabulary : pad);
  }
  return settings;
}

class Llama {
 public:
  Llama(const ModelConfig& config, ModelWriter& writer)
      : settings_(read_llama_settings(config, writer)),
        writer_(writer),
        prefix_(writer.prefix("model.")) {}

  Program write() {
    const std::string table =
        token_table(writer_.input_table_name(prefix_ + "embed_tokens.weight", settings_.tied));
    writer_.task("embed");
    std::string hidden =
        writer_.op("embedding", {ModelWriter::kIds, table}, "embed_tokens", settings_.embedding);
    for (int64_t layer = 0; layer < settings_.layers; ++layer) {
      const std::string block = fmt::format("layers.{}", layer);
      hidden = mlp(block, attention(block, hidden));
    }
    writer_.task("head");
    hidden = norm("norm", hidden);
    // Old files store RoPE's frequencies, and some store a tied table under both names.
    return writer_.finish(hidden, settings_.tied ? table : token_table(ModelWriter::kOutputTable),
                          [](std::string_view name) {
                            return name.ends_with("rotary_emb.inv_freq") ||
                                   name == ModelWriter::kOutputTable;
                          });
  }

 private:
  std::string token_table(const std::string& name) {
    return writer_.param(name, {settings_.vocabulary, settings_.width},
                         normal_init(settings_.deviation), {.axis = 0});
  }

  std::string attention(const std::string& block, const std::string& input) {
    const std::string task = block + ".self_attn";
    writer_.task(task);
    const int64_t unit = settings_.head_size;
    const bool bias = settings_.attention_bias;
    const std::string x = norm(block + ".input_layernorm", input);
    std::string q = widen(task + ".q_proj", x, settings_.heads * unit, unit, bias);
    std::string k = widen(task + ".k_proj", x, settings_.kv_heads * unit, unit, bias);
    const std::string v = widen(task + ".v_proj", x, settings_.kv_heads * unit, unit, bias);
    const std::string positions = writer_.positions(task + ".position_ids");
    q = writer_.op("rope", {q, positions}, task + ".q", settings_.rope);
    k = writer_.op("rope", {k, positions}, task + ".k", settings_.rope);

    Attributes attributes{{"heads", settings_.heads}, {"kv_heads", settings_.kv_heads}};
    if (settings_.attention_dropout > 0) attributes.set("dropout", settings_.attention_dropout);
    const std::string context = writer_.attention({q, k, v}, task + ".context", attributes);
    return residual(task, input,
                    narrow(task + ".o_proj", context, settings_.heads * unit, unit, bias));
  }

  std::string mlp(const std::string& block, const std::string& input) {
    const std::string task = block + ".mlp";
    writer_.task(task);
    const bool bias = settings_.mlp_bias;
    std::string x = norm(block + ".post_attention_layernorm", input);
    const std::string gate = widen(task + ".gate_proj", x, settings_.inner, 1, bias);
    const std::string up = widen(task + ".up_proj", x, settings_.inner, 1, bias);
    x = writer_.op("swiglu", {gate, up}, task + ".act");
    return residual(task, input, narrow(task + ".down_proj", x, settings_.inner, 1, bias));
  }

  std::string norm(const std::string& module, const std::string& x) {
    const std::string gain =
        writer_.param(prefix_ + module + ".weight", {settings_.width}, constant_init(1));
    return writer_.op("rms_norm", {x, gain}, module, {{"eps", settings_.epsilon}});
  }

  // Each mp rank computes some of the outputs.
  std::string widen(const std::string& module, const std::string& x, int64_t outputs, int64_t unit,
                    bool bias) {
    return linear(module, x, {outputs, settings_.width}, {0, 1, unit}, bias);
  }

  // Each mp rank takes some of the inputs.
  std::string narrow(const std::string& module, const std::string& x, int64_t inputs, int64_t unit,
                     bool bias) {
    return linear(module, x, {settings_.width, inputs}, {1, 1, unit}, bias);
  }

  std::string linear(const std::string& module, const std::string& x, const Shape& shape,
                     const Split& split, bool bias) {
    const std::string name = prefix_ + module;
    std::vector<std::string> inputs{
        x, writer_.param(name + ".weight", shape, normal_init(settings_.deviation), split)};
    if (bias) {
      inputs.push_back(writer_.param(name + ".bias", {shape[0]}, constant_init(0),
                                     split.axis == 0 ? split : Split{}));
    }
    return writer_.op("linear", inputs, module);
  }

  std::string residual(const std::string& task, const std::string& input, const std::string& x) {
    return writer_.op("add", {input, x}, task + ".out");
  }

  LlamaSettings settings_;
  ModelWriter& writer_;
  std::string prefix_;
};

}  // namespace

Program write_llama(const ModelConfig& config, ModelWriter& writer) {
  return Llama(config, writer).write();
}

}  // namespace sortie
