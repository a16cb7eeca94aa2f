"""Jobs across two hosts, started through a real sshd, or as Slurm and Kubernetes start them."""

import contextlib
import os
import re
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from check_cases import compare_output, read_metrics
from harness import CASES, FAULTY_SORTIE, FOREVER, SORTIE, case_job, sortie, wait_until
from hosts import Cluster
from test_launch import open_files
from test_model_folders import SHARDED, Llama, weights_in

MLP = case_job("mlp")
FOUR_RANKS = ("--dp", 2, "--pp", 2)


@pytest.mark.parametrize("name", sorted(path.parent.name for path in CASES.glob("*/job.pbtxt")))
def test_a_case_matches_on_hosts_that_lack_its_files(name, cluster):
    case = shutil.copytree(CASES / name, cluster.private / "it's $(a) `case`; é")
    out = cluster.private / "out $HOME"
    with cluster.run(case / "job.pbtxt", *FOUR_RANKS, "--out", out) as run:
        run.end().expect(0, "of the job's files to b", "brought the results back")
    compare_output(CASES / name, out)
    assert str(cluster.a.temporary) not in (out / "job.pbtxt").read_text()
    sortie("check", out / "job.pbtxt").expect(0)
    cluster.await_tidy()


def test_a_server_on_another_host_saves_and_resumes_its_own_parts(cluster):
    out = cluster.private / "out"
    flags = ("--updater", "remote", "--servers", 1, "--out", out, "--checkpoint-every", 3)
    with cluster.run(case_job("sparse"), *flags, "--steps", 3) as run:
        run.end().expect(0, "and 1 server")
    with cluster.run(case_job("sparse"), *flags, "--resume") as run:
        run.end().expect(0, "Resuming after step 3")
    compare_output(CASES / "sparse", out)


def test_hosts_use_the_files_that_they_have(cluster, out):
    with cluster.run(MLP, "--pp", 3, "--out", out) as run:
        stderr = run.end().expect(0, f"Wrote {out}").stderr
    assert "copied" not in stderr
    compare_output(CASES / "mlp", out)


def test_a_program_and_a_library_that_the_hosts_lack_are_copied(cluster):
    program = Path(shutil.copy(SORTIE, cluster.private / "my sortie"))
    libraries = subprocess.run(["ldd", SORTIE], capture_output=True, text=True).stdout.split()
    shutil.copy(next(word for word in libraries if "/libfmt" in word), cluster.private)
    env = {"LD_LIBRARY_PATH": cluster.private}
    with cluster.run(MLP, "--pp", 2, *FOREVER, binary=program, env=env) as run:
        wait_until(lambda: "\nstep " in run.stderr, "a step has ended")
        maps = Path(f"/proc/{cluster.b.rank(1)}/maps").read_text()
        copies = {Path(line).name for line in maps.splitlines() if str(cluster.b.temporary) in line}
        assert {name.split(".")[0] for name in copies} == {"my sortie", "libfmt"}
        os.kill(run.pid, signal.SIGHUP)
        run.end().expect(1, "copied the program to b", "stopped by SIGHUP")
    cluster.await_tidy()


def test_what_a_remote_sink_prints_comes_back(cluster, job):
    job.replace('loss: "loss"', 'loss: "loss" task { op { type: "print_rows" inputs: "logits" } }')
    with cluster.run(job.path, "--pp", 2, binary=FAULTY_SORTIE) as run:
        assert sum(map(int, run.end().expect(0).stdout.split())) == 24


@contextlib.contextmanager
def endless_run(cluster: Cluster, *flags: object):
    out = cluster.private / "out"
    with cluster.run(MLP, *FOUR_RANKS, *FOREVER, "--out", out, *flags) as run:
        run.wait_for_first_step(out)
        yield run


def addresses_of(pid: int) -> set[str]:
    rows = [line.split() for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]]
    own = [row[1][:8] for row in rows if f"socket:[{row[9]}]" in open_files(pid)]
    return {".".join(map(str, reversed(bytes.fromhex(address)))) for address in own}


def test_neighbours_share_memory_and_the_others_use_the_chosen_interface(cluster):
    with endless_run(cluster, "--nic", "fast"):
        rank = cluster.b.rank(3)
        assert addresses_of(rank) == {"10.0.2.2"}
        mapped = [Path(f"/proc/{cluster.b.rank(n)}/maps").read_text().splitlines() for n in (2, 3)]
        inodes = [{line.split()[4] for line in maps if "memfd:sortie" in line} for maps in mapped]
        assert inodes[0] & inodes[1]


