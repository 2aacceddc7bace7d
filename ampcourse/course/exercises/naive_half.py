"""Checks and hints for lesson 2."""

import math

import torch
from torch import nn

from ampcourse import data
from ampcourse.course.catalog import Exercise
from ampcourse.course.checking import (
    Answer,
    Checks,
    as_number,
    as_tensor,
    as_tuple,
    describe,
    expect,
    forbid,
    require,
    seeds,
)
from ampcourse.models import SmallCNN

CHECKS = Checks()


@CHECKS.add(
    Exercise("model_bytes", "Count the memory", points=1, minutes=4),
    "A tensor takes tensor.numel() * tensor.element_size() bytes.",
    "Add that up over model.parameters() and model.buffers(). Both list a shared tensor once, "
    "which state_dict() does not.",
)
def model_bytes(answer: Answer) -> None:
    def counts(model: nn.Module, size: int, name: str, mistakes: dict[str, int]) -> None:
        got = as_number(answer(model))
        expect(got, size, f"{name} takes {size} bytes, not {got:g}.", mistakes)

    for inputs in (3, 20):
        count = 5 * inputs + 5
        elements = {"That is the number of elements. Each takes several bytes.": count}
        counts(nn.Linear(inputs, 5), 4 * count, f"Linear({inputs}, 5)", elements)
        four_each = {"Not every element takes 4 bytes: ask the tensor.": 4 * count}
        counts(nn.Linear(inputs, 5).half(), 2 * count, f"Linear({inputs}, 5).half()", four_each)
    counts(
        nn.BatchNorm1d(6).half(),
        4 * 6 * 2 + 8,
        "BatchNorm1d(6).half()",
        {
            "The buffers are missing: BatchNorm also stores running statistics.": 2 * 6 * 2,
            "One of its buffers is an int64 counter. Ask each tensor for its own size.": 25 * 2,
        },
    )
    frozen = {"A frozen layer takes memory too.": 0}
    counts(nn.Linear(3, 5).requires_grad_(False), 80, "A frozen Linear(3, 5)", frozen)
    first, second = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
    second.weight = first.weight
    twice = {"The shared weight is counted twice.": 128}
    counts(nn.Sequential(first, second), 64, "A pair of layers with one 4 x 4 weight", twice)


@CHECKS.add(
    Exercise("average_loss", "Report the loss honestly", points=2, minutes=6),
    "Look at the indentation of the `return`, and at what is divided by what.",
    "cross_entropy returns the mean over its batch. Multiply by the batch's size to get the sum, "
    "and divide by the number of examples once, after the loop.",
    "Take .item() before you multiply or add, so that the total is a Python float and not float16.",
)
def average_loss(answer: Answer) -> None:
    for _ in seeds(3):
        model = nn.Linear(5, 4)
        batches = [(n * torch.randn(n, 5), torch.randint(4, (n,))) for n in (8, 8, 3)]
        with torch.no_grad():
            losses = [
                nn.functional.cross_entropy(model(x), y, reduction="none") for x, y in batches
            ]
        exact, means = torch.cat(losses).mean(), torch.stack([loss.mean() for loss in losses])
        got = as_number(answer(model, batches))
        early = "Only the first batch was counted: is the `return` inside the loop?"
        expect(
            got,
            exact,
            f"For batches of 8, 8 and 3 examples the average is {exact:.4f}, not {got:.4f}.",
            {
                early: means[0],
                f"{early} Check the division too.": means[0] / 19,
                f"{early} The division is right.": losses[0].sum() / 19,
                "Each batch's loss is a mean already, so you divided twice.": means.sum() / 19,
                "That is the mean of the batch means, which favours a small batch.": means.mean(),
                "Divide by the number of examples, not of batches.": exact * 19 / 3,
            },
            rtol=1e-4,
        )
    confident = nn.Linear(1, 2, bias=False).half()
    nn.init.eye_(confident.weight)
    always_wrong = (torch.full((50, 1), 100.0).half(), torch.ones(50, dtype=torch.long))
    got = as_number(answer(confident, [always_wrong] * 40))
    require(
        confident.weight.dtype == torch.float16,
        "model.float() has converted the caller's model for good. Widen the logits or the loss.",
    )
    expect(
        got,
        100,
        f"For a float16 model with a loss of 100 on each of 2000 examples you get {got:g}.",
        {"The total overflowed: it is a float16 tensor.": math.inf},
        rtol=2e-3,
    )


