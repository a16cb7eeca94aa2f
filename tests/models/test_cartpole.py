"""The actor-learner example, which needs Gymnasium."""

import re
import sys
from pathlib import Path

from harness import ROOT, Process

EXAMPLE = ROOT / "examples/cartpole/cartpole.py"


def play(steps: int):
    with Process(EXAMPLE, "--steps", steps, "--device", "cpu", binary=Path(sys.executable)) as run:
        return run.end()


def test_the_actors_learn_to_balance_the_pole():
    ended = play(120).expect(0, "on 3 ranks")
    assert re.search(r"reached 400 in step \d+", ended.stdout)


def test_an_untrained_policy_misses_the_goal():
    assert "stayed below 400" in play(3).expect(1).stdout
