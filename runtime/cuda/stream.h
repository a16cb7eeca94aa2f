#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <vector>

#include "runtime/event.h"

namespace sortie::cuda {

// A non-blocking stream of the current device, with a pool of events made up front.
//
// An event is reused only once its mark is known to be reached. Else a mark that the host polls
// would come to stand for later work, which may be waiting for what the host does next.
class CudaStream final : public Stream {
 public:
  CudaStream();
  CudaStream(const CudaStream&) = delete;
  CudaStream& operator=(const CudaStream&) = delete;
  // Does not wait for the stream's work.
  ~CudaStream() override;

  cudaStream_t handle() const { return stream_; }

  Event record();
  // Throws RunError if the device has failed.
  bool reached(uint64_t mark) const override;
  // As Device::wait: false only for an unfinished event of something other than a CudaStream.
  [[nodiscard]] bool wait(const Event& event);

 private:
  void add_events(size_t count);
  // Of a mark that is not known to be reached.
  cudaEvent_t event_of(uint64_t mark) const { return events_[mark % events_.size()]; }

  cudaStream_t stream_ = nullptr;
  std::vector<cudaEvent_t> events_;
  uint64_t recorded_ = 0;
  mutable uint64_t reached_ = 0;
};

}  // namespace sortie::cuda
