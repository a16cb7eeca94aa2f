// A linear layer's three products. F32 and TF32 multiply the tensors where they lie. BF16
// multiplies rounded copies, a block of tokens at a time.
#include <bit>

#include "runtime/cuda/kernels/packing.cuh"

namespace sortie::cuda {
namespace {

// A tensor [..., width] has a row for each of its "tokens".
int64_t tokens_of(const Shape& shape) {
  int64_t tokens = 1;
  for (int axis = 0; axis + 1 < shape.rank(); ++axis) tokens *= shape[axis];
  return tokens;
}

Window rows_of(Range rows, int64_t width) {
  return {.rows = rows.size, .columns = width, .stride = width, .offset = rows.begin * width};
}

// How many tokens to round at a time. A power of two fills cuBLASLt's tiles.
int64_t block_of_tokens(const KernelSpec& spec, int64_t bytes_per_token) {
  const int64_t most = tokens_of(with_rows(spec.inputs[0].shard.local(), spec.max_rows));
  const auto fitting =
      static_cast<uint64_t>(scratch_limit(spec) / std::max(bytes_per_token, int64_t{1}));
  return std::max(kPadding, std::min(most, static_cast<int64_t>(std::bit_floor(fitting))));
}

// cuBLASLt's fastest kernels need the output's rows aligned too. If they are not, as with a
// vocabulary of 50257, the product goes to scratch first.
int64_t staged_columns(int64_t columns) {
  return columns == padded(columns) ? 0 : padded(columns);
}

// y [tokens, columns] = x [tokens, depth] w + bias, where w may lie transposed.
class TimesWeight {
 public:
  TimesWeight(const KernelSpec& spec, KernelContext& context, bool transpose)
      : context_(&context),
        products_(&context.products()),
        transpose_(transpose),
        depth_(spec.inputs[1].shard.local()[transpose ? 1 : 0]),
        columns_(spec.inputs[1].shard.local()[transpose ? 0 : 1]),
        weight_(transpose ? rows_of({0, columns_}, depth_) : rows_of({0, depth_}, columns_)),
        block_(block_of_tokens(spec, 2 * padded(depth_) + 4 * staged_columns(columns_))) {
    if (context.precision() != Precision::kBf16) return;
    Carver carver;
    carve(carver, block_);
    context.reserve_scratch(carver.bytes());
  }

  void operator()(const Launch& call) const {
    const int64_t tokens = tokens_of(call.inputs[0].shape);
    if (tokens == 0 || columns_ == 0) return;
    const Span<const float> x = input(call, 0);
    const Span<const float> w = input(call, 1);
    const Span<const float> bias = call.inputs.size() > 2 ? input(call, 2) : Span<const float>{};
    const Span<float> y = output(call);
    if (depth_ == 0) {
      unpack({}, bias, y, rows_of({0, tokens}, columns_), false, context_->stream());
    } else if (context_->precision() == Precision::kBf16) {
      multiply_rounded(tokens, x, w, bias, y);
    } else {
      multiply({tokens, columns_, depth_, Matrix(x.data, depth_),
                Matrix(w.data, weight_.stride).transposed(transpose_), y.data, columns_},
               bias);
    }
  }

 private:
  struct Scratch {
    Packed<BFloat16> w;
    Packed<BFloat16> x;
    Packed<float> y;
  };

  Scratch carve(Carver& carver, int64_t tokens) const {
    return {carver.take<BFloat16>(weight_.rows, weight_.columns),
            carver.take<BFloat16>(tokens, depth_),
            carver.take<float>(tokens, staged_columns(columns_))};
  }

  void multiply(const Product& product, Span<const float> bias) const {
    if (bias.size > 0 && products_->multiply_with_bias(product, bias.data)) return;
    products_->multiply(product);
    if (bias.size == 0) return;
    unpack({}, bias, {product.c, product.rows * columns_}, rows_of({0, product.rows}, columns_),
           true, context_->stream());
  }

  void multiply_rounded(int64_t tokens, Span<const float> x, Span<const float> w,
                        Span<const float> bias, Span<float> y) const {
    cudaStream_t stream = context_->stream();
    for (int64_t first = 0; first < tokens; first += block_) {
      const Range block{first, std::min(block_, tokens - first)};
      Carver carver(context_->scratch());
      const Scratch packed = carve(carver, block.size);
      if (first == 0) pack(w, weight_, packed.w, stream);
      pack(x, rows_of(block, depth_), packed.x, stream);
      const bool staged = packed.y.columns > 0;
      const Product product{block.size,
                            padded(columns_),
                            padded(depth_),
                            packed.x.from(),
                            packed.w.from().transposed(transpose_),
                            staged ? packed.y.row(0) : y.data + first * columns_,
                            padded(columns_)};
      if (staged) {
        products_->multiply(product);
        unpack(packed.y, bias, y, rows_of(block, columns_), false, stream);
      } else {
        multiply(product, bias);
      }
    }
  }

