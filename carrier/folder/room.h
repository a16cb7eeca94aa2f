// Whether a run will be able to save, which it should know before its first step.
#pragma once

#include <cstdint>
#include <string>

namespace sortie {

// What this user may still write to the disk of `path`. Huge if the file system does not say.
int64_t free_bytes_at(const std::string& path);

bool is_on_same_disk(const std::string& one, const std::string& other);

// Throws InputError unless `bytes` fit there. `what` is their name, and `advice` follows.
void check_room(const std::string& path, int64_t bytes, const std::string& what,
                const std::string& advice);
void check_room_for_model(const std::string& path, int64_t bytes);

// Throws InputError unless this process may open the few files that a save needs.
void check_open_files();

}  // namespace sortie
