"""Actors play Gymnasium's CartPole, and one learner trains their policy.

Each actor is a Python task on a CPU rank of its own. The learner is built-in operators on one more
rank, which takes a GPU if there is one. Experience and weights both travel on delayed edges, so in
each step the actors play while the learner trains on what they played in the step before.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from numpy.typing import NDArray

import sortie

Array = NDArray[Any]

GAMES = 16  # that an actor plays side by side: the rows of a batch
MOVES = 64  # in each game and step
HIDDEN = 32
DISCOUNT = 0.99
TRACE_DECAY = 0.95  # of generalized advantage estimation
UNITS = np.array([1, 1, 0.1, 1], np.float32)  # of position, speed, angle and spin
GOAL = 400  # the mean return
WINDOW = 100  # episodes in that mean


class Episode(NamedTuple):
    ended_at: float
    step: int
    total_reward: float


def run_network(x: Array, weights: Sequence[Array]) -> Array:
    """What add_network() computes, in NumPy."""
    w1, b1, w2, b2 = weights
    output: Array = (np.tanh(x @ w1.T + b1) @ w2.T + b2)[..., 0]
    return output


def add_network(task: sortie.Task, x: str, weights: Sequence[str]) -> str:
    w1, b1, w2, b2 = weights
    return task.op("linear", task.op("tanh", task.op("linear", x, w1, b1)), w2, b2)


class Actor:
    """Plays on where the last step left off, and says what the learner should make of it."""

    def __init__(self, seed: int) -> None:
        self.games = gymnasium.make_vec("CartPole-v1", GAMES, "vector_entry_point")
        self.state: Array = self.games.reset(seed=seed)[0] / UNITS
        self.random = np.random.default_rng([seed, 1])
        self.over = np.zeros(GAMES, bool)
        self.totals = np.zeros(GAMES)
        self.episodes: list[Episode] = []

    def __call__(self, *weights: Array) -> tuple[Array, Array, Array]:
        policy, critic = weights[:4], weights[4:]
        states, played = [self.state], []
        for _ in range(MOVES):
            played.append(self.move(policy))
            states.append(self.state)
        slopes, fell, counts = np.array(played).transpose(1, 0, 2)

        # A move earns 1 - DISCOUNT, so that values lie between 0 and 1.
        values = run_network(np.array(states), critic)
        errors = 1 - DISCOUNT + DISCOUNT * values[1:] * (1 - fell) - values[:-1]
        advantages = np.zeros_like(values)
        for t in reversed(range(MOVES)):
            advantages[t] = counts[t] * (errors[t] + DISCOUNT * TRACE_DECAY * advantages[t + 1])
        targets = (values + advantages)[:-1]
        advantages = advantages[:-1] - advantages.mean()
        costs = -advantages / (advantages.std() + 0.01) * slopes * counts
        return np.stack(states[:-1], axis=1), costs.T[..., None], targets.T[..., None]

    def move(self, policy: Sequence[Array]) -> tuple[Array, Array, Array]:
        """Makes one move in each game. A game that is over ignores it, and starts again."""
        chance = (1 + np.tanh(run_network(self.state, policy) / 2)) / 2
        right = self.random.random(GAMES) < chance
        counts = ~self.over
        state, reward, fell, timed_out, _ = self.games.step(right.astype(np.int64))
        self.state, self.over = state / UNITS, fell | timed_out
        self.totals += reward
        for total in self.totals[self.over]:
            self.episodes.append(Episode(time.time(), sortie.context().step, float(total)))
        self.totals[self.over] = 0
        # How the ratio of the move's new chance to its old one grows with the chance of "right".
        return 1 / np.where(right, chance, chance - 1), fell, counts

    def state_dict(self) -> dict[str, Any]:
        """For checkpoints: the games under way, the random generators, and the episodes."""
        return vars(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def finish(self) -> list[Episode]:
        return self.episodes


def build_job(actors: int, steps: int, seed: int) -> sortie.Job:
    job = sortie.Job(
        mesh={"pp": actors + 1},
        cpu_stages=list(range(actors)),
        schedule={"micro_batches": 1},
        data={"batch_size": GAMES},
        optimizer={"name": "adamw", "lr": 0.01, "weight_decay": 0, "decay": "linear"},
        steps=steps,
        seed=seed,
    )
    shapes = {"w1": [HIDDEN, 4], "b1": [HIDDEN], "w2": [1, HIDDEN], "b2": [1]}
    policy, critic = (
        [job.param(f"{network}.{name}", shape) for name, shape in shapes.items()]
        for network in ("policy", "critic")
    )
    learner = job.task("learner", stage=actors)
    published = [learner.op("identity", weight) for weight in policy + critic]
    experience = [sortie.TensorType("float32", [-1, MOVES, width]) for width in (4, 1, 1)]

    total = None
    for index in range(actors):
        actor = job.task(f"actor{index}", stage=index)
        play = sortie.Operator(Actor(seed * actors + index), returns=experience)
        states, costs, targets = actor.op(play, *published, outputs=3)
        job.edge(learner, actor, delay=1)
        job.edge(actor, learner, delay=1)

        # The policy's term is weighted by importance, which makes up for the actor's older weights.
        chance = learner.op("sigmoid", add_network(learner, states, policy))
        value = add_network(learner, states, critic)
        error = learner.op("add", value, learner.op("scale", targets, factor=-1))
        cost = learner.op("add", learner.op("mul", chance, costs), learner.op("mul", error, error))
        total = cost if total is None else learner.op("add", total, cost)
    assert total is not None
    job.loss(learner.op("mean", total))
    return job


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", type=int, default=2, choices=range(1, 65), metavar="N")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto", help="the learner's: auto, cpu or cuda")
    parser.add_argument("--out", help="a folder for the weights, and for `sortie report`")
    parser.add_argument("--resume", action="store_true", help="go on with the run in --out")
    given = parser.parse_args()

    start = time.time()
    job = build_job(given.actors, given.steps, given.seed)
    result = sortie.run(job, out=given.out, resume=given.resume, device=given.device)
    episodes = [episode for (own,) in result.finished.values() for episode in own]
    episodes.sort(key=lambda episode: episode.step)
    returns = [episode.total_reward for episode in episodes]
    means = [np.mean(returns[max(0, end - WINDOW) : end]) for end in range(1, len(returns) + 1)]
    for episode, mean in zip(episodes, means, strict=True):
        if mean >= GOAL:
            print(
                f"The mean return of {WINDOW} episodes reached {GOAL} in step {episode.step}, "
                f"after {episode.ended_at - start:.1f} s. It ended at {means[-1]:.0f}."
            )
            return 0
    print(f"The mean return stayed below {GOAL}. Try more --steps.")
    return 1


if __name__ == "__main__":
    sys.exit(main())
