#include "launch/farewell.h"

#include "launch/last_words.h"
#include "launch/say.h"

namespace sortie {

void Farewell::address_to(int last_words, int rank) {
  last_words_ = last_words;
  rank_ = rank;
}

int Farewell::bid(const std::exception_ptr& error) {
  const std::scoped_lock lock(mutex_);
  if (status_) return *status_;
  const Ending ending = Ending::of(error);
  if (has_launcher()) {
    LastWords(rank_, ending).send(last_words_);
  } else {
    say(ending.text);
  }
  status_ = ending.exit_status();
  return *status_;
}

}  // namespace sortie
