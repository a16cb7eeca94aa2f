// What every rank does alike, rank 0 included: it posts frames for its control thread to send to
// the hub, and waits for the answers.

#include "carrier/control/control.h"

#include <fmt/core.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "base/text.h"
#include "carrier/control/line.h"

namespace sortie {
namespace {

using namespace std::chrono_literals;
using std::chrono::milliseconds;
using wire::ControlFrame;
using wire::Verdict;

constexpr milliseconds kLongestBeat = 250ms;
constexpr milliseconds kWaitForVerdict = 1s;
constexpr size_t kLongestCause = size_t{64} << 10;

// A rank may send another result while less than this is unhandled. So the hub can always read, and
// heartbeats never queue behind a slow disk.
constexpr int64_t kResultWindow = int64_t{2} << 20;
constexpr int64_t kWeightOfAnEmptyResult = 256;
constexpr size_t kLargestResult = size_t{64} << 20;
static_assert(kLargestResult < Channel::kLargestFrame);

// Ends a Poller's wait from another thread.
class Interrupt {
 public:
  Interrupt() : fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (fd_ < 0) throw RunError("too many files are open. Raise the limit with `ulimit -n`.");
  }
  Interrupt(const Interrupt&) = delete;
  Interrupt& operator=(const Interrupt&) = delete;
  ~Interrupt() { close(fd_); }

  int fd() const { return fd_; }
  void raise() const { eventfd_write(fd_, 1); }
  void clear() const {
    eventfd_t count = 0;
    eventfd_read(fd_, &count);
  }

 private:
  int fd_;
};

std::string current_exception_text() {
  try {
    throw;
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an exception of unknown type";
  }
}

class RankControl final : public Control {
 public:
  explicit RankControl(ControlOptions options)
      : options_(std::move(options)),
        beat_(std::clamp<milliseconds>(options_.heartbeat_timeout / 5, 1ms, kLongestBeat)),
        line_((options_.rank == 0 ? open_hub : call_hub)(
            options_, [this](ControlFrame frame) { receive(std::move(frame)); })) {}

  ~RankControl() override {
    update([&] { leaving_ = true; });
    interrupt_.raise();
    if (control_thread_.joinable()) control_thread_.join();
    if (result_thread_.joinable()) result_thread_.join();
  }

  void join() {
    control_thread_ = std::thread([this] { run_control_thread(); });
    if (options_.rank == 0) result_thread_ = std::thread([this] { run_result_thread(); });
    Lock lock(mutex_);
    changed_.wait(lock, [&] { return joined_ || verdict_; });
    if (!joined_) check();
  }

  void set(const std::string& key, const std::string& value) override {
    ControlFrame frame;
    frame.mutable_store_set()->set_key(key);
    frame.mutable_store_set()->set_value(value);
    post(std::move(frame));
  }

  std::string get(const std::string& key) override {
    const int64_t request = ++requests_;
    ControlFrame frame;
    frame.mutable_store_get()->set_key(key);
    frame.mutable_store_get()->set_request(request);
    post(std::move(frame));

    Lock lock(mutex_);
    wait_awake(lock, options_.rendezvous_timeout,
               [&] { return verdict_ || answers_.contains(request); });
    check();
    if (auto answer = answers_.extract(request)) return std::move(answer.mapped());
    throw RunError(fmt::format("no rank has published {} after {}", quote(key),
                               format_seconds(options_.rendezvous_timeout)));
  }

  void check() const override {
    if (!failed_.load(std::memory_order_acquire)) return;
    if (verdict_->kind() == Verdict::REFUSED) throw InputError(verdict_->text());
    if (failure_is_own()) throw RunError(verdict_->text());
    throw PeerFailure(verdict_->text());
  }

  void fail(const std::string& cause) override {
    report(cause);
    check_peers();
  }

  void note_progress() override { progressed_.store(true, std::memory_order_relaxed); }

  void set_awaiting_input(bool awaiting) override {
    awaiting_input_.store(awaiting, std::memory_order_relaxed);
    if (awaiting) note_progress();
  }

  milliseconds idle_for() const override {
    return progressed_ || is_occupied() ? 0ms : idle_.load();
  }

