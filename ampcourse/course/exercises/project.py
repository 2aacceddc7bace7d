"""Checks and hints for lesson 21. The hints give recipes away.

A recipe is judged by what it does. The check supplies the model, the batches and the number of
steps, watches the memory, and scores the trained model itself.
"""

import math
from functools import cache

from torch import nn

from ampcourse.course.catalog import Exercise
from ampcourse.course.checking import Answer, Checks, names_used, require
from ampcourse.course.exercises.project_task import (
    BUDGETS,
    GOAL,
    Result,
    held_out,
    loss_of,
    measure,
    reference_loss,
)
from ampcourse.models import SmallGPT
from ampcourse.tracing.meter import ACTIVATIONS, GRADIENTS, STATE, WEIGHTS

CHECKS = Checks()

# Not the lesson's, so that a recipe cannot rest on the batches that the reader has seen.
_SEED = 21
# Quantising the weights, even to four bits, changes the first loss by less than this.
_MOST_CHANGE_BEFORE_TRAINING = 0.5
_MOST_GAIN_FROM_LATER_TOKENS = 0.1
# On the pretraining's text, NF4 weights add 0.04 to the loss, and leaving out a layer over 1.
_MOST_FORGETTING = 0.2
_ADVICE = {
    WEIGHTS: "The weights take most. How many bytes does each one have?",
    GRADIENTS: "The gradients take most. Does every weight need one, and for how long?",
    STATE: "State takes most: that is the optimizer's, and all else that you keep between steps, "
    "such as a second copy of the weights.",
    ACTIVATIONS: "Activations take most. They grow with the tokens that go through the model "
    "before each `backward()`, with the bytes of their type, and with the layers that the backward "
    "pass goes through. Unpacked copies of weights that autograd keeps count among them too.",
}
_WEIGHTS_ALONE = (
    "The weights alone are over the budget. Of what type are the tensors that hold them?"
)


def _require_medal(answer: Answer, medal: str) -> Result:
    _require_fair_means(answer)
    result, budget = measure(answer, _SEED), BUDGETS[medal]
    _require_the_same_gpt(result)
    learns, fits = result.loss <= GOAL, result.peak <= budget
    report = [_figures(result, medal)]
    if not learns:
        report.append(_why_the_loss_is_high(result))
        if any(w.grad is not None and w.grad.any() for w in result.model.parameters()):
            report.append("Gradients are left after the last step. Is a `zero_grad()` missing?")
    if not fits:
        largest = max(result.parts, key=result.parts.__getitem__)
        report.append(_WEIGHTS_ALONE if result.parts[WEIGHTS] > budget else _ADVICE[largest])
    require(learns and fits, " ".join(report))
    return result


def _figures(result: Result, medal: str) -> str:
    budget = BUDGETS[medal]
    parts = ", ".join(f"{kind} {size:,.0f}" for kind, size in result.parts.items())
    return (
        f"The loss is {result.loss:.3f}, which {'meets' if result.loss <= GOAL else 'misses'} the "
        f"goal of {GOAL}. The peak is {result.peak:,.0f} kB, which is "
        f"{'within' if result.peak <= budget else 'over'} the {medal} budget of {budget:,} kB "
        f"({parts})."
    )


def _require_fair_means(answer: Answer) -> None:
    hiding = names_used(answer, "numpy", "tolist", "save")
    require(
        not hiding,
        f"Your recipe uses `{''.join(hiding[:1])}`, which takes numbers out of the meter's sight. "
        "Keep all that you store in tensors.",
    )
    require(
        not names_used(answer, "forecasts", "held_out"),
        "Your recipe fetches text of its own. It may learn only from the batches that `step` gets.",
    )


def _require_the_same_gpt(result: Result) -> None:
    require(
        abs(result.first_loss - _pretrained_loss()) <= _MOST_CHANGE_BEFORE_TRAINING,
        f"Before the first step your model's loss is {result.first_loss:.2f}, and the pretrained "
        f"GPT's is {_pretrained_loss():.2f}. `__init__` may change how the model is stored, but "
        "not what it predicts. If you add adapters, do they start at zero?",
    )
    tokens, targets = held_out()
    early = targets[:, :8]
    alone, with_the_rest = (loss_of(result.model, seen, early) for seen in (tokens[:, :8], tokens))
    require(
        not alone > with_the_rest + _MOST_GAIN_FROM_LATER_TOKENS,
        "Your model predicts better when it is shown the characters that follow, so it reads "
        "ahead. Each token may look only at itself and at the tokens before it.",
    )


