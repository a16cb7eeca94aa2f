"""Carriers under other launchers: the real ones where they are installed, and their variables."""

import contextlib
import os
import shutil
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytest

from check_cases import compare_output
from harness import CASES, ROOT, SORTIE, Ended, Process, case_job, sortie
from hosts import Host, booted, tool
from tensor_files import read_tensors, write_tensors

MLP = case_job("mlp")
NAMES = sorted(path.parent.name for path in CASES.glob("*/job.pbtxt"))
PEER_PYTHON = Path(os.environ.get("SORTIE_PEER_PYTHON", ROOT / "build/models-venv/bin/python"))
TORCHRUN = PEER_PYTHON.with_name("torchrun")


@pytest.fixture
def host(tmp_path: Path) -> Iterator[Host]:
    """Real launchers listen on every interface, so they get a host that has only loopback."""
    with booted(tmp_path / "host", tmp_path / "hidden", ["sleep", "infinity"]) as host:
        yield host


def run_all(*commands: tuple[list, dict]) -> list[Ended]:
    with contextlib.ExitStack() as stack:
        carriers = [stack.enter_context(Process("carrier", *a, env=env)) for a, env in commands]
        return [carrier.end() for carrier in carriers]


@pytest.mark.parametrize("name", NAMES)
def test_a_case_matches_under_open_mpi(name, host, out):
    flags = ["--allow-run-as-root", "--oversubscribe", "-n", 4]
    command = [SORTIE, "carrier", case_job(name), "--pp", 2, "--out", out]
    with host.start(*flags, *command, binary=tool("mpirun.openmpi")) as mpirun:
        mpirun.end().expect(0, "dp 2, pp 2")
    compare_output(CASES / name, out)


def test_a_case_matches_under_mpich(host, out):
    command = [SORTIE, "carrier", MLP, "--pp", 2, "--out", out]
    with host.start("-n", 4, *command, binary=tool("mpiexec.hydra")) as mpiexec:
        mpiexec.end().expect(0, "dp 2, pp 2")
    compare_output(CASES / "mlp", out)


def test_the_cases_match_under_torchrun(host, out):
    if not TORCHRUN.exists():
        pytest.skip("torch is not installed; scripts/test-models installs it")
    # torchrun takes seconds to start, so each of its workers runs all cases in turn.
    each = 'for c; do "$SORTIE" carrier "$CASES/$c/job.pbtxt" --pp 2 --out "$OUT/$c" || exit; done'
    flags = ["--standalone", "--nproc-per-node", 4, "--no-python", "sh", "-c", each, "sh", *NAMES]
    env = {"SORTIE": SORTIE, "CASES": CASES, "OUT": out}
    with host.start(*flags, binary=TORCHRUN, env=env) as torchrun:
        torchrun.end().expect(0, "dp 2, pp 2")
    for name in NAMES:
        compare_output(CASES / name, out / name)


def test_a_job_takes_no_port_beside_that_of_the_agent_under_torchrun(cluster, tmp_path, out):
    if not TORCHRUN.exists():
        pytest.skip("torch is not installed; scripts/test-models installs it")
    cluster.b.know({"a": "10.0.1.1"})
    cluster.a.know({"b": "10.0.1.2"})
    neighbour = "import socket, signal; s = socket.create_server(('', 29501)); signal.pause()"
    # The store outlives an attempt, and the first here leaves the port of a rank 0 that was killed.
    worker = """
        [ $RANK = 1 ] || timeout -s KILL 1 "$SORTIE" carrier "$JOB"
        [ $RANK = 0 ] && touch "$KILLED"
        until [ -e "$KILLED" ]; do sleep 0.1; done
        "$SORTIE" carrier "$JOB" --out "$OUT"
    """
    env = {"SORTIE": SORTIE, "JOB": MLP, "OUT": out, "KILLED": tmp_path / "killed"}
    flags = ["--nnodes", 2, "--master-addr", "a", "--master-port", 29500, "--no-python"]
    with contextlib.ExitStack() as stack:
        stack.enter_context(cluster.a.start("-c", neighbour, binary=Path(sys.executable)))
        agents = [
            stack.enter_context(
                host.start(
                    *[*flags, "--node-rank", node, "sh", "-c", worker],
                    binary=TORCHRUN,
                    env=env | {"SORTIE_TOKEN": "secret"},
                )
            )
            for node, host in enumerate([cluster.a, cluster.b])
        ]
        for agent in agents:
            agent.end().expect(0)
    compare_output(CASES / "mlp", out)


