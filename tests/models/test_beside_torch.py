"""Sortie's extension and PyTorch in one process. Both hold a BLAS and a protobuf."""

import sys
from pathlib import Path

import pytest
import torch

import sortie
from harness import Process, kept_port

IMPORTS = ["import sortie", "from google.protobuf import descriptor_pb2", "import torch"]
SCRIPT = """
import os, torch.distributed as dist

dist.init_process_group("gloo", init_method="file://" + os.environ["STORE"],
                        rank=int(os.environ["RANK"]), world_size=2)

def weights(activation):
    job = sortie.Job(data={"batch_size": 64}, optimizer={"name": "sgd", "lr": 0.1}, steps=2)
    x = job.input("x", [-1, 64])
    task = job.task("all")
    h = task.op(activation, task.op("linear", x, job.param("w", [64, 64])))
    job.loss(task.op("mse", h, x))
    data = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    return sortie.run(job, data=data, transport="tcp", quiet=True).weights

tanh = sortie.Operator(torch.tanh, in_place=True, convert=torch.from_dlpack,
                       gradient=lambda xs, ys, grads: grads[0] * (1 - ys[0] ** 2))
torch.testing.assert_close(weights(tanh), weights("tanh"))
total = torch.ones(8, 8) @ torch.ones(8, 8)
dist.all_reduce(total)
print(total[0, 0].item(), descriptor_pb2.FileDescriptorProto(name="a").ByteSize())
dist.destroy_process_group()
"""


def test_either_import_order(tmp_path):
    """One rank imports Sortie first and the other last. They then use both libraries' rings."""
    common = {
        "PYTHONPATH": Path(sortie.__file__).parents[1],
        "STORE": tmp_path / "store",
        "WORLD_SIZE": 2,
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }

    def start(rank: int, imports: list[str], port: int) -> Process:
        text = "\n".join(imports) + SCRIPT
        return Process(
            "-c",
            text,
            binary=Path(sys.executable),
            env=common | {"RANK": rank, "MASTER_PORT": port},
        )

    with (
        kept_port() as port,
        start(0, IMPORTS, port) as first,
        start(1, IMPORTS[::-1], port) as second,
    ):
        for process in (first, second):
            assert process.end().expect(0).stdout == "16.0 3\n"


def test_a_module_is_a_task_unless_it_writes_to_its_input():
    def run(module):
        job = sortie.Job(data={"batch_size": 2})
        job.fetch(job.task("mine").op(module, job.input("x", [-1]), outputs="y"))
        return sortie.run(job, data=torch.tensor([-1.0, 2.0]), quiet=True).outputs["y"].tolist()

    assert run(torch.nn.ReLU()) == [0, 2]
    with torch.inference_mode():
        assert run(torch.nn.ReLU()) == [0, 2]
    with pytest.raises(sortie.InputError, match="writes to an input"):
        run(torch.nn.ReLU(inplace=True))