@pytest.mark.parametrize(
    ("flags", "env", "wanted"),
    [
        ((), {}, "=lan"),
        ((), {"NCCL_SOCKET_IFNAME": "ib"}, "ib"),
        (("--nic", "fast"), {"NCCL_SOCKET_IFNAME": "ib"}, "=fast"),
    ],
)
def test_nccl_gets_the_interface_of_the_ranks(flags, env, wanted, cluster):
    with cluster.run(MLP, "--pp", 2, "--v", 1, *flags, env=env) as run:
        assert run.end().expect(0).stderr.count(f'NCCL_SOCKET_IFNAME is "{wanted}"') == 2


def test_the_secret_is_in_no_command_and_no_log(cluster):
    with endless_run(cluster, "--v", 1) as run:
        variables = Path(f"/proc/{cluster.b.rank(2)}/environ").read_text().split("\0")
        (token,) = [entry[13:] for entry in variables if entry.startswith("SORTIE_TOKEN=")]
        commands = [Path(f"/proc/{pid}/cmdline").read_text() for pid in run.living()]
        commands += [*cluster.a.processes().values(), *cluster.b.processes().values()]
        assert len(token) >= 32
        assert token not in "".join([*commands, run.stderr, cluster.b.init.stderr])


def test_a_killed_rank_is_named_with_its_host(cluster):
    with endless_run(cluster) as run:
        os.kill(cluster.b.rank(3), signal.SIGKILL)
        ended = run.end().expect(1)
    assert ended.last_line.startswith("sortie: on host b, rank 3 failed first: it was killed")
    assert ended.stderr.count("rank 3 ") == 1
    cluster.await_tidy()


@pytest.mark.parametrize("link", ["lan", "fast"], ids=["ssh and all", "only the ranks'"])
def test_a_cut_link_is_a_named_failure(link, cluster):
    with endless_run(cluster, "--nic", link, "--heartbeat-timeout", 3) as run:
        cluster.b.ip("link", "set", link, "down")
        assert "cut off" in run.end().expect(1).last_line
    cluster.await_tidy()


def test_nothing_is_left_on_any_host_when_the_launcher_is_killed(cluster):
    with endless_run(cluster) as run:
        os.kill(cluster.b.rank(2), signal.SIGSTOP)
        os.kill(run.pid, signal.SIGKILL)
        run.end().expect(-signal.SIGKILL)
    cluster.await_tidy()


def test_hosts_without_a_shared_folder_restart_stop_and_resume_to_the_same_bits(cluster, tmp_path):
    out = cluster.private / "out"
    with endless_run(cluster, "--checkpoint-every", 20, "--max-restarts", 1) as run:
        wait_until(lambda: len(list(out.glob("checkpoints/*"))) > 1, "checkpoints have come")
        os.kill(cluster.a.rank(1), signal.SIGKILL)
        wait_until(lambda: "\nstep " in run.stderr.partition("restart 1 of 1")[2], "it goes on")
        os.kill(run.pid, signal.SIGQUIT)
        wait_until(lambda: "\n  rank 3 is " in run.stderr, "it has reported")
        os.killpg(run.pid, signal.SIGINT)
        run.end().expect(75)
    flags = [*FOUR_RANKS, "--steps", len(read_metrics(out)) + 3]
    with cluster.run(MLP, *flags, "--out", out, "--resume") as run:
        run.end().expect(0, "Trained for 3 steps")
    sortie("run", MLP, *flags, "--out", tmp_path / "whole").expect(0)
    model = "model.safetensors"
    assert (out / model).read_bytes() == (tmp_path / "whole" / model).read_bytes()
    assert [step["step"] for step in read_metrics(out)] == list(range(1, flags[-1] + 1))


def test_a_launcher_that_ends_between_two_shards_keeps_a_whole_model(cluster, job):
    def end_at_the_second():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50000, 50000))

    def weights() -> dict[str, bytes]:
        return {name: values.tobytes() for name, values in weights_in(out).items()}

    out = cluster.private / "out"
    job.replace("shape: [5, 3]", "shape: [9000, 3]")
    line = (job.path, "--pp", 2, "--out", out, "--overwrite", "--save-shard-bytes", 1)
    sortie("run", *line).expect(0)
    old = weights()
    with cluster.run(*line, "--seed", 1, preexec_fn=end_at_the_second) as run:
        assert run.end().status != 0
    assert weights() == old
    cluster.await_tidy()
    with cluster.run(*line, "--seed", 1) as run:
        run.end().expect(0)
    assert not weights().items() & old.items()


def test_a_model_that_is_trained_in_place_comes_back_without_its_old_weights(cluster):
    llama = Llama(cluster.private / "llama")
    line = (llama.job, "--pp", 2, "--out", llama.model, "--overwrite", "--resume", *SHARDED)
    for steps, words in ((1, "starts fresh"), (2, "after step 1")):
        with cluster.run(*line, "--steps", steps, "--checkpoint-every", 1) as run:
            run.end().expect(0, words)
        assert not llama.weights.exists()
        assert llama.config.exists()


