"""Cases of torch_cases.py: the checkpoints that a Pipeline saves by itself."""

import contextlib
import fcntl
import io
import json
import os
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sortie
import torch_models as models
from sortie.torch import Pipeline, _checkpoints
from sortie.torch._state import State
from sortie.torch._update import Update
from torch_harness import FOLDER, RANK, adamw, assert_close, case

LOCK = ".sortie-lock"
JOBS_CHECKPOINT = (
    Path(__file__).parent.parent / "checkpoints/version-1/out/checkpoints/step-00000003"
)


def refused(message):
    return pytest.raises(sortie.InputError, match=message)


def make(out, width=8, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, width), nn.Dropout(0.5), nn.Linear(width, 4))
    return model, Pipeline(model, F.mse_loss, adamw, out=out, quiet=True, **settings)


def train(out, steps, **settings):
    """Its third batch is the smallest, and it saves a file of its own after the first."""
    with make(out, **settings)[1] as pipe:
        results = []
        while pipe.steps < steps:
            x = torch.randn(4 if pipe.steps == 2 else 6, 4)
            results += [pipe.step(x, x), pipe.eval(x)]
            if pipe.steps == 1:
                pipe.save(out / "own.pt")
        return results, pipe.state_dict()


def names_in(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


def files_in(out):
    return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


@case(2)
def a_resumed_script_replays_and_goes_on():
    expected, out = train(FOLDER / "whole", 5), FOLDER / "parts"
    train(out, 2, resume=True)
    own = (out / "own.pt").read_bytes()
    resumed = train(out, 5, resume=True, checkpoint_every=1, checkpoint_keep=2)
    assert_close(resumed, expected, rtol=0, atol=0)
    assert (out / "own.pt").read_bytes() == own
    assert names_in(out) == ["step-00000004", "step-00000005"]
    assert len((out / "metrics.jsonl").read_text().splitlines()) == 5
    assert_close(train(out, 5, resume=True, dp=2)[1], expected[1], rtol=0, atol=0)
    pipe = make(None, dp=2)[1]
    pipe.load(out / "checkpoints/step-00000005")
    assert_close(pipe.state_dict(), expected[1], rtol=0, atol=0)


@case(2)
def a_checkpoint_that_fails_costs_the_run_nothing():
    model, pipe = make(FOLDER / "failing", checkpoint_every=1)
    x = torch.randn(6, 4)
    pipe.step(x, x)
    pipe.optimizer.param_groups[0]["note"] = model if pipe.rank == 1 else None
    pipe.step(x, x)
    del pipe.optimizer.param_groups[0]["note"]
    blocker = FOLDER / "failing/checkpoints/step-00000003"
    if pipe.rank == 0:
        blocker.touch()
    pipe.step(x, x)
    if pipe.rank == 0:
        assert names_in(FOLDER / "failing") == ["step-00000001", blocker.name]
        assert blocker.is_file()
        blocker.unlink()
    pipe.close()
    assert names_in(FOLDER / "failing") == ["step-00000001", "step-00000003"]


@case(1)
def a_resume_loses_nothing():
    out = FOLDER / "kept"
    expected = train(out, 3, checkpoint_minutes=1e-9)
    assert len(names_in(out)) == 3
    files = files_in(out)
    with refused("add --resume to go on"):
        make(out)
    with refused(r"has shape \[8, 4\]"):
        make(out, width=9, resume=True)
    model, pipe = make(out, resume=True)
    x = torch.randn(6, 4)
    pipe.step(x, x)
    assert pipe.replaying
    assert model[0].weight.requires_grad_().shape == (8, 4)
    for stale in (
        *(pipe.state_dict, model.state_dict, lambda: pipe.update_model(model)),
        *(
            lambda: model(x.to(pipe.device)),
            lambda: torch.zeros_like(model[0].bias).lerp_(model[0].bias.data, 0.1),
        ),
    ):
        with refused("has not yet reached its checkpoint"):
            stale()
    with refused("gets other inputs than in the run that saved"):
        pipe.step(x, x)
    pipe.close()
    assert files_in(out) == files

    with refused("--checkpoint-every needs a folder"):
        make(None, no_save=True, checkpoint_every=1)
    with refused("--resume needs --out"):
        make(None, resume=True)
    (FOLDER / "other").mkdir()
    (FOLDER / "other/model.safetensors").touch()
    with refused("no checkpoint of a Pipeline"):
        make(FOLDER / "other", resume=True)

    pipe = make(out, overwrite=True)[1]
    pipe.step(x, x)
    assert names_in(out) == [f"step-0000000{step}.replaced-1" for step in (1, 2, 3)]
    out.rename(FOLDER / "moved")
    out.mkdir()
    pipe.close()
    assert names_in(FOLDER / "moved") == ["step-00000001"]
    assert not (out / "checkpoints").exists()
    assert_close(train(FOLDER / "unsaved", 3, no_save=True), expected, rtol=0, atol=0)
    assert not (FOLDER / "unsaved/checkpoints").exists()


@case(1)
def a_resume_keeps_a_file_that_was_first_saved_before_step_1():
    for resumed in (False, True):
        with make(FOLDER / "best", resume=resumed)[1] as pipe:
            assert pipe.replaying == resumed
            for _ in range(3):
                pipe.save(FOLDER / "best.pt")
                pipe.step(*torch.randn(2, 6, 4))
        assert torch.load(FOLDER / "best.pt")["steps"] == 2


@case(1)
def a_result_that_cannot_be_saved_is_an_error():
    model, pipe = make(FOLDER / "overflow")
    pipe.step(*torch.randn(2, 6, 4))
    model[2].bias.data.fill_(torch.inf)
    with refused('"2.bias" is not finite'):
        pipe.save(FOLDER / "overflow.pt")
    with pytest.raises(sortie.RunError, match=r"result of step 1 could not be saved: .* finite"):
        pipe.close()
    assert not (FOLDER / "overflow/checkpoints").exists()


@case(1)
def a_fresh_folder_is_locked():
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stderr(io.StringIO()):
        patch.chdir(FOLDER)
        with make(None, checkpoint_every=1)[1] as pipe:
            pipe.step(*torch.randn(2, 6, 4))
            (out,) = FOLDER.glob("out/*/pipeline-*")
            with refused("another run is writing to it"):
                make(out, overwrite=True)[1].step(*torch.randn(2, 6, 4))
        assert make(out, resume=True)[1].replaying


@case(2)
def a_fresh_folder_that_is_not_to_be_had_costs_the_run_nothing():
    (fresh := FOLDER / f"blocked-{RANK}/fresh").mkdir(parents=True)
    (fresh / "checkpoints").symlink_to("nowhere")
    (fresh.parent / LOCK).mkdir()
    troubles = {
        "cannot make this folder": mock.Mock(
            side_effect=sortie.InputError("cannot make this folder")
        ),
        "checkpoints": lambda: str(fresh),
        "cannot create": lambda: str(fresh.parent),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_checkpoints, "subfolder_of", lambda folder, _: folder)
        with make(None, checkpoint_every=1)[1] as pipe:
            for cause, folder in troubles.items():
                patch.setattr(_checkpoints, "_fresh_folder", folder)
                with contextlib.redirect_stderr(said := io.StringIO()):
                    pipe.step(*torch.randn(2, 6, 4))
                assert RANK or re.search(f"no checkpoint of step .*{cause}", said.getvalue())
            (fresh.parent / LOCK).rmdir()
            pipe.step(*torch.randn(2, 6, 4))
    assert names_in(FOLDER / "blocked-0") == ["step-00000004"]


@case(2)
def looking_for_a_checkpoint_writes_nothing():
    train(out := FOLDER / "looked-at", 1)
    os.utime(out, ns=(0, 0))
    os.utime(out / "checkpoints", ns=(0, 0))
    assert make(out, resume=True)[1].replaying
    assert out.stat().st_mtime_ns == (out / "checkpoints").stat().st_mtime_ns == 0
    assert not make(FOLDER / "not-there", resume=True)[1].replaying
    assert not (FOLDER / "not-there").exists()


@case(2)
def a_host_whose_folder_another_run_has_writes_nothing_there():
    (out := FOLDER / f"taken-{RANK}/out").mkdir(parents=True)
    with (out / LOCK).open("w") as lock, pytest.MonkeyPatch.context() as patch:
        if RANK == 1:
            fcntl.flock(lock, fcntl.LOCK_EX)
        patch.chdir(out.parent)
        patch.setattr(_checkpoints, "_fresh_folder", lambda: "out")
        patch.setattr(_checkpoints, "subfolder_of", lambda folder, _: folder)
        with make(None, checkpoint_every=1)[1] as pipe:
            with contextlib.redirect_stderr(said := io.StringIO()):
                pipe.step(*torch.randn(2, 6, 4))
            assert RANK or "another run is writing to it" in said.getvalue()
            assert RANK == 0 or os.listdir(out) == [LOCK]
            fcntl.flock(lock, fcntl.LOCK_UN)
    assert names_in(out) == ["step-00000001"]


@case(1)
def the_last_checkpoint_comes_before_the_copies_of_the_gradients():
    pipe = make(FOLDER / "tight")[1]
    pipe.step(*torch.randn(2, 6, 4))
    with (
        mock.patch.object(Update, "disconnect", side_effect=MemoryError),
        pytest.raises(MemoryError),
    ):
        pipe.close()
    assert names_in(FOLDER / "tight") == ["step-00000001"]


@case(1)
def the_disk_must_have_room():
    out, x = FOLDER / "small", torch.randn(6, 4)
    pipe = make(out, checkpoint_every=1)[1]
    sizes, huge = [], mock.patch.object(State, "size", return_value=1 << 58)
    for needed in (
        "two checkpoints: that takes 524288.0 TiB",
        "a checkpoint: that takes 262144.0 TiB",
    ):
        with huge, refused(f"not enough space for {needed}"):
            pipe.step(x, x)
        sizes.append(pipe._state.size())
        pipe.step(x, x)
    assert sizes == [76 * 4, (3 * 76 + 4) * 4]  # the second has AdamW's state
    with huge:
        pipe.step(x, x)
    assert names_in(out) == ["step-00000002", "step-00000003"]


@case(2)
def weights_that_changed_after_the_last_step_are_kept():
    model, pipe = make(FOLDER / "clamped")
    with pipe:
        pipe.step(*torch.randn(2, 6, 4))
        with torch.no_grad():
            model[2].bias.fill_(7)
    pipe = make(None)[1]
    pipe.load(FOLDER / "clamped/checkpoints/step-00000001.changed-1")
    assert pipe.state_dict()["2.bias"].tolist() == [7] * 4


@case(2)
def a_change_on_one_replica_is_not_mixed_with_the_others_weights():
    model, pipe = make(FOLDER / "parted", dp=2)
    with pipe:
        pipe.step(*torch.randn(2, 6, 4))
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.fill_(7 + RANK)
    pipe = make(None)[1]
    pipe.load(FOLDER / "parted/checkpoints/step-00000001.changed-1")
    assert all((one == 7).all() for one in pipe.state_dict().values())


@case(2)
def replicas_that_have_drifted_apart_save_the_first_ones_weights():
    def pipeline(**settings):
        torch.manual_seed(0)
        layers = [nn.Embedding(33, 5, max_norm=0.5), nn.Linear(5, 4)]
        # Without an optimizer's state, the replicas' shares meet inside the embedding.
        return Pipeline(layers, F.mse_loss, torch.optim.SGD, dp=2, quiet=True, **settings)

    with pipeline(out=FOLDER / "drifted") as pipe:
        pipe.step(torch.arange(32), torch.randn(32, 4))
        expected, own = pipe.state_dict(), pipe.layers["0"].weight.detach()
        assert torch.equal(own.cpu(), expected["0.weight"].cpu()) == (RANK == 0)
    pipe = pipeline()
    pipe.load(FOLDER / "drifted/checkpoints/step-00000001")
    assert_close(pipe.state_dict(), expected, rtol=0, atol=0)


def all_state_of(pipe):
    return pipe.state_dict(), pipe.optimizer_state_dict()["state"], pipe.steps


@case(4)
def each_rank_saves_its_own_part_for_any_mesh():
    def pipeline(**settings):
        model = models.transformer()
        model[1].register_buffer("seen", torch.arange(3))
        model[2].qkv.weight.data = model[2].qkv.weight.data.T.contiguous().T
        return Pipeline(model.bfloat16(), models.token_loss, adamw, quiet=True, **settings)

    with pipeline(dp=2, out=FOLDER / "shared") as pipe:
        for ids, labels, _ in models.token_batches()[:2]:
            pipe.step(ids, labels)
        expected = all_state_of(pipe)
    saved = FOLDER / "shared/checkpoints/step-00000002"
    files = json.loads((saved / "manifest.json").read_text())["files"]
    slots = ("weight", "state-exp_avg", "state-exp_avg_sq")
    sizes = [
        sum(int(piece["elements"]) for piece in file["pieces"] if piece["slot"] in slots)
        for file in files
    ]
    assert len(sizes) == 4
    assert max(sizes) < 0.3 * sum(sizes)
    assert sum(sizes) == sum(3 * 2 * one.numel() for one in models.transformer().parameters())
    for settings in ({"pp": 4}, {"pp": 1}, {"pp": 2, "schedule": "zb-v"}):
        pipe = pipeline(**settings)
        pipe.load(saved)
        assert_close(all_state_of(pipe), expected, rtol=0, atol=0)


@case(2, {"pp": 2}, {"dp": 2})
def hosts_without_a_shared_folder_resume_from_their_own(**settings):
    def train_in(folder, steps):
        torch.manual_seed(0)
        layers = [nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4)]
        layers[3].weight = layers[0].weight
        options = {"local_batch_norm": True, "quiet": True, "resume": True, **settings}
        with Pipeline(layers, F.mse_loss, adamw, out=folder, **options) as pipe:
            losses = [pipe.step(*torch.randn(2, 32, 4)) for _ in range(steps)]
            return losses, pipe.eval(torch.randn(8, 4)), all_state_of(pipe)

    (host := FOLDER / f"host-{RANK}-{next(iter(settings))}").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(host)
        expected = train_in("whole", 4)
        train_in("parts", 2)
        own = {path.name for path in (host / "parts/checkpoints/step-00000002").iterdir()}
        assert own == {"manifest.json", f"rank-0000{RANK}.safetensors"}
        assert_close(train_in("parts", 4), expected, rtol=0, atol=0)


