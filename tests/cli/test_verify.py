"""`verify` passes what differs only by rounding, and names where anything else starts."""

import json
import os
import signal

import pytest

from harness import FAULTY_SORTIE, FOREVER, ROOT, Process, case_job, sortie

MESH = ["--dp", 2, "--pp", 2, "--mp", 2, "--micro-batches", 3]


@pytest.fixture
def scratch(tmp_path):
    folder = tmp_path / "scratch"
    folder.mkdir()
    yield folder
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("name", ["tied", "forward"])
def test_a_sound_job_passes_quietly(name, scratch):
    ended = sortie("verify", case_job(name), *MESH, env={"TMPDIR": scratch}).expect(0)
    assert "matches one rank" in ended.stdout
    assert ended.stderr == ""


def test_pins_and_edges_carry_over_to_one_rank(job):
    job.pin(embed=0, middle=1, head=2).append("mesh { pp: 3 } schedule { micro_batches: 4 }")
    job.replace('loss: "loss"', 'loss: "loss" edge { from: "embed" to: "middle" buffer: 1 }')
    sortie("verify", job.path).expect(0)


def test_a_long_job_is_cut_short_unless_steps_are_given(job):
    job.replace("steps: 3", "steps: 500").replace("0.1", '0.1 warmup_steps: 50 decay: "cosine"')
    assert "10 steps" in sortie("verify", job.path, "--pp", 2).expect(0, "first 10 steps").stdout
    assert "60 steps" in sortie("verify", job.path, "--pp", 2, "--steps", 60).expect(0).stdout


@pytest.mark.parametrize("optimizer", ["adamw", "adagrad"])
def test_noise_in_gradients_that_are_zero_on_paper_is_no_difference(optimizer, tmp_path):
    sizes = {"vocab_size": 256, "n_positions": 32, "n_embd": 64, "n_layer": 2, "n_head": 4}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", **sizes}))
    (tmp_path / "text.txt").write_bytes((ROOT / "proto/job.proto").read_bytes())
    (tmp_path / "job.pbtxt").write_text(f"""
        model {{ path: "." }}
        data {{ path: "text.txt" batch_size: 8 sequence_length: 32 shuffle: true }}
        optimizer {{ name: "{optimizer}" lr: 0.003 }}
        steps: 10""")
    sortie("verify", tmp_path / "job.pbtxt", *MESH).expect(0)


def test_the_origin_is_found_inside_a_model_too():
    ended = sortie("verify", case_job("gpt2"), "--mp", 2, "--tolerance", 0).expect(1)
    assert ended.last_line.startswith("  It starts at ")


def test_amplifiers_see_as_many_firings_on_one_rank(job):
    job.path.write_text("""
        program {
          input { name: "x" shape: [-1, 3] }
          task { name: "a" op { type: "relu" inputs: "x" outputs: "y" } }
          task {
            name: "second of each two" type: AMPLIFIER
            run_per_steps: 2 run_at_offset: 1 send_down_per_steps: 2
            op { type: "tanh" inputs: "y" outputs: "z" }
          }
          fetch: "z"
        }
        schedule { micro_batches: 2 }
        data { path: "data.safetensors" batch_size: 8 }""")
    assert "1 tensor agree" in sortie("verify", job.path, "--dp", 2, "--pp", 2).expect(0).stdout


def verify_faulty(job, *flags, **options):
    return sortie("verify", job.path, "--dp", 2, "--pp", 2, *flags, binary=FAULTY_SORTIE, **options)


def test_a_difference_is_traced_to_the_op_that_starts_it(job, scratch):
    job.replace('"tanh"', '"add_rows"')
    ended = verify_faulty(job, env={"TMPDIR": scratch}).expect(1, "loss at step 1", '"table" at [')
    assert '"add_rows" in task "middle"' in ended.last_line
    assert '"hidden" at [' in ended.last_line
    verify_faulty(job, "--tolerance", 100).expect(0)


@pytest.mark.parametrize("optimizer", ['"sgd" lr: 0.1', '"adamw" lr: 1e-2'])
def test_a_fault_in_backward_shows_in_the_weights(optimizer, job):
    job.replace('"tanh"', '"wrong_gradient" attr { name: "batch_size" i: 8 }')
    job.replace('"sgd" lr: 0.1', optimizer)
    ended = verify_faulty(job, "--steps", 1).expect(1, '"table" at [', "forward pass agrees")
    assert "at step 1" not in ended.stderr


def test_integers_are_compared_exactly(job):
    job.path.write_text("""
        program {
          input { name: "id" dtype: I64 shape: [-1] }
          task { name: "a" op { type: "identity" inputs: "id" outputs: "same" } }
          task { name: "b" op { type: "add_rows" inputs: "same" outputs: "moved" } }
          fetch: ["same", "moved"]
        }
        schedule { micro_batches: 1 }
        data { path: "data.safetensors" batch_size: 8 }""")
    found = '"moved" at [0] is 4 on the mesh, and 8 on one rank (24 of 24 values differ)'
    verify_faulty(job, "--tolerance", 100).expect(1, found)
    verify_faulty(job.replace('fetch: ["same", "moved"]', "")).expect(2, "fetch")


def test_an_interrupt_leaves_no_temporary_file(scratch):
    with Process("verify", case_job("mlp"), "--pp", 2, *FOREVER, env={"TMPDIR": scratch}) as verify:
        verify.wait_for_first_step(scratch)
        os.killpg(verify.pid, signal.SIGINT)
        verify.end().expect(1, "stopped by SIGINT")
