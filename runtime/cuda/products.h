// Matrix products on cuBLASLt, which is loaded at run time.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <string>

#include "base/conversions.h"
#include "runtime/cuda/gpu.h"

namespace sortie::cuda {

// Rows of floats or of BFloat16 in device memory. Strides count elements.
struct Matrix {
  Matrix(const float* first, int64_t rows_apart, int64_t batches_apart = 0)
      : data(first), stride(rows_apart), batch_stride(batches_apart) {}
  Matrix(const BFloat16* first, int64_t rows_apart, int64_t batches_apart = 0)
      : data(first), stride(rows_apart), batch_stride(batches_apart), is_bf16(true) {}

  Matrix transposed(bool flip = true) const {
    Matrix matrix = *this;
    matrix.is_transposed = is_transposed != flip;
    return matrix;
  }

  const void* data;
  int64_t stride;
  int64_t batch_stride;
  bool is_bf16 = false;
  bool is_transposed = false;  // the rows in memory are the operand's columns
};

// c [rows, columns] = a [rows, depth] b [depth, columns], for each of the batches. a and b have one
// element type, and sums are F32.
struct Product {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  Matrix a;
  Matrix b;
  float* c = nullptr;
  int64_t c_stride = 0;
  int64_t batches = 1;
  int64_t c_batch_stride = 0;
  bool accumulate = false;  // add to c, which is otherwise not read
};

// One handle and one workspace, for one stream of the current device.
class Products {
 public:
  // With Precision::kTf32, float operands are rounded to TF32. Throws RunError without cuBLASLt.
  Products(cudaStream_t stream, Precision precision);
  Products(const Products&) = delete;
  Products& operator=(const Products&) = delete;
  ~Products();

  // Enqueues a product with no dimension of 0. Throws RunError if cuBLASLt has no algorithm for it.
  void multiply(const Product& product);
  // Also adds `bias` [columns] to each row. Enqueues nothing if cuBLASLt cannot do both at once.
  [[nodiscard]] bool multiply_with_bias(const Product& product, const float* bias);

 private:
  class State;
  std::unique_ptr<State> state_;
};

// "13.1.0". Throws RunError if the library cannot be loaded.
std::string cublaslt_version();

}  // namespace sortie::cuda
