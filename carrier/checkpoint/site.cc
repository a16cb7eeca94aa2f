#include "carrier/checkpoint/site.h"

#include <sstream>

#include "base/text.h"

namespace sortie {

void Site::elect_keepers(const std::function<void()>& lock) {
  if (rank() == 0) folder.stand_for_keeper(0);
  meeting.broadcast("");
  if (rank() != 0) folder.stand_for_keeper(rank());
  meeting.barrier();
  const std::vector<std::string> elected = meeting.gather(std::to_string(folder.keeper()));
  std::istringstream words(meeting.broadcast(join(elected, " ")));
  for (int keeper = 0; words >> keeper;) keepers.push_back(keeper);
  if (is_keeper(rank())) {
    lock();
    folder.sweep();
  }
  meeting.barrier();  // no rank may stage a file while its keeper sweeps
}

}  // namespace sortie
