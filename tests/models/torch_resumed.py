"""An ordinary script, which knows nothing of checkpoints. The argument names its fate."""

import os
import signal
import sys
import time
import zlib

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sortie.torch import Pipeline, _world

fate = sys.argv[1]
torch.manual_seed(0)
x = torch.randn(20, 4)
workers = 1 if fate == "waits" else 0
loader = DataLoader(TensorDataset(x, x.flip(1)), 8, shuffle=True, num_workers=workers)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 4), nn.Dropout(0.1))
pipe = Pipeline(model, F.mse_loss, torch.optim.AdamW, micro_batches=2, max_shape=(20,))
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(pipe.optimizer, patience=0, threshold=0.5)
losses = []
for _ in range(4):
    for inputs, target in loader:
        losses.append(pipe.step(inputs, target))
        if fate == "waits" and pipe.steps == 4 and pipe.rank == 0:
            print("waiting", file=sys.stderr)
            while not _world.script_rank().stopping:  # so that the next step is the last
                time.sleep(0.01)
        if fate == "dies" and pipe.steps == 9 and pipe.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
    scheduler.step(pipe.eval(x, x.flip(1)))
pipe.update_model(model)
if pipe.rank == 0:
    print(losses, [zlib.crc32(one.cpu().numpy().tobytes()) for one in model.state_dict().values()])
