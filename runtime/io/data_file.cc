#include "runtime/io/data_file.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstring>

#include "base/text.h"
#include "base/types.h"
#include "runtime/io/safetensors.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

enum class Format { kSafetensors, kText, kLlmc, kUint16, kUint32, kCsv };
constexpr std::array kFormatNames{"safetensors", "text", "llmc", "uint16", "uint32", "csv"};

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

[[noreturn]] void refuse(const InputFile& file, std::string_view cause) {
  throw InputError(about_file(file.path(), cause));
}

// The int32 at `index` in the file's head; 0 beyond its end.
int32_t head_word(const InputFile& file, size_t index) {
  int32_t word = 0;
  if (file.head().size() >= (index + 1) * sizeof word) {
    std::memcpy(&word, file.head().data() + index * sizeof word, sizeof word);
  }
  return word;
}

// All of llm.c's magic numbers are dates in 2024. Read as a uint16, their low half is beyond
// GPT-2's vocabulary, so files without a header are not mistaken for these.
bool starts_like_llmc(const InputFile& file) {
  return head_word(file, 0) >= 20240101 && head_word(file, 0) <= 20241231;
}

bool has_extension(std::string_view path, std::string_view extension) {
  return path.size() >= extension.size() &&
         std::ranges::equal(path.substr(path.size() - extension.size()), extension, {},
                            [](unsigned char letter) { return std::tolower(letter); });
}

Format format_named(const std::string& name) {
  const auto* found = std::ranges::find(kFormatNames, name);
  if (found != kFormatNames.end()) return static_cast<Format>(found - kFormatNames.begin());
  throw InputError(fmt::format("unknown data format {}.{}", quote(name),
                               suggest(name, {kFormatNames.begin(), kFormatNames.end()})));
}

// Read as uint16, each uint32 token is its low half and then a high half that is 0, or tiny if the
// vocabulary is beyond 65,536. In real uint16 tokens, even and odd places are alike.
bool looks_like_uint32(const InputFile& file) {
  constexpr int64_t kFewestTokens = 4;
  constexpr int64_t kMostTokens = 4096;
  constexpr uint32_t kLargestHighHalf = 15;
  const int64_t tokens = file.size() / 4;
  if (file.size() % 4 != 0 || tokens < kFewestTokens) return false;
  std::vector<uint32_t> sample(std::min(tokens, kMostTokens));
  file.read(0, std::as_writable_bytes(std::span(sample)));
  const uint32_t high = std::ranges::max(sample) >> 16;
  const auto above =
      std::ranges::count_if(sample, [&](uint32_t id) { return (id & 0xffff) > high; });
  // Rows may be mostly padding, which is often 0.
  return high <= kLargestHighHalf && above >= std::max(kFewestTokens, std::ssize(sample) / 16);
}

bool has_sequences(const DataRequest& request) {
  return std::ranges::any_of(request.columns,
                             [](const auto& column) { return column.lengths.has_value(); });
}