@cache
def _pretrained_loss() -> float:
    return loss_of(SmallGPT.pretrained(), *held_out())


def _why_the_loss_is_high(result: Result) -> str:
    if not math.isfinite(result.loss):
        return (
            "Something became inf or NaN. Is Adam's state in fp16, where its eps is zero, or is "
            "the learning rate far too high?"
        )
    if result.loss == result.first_loss:
        return (
            "Training changed nothing. Does the optimizer hold the weights of `self.model`, and "
            "does it step while their gradients are still there?"
        )
    if result.loss > result.first_loss:
        return f"It rose from {result.first_loss:.2f}. Is the learning rate too high?"
    return (
        f"It fell from {result.first_loss:.2f}, but not far enough. Does the recipe learn from "
        "every window, and with enough of its weights? If so, try other learning rates: another "
        "optimizer, or fewer trained weights, can need a very different one. More updates in a "
        "step help too."
    )


@CHECKS.add(
    Exercise("BronzeRecipe", "Bronze", points=3, minutes=15),
    "Look at the baseline's bar. Which part is the largest, and which ideas shrink it?",
    "One idea is enough. Either give every number fewer bytes, in a type that has the range for "
    "Adam, or send fewer windows through the model at a time.",
    "Convert the model to bf16 before the optimizer is made. Its gradients, Adam's state and most "
    "activations then follow.",
)
def bronze_recipe(answer: Answer) -> str:
    return _figures(_require_medal(answer, "bronze"), "bronze")


@CHECKS.add(
    Exercise("SilverRecipe", "Silver", points=4, minutes=20),
    "Measure your bronze recipe. What is its largest part now?",
    "Savings of different kinds multiply: fewer bytes for each number, and fewer numbers alive at "
    "one time.",
    "Keep the model in bf16, and loop over zip(tokens.split(1), targets.split(1)). Call backward "
    "inside the loop, which frees that window's activations, and step once after it.",
)
def silver_recipe(answer: Answer) -> str:
    return _figures(_require_medal(answer, "silver"), "silver")


@CHECKS.add(
    Exercise("GoldRecipe", "Gold", points=5, minutes=25),
    "In bf16, the weights, their gradients and Adam's two moments take 887 kB before there is a "
    "single activation. So train fewer weights, or keep less for each.",
    "A frozen weight has no gradient and no state, and layers before the first trained one save no "
    "activations. LoRA on all layers saves state, but its activations need checkpointing. Plain "
    "SGD has no state, and here it needs a learning rate some 50 times Adam's.",
    "One route: bf16, with the embedding and the first block frozen, and SGD at a rate of 0.2. "
    "Take one window at a time, and step and clear the gradients after each.",
)
def gold_recipe(answer: Answer) -> str:
    return _figures(_require_medal(answer, "gold"), "gold")


@CHECKS.add(
    Exercise("PlatinumRecipe", "Platinum", points=5, minutes=30),
    "A frozen weight loses no updates, so it can be stored in one byte or less, as in lessons 16 "
    "and 19. Only the weights that train need 16 bits.",
    "Replace a frozen linear layer by a module that keeps `torch.int8` values and their scales in "
    "buffers, and converts them in `forward`. If a backward pass goes through it, autograd keeps "
    "that converted copy, unless you checkpoint it. Pieces of 16 tokens keep activations small.",
    "One route: train only `blocks[1].mlp.down` and `head`, in bf16, with all other linear layers "
    "in int8. Step after each piece of 16 tokens, with SGD at a rate that falls from 0.5 to 0.05.",
)
def platinum_recipe(answer: Answer) -> str:
    before = reference_loss(SmallGPT.pretrained())
    prepared = getattr(answer(SmallGPT.pretrained()), "model", None)
    after = reference_loss(prepared) if isinstance(prepared, nn.Module) else before
    require(
        after <= before + _MOST_FORGETTING,
        f"`__init__` raises the loss on Python's reference from {before:.2f} to {after:.2f}. Store "
        "the weights in fewer bits, and keep all of them.",
    )
    result, budget = _require_medal(answer, "platinum"), BUDGETS["platinum"]
    require(
        result.at_start <= budget,
        f"`__init__` leaves {result.at_start:,.0f} kB in use. The model has to fit into {budget} "
        "kB before the first step.",
    )
    return _figures(result, "platinum")