@CHECKS.add(
    Exercise("first_nonfinite", "Find the first bad value", points=2, minutes=5),
    "torch.isfinite(tensor) is False for NaN, inf and -inf alike.",
    "Return from inside the loop as soon as not all elements of a tensor are finite.",
)
def first_nonfinite(answer: Answer) -> None:
    def finds(spoiled: dict[int, float], expected: str | None, problem: str) -> None:
        timeline = [(name, torch.randn(3, 4).half()) for name in "abc"]
        timeline.append(("d", torch.randn(3, 4)))
        for position, value in spoiled.items():
            timeline[position][1][1, 2:] = value
        got = answer(timeline)
        require(
            got is None or isinstance(got, str),
            f"The result should be a name or None, but is {describe(got)}.",
        )
        require(got == expected, f"{problem} The result should be {expected!r}, not {got!r}.")

    for _ in seeds(2):
        finds(
            {2: math.nan},
            "c",
            'Of the tensors "a" to "d", "c" has two NaN among finite values. One is enough, and == '
            "cannot find it, since NaN is not even equal to itself.",
        )
        finds({3: 1e5}, None, '"d" is float32, in which 100000 is finite.')
        finds({}, None, "All tensors are finite.")
        finds({1: math.nan, 3: math.nan}, "b", '"b" and "d" hold NaN, and "b" comes first.')
        finds(
            {1: math.inf, 2: math.nan}, "b", '"b" holds inf before "c" holds NaN: inf counts too.'
        )
        finds({0: -math.inf}, "a", '"a" holds minus infinity, which is not finite either.')
        finds({1: 60000}, None, '"b" is large but finite. Only its sum or its norm would overflow.')


@CHECKS.add(
    Exercise("adam_update", "Adam by hand", points=3, minutes=10),
    "Write the five formulas as five lines of tensor arithmetic. Python numbers such as 0.9 do "
    "not change a tensor's dtype.",
    "Return m and v as they are before the correction. m_hat and v_hat serve only for the update.",
    "eps is added after the square root. Do not call .float(): the point is to see float16 fail.",
)
def adam_update(answer: Answer) -> None:
    forbid(answer, "Adam", "AdamW", "adam")

    def call(*tensors: torch.Tensor, step: int, lr: float, eps: float) -> list[torch.Tensor]:
        names = ("update", "m", "v")
        results = as_tuple(answer(*(t.clone() for t in tensors), step, lr, eps), *names)
        return [as_tensor(result, f"`{n}`") for result, n in zip(results, names, strict=True)]

    for lr, eps in ((0.1, 1e-2), (0.003, 1e-4)):
        weight = torch.zeros(6, dtype=torch.float64)
        optimizer = torch.optim.Adam([weight], lr=lr, eps=eps)
        m, v = torch.zeros_like(weight), torch.zeros_like(weight)
        for step in (1, 2, 3):
            weight.grad, before = torch.randn_like(weight) / 10, weight.clone()
            update, new_m, new_v = call(weight.grad, m, v, step=step, lr=lr, eps=eps)
            optimizer.step()
            m, v = (optimizer.state[weight][key].clone() for key in ("exp_avg", "exp_avg_sq"))
            m_hat, v_hat = m / (1 - 0.9**step), v / (1 - 0.999**step)
            early = "Return it without the correction, or the next step would correct it again."
            order = "Return (update, m, v), in that order."
            _expect_as_adam(new_m, m, "m", step, {early: m_hat, order: v})
            _expect_as_adam(new_v, v, "v", step, {early: v_hat})
            mistakes = {
                "It has the wrong sign: the caller subtracts it.": weight - before,
                "The corrections that give m_hat and v_hat are missing.": lr * m / (v.sqrt() + eps),
                "eps belongs outside the square root.": lr * m_hat / (v_hat + eps).sqrt(),
                "Add the `eps` that is passed in.": lr * m_hat / v_hat.sqrt(),
                "The learning rate is missing.": m_hat / (v_hat.sqrt() + eps),
                "The square root is missing.": lr * m_hat / (v_hat + eps),
                "The corrections need the power `step`.": lr * 10 * m / ((1000 * v).sqrt() + eps),
            }
            _expect_as_adam(update, before - weight, "update", step, mistakes)

    zeros = torch.zeros(2).half()
    results = call(torch.tensor([0.5, 1e-3]).half(), zeros, zeros, step=1, lr=0.1, eps=1e-8)
    require(
        all(result.dtype == torch.float16 for result in results) and results[0][1].isinf(),
        "In float16, a gradient of 0.001 gives Adam an infinite update. Yours hides that, so it "
        "computes in a wider type or changes eps. Here, stay in the dtype of the inputs.",
    )


