"""Checks and hints for lesson 6."""

import copy
import math
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from torch.nn import functional as F

from ampcourse.course.catalog import Exercise
from ampcourse.course.checking import (
    Answer,
    Checks,
    as_flag,
    as_tensor,
    close,
    device_type,
    expect,
    forbid,
    joined,
    require,
    seeds,
)

CHECKS = Checks()

Batch = tuple[torch.Tensor, torch.Tensor]
SCALE = 1024.0


@CHECKS.add(
    Exercise("TinyAutocast", "Your own autocast", points=3, minutes=12),
    "First decide on a dtype from the two sets. If the function is in neither, call it with its "
    "arguments as they are.",
    "Write a helper that takes any value and casts it only if it is a tensor whose dtype is "
    "float16 or float32. Use .to(dtype), which autograd can follow.",
    "Apply the helper to every item of args and to every value of kwargs. kwargs may be None.",
)
def tiny_autocast(answer: Answer) -> None:
    forbid(answer, "autocast", "set_autocast_enabled")
    half, single = torch.float16, torch.float32
    for _ in seeds(2):
        x, layer, labels = torch.randn(4, 6), nn.Linear(6, 3), torch.tensor([0, 2, 1, 1])
        large = torch.full((8,), 20.0, dtype=half)
        cases = (
            (lambda x=x: torch.matmul(x, x.T), half, "torch.matmul of float32 tensors"),
            (lambda x=x, layer=layer: layer(x), half, "a float32 Linear layer"),
            (lambda x=x: F.conv2d(x[None], x[None, None]), half, "F.conv2d"),
            (lambda large=large: torch.exp(large), single, "torch.exp of a float16 tensor"),
            (lambda large=large: F.softmax(large, dim=0), single, "F.softmax(x, dim=0)"),
            (lambda x=x: torch.relu(x), single, "torch.relu, in neither set, of a float32 tensor"),
            (
                lambda x=x: torch.relu(x.half()),
                half,
                "torch.relu, in neither set, of a float16 one",
            ),
            (lambda large=large: torch.sum(input=large), single, "torch.sum(input=x), by keyword,"),
            (
                lambda: torch.ones(1, dtype=half),
                half,
                "torch.ones(1, dtype=torch.float16), with its keyword,",
            ),
            (lambda y=labels: torch.sum(y > 0), torch.int64, "torch.sum of booleans or integers"),
            (lambda x=x, y=labels: F.cross_entropy(x.half(), y), single, "F.cross_entropy"),
            (lambda x=x: torch.exp(x.double()), torch.float64, "torch.exp of a float64 tensor"),
        )
        for call, dtype, name in cases:
            with answer():
                result = call()
            require(
                layer.weight.dtype == x.dtype == single and large.dtype == half,
                "The original tensors were converted. Pass on converted copies instead.",
            )
            got = as_tensor(result, f"The result of {name}")
            require(got.dtype == dtype, f"Inside it, {name} should give {dtype}, not {got.dtype}.")
            require(
                got.isfinite().all(),
                f"Inside it, {name} overflowed. Cast the inputs before the call, not its result.",
            )
        with answer():
            output = layer(x)
        require(
            output.requires_grad, "Gradients cannot reach the weights. Do not detach the casts."
        )
        expect(
            output,
            F.linear(x.half(), layer.weight.half(), layer.bias.half()),
            "A Linear layer's result differs from one computed from float16 inputs. Cast the "
            "inputs before the call, not its result.",
        )


class _Training:
    """A small classifier with everything that an AMP loop has."""

    def __init__(self, model: nn.Module, growth_interval: int = 2, momentum: float = 0.0) -> None:
        self.model = copy.deepcopy(model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.5, momentum=momentum)
        self.scaler = torch.amp.GradScaler(device_type(), SCALE, growth_interval=growth_interval)
        self.start = joined(model.parameters())
        self.output_types: set[torch.dtype] = set()
        self.passes, self.has_16_bit_loss = "", False

    def observe(self) -> Self:
        """Note each forward (f) and backward (b) pass, and make stale gradients show."""
        self.model.register_forward_hook(self._note_forward)
        self.scaler.scale = partial(self._note_loss, self.scaler.scale)  # type: ignore[method-assign]
        self.optimizer.register_step_post_hook(self._spoil_used_gradients)
        return self

    def _note_forward(self, module: nn.Module, inputs: object, output: torch.Tensor) -> None:
        self.output_types.add(output.dtype)
        self.passes += "f"
        if output.requires_grad:
            output.register_hook(self._note_backward)

    def _note_loss(self, scale: Callable[[Any], Any], loss: Any) -> Any:
        self.has_16_bit_loss |= getattr(loss, "dtype", None) == torch.float16
        return scale(loss)

    def _note_backward(self, gradient: torch.Tensor) -> None:
        self.passes += "b"
        require(
            not torch.is_autocast_enabled(device_type()),
            "backward was called inside the autocast block, which then casts inside the backward "
            "pass too. Put only the forward pass and the loss there.",
        )

    def _spoil_used_gradients(self, *_: object) -> None:
        """Make the used gradients large, so that an answer which forgets to clear them shows."""
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.grad.fill_(SCALE)

    @property
    def movement(self) -> torch.Tensor:
        return joined(self.model.parameters()) - self.start

    def backward(self, images: torch.Tensor, labels: torch.Tensor, weight: float = 1.0) -> None:
        with torch.autocast(device_type(), torch.float16):
            loss = F.cross_entropy(self.model(images), labels)
        self.scaler.scale(loss * weight).backward()

    def step(self, batches: Sequence[Batch], weight: float = 1.0, clip: float = math.inf) -> None:
        self.optimizer.zero_grad()
        for batch in batches:
            self.backward(*batch, weight)
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def require_amp(self) -> None:
        require(
            self.output_types == {torch.float16},
            "The forward pass did not run in float16. Put it under "
            "torch.autocast(images.device.type, dtype=torch.float16).",
        )
        require(
            not self.has_16_bit_loss,
            "The loss is float16, where it has few digits and its sum can overflow. Compute it "
            "inside the autocast block, which runs it in float32.",
        )

    def require_same_scaler(self, reference: "_Training") -> None:
        require(
            self.scaler.state_dict() == reference.scaler.state_dict(),
            "The weights are right, but the scaler has not kept count. Step through the scaler, "
            "and call scaler.update() once after each scaler.step.",
        )


