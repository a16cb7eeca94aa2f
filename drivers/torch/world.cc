#include "drivers/torch/world.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace sortie {
namespace {

using namespace std::chrono_literals;

constexpr auto kInterruptEvery = 100ms;
constexpr auto kLongWait = 200ms;
// Small enough for a frame, and not to hold up heartbeats.
constexpr size_t kPieceBytes = size_t{4} << 20;

// The first byte of a piece.
constexpr char kMoreFollows = '+';
constexpr char kLastPiece = '.';
// The first byte of a result. A number and a space follow: the sender's rank, or the line.
constexpr char kWaiting = 'w';
constexpr char kPatient = 'p';
constexpr char kFlushed = 'f';
constexpr char kOfALine = 'l';

std::string flushed_key(int rank) {
  return fmt::format("flushed/{}", rank);
}

}  // namespace

class World::Line final : public Control {
 public:
  Line(World& world, int id) : world_(world), shared_(*world.control_), id_(id) {}
  Line(const Line&) = delete;
  Line& operator=(const Line&) = delete;
  ~Line() override {
    const std::scoped_lock lock(world_.listeners_mutex_);
    world_.listeners_.erase(id_);
  }

  void set(const std::string& key, const std::string& value) override {
    shared_.set(own(key), value);
  }
  std::string get(const std::string& key) override { return shared_.get(own(key)); }
  std::optional<std::string> take(const std::string& key,
                                  std::chrono::milliseconds patience) override {
    return shared_.take(own(key), patience);
  }
  void send_result(const std::string& result) override {
    shared_.send_result(fmt::format("{}{} {}", kOfALine, id_, result));
  }
  void set_witness(Witness* witness) override {
    witness != nullptr ? shared_.set_witness(witness) : world_.rest_witness();
  }
  void check() const override { world_.check(); }
  void fail(const std::string& cause) override { shared_.fail(cause); }
  void note_progress() override { shared_.note_progress(); }
  void set_awaiting_input(bool awaiting) override { shared_.set_awaiting_input(awaiting); }
  bool stop_requested() const override { return world_.requests_.stop; }
  void finish(const std::function<void()>& conclude) override { shared_.finish(conclude); }
  std::string local_address() const override { return shared_.local_address(); }

 private:
  std::string own(const std::string& key) const {
    return key == kClockKey ? key : fmt::format("line {}/{}", id_, key);
  }

  World& world_;
  Control& shared_;
  int id_;
};

World::World(ControlOptions options, const Requests& requests, std::function<void()> interrupt)
    : rank_(options.rank),
      size_(options.world_size),
      requests_(requests),
      interrupt_(std::move(interrupt)),
      abandon_(std::move(options.abandon)),
      time_to_return_(options.heartbeat_timeout),
      waits_(size_) {
  options.on_result = [this](const std::string& result) { hear(result); };
  options.abandon = [this](const std::exception_ptr& failure) { consider_abandoning(failure); };
  // Another rank may send a result as soon as it has joined, and hear() needs control_.
  const std::scoped_lock lock(listeners_mutex_);
  session_ = std::make_unique<Session>(std::move(options));
  control_ = &session_->control();
}

World::~World() = default;

void World::enter(std::string doing, Call call) {
  caller_ = std::this_thread::get_id();
  entered_at_ = Clock::now();
  interrupt_due_ = entered_at_ + kInterruptEvery;
  wait_told_ = false;
  {
    const std::scoped_lock lock(mutex_);
    own_ = {own_.call + 1, std::move(doing), call == Call::kEnd};
    inside_ = true;
    excuse_pause();
  }
  set_housekeeping(call == Call::kHousekeeping);
}

void World::leave() {
  caller_ = std::thread::id();
  set_housekeeping(false);
  const std::scoped_lock lock(mutex_);
  inside_ = false;
  awaited_.reset();
  excuse_pause();
}

void World::set_housekeeping(bool housekeeping) {
  housekeeping_ = housekeeping;
  rest_witness();
}

void World::rest_witness() {
  control_->set_witness(housekeeping_ ? nullptr : this);
}

// While rank 0 awaits input, the job counts as making progress.
void World::excuse_pause() {
  const auto waits_for_this_rank = [&](const Wait& wait) {
    return wait.call > own_.call && !wait.patient;
  };
  if (rank_ != 0) return;
  control_->set_awaiting_input(inside_ ? own_.patient
                                       : std::ranges::none_of(waits_, waits_for_this_rank));
}

