#include "launch/farewell.h"

#include "launch/exit_status.h"
#include "launch/last_words.h"
#include "launch/rank_environment.h"
#include "launch/say.h"

namespace sortie {

int Farewell::after(const std::function<void(Farewell&)>& command) {
  Farewell farewell;
  try {
    farewell.caller_ = take_descriptor(kEndingVariable);
    command(farewell);
    return kSuccess;
  } catch (const std::exception&) {
    return farewell.bid(std::current_exception());
  }
}

void Farewell::address_launcher(int rank) {
  launcher_ = take_descriptor(kLastWordsVariable);
  rank_ = rank;
}

int Farewell::bid(const std::exception_ptr& error) {
  const std::scoped_lock lock(mutex_);
  if (status_) return *status_;
  const Ending ending = Ending::of(error);
  if (!tell_launcher(ending)) say(ending.text);
  if (caller_ >= 0) LastWords(ending.rank, ending).send(caller_);
  status_ = ending.exit_status();
  return *status_;
}

bool Farewell::tell_launcher(const Ending& ending, const std::string& traceback) const {
  if (has_launcher()) LastWords(rank_, ending, traceback).send(launcher_);
  return has_launcher();
}

}  // namespace sortie
