#pragma once

#include <string>

namespace sortie {

// Makes the folder of a training run that was given none, as in out/gpt2-20270102-071500, and
// returns its path. `job` is the path of the job's file. Throws InputError.
std::string make_fresh_folder(const std::string& job);

// Such a folder, which goes again if the run leaves it empty.
class FreshFolder {
 public:
  explicit FreshFolder(const std::string& job) : path_(make_fresh_folder(job)) {}
  FreshFolder(const FreshFolder&) = delete;
  FreshFolder& operator=(const FreshFolder&) = delete;
  ~FreshFolder();

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

}  // namespace sortie
