"""Checks and hints for lesson 12. Reading on gives the diagnoses away.

A cure is judged by what it does. The check trains the patient on batches of its own, watches the
matrix products, and scores the predictions itself.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ampcourse._names import did_you_mean
from ampcourse._patching import around
from ampcourse.course.catalog import Exercise
from ampcourse.course.checking import (
    Answer,
    Checks,
    WrongAnswerError,
    as_tensor,
    describe,
    device_type,
    names_used,
    require,
    seed,
)
from ampcourse.course.exercises.clinic_tasks import TASKS, Examples, Task
from ampcourse.course.product_meter import ProductMeter

CHECKS = Checks()

# For each diagnosis, the finding that would support it.
_EVIDENCE = {
    "overflow": "a value that is finite in fp32 and too large for the 16-bit type",
    "underflow": "a value that matters in fp32 and is zero in the 16-bit type",
    "lost_update": "weights that are stored in 16 bits and do not take their updates",
    "lost_resolution": "values that differ in fp32 and are equal, yet not zero, in 16 bits",
    "poisoned_state": "a buffer or an optimizer state that is not finite while the weights are",
    "scaler_misuse": "gradients that reach the optimizer too large or too small by the loss scale",
    "bad_input": "a batch that is not finite when it enters the model",
    "not_precision": "a run that fails in fp32 too",
}

# Not the lesson's, so that a cure cannot rest on the batches that the reader has seen.
_SEED = 12
# Watching makes a step several times slower. A prime keeps out of step with any cure's own rhythm.
_WATCH_EVERY = 11
# As shares of the work of the patient's own network. Every small layer may be promoted, and no
# heavy one. The first layer needs no input gradient, so a healthy step can be at two thirds.
_MOST_WIDE_WORK, _LEAST_16_BIT_WORK = 0.3, 0.4
_WIDENING = ("float", "float32", "double", "float64")
_CAST_BACK = (
    "Your first matrix product still runs in 16 bits. Under autocast, `@` casts its inputs down "
    "again, even straight after .float(), and widening its result comes too late. Switch autocast "
    "off around it, with `torch.autocast(self.device.type, enabled=False)`."
)


@dataclass(frozen=True)
class _Outcome:
    task: Task
    inputs: torch.Tensor
    targets: torch.Tensor
    predictions: torch.Tensor

    def score(self, among: torch.Tensor | slice = slice(None)) -> float:
        return self.task.score(self.predictions[among], self.targets[among])


@dataclass(frozen=True)
class _Case:
    """One patient's task, and what the check knows about its fault.

    `near_misses` answers the wrong diagnoses that the symptom invites.

    `clue` says what a run that misses the goal still shows of the fault, or nothing.
    `relapse` tries a fresh patient in its old set-up, and says so if the fault was only hidden.
    `small_product` has the shape of the second factor of a product that 16 bits spoil.
    """

    task: Task
    widths: tuple[int, ...]
    diagnoses: tuple[str, ...]
    near_misses: Mapping[str, str]
    clue: Callable[[_Outcome], str]
    relapse: Callable[[Any, list[Examples]], str] | None = None
    small_product: tuple[int, int] | None = None

    @property
    def weight_count(self) -> int:
        return sum(inputs * outputs for inputs, outputs in pairwise(self.widths))

    def examine(self, answer: Answer) -> None:
        seed(_SEED)
        device = torch.device(device_type())
        # The data comes first, so that it is the same whatever random numbers a cure draws.
        batches, test = self.task.batches(device), self.task.test(device)
        patient = answer(device)
        require(
            isinstance(patient, nn.Module) and callable(getattr(patient, "diagnosis", None)),
            "Your answer should be a subclass of the patient, with a method `diagnosis`.",
        )
        self._require_diagnosis(patient.diagnosis())
        weights = list(patient.parameters())
        require(
            sum(weight.numel() for weight in weights) >= self.weight_count,
            f"Your model is smaller than the patient's, whose widths are {self.widths}. Cure that "
            "network, and do not replace it.",
        )
        untrained = [weight.detach().clone() for weight in weights]
        meter = ProductMeter()
        first_bad_step = self._train(patient, batches, meter)
        widens = any(names_used(member, *_WIDENING) for member in vars(answer).values())
        advice = _CAST_BACK if widens and self.small_product in meter.narrow_shapes else ""
        require(
            all(weight.isfinite().all() for weight in weights),
            f"The diagnosis is right, but the weights end up as inf or NaN.{first_bad_step} "
            + (advice or "Whatever is not finite has to be prevented, or kept from the weights."),
        )
        heaviest = max(range(len(weights)), key=lambda index: weights[index].numel())
        require(
            not torch.equal(weights[heaviest], untrained[heaviest]),
            f"The diagnosis is right, but the largest layer never changed.{first_bad_step} "
            + (advice or _why_it_stood_still(first_bad_step)),
        )
        outcome = self._test(patient, test)
        if outcome.score() < self.task.goal:
            clue = advice or first_bad_step.strip() or self.clue(outcome)
            raise WrongAnswerError(
                f"The diagnosis is right, but the score is {outcome.score():.0%} and the goal is "
                f"{self.task.goal:.0%}. {clue or 'Has your cure changed more than it had to?'}",
            )
        for weight, values in zip(weights, untrained, strict=True):
            weight.data = values
        require(
            self._test(patient, test).score() < self.task.goal,
            "Your predictions are just as good with the untrained weights put back, so they do "
            "not come from the training.",
        )
        if self.relapse and (sign := self.relapse(answer(device), batches)):
            raise WrongAnswerError(f"It reaches the goal, but the fault is only hidden. {sign}")

    def _require_diagnosis(self, given: object) -> None:
        word = str(given).strip().lower().replace(" ", "_")
        require(
            word in _EVIDENCE,
            f"{given!r} is not a diagnosis.{did_you_mean(word, _EVIDENCE)} Return one of these "
            f"strings: {', '.join(_EVIDENCE)}.",
        )
        advice = f"For that you would have to find {_EVIDENCE[word]}, and there is none."
        require(
            word in self.diagnoses,
            f'The diagnosis is not "{word}". {self.near_misses.get(word, advice)}',
        )

    def _train(self, patient: Any, batches: list[Examples], meter: ProductMeter) -> str:
        """Require 16-bit products. Return a sentence on the first loss that was not finite."""
        usual_work, first_bad_step = 0, ""
        for step, (inputs, targets) in enumerate(batches, start=1):
            is_watched = (len(batches) - step) % _WATCH_EVERY == 0
            with meter if is_watched else nullcontext():
                loss = patient.step(inputs, targets)
            usual_work += is_watched * 3 * len(inputs) * self.weight_count
            is_finite = loss is None or torch.as_tensor(loss).isfinite().all()
            if not is_finite and not first_bad_step:
                first_bad_step = f" The loss is not finite at step {step}."
        require(
            meter.wider <= _MOST_WIDE_WORK * usual_work,
            f"{meter.wider / (meter.wider + meter.in_16_bits or 1):.0%} of the work in your matrix "
            "products is done in fp32 or wider. Keep the heavy layers in 16 bits, and widen only "
            "the operation that needs it.",
        )
        require(
            meter.in_16_bits >= _LEAST_16_BIT_WORK * usual_work,
            f"Your steps do {meter.in_16_bits / usual_work:.0%} of the matrix work that training "
            "this network takes. Each has to run its forward and its backward pass.",
        )
        return first_bad_step

    def _test(self, patient: Any, test: Examples) -> _Outcome:
        inputs, targets = test
        predictions = as_tensor(patient.predict(inputs.clone()), "The result of predict")
        shape = (len(inputs), self.widths[-1])
        require(
            predictions.shape == shape,
            f"predict should give the shape {shape}, as the patient's does, but gives "
            f"{describe(predictions)}.",
        )
        return _Outcome(self.task, inputs, targets, predictions.detach().float())


def _why_it_stood_still(first_bad_step: str) -> str:
    if first_bad_step:
        return "The scaler skips such steps, so look for the cause in the forward pass."
    return (
        "Is every step skipped, because the gradients are not finite? If not, does the optimizer "
        "hold that layer's weights?"
    )


def _ceiling_on_prices(outcome: _Outcome) -> str:
    highest = outcome.predictions.max()
    if not highest.isfinite():
        return "Some of the predicted prices are not finite."
    too_dear = (outcome.targets > highest).float().mean()
    if too_dear < 0.2:
        return ""
    return f"No prediction is above {highest:,.0f}, and {too_dear:.0%} of the real prices are."


@CHECKS.add(
    Exercise("CureA", "A good start, and then inf", points=2, minutes=6),
    "Does it fail in fp32? Then look at what the patient predicts after its training, and compare "
    "that with the prices.",
    "The output of `net` is finite. What is the type of that output times a Python number?",
    "A multiplication is not in autocast's table, so it stays in fp16. Widen the network's output "
    "before it is turned into dollars.",
)
def cure_a(answer: Answer) -> None:
    near_misses = {
        "scaler_misuse": "The scale falls because the loss is not finite. The scaler only reacts.",
        "not_precision": "Run it in fp32, where it trains well.",
    }
    case = _Case(TASKS["A"], (8, 64, 64, 1), ("overflow",), near_misses, _ceiling_on_prices)
    case.examine(answer)


def _collapsed_points(outcome: _Outcome) -> str:
    if outcome.predictions.std(dim=0).max() > 0.01:
        return ""
    return "All digits get nearly the same point. Does your loss still push them apart?"


@CHECKS.add(
    Exercise("CureB", "A loss that never falls", points=3, minutes=10),
    "A finite loss says nothing about the gradients. Look at chart.scales, and at the .grad of a "
    "weight. Then try fp32.",
    "Run one step inside `with torch.autograd.detect_anomaly():`. It names the operation whose "
    "backward pass first gives NaN.",
    "Every point is at distance 0 from itself, and the slope of a square root at 0 is infinite. "
    "Keep zeros away from it. Masking its result afterwards is too late.",
)
def cure_b(answer: Answer) -> None:
    near_misses = {
        "overflow": "Steps are skipped, but an overflow would stop once the scale is low enough.",
        "underflow": "Look at the gradients: they are not zero.",
        "scaler_misuse": "The scaler is right to skip these steps. What happens without it?",
        "lost_update": "The weights are fp32. They stand still because no step is taken at all.",
    }
    case = _Case(TASKS["B"], (196, 128, 8), ("not_precision",), near_misses, _collapsed_points)
    case.examine(answer)


def _by_loudness(outcome: _Outcome) -> str:
    order = outcome.inputs.std(dim=1).argsort()
    quiet, loud = (outcome.score(part) for part in (order[:100], order[-100:]))
    if quiet > loud - 0.2:
        return ""
    return (
        f"The loudest recordings score {loud:.0%} and the quietest {quiet:.0%}. The NaN is gone, "
        "but the values that caused it are still lost."
    )


@CHECKS.add(
    Exercise("CureC", "NaN from the first step", points=3, minutes=8),
    "Take the first batch through `forward` line by line, under `with patient.autocast():`. Which "
    "is the first value that is not finite, and what went into it?",
    "The logarithm runs in fp32, but it gets zeros. Compare ampcourse.range_stats(power, 'fp16') "
    "with the type of `bands`.",
    "`@` casts the power to fp16, where the quiet recordings are zero, and so is 1e-20. A larger "
    "constant cannot bring them back. Give that one product more range, or move the values up.",
    also_on_a_gpu=True,
)
def cure_c(answer: Answer) -> None:
    near_misses = {
        "overflow": "There is an infinity, but not every infinity is an overflow. Find its sign.",
        "bad_input": "Every batch is finite when it enters the model, and fp32 learns from it.",
        "not_precision": "Run it in fp32, where it trains well.",
    }
    case = _Case(
        TASKS["C"],
        (16, 128, 128, 8),
        ("underflow",),
        near_misses,
        _by_loudness,
        small_product=(128, 16),
    )
    case.examine(answer)


def _by_question(outcome: _Outcome) -> str:
    digit, ink = (
        (logits.argmax(dim=1) == labels).float().mean()
        for logits, labels in zip(outcome.predictions.split(10, 1), outcome.targets.T, strict=True)
    )
    return f"It gets {digit:.0%} of the digits right, and {ink:.0%} of the inks."


def _unequal_scales(patient: Any, batches: list[Examples]) -> str:
    """Say what is wrong if the patient, in fp16, scales its two losses unequally, or return "".

    With a scaler that is used rightly, the two questions' gradients are about equally large.
    """
    patient.dtype, patient.scaler = torch.float16, torch.amp.GradScaler(device_type(), 1024.0)
    was_scaled: list[bool] = []
    ratios: list[float] = []

    def note_scaling(scale: Callable[..., Any], scaler: Any, loss: Any) -> Any:
        was_scaled.append(scaler.is_enabled())
        return scale(scaler, loss)

    def note_gradients(*_: Any) -> None:
        for weight in patient.parameters():
            if weight.shape == (13, 64) and weight.grad is not None:
                ratios.append(float(weight.grad[10:].norm() / weight.grad[:10].norm()))

    with (
        around(torch.amp.GradScaler, "scale", note_scaling),
        register_optimizer_step_pre_hook(note_gradients),
    ):
        for batch in batches[:3]:
            patient.step(*batch)
    if not any(was_scaled):
        return "Your step has dropped the scaler, which fp16 needs. Keep it, and mend its use."
    if all(1 / 30 < ratio < 30 for ratio in ratios):
        return ""
    return (
        f"In fp16 with a scale of 1024, the ink's gradient is {ratios[0]:.2g} times the digit's, "
        "where the two should be about equal. Another type or optimizer only covers that up."
    )


@CHECKS.add(
    Exercise("CureD", "A fair curve and a poor score", points=2, minutes=6),
    "Score the two questions apart. Then compare the last layer's gradient, row by row, with that "
    "of an fp32 run.",
    "The gradients of one question are too small by a factor that you know. What does "
    "scaler.step do to all gradients?",
    "scaler.step divides everything by the scale, so every loss has to be multiplied by it first.",
)
def cure_d(answer: Answer) -> None:
    near_misses = {
        "underflow": "Some gradients are tiny, but they are not zero. By what factor are they off?",
        "lost_update": "The weights are fp32. Ask why some updates are so small to begin with.",
        "not_precision": "Run it in fp32, where it trains well. What else is off in that run?",
    }
    case = _Case(
        TASKS["D"], (588, 64, 13), ("scaler_misuse",), near_misses, _by_question, _unequal_scales
    )
    case.examine(answer)


def _still_nan(outcome: _Outcome) -> str:
    return "" if outcome.predictions.isfinite().all() else "Some predictions are not finite."


def _needs_a_scaler(patient: Any, batches: list[Examples]) -> str:
    patient.dtype, patient.scaler = torch.bfloat16, torch.amp.GradScaler(enabled=False)
    patient.step(*min(batches, key=lambda batch: float(batch[0].flatten(1).sum(1).min())))
    if all(weight.isfinite().all() for weight in patient.parameters()):
        return ""
    return (
        "One batch still gives NaN, and a scaler merely skips it. In bf16 without a scaler, it "
        "ruins the weights as before. Find out what is special about that batch."
    )


@CHECKS.add(
    Exercise("CureE", "NaN out of the blue", points=2, minutes=6),
    "The loss gives no warning before it fails. Try fp32, and note the step at which that fails.",
    "That step's batch is in chart.batches, counted from 0. Is it finite? Is it still finite "
    "after `prepare`?",
    "One page is blank, so its standard deviation is 0. Make `prepare` safe for it, leave it out, "
    "or skip a step whose loss is not finite.",
)
def cure_e(answer: Answer) -> None:
    near_misses = {
        "overflow": "bf16 has the range of fp32, and the loss did not grow before it failed.",
        "underflow": "There is a zero, but it is not from rounding: fp32 has it too.",
        "poisoned_state": "The weights are ruined too, and that is the result. What ruined them?",
        "scaler_misuse": "A scaler would skip the bad step, but bf16 needs none. Why is it bad?",
    }
    # The raw pages are finite and the prepared ones are not, so both words are defensible.
    diagnoses = ("bad_input", "not_precision")
    case = _Case(TASKS["E"], (196, 128, 10), diagnoses, near_misses, _still_nan, _needs_a_scaler)
    case.examine(answer)


def _december(outcome: _Outcome) -> str:
    return "Do 24 consecutive hours in December get the same angles as in fp32?"


@CHECKS.add(
    Exercise("CureF", "Finite and wrong", points=3, minutes=10),
    "Nothing is inf or NaN, so compare with fp32. Give both patients 24 consecutive hours from "
    "January, and then 24 from December.",
    "Look at `angles` for those hours. What is the gap between bf16 values near 8,000?",
    "`@` casts the hours to 16 bits, and fp16 is too coarse for them as well. Compute the angles "
    "in fp32, or make the hours small first: all three cycles repeat after a week.",
    also_on_a_gpu=True,
)
def cure_f(answer: Answer) -> None:
    near_misses = {
        "lost_update": "The weights are fp32, so every update arrives. Look at the forward pass.",
        "not_precision": "Run it in fp32, where it trains well.",
    }
    case = _Case(
        TASKS["F"],
        (6, 64, 64, 1),
        ("lost_resolution",),
        near_misses,
        _december,
        small_product=(1, 3),
    )
    case.examine(answer)
