// Rank 0's side of the star: it seats the ranks, keeps the store, and decides how the job ends.

#include <fmt/core.h>

#include <algorithm>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "base/text.h"
#include "carrier/control/greeting.h"
#include "carrier/control/inquiry.h"
#include "carrier/control/line.h"
#include "carrier/control/master.h"

namespace sortie {
namespace {

using namespace std::chrono_literals;
using wire::ControlFrame;
using wire::Verdict;

// A dying rank breaks its peers' connections, and their complaints can overtake the news of its
// death. So a reported failure waits this long for a death to outrank it.
constexpr auto kGraceForADeath = 50ms;
// How long the hub stays for ranks to take the outcome, and for late ones to hear a refusal.
constexpr auto kLinger = 500ms;
constexpr auto kLingerAfterRefusal = 3s;
constexpr auto kPatienceForAnswers = 2s;
// One signal may reach many ranks, and each passes it on with its next heartbeat.
constexpr auto kSameRequest = 500ms;
constexpr std::chrono::milliseconds kTimeForHousekeeping = 600s;

// "rank 2 is", "ranks 1, 3-7 are".
std::string ranks_are(const std::vector<int>& ranks) {
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    runs.push_back(first == last ? std::to_string(ranks[first])
                                 : fmt::format("{}-{}", ranks[first], ranks[last]));
  }
  return ranks.size() == 1 ? "rank " + runs[0] + " is" : "ranks " + join(runs) + " are";
}

template <typename Map>
std::string describe(const Map& fingerprint, const std::string& name) {
  const auto found = fingerprint.find(name);
  return found == fingerprint.end() ? "none" : quote(found->second);
}

// Empty if the rank belongs to the same job as rank 0.
std::string difference(const ControlOptions& own, const wire::Hello& hello) {
  if (hello.world_size() != own.world_size || hello.rank() < 0 || hello.rank() >= own.world_size) {
    return fmt::format(
        "rank {} was started in a world size of {}, but rank 0 in one of {}. Start all ranks with "
        "the same job and mesh.",
        hello.rank(), hello.world_size(), own.world_size);
  }
  std::set<std::string> names;
  for (const auto& entry : own.fingerprint) names.insert(entry.first);
  for (const auto& entry : hello.fingerprint()) names.insert(entry.first);
  std::vector<std::string> parts;
  for (const std::string& name : names) {
    const std::string theirs = describe(hello.fingerprint(), name);
    const std::string ours = describe(own.fingerprint, name);
    if (theirs == ours) continue;
    parts.push_back(fmt::format("its {} ({} against {})", printable(name), theirs, ours));
  }
  if (parts.empty()) return "";
  // Most differences change the plan, so it is named only if nothing else is.
  if (parts.size() > 1) {
    std::erase_if(parts, [](const std::string& part) { return part.starts_with("its plan ("); });
  }
  return fmt::format(
      "rank {} differs from rank 0 in {}. Start all ranks with the same program, job, flags and "
      "files.",
      hello.rank(), join(parts, " and "));
}

class Hub final : public Line {
 public:
  Hub(const ControlOptions& options, MasterListener listener, Receiver receiver)
      : options_(options),
        receiver_(std::move(receiver)),
        posting_(std::move(listener.store)),
        seats_(options.world_size),
        expected_(options.world_size),
        rendezvous_ends_(options.rendezvous_timeout) {
    if (listener.socket) gate_.emplace(std::move(listener.socket), options.token);
    count_in();
  }
  ~Hub() override { withdraw_port(); }

  void send(ControlFrame frame) override { handle(0, std::move(frame)); }

  AwakeTime watch(Poller& poller) const override {
    if (gate_) gate_->watch(poller);
    for (const Guest& guest : guests_) guest.channel.watch(poller);
    if (outcome_) return AwakeTime::max();
    if (reported_) return grace_ends_ - now_;
    return started() ? AwakeTime::max() : rendezvous_ends_ - now_;
  }

