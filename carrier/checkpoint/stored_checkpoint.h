#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "carrier/checkpoint/manifest.h"
#include "runtime/io/safetensors.h"

namespace sortie {

// Reads any part of a checkpoint, whichever mesh wrote it. Throws DamagedCheckpoint that names the
// file and the cause.
class StoredCheckpoint {
 public:
  // Also throws like read_manifest.
  explicit StoredCheckpoint(std::string folder);
  StoredCheckpoint(const StoredCheckpoint&) = delete;
  StoredCheckpoint& operator=(const StoredCheckpoint&) = delete;

  const std::string& folder() const { return folder_; }
  const checkpoint::Manifest& manifest() const { return manifest_; }
  // Whether each file that the manifest names is in the folder.
  bool has_all_files() const;
  bool has(const std::string& parameter, const std::string& slot) const;

  // Compares files with their checksums: of every `readers` files, number `reader`. `working` is
  // called often, and may throw.
  void verify(int readers, int reader, const std::function<void()>& working);

  // With a null `out`, it only checks that all is there.
  void read(const std::string& parameter, const std::string& slot, const Region& wanted,
            DType dtype, void* out);
  // All of a tensor that was saved as U8, whatever its size.
  std::string read_bytes(const std::string& name, const std::string& slot);

 private:
  struct Source {
    const checkpoint::File* file;
    const checkpoint::Piece* piece;
    bool elsewhere;  // on another host
  };

  const std::vector<Source>& sources_of(const std::string& name, const std::string& slot) const;
  std::string path_of(const checkpoint::File& file) const;
  bool is_elsewhere(const checkpoint::File& file) const;
  const SafetensorsReader& open(const checkpoint::File& file);
  void copy(const Source& source, Range elements, DType dtype, std::byte* out);

  std::string folder_;
  checkpoint::Manifest manifest_;
  std::map<std::string, std::vector<Source>> sources_;  // by tensor_name
  std::map<std::string, SafetensorsReader> open_;
};

}  // namespace sortie
