// Files that are one long run of tokens. Any bytes can be read as some tokens, so evenly spaced
// samples of each file are checked for being what they are taken for. All throw InputError.
#pragma once

#include <optional>

#include "runtime/io/array_reader.h"

namespace sortie {

bool starts_like_llmc(const InputFile& file);
StoredArray llmc_tokens(const InputFile& file);

StoredArray text_tokens(const InputFile& file);

// Without a header. Unless it is stated, their width is found from their values.
StoredArray bare_tokens(const InputFile& file, std::optional<Encoding> stated, bool for_model);

}  // namespace sortie
