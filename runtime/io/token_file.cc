#include "runtime/io/token_file.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <string>
#include <vector>

#include "base/csv.h"
#include "base/text.h"
#include "base/text_decoding.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

using Samples = std::vector<std::string>;

constexpr int64_t kSamples = 16;
constexpr int64_t kSampleBytes = 4096;
constexpr int64_t kLargestVocabulary = 1 << 20;
constexpr int64_t kFewestTelling = 8;  // values, before their pattern counts

struct LlmcVersion {
  int32_t magic;
  int32_t version;
  Encoding encoding;
};
constexpr std::array<LlmcVersion, 2> kLlmcVersions{{
    {20240520, 1, Encoding::kU16},
    {20240801, 7, Encoding::kU32},
}};
constexpr int64_t kLlmcHeaderBytes = 1024;

// The int32 at `index` in the file's head; 0 beyond its end.
int32_t head_word(const InputFile& file, size_t index) {
  int32_t word = 0;
  if (file.head().size() >= (index + 1) * sizeof word) {
    std::memcpy(&word, file.head().data() + index * sizeof word, sizeof word);
  }
  return word;
}

// Each starts at a multiple of its size, and so at a token.
Samples samples_of(const InputFile& file) {
  const int64_t blocks = (file.size() - 1) / kSampleBytes + 1;
  Samples samples(std::min(blocks, kSamples));
  for (int64_t i = 0; i < std::ssize(samples); ++i) {
    const int64_t begin = i * blocks / std::ssize(samples) * kSampleBytes;
    samples[i].resize(std::min(kSampleBytes, file.size() - begin));
    file.read(begin, std::as_writable_bytes(std::span(samples[i])));
  }
  return samples;
}

template <typename Number>
std::vector<Number> values_in(const Samples& samples) {
  std::vector<Number> values;
  for (const std::string& sample : samples) {
    for (size_t at = 0; at + sizeof(Number) <= sample.size(); at += sizeof(Number)) {
      std::memcpy(&values.emplace_back(), &sample[at], sizeof(Number));
    }
  }
  return values;
}

// A corpus has the odd stray byte, and a sample may cut a character at each end.
bool is_text(std::string_view sample) {
  constexpr size_t kCutBytes = 6;
  size_t allowed = kCutBytes + sample.size() / 100;
  while (true) {
    sample.remove_prefix(text_length(sample));
    if (sample.empty()) return true;
    if (allowed-- == 0) return false;
    sample.remove_prefix(1);
  }
}

bool starts_like_json(std::string_view text) {
  const auto take = [&](char opening) {
    const bool found = text.starts_with(opening);
    text = trimmed(text.substr(found ? 1 : 0));
    return found;
  };
  text = trimmed(text);
  take('[');
  if (!take('{')) return false;
  return text.starts_with('"') && trimmed(text.substr(text.find('"', 1) + 1)).starts_with(':');
}

// Read at half its width, a wide token is its low half and then a high half that is 0, or tiny. In
// tokens that really are narrow, even and odd places are alike.
template <typename Wide>
bool look_as_wide_as(const Samples& samples, int64_t limit) {
  constexpr int kHalf = 4 * sizeof(Wide);
  std::vector<Wide> ids = values_in<Wide>(samples);
  std::erase_if(ids,
                [](Wide id) { return id == 0 || id == -1 || id == kIgnoredLabel; });  // padding
  if (ids.empty() || std::ranges::min(ids) < 0 || std::ranges::max(ids) >= limit) return false;
  const Wide high = std::ranges::max(ids) >> kHalf;
  const int64_t above =
      std::ranges::count_if(ids, [&](Wide id) { return id % (Wide{1} << kHalf) > high; });
  return above >= std::max(kFewestTelling, std::ssize(ids) / 16);
}

template <typename Float>
bool look_like_floats(const Samples& samples) {
  std::vector<Float> ids = values_in<Float>(samples);
  std::erase(ids, 0);
  return std::ssize(ids) >= kFewestTelling && std::ranges::all_of(ids, [](Float id) {
           return id == std::trunc(id) && std::abs(id) < kLargestVocabulary;
         });
}

std::optional<Encoding> seeming_width(const Samples& samples) {
  if (look_as_wide_as<int64_t>(samples, int64_t{1} << 32)) return Encoding::kI64;
  if (look_as_wide_as<int32_t>(samples, kLargestVocabulary)) return Encoding::kI32;
  return std::nullopt;
}