@case(1)
def a_script_that_goes_back_replaces_its_later_checkpoints():
    out, x = FOLDER / "back", torch.randn(6, 4)
    pipe = make(out, checkpoint_every=1, checkpoint_keep=4)[1]
    for _ in range(4):
        pipe.step(x, x)
    pipe.load(out / "checkpoints/step-00000002")
    pipe.step(x, -x)
    assert names_in(out) == [f"step-0000000{name}" for name in (1, 2, 3, "4.replaced-1")]
    expected = pipe.state_dict()
    pipe.close()
    assert names_in(out) == [f"step-0000000{step}" for step in (1, 2, 3)]
    pipe = make(None)[1]
    pipe.load(out / "checkpoints/step-00000003")
    assert_close(pipe.state_dict(), expected, rtol=0, atol=0)


@case(1)
def a_checkpoint_that_is_damaged_or_a_jobs_is_not_loaded():
    train(FOLDER / "sound", 1)
    saved = shutil.copytree(FOLDER / "sound/checkpoints/step-00000001", FOLDER / "cut")
    part = saved / "rank-00000.safetensors"
    part.write_bytes(part.read_bytes()[:-1])
    pipe = make(None)[1]
    before = pipe.state_dict()
    with refused("rank-00000.safetensors"):
        pipe.load(saved)
    with refused("no checkpoint of a Pipeline"):
        pipe.load(JOBS_CHECKPOINT)
    assert_close(pipe.state_dict(), before, rtol=0, atol=0)