def _expect_as_adam(
    got: torch.Tensor, right: torch.Tensor, name: str, step: int, mistakes: dict[str, torch.Tensor]
) -> None:
    require(got.shape == right.shape, f"`{name}` should have the shape of the gradient.")
    problem = f"At step {step}, `{name}[0]` should be {right[0]:.6g}, and yours is {got[0]:.6g}."
    expect(got, right, problem, mistakes)


@CHECKS.add(
    Exercise("half_safe_optimizer", "Make it train", points=2, minutes=5),
    "The update was infinite because its denominator was zero. Keep the denominator well away "
    "from zero, or use an optimizer that has none.",
    "Where v underflows, Adam's update is lr * m_hat / eps, and gradients up to about 0.005 are "
    "affected. How large must eps be for that to stay a sensible step?",
    "Try Adam with a learning rate of 1e-3 and an eps of 1e-4, or SGD with a rate of 0.01.",
)
def half_safe_optimizer(answer: Answer) -> None:
    # Two of three seeds decide, so the third is trained only if the first two disagree.
    misses = []
    for number in seeds(3):
        if (accuracy := _accuracy_after_training(answer, number)) < 0.7:
            misses.append(f"{accuracy:.0%}")
        require(
            len(misses) < 2,
            f"No NaN, but two runs of 100 steps reach an accuracy of {' and '.join(misses)}, and "
            "70% is needed. The updates are too small or too large: try another learning rate, or "
            "a larger eps if your optimizer has one.",
        )
        if number == 1 and not misses:
            return


def _accuracy_after_training(answer: Answer, number: int) -> float:
    train, test = data.mnist()
    model = SmallCNN().half()
    optimizer = answer(list(model.parameters()))
    require(
        hasattr(optimizer, "step") and hasattr(optimizer, "zero_grad"),
        f"The result should be an optimizer, but is {describe(optimizer)}.",
    )
    require(
        all(weight.dtype == torch.float16 for weight in model.parameters()),
        "The weights have to stay float16.",
    )
    or_eps = ", or raise eps" if "eps" in getattr(optimizer, "defaults", {}) else ""
    for step, (images, labels) in enumerate(data.batches(train, 20, 100, seed=number), 1):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images.half()), labels).backward()
        optimizer.step()
        if not all(weight.isfinite().all() for weight in model.parameters()):
            require(
                step > 1,
                "The very first update made weights infinite or NaN, as in the lesson. Does "
                "your optimizer still divide by something that is zero in float16?",
            )
            require(
                False,
                f"The first step went well, but step {step} left weights that are not finite. "
                f"The updates are too large: lower the learning rate{or_eps}.",
            )
    images, labels = test[:500]
    with torch.no_grad():
        return (model.eval()(images.half()).argmax(1) == labels).float().mean().item()
