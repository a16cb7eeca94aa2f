#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "carrier/session/session.h"

namespace sortie {

// The ranks of a script. They join once, and may then run any number of Plans.
//
// The script, not a step loop, says what happens next, so ranks must make the same calls in the
// same order. A rank that has waited long in one tells rank 0, which fails the job if another is
// in a different call. Between calls, time counts towards a stall only while some rank waits.
class World final : private Witness {
 public:
  enum class Call {
    kStep,
    kHousekeeping,  // gets longer than the stall timeout
    kEnd,           // of the script: the others may take as long as they like
  };

  // `interrupt` is called now and then during a call, on its thread, and may throw. The
  // `requests` to stop reach the other ranks only as a round ends: a script may pause at any time.
  World(ControlOptions options, const Requests& requests, std::function<void()> interrupt);
  ~World() override;

  int rank() const { return rank_; }
  int size() const { return size_; }
  Doorbell& doorbell() { return session_->doorbell(); }
  Meeting& meeting() { return session_->meeting(); }

  // `doing` completes "rank 3 ...", as in "calls step()".
  void enter(std::string doing, Call call);
  void leave();
  // Within a step, around work that is none.
  void set_housekeeping(bool housekeeping);

  // Within one call. Posting never waits, and each post must be collected once.
  void post(int to, const std::string& tag, std::string_view bytes);
  std::string collect(int from, const std::string& tag);

  // The line of one Plan, whose keys and results are its own. On rank 0, `on_result` gets those
  // results for as long as the line lasts.
  std::unique_ptr<Control> open_line(std::function<void(const std::string&)> on_result);
  // On rank 0, returns once all ranks have called it and their results have been handled.
  void flush_results();

  // See Control for these.
  void check();
  void fail(const std::string& cause) { control_->fail(cause); }
  void finish() { session_->leave(); }

 private:
  using Clock = std::chrono::steady_clock;
  class Line;
  struct Wait {
    int64_t call = 0;
    std::string doing;
    bool patient = false;
  };

  std::optional<Activity> testify() override;
  void rest_witness();
  std::string key(int from, int to, const std::string& tag) const;
  std::string await(int from, const std::string& key);
  void hear(const std::string& result);
  void hear_of_wait(int rank, const Wait& wait);
  void excuse_pause();
  void consider_abandoning(const std::exception_ptr& failure);

  int rank_;
  int size_;
  const Requests& requests_;
  std::function<void()> interrupt_;
  std::function<void(std::exception_ptr)> abandon_;
  std::chrono::milliseconds time_to_return_;
  std::optional<Clock::time_point> failed_at_;  // only for the control thread

  // Only for the thread that is in a call.
  std::atomic<std::thread::id> caller_;
  bool housekeeping_ = false;
  bool wait_told_ = false;
  Clock::time_point entered_at_;
  Clock::time_point interrupt_due_;
  int lines_ = 0;

  std::mutex mutex_;  // guards the rest of this block against other threads
  Wait own_;          // the present call, or else the last
  bool inside_ = false;
  std::optional<int> awaited_;
  std::vector<Wait> waits_;  // on rank 0: the last that each rank told of

  std::mutex listeners_mutex_;
  std::map<int, std::function<void(const std::string&)>> listeners_;  // by line

  Control* control_ = nullptr;  // the session's
  // Last, as its threads use all the rest.
  std::unique_ptr<Session> session_;
};

}  // namespace sortie
