#pragma once

#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <string>

#include "base/text.h"
#include "runtime/comm/store.h"
#include "sortie/errors.h"

namespace sortie {

// The store of a job whose ranks are threads of one process.
class MemoryStore : public Store {
 public:
  explicit MemoryStore(std::chrono::milliseconds patience = std::chrono::seconds(60))
      : patience_(patience) {}

  void set(const std::string& key, const std::string& value) override {
    const std::lock_guard lock(mutex_);
    values_[key] = value;
    changed_.notify_all();
  }

  std::string get(const std::string& key) override {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, patience_, [&] { return values_.contains(key); })) {
      throw RunError("no rank set " + quote(key) + " in time");
    }
    return values_.at(key);
  }

 private:
  std::chrono::milliseconds patience_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, std::string> values_;
};

}  // namespace sortie
