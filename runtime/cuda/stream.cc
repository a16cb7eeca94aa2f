#include "runtime/cuda/stream.h"

#include "runtime/cuda/check.h"

namespace sortie::cuda {

CudaStream::CudaStream() {
  check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  for (cudaEvent_t& event : events_) {
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
  }
}

CudaStream::~CudaStream() {
  for (cudaEvent_t event : events_) cudaEventDestroy(event);
  cudaStreamDestroy(stream_);
}

Event CudaStream::record() {
  check(cudaEventRecord(events_[++recorded_ % kEvents], stream_), "cudaEventRecord");
  return {this, recorded_};
}

bool CudaStream::reached(uint64_t mark) const {
  if (mark <= reached_) return true;
  const cudaError_t status = cudaEventQuery(events_[mark % kEvents]);
  if (status == cudaErrorNotReady) return false;
  check(status, "work on the GPU");
  reached_ = mark;
  return true;
}

bool CudaStream::wait(const Event& event) {
  const auto* other = dynamic_cast<const CudaStream*>(event.stream);
  if (other == nullptr) return event.done();
  if (other != this && event.mark > other->reached_) {
    check(cudaStreamWaitEvent(stream_, other->events_[event.mark % kEvents], 0),
          "cudaStreamWaitEvent");
  }
  return true;
}

}  // namespace sortie::cuda
