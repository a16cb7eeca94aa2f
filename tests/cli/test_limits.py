"""The table of docs/limits.md, and files and paths as people bring them."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from harness import CASES, ROOT, SORTIE, sortie
from tensor_files import read_tensors, write_tensors

MIDDLE = 'name: "middle"'


def refusal(*args, **options) -> str:
    return sortie(*args, **options).expect(2).stderr


def sparse_file(path, size, head=b""):
    path.write_bytes(head)
    os.truncate(path, size)
    return path


def nested(levels: int) -> str:
    return "[" * levels + "]" * levels


@pytest.fixture
def model_job(tmp_path):
    return shutil.copytree(CASES / "gpt2", tmp_path / "gpt2") / "job.pbtxt"


# The flag, the most that it takes, and the flags that go with it.
FLAGS = [
    ("--dp", 2**20, []),
    ("--micro-batches", 2**16, []),
    ("--chunks", 256, ["--schedule", "interleaved"]),
    ("--steps", 2**40, []),
    ("--threads", 1024, []),
]


@pytest.mark.parametrize(("flag", "most", "others"), FLAGS)
def test_a_count_beyond_its_limit_is_refused_with_the_limit(flag, most, others, job):
    message = refusal("check", job.path, flag, most + 1, *others)
    assert flag in message
    assert str(most) in message
    assert f"{most:,}" in (ROOT / "docs/limits.md").read_text()


# What is replaced, by what, and what the message must mention.
JOBS = {
    "ranks": ("steps: 3", "mesh { dp: 1024 pp: 2 mp: 1024 }", "at most 1048576 ranks"),
    "passes": ("steps: 3", "mesh { pp: 256 } schedule { micro_batches: 65536 }", "8388608"),
    "batch": ("batch_size: 8", f"batch_size: {2**31 + 1}", str(2**31)),
    "dimensions": ("[7, 3]", "[1, 1, 1, 1, 1, 1, 1, 7, 3]", "9 dimensions"),
    "elements": ("[7, 3]", "[1000000, 1000001]", "1e+12 elements"),
    "elements beyond 64 bits": ("[7, 3]", f"[{2**32}, {2**32}]", "1e+12 elements"),
    "period": (MIDDLE, f"{MIDDLE} type: AMPLIFIER run_per_steps: 65537", "65536"),
    "nesting": ("steps: 3", "program { " * 100_000, "job.pbtxt:"),
    "name": ('loss: "loss"', f'loss: "{"x" * 65_537}"', "65536 bytes"),
    "tasks": ('loss: "loss"', 'loss: "loss"' + " task {}" * 32_766, "32768"),
}


@pytest.mark.parametrize("limit", JOBS)
def test_a_job_beyond_a_limit_is_refused(limit, job):
    old, new, mention = JOBS[limit]
    assert mention in refusal("check", job.replace(old, new).path)


def test_too_many_firings_are_refused(job):
    job.replace(
        MIDDLE, f"{MIDDLE} type: AMPLIFIER reply_up_per_steps: 1024 send_down_per_steps: 1024"
    )
    assert "1048576 firings" in refusal("check", job.path, "--micro-batches", 1025)


def test_a_micro_batch_of_over_ten_terabytes_is_refused(tmp_path):
    write_tensors(tmp_path / "ids.safetensors", {"id": np.zeros(100, "i8")})
    (tmp_path / "job.pbtxt").write_text("""
        program {
          input { name: "id" dtype: I64 shape: [-1] }
          param { name: "table" shape: [1, 100000000000] }
          task { op { type: "embedding" inputs: ["id", "table"] outputs: "wide" } }
          fetch: "wide"
        }
        data { path: "ids.safetensors" batch_size: 100 }""")
    assert "10 TB" in refusal("check", tmp_path / "job.pbtxt")


def test_one_host_starts_no_more_than_its_limit(job, out):
    assert "at most 1024" in refusal("run", job.path, "--dp", 1025, "--out", out)


def test_files_beyond_their_limits_are_refused_unread(job, model_job, tmp_path):
    beyond = 2**26 + 1
    assert "too large" in refusal("check", sparse_file(tmp_path / "big.pbtxt", beyond))
    schedule = sparse_file(tmp_path / "big.csv", beyond)
    assert "too large" in refusal("check", job.path, "--schedule", schedule)
    sparse_file(model_job.parent / "model/config.json", beyond)
    assert "too large" in refusal("check", model_job)

    index = sparse_file(tmp_path / "model.safetensors.index.json", 10**8 + 1)
    assert "too large" in refusal("check", job.append(f'weights: "{index.name}"').path)
    sparse_file(job.data_path, 2 * 10**8, (10**8 + 1).to_bytes(8, "little") + b"{")
    assert "100000000" in refusal("check", job.path)


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)


def sized(field: int, content: bytes) -> bytes:
    return varint(field << 3 | 2) + varint(len(content)) + content


PROGRAM_FIELD, TASK_FIELD = 4, 3
MANY = 12_000_000
# Each is within the limit on its size, and would take over 1 GiB if it were parsed.
SWELLING = {
    "model/config.json": lambda: b'{"x": [' + b"0," * MANY + b"0]}",
    "./model/config.json": lambda: b'{"' + b"x" * 20_000 + b'": [' + b"0," * 99_999 + b"0]}",
    "model/model.safetensors.index.json": lambda: b'{"x": [' + b"[]," * 2 * MANY + b"0]}",
    "job.pbtxt": lambda: b"program { task: [" + b"{}," * MANY + b"{}] }",
    "job.json": lambda: b'{"program": {"task": [' + b"{}," * MANY + b"{}]}}",
    "./job.json": lambda: b"{" + b"\n" * 5 * MANY + b"x",
    "job.pb": lambda: sized(PROGRAM_FIELD, sized(TASK_FIELD, b"") * MANY),
    "order.csv": lambda: b"0F0,0F0\n" * (MANY // 2),
}


@pytest.mark.parametrize("name", SWELLING)
def test_a_file_that_would_swell_is_refused_within_one_gibibyte(name, model_job):
    path = model_job.parent / name
    path.write_bytes(SWELLING[name]())
    (model_job.parent / "model/model.safetensors").unlink()
    args = {"job": [path], "order": [model_job, "--schedule", path]}.get(path.stem, [model_job])
    # A sanitizer reserves terabytes of addresses.
    sanitized = b"libasan" in SORTIE.read_bytes()
    cap = "unlimited" if sanitized else 2**30
    message = refusal(f"--as={cap}", SORTIE, "check", *args, binary=Path(shutil.which("prlimit")))
    assert path.name in message
    assert "too large" in message or "key of over" in message


def test_deep_json_is_refused_in_every_file(job, model_job, tmp_path):
    deep = '{"deep": ' + nested(200_000) + "}"
    (tmp_path / "job.json").write_text(deep.replace("deep", "program"))
    assert "job.json:1" in refusal("check", tmp_path / "job.json")
    (model_job.parent / "model/config.json").write_text(deep)
    assert "more than 32 levels" in refusal("check", model_job)
    job.data_path.write_bytes(len(deep).to_bytes(8, "little") + deep.encode())
    assert "nests too deeply" in refusal("check", job.path)


def test_a_model_with_too_many_layers_is_refused(model_job):
    config = model_job.parent / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"n_layer": 10_001}))
    assert "10000" in refusal("check", model_job)


def test_every_command_takes_windows_files_in_a_folder_with_spaces_and_accents(tmp_path):
    plain = shutil.copytree(CASES / "gpt2", tmp_path / "plain")
    folder = shutil.copytree(plain, tmp_path / "Zoë's modèles (2) 100% 数据")
    (folder / "model").rename(folder / "petit modèle")
    (folder / "tokens.bin").rename(folder / "données 1.bin")
    text = (plain / "job.pbtxt").read_text()
    text = text.replace('"model"', '"petit modèle"').replace("tokens.bin", "données 1.bin")
    job, schedule, out = folder / "mon tâche.pbtxt", folder / "ordre é.csv", folder / "résultat 1"
    config = folder / "petit modèle/config.json"
    order = "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n"
    for path, content in [(job, text), (schedule, order), (config, config.read_text())]:
        path.write_text(content, encoding="utf-8-sig", newline="\r\n")

    ascii_only = {"env": {"LC_ALL": "C"}, "cwd": tmp_path}
    flags = ["--schedule", schedule.relative_to(tmp_path)]
    for command in ("check", "graph", "simulate", "verify"):
        assert sortie(command, job, *flags, **ascii_only).expect(0).stdout
    flags += ["--checkpoint-every", 2, "--out", out]
    sortie("run", job, *flags, "--steps", 2, **ascii_only).expect(0)
    sortie("run", job, *flags, "--resume", **ascii_only).expect(0)
    sortie("check", out / "job.pbtxt", **ascii_only).expect(0)
    sortie("report", out, "--out", folder / "résumé 1.html", **ascii_only).expect(0)
    sortie("export", out, "--out", folder / "exporté à part", **ascii_only).expect(0)
    sortie("carrier", job, "--out", folder / "à la main", **ascii_only).expect(0)

    prompt = ["--prompt-ids", "1,2", "--max-new-tokens", 2]
    assert sortie("generate", config.parent, *prompt, **ascii_only).expect(0).stdout
    assert sortie("plan", job, "--ranks", 1, **ascii_only).expect(0).stdout

    same = ["--pp", 2, "--micro-batches", 2, "--out", plain / "out"]
    sortie("run", plain / "job.pbtxt", *same).expect(0)
    wanted = read_tensors(next(plain.glob("out/**/model.safetensors")))
    got = read_tensors(next(folder.glob("exporté à part/**/model.safetensors")))
    np.testing.assert_equal(got, wanted)
