#pragma once

#include <cstring>
#include <memory>
#include <vector>

#include "runtime/cuda/kernels/common.cuh"

namespace sortie::cuda {

// Constants that a factory puts on the device. Copies share the memory, and the last one frees it.
template <typename T>
class Table {
 public:
  Table() = default;
  Table(const std::vector<T>& entries, const KernelContext& context) : size_(std::ssize(entries)) {
    if (entries.empty()) return;
    const size_t bytes = entries.size() * sizeof(T);
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes), "cudaMalloc for a kernel's table");
    memory_.reset(static_cast<T*>(memory), cudaFree);

    void* staging = nullptr;
    check(cudaMallocHost(&staging, bytes), "cudaMallocHost for a kernel's table");
    const std::shared_ptr<void> owner(staging, cudaFreeHost);
    std::memcpy(staging, entries.data(), bytes);
    check(cudaMemcpyAsync(memory, staging, bytes, cudaMemcpyHostToDevice, context.stream()),
          "cudaMemcpyAsync");
    check(cudaStreamSynchronize(context.stream()), "cudaStreamSynchronize");
  }

  Span<const T> entries() const { return {memory_.get(), size_}; }

 private:
  std::shared_ptr<T> memory_;
  int64_t size_ = 0;
};

}  // namespace sortie::cuda