  void serve(const Poller& poller, AwakeTime now) override {
    now_ = now;
    for (Guest& guest : guests_) hear(guest, poller);
    guests_.remove_if([](const Guest& guest) { return !guest.channel.is_open(); });
    if (gate_) {
      for (Socket& socket : gate_->admit(poller)) welcome(std::move(socket));
    }
    if (reported_ && now_ >= grace_ends_) end_with(*reported_);
    if (!outcome_ && !started() && now_ >= rendezvous_ends_) end_with(missing());
    if (concluded_) release_master();
    if (!outcome_ && !reported_ && !concluded_) watch_progress();
    if (outcome_ && !awaits_latecomers()) gate_.reset();
  }

  bool has_last_words() const override {
    if (!outcome_) return reported_.has_value();
    if (now_ >= linger_ends_) return false;
    const Verdict& verdict = outcome_->verdict();
    return awaits_latecomers() || std::ranges::any_of(guests_, [&](const Guest& guest) {
             return verdict.kind() != Verdict::LOST || guest.rank != verdict.rank();
           });
  }

  std::string local_address() const override { return address_.host; }

 private:
  static constexpr int kUnseated = -1;
  // A connection that knows the secret.
  struct Guest {
    Channel channel;
    int rank = kUnseated;
  };
  struct Seat {
    Channel* channel = nullptr;  // none for rank 0
    bool reported_failure = false;
    bool housekeeping = true;
  };
  struct Getter {
    int rank;
    int64_t request;
    bool takes;
  };

  bool started() const { return seated_ == options_.world_size; }

  bool awaits_latecomers() const {
    return outcome_->verdict().kind() == Verdict::REFUSED && arrivals_ < expected_;
  }

  void welcome(Socket socket) {
    // The master may be a wildcard, so ask a connection which address it came to.
    if (!started() && address_.is_loopback()) address_ = socket.local_endpoint();
    guests_.push_back({Channel(std::move(socket), now_)});
  }

  void hear(Guest& guest, const Poller& poller) {
    for (ControlFrame& frame : guest.channel.exchange(poller, now_)) {
      if (guest.rank != kUnseated) {
        handle(guest.rank, std::move(frame));
      } else if (frame.has_hello()) {
        seat(guest, frame.hello());
      }
    }
    const bool silent = guest.channel.silence(now_) > options_.heartbeat_timeout;
    if (guest.rank == kUnseated) {
      if (silent) guest.channel.close();
    } else if (!guest.channel.is_open()) {
      seats_[guest.rank].channel = nullptr;
      if (!seats_[guest.rank].reported_failure && !concluded_) end_with(died(guest.rank));
    } else if (silent) {
      end_with(frozen(guest.rank, options_.heartbeat_timeout));
    }
  }

  void seat(Guest& guest, const wire::Hello& hello) {
    ++arrivals_;
    expected_ = std::max(expected_, hello.world_size());
    std::string problem = difference(options_, hello);
    if (problem.empty() && (hello.rank() == 0 || seats_[hello.rank()].channel != nullptr)) {
      problem = fmt::format("two processes were started as rank {}. Give each its own rank.",
                            hello.rank());
    }
    if (problem.empty() && !outcome_) {
      guest.rank = hello.rank();
      seats_[guest.rank].channel = &guest.channel;
      // The hub gives up for the first rank that would, so that all hear who is missing.
      const std::chrono::milliseconds patience(
          std::clamp<int64_t>(hello.patience_ms(), 0, options_.rendezvous_timeout.count()));
      rendezvous_ends_ = std::min(rendezvous_ends_, now_ + patience);
      return count_in();
    }
    // A job that has started is not stopped by a process that it does not need.
    const ControlFrame refusal = verdict_frame(Verdict::REFUSED, hello.rank(), problem);
    if (!started()) end_with(refusal);
    guest.channel.send(outcome_.value_or(refusal));
  }

  void count_in() {
    if (++seated_ < options_.world_size) return;
    withdraw_port();
    tell_all(signal_frame(ControlFrame::ALL_JOINED));
  }

