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
from sortie.torch import _files, _layers, _setup, _weights, _world
from sortie.torch._batch import Batch
from sortie.torch._gradients import Gradients
from sortie.torch._placement import Placement
from sortie.torch._runner import Runner
from sortie.torch._stage import Stage, Update, summarize
from sortie.torch._state import State


class Pipeline:
    """Trains a chain of PyTorch modules on dp x pp ranks, with the results of one process.

    Every rank runs the same script, and makes the same calls in the same order.

    Args:
        layers: The model's parts in the order in which they run, as a list, a dict or an
            nn.Sequential. Each is a module, a function, or a factory without arguments, which only
            the ranks that need its module call.
        loss_fn: Takes the last layer's output and the target of a micro-batch. Returns the mean
            over its rows, or (sum, count).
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
        **flags: Others of `sortie run`, such as chunks, device, out, trace and stall_timeout. The
            launcher's own override the script's.

    Attributes:
        optimizer: This rank's, as for a learning rate's scheduler.
        layers: This rank's modules, by name.
        grad_norm: Of the last step, over the whole model and before any clipping.
        steps: How many have been done.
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
        **flags: Any,
    ) -> None:
        _world.script_rank()  # first, so that the launcher hears of any error
        recipes = _layers.name_layers(layers)
        ties = [list(names) for names in tied]
        _setup.check_arguments(loss_fn, optimizer, clip_norm, max_shape, ties)
        flags.update(pp=pp, dp=dp, schedule=schedule, micro_batches=micro_batches, cuts=cuts)
        outline = _setup.outline_of(list(recipes), flags)
        self._world = world = _world.join(outline, self)
        self._placement = placement = Placement(outline, list(recipes), world.rank)
        world.pipelines += 1
        self._suffix = f" of Pipeline {world.pipelines}" if world.pipelines > 1 else ""
        self.rank: int = world.rank
        self.steps: int = 0
        self.grad_norm: float = math.nan

        with world.call("makes a Pipeline"):
            world.close_forgotten_carriers()
            agreed = {"layers": list(recipes), "max_shape": list(max_shape), "tied": ties}
            _setup.check_agreement(world, outline, {**agreed, "clip_norm": clip_norm})
            self.device: torch.device = _setup.choose_device(world, outline)
            existing = _layers.existing_parameters(recipes.values())
            self.layers: dict[str, nn.Module] = self._build(recipes)
            self._weights = _weights.find_weights(world, placement, self.layers, existing, ties)
            _weights.equalize(world, placement, self.layers, self._weights)
            self.optimizer: torch.optim.Optimizer = self._make_optimizer(optimizer)
            stage = Stage(
                world, placement, self.layers, loss_fn, outline.splits_backward, self.device
            )
            self._keywords = set().union(*world.all_gather(sorted(stage.keywords)))
        self._gradients = Gradients(self._weights, placement, self.device)
        self._state = State(world, placement, self.layers, self._weights, self.optimizer)
        update = Update(self.optimizer, self._gradients, clip_norm)
        self._runner: Runner | None = Runner(
            world, world.pipelines, outline, placement, stage, update, max_shape, self.device
        )

    def step(self, inputs: Any, target: Any = None, **keywords: Any) -> float:
        """Trains on one global batch, and returns its loss on every rank.

        Each keyword goes to the layers, and the loss, whose signatures take it. Tensors that have
        the batch as their first axis are cut into micro-batches. A rank may get None for what its
        layers do not read.
        """
        runner, batch = self._accept(inputs, target, keywords)
        self._gradients.check_frozen()
        step = self.steps + 1
        with self._call("step", Call.STEP):
            loss_sum, count, squared_norm, _ = runner.run(batch, step, training=True)
            loss, self.grad_norm = summarize(loss_sum, count, squared_norm)
            finite = math.isfinite(loss) and math.isfinite(self.grad_norm)
            if finite:
                runner.record(step, loss, self.grad_norm)
        if not finite:
            advice = "Check the batch, or try a lower learning rate."
            if math.isnan(loss) and math.isfinite(self.grad_norm):
                advice = "If a micro-batch may have only ignored labels, return (sum, count)."
            raise RunError(
                f"step {step} has loss {loss:g} and gradient norm {self.grad_norm:g}, so no rank "
                f"has updated its weights. {advice}"
            )
        self.steps = step
        if count == 0 and self.rank == 0:
            warnings.warn(f"step {step} counted no label, so its loss is 0.", stacklevel=2)
        return loss

    def eval(self, inputs: Any, target: Any = None, **keywords: Any) -> Any:
        """Runs a batch forward, in eval mode and without gradients.

        Returns, on every rank, its loss as a float. Without a target, it returns the last layer's
        outputs instead.
        """
        runner, batch = self._accept(inputs, target, keywords)
        with self._call("eval", Call.STEP), self._in_eval_mode():
            loss_sum, count, kept_outputs, outputs = runner.run(batch, self.steps, training=False)
            if kept_outputs:
                return runner.gather_outputs(outputs)
        return summarize(loss_sum, count, 0)[0]

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """This rank's, under their names in the whole model."""
        return ((one.names[0], one.own) for one in self._weights if one.own is not None)

    def parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def state_dict(self) -> dict[str, Any]:
        """Gives every rank a copy of the whole model's, on the CPU, named as by nn.Sequential."""
        with self._call("state_dict"):
            return self._state.of_model(range(self._world.size))

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Each rank takes its part of the whole model's."""
        with self._call("load_state_dict"):
            self._state.load(state_dict, None, strict)

    def optimizer_state_dict(self) -> dict[str, Any]:
        """Gives every rank a copy of all optimizers' state, with names for parameters' numbers."""
        with self._call("optimizer_state_dict"):
            return self._state.of_optimizer(range(self._world.size))

    def load_optimizer_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        with self._call("load_optimizer_state_dict"):
            self._state.load(None, state_dict, strict=True)

    def save(self, path: str | os.PathLike[str], **extra: Any) -> None:
        """Rank 0 writes the model, the optimizer, `steps` and its `extra` values to one file."""
        with self._call("save"):
            model, optimizer = self._state.of_model([0]), self._state.of_optimizer([0])
            contents = {"model": model, "optimizer": optimizer, "steps": self.steps, "extra": extra}
            self._world.agree(_files.write(Path(path), contents) if self.rank == 0 else None)

    def load(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        """Every rank reads what save() wrote, on any mesh. Returns the `extra` values."""
        with self._call("load"):
            contents, problem = _files.read(Path(path))
            self._world.agree(problem)
            self._state.load(contents["model"], contents["optimizer"], strict=True)
        self.steps = contents["steps"]
        return dict(contents["extra"])

    def close(self) -> None:
        """Frees the carrier and completes the output folder, as the script's end does."""
        runner, self._runner = self._runner, None
        if runner is not None:
            with self._call("close"):
                runner.close()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:  # or else the other ranks may not be here
            self.close()

    def _call(self, method: str, kind: Call = Call.HOUSEKEEPING) -> Any:
        return self._world.call(f"calls {method}(){self._suffix}", kind)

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
        batch = Batch(inputs, target, keywords, self._placement, self.device)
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
