#include "runtime/cuda/event_stopwatch.h"

#include <type_traits>
#include <vector>

#include "runtime/cuda/check.h"

namespace sortie::cuda {
namespace {

class EventStopwatch final : public Stopwatch {
 public:
  EventStopwatch(cudaStream_t stream, size_t marks) : stream_(stream) {
    events_.reserve(marks);
    while (events_.size() < marks) {
      cudaEvent_t event = nullptr;
      check(cudaEventCreateWithFlags(&event, cudaEventDefault), "cudaEventCreateWithFlags");
      events_.emplace_back(event);
    }
  }

  void mark(size_t number) override {
    check(cudaEventRecord(events_.at(number).get(), stream_), "cudaEventRecord");
  }

  std::optional<std::chrono::nanoseconds> between(size_t earlier, size_t later) const override {
    const cudaError_t status = cudaEventQuery(events_.at(later).get());
    if (status == cudaErrorNotReady) return std::nullopt;
    check(status, "work on the GPU");
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, events_.at(earlier).get(), events_.at(later).get()),
          "cudaEventElapsedTime");
    return std::chrono::round<std::chrono::nanoseconds>(
        std::chrono::duration<double, std::milli>(milliseconds));
  }

 private:
  struct Destroy {
    void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
  };

  cudaStream_t stream_;
  std::vector<std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, Destroy>> events_;
};

}  // namespace

std::unique_ptr<Stopwatch> make_event_stopwatch(cudaStream_t stream, size_t marks) {
  return std::make_unique<EventStopwatch>(stream, marks);
}

}  // namespace sortie::cuda
