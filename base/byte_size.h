#pragma once

#include <cstdint>
#include <string_view>

namespace sortie {

// Reads a size such as 4096, 1.5G, 512MiB or "5 GB". G and GiB are 2^30, as in Slurm and Docker,
// and GB is 10^9. Throws InputError that names `origin`.
int64_t parse_byte_size(std::string_view origin, std::string_view text);

}  // namespace sortie
