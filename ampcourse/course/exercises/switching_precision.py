"""Checks and hints for lesson 9."""

import contextlib
import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ampcourse._torch_internals import has_forward_hooks
from ampcourse.course.catalog import Exercise
from ampcourse.course.checking import (
    Answer,
    Checks,
    as_tensor,
    close,
    describe,
    device_type,
    forbid,
    joined,
    require,
    seeds,
)

CHECKS = Checks()
LIBRARY = ("set_precision", "Guard")


def _gain(factor: float) -> nn.Linear:
    layer = nn.Linear(4, 4)
    layer.weight.data = factor * (torch.eye(4) + 0.01 * torch.randn(4, 4))
    return layer


class _Backwards(nn.Sequential):
    """Runs its layers in the opposite of the order in which they are listed."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        for layer in reversed(self):
            input = layer(input)
        return input


@CHECKS.add(
    Exercise("find_origin", "Find the origin", points=3, minutes=10),
    "Give every module without children a hook that appends its name to a list if its output is "
    "not all finite. Hooks fire in the order in which the layers run.",
    "A lambda in a loop sees only the loop variable's last value. Look the name up from the "
    "hook's `layer` argument, or bind it as a default argument.",
    "Keep the handles, and remove them all after the forward pass.",
)
def find_origin(answer: Answer) -> None:
    forbid(answer, *LIBRARY)
    for _ in seeds(2):
        cases = (
            (nn.Sequential(_gain(1), _gain(1)), None, "Every output is finite."),
            (
                nn.Sequential(_gain(1), _gain(1e4), _gain(1)),
                "1",
                "Layer 1 gives inf, and layer 2 makes NaN of it.",
            ),
            (
                nn.Sequential(_gain(1), nn.Sequential(_gain(-1e4)), _gain(1)),
                "1.0",
                "A nested layer gives minus infinity.",
            ),
            (
                _Backwards(_gain(1), _gain(1e4), _gain(1)),
                "1",
                "These layers run in the order 2, 1, 0.",
            ),
        )
        x = torch.rand(3, 4)
        x[1] += 100  # Only one row overflows.
        more = (
            (nn.Sequential(_gain(1), _gain(math.nan)), "1", "Layer 1 gives NaN and no inf."),
            (
                nn.Sequential(_gain(500)),
                None,
                "The output is large but finite. Only its sum would overflow.",
            ),
        )
        for model, right, situation in (*cases, *more):
            with torch.autocast("cpu", torch.float16):
                got = answer(model, x)
            if right and got == list(dict(model.named_modules()))[-1] != right:
                situation += " (Do all your hooks report the last name of a loop?)"
            require(got == right, f"{situation} The result should be {right!r}, not {got!r}.")
            require(model.training, "You switched the model to evaluation, which changes the pass.")
            require(
                not any(map(has_forward_hooks, model.modules())),
                "Your hooks are still on the model, and would slow every later pass.",
            )


class _Lookup(nn.Linear):
    def forward(
        self, input: torch.Tensor, rows: torch.Tensor | None = None, gain: float = 1
    ) -> torch.Tensor:
        return super().forward(input if rows is None else input[rows]) * gain


@CHECKS.add(
    Exercise("promote", "A switch at run time", points=3, minutes=10),
    "Keep `original = layer.forward`. Write a new function that casts its arguments and calls "
    "`original` inside torch.autocast(device_type, enabled=False). The device type is "
    "next(layer.parameters()).device.type.",
    "Cast only tensors for which is_floating_point() is true, in args and in kwargs. Return the "
    "result as it is.",
    "The function that undoes it puts `original` back as layer.forward.",
    also_on_a_gpu=True,
)
def promote(answer: Answer) -> None:
    forbid(answer, *LIBRARY)
    for _ in seeds(2):
        layer, x = _Lookup(4, 4), (100 + torch.rand(3, 4)).half()
        layer.weight.data = _gain(1e4).weight.data
        exact = layer(x.float())
        undo = answer(layer)
        require(callable(undo), f"The result should be a function, but is {describe(undo)}.")
        calls: dict[str, tuple[tuple[Any, ...], dict[str, Any]]] = {
            "layer(x)": ((x,), {}),
            "layer(input=x), by keyword,": ((), {"input": x}),
            "a call with integer indices and a number": ((x, torch.arange(3)), {"gain": 1}),
        }
        for name, (args, kwargs) in calls.items():
            try:
                with torch.autocast(device_type(), torch.float16):
                    output = as_tensor(layer(*args, **kwargs))
            except (RuntimeError, IndexError, AttributeError) as error:
                require(
                    False,
                    f"With a float16 x, {name} raised: {error}. Cast all floating-point "
                    "tensors, and nothing else.",
                )
            require(
                close(output, exact) and output.dtype == torch.float32,
                f"{name} should give finite float32 values near 1e6, and gives {describe(output)} "
                f"that reaches {output.max():g}. Turn autocast off for the layer's own device "
                "type, and do not cast the result "
                "back.",
            )
            require(output.requires_grad, "Gradients no longer reach the layer's weights.")
        with torch.autocast(device_type(), torch.float16):
            earlier = x.bfloat16().requires_grad_()
            output = layer(earlier)
        (gradient,) = torch.autograd.grad(output.sum(), earlier, allow_unused=True)
        require(
            gradient is not None, "Gradients no longer reach the earlier layers. Do not detach."
        )
        undo()
        with torch.autocast(device_type(), torch.float16):
            require(layer(x).dtype == torch.float16, "After undoing it, the layer is still fp32.")


@CHECKS.add(
    Exercise("try_forward", "Take a pass back", points=2, minutes=7),
    "Before the pass, clone every buffer and take the random state. Without clone(), your copy "
    "would change along with the buffer.",
    "After the pass, look at the output and at the buffers. To restore a buffer, use copy_.",
)
def try_forward(answer: Answer) -> None:
    forbid(answer, *LIBRARY)
    for size, situation in (
        (1.0, ""),
        (math.inf, "The output was NaN"),
        (1e25, "The output was finite but a running variance overflowed"),
    ):
        model = nn.Sequential(nn.Dropout(0.2), nn.BatchNorm1d(4))
        twin, x = copy.deepcopy(model), size * torch.randn(16, 4)
        before, random_state = joined(model.buffers()), torch.get_rng_state()
        result = answer(model, x)
        if situation:
            require(result is None, f"{situation}, so the result should be None.")
            require(
                close(joined(model.buffers()), before),
                f"{situation}, and the buffers are not all as before. Save clones, and copy "
                "them back.",
            )
            require(
                torch.equal(torch.get_rng_state(), random_state),
                f"{situation}, and the random state is not as before.",
            )
            continue
        after = torch.get_rng_state()
        torch.set_rng_state(random_state)
        require(close(as_tensor(result), twin(x)), "A good pass should return the model's output.")
        require(result.requires_grad, "A good pass should return an output that can be trained on.")
        require(
            close(joined(model.buffers()), joined(twin.buffers()))
            and torch.equal(after, torch.get_rng_state()),
            "A good pass should count exactly once: keep its buffers and its random state.",
        )
    require(
        answer(nn.ReLU(), torch.tensor([1.0, math.inf])) is None,
        "A model without buffers gave one inf, so the result should be None. Look at the "
        "output too.",
    )


class _Patient:
    """A stand-in for a model and a batch, which needs some layers promoted."""

    def __init__(self, needed: str, is_curable: bool) -> None:
        self.needed, self.is_curable = needed, is_curable
        self.promoted: list[str] = []
        self.output, self.good_passes = torch.zeros(3), 0

    def _is_cured(self) -> bool:
        return self.is_curable and set(self.needed) <= set(self.promoted)

    def attempt(self) -> torch.Tensor | None:
        self.good_passes += self._is_cured()
        return self.output if self._is_cured() else None

    def origin(self) -> str:
        require(not self._is_cured(), "You searched for an origin although the pass was fine.")
        return next((name for name in self.needed if name not in self.promoted), self.needed[0])

    def switch(self, name: str) -> Callable[[], None]:
        require(name not in self.promoted, "You promoted a layer twice, which would never end.")
        self.promoted.append(name)
        return lambda: self.promoted.remove(name)


@CHECKS.add(
    Exercise("heal", "Roll back and retry", points=2, minutes=7),
    "Loop for as long as attempt() returns None. Compare with `is None`: a tensor has no single "
    "truth value.",
    "Keep a dictionary from each promoted name to its undo function. It tells you whether an "
    "origin has come up before, and what to undo then.",
)
def heal(answer: Answer) -> None:
    forbid(answer, *LIBRARY)
    for needed in ("", "a", "ab", "abcdefghijkl"):
        patient = _Patient(needed, is_curable=True)
        result = answer(patient.attempt, patient.origin, patient.switch)
        require(
            result is patient.output,
            f"This pass needs {len(needed)} promotions, and you returned {describe(result)} after "
            f"{len(patient.promoted)}. Go on until an attempt succeeds, and return its output.",
        )
        require(patient.good_passes == 1, "A second good pass would update the buffers twice.")
        require(patient.promoted == list(needed), "Promotions that cured the pass should stay.")
    patient = _Patient("ab", is_curable=False)
    with contextlib.suppress(ValueError):
        answer(patient.attempt, patient.origin, patient.switch)
        require(False, "A promoted layer failed again, so heal should raise ValueError.")
    require(not patient.promoted, f"You gave up, but left {patient.promoted} promoted. Undo all.")
