// NumPy's .npy format: a signature, a Python dict that describes one array, then its bytes.
#pragma once

#include "runtime/io/safetensors.h"

namespace sortie {

bool starts_like_npy(const InputFile& file);

// Its dtype has safetensors' name. Throws InputError.
StoredTensor npy_array(const InputFile& file);

}  // namespace sortie