def _batch(overflowing: bool = False) -> Batch:
    return torch.randn(8, 6) * (1e6 if overflowing else 1), torch.randint(3, (8,))


def _tolerance(movement: torch.Tensor) -> float:
    """Return the error to allow, since right answers may round in other places."""
    return 0.01 * float(movement.abs().max())


def _require_skips(training: _Training, before: torch.Tensor) -> None:
    require(
        close(training.movement, before),
        "A batch overflowed, and the weights changed. Step with scaler.step(optimizer), which "
        "skips such a batch.",
    )


@CHECKS.add(
    Exercise("clipped_step", "Clip the gradients", points=2, minutes=7),
    "Start from the five lines of the AMP loop. Clipping goes between backward and scaler.step.",
    "At that point the gradients are still scaled. scaler.unscale_(optimizer) divides them, and "
    "scaler.step then knows not to do it again.",
    also_on_a_gpu=True,
)
def clipped_step(answer: Answer) -> None:
    for max_norm in (0.05, 0.2, 100.0):
        model = nn.Linear(6, 3)
        own, reference, unclipped = _Training(model).observe(), _Training(model), _Training(model)
        for step in (1, 2, 3):
            batch = _batch()
            answer(own.model, own.optimizer, own.scaler, *batch, max_norm)
            reference.step([batch], clip=max_norm)
            unclipped.step([batch])
            own.require_amp()
            right = reference.movement
            problem = f"With max_norm={max_norm}, step {step} moved the weights wrongly."
            if step > 1:
                problem += " The first was right: are the old gradients cleared?"
            elif 0 < own.movement.norm() < right.norm() / 100:
                problem += (
                    f" The step is {right.norm() / own.movement.norm():.0f} times too small. The "
                    "gradients were clipped while they were still scaled, or the loss never was."
                )
            mistakes = {
                "The gradients were not clipped to `max_norm` before the step.": unclipped.movement
            }
            otherwise = ""
            if problem.endswith("wrongly."):
                otherwise = "Clip the norm of all gradients together, with one clip_grad_norm_."
            expect(own.movement, right, problem, mistakes, otherwise, atol=_tolerance(right))
            own.require_same_scaler(reference)
        before = own.movement
        answer(own.model, own.optimizer, own.scaler, *_batch(overflowing=True), max_norm)
        _require_skips(own, before)


@CHECKS.add(
    Exercise("accumulated_step", "Accumulate gradients", points=2, minutes=7),
    "Inside the loop over the micro-batches: the forward pass and the backward pass. Outside it, "
    "once: zero_grad, scaler.step and scaler.update.",
    "backward adds to .grad, so you get the sum of the gradients. Divide each loss by "
    "len(micro_batches) to get their mean.",
    also_on_a_gpu=True,
)
def accumulated_step(answer: Answer) -> None:
    for count in (4, 3, 1):
        model = nn.Linear(6, 3)
        own = _Training(model).observe()
        reference, summed, last, each = (_Training(model) for _ in range(4))
        steps: list[None] = []
        own.optimizer.register_step_post_hook(lambda *_, steps=steps: steps.append(None))
        for step in (1, 2, 3):
            batches = [_batch() for _ in range(count)]
            answer(own.model, own.optimizer, own.scaler, list(batches))
            own.require_amp()
            require(
                len(steps) == step,
                f"The optimizer should step once for all {count} micro-batches, after the loop.",
            )
            reference.step(batches, 1 / count)
            summed.step(batches)
            last.step(batches[-1:], 1 / count)
            each.step(batches, 1 / count / SCALE)
            problem = f"With {count} micro-batches, step {step} moved the weights wrongly."
            if step > 1:
                problem += " The first was right: are the old gradients cleared?"
            mistakes = {
                f"It is {count} times too large: the gradients were added, not averaged.": (
                    summed.movement
                ),
                "Only the last counts. Is zero_grad in the loop, or backward outside?": (
                    last.movement
                ),
                "It is far too small: the loss was never scaled, only unscaled.": each.movement,
            }
            right = reference.movement
            otherwise = "Divide each loss by the number of micro-batches." if step == 1 else ""
            expect(own.movement, right, problem, mistakes, otherwise, atol=_tolerance(right))
            require(
                own.passes == "fb" * count * step,
                "The weights are right, but the activations of all micro-batches were in memory at "
                "once. Give each its own forward and backward pass, one after the other.",
            )
            own.require_same_scaler(reference)
        before = own.movement
        answer(own.model, own.optimizer, own.scaler, [_batch(overflowing=True), _batch()])
        _require_skips(own, before)


