"""Print one figure of a peer's library, for table.py: sgemm, gloo or mpi."""

import ctypes
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

FLOATS = 4 << 20  # 16 MiB
SIDE = 1024


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def sgemm() -> None:
    """GFLOP/s of two cores together, in the faster of PyTorch's and NumPy's libraries."""
    import numpy as np
    import torch

    torch.set_num_threads(2)
    a, b, c = torch.randn(3, SIDE, SIDE)
    seconds = min(
        median_seconds(lambda: torch.mm(a, b, out=c), 101),
        median_seconds(lambda: np.matmul(a.numpy(), b.numpy(), out=c.numpy()), 101),
    )
    print(2e-9 * SIDE**3 / seconds)


def gloo_rank(rank: int, store: str) -> None:
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    data = torch.ones(FLOATS)
    seconds = median_seconds(lambda: dist.all_reduce(data), 31)
    dist.destroy_process_group()
    if rank == 0:
        print(seconds * 1e3, flush=True)


def gloo() -> None:
    """Milliseconds of an all-reduce."""
    import torch.multiprocessing as mp

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(gloo_rank, (f"{folder}/store",), nprocs=2, start_method="fork")


def mpi() -> None:
    """Likewise, as one rank under Open MPI's mpirun. Through ctypes it needs no headers."""
    library = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
    handles = [
        ctypes.byref(ctypes.c_char.in_dll(library, f"ompi_mpi_{name}"))
        for name in ("float", "op_sum", "comm_world")
    ]
    in_place = ctypes.c_void_p(1)
    data = (ctypes.c_float * FLOATS)()
    library.MPI_Init(None, None)
    seconds = median_seconds(lambda: library.MPI_Allreduce(in_place, data, FLOATS, *handles), 61)
    library.MPI_Finalize()
    if os.environ["OMPI_COMM_WORLD_RANK"] == "0":
        print(seconds * 1e3)


if __name__ == "__main__":
    {"sgemm": sgemm, "gloo": gloo, "mpi": mpi}[sys.argv[1]]()
