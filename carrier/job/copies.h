#pragma once

namespace sortie {

class Meeting;
struct PreparedJob;

// Throws InputError on rank 0, naming the file, if ranks have copies of the data or the weights
// that differ in any byte. Ranks that share a file do not read it. All ranks call it.
void compare_copies(const PreparedJob& prepared, Meeting& meeting);

}  // namespace sortie