// Narrow tokens that are read in pairs or fours make huge ids.
template <typename Wide>
void check_ids(const InputFile& file, const Samples& samples, int64_t limit) {
  for (const Wide id : values_in<Wide>(samples)) {
    if (id < limit && id >= kIgnoredLabel) continue;
    refuse(file, fmt::format("read as {}-bit tokens, as data.format says, it has the id {}, which "
                             "no vocabulary has. Leave data.format out, or name the type that the "
                             "file was written with.",
                             8 * sizeof(Wide), id));
  }
}

void check_tokens(const InputFile& file, Encoding encoding, const Samples& samples,
                  bool for_model) {
  constexpr int64_t kShortestText = 64;
  if (file.size() >= kShortestText && std::ranges::all_of(samples, is_text)) {
    refuse(file,
           "this is text, not token ids. Make those with sortie.hf.tokenize, or name the file .txt "
           "for a model that reads bytes.");
  }
  if (look_like_floats<float>(samples) || look_like_floats<double>(samples)) {
    refuse(file, "these ids were saved as floating-point numbers. Save them as integers.");
  }
  if (size_of(encoding) == 8) {
    check_ids<int64_t>(file, samples, for_model ? kLargestVocabulary : int64_t{1} << 40);
  }
  if (size_of(encoding) == 4 && for_model) check_ids<int32_t>(file, samples, kLargestVocabulary);
}

}  // namespace

// All of llm.c's magic numbers are dates in 2024. Read as a uint16, their low half is beyond
// GPT-2's vocabulary, so files without a header are not mistaken for these.
bool starts_like_llmc(const InputFile& file) {
  return head_word(file, 0) >= 20240101 && head_word(file, 0) <= 20241231;
}

StoredArray llmc_tokens(const InputFile& file) {
  const auto* known = std::ranges::find(kLlmcVersions, head_word(file, 0), &LlmcVersion::magic);
  if (known == kLlmcVersions.end()) {
    refuse(file, fmt::format("this is not an llm.c token file: its magic number is {}, not {} or "
                             "{}. If it has no header, set data.format to uint16 or uint32.",
                             head_word(file, 0), kLlmcVersions[0].magic, kLlmcVersions[1].magic));
  }
  if (file.size() < kLlmcHeaderBytes) refuse(file, "the file is cut off within its llm.c header.");
  if (head_word(file, 1) != known->version) {
    refuse(file, fmt::format("its llm.c header has version {}, but magic number {} goes with {}.",
                             head_word(file, 1), known->magic, known->version));
  }
  const int64_t count = head_word(file, 2);
  const int64_t promised = kLlmcHeaderBytes + count * size_of(known->encoding);
  if (promised != file.size()) {
    refuse(file, fmt::format("the file is {}: it has {} bytes, and its header's {} call for {}. "
                             "Copy or make it again.",
                             promised > file.size() ? "cut off" : "damaged", file.size(),
                             counted(count, "token"), promised));
  }
  return {known->encoding, kLlmcHeaderBytes, count};
}

StoredArray text_tokens(const InputFile& file) {
  const Samples samples = samples_of(file);
  if (!std::ranges::all_of(samples, is_text)) refuse(file, kNotText);
  if (starts_like_json(samples[0])) {
    refuse(file,
           "this is JSON, and a model would learn its syntax. Save the text itself, or make tokens "
           "of it with sortie.hf.tokenize or sortie.hf.chat_data.");
  }
  return {Encoding::kU8, 0, file.size()};
}

StoredArray bare_tokens(const InputFile& file, std::optional<Encoding> stated, bool for_model) {
  const Samples samples = samples_of(file);
  const std::optional<Encoding> seeming = seeming_width(samples);
  if (stated && seeming && size_of(*seeming) > size_of(*stated)) {
    refuse(file, fmt::format("data.format says {}-bit tokens, but these look like {}-bit ones: "
                             "nearly every other value would be 0. Leave data.format out, or save "
                             "them as .npy, which states their type.",
                             8 * size_of(*stated), 8 * size_of(*seeming)));
  }
  const Encoding encoding = stated.value_or(seeming.value_or(Encoding::kU16));
  if (encoding != Encoding::kU8) check_tokens(file, encoding, samples, for_model && stated);
  if (file.size() % size_of(encoding) != 0) {
    refuse(file, fmt::format("its {} bytes are not a whole number of {}-byte tokens. It is cut "
                             "off, or of another format.",
                             file.size(), size_of(encoding)));
  }
  return {encoding, 0, file.size() / size_of(encoding)};
}

}  // namespace sortie
