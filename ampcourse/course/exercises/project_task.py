"""Lesson 21's task, and the one measurement that both the reader and the checks use."""

import gc
import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from ampcourse import data
from ampcourse.course import checking
from ampcourse.course.checking import WrongAnswerError, as_tensor, describe, require
from ampcourse.emulation.switch import emulate_gpu
from ampcourse.models import SmallGPT
from ampcourse.tracing.meter import GRADIENTS, STATE, WEIGHTS, MemoryMeter

STEPS, BATCH_SIZE = 20, 4
# Sound recipes reach 0.3 to 0.4, and training the head alone reaches 0.7 to 1.
GOAL = 0.5
# In kB. The baseline takes 4,609. One good saving gets to about 2,650, two to about 1,400, and
# three or four to between 500 and 650. The last is less than the 222 of the weights in bf16.
BUDGETS = {"bronze": 3000, "silver": 1500, "gold": 700, "platinum": 220}

_TEST_WINDOWS = 32
_SENTENCE = "On {}, {} will have {}, with {} from the {}.\n"
_CHOICES = (
    "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday",
    "Oslo, Lima, Cairo, Quito, Hanoi, Perth, Dakar, Kyoto, Zagreb, Bergen, Mumbai, Nairobi",
    "heavy rain, light snow, thick fog, bright sunshine, grey clouds, thunder and hail",
    "a gentle breeze, a strong wind, a howling gale",
    "north, south, east, west",
)


@dataclass(frozen=True, repr=False)
class Result:
    """What `measure` found. Memory is in kB of 1,000 bytes.

    Attributes:
        model: The trained model.
        loss: Its loss on forecasts that it was not trained on.
        first_loss: The same before the first step.
        peak: The most memory that tensors held at any moment of any step.
        parts: How much of the peak was weights, gradients, state and activations.
        at_start: The memory that `__init__` left in use.
        timeline: The memory in use after each operation of the last step.
    """

    model: nn.Module
    loss: float
    first_loss: float
    peak: float
    parts: dict[str, float]
    at_start: float
    timeline: list[float]

    def __repr__(self) -> str:
        parts = ", ".join(f"{kind} {size:,.0f}" for kind, size in self.parts.items())
        return f"loss {self.loss:.3f}, peak {self.peak:,.0f} kB ({parts})"


def forecasts() -> str:
    """A thousand made-up weather forecasts, one to a line. No two are the same."""
    all_of_them = list(itertools.product(*(choices.split(", ") for choices in _CHOICES)))
    return "".join(_SENTENCE.format(*words) for words in random.Random(0).sample(all_of_them, 1000))


def measure(recipe: Callable[[SmallGPT], Any], seed: int = 0) -> Result:
    """Fine-tune the pretrained GPT with a recipe, and measure its loss and its memory.

    It always runs on the CPU, with a GPU's 16-bit arithmetic, so that everyone gets the same bytes.

    Args:
        recipe: A class that takes the model, keeps it as `model`, and has `step(tokens, targets)`.
        seed: Chooses the batches, and any random numbers that the recipe draws.
    """
    train_set, (tokens, targets) = _windows()
    meter = MemoryMeter()
    with _repeatable(seed):
        model = SmallGPT.pretrained()
        meter.label(model.parameters(), WEIGHTS)
        with meter:
            trainer = recipe(model)
        del model  # The recipe may have let go of it, for a copy of its own.
        require(
            isinstance(getattr(trainer, "model", None), nn.Module)
            and callable(getattr(trainer, "step", None)),
            "A recipe is a class that keeps the model as `self.model`, and has a method `step`.",
        )
        gc.collect(0)
        at_start = sum(meter.parts_now().values()) / 1000
        first_loss = loss_of(trainer.model, tokens, targets)
        starts = _train(trainer, data.batches(train_set, BATCH_SIZE, STEPS, seed=seed), meter)
        loss = loss_of(trainer.model, tokens, targets)
    totals = meter.totals()
    require(len(totals) > starts[0], "Your `step` does nothing with any tensor. It has to train.")
    worst = max(range(starts[0], len(totals)), key=totals.__getitem__)
    parts = {kind: size / 1000 for kind, size in meter.parts_at(worst).items()}
    timeline = [size / 1000 for size in totals[starts[-1] :]]
    return Result(trainer.model, loss, first_loss, totals[worst] / 1000, parts, at_start, timeline)


