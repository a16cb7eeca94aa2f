#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>

#include "runtime/event.h"

namespace sortie::cuda {

// A non-blocking stream of the current device, with a pool of events made up front.
//
// Mark m uses event m % kEvents. When an event is reused, an old mark comes to stand for a later
// point. That is safe: the later point was issued before anyone could wait on it, and waiting for
// earlier-issued work cannot deadlock.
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
  static constexpr size_t kEvents = 64;

  cudaStream_t stream_ = nullptr;
  std::array<cudaEvent_t, kEvents> events_{};
  uint64_t recorded_ = 0;
  mutable uint64_t reached_ = 0;
};

}  // namespace sortie::cuda
