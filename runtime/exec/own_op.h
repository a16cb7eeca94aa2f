#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "sortie/operator.h"

namespace sortie {

// What an op has kept, between two steps.
struct OpState {
  enum class Kind { kNothing, kSaved, kUnsaved };
  Kind kind = Kind::kNothing;
  std::string text = {};  // the saved bytes, or why there are none
};

// A kernel in another language, where it shows only at run time whether a callable keeps anything.
// All its copies call the same one.
struct ForeignKernel {
  std::function<void(KernelCall&)> run;
  std::function<OpState()> take_state;
  std::function<void(std::string_view)> give_state;
  bool has_hooks = false;
  std::string remedy;  // like OwnOp's

  void operator()(KernelCall& call) const { run(call); }
};

// One op with a user's operator, on one rank. It has its own copy of the kernel.
class OwnOp {
 public:
  struct Identity {
    std::string task;
    std::string type;
    int ordinal = 0;  // among the task's ops of that type
    bool validates = false;
    bool is_source = false;
  };

  OwnOp(const Operator& described, Identity identity)
      : kernel_(described.kernel),
        stateless_(described.stateless),
        identity_(std::move(identity)) {}

  void operator()(KernelCall& call) { kernel_(call); }

  const Identity& identity() const { return identity_; }
  std::string name() const;         // the same on any mesh
  std::string description() const;  // for people

  // Whether checkpoints can pass over it.
  bool is_exempt() const;
  bool has_hooks() const;
  // Why it can never resume; empty if it may.
  std::string obstacle() const;
  // What to add, as a sentence.
  std::string remedy() const;

  // These throw what the hooks do.
  OpState save();
  void load(std::string_view saved);

  bool is_first_warning() { return !std::exchange(warned_, true); }

 private:
  const ForeignKernel* foreign() const { return kernel_.target<ForeignKernel>(); }

  OperatorKernel kernel_;
  bool stateless_;
  Identity identity_;
  bool warned_ = false;
};

}  // namespace sortie
