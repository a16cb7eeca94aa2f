// Only for the few files that include CAF anyway.
#pragma once

#include <caf/event_based_actor.hpp>

namespace sortie {

// An actor with one fixed behavior. Spawning a function without arguments would do the same, but
// CAF 0.17 then binds a reference to null.
class BehaviorActor final : public caf::event_based_actor {
 public:
  BehaviorActor(caf::actor_config& config, caf::behavior behavior)
      : event_based_actor(config), behavior_(std::move(behavior)) {}

  caf::behavior make_behavior() override { return std::move(behavior_); }

 private:
  caf::behavior behavior_;
};

}  // namespace sortie
