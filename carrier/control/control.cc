// What every rank does alike, rank 0 included: it posts frames for its control thread to send to
// the hub, and waits for the answers.

#include "carrier/control/control.h"

#include <fmt/core.h>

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
#include "carrier/control/vitals.h"

namespace sortie {
namespace {

using namespace std::chrono_literals;
using std::chrono::milliseconds;
using wire::ControlFrame;
using wire::Verdict;

constexpr milliseconds kLongestBeat = 250ms;
constexpr milliseconds kWaitForVerdict = 1s;
constexpr milliseconds kTimeToNoticeAVerdict = 200ms;
constexpr milliseconds kShortNap = 10ms;
constexpr size_t kLongestCause = size_t{64} << 10;

// A rank may send another result while less than its share of this is unhandled. So the hub can
// always read, and heartbeats never queue behind a slow disk.
constexpr int64_t kResultWindow = int64_t{4} << 20;
constexpr int64_t kWeightOfAnEmptyResult = 256;
constexpr size_t kLargestResult = size_t{64} << 20;
static_assert(kLargestResult < Channel::kLargestFrame);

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
    std::optional<std::string> value = await_answer(ask(key, false), options_.rendezvous_timeout);
    if (value) return std::move(*value);
    throw RunError(fmt::format("no rank has published {} after {}", quote(key),
                               format_seconds(options_.rendezvous_timeout)));
  }

  std::optional<std::string> take(const std::string& key, milliseconds patience) override {
    Lock lock(mutex_);
    const auto earlier = unanswered_takes_.extract(key);
    lock.unlock();
    const int64_t request = earlier ? earlier.mapped() : ask(key, true);
    std::optional<std::string> value = await_answer(request, patience);
    if (!value) update([&] { unanswered_takes_[key] = request; });
    return value;
  }

  void check() const override {
    if (!failed_.load(std::memory_order_acquire)) return;
    note_notice();
    std::rethrow_exception(failure());
  }

  void fail(const std::string& cause) override {
    note_notice();
    report(cause);
    check_peers();
  }

  void note_progress() override { vitals_.note_progress(); }
  void set_awaiting_input(bool awaiting) override { vitals_.set_awaiting_input(awaiting); }
  void set_witness(Witness* witness) override { vitals_.set_witness(witness); }
  bool stop_requested() const override { return vitals_.stop_requested(); }

  void send_result(const std::string& result) override {
    if (result.size() > kLargestResult) {
      throw RunError(fmt::format("a result of {} is above the limit of {}",
                                 format_bytes(result.size()), format_bytes(kLargestResult)));
    }
    const int64_t weight = result.size() + kWeightOfAnEmptyResult;
    wait_until([&] { return unhandled_ * std::max(options_.world_size, 2) < kResultWindow; });
    update([&] { unhandled_ += weight; });
    ControlFrame frame;
    frame.mutable_parcel()->set_result(result);
    frame.mutable_parcel()->set_weight(weight);
    post(std::move(frame));
  }