  void withdraw_port() {
    if (const auto posting = std::exchange(posting_, std::nullopt)) posting->withdraw_port();
  }

  ControlFrame missing() const {
    std::vector<int> ranks;
    for (int rank = 1; rank < options_.world_size; ++rank) {
      if (seats_[rank].channel == nullptr) ranks.push_back(rank);
    }
    return verdict_frame(
        Verdict::LOST, ranks.front(),
        fmt::format("{} missing after {}. Check that all {} ranks started, and can reach {}.",
                    ranks_are(ranks), format_seconds(options_.rendezvous_timeout),
                    options_.world_size, printable(options_.master)));
  }

  void handle(int rank, ControlFrame frame) {
    if (outcome_ || concluded_) return;
    switch (frame.kind_case()) {
      case ControlFrame::kVerdict:
        return weigh(rank, std::move(frame));
      case ControlFrame::kHeartbeat:
        return hear_heartbeat(rank, std::move(frame));
      case ControlFrame::kSignal:
        return frame.signal() == ControlFrame::REPORT_WANTED ? want_report()
                                                             : advance(frame.signal());
      case ControlFrame::kActivity:
        if (inquiry_) inquiry_->answer(rank, {frame.activity().text(), frame.activity().waiting()});
        return;
      case ControlFrame::kStoreSet:
        return set(frame.store_set());
      case ControlFrame::kStoreGet:
        return get(frame.store_get().key(),
                   {rank, frame.store_get().request(), frame.store_get().take()});
      case ControlFrame::kParcel:
        frame.mutable_parcel()->set_rank(rank);
        return tell(0, std::move(frame));
      case ControlFrame::kReceipt:
        if (rank == 0) tell(frame.receipt().rank(), frame);
        return;
      default:
        return;
    }
  }

  void weigh(int rank, ControlFrame proposal) {
    seats_[rank].reported_failure = true;
    if (proposal.verdict().kind() != Verdict::FAILED || options_.world_size == 1) {
      end_with(proposal);
    } else if (!reported_) {
      reported_ = std::move(proposal);
      grace_ends_ = now_ + kGraceForADeath;
    }
  }

  // The hub's own heartbeats keep time with rank 0's.
  void hear_heartbeat(int rank, ControlFrame frame) {
    if (frame.heartbeat().progressed() || !started()) last_progress_ = now_;
    seats_[rank].housekeeping = frame.heartbeat().housekeeping();
    stopping_ |= frame.heartbeat().stopping();
    if (rank != 0) return;
    frame.mutable_heartbeat()->set_stopping(stopping_);
    tell_all(frame);
  }

  std::chrono::milliseconds stall_limit() const {
    const bool housekeeping = std::ranges::any_of(seats_, &Seat::housekeeping);
    return std::max(options_.stall_timeout, housekeeping ? kTimeForHousekeeping : 0ms);
  }

  void want_report() {
    if (report_wanted_ || now_ < next_request_) return;
    report_wanted_ = true;
    next_request_ = now_ + kSameRequest;
  }

  void watch_progress() {
    const bool stalled = now_ - last_progress_ >= stall_limit();
    if (!inquiry_ && (stalled || report_wanted_)) inquire();
    if (!inquiry_ || (!inquiry_->complete() && now_ < inquiry_ends_)) return;
    const Inquiry answers = *std::exchange(inquiry_, std::nullopt);
    if (std::exchange(report_wanted_, false) || stalled) {
      ControlFrame frame;
      frame.set_report(answers.report());
      tell(0, std::move(frame));
    }
    if (!stalled) return;
    end_with(verdict_frame(Verdict::STALLED, 0,
                           fmt::format("no rank has made progress for {}: {}. If one operator "
                                       "takes that long, raise --stall-timeout.",
                                       format_seconds(stall_limit()), answers.suspects())));
  }