def test_an_agent_whose_store_is_not_there_is_named(port):
    env = launchers(0, 2, port)["torchrun"] | {"TORCHELASTIC_USE_AGENT_STORE": True}
    sortie("carrier", MLP, env=env).expect(1, f"torchrun's store at 127.0.0.1:{port}")


@pytest.mark.parametrize("world", [{}, {"WORLD_SIZE": 1}])
def test_the_index_of_a_pod_is_no_rank_in_a_job_of_one(world):
    sortie("carrier", MLP, env={"JOB_COMPLETION_INDEX": 3} | world).expect(0, "on 1 rank")


@pytest.mark.parametrize("name", NAMES)
def test_a_case_matches_when_started_by_hand(name, port, out):
    flags = [case_job(name), "--pp", 2, "--master", f"127.0.0.1:{port}", "--out", out]
    for ended in run_all(*[([*flags, "--rank", rank], {}) for rank in (1, 0)]):
        ended.expect(0)
    compare_output(CASES / name, out)


def launchers(rank: int, size: int, port: int) -> dict[str, dict]:
    """From the innermost to the outermost."""
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return {
        "torchrun": {"RANK": rank, "WORLD_SIZE": size} | master,
        "paddle": {
            "PADDLE_TRAINER_ID": rank,
            "PADDLE_TRAINERS_NUM": size,
            "PADDLE_TRAINER_ENDPOINTS": f"127.0.0.1:{port},127.0.0.1:{port + 1}",
        },
        "open mpi": {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": size} | master,
        "mpich": {"PMI_RANK": rank, "PMI_SIZE": size, "MPI_LOCALRANKID": rank} | master,
        "slurm": {
            "SLURM_PROCID": rank,
            "SLURM_STEP_NUM_TASKS": size,
            "SLURM_STEP_NODELIST": "127.0.[0-1].[1,3-4],127.0.0.9",
            "MASTER_PORT": port,
        },
        "kubernetes": {"JOB_COMPLETION_INDEX": rank, "WORLD_SIZE": size} | master,
    }


@pytest.mark.parametrize("name", launchers(0, 0, 0))
def test_the_innermost_launcher_places_a_rank_and_sets_dp(name, port, out):
    def variables(rank: int) -> dict:
        others = launchers(8, 9, port)
        outer = list(others.values())[list(others).index(name) + 1 :]
        merged = {key: value for launcher in outer for key, value in launcher.items()}
        return merged | launchers(rank, 2, port)[name]

    ended = run_all(*[([MLP, "--out", out], variables(rank)) for rank in range(2)])
    ended[0].expect(0, "dp 2, pp 1")
    ended[1].expect(0)
    compare_output(CASES / "mlp", out)
    assert "dp: 2" in (out / "job.pbtxt").read_text()


def test_dp_is_what_the_other_axes_leave(port):
    ranks = [([MLP, "--sharding", 2], launchers(rank, 4, port)["torchrun"]) for rank in range(4)]
    run_all(*ranks)[0].expect(0, "on 4 ranks (dp 2, pp 1, sharding 2")
    env = launchers(0, 4, port)["open mpi"]
    sortie("carrier", MLP, "--dp", 2, env=env).expect(2, "OMPI_COMM_WORLD_SIZE is 4", "2 ranks")
    sortie("carrier", MLP, "--pp", 3, env=env).expect(2, "OMPI_COMM_WORLD_SIZE is 4", "3 ranks")


def test_a_batch_script_is_no_task_and_run_heeds_no_outer_launcher():
    batch = {"SLURM_PROCID": 0, "SLURM_NTASKS": 4, "PMI_RANK": 0, "PMI_SIZE": 4}
    sortie("carrier", MLP, env=batch).expect(0, "on 1 rank")
    sortie("run", MLP, env={"WORLD_SIZE": 4}).expect(0, "on 1 rank")


def test_the_master_comes_from_the_flag_then_the_environment_then_the_job(job, port):
    job.append(f'mesh {{ pp: 2 }} cluster {{ master: "127.0.0.3:{port}" rendezvous_timeout: 1 }}')
    env = {"MASTER_ADDR": "127.0.0.2"}
    ended = run_all(
        ([job.path, "--rank", 1, "--master", f"127.0.0.1:{port}"], env),
        ([job.path, "--rank", 1], env),
        ([job.path, "--rank", 1], {}),
    )
    for number, carrier in enumerate(ended, 1):
        carrier.expect(1, "rank 0 is missing after 1 s", f"127.0.0.{number}:{port}")


def test_missing_ranks_are_listed(port):
    flags = ["--pp", 4, "--rank", 0, "--master", f"127.0.0.1:{port}", "--rendezvous-timeout", 1]
    sortie("carrier", MLP, *flags).expect(1, "ranks 1-3 are missing after 1 s")


@pytest.mark.parametrize("command", ["run", "carrier"])
def test_an_interface_that_does_not_exist_is_named(command, out):
    sortie(command, MLP, "--nic", "none0", "--out", out).expect(2, "--nic", '"none0"')
    assert not out.exists()


@pytest.mark.parametrize("flag", ["--hosts=a", "--max-restarts=1"])
def test_a_carrier_refuses_what_only_run_can_do(flag):
    sortie("carrier", MLP, flag).expect(2, flag.split("=")[0], "only `run`")


def with_a_copy(port: int, case: Path, *flags: object) -> list[Ended]:
    common = ["--pp", 2, "--master", f"127.0.0.1:{port}"]
    return run_all(
        ([MLP, *common, "--rank", 0], {}), ([case / "job.pbtxt", *common, "--rank", 1, *flags], {})
    )


@pytest.mark.parametrize("name", ["data", "weights"])
def test_ranks_whose_files_differ_in_one_number_are_refused(name, port, tmp_path):
    case = shutil.copytree(CASES / "mlp", tmp_path / "copy")
    tensors = read_tensors(case / f"{name}.safetensors")
    next(tensor for tensor in tensors.values() if tensor.dtype == np.float32).flat[-1] += 1
    write_tensors(case / f"{name}.safetensors", tensors)
    for ended in with_a_copy(port, case):
        ended.expect(2, f"rank 1 differs from rank 0 in its {name} (")


@pytest.mark.parametrize(
    ("flags", "mention"),
    [("--steps 2", """job's steps ("2" against "5")"""), ("--pp 1 --dp 2", "its mesh")],
)
def test_ranks_whose_settings_differ_are_refused(flags, mention, port):
    for ended in with_a_copy(port, CASES / "mlp", *flags.split()):
        ended.expect(2, mention)


def test_ranks_may_differ_in_paths_logging_threads_and_timeouts(port, tmp_path):
    case = shutil.copytree(CASES / "mlp", tmp_path / "copy")
    flags = "--v 1 --quiet --threads 2 --heartbeat-timeout 30 --rendezvous-timeout 90 --nic lo"
    for ended in with_a_copy(port, case, *flags.split()):
        ended.expect(0)


def test_ranks_of_different_launches_are_refused(port):
    ranks = [
        launchers(rank, 2, port)["torchrun"] | {"TORCHELASTIC_RUN_ID": rank} for rank in (0, 1)
    ]
    for ended in run_all(*[([MLP], env) for env in ranks]):
        ended.expect(2, "launcher's run id")


# Slurm itself needs a daemon on every node, so these stand in for the two commands.
SRUN = """#!/bin/bash
while [[ $1 == -* ]]; do shift; done
export SLURM_STEP_ID=0 SLURM_STEP_NODELIST=localhost SLURM_STEP_NUM_TASKS=4
for rank in 0 1 2 3; do SLURM_PROCID=$rank "$@" & tasks+=($!); done
for task in "${tasks[@]}"; do wait "$task"; status=$?; done
exit $status
"""
SCONTROL = '#!/bin/sh\necho "scontrol $*" >&2\n'


def test_the_slurm_example_survives_a_requeue(port, tmp_path, out):
    for name, text in {"srun": SRUN, "scontrol": SCONTROL}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    path = f"{tmp_path}:{SORTIE.parent}:{os.environ['PATH']}"
    options = {
        "binary": ROOT / "examples/slurm/train.sbatch",
        "env": {"PATH": path, "SLURM_JOB_ID": 7, "MASTER_PORT": port},
    }
    with Process(MLP, out, "--pp", 2, "--steps", 10**9, **options) as batch:
        batch.wait_for_first_step(out)
        tasks = [pid for pid in batch.living() if Path(f"/proc/{pid}/exe").resolve() == SORTIE]
        assert len(tasks) == 4
        assert b"SORTIE_TOKEN=" in Path(f"/proc/{tasks[0]}/environ").read_bytes()
        for task in tasks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(task, signal.SIGUSR1)
        batch.end().expect(0, "scontrol requeue 7")
    steps = len((out / "metrics.jsonl").read_text().splitlines()) + 2
    ended = sortie(MLP, out, "--pp", 2, "--steps", steps, **options).expect(
        0, "Trained for 2 steps"
    )
    assert "scontrol" not in ended.stderr
