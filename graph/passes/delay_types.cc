// On a cycle, a tensor's type may depend on itself, and shape rules only run forwards. So types are
// tried, the smallest first, until one comes back round unchanged.
#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "base/text.h"
#include "graph/passes/delays.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

using Cargo = ir::Delay::Cargo;

constexpr int kMostGuesses = 10'000;

struct Guess {
  TensorType type;
  bool variable_rows = false;

  auto key() const {
    return std::tuple(has_rows(type.shape), with_rows(type.shape, 1).elements(), type.shape.rank(),
                      type.dtype, variable_rows,
                      std::vector<int64_t>(type.shape.begin(), type.shape.end()));
  }
  bool operator<(const Guess& other) const { return key() < other.key(); }
  bool operator==(const Guess&) const = default;
};

class Solver {
 public:
  Solver(ir::Program& program, const std::function<void(ir::Op&)>& infer)
      : program_(program), infer_(infer) {
    for (const ir::Delay& delay : program.delays) {
      for (const Cargo& cargo : delay.cargo) cargo_.push_back({&delay, cargo});
    }
  }

  void run(const SourceMap& map) {
    Known known(program_.values.size());
    for (const ir::ValueId input : program_.inputs) known[input] = true;
    for (const ir::Param& param : program_.params) known[param.value] = true;
    propagate(known);  // what fails here fails whatever the guess
    const Entry* const first = next_unknown(known);
    if (solve(known)) return;
    map.fail(first->delay->field + ".delay",
             fmt::format("{} depends on its own earlier value, and no shape for that comes back "
                         "unchanged.{}",
                         quote(program_.values[first->cargo.held].name), nearest_miss_));
  }

 private:
  using Known = std::vector<bool>;  // by value
  struct Entry {
    const ir::Delay* delay;
    Cargo cargo;
  };

  Guess type_of(ir::ValueId id) const {
    return {program_.values[id].type, program_.values[id].variable_rows};
  }

  void set(ir::ValueId id, const Guess& guess, Known& known) {
    program_.values[id].type = guess.type;
    program_.values[id].variable_rows = guess.variable_rows;
    known[id] = true;
  }

  void propagate(Known& known) {
    const auto is_known = [&](ir::ValueId id) { return known[id]; };
    for (bool moved = true; std::exchange(moved, false);) {
      for (const int task : program_.order) {
        for (const ir::Op& op : program_.tasks[task].ops) {
          if (std::ranges::all_of(op.outputs, is_known)) continue;
          if (!std::ranges::all_of(op.inputs, is_known)) continue;
          ir::Op trial = op;
          infer_(trial);
          for (const ir::ValueId id : op.outputs) known[id] = true;
        }
      }
      for (const Entry& entry : cargo_) {
        if (!known[entry.cargo.held] || known[entry.cargo.delivered]) continue;
        set(entry.cargo.delivered, type_of(entry.cargo.held), known);
        moved = true;
      }
    }
  }

  const Entry* next_unknown(const Known& known) const {
    const auto found = std::ranges::find_if(
        cargo_, [&](const Entry& entry) { return !known[entry.cargo.delivered]; });
    return found == cargo_.end() ? nullptr : &*found;
  }

  // The types that the program has so far, and rows as wide as any of their dimensions.
  std::set<Guess> guesses(const Known& known) const {
    std::set<Guess> found;
    for (ir::ValueId id = 0; id < std::ssize(known); ++id) {
      if (!known[id]) continue;
      found.insert(type_of(id));
      for (const int64_t width : program_.values[id].type.shape) {
        if (width != kBatch)
          found.insert({{DType::kF32, {kBatch, width}}, program_.inputs.empty()});
      }
    }
    return found;
  }

  // Whether all guesses so far that have come round are right.
  bool agrees(const Known& known) const {
    return std::ranges::all_of(cargo_, [&](const Entry& entry) {
      return !known[entry.cargo.held] ||
             type_of(entry.cargo.held) == type_of(entry.cargo.delivered);
    });
  }

  bool solve(const Known& known) {
    const Entry* const entry = next_unknown(known);
    if (entry == nullptr) return true;
    std::set<Guess> untried = guesses(known);
    std::set<Guess> tried;
    while (!untried.empty() && ++guesses_made_ <= kMostGuesses) {
      const Guess guess = untried.extract(untried.begin()).value();
      if (!tried.insert(guess).second) continue;
      Known assumed = known;
      set(entry->cargo.delivered, guess, assumed);
      try {
        propagate(assumed);
      } catch (const InputError& error) {
        note_miss(assumed, guess, error.what());
        continue;
      }
      if (agrees(assumed) && solve(assumed)) return true;
      if (!assumed[entry->cargo.held]) continue;
      const Guess result = type_of(entry->cargo.held);
      if (result.type != guess.type) note_miss(assumed, guess, "it is " + to_string(result.type));
      // A rule that grows its input would never run out of these.
      if (tried.size() < known.size() + Shape::kMaxRank) untried.insert(result);
    }
    return false;
  }

  void note_miss(const Known& known, const Guess& guess, const std::string& outcome) {
    const auto progress = std::count(known.begin(), known.end(), true);
    if (progress <= best_progress_) return;
    best_progress_ = progress;
    nearest_miss_ = fmt::format("\n  If it was {}: {}", to_string(guess.type), outcome);
  }

  ir::Program& program_;
  const std::function<void(ir::Op&)>& infer_;
  std::vector<Entry> cargo_;
  int guesses_made_ = 0;
  int64_t best_progress_ = 0;
  std::string nearest_miss_;
};

}  // namespace

void type_delayed_values(ir::Program& program, const std::function<void(ir::Op&)>& infer,
                         const SourceMap& map) {
  if (program.delays.empty()) return;
  // Inferring also chooses inits and adds unnamed outputs, which a trial must not.
  const std::vector<ir::Param> params = program.params;
  const size_t values = program.values.size();
  Solver(program, infer).run(map);
  program.params = params;
  program.values.resize(values);
}

}  // namespace sortie
