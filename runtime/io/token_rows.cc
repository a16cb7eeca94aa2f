#include "runtime/io/token_rows.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/text.h"
#include "base/text_decoding.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

constexpr int64_t kScanBytes = 64 << 10;

// In the order of RowMark.
constexpr std::array kMarkNames{"labels", "attention_mask", "position_ids", "completion_mask",
                                "assistant_masks"};

bool is_flag(int64_t value) {
  return value == 0 || value == 1;
}

bool is_ignored(int64_t label) {
  return label == kIgnoredLabel;
}

std::string advice_on(const std::string& name) {
  if (name == "token_type_ids") return " Its models have no token types, so leave it out.";
  // Some trainers align it with the ids, and others with the ids that follow them.
  if (name == "loss_mask") return R"( Set "labels" to -100 at the tokens that do not count.)";
  return " Rename it, or leave it out." + suggest(name, {kMarkNames.begin(), kMarkNames.end()});
}

}  // namespace

RowMark mark_named(const InputFile& file, const std::string& name) {
  const auto* found = std::ranges::find(kMarkNames, name);
  if (found != kMarkNames.end()) return static_cast<RowMark>(found - kMarkNames.begin());
  throw InputError(about_file(file.path(), fmt::format("Sortie cannot honour tensor {}.{}",
                                                       quote(shortened(name)), advice_on(name))));
}

void RowTargets::prepare(const RowMarks& marks, int64_t length) {
  while (readers_.size() < marks.size()) readers_.emplace_back(kScanBytes);
  if (!marks.empty() && length > std::ssize(values_)) values_.resize(length);
}

std::string_view RowTargets::make(const InputFile& file, const RowMarks& marks, int64_t row,
                                  std::span<int64_t> labels) {
  const int64_t length = std::ssize(labels);
  const auto find = [&](RowMark mark) { return std::ranges::find(marks, mark, &StoredMark::mark); };
  const auto read = [&](RowMark mark) -> std::span<const int64_t> {
    const auto found = find(mark);
    if (found == marks.end()) return {};
    readers_[found - marks.begin()].read(file, found->array, {row * length, length}, DType::kI64,
                                         reinterpret_cast<std::byte*>(values_.data()));
    return std::span(values_).first(length);
  };

  // Causal attention hides padding only if it comes after every token.
  const std::span attended = read(RowMark::kAttention);
  if (!std::ranges::all_of(attended, is_flag)) {
    return "its attention_mask has values other than 0 and 1. If they number packed samples, give "
           "each sample a row of its own: these would attend to each other.";
  }
  if (!std::ranges::is_sorted(attended, std::greater())) {
    return "its attention_mask has padding before a token, and the model would attend to it. Pad "
           "on the right (padding_side=\"right\").";
  }
  const int64_t tokens = length - std::ranges::count(attended, 0);
  // Given labels are kept, as in transformers: the last token may have one in the padding.
  if (find(RowMark::kLabels) == marks.end())
    std::ranges::fill(labels.subspan(tokens), kIgnoredLabel);

  for (const RowMark mark : {RowMark::kCompletion, RowMark::kAssistant}) {
    const std::span counts = read(mark);
    if (!std::ranges::all_of(counts, is_flag)) {
      return mark == RowMark::kCompletion ? "its completion_mask has values other than 0 and 1."
                                          : "its assistant_masks has values other than 0 and 1.";
    }
    for (size_t i = 0; i < counts.size(); ++i) {
      if (counts[i] == 0) labels[i] = kIgnoredLabel;
    }
  }
  std::shift_left(labels.begin(), labels.end(), 1);
  labels.back() = kIgnoredLabel;
  if (!std::ranges::all_of(labels.subspan(tokens), is_ignored)) {
    return "its labels count a prediction made from padding. Set them to -100 where the "
           "attention_mask is 0.";
  }

  const std::span positions = read(RowMark::kPositions);
  for (int64_t i = 0; i < std::min(tokens, std::ssize(positions)); ++i) {
    if (positions[i] == i) continue;
    return "its position_ids do not count 0, 1, 2 through the row, and Sortie's positions do. If "
           "they mark packed samples, give each sample a row of its own.";
  }
  return {};
}

}  // namespace sortie