  KernelContext* context_;
  Products* products_;  // made with the kernel, and so before the first step
  bool transpose_;
  int64_t depth_;
  int64_t columns_;
  Window weight_;
  int64_t block_;
};

// dw [rows, columns] = left' right, with left [tokens, rows] and right [tokens, columns].
class WeightGradient {
 public:
  WeightGradient(const KernelSpec& spec, KernelContext& context)
      : context_(&context),
        products_(&context.products()),
        transposed_(spec.attributes.flag("transposed")),
        accumulate_(spec.accumulate),
        rows_(spec.outputs[0].shard.local()[0]),
        columns_(spec.outputs[0].shard.local()[1]),
        block_(block_of_tokens(spec, 2 * (padded(rows_) + padded(columns_)))) {
    if (context.precision() != Precision::kBf16) return;
    Carver carver;
    carve(carver, block_);
    context.reserve_scratch(carver.bytes());
  }

  void operator()(const Launch& call) const {
    if (rows_ == 0 || columns_ == 0) return;
    const int64_t tokens = tokens_of(call.inputs[0].shape);
    const Span<const float> left = input(call, transposed_ ? 1 : 0);
    const Span<const float> right = input(call, transposed_ ? 0 : 1);
    const Span<float> dw = output(call);
    if (tokens == 0) {
      if (!accumulate_) unpack({}, {}, dw, whole(), false, context_->stream());
    } else if (context_->precision() == Precision::kBf16) {
      multiply_rounded(tokens, left, right, dw);
    } else {
      products_->multiply({.rows = rows_,
                           .columns = columns_,
                           .depth = tokens,
                           .a = Matrix(left.data, rows_).transposed(),
                           .b = Matrix(right.data, columns_),
                           .c = dw.data,
                           .c_stride = columns_,
                           .accumulate = accumulate_});
    }
  }

 private:
  struct Scratch {
    Packed<float> dw;
    Packed<BFloat16> left;
    Packed<BFloat16> right;
  };

  Scratch carve(Carver& carver, int64_t tokens) const {
    return {carver.take<float>(rows_, staged_columns(columns_)),
            carver.take<BFloat16>(tokens, rows_), carver.take<BFloat16>(tokens, columns_)};
  }

  Window whole() const { return rows_of({0, rows_}, columns_); }

  void multiply_rounded(int64_t tokens, Span<const float> left, Span<const float> right,
                        Span<float> dw) const {
    cudaStream_t stream = context_->stream();
    const bool staged = staged_columns(columns_) > 0;
    // The last few rows get a product of their own, so that the others' keeps whole tiles.
    const int64_t even = staged ? padded(rows_) : rows_ - rows_ % kPadding;
    for (int64_t first = 0; first < tokens; first += block_) {
      const Range block{first, std::min(block_, tokens - first)};
      Carver carver(context_->scratch());
      const Scratch packed = carve(carver, block.size);
      pack(left, rows_of(block, rows_), packed.left, stream);
      pack(right, rows_of(block, columns_), packed.right, stream);
      for (const Range rows : {Range{0, even}, Range{even, rows_ - even}}) {
        if (rows.size <= 0) continue;
        products_->multiply(
            {.rows = rows.size,
             .columns = packed.right.columns,
             .depth = packed.right.rows,
             .a = Matrix(packed.left.row(0) + rows.begin, packed.left.columns).transposed(),
             .b = packed.right.from(),
             .c = staged ? packed.dw.row(0) : dw.data + rows.begin * columns_,
             .c_stride = packed.right.columns,
             .accumulate = first > 0 || (accumulate_ && !staged)});
      }
      if (staged && block.end() == tokens) unpack(packed.dw, {}, dw, whole(), accumulate_, stream);
    }
  }

  KernelContext* context_;
  Products* products_;  // made with the kernel, and so before the first step
  bool transposed_;
  bool accumulate_;
  int64_t rows_;
  int64_t columns_;
  int64_t block_;
};

Kernel linear(const KernelSpec& spec, KernelContext& context) {
  return TimesWeight(spec, context, !spec.attributes.flag("transposed"));
}

Kernel linear_grad_input(const KernelSpec& spec, KernelContext& context) {
  return TimesWeight(spec, context, spec.attributes.flag("transposed"));
}

Kernel linear_grad_weight(const KernelSpec& spec, KernelContext& context) {
  return WeightGradient(spec, context);
}

}  // namespace

KernelTable linear_kernels() {
  static constexpr KernelType kKernels[] = {
      {"linear", linear},
      {"linear_grad_input", linear_grad_input},
      {"linear_grad_weight", linear_grad_weight},
  };
  return kKernels;
}

}  // namespace sortie::cuda
