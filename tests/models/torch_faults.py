"""A script in which rank 1 goes wrong at its third step, in the way that the argument names."""

import os
import signal
import sys
import time

import torch
from torch import nn

from sortie.torch import Pipeline

fault = sys.argv[1]


class Faulty(nn.Linear):
    def forward(self, x):
        if pipe.steps == 2 and fault == "raises":
            raise ValueError("a bad row")
        if pipe.steps == 2 and fault == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if pipe.steps == 2 and fault == "sticks":
            signal.pause()
        return super().forward(x)


pipe = Pipeline([nn.Linear(2, 2), Faulty(2, 2)], nn.MSELoss(), torch.optim.SGD, micro_batches=2)
batch = torch.ones(4, 2), torch.ones(4, 2)
for step in range(4):
    if step == 1 and fault == "dawdles":
        time.sleep(float(sys.argv[2]))
    if step == 2 and pipe.rank == 1 and fault == "leaves":
        sys.exit()
    if step == 2 and pipe.rank == 1 and fault == "dawdles":
        signal.pause()
    pipe.step(*batch)
    print(f"rank {pipe.rank} ended step {pipe.steps}", flush=True)