  void finish(const std::function<void()>& conclude) override {
    vitals_.note_finished();
    wait_until([&] { return unhandled_ == 0; });
    post(signal_frame(ControlFrame::FINISHED));
    if (options_.rank == 0) {
      wait_until([&] { return all_finished_; });
      try {
        if (conclude) vitals_.while_writing(conclude);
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

  int64_t ask(const std::string& key, bool take) {
    const int64_t request = ++gets_;
    ControlFrame frame;
    frame.mutable_store_get()->set_key(key);
    frame.mutable_store_get()->set_request(request);
    frame.mutable_store_get()->set_take(take);
    post(std::move(frame));
    return request;
  }

  std::optional<std::string> await_answer(int64_t request, milliseconds patience) {
    Lock lock(mutex_);
    wait_awake(lock, patience, [&] { return verdict_ || answers_.contains(request); });
    check();
    auto answer = answers_.extract(request);
    if (!answer) return std::nullopt;
    return std::move(answer.mapped());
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

  void note_notice() const {
    if (std::this_thread::get_id() == owner_) noticed_ = true;
  }

  std::exception_ptr failure() const {
    const std::string& text = verdict_->text();
    if (verdict_->kind() == Verdict::REFUSED) return std::make_exception_ptr(InputError(text));
    if (verdict_->kind() == Verdict::STOPPED) return std::make_exception_ptr(Stopped(text));
    if (failure_is_own()) return std::make_exception_ptr(RunError(text));
    return std::make_exception_ptr(PeerFailure(text));
  }

  void check_peers() const {
    if (failed_ && !failure_is_own()) check();
  }

  // For the control thread.

  void run_control_thread() {
    try {
      Poller poller;
      for (AwakeTime next_beat{}; send_outbox() || line_->has_last_words();) {
        if (now_ >= next_beat) {
          beat();
          next_beat = now_ + beat_;
        }
        if (inquired_) answer_inquiry();
        if (failed_) await_departure();
        poller.watch(interrupt_.fd());
        AwakeTime timeout = std::min(line_->watch(poller), next_beat - now_);
        if (inquired_ || failed_) timeout = std::min<AwakeTime>(timeout, kShortNap);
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

  // Only this thread sets joined_, so these two read it without the lock.
  void beat() {
    line_->send(vitals_.heartbeat(now_));
    if (options_.requests != nullptr && options_.requests->report.exchange(false)) {
      line_->send(signal_frame(ControlFrame::REPORT_WANTED));
    }
    if (failed_) return;
    if (const auto verdict = vitals_.early_stop(now_, joined_)) line_->send(*verdict);
  }

  void answer_inquiry() {
    const std::optional<ControlFrame> activity = vitals_.activity(joined_);
    if (!activity) return;
    inquired_ = false;
    line_->send(*activity);
  }

  // A rank that knows of the verdict is tidying up, and gets longer.
  void await_departure() {
    if (!failed_at_) failed_at_ = now_;
    const milliseconds patience = noticed_ ? options_.heartbeat_timeout : kTimeToNoticeAVerdict;
    if (!options_.abandon || now_ - *failed_at_ < patience) return;
    Lock lock(mutex_);
    if (leaving_) return;
    lock.unlock();
    options_.abandon(failure());
  }

  void receive(ControlFrame frame) {
    switch (frame.kind_case()) {
      case ControlFrame::kVerdict:
        return settle(frame.verdict());
      case ControlFrame::kHeartbeat:
        if (frame.heartbeat().stopping()) vitals_.note_another_stops();
        return;
      case ControlFrame::kReport:
        if (options_.on_report) options_.on_report(frame.report());
        return;
      case ControlFrame::kSignal:
        inquired_ |= frame.signal() == ControlFrame::INQUIRY;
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
        if (options_.on_result)
          vitals_.while_writing([&] { options_.on_result(parcel->result()); });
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
  Vitals vitals_{options_};

  const std::thread::id owner_ = std::this_thread::get_id();
  std::atomic<bool> failed_ = false;           // once set, verdict_ can be read without the lock
  mutable std::atomic<bool> noticed_ = false;  // the thread that joined knows of the verdict
  std::atomic<int64_t> gets_ = 0;

  std::mutex mutex_;  // guards the rest of this block
  std::condition_variable changed_;
  std::vector<ControlFrame> outbox_;
  std::map<int64_t, std::string> answers_;
  std::map<std::string, int64_t> unanswered_takes_;
  std::deque<wire::Parcel> parcels_;
  int64_t unhandled_ = 0;  // the weight of this rank's results without a receipt
  std::optional<Verdict> verdict_;
  bool joined_ = false;
  bool all_finished_ = false;
  bool released_ = false;
  bool leaving_ = false;

  Deadline last_awake_ = std::chrono::steady_clock::now();
  AwakeTime now_{};
  std::optional<AwakeTime> failed_at_;
  bool inquired_ = false;
  // After all that receive() touches: a hub with one rank calls it while it opens.
  std::unique_ptr<Line> line_;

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
