#pragma once

#include <functional>
#include <memory>

#include "interceptors/message.h"

namespace caf {
class actor_system;
}

namespace sortie {

// Hold one while spawning through ActorHost::system(). CAF leaves a spawning thread with a
// reference to its logger, which costs two locks for each message and hangs a shutdown on any other
// thread.
struct SpawnScope {
  ~SpawnScope();
};

// A CAF actor system whose actors all run on the thread that calls run(). Waking another thread
// costs more than a whole micro-batch, and a device wants one issuing thread anyway.
class ActorHost {
 public:
  // `wake` is called when another thread has made an actor runnable. `networked` loads the
  // middleman, which opens no port.
  ActorHost(std::function<void()> wake, bool networked);
  ~ActorHost();

  // Spawns an actor that hands each message to `behavior`. Ids count from 0.
  int spawn(std::function<void(const Message&)> behavior);

  // Puts a message in an actor's mailbox. Only from the thread that calls run(), actors included.
  void deliver(int actor, const Message& message);

  // Runs actors until none has mail, and returns whether any ran. Rethrows what a behavior threw.
  // Actors take turns of one message each, in the order in which they got mail.
  bool run();

  caf::actor_system& system();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace sortie
