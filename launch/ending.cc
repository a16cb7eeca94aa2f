#include "launch/ending.h"

#include "carrier/control/control.h"
#include "launch/exit_status.h"

namespace sortie {

Ending Ending::of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const InputError& refusal) {
    return {Reason::kBadInput, refusal.what()};
  } catch (const PeerFailure& failure) {
    return {Reason::kFollowed, failure.what()};
  } catch (const Stopped& stop) {
    return {Reason::kStopped, stop.what()};
  } catch (const RankFailure& failure) {
    return {Reason::kFailed, failure.what(), failure.rank};
  } catch (const std::bad_alloc&) {
    return {Reason::kFailed, "out of memory."};
  } catch (const std::exception& failure) {
    return {Reason::kFailed, failure.what()};
  }
}

void Ending::raise() const {
  if (reason == Reason::kBadInput) throw InputError(text);
  if (reason == Reason::kFollowed) throw PeerFailure(text);
  if (reason == Reason::kStopped) throw Stopped(text);
  if (rank >= 0) throw RankFailure(rank, text);
  throw RunError(text);
}

int Ending::exit_status() const {
  if (reason == Reason::kStopped) return kStopped;
  return reason == Reason::kBadInput ? kBadInput : kRunFailed;
}

}  // namespace sortie
