#pragma once

#include <string>
#include <string_view>

#include "carrier/checkpoint/placement.h"
#include "sortie/checkpoint.pb.h"
#include "sortie/errors.h"

namespace sortie {

inline constexpr int kCheckpointVersion = 1;
inline constexpr std::string_view kManifestFile = "manifest.json";
inline constexpr const char* kWeightSlot = "weight";
inline constexpr const char* kDelayedSlot = "delayed";  // of a delay line, not of a parameter
inline constexpr const char* kAverageSlot = "average";

// A checkpoint is not as it was written. An earlier one may still serve.
class DamagedCheckpoint : public InputError {
 public:
  using InputError::InputError;
};

// With its own checksum.
std::string manifest_text(checkpoint::Manifest manifest);

// Reads and checks the manifest in `folder`. Throws DamagedCheckpoint, or a plain InputError if it
// is of a later version.
checkpoint::Manifest read_manifest(const std::string& folder);

std::string tensor_name(const std::string& parameter, const std::string& slot);
Placement placement_of(const checkpoint::Piece& piece);
void set_placement(checkpoint::Piece& piece, const Placement& placement);

}  // namespace sortie