def reference_loss(model: nn.Module) -> float:
    """The loss on unseen parts of Python's reference, which is what the GPT was pretrained on."""
    return loss_of(model, *data.text_windows()[1][:32])


def held_out() -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens and the targets on which a model is scored."""
    return _windows()[1]


@torch.no_grad()
def loss_of(model: nn.Module, tokens: torch.Tensor, targets: torch.Tensor) -> float:
    """Score the model's first predictions in each window, as many as there are targets."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        logits = as_tensor(model.eval()(tokens.clone()), "The result of `self.model(tokens)`")
    except RuntimeError as error:
        if "type" not in str(error):
            raise
        raise WrongAnswerError(
            f"`self.model(tokens)` fails: {error}. The score comes from a plain call, outside any "
            "autocast block, so each layer has to cast its input if their types differ."
        ) from error
    for module, training in modes:
        module.training = training
    shape = (*tokens.shape, len(data.CHARACTERS))
    require(
        logits.shape == shape,
        f"`self.model(tokens)` should give logits of the shape {shape}, but gives "
        f"{describe(logits)}.",
    )
    scored = logits[:, : targets.shape[1]].float()
    return F.cross_entropy(scored.flatten(0, 1), targets.flatten()).item()


@cache
def _windows() -> tuple[TensorDataset, tuple[torch.Tensor, torch.Tensor]]:
    with torch.device("cpu"):
        train_set, test_set = data.text_windows(forecasts())
    tokens, targets = test_set[:_TEST_WINDOWS]
    return train_set, (tokens, targets)


@contextmanager
def _repeatable(seed: int) -> Iterator[None]:
    """Make the figures the same in a notebook as in a check."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(emulate_gpu())
        stack.enter_context(torch.enable_grad())
        # Every check runs with autocast's cache off.
        stack.enter_context(torch.autocast("cpu", enabled=False, cache_enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        # Left to itself, the collector would free tensors in reference cycles at random moments.
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        checking.seed(seed)
        yield


def _train(
    trainer: Any, batches: Iterator[tuple[torch.Tensor, ...]], meter: MemoryMeter
) -> list[int]:
    """Run every step under the meter, and return the number of each one's first operation."""
    starts = []
    _take_stock(trainer.model, meter)
    for batch in batches:
        starts.append(meter.operations)
        with _labelling(trainer, meter), meter:
            trainer.step(*batch)
        del batch
        _take_stock(trainer.model, meter)
    return starts


def _take_stock(model: nn.Module, meter: MemoryMeter) -> None:
    """Label the live tensors between two steps. All but weights and gradients count as state."""
    gc.collect(0)
    _label_model(model, meter)
    meter.label_the_rest(STATE)


def _label_model(model: nn.Module, meter: MemoryMeter) -> None:
    weights = list(model.parameters())
    meter.label([*weights, *model.buffers()], WEIGHTS)
    meter.label((weight.grad for weight in weights), GRADIENTS)


@contextmanager
def _labelling(trainer: Any, meter: MemoryMeter) -> Iterator[None]:
    """Label gradients and state for the meter while a step runs.

    A recipe that updates several times in a step frees gradients and state before it ends.
    """

    def label_gradient(gradient: torch.Tensor) -> None:
        meter.label([gradient], GRADIENTS)

    def label_state(model: nn.Module, _: object) -> None:
        meter.label(_held_by(trainer, set()), STATE)
        _label_model(model, meter)

    with ExitStack() as hooks:
        hooks.enter_context(trainer.model.register_forward_pre_hook(label_state))
        for weight in trainer.model.parameters():
            if weight.requires_grad:
                hooks.enter_context(weight.register_hook(label_gradient))
        yield


def _held_by(owner: object, seen: set[int]) -> Iterator[torch.Tensor]:
    """The tensors in an object's attributes, lists and dictionaries, outside any layer."""
    if id(owner) in seen or callable(owner) or isinstance(owner, ModuleType):
        return
    seen.add(id(owner))
    if isinstance(owner, torch.Tensor):
        yield owner
    elif isinstance(owner, list | tuple):
        for part in owner:
            yield from _held_by(part, seen)
    else:
        for part in (owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})).values():
            yield from _held_by(part, seen)