@CHECKS.add(
    Exercise("scheduled_step", "Keep the schedule in step", points=1, minutes=4),
    "scaler.step does not tell you whether it skipped. But the scale changes in a telling way.",
    "Read scaler.get_scale() before scaler.step and after scaler.update. It falls only when the "
    "step was skipped. It may also rise, and then the step was taken.",
)
def scheduled_step(answer: Answer) -> None:
    for history in (".x..x.", "x..."):
        model = nn.Linear(6, 3)
        own, reference = _Training(model), _Training(model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(own.optimizer, 0.5)
        taken = 0
        for event in history:
            batch, good, old_scale = _batch(event == "x"), event == ".", own.scaler.get_scale()
            own.optimizer.zero_grad()
            own.backward(*batch)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Torch's own about the order would come first.
                result = answer(own.optimizer, own.scaler, scheduler)
            reference.optimizer.param_groups[0]["lr"] = 0.5 * 0.5**taken
            reference.step([batch])
            taken += good
            expect(
                own.movement,
                reference.movement,
                "The weights moved wrongly. Step through the scaler first, and the scheduler "
                "after it, so that this step still has the old learning rate.",
                rtol=1e-4,
            )
            own.require_same_scaler(reference)
            situation = "The step was skipped"
            if good:
                grew = own.scaler.get_scale() > old_scale
                situation = "The step was taken" + (" and the scale grew" if grew else "")
            require(
                scheduler.last_epoch == taken,
                f"{situation}, so the scheduler should {'advance once' if good else 'wait'}.",
            )
            require(as_flag(result) == good, f"{situation}, so the result should be {good}.")


@CHECKS.add(
    Exercise("Checkpointer", "Stop and resume", points=2, minutes=7),
    "All four objects have a state_dict() and a load_state_dict().",
    "Put the four state dicts into one dictionary for torch.save. After torch.load, give each "
    "back to its owner, which changes that object in place.",
)
def checkpointer(answer: Answer) -> None:
    def build() -> tuple[_Training, torch.optim.lr_scheduler.LRScheduler]:
        model = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3))
        training = _Training(model, growth_interval=4, momentum=0.9)
        return training, torch.optim.lr_scheduler.StepLR(training.optimizer, 2, gamma=0.5)

    for number in seeds(2):
        (first, first_schedule), (second, second_schedule) = build(), build()
        saver = answer(first.model, first.optimizer, first.scaler, first_schedule)
        # A weight of infinity makes that step overflow, which lowers the scale.
        for loss_weight in (1, math.inf, 1, *[1] * (2 * number)):
            first.step([_batch()], loss_weight)
            first_schedule.step()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "run.pt")
            saver.save(path)
            require(path.is_file(), "save(path) wrote no file at that path.")
            answer(second.model, second.optimizer, second.scaler, second_schedule).load(path)

        require(
            close(joined(second.model.parameters()), joined(first.model.parameters())),
            "After load the weights are not the saved ones. Use load_state_dict on the objects "
            "that the Checkpointer was given: the training loop holds on to those.",
        )
        require(
            close(joined(second.model.buffers()), joined(first.model.buffers())),
            "BatchNorm's running statistics were not restored. state_dict() has the buffers too.",
        )
        momenta = [
            [s["momentum_buffer"] for s in t.optimizer.state.values()] for t in (first, second)
        ]
        require(
            momenta[1] and close(joined(momenta[1]), joined(momenta[0])),
            "The optimizer's momentum was not restored. Take its state_dict() when save is called.",
        )
        require(
            second.scaler.get_scale() == first.scaler.get_scale(),
            "The loss scale is back at its initial value: the scaler was not restored.",
        )
        require(
            second.scaler.state_dict() == first.scaler.state_dict(),
            "The scale is right, but the scaler's count of good steps was not restored.",
        )
        require(
            second_schedule.last_epoch == first_schedule.last_epoch,
            "The learning-rate schedule starts again: the scheduler was not restored.",
        )