  void send_result(const std::string& result) override {
    if (result.size() > kLargestResult) {
      throw RunError(fmt::format("a result of {} is above the limit of {}",
                                 format_bytes(result.size()), format_bytes(kLargestResult)));
    }
    const int64_t weight = result.size() + kWeightOfAnEmptyResult;
    wait_until([&] { return unhandled_ < kResultWindow; });
    update([&] { unhandled_ += weight; });
    ControlFrame frame;
    frame.mutable_parcel()->set_result(result);
    frame.mutable_parcel()->set_weight(weight);
    post(std::move(frame));
  }

  void finish(const std::function<void()>& conclude) override {
    wait_until([&] { return unhandled_ == 0; });
    post(signal_frame(ControlFrame::FINISHED));
    if (options_.rank == 0) {
      wait_until([&] { return all_finished_; });
      try {
        if (conclude) occupy(conclude);
      } catch (...) {
        fail(current_exception_text());
        throw;
      }
      post(signal_frame(ControlFrame::CONCLUDED));
    }
    wait_until([&] { return released_; });
  }

  std::string local_address() const override { return line_->local_address(); }

 private:
  using Lock = std::unique_lock<std::mutex>;

  // For any thread.

  template <typename Change>
  void update(Change change) {
    const Lock lock(mutex_);
    change();
    changed_.notify_all();
  }

  // Needs no deadline of its own: the control thread gives a verdict if any rank falls silent.
  template <typename Condition>
  void wait_until(Condition condition) {
    Lock lock(mutex_);
    changed_.wait(lock, [&] { return verdict_ || condition(); });
    check();
  }

  // In slices, so that a pause of this process uses up only one.
  template <typename Condition>
  bool wait_awake(Lock& lock, milliseconds timeout, Condition condition) {
    for (; timeout > 0ms; timeout -= kLongestBeat) {
      if (changed_.wait_for(lock, std::min(timeout, kLongestBeat), condition)) return true;
    }
    return condition();
  }

  void post(ControlFrame frame) {
    const Lock lock(mutex_);
    outbox_.push_back(std::move(frame));
    interrupt_.raise();
  }

  ControlFrame own_failure(const std::string& cause) const {
    return verdict_frame(
        Verdict::FAILED, options_.rank,
        fmt::format("rank {} failed: {}", options_.rank, cause.substr(0, kLongestCause)));
  }

  // Without an answer in time, this rank's failure is the first that it knows of.
  void report(const std::string& cause) {
    post(own_failure(cause));
    Lock lock(mutex_);
    wait_awake(lock, kWaitForVerdict, [&] { return verdict_ || released_; });
    lock.unlock();
    settle(own_failure(cause).verdict());
  }

  void settle(const Verdict& verdict) {
    Lock lock(mutex_);
    if (verdict_ || released_) return;
    verdict_ = verdict;
    failed_.store(true, std::memory_order_release);
    changed_.notify_all();
    lock.unlock();
    if (options_.wake) options_.wake();
  }

  bool failure_is_own() const {
    return verdict_->kind() == Verdict::FAILED && verdict_->rank() == options_.rank;
  }

  void check_peers() const {
    if (failed_ && !failure_is_own()) check();
  }

  bool is_occupied() const { return awaiting_input_ || writing_; }

  // However long rank 0 takes over its output, the job is not stalled.
  template <typename Work>
  void occupy(const Work& work) {
    writing_ = true;
    work();
    note_progress();
    writing_ = false;
  }

  // For the control thread.

  void run_control_thread() {
    try {
      Poller poller;
      for (AwakeTime next_beat{}; send_outbox() || line_->has_last_words();) {
        if (now_ >= next_beat) {
          send_heartbeat();
          next_beat = now_ + beat_;
        }
        poller.watch(interrupt_.fd());
        const AwakeTime timeout = std::min(line_->watch(poller), next_beat - now_);
        poller.wait(std::chrono::ceil<milliseconds>(timeout));
        if (poller.ready(interrupt_.fd())) interrupt_.clear();
        advance_clock();
        line_->serve(poller, now_);
      }
    } catch (...) {
      settle(own_failure(current_exception_text()).verdict());
    }
  }

  // Returns whether more may follow.
  bool send_outbox() {
    Lock lock(mutex_);
    std::vector<ControlFrame> frames = std::exchange(outbox_, {});
    const bool staying = !leaving_;
    lock.unlock();
    for (ControlFrame& frame : frames) line_->send(std::move(frame));
    return staying;
  }