def test_a_host_that_refuses_or_lacks_the_interface_is_named(cluster):
    cluster.a.ip("link", "add", "spare", "type", "veth", "peer", "name", "unused")
    cluster.a.ip("address", "add", "10.0.3.1/24", "dev", "spare")
    cluster.a.ip("link", "set", "spare", "up")
    with cluster.run(MLP, "--pp", 2, "--nic", "spare") as run:
        run.end().expect(2, "on host b, --nic: ", 'no network interface "spare"')
    with cluster.run(MLP, "--pp", 2, "--hosts", "a,nobody@b") as run:
        run.end().expect(1, "Permission denied", "on host nobody@b, Sortie did not start")
    cluster.await_tidy()


@pytest.mark.parametrize(
    ("hosts", "mention"),
    [("-oProxyCommand=x", "not a host"), ("a;b", "not a host"), ("a,", '""'), ("a,b,c", "3 hosts")],
)
def test_bad_hosts_are_refused_before_any_ssh(hosts, mention):
    ended = sortie("run", MLP, "--pp", 2, f"--hosts={hosts}", env={"SORTIE_SSH": "false"})
    ended.expect(2, "--hosts", mention)


def carriers(stack: contextlib.ExitStack, cluster: Cluster, out: Path, variables) -> list:
    """Ranks 0 and 1 on host a, and 2 and 3 on host b."""
    return [
        stack.enter_context(
            host.start("carrier", MLP, "--pp", 2, "--out", out, env=variables(rank))
        )
        for rank, host in enumerate([cluster.a, cluster.a, cluster.b, cluster.b])
    ]


def test_slurms_tasks_meet_although_the_first_hosts_own_name_is_on_loopback(cluster, out):
    cluster.b.know({"a": "10.0.1.1"})
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NODELIST": "a,b", "SLURM_NTASKS": 4}
    with cluster.a.start("carrier", MLP, env=step | {"SLURM_PROCID": 0}) as without_secret:
        without_secret.end().expect(2, "SORTIE_TOKEN")
    step["SORTIE_TOKEN"] = "secret"
    with contextlib.ExitStack() as stack:
        for carrier in carriers(stack, cluster, out, lambda rank: step | {"SLURM_PROCID": rank}):
            carrier.end().expect(0)
    compare_output(CASES / "mlp", out)


@pytest.mark.parametrize(
    ("index", "pod"), [("JOB_COMPLETION_INDEX", {}), ("RANK", {"KUBERNETES_SERVICE_HOST": "api"})]
)
def test_pods_wait_for_the_masters_name(index, pod, cluster, out):
    job = {"WORLD_SIZE": 4, "MASTER_ADDR": "job-0.service", "SORTIE_TOKEN": "secret"} | pod
    cluster.a.know({"job-0.service": "10.0.1.1"})

    def pauses_on_b() -> int:
        ranks = [pid for pid, command in cluster.b.processes().items() if "carrier" in command]
        states = "".join(Path(f"/proc/{pid}/status").read_text() for pid in ranks)
        return sum(map(int, re.findall(r"\nvoluntary_ctxt_switches:\s+(\d+)", states)))

    with contextlib.ExitStack() as stack:
        pods = carriers(stack, cluster, out, lambda rank: job | {index: rank})
        wait_until(lambda: pauses_on_b() > 30, "ranks 2 and 3 have looked the name up in vain")
        cluster.b.know({"job-0.service": "10.0.1.1"})
        for pod in pods:
            pod.end().expect(0)
    compare_output(CASES / "mlp", out)


def test_pods_follow_a_master_that_has_moved(cluster, out):
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "job-0.service", "SORTIE_TOKEN": "secret"}
    # At first the name stands for the pod that has gone, and a host that refuses calls has that.
    for host in (cluster.a, cluster.b):
        host.know({"job-0.service": "10.0.1.2"})

    def pod(host, index: int):
        return host.start("carrier", MLP, "--out", out, env=job | {"JOB_COMPLETION_INDEX": index})

    def refused_calls() -> int:
        lines = Path(f"/proc/{cluster.b.init.pid}/net/snmp").read_text().splitlines()
        names, counts = (line.split() for line in lines if line.startswith("Tcp:"))
        return int(counts[names.index("AttemptFails")])

    with pod(cluster.a, 0) as master, pod(cluster.b, 1) as other:
        wait_until(lambda: refused_calls() > 8, "rank 1 has called the old address")
        for host in (cluster.a, cluster.b):
            host.know({"job-0.service": "10.0.1.1"})
        master.end().expect(0)
        other.end().expect(0)
    compare_output(CASES / "mlp", out)
