"""Checks and hints for lesson 23. Reading on gives the diagnoses away."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import torch
from torch import nn

from ampcourse.course.catalog import Exercise
from ampcourse.course.checking import Checks, require
from ampcourse.course.exercises.second_clinic_task import Chart, admit, training_batches
from ampcourse.course.product_meter import ProductMeter
from ampcourse.models import SmallGPT

CHECKS = Checks()

_CPU = torch.device("cpu")
# Not the lesson's, so that a cure cannot rest on the batches that the reader has seen.
_SEED = 23
# A healthy run ends near 0.25, and the mildest of the broken ones above 1.6.
_GOAL = 0.4
# bf16 changes the pretrained linear layers by 0.17% in norm, and int8 in blocks of 8 by 0.40%.
_LEAST_ERROR_OF_A_BYTE = 0.0025
_FIRST_HINT = "Make a control: a subclass in which one method is `Tuning`'s again, or does nothing."


def _examine(
    answer: Any, guilty: tuple[str, ...], replies: Mapping[str, str], goal: float = _GOAL
) -> Chart:
    """Check a cure's diagnosis, and train it.

    `replies` answers each wrong diagnosis that the patient's own methods invite.
    """
    lineage = getattr(answer, "__mro__", ())
    own = list(takewhile(lambda kind: not kind.__name__.startswith("Patient"), lineage))
    require(
        0 < len(own) < len(lineage) and hasattr(answer, "diagnosis"),
        "Your answer should be a subclass of the patient, with a method `diagnosis`.",
    )
    patient = lineage[len(own)]
    given = str(answer(_CPU).diagnosis()).strip().lower().removesuffix("()")
    require(
        given == "nothing" or callable(getattr(patient, given, None)),
        f'The patient has no method "{given}". Return the name of one, or "nothing".',
    )
    healthy = "This run really is broken. Compare its chart with the healthy one."
    reply = replies.get(given, healthy if given == "nothing" else "The healthy run has that too.")
    require(given in guilty, f'The diagnosis is not "{given}". {reply}')
    changed = {name for kind in own for name in vars(kind) if hasattr(patient, name)}
    others = sorted(n for n in changed - {given} if n == "__init__" or not n.startswith("__"))
    require(not others, f"The diagnosis is right, so leave `{''.join(others[:1])}` as it is.")

    chart = admit(answer, _CPU, _SEED)
    require(
        chart.test_loss <= goal,
        f"The diagnosis is right, but the cure is not. {chart} That last loss has to be {goal} or "
        "less. Check that your change removes the cause, and not only a symptom.",
    )
    with ProductMeter() as meter:
        chart.patient.fit(training_batches(_CPU)[:1])
    require(
        meter.in_16_bits > 4 * meter.wider,
        "It learns, but its matrix products no longer run in 16 bits.",
    )
    return chart


@CHECKS.add(
    Exercise("CureG", "Patient G", points=3, minutes=9),
    _FIRST_HINT,
    "Test the model before `finish` and after it. How many weights does `finish` put back just "
    "where `load` had put them?",
    "The base sits on NF4's levels, and gentle tuning moves a weight only a little way off its "
    "level. Rounding to NF4 again undoes that, as in lesson 16. Hand it over in int8 instead.",
)
def cure_g(answer: Any) -> None:
    replies = {
        "load": "Before training, the four-bit base predicts almost as well as the fp32 one.",
        "new_optimizer": "The training loss falls. Is the model just as good on unseen text then?",
    }
    _examine(answer, ("finish",), replies, goal=1.2)
    patient = answer(_CPU)
    patient.model = SmallGPT.pretrained()
    patient.finish()
    originals = dict(SmallGPT.pretrained().named_modules())
    for name, layer in patient.model.named_modules():
        if isinstance(layer, nn.Linear) and isinstance(originals.get(name), nn.Linear):
            before = originals[name].weight
            require(
                (layer.weight.float() - before).norm() > _LEAST_ERROR_OF_A_BYTE * before.norm(),
                "It learns, but users are to get the linear layers in 8 bits at most. Round them "
                "to a format of one byte, such as int8.",
            )


@CHECKS.add(
    Exercise("CureH", "Patient H", points=3, minutes=9),
    _FIRST_HINT,
    "The loss is finite in the first steps. Look at the smallest values of `exp_avg_sq` in "
    "`chart.patient.optimizer.state` after one step.",
    "The second moment is a square, and underflows in fp16. Adam then divides by almost nothing, "
    "as in lessons 2 and 18. bf16 has the same two bytes, and the range.",
)
def cure_h(answer: Any) -> None:
    replies = {
        "loss": "Try it with `.float()`, as `Tuning` has it. The loss still explodes.",
        "update": "It only calls the conversions, and steps in fp32. What do they do to a value?",
    }
    chart = _examine(answer, ("pack", "convert_moments"), replies)
    states = chart.patient.optimizer.state.values()
    widest = max(
        state[name].element_size() for state in states for name in ("exp_avg", "exp_avg_sq")
    )
    require(widest <= 2, f"It learns, but a moment is to take 2 bytes a value, and not {widest}.")


@CHECKS.add(
    Exercise("CureI", "Patient I", points=3, minutes=9),
    "Look at the whole chart, and not only at its beginning.",
    "Plot `chart.patient.log`. What does the scaler do in a step whose norm is not finite?",
    "The scale starts high, so the first few steps overflow and are skipped while it falls. That "
    "is how a scaler is meant to work, as in lesson 5. Nothing needs a cure.",
)
def cure_i(answer: Any) -> None:
    ends_well = "Compare the end of this run with that of the healthy one."
    replies = dict.fromkeys(("loss", "update", "fit"), ends_well)
    replies["new_scaler"] = "A lower scale would save a few steps. Does the run come to any harm?"
    _examine(answer, ("nothing",), replies)


@CHECKS.add(
    Exercise("CureJ", "Patient J", points=3, minutes=9),
    "The loss is too high before any update, so the learning rate is innocent. What if the text "
    "began at position 0?",
    "Print the table's rows for a few neighbouring positions near 18,000.",
    "The angles are rounded to bf16, whose gap near 18,000 is 128, as in lesson 13. Take the "
    "cosines and sines in fp32, and round those.",
)
def cure_j(answer: Any) -> None:
    replies = {
        "load": "A frozen embedding can bear bf16. Try `load` without each of its two changes.",
        "logits": "The text really stands at that position, and `Tuning` copes with it there.",
    }
    tables = _examine(answer, ("tables",), replies).patient.tables()
    require(
        all(table.element_size() <= 2 and len(table) >= 20_000 for table in tables),
        "It learns, but the tables are to have 20,000 positions in 2 bytes a value.",
    )


@CHECKS.add(
    Exercise("CureK", "Patient K", points=3, minutes=9),
    _FIRST_HINT,
    "Its weights do change. Does the forward pass see the new ones?",
    "The loop is inside an autocast block, whose bf16 copies of the weights last until that "
    "outermost block ends, as in lesson 15. `step` has a block of its own, so drop the outer one.",
)
def cure_k(answer: Any) -> None:
    replies = {
        "new_optimizer": "Its weights and state are fp32, where such an eps is harmless.",
        "loss": "Under autocast, each piece's loss is fp32, and so is their sum.",
    }
    _examine(answer, ("fit", "autocast"), replies)
    patient = answer(_CPU)
    before = patient.model.head.weight.detach().clone()
    patient.fit(training_batches(_CPU)[:1])
    # Adam's first step moves each weight by the rate, which is 0.004 without a warm-up.
    require(
        (patient.model.head.weight - before).abs().median() < 0.002,
        "It learns, but the owner's warm-up is gone. Which other part of `fit` did the harm?",
    )


@CHECKS.add(
    Exercise("CureL", "Patient L", points=3, minutes=9),
    "The very first loss is NaN. Which methods have run by then?",
    "Find the first tensor with a NaN, and the tokens that have it. What do they get to read?",
    "-1e9 is -inf in fp16, so a padding token's whole row is, and its softmax is NaN. That spreads "
    "to all tokens, as in lesson 13. Let a padding token read itself, or use a finite number.",
)
def cure_l(answer: Any) -> None:
    replies = {
        "round_gradient": "The loss is NaN before there is any gradient.",
        "load": "This attention is right if each token has something to read.",
        "logits": "Padding is needed. What makes it harmful here, and harmless in bf16?",
    }
    mask = _examine(answer, ("mask",), replies).patient.mask(8)
    visible = torch.ones(72, 72, dtype=torch.bool).tril()
    visible[:, :8] = False
    require(
        torch.equal(mask[8:] > -100, visible[8:]),
        "It learns, but a real token has to read just the real tokens up to itself.",
    )