  // The thread wakes for every beat, so a much longer gap means that this process did not run.
  void advance_clock() {
    const Deadline time = std::chrono::steady_clock::now();
    const AwakeTime gap = time - std::exchange(last_awake_, time);
    now_ += gap > 2 * beat_ ? beat_ : gap;
  }

  void send_heartbeat() {
    // idle_ drops before the flag does, so that idle_for() never shows a stale stall.
    const bool progressed = progressed_ || is_occupied();
    if (progressed) {
      last_progress_ = now_;
      idle_ = 0ms;
      progressed_ = false;
    }
    ControlFrame frame;
    frame.mutable_heartbeat()->set_progressed(progressed);
    line_->send(std::move(frame));
  }

  void receive(ControlFrame frame) {
    switch (frame.kind_case()) {
      case ControlFrame::kVerdict:
        return settle(frame.verdict());
      case ControlFrame::kHeartbeat:
        idle_ = std::min(milliseconds(frame.heartbeat().idle_ms()),
                         std::chrono::floor<milliseconds>(now_ - last_progress_));
        return;
      case ControlFrame::kSignal:
        return update([&] {
          joined_ |= frame.signal() == ControlFrame::ALL_JOINED;
          all_finished_ |= frame.signal() == ControlFrame::ALL_FINISHED;
          released_ |= frame.signal() == ControlFrame::RELEASED;
        });
      case ControlFrame::kStoreAnswer:
        return update(
            [&] { answers_[frame.store_answer().request()] = frame.store_answer().value(); });
      case ControlFrame::kParcel:
        return update([&] { parcels_.push_back(std::move(*frame.mutable_parcel())); });
      case ControlFrame::kReceipt:
        return update([&] { unhandled_ -= frame.receipt().weight(); });
      default:
        return;
    }
  }

  // For rank 0's result thread.

  void run_result_thread() {
    try {
      while (const std::optional<wire::Parcel> parcel = next_parcel()) {
        if (options_.on_result) occupy([&] { options_.on_result(parcel->result()); });
        ControlFrame frame;
        frame.mutable_receipt()->set_rank(parcel->rank());
        frame.mutable_receipt()->set_weight(parcel->weight());
        post(std::move(frame));
      }
    } catch (...) {
      report(current_exception_text());
    }
  }

  std::optional<wire::Parcel> next_parcel() {
    Lock lock(mutex_);
    changed_.wait(lock, [&] { return leaving_ || verdict_ || !parcels_.empty(); });
    if (leaving_ || verdict_) return std::nullopt;
    wire::Parcel parcel = std::move(parcels_.front());
    parcels_.pop_front();
    return parcel;
  }

  const ControlOptions options_;
  const milliseconds beat_;

  std::atomic<bool> failed_ = false;  // once set, verdict_ can be read without the lock
  std::atomic<bool> progressed_ = false;
  std::atomic<bool> awaiting_input_ = false;
  std::atomic<bool> writing_ = false;
  std::atomic<milliseconds> idle_ = 0ms;
  std::atomic<int64_t> requests_ = 0;

  std::mutex mutex_;  // guards the rest of this block
  std::condition_variable changed_;
  std::vector<ControlFrame> outbox_;
  std::map<int64_t, std::string> answers_;
  std::deque<wire::Parcel> parcels_;
  int64_t unhandled_ = 0;  // the weight of this rank's results without a receipt
  std::optional<Verdict> verdict_;
  bool joined_ = false;
  bool all_finished_ = false;
  bool released_ = false;
  bool leaving_ = false;

  std::unique_ptr<Line> line_;
  Deadline last_awake_ = std::chrono::steady_clock::now();
  AwakeTime now_{};
  AwakeTime last_progress_{};

  Interrupt interrupt_;
  std::thread control_thread_;
  std::thread result_thread_;
};

}  // namespace

std::unique_ptr<Control> join_job(ControlOptions options) {
  if (options.rank < 0 || options.rank >= options.world_size) {
    throw InputError(fmt::format("there is no rank {} in a job of {}. Ranks count from 0.",
                                 options.rank, counted(options.world_size, "rank")));
  }
  auto control = std::make_unique<RankControl>(std::move(options));
  control->join();
  return control;
}

}  // namespace sortie
