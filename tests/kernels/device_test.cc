// The rules that hold for every kernel, and the device's other duties.
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <set>
#include <utility>

#include "runtime/cpu/workers.h"
#include "tests/kernels/harness.h"
#include "tests/support/checks.h"

namespace sortie {
namespace {

// A call of every type. `floats` and `integers` make the inputs; those that can accumulate do.
std::vector<Call> sample_calls(int64_t rows, const std::function<Array(const Shape&)>& floats,
                               const std::function<Array(const Shape&, DType)>& integers) {
  using enum DType;
  constexpr bool kAdds = true;
  const Array x = floats({rows, 21, 37}), dy = floats(x.shape), y{x.shape};
  const Array w = floats({37, 37}), gain = floats({37}), stats = floats({rows, 21, 2});
  const Array ids = integers({rows, 21}, kI64), condition = integers({21, 1}, kBool);
  const Array lse{{rows, 21, 1}, std::vector<double>(rows * 21, 20)};
  const Array bytes = integers({rows, 21, 37}, kU8), sums{{2}, {}, kF64}, count{{1}, {}, kF64};
  const Array per_row = integers({rows}, kI64), tokens = floats({rows, 37}),
              even = floats({rows, 21, 36});
  const Array cache = floats({37, 1, 2, 37, 37}), chosen{per_row.shape, {}, kI64};
  const Array peaks = integers({rows, 4}, kF64);
  const Attributes settings{{"factor", 2.0},           {"p", 0.5},      {"key", int64_t{1}},
                            {"head_dim", int64_t{37}}, {"scale", 0.1},  {"eps", 1e-5},
                            {"branch", true},          {"weight", 1.0}, {"per_row", int64_t{3}},
                            {"axis", int64_t{1}}};
  std::vector<Call> calls{
      {"cast", {ids}, {{ids.shape}}},
      {"greater", {x, gain}, {{x.shape, {}, kBool}}},
      {"where", {condition, x, gain}, {y}},
      {"where_grad", {dy, condition}, {y}},
      {"sum_to", {x}, {{gain.shape}}, {}, kAdds},
      {"linear", {x, w, gain}, {y}},
      {"linear_grad_input", {dy, w}, {y}},
      {"linear_grad_weight", {dy, x}, {{w.shape}}, {}, kAdds},
      {"layer_norm", {x, gain, gain}, {y, {stats.shape}}},
      {"layer_norm_grad_input", {dy, x, gain, stats}, {y}},
      {"layer_norm_grad_gain", {dy, x, stats}, {{gain.shape}}, {}, kAdds},
      {"rms_norm", {x, gain}, {y, {stats.shape}}},
      {"rms_norm_grad_input", {dy, x, gain, stats}, {y}},
      {"swiglu_grad", {dy, x, dy}, {y, y}},
      {"rope", {even, ids}, {{even.shape}}, {{"head_dim", int64_t{18}}}},
      {"cached_attention", {per_row, per_row, tokens, cache}, {{tokens.shape}}},
      {"take_rows", {floats({37, 5}), per_row}, {{{rows, 5}}}},
      {"penalize_repeats",
       {per_row, per_row, tokens, integers({37, 1, 1, 37, 1}, kI64)},
       {{tokens.shape}},
       {{"penalty", 1.5}}},
      {"logit_peak", {tokens}, {{{rows, 2}, {}, kF64}}},
      {"highest_peak", {peaks}, {chosen}},
      {"sample", {tokens, per_row, per_row}, {chosen}},
      {"embedding", {ids, w}, {y}},
      {"embedding_grad", {dy, ids}, {{w.shape}}, {}, kAdds},
      {"pad", {floats({rows, 37, 3}), per_row}, {{{rows, 40, 3}}}},
      {"positions", {ids}, {{ids.shape, {}, kI64}}},
      {"causal_attention", {x, dy, x}, {y, {lse.shape}}},
      {"causal_attention_grad", {dy, x, lse, x, dy, x}, {y, y, y}},
      {"logit_stats", {x, ids}, {{stats.shape}}},
      {"logit_stats_grad", {stats, x, ids, stats}, {y}},
      {"cross_entropy_sum", {stats, ids}, {sums}, {}, kAdds},
      {"cross_entropy_sum_grad", {stats, ids}, {{stats.shape}}},
      {"mse_sum", {x, dy}, {sums}, {}, kAdds},
      {"mean_sum", {x}, {sums}, {}, kAdds},
      {"count_labels", {ids}, {count}, {}, kAdds},
      {"count_elements", {x}, {count}, {}, kAdds},
      {"shard_pack", {bytes}, {{x.shape, {}, kU8}}},
      {"shard_unpack", {bytes}, {{x.shape, {}, kU8}}},
  };
  for (const char* type : {"copy", "zeros", "scale", "relu", "tanh", "sigmoid", "gelu", "silu",
                           "dropout", "shard_slice", "mean_sum_grad"}) {
    calls.push_back({type, {x}, {y}});
  }
  for (const char* type : {"add", "mul", "relu_grad", "tanh_grad", "sigmoid_grad", "gelu_grad",
                           "silu_grad", "swiglu", "mse_sum_grad", "average"}) {
    calls.push_back({type, {dy, x}, {y}});
  }
  for (Call& call : calls) {
    if (call.attributes.entries().empty()) call.attributes = settings;
  }
  return calls;
}

TEST_P(Kernels, EveryTypeFollowsTheRulesWithManyRowsOrNone) {
  const auto floats = [&](const Shape& shape) { return random(shape); };
  const auto integers = [&](const Shape& shape, DType dtype) {
    return random_integers(shape, dtype == DType::kBool ? 2 : 37, dtype);
  };
  for (const int64_t rows : {0, 1, 131}) {
    std::set<std::string> covered{"cache_store", "history_store"};  // which keep what they held
    // These pass one another memory of which they write only a part: see lstm_test.cc.
    covered.insert({"lstm", "lstm_grad_gates", "lstm_grad_input", "lstm_grad_weight"});
    for (Call call : sample_calls(rows, floats, integers)) {
      SCOPED_TRACE(call.type + " with " + std::to_string(rows) + " rows");
      covered.insert(call.type);
      const bool adds = std::exchange(call.accumulate, false);
      const std::vector<Array> first = run_all(call);

      // Neither the place in memory nor what was there before changes a bit.
      call.misalignment = 1;
      for (Array& output : call.outputs) output.values.assign(output.size(), 1);
      const std::vector<Array> second = run_all(call);
      for (size_t i = 0; i < first.size(); ++i) EXPECT_TRUE(first[i].values == second[i].values);
      if (rows == 0) {
        EXPECT_TRUE(close(first[0], zeros(first[0].shape), 0));
      }

      if (!adds) continue;
      call.accumulate = true;
      Array more = first[0];
      for (double& value : more.values) ++value;
      EXPECT_TRUE(close(run(call), more, 1e-4));
    }
    EXPECT_EQ(std::vector(covered.begin(), covered.end()), cpu_kernel_types());
  }
}

TEST(CpuDevice, RefusesWhatItCannotDoAndSaysWhy) {
  const auto device = make_cpu_device(1);
  const KernelSpec::Operand flags{DType::kBool};
  EXPECT_TRUE(throws_with<InputError>([&] { device->make_kernel({"gelou"}); }, {"\"gelu\""}));
  EXPECT_TRUE(throws_with<InputError>(
      [&] {
        device->make_kernel({"add", {}, {flags, flags}});
      },
      {"add", "BOOL"}));
  EXPECT_TRUE(throws_with<RunError>([&] { device->allocate(size_t{1} << 60U); }, {"iB"}));
  EXPECT_TRUE(throws_with<InputError>([] { make_cpu_device(0); }, {"threads is 0"}));
}

TEST(CpuDevice, MemoryIsZeroAlignedAndFreeUntilTouched) {
  const auto device = make_cpu_device(1);
  EXPECT_NE(device->allocate(0), nullptr);
  device->fill(nullptr, std::byte{1}, 0);

  constexpr size_t kBytes = size_t{64} << 20U;
  const DeviceMemory memory = device->allocate(kBytes);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(memory.get()) % 256, 0);
  std::vector<unsigned char> resident(kBytes / sysconf(_SC_PAGESIZE));
  ASSERT_EQ(mincore(memory.get(), kBytes, resident.data()), 0);
  EXPECT_EQ(std::count(resident.begin(), resident.end(), 1), 0);

