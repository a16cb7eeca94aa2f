import contextlib
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sortie._errors import InputError, RunError
from sortie._native import Call
from sortie.torch import _layers, _setup, _signals, _weights, _world
from sortie.torch._batch import Batch
from sortie.torch._checkpoints import NOT_REPLAYABLE, Checkpoints
from sortie.torch._originals import Originals
from sortie.torch._randomness import Randomness
from sortie.torch._runner import Runner
from sortie.torch._setup import Placement
from sortie.torch._snapshot import Snapshot
from sortie.torch._stage import Stage
from sortie.torch._state import State
from sortie.torch._trees import put_together, take_apart
from sortie.torch._update import Update

_Outcome = tuple[float, float, float]  # of a step: its loss, its gradient's norm, and its count


class Pipeline:
    """Trains a chain of PyTorch modules on dp x pp ranks, with the results of one process.

    Every rank runs the same script, and makes the same calls in the same order.

    Args:
        layers: The model's parts in the order in which they run, as a list, a dict or an
            nn.Sequential. Each is a module, a function, or a factory without arguments, which only
            the ranks that need its module call.
        loss_fn: Takes the last layer's output and the target of a micro-batch. Returns its
            mean, or (sum, count).
        optimizer: Takes a list of this rank's parameters, and returns their optimizer.
        pp: The number of stages. Whichever of pp and dp is left out takes the remaining ranks.
        dp: The number of replicas.
        schedule: 1f1b, gpipe, interleaved, zb-h1, zb-h2, zb-v, auto, or a CSV file.
        micro_batches: Per replica and step.
        cuts: The first layer of each stage but the first. By default, layers count alike.
        clip_norm: As clip_grad_norm_ over the whole model.
        max_shape: Of the largest batch's first input. An axis that it leaves out, or gives as None,
            is at most that of the first batch.
        tied: Groups of names of parameters that factories build apart, but that are one.
        local_batch_norm: Lets batch norm take its statistics from each micro-batch, so that the
            result depends on the mesh.
        **flags: Others of `sortie run`, such as chunks, device, out, resume and stall_timeout. The
            launcher's own override the script's.

    Attributes:
        optimizer: This rank's, as for a learning rate's scheduler.
        layers: This rank's modules, by name.
        grad_norm: Of the last step, over the whole model and before any clipping.
        rank: This process's, from 0.
        device: Where this rank computes.
    """

    def __init__(
        self,
        layers: _layers.Recipes,
        loss_fn: Callable[..., Any],
        optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer],
        *,
        pp: int | None = None,
        dp: int | None = None,
        schedule: str | os.PathLike[str] | None = None,
        micro_batches: int | None = None,
        cuts: Sequence[int | str] | None = None,
        clip_norm: float | None = None,
        max_shape: Sequence[int | None] = (),
        tied: Iterable[Sequence[str]] = (),
        local_batch_norm: bool = False,
        **flags: Any,
    ) -> None:
        _world.script_rank()  # first, so that the launcher hears of any error
        recipes = _layers.name_layers(layers)
        ties = [list(names) for names in tied]
        _setup.check_arguments(loss_fn, optimizer, clip_norm, max_shape, ties)
        flags.update(pp=pp, dp=dp, schedule=schedule, micro_batches=micro_batches, cuts=cuts)
        number = next(_setup.pipeline_numbers)
        outline = _setup.outline_of(list(recipes), flags, number)
        self._world = world = _world.join(outline, self)
        world.pipelines += 1
        self._suffix = f" of Pipeline {world.pipelines}" if world.pipelines > 1 else ""
        self.rank: int = world.rank
        self._lacks_weights = False  # it has replayed a step
        self.grad_norm: float = math.nan

        with world.call("makes a Pipeline"):
            world.close_forgotten_carriers()
            agreed = {"layers": list(recipes), "max_shape": list(max_shape), "tied": ties}
            _setup.check_agreement(world, outline, {**agreed, "clip_norm": clip_norm})
            self._placement = placement = Placement(world, outline, list(recipes))
            self.device: torch.device = placement.device
            existing = _layers.existing_parameters(recipes.values())
            self.layers: dict[str, nn.Module] = self._build(recipes)
            self._weights = _weights.find_weights(world, placement, self.layers, existing, ties)
            self._originals = Originals(world, recipes, self.layers)
            # What an earlier Pipeline has left stale may yet be loaded.
            with torch._C.DisableTorchFunctionSubclass():
                _weights.equalize(world, placement, self.layers, self._weights)
            self.optimizer: torch.optim.Optimizer = self._make_optimizer(optimizer)
            seed = int(world.all_gather(str(torch.initial_seed()))[0])
            randomness = Randomness(seed, placement)
            stage = Stage(world, placement, self.layers, loss_fn, randomness)
            self._keywords = set().union(*world.all_gather(sorted(stage.keywords)))
            self._state = State(world, placement, self.layers, self._weights, self.optimizer)
            self._snapshot = Snapshot(world, placement, self._state, randomness)
            self._checkpoints = Checkpoints(world, outline, number, self._snapshot)
        self._batch_norms = {} if local_batch_norm else _layers.batch_norms_in(self.layers)
        self._update = Update(self._weights, placement, self.optimizer, randomness, clip_norm)
        self._runner: Runner | None = Runner(
            world, placement, stage, self._update, self._checkpoints, max_shape
        )
        _signals.listen(self)

    @property
    def steps(self) -> int:
        """How many have been done. With the seed, it decides the layers' random numbers."""
        return self._snapshot.steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self._snapshot.steps = steps

    @property
    def replaying(self) -> bool:
        """Whether a resumed script has yet to come to its checkpoint."""
        return self._checkpoints.journal.unfinished

    def step(self, inputs: Any, target: Any = None, **keywords: Any) -> float:
        """Trains on one global batch, and returns its loss on every rank.

        Each keyword goes to the layers, and the loss, whose signatures take it. Tensors that have
        the batch as their first axis are cut into micro-batches. A rank may get None for what its
        layers do not read.
        """
        runner, batch = self._accept(inputs, target, keywords)
        self._update.check_frozen()
        step = self.steps + 1
        perform = self._replay_step if self.replaying else self._train
        with self._call("step", Call.STEP):
            (loss, self.grad_norm, count), farewell = perform(runner, batch)
        if farewell is not None:
            _signals.stop(farewell)
        if self.steps != step:
            raise RunError(
                f"step {step} has loss {loss:g} and gradient norm {self.grad_norm:g}, so no rank "
                "has updated its weights. Check the batch, or try a lower learning rate."
            )
        if count == 0 and self.rank == 0:
            warnings.warn(f"step {step} counted no label, so its loss is 0.", stacklevel=2)
        return loss

    def eval(self, inputs: Any, target: Any = None, **keywords: Any) -> Any:
        """Runs a batch forward, in eval mode and without gradients.

        Returns, on every rank, its loss as a float. Without a target, it returns the last layer's
        outputs instead.
        """
        runner, batch = self._accept(inputs, target, keywords)
        if self._lacks_weights:
            with self._call("eval"):
                skeleton, tensors = self._replay("eval", batch)
            return put_together(skeleton, (one.to(self.device, copy=True) for one in tensors))
        with self._call("eval", Call.STEP), self._in_eval_mode():
            self._check_batch_norms(batch)
            outcome, marks, result = runner.run(batch, self.steps, training=False)
            self._snapshot.randomness.evaluations += 1
            self._checkpoints.journal.add(self.steps, "eval", marks, take_apart(result))
            farewell = self._checkpoints.before_stopping() if outcome.stop else None
        if farewell is not None:
            _signals.stop(farewell)
        return result

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """This rank's, under their names in the whole model."""
        return ((one.names[0], one.own) for one in self._weights if one.own is not None)

    def parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def state_dict(self) -> dict[str, Any]:
        """Gives every rank a copy of the whole model's, on the CPU, named as by nn.Sequential."""
        self._need_weights("state_dict")
        with self._call("state_dict"), self._checkpoints.handing_out():
            return self._state.of_model(range(self._world.size))

    def update_model(self, model: nn.Module) -> None:
        """Brings every rank's `model` up to date, as for its save_pretrained().

        The layers are its modules, or wrap them, or else have the names that they have in it.
        """
        self._need_weights("update_model")
        if not isinstance(model, nn.Module):
            raise InputError(f"model is a {type(model).__qualname__}, but must be an nn.Module.")
        with self._call("update_model"), self._checkpoints.handing_out():
            self._originals.update(model, self._state)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Each rank takes its part of the whole model's."""
        with self._call("load_state_dict"):
            self._originals.trust_own()
            self._state.load(state_dict, None, strict)
        self._originals.distrust_others()

    def optimizer_state_dict(self) -> dict[str, Any]:
        """Gives every rank a copy of all optimizers' state, with names for parameters' numbers."""
        self._need_weights("optimizer_state_dict")
        with self._call("optimizer_state_dict"):
            return self._state.of_optimizer(range(self._world.size))

    def load_optimizer_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        with self._call("load_optimizer_state_dict"):
            self._state.load(None, state_dict)

    def save(self, path: str | os.PathLike[str], **extra: Any) -> None:
        """Rank 0 writes the model, the optimizer, `steps`, and each rank's `extra` to one file."""
        with self._call("save"), self._checkpoints.handing_out():
            if self.replaying:  # the run that is being resumed has written it
                self._replay("save")
                gone = self.rank == 0 and not Path(path).exists()
                return self._world.agree(f"{path} is gone, and {NOT_REPLAYABLE}" if gone else None)
            self._snapshot.save(Path(path), extra)
        self._checkpoints.journal.add(self.steps, "save", (), True)

    def load(self, path: str | os.PathLike[str], *, generators: bool = True) -> dict[str, Any]:
        """Every rank reads what save() wrote, or a checkpoint, on any mesh.

        Returns this rank's `extra` values. With `generators`, the global ones of PyTorch, Python
        and NumPy go on from where they were.
        """
        with self._call("load"):
            contents = self._snapshot.read(path)
            self._originals.trust_own()
            self._snapshot.restore(contents)
        self._originals.distrust_others()
        self._checkpoints.note_load()
        self._lacks_weights = False
        if generators:
            self._snapshot.restore_generators(contents)
        return self._snapshot.extras(contents)

    def close(self) -> None:
        """Frees the carrier and completes the output folder, as the script's end does."""
        runner, self._runner = self._runner, None
        if runner is not None:
            with self._call("close"):
                runner.close()
            _signals.leave(self)

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:  # or else the other ranks may not be here
            self.close()

    def _call(self, method: str, kind: Call = Call.HOUSEKEEPING) -> Any:
        return self._world.call(f"calls {method}(){self._suffix}", kind)

    def _train(self, runner: Runner, batch: Batch) -> tuple[_Outcome, str | None]:
        """Also returns what to say, if the script is to stop."""
        self._check_batch_norms(batch)
        self._checkpoints.before_step()
        outcome, marks, _ = runner.run(batch, self.steps + 1, training=True)
        figures = outcome.loss, outcome.grad_norm, outcome.count
        self._checkpoints.journal.add(self.steps, "step", marks, figures)
        if outcome.finite:
            self.steps += 1
            self._snapshot.randomness.evaluations = 0
            self._originals.distrust_others()
            runner.record(self.steps, outcome.loss, outcome.grad_norm)
            self._checkpoints.after_step(outcome.save)
        return figures, self._checkpoints.before_stopping() if outcome.stop else None

    def _replay_step(self, runner: Runner, batch: Batch) -> tuple[_Outcome, str | None]:
        if any(self._world.all_gather(_world.script_rank().stopping)):
            return (math.nan, math.nan, 0), "stopped before the resumed run reached its checkpoint."
        runner.skip(batch)
        outcome: _Outcome = self._replay("step", batch)
        self.steps += all(map(math.isfinite, outcome))
        self.optimizer._opt_called = True  # or else a scheduler warns that it is ahead
        self._lacks_weights = self.replaying
        if self.replaying:
            self._originals.distrust_all()
        else:
            self._originals.trust_own()
            self._checkpoints.arrive()
            self._originals.distrust_others()
        return outcome, None

    def _replay(self, method: str, batch: Batch | None = None) -> Any:
        return self._checkpoints.journal.replay(self._world, self.steps, method, batch)

    def _need_weights(self, method: str) -> None:
        if self._lacks_weights:
            raise InputError(f"{method}() after step {self.steps}: {NOT_REPLAYABLE}")

    def _check_batch_norms(self, batch: Batch) -> None:
        for name, module in self._batch_norms.items() if batch.is_cut else ():
            if module.training or module.running_mean is None:
                raise InputError(
                    f'the batch norm "{name}" would take its statistics from each micro-batch, and '
                    "not from the batch. Accept that with local_batch_norm=True, or freeze it with "
                    "its eval()."
                )

    def _build(self, recipes: Mapping[str, _layers.Recipe]) -> dict[str, nn.Module]:
        draws = any(map(_layers.is_factory, recipes.values()))
        seed = self._world.all_gather(int(torch.randint(1 << 62, ())) if draws else 0)[0]
        built = {}
        for index, (name, recipe) in enumerate(recipes.items()):
            if self._placement.chunk_of[name] in self._placement.own_chunks:
                self._world.place = f'the making of layer "{name}"'
                built[name] = _layers.build(name, recipe, seed + index, self.device)
        self._world.place = ""
        return built

    def _make_optimizer(self, factory: Callable[[list[nn.Parameter]], Any]) -> Any:
        parameters = list(self.parameters())
        # An optimizer refuses an empty list, and a script expects to find one on every rank.
        if not any(parameter.requires_grad for parameter in parameters):
            parameters.append(nn.Parameter(torch.empty(0, 0, device=self.device)))
        optimizer = factory(parameters)
        problem = f"optimizer returned a {type(optimizer).__qualname__}, which is no Optimizer."
        self._world.agree(None if hasattr(optimizer, "param_groups") else problem)
        return optimizer

    def _accept(self, inputs: Any, target: Any, keywords: dict[str, Any]) -> tuple[Runner, Batch]:
        if self._runner is None:
            raise InputError("the Pipeline is closed.")
        if _layers.ANY_KEYWORD not in self._keywords:
            for name in keywords.keys() - self._keywords:
                raise InputError(
                    f'no layer\'s forward() has a parameter "{name}", nor has loss_fn.'
                )
        batch = Batch(inputs, target, keywords, self._placement)
        limit = self._runner.limit
        if limit and batch.shape and (problem := limit.problem_with(batch.shape)):
            raise InputError(problem)
        return self._runner, batch

    @contextlib.contextmanager
    def _in_eval_mode(self) -> Iterator[None]:
        modes = [(one, one.training) for layer in self.layers.values() for one in layer.modules()]
        for layer in self.layers.values():
            layer.eval()
        try:
            yield
        finally:
            # Parents first, as train() also sets their children.
            for module, training in modes:
                if module.training != training:
                    module.train(training)