// Bytes and tokens have no lengths, so a program with sequences takes any text for delimited.
Format detect_format(const InputFile& file, const DataRequest& request) {
  if (has_extension(file.path(), ".txt") && !has_sequences(request)) return Format::kText;
  if (has_extension(file.path(), ".safetensors") || starts_like_safetensors(file)) {
    return Format::kSafetensors;
  }
  if (starts_like_llmc(file)) return Format::kLlmc;
  if (const std::string_view format = foreign_format(file.head()); !format.empty()) {
    refuse(file, fmt::format("this is {}, which Sortie does not read. Convert it to safetensors, "
                             "tokens, CSV or text.",
                             format));
  }
  if (has_extension(file.path(), ".csv") || has_extension(file.path(), ".tsv")) return Format::kCsv;
  if (has_extension(file.path(), ".bin")) {
    if (!looks_like_uint32(file)) return Format::kUint16;
    refuse(file,
           "read as uint16, every other token is 0 or tiny, so these look like 32-bit tokens. Set "
           "data.format to \"uint32\", or to \"uint16\" if they are as they seem.");
  }
  if (has_sequences(request)) return Format::kCsv;
  refuse(file,
         fmt::format("cannot tell its format, as its name does not end in .safetensors, .csv, "
                     ".txt or .bin. Set data.format to one of {}.",
                     join({kFormatNames.begin(), kFormatNames.end()})));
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

StoredArray tokens_of(const InputFile& file, Format format) {
  if (format == Format::kLlmc) return llmc_tokens(file);
  if (format == Format::kText) return {Encoding::kU8, 0, file.size()};
  const Encoding encoding = format == Format::kUint16 ? Encoding::kU16 : Encoding::kU32;
  if (file.size() % size_of(encoding) != 0) {
    refuse(file, fmt::format("its {} bytes are not a whole number of {}-byte tokens. It is cut "
                             "off, or data.format should name another format.",
                             file.size(), size_of(encoding)));
  }
  return {encoding, 0, file.size() / size_of(encoding)};
}

void check_token_inputs(const InputFile& file, const DataRequest& request, Encoding encoding) {
  if (request.columns.size() > 2) {
    refuse(file, fmt::format("tokens feed one or two inputs, the ids and the next ids, but the "
                             "program has {}. Use a safetensors file.",
                             request.columns.size()));
  }
  const TensorType given{DType::kI64, {kBatch, *request.sequence_length}};
  for (const DataRequest::Column& column : request.columns) {
    if (column.type.shape == given.shape && widens(encoding, column.type.dtype)) continue;
    refuse(file, fmt::format("with sequence_length {}, tokens come as {}, but input {} is {}. "
                             "Change the input or data.sequence_length.",
                             given.shape[1], to_string(given), quote(column.name),
                             to_string(column.type)));
  }
}

DataFile open_tokens(InputFile file, Format format, const DataRequest& request) {
  if (has_sequences(request)) {
    refuse(file,
           "bytes and tokens come in rows of one length, but an input has lengths. Use "
           "delimited text or safetensors.");
  }
  const StoredArray tokens = tokens_of(file, format);
  const bool text = format == Format::kText;
  if (!request.sequence_length) {
    refuse(file, fmt::format("to cut {} into samples, set data.sequence_length.",
                             text ? "text" : "tokens"));
  }
  const int64_t length = *request.sequence_length;
  if (!request.language_model) check_token_inputs(file, request, tokens.encoding);
  if (tokens.elements <= length) {
    refuse(file, fmt::format("the file is too short: it has {}, and one sample takes "
                             "sequence_length + 1 = {}. Lower data.sequence_length, or add data.",
                             counted(tokens.elements, text ? "byte" : "token"),
                             static_cast<uint64_t>(length) + 1));
  }
  const int64_t rows = (tokens.elements - 1) / length;
  const StoredArray ids{tokens.encoding, tokens.offset, rows * length};
  const StoredArray next{tokens.encoding, tokens.offset + size_of(tokens.encoding), rows * length};
  return {std::move(file),
          text ? DataFile::Kind::kText : DataFile::Kind::kTokens,
          rows,
          {ids, next},
          length};
}

// The tensor that feeds an input of `type`. It must have as many rows as `first`.
StoredArray array_for(const SafetensorsReader& reader, const StoredTensor& tensor,
                      const TensorType& type, const StoredTensor& first) {
  const std::optional encoding = encoding_named(tensor.dtype);
  const bool same_rows =
      !tensor.shape.empty() && std::equal(tensor.shape.begin() + 1, tensor.shape.end(),
                                          type.shape.begin() + 1, type.shape.end());
  if (!same_rows || !encoding || !widens(*encoding, type.dtype)) {
    refuse(reader.file(),
           fmt::format("tensor {} is {}, but the job needs {}. {}", quote(tensor.name),
                       tensor.describe(), to_string(type),
                       same_rows ? fmt::format("Save it as {}.", name_of(type.dtype))
                                 : "The first axis counts the rows, and the others must match."));
  }
  if (tensor.shape[0] != first.shape[0]) {
    refuse(reader.file(), fmt::format("tensor {} has {}, but {} has {}. Each sample needs a row "
                                      "in both.",
                                      quote(tensor.name), counted(tensor.shape[0], "row"),
                                      quote(first.name), first.shape[0]));
  }
  if (tensor.shape[0] == 0) {
    refuse(reader.file(), fmt::format("tensor {} has no rows.", quote(tensor.name)));
  }
  return {*encoding, tensor.offset, tensor.bytes / size_of(*encoding)};
}

DataFile open_tensors(SafetensorsReader reader, const DataRequest& request) {
  const StoredTensor& first = reader.at(request.columns.front().name);
  std::vector<StoredArray> arrays;
  arrays.reserve(request.columns.size());
  for (const DataRequest::Column& column : request.columns) {
    arrays.push_back(array_for(reader, reader.at(column.name), column.type, first));
  }
  return {std::move(reader.file()), DataFile::Kind::kTensors, first.shape[0], std::move(arrays)};
}

DataFile open_sequences(SafetensorsReader reader, const DataRequest& request) {
  const StoredTensor& ids = reader.at("input_ids");
  if (ids.shape.size() != 2 || ids.shape[1] == 0) {
    refuse(reader.file(), fmt::format("tensor \"input_ids\" is {}, but a model needs [rows, "
                                      "sequence length].",
                                      ids.describe()));
  }
  const int64_t length = ids.shape[1];
  if (request.sequence_length.value_or(length) != length) {
    refuse(reader.file(), fmt::format("tensor \"input_ids\" is {}, but data.sequence_length is {}. "
                                      "Leave that out, or set it to {}.",
                                      ids.describe(), *request.sequence_length, length));
  }
  const auto array_of = [&](const StoredTensor& tensor) {
    return array_for(reader, tensor, {DType::kI64, {kBatch, length}}, ids);
  };
  const StoredTensor* labels = reader.find("labels");
  const StoredTensor* mask = reader.find("attention_mask");
  std::vector arrays{array_of(ids), array_of(labels != nullptr ? *labels : ids)};
  const std::optional padding = mask != nullptr ? std::optional(array_of(*mask)) : std::nullopt;
  return {std::move(reader.file()),
          DataFile::Kind::kTensors,
          ids.shape[0],
          std::move(arrays),
          length,
          padding,
          labels != nullptr};
}

DataFile open_delimited(InputFile file, const DataRequest& request) {
  if (request.language_model) {
    refuse(file, "delimited text feeds a program's inputs. Give a model tokens, or safetensors.");
  }
  auto delimited = std::make_unique<DelimitedFile>(file, request.columns);
  DataFile opened{std::move(file), DataFile::Kind::kDelimited, delimited->rows(), {}};
  opened.delimited = std::move(delimited);
  return opened;
}

}  // namespace

DataFile open_data_file(const std::string& path, const DataRequest& request) {
  InputFile file(path);
  const Format format =
      request.format.empty() ? detect_format(file, request) : format_named(request.format);
  if (format == Format::kCsv) return open_delimited(std::move(file), request);
  if (format != Format::kSafetensors) return open_tokens(std::move(file), format, request);
  SafetensorsReader reader(std::move(file));
  return request.language_model ? open_sequences(std::move(reader), request)
                                : open_tensors(std::move(reader), request);
}

}  // namespace sortie