std::optional<Activity> World::testify() {
  const std::scoped_lock lock(mutex_);
  if (!inside_) return Activity{"is in the script's own code, outside any call of a Pipeline"};
  if (!awaited_) return Activity{own_.doing + ", and is busy in it"};
  return Activity{fmt::format("{}, and waits for rank {}", own_.doing, *awaited_), true};
}

void World::check() {
  control_->check();
  if (caller_.load(std::memory_order_relaxed) != std::this_thread::get_id()) return;
  const Clock::time_point now = Clock::now();
  if (now < interrupt_due_) return;
  interrupt_due_ = now + kInterruptEvery;
  interrupt_();
  if (size_ == 1 || now - entered_at_ < kLongWait || std::exchange(wait_told_, true)) return;
  control_->send_result(
      fmt::format("{}{} {} {}", own_.patient ? kPatient : kWaiting, rank_, own_.call, own_.doing));
}

std::string World::key(int from, int to, const std::string& tag) const {
  return fmt::format("call {} {}/{} to {}/{}", own_.call, own_.doing, from, to, tag);
}

void World::post(int to, const std::string& tag, std::string_view bytes) {
  const std::string name = key(rank_, to, tag);
  for (int index = 0;; ++index) {
    const bool last = bytes.size() <= kPieceBytes;
    std::string piece(1, last ? kLastPiece : kMoreFollows);
    piece += bytes.substr(0, kPieceBytes);
    control_->set(fmt::format("{}/{}", name, index), piece);
    if (last) return;
    bytes.remove_prefix(kPieceBytes);
  }
}

std::string World::collect(int from, const std::string& tag) {
  const std::string name = key(from, rank_, tag);
  std::string bytes;
  for (int index = 0;; ++index) {
    const std::string piece = await(from, fmt::format("{}/{}", name, index));
    bytes.append(piece, 1);
    if (piece[0] == kLastPiece) return bytes;
  }
}

// Needs no deadline of its own: without progress, rank 0 declares a stall.
std::string World::await(int from, const std::string& key) {
  const auto note = [&](std::optional<int> awaited) {
    const std::scoped_lock lock(mutex_);
    awaited_ = awaited;
  };
  note(from);
  if (housekeeping_) control_->set_witness(this);
  std::optional<std::string> value;
  while (!(value = control_->take(key, kInterruptEvery))) check();
  if (housekeeping_) rest_witness();
  note(std::nullopt);
  control_->note_progress();
  return std::move(*value);
}

std::unique_ptr<Control> World::open_line(std::function<void(const std::string&)> on_result) {
  auto line = std::make_unique<Line>(*this, ++lines_);
  const std::scoped_lock lock(listeners_mutex_);
  listeners_[lines_] = std::move(on_result);
  return line;
}

void World::flush_results() {
  control_->send_result(fmt::format("{}{} ", kFlushed, rank_));
  for (int rank = 0; rank_ == 0 && rank < size_; ++rank) await(rank, flushed_key(rank));
}

void World::hear(const std::string& result) {
  const std::scoped_lock lock(listeners_mutex_);
  const size_t space = result.find(' ');
  const int number = std::stoi(result.substr(1, space - 1));
  const std::string rest = result.substr(space + 1);
  if (result[0] == kFlushed) return control_->set(flushed_key(number), "");
  if (result[0] == kOfALine) {
    const auto listener = listeners_.find(number);
    if (listener != listeners_.end() && listener->second) listener->second(rest);
    return;
  }
  hear_of_wait(number, {std::stoll(rest), rest.substr(rest.find(' ') + 1), result[0] == kPatient});
}

void World::hear_of_wait(int rank, const Wait& wait) {
  const std::scoped_lock lock(mutex_);
  waits_.at(rank) = wait;
  for (int other = 0; other < size_; ++other) {
    if (waits_[other].call != wait.call || waits_[other].doing == wait.doing) continue;
    throw RunError(fmt::format(
        "the ranks disagree: rank {} {}, while rank {} {}. Every rank must make the same calls of "
        "its Pipelines, in the same order.",
        other, waits_[other].doing, rank, wait.doing));
  }
  excuse_pause();
}

// A script may catch the failure and go on, so only a call that does not return ends the process.
void World::consider_abandoning(const std::exception_ptr& failure) {
  if (caller_.load() == std::thread::id()) return failed_at_.reset();
  if (!failed_at_) failed_at_ = Clock::now();
  if (abandon_ && Clock::now() - *failed_at_ > time_to_return_) abandon_(failure);
}

}  // namespace sortie
