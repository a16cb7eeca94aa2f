// Groups between hosts. The collectives are built from sends and receives: Gloo's own cannot be
// interrupted, and sum in an order that depends on the position.
#include <condition_variable>
#include <deque>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <utility>

#include "runtime/comm/gloo_channel.h"
#include "runtime/comm/host_ring.h"
#include "runtime/comm/vector_loops.h"

namespace sortie {
namespace {

constexpr size_t kChunkBytes = size_t{2} << 20;
// Up to this much traffic, sending everything to everyone is faster than a second exchange.
constexpr size_t kOnePhaseBytes = size_t{256} << 10;

class GlooRing final : public HostRing {
 public:
  GlooRing(const RingSpec& spec, Doorbell& doorbell, GlooChannels channels)
      : HostRing(spec, doorbell),
        signatures_(members()),
        addends_(members()),
        scratch_(scratch_bytes()),
        channels_(std::move(channels)),
        worker_([this] { work(); }) {}

  ~GlooRing() override {
    {
      const std::lock_guard lock(mutex_);
      closing_ = true;
    }
    changed_.notify_one();
    for (const auto& channel : channels_) channel->interrupt();
    worker_.join();
  }

 private:
  // What goes to one peer in an exchange, and what comes from it.
  struct Swap {
    std::span<const std::byte> out;
    std::span<std::byte> in;
  };

  void start(const RingOperation& operation) override {
    {
      const std::lock_guard lock(mutex_);
      jobs_.push_back(operation);
    }
    changed_.notify_one();
  }

  // The rest runs on the worker.

  void work() try {
    const NoSigpipe no_sigpipe;
    for (const RingOperation* job = next_job(nullptr); job != nullptr; job = next_job(job)) {
      carry_out(*job);
      finish_oldest();
      doorbell().ring();
    }
  } catch (const std::exception& error) {
    fail(error.what());
  }

  void carry_out(const RingOperation& operation) {
    switch (operation.signature.kind) {
      case Signature::Kind::kTransfer:
        throw std::logic_error("a group got a transfer");
      case Signature::Kind::kSum:
        return sum(operation);
      case Signature::Kind::kGather:
        return gather(operation);
      case Signature::Kind::kScatterSum:
        return scatter_sum(operation);
      case Signature::Kind::kBroadcast:
        return spread(operation);
    }
  }

  const RingOperation* next_job(const RingOperation* finished) {
    std::unique_lock lock(mutex_);
    if (finished != nullptr) jobs_.pop_front();
    changed_.wait(lock, [this] { return closing_ || !jobs_.empty(); });
    return closing_ ? nullptr : &jobs_.front();
  }

  void gather(const RingOperation& operation) {
    const size_t bytes = operation.signature.bytes;
    exchange(&operation.signature, [&](size_t peer) {
      return Swap{{operation.input, bytes}, {operation.output + peer * bytes, bytes}};
    });
  }

  void sum(const RingOperation& operation) {
    const Signature& signature = operation.signature;
    const bool two_phases = members() > 2 && signature.bytes * members() > kOnePhaseBytes;
    for (size_t index = 0; index < count_chunks(signature.bytes, kChunkBytes); ++index) {
      const ByteRange chunk = chunk_of(signature.bytes, kChunkBytes, index);
      const auto part = [&](auto* data, size_t member) {
        const ByteRange range =
            two_phases ? part_of(chunk.size, members(), member) : ByteRange{0, chunk.size};
        return std::span(data + chunk.begin + range.begin, range.size);
      };
      const std::span<std::byte> mine = part(operation.output, me());
      sum_parts(signature, index == 0, mine,
                [&](size_t member) { return part(operation.input, member); });
      if (!two_phases) continue;
      exchange(nullptr, [&](size_t peer) { return Swap{mine, part(operation.output, peer)}; });
    }
  }

  void scatter_sum(const RingOperation& operation) {
    const size_t bytes = operation.signature.bytes;
    const size_t piece_bytes = part_of(kChunkBytes, members(), 0).size;
    for (size_t index = 0; index < count_chunks(bytes, piece_bytes); ++index) {
      const ByteRange piece = chunk_of(bytes, piece_bytes, index);
      sum_parts(operation.signature, index == 0, {operation.output + piece.begin, piece.size},
                [&](size_t member) {
                  return std::span(operation.input + member * bytes + piece.begin, piece.size);
                });
    }
  }

  // Sends each peer `input_for` it, and sums what all have for this member.
  template <typename InputFor>
  void sum_parts(const Signature& signature, bool first, std::span<std::byte> output,
                 InputFor input_for) {
    exchange(first ? &signature : nullptr, [&](size_t peer) {
      std::byte* addend = scratch_.data() + (peer - (peer > me() ? 1 : 0)) * output.size();
      addends_[peer] = addend;
      return Swap{input_for(peer), {addend, output.size()}};
    });
    addends_[me()] = input_for(me()).data();
    sum_in_order(output.data(), addends_, output.size(), signature.dtype());
  }

  void spread(const RingOperation& operation) {
    const size_t root = operation.signature.root;
    const std::span data(operation.output, operation.signature.bytes);
    exchange(&operation.signature, [&](size_t peer) {
      return Swap{data.first(me() == root ? data.size() : 0),
                  data.first(peer == root ? data.size() : 0)};
    });
  }

  // Swaps with all peers at once. An operation's first exchange also swaps its signature.
  template <typename SwapWith>
  void exchange(const Signature* signature, SwapWith swap_with) {
    for (const auto& channel : channels_) {
      const size_t peer = channel->member();
      const Swap swap = swap_with(peer);
      if (signature) channel->receive(std::as_writable_bytes(std::span(&signatures_[peer], 1)));
      channel->receive(swap.in);
      if (signature) channel->send(std::as_bytes(std::span(signature, 1)));
      channel->send(swap.out);
    }
    if (signature) {
      await_swaps();
      for (const auto& channel : channels_) {
        check_same(*signature, signatures_[channel->member()], channel->member());
      }
    }
    await_swaps();
  }

  void await_swaps() {
    for (const auto& channel : channels_) {
      channel->await_receive();
      channel->await_send();
    }
  }

  // The others' parts of a chunk; for two members, a whole one.
  size_t scratch_bytes() const {
    static_assert(kOnePhaseBytes <= kChunkBytes);
    return members() * part_of(kChunkBytes, members(), 0).size;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<RingOperation> jobs_;  // a deque, as Gloo holds pointers into it
  bool closing_ = false;
  std::vector<Signature> signatures_;
  std::vector<const std::byte*> addends_;
  std::vector<std::byte> scratch_;
  GlooChannels channels_;  // closed before the memory above is freed
  std::thread worker_;
};

class GlooLibrary final : public RingLibrary {
 public:
  explicit GlooLibrary(const RingContext& context)
      : store_(context.store), doorbell_(context.doorbell), device_(context.address) {}

  std::unique_ptr<Ring> connect(const RingSpec& spec) override {
    return std::make_unique<GlooRing>(spec, doorbell_, device_.connect(spec, store_));
  }

 private:
  Store& store_;
  Doorbell& doorbell_;
  GlooDevice device_;
};

}  // namespace

std::unique_ptr<RingLibrary> make_gloo_library(const RingContext& context) {
  return std::make_unique<GlooLibrary>(context);
}

}  // namespace sortie