  void inquire() {
    inquiry_.emplace(options_.world_size);
    inquiry_ends_ = now_ + kPatienceForAnswers;
    for (int rank = 1; rank < options_.world_size; ++rank) {
      if (seats_[rank].channel == nullptr) inquiry_->answer(rank, {"has not joined"});
    }
    tell_all(signal_frame(ControlFrame::INQUIRY));
  }

  void advance(ControlFrame::Signal signal) {
    if (reported_) return;
    if (signal == ControlFrame::CONCLUDED) {
      concluded_ = true;
      for (int rank = 1; rank < options_.world_size; ++rank) {
        tell(rank, signal_frame(ControlFrame::RELEASED));
      }
      release_master();
    } else if (signal == ControlFrame::FINISHED && ++finished_ == options_.world_size) {
      tell(0, signal_frame(ControlFrame::ALL_FINISHED));
    }
  }

  // Rank 0 stays until the others have hung up, so that it can still name one that is frozen.
  void release_master() {
    if (std::ranges::none_of(seats_, &Seat::channel))
      end_with(signal_frame(ControlFrame::RELEASED));
  }

  void set(const wire::StoreEntry& entry) {
    store_[entry.key()] = entry.value();
    if (const auto waiting = getters_.extract(entry.key())) {
      for (const Getter& getter : waiting.mapped()) get(entry.key(), getter);
    }
  }

  void get(const std::string& key, Getter getter) {
    if (key == kClockKey) {
      store_[key] = std::to_string(std::chrono::steady_clock::now().time_since_epoch() / 1ns);
    }
    const auto found = store_.find(key);
    if (found == store_.end()) return getters_[key].push_back(getter);
    ControlFrame answer;
    answer.mutable_store_answer()->set_request(getter.request);
    answer.mutable_store_answer()->set_value(found->second);
    if (getter.takes) store_.erase(found);
    tell(getter.rank, std::move(answer));
  }

  void end_with(const ControlFrame& outcome) {
    if (outcome_) return;
    outcome_ = outcome;
    const bool refused = outcome.verdict().kind() == Verdict::REFUSED;
    linger_ends_ = now_ + (refused ? kLingerAfterRefusal : kLinger);
    tell_all(outcome);
  }

  void tell(int rank, ControlFrame frame) {
    if (rank == 0) {
      receiver_(std::move(frame));
    } else if (seats_[rank].channel != nullptr) {
      seats_[rank].channel->send(frame);
    }
  }

  // Rank 0 hears last, so that it does not act before the others have been told.
  void tell_all(const ControlFrame& frame) {
    for (int rank = options_.world_size - 1; rank >= 0; --rank) tell(rank, frame);
  }

  const ControlOptions& options_;
  Receiver receiver_;
  AwakeTime now_{};

  std::optional<AgentStore> posting_;  // until all ranks have come
  std::optional<Gate> gate_;
  Endpoint address_{"127.0.0.1"};
  std::list<Guest> guests_;
  std::vector<Seat> seats_;
  int seated_ = 0;
  int arrivals_ = 1;  // seated or not, and rank 0
  int expected_;      // the largest world size that any of them was given
  AwakeTime rendezvous_ends_;

  std::map<std::string, std::string> store_;
  std::map<std::string, std::vector<Getter>> getters_;
  AwakeTime last_progress_{};
  int finished_ = 0;
  bool concluded_ = false;  // and all ranks but 0 have been released
  bool stopping_ = false;

  std::optional<Inquiry> inquiry_;
  AwakeTime inquiry_ends_{};
  bool report_wanted_ = false;
  AwakeTime next_request_{};

  std::optional<ControlFrame> reported_;  // the first failure that a rank reported
  AwakeTime grace_ends_{};
  std::optional<ControlFrame> outcome_;  // a verdict, or the release
  AwakeTime linger_ends_{};
};

}  // namespace

std::unique_ptr<Line> open_hub(const ControlOptions& options, Line::Receiver receiver) {
  return std::make_unique<Hub>(options, listen_as_master(options), std::move(receiver));
}

}  // namespace sortie
