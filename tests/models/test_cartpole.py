"""The actor-learner example, which needs Gymnasium."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np

import sortie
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


def test_a_resumed_run_plays_on_with_the_same_games(tmp_path):
    build_job = runpy.run_path(str(EXAMPLE))["build_job"]

    def run(name, steps):
        options = {"device": "cpu", "checkpoint_every": 2, "resume": True, "steps": steps}
        job = build_job(1, 4, 0)
        job.optimizer.decay_steps = 4
        return sortie.run(job, out=tmp_path / name, **options)

    run("parts", 2)
    resumed, whole = run("parts", 4), run("whole", 4)
    np.testing.assert_equal(dict(resumed.weights), dict(whole.weights))
    played, replayed = ([e[1:] for e in end.finished["actor0"][0]] for end in (whole, resumed))
    assert replayed == played
