#include "launch/farewell.h"

#include "launch/exit_status.h"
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
  if (caller_ >= 0) ending.send(caller_);
  status_ = ending.exit_status();
  return *status_;
}

bool Farewell::tell_launcher(const Ending& ending, const std::string& traceback) const {
  if (!has_launcher()) return false;
  // A traceback has all of its exception's message, so then only the first line is kept.
  const size_t kept = traceback.empty() ? std::string::npos : ending.text.find('\n');
  Ending{ending.reason, ending.text.substr(0, kept), rank_, traceback}.send(launcher_);
  return true;
}

}  // namespace sortie