  std::array<char, 4> host{'a', 'b', 'c', 'd'};
  device->upload(memory.get(), host.data(), 2);
  device->fill(memory.get() + 2, std::byte{'z'}, 1);
  device->download(host.data(), memory.get(), 4);
  EXPECT_TRUE(device->record().done());
  EXPECT_STREQ(host.data(), "abz");
}

TEST(CpuDevice, WaitsOnlyByAnsweringNo) {
  struct Transfers : Stream {
    bool reached(uint64_t mark) const override { return mark <= 3; }
  } transfers;
  const auto device = make_cpu_device(1);
  EXPECT_TRUE(device->wait({&transfers, 3}));
  EXPECT_FALSE(device->wait({&transfers, 4}));
}

TEST(CpuDevice, NamesItsLibrariesWithoutStartingTheirThreads) {
  const auto threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  const auto before = threads();
  const std::string description = make_cpu_device(1)->description();
  EXPECT_NE(description.find("Highway "), std::string::npos) << description;
  EXPECT_NE(description.find("OpenBLAS "), std::string::npos) << description;
  EXPECT_LE(threads(), before);
}

TEST(Workers, EveryItemIsDoneOnceAndTheFirstErrorReachesTheCaller) {
  cpu::Workers workers(3);
  std::vector<int> visits(10);
  for (int round = 1; round <= 200; ++round) {
    const auto visit = [&](cpu::Part part) {
      for (int64_t i = part.begin; i < part.end(); ++i) ++visits[i];
      if (round % 2 == 0 && part.begin > 0) throw RunError("from " + std::to_string(part.begin));
    };
    const auto split = [&] { workers.split(10, 1 << 20, visit); };
    if (round % 2 == 0) {
      ASSERT_TRUE(throws_with<RunError>(split, {"from 4"}));
    } else {
      split();
    }
    ASSERT_EQ(visits, std::vector<int>(10, round));
  }
}

}  // namespace
}  // namespace sortie
