#include "runtime/cuda/stream.h"

#include "runtime/cuda/check.h"

namespace sortie::cuda {

CudaStream::CudaStream() {
  check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  constexpr size_t kUsualEvents = 128;
  add_events(kUsualEvents);
}

void CudaStream::add_events(size_t count) {
  std::vector<cudaEvent_t> events(events_.size() + count);
  for (size_t age = 0; age < events_.size(); ++age) {
    events[(recorded_ - age) % events.size()] = event_of(recorded_ - age);
  }
  for (cudaEvent_t& event : events) {
    if (event != nullptr) continue;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
  }
  events_ = std::move(events);
}

CudaStream::~CudaStream() {
  for (cudaEvent_t event : events_) cudaEventDestroy(event);
  cudaStreamDestroy(stream_);
}

Event CudaStream::record() {
  // The pool grows only while the host is further ahead than it has ever been.
  if (recorded_ >= events_.size() && !reached(recorded_ + 1 - events_.size()))
    add_events(events_.size());
  check(cudaEventRecord(event_of(++recorded_), stream_), "cudaEventRecord");
  return {this, recorded_};
}

bool CudaStream::reached(uint64_t mark) const {
  if (mark <= reached_) return true;
  const cudaError_t status = cudaEventQuery(event_of(mark));
  if (status == cudaErrorNotReady) return false;
  check(status, "work on the GPU");
  reached_ = mark;
  return true;
}

bool CudaStream::wait(const Event& event) {
  const auto* other = dynamic_cast<const CudaStream*>(event.stream);
  if (other == nullptr) return event.done();
  if (other != this && event.mark > other->reached_) {
    check(cudaStreamWaitEvent(stream_, other->event_of(event.mark), 0), "cudaStreamWaitEvent");
  }
  return true;
}

}  // namespace sortie::cuda
