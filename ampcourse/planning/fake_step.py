"""Run one training step on fake tensors, and count their bytes after each operation."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ampcourse._patching import replaced
from ampcourse._torch_internals import fake_tensors, import_compiler
from ampcourse.emulation.gpus import Gpu
from ampcourse.emulation.stand_in.places import unsure_of_places
from ampcourse.emulation.switch import emulated_gpu
from ampcourse.planning.budgets import Budget
from ampcourse.planning.faking import FakeRun
from ampcourse.planning.like_cuda import like_cuda
from ampcourse.planning.packed import with_kernels_left_out
from ampcourse.planning.recipes import Recipe
from ampcourse.precision import pieces
from ampcourse.tracing.meter import ACTIVATIONS, GRADIENTS, STATE, WEIGHTS
from ampcourse.tracing.snapshot import RandomState

MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]
_MOST_PIECES = 40


@dataclass(frozen=True)
class Training:
    """What decides a step's memory, besides the model and the batch."""

    recipe: Recipe
    optimizer: MakeOptimizer | None
    gpu: Gpu | None = None  # Whose kernels to imitate. None means those of the model's device.
    frozen_bits: int | None = None
    accumulates: bool = False


@dataclass(frozen=True)
class Measured:
    budget: Budget
    totals: list[int]  # The bytes in use after each operation of a step
    forward_end: int  # How many of those operations are the forward pass's


def measure(model: nn.Module, loss_of: Callable[[Any], Any], training: Training) -> Measured:
    device = next(model.parameters()).device
    if device.type == "meta" or emulated_gpu() or training.gpu:
        device = torch.device("cpu")
    import_compiler()  # Or the first optimizer would import it among fake tensors.
    with ExitStack() as undo:
        undo.callback(RandomState().restore)
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.set_grad_enabled(training.optimizer is not None))
        if training.gpu:
            undo.enter_context(like_cuda(training.gpu))
        undo.enter_context(_explaining_fakes())
        # Each piece of an update costs as much time on fakes, and their memory hardly counts.
        size = sum(weight.numel() for weight in model.parameters()) // _MOST_PIECES
        for limit in ("LARGEST_PIECE", "CACHED_PIECE"):
            undo.enter_context(replaced(pieces, limit, max(getattr(pieces, limit), size)))
        undo.enter_context(unsure_of_places())  # On the stand-in device, the fakes say "cpu".
        return _Step(model, training, device).measure(loss_of)


class _Step:
    def __init__(self, model: nn.Module, training: Training, device: torch.device) -> None:
        self._training, self._recipe, self._device = training, training.recipe, device
        self._on_gpu = bool(training.gpu) or device.type == "cuda"
        self._run = FakeRun(device, self._on_gpu)
        self._model = self._run.twin_of(model, training.recipe, training.frozen_bits)

    def measure(self, loss_of: Callable[[Any], Any]) -> Measured:
        make_optimizer = self._training.optimizer
        run, model, autocast = self._run, self._model, self._recipe.autocast
        cast = partial(torch.autocast, dtype=autocast, enabled=bool(autocast))
        with run:
            run.label((*model.parameters(), *model.buffers()), WEIGHTS)
            if make_optimizer and self._training.accumulates:  # An earlier batch has left them.
                for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
                    weight.grad = torch.empty_like(weight)
                run.label((weight.grad for weight in model.parameters()), GRADIENTS)
            # On the stand-in, the batch may say "cuda" while the fake weights say "cpu".
            with cast(self._device.type), cast("cuda") if emulated_gpu() else nullcontext():
                loss = loss_of(model)
            after_forward, forward_end = run.parts_now(), run.operations
            weights = after_forward[WEIGHTS]
            if make_optimizer is None:
                peak = max(run.totals(), default=weights)
                return Measured(
                    Budget(weights, 0, 0, peak - weights, peak), run.totals(), forward_end
                )

            if not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.requires_grad):
                raise ValueError(
                    "loss_of has to return the loss: a tensor of one element that has a gradient. "
                    "For inference, use optimizer=None."
                )
            loss.backward()
            del loss
            run.label((weight.grad for weight in model.parameters()), GRADIENTS)
            gradients, backward_end = run.parts_now()[GRADIENTS], run.operations
            state, later_update = self._update_twice(make_optimizer)
        totals = run.totals()
        totals = totals[:backward_end] + totals[later_update:]
        budget = Budget(weights, gradients, state, after_forward[ACTIVATIONS], max(totals))
        return Measured(budget, totals, forward_end)

    def _update_twice(self, make_optimizer: MakeOptimizer) -> tuple[int, int]:
        """The bytes that the first update leaves for later steps, and where the second began."""
        run, first_update = self._run, self._run.operations
        trained = [weight for weight in self._model.parameters() if weight.grad is not None]
        weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        optimizer, run.makes_up_values = make_optimizer(weights), True
        if not {w for group in optimizer.param_groups for w in group["params"]} <= set(weights):
            raise ValueError(
                "The optimizer has weights of the real model. Make it from the function's "
                "argument: lambda weights: torch.optim.AdamW(weights, fused=True)"
            )
        optimizer = with_kernels_left_out(optimizer, self._model)
        if self._on_gpu:
            _prefer_foreach(optimizer)
        optimizer = self._recipe.wrap(optimizer)
        optimizer.step()
        state, second_update = run.keep_from_start(first_update, STATE), run.operations
        for weight in trained:
            if weight.grad is None:  # The wrappers use them up.
                weight.grad = torch.empty_like(weight)
        optimizer.step()
        return state, second_update


def _prefer_foreach(optimizer: Optimizer) -> None:
    """Torch does so on a GPU, but not for fake tensors. It needs a copy of all weights at once."""
    if "foreach" in inspect.signature(type(optimizer)).parameters:
        for group in optimizer.param_groups:
            if group["foreach"] is None and not group.get("fused"):
                group["foreach"] = True


@contextmanager
def _explaining_fakes() -> Iterator[None]:
    fakes = fake_tensors()
    try:
        yield
    except (fakes.DataDependentOutputException, fakes.DynamicOutputShapeException) as error:
        raise ValueError(
            f"The step reads a tensor's values ({error.func}), and an estimate has only shapes. "
            "The traceback above shows the line. Take such calls, like .item(), out of loss_of; "
            "if the model needs them, it cannot be estimated."
        ) from error
