"""Checks and hints for lesson 5."""

import math
from typing import Any

import torch
from torch import nn

from ampcourse.course.catalog import Exercise
from ampcourse.course.checking import (
    Answer,
    Checks,
    as_flag,
    as_number,
    as_tuple,
    close,
    expect,
    forbid,
    joined,
    require,
    seeds,
)

CHECKS = Checks()


@CHECKS.add(
    Exercise("gradient_fates", "What is lost at each end", points=2, minutes=5),
    "Multiply in float32, then convert with .half(), and look at what came out.",
    "Leave out the gradients that were zero from the start: gradients[gradients != 0].",
    "The mean of a boolean tensor, converted to float, is the share of its True elements.",
)
def gradient_fates(answer: Answer) -> None:
    forbid(answer, "range_stats")
    for scale in (1.0, 2.0**10, 2.0**20):
        gradients = torch.randn(40, 50).sign() * 2 ** (70 * torch.rand(40, 50) - 50)
        gradients[:10] = 0
        given = gradients.clone()
        results = as_tuple(answer(given, scale), "lost", "overflowed")
        require(torch.equal(given, gradients), "Your function changed the gradients. Only count.")
        lost, overflowed = (as_number(result, "Each share") for result in results)
        nonzero = gradients[10:]
        scaled = (nonzero * scale).abs()
        vanish, overflow = int((scaled.half() == 0).sum()), int(scaled.half().isinf().sum())
        count = nonzero.numel()
        too_late = "Scale first and convert afterwards: a zero stays zero at any scale."
        expect(
            lost,
            vanish / count,
            f"At scale {scale:g} the lost share should be {vanish / count:.4f}, and yours is "
            f"{lost:.4f}.",
            {
                "Return shares from 0 to 1, not counts.": vanish,
                "Return shares from 0 to 1, not percentages.": 100 * vanish / count,
                "Gradients that were zero already are not lost.": (vanish + 500) / 2000,
                "Gradients that were zero already do not count as lost.": (vanish + 500) / count,
                "Divide by the number of non-zero gradients.": vanish / 2000,
                "Subnormals are not lost: they are not zero.": (scaled < 2**-14).sum() / count,
                "A value above half the smallest subnormal rounds up to it.": (
                    (scaled < 2**-24).sum() / count
                ),
                too_late: (nonzero.half() == 0).sum() / count,
                "Return (lost, overflowed), in that order.": overflow / count,
            },
            "Count every gradient that is not zero in float32, the negative ones too.",
            rtol=1e-4,
        )
        expect(
            overflowed,
            overflow / count,
            f"At scale {scale:g} the overflowed share should be {overflow / count:.4f}, and "
            f"yours is {overflowed:.4f}.",
            {"Negative gradients overflow too.": (nonzero * scale).half().isposinf().sum() / count},
            atol=1.5 / count,
        )


@CHECKS.add(
    Exercise("scaled_backward", "A backward pass with a scale", points=2, minutes=6),
    "Two steps: a backward pass from the scaled loss, then a loop over the parameters.",
    "Divide each .grad by the scale in place. A parameter that the loss does not use has None.",
)
def scaled_backward(answer: Answer) -> None:
    forbid(answer, "GradScaler")
    for scale, size in ((65536.0, 1e-8), (2.0**40, 1e-15), (64.0, 10.0)):
        layer, unused = nn.Linear(6, 3), nn.Parameter(torch.ones(2))
        inputs = torch.rand(4, 6) + 1
        exact = joined(torch.autograd.grad(layer(inputs).sum() * size, list(layer.parameters())))
        with torch.autocast("cpu", torch.float16):
            loss = layer(inputs).float().sum() * size
        logged = loss.item()
        answer(loss, [layer.weight, unused, layer.bias], scale)
        require(loss.item() == logged, "`loss *= scale` changes the loss that the caller will log.")
        gradients = [parameter.grad for parameter in layer.parameters()]
        require(
            all(gradient is not None for gradient in gradients),
            "The parameters have no gradients. Call backward on the scaled loss.",
        )
        expect(
            joined(gradient for gradient in gradients if gradient is not None),
            exact,
            "The gradients are not the true ones.",
            {
                f"They are {scale:.0f} times too large: they were never unscaled.": exact * scale,
                "They are all zero: multiply the loss by `scale` before the backward pass.": 0
                * exact,
                f"They are {scale:.0f} times too small: they were unscaled twice.": exact / scale,
                "They were multiplied by the scale again, not divided.": exact * scale**2,
                "Divide by the `scale` that is passed in.": exact * scale / 65536,
            },
            "Unscale all of them, also those after an unused parameter, and do it in float32.",
            rtol=5e-3,
        )


@CHECKS.add(
    Exercise("largest_safe_scale", "How far can you go?", points=1, minutes=5),
    "Only one gradient matters: the one with the largest magnitude.",
    "65504 divided by that magnitude is the limit. Round its base-2 logarithm down with "
    "math.floor, and raise 2 to that power.",
)
def largest_safe_scale(answer: Answer) -> None:
    for extreme in (0.011, 3e-7, -0.7, 1.0, 65504 / 1024, 65510 / 1024, 1e6):
        gradients = abs(extreme) * torch.rand(5, 8) / 10
        gradients[3, 2] = extreme
        got = as_number(answer(gradients))
        gave = f"For gradients whose extreme is {extreme:g} you return {got:g}"
        require(got > 0 and math.frexp(got)[0] == 0.5, f"{gave}, which is not a power of two.")
        advice = "Go down to the next power of two, which may be less than 1."
        if extreme < 0:
            advice = "Negative gradients overflow too."
        elif got * extreme <= 65536:
            advice = "float16 ends at 65504, just short of 65536."
        scaled = got * abs(extreme)
        require(scaled <= 65504, f"{gave}, which takes it to {scaled:g}, beyond 65504. {advice}")
        require(2 * scaled > 65504, f"{gave}, but twice that would still be safe.")


def _optimizer_with_momentum() -> tuple[list[nn.Parameter], torch.optim.Optimizer]:
    """Two groups. The last parameter never gets a gradient."""
    parameters = [nn.Parameter(torch.randn(4)) for _ in range(4)]
    groups = [{"params": parameters[:2]}, {"params": parameters[2:]}]
    return parameters, torch.optim.SGD(groups, lr=0.1, momentum=0.9)


@CHECKS.add(
    Exercise("step_if_finite", "Skip a bad step", points=2, minutes=5),
    'The parameters are in group["params"], for each group in optimizer.param_groups.',
    "Look at every gradient that is not None before you do anything. Call optimizer.step() only "
    "if all their elements are finite.",
)
def step_if_finite(answer: Answer) -> None:
    forbid(answer, "GradScaler")
    cases = (
        (0, 1.0, "All gradients were finite"),
        (0, math.nan, "One gradient held a NaN"),
        (0, math.inf, "One gradient held an inf, which is as bad as a NaN"),
        (1, -math.inf, "The second parameter's gradient held minus infinity"),
        (2, math.inf, "A gradient in the optimizer's second parameter group held an inf"),
        (0, 3e38, "All gradients were finite, and only their sum or norm would overflow"),
        (1, 0.5, "All gradients were finite again"),
    )
    for _ in seeds(2):
        parameters, optimizer = _optimizer_with_momentum()
        steps: list[object] = []
        optimizer.register_step_post_hook(lambda *_, steps=steps: steps.append(None))
        for index, value, situation in cases:
            gradients = torch.randn(3, 4)
            gradients[index, 1:3] = value
            for parameter, gradient in zip(parameters, gradients, strict=False):
                parameter.grad = gradient
            steps.clear()
            result = answer(optimizer)
            finite = math.isfinite(value)
            if steps and not finite:
                cleaned = joined(p.grad for p in parameters if p.grad is not None).isfinite().all()
                why = " Even with cleaned gradients, momentum moves the weights." if cleaned else ""
                require(False, f"{situation}, and you took the step.{why}")
            require(len(steps) == finite, f"{situation}, and you took {len(steps)} steps, not 1.")
            require(
                finite or all(parameter.grad is not None for parameter in parameters[:3]),
                f"{situation}, and you cleared the gradients. Leave that to the training loop.",
            )
            require(as_flag(result) == finite, f"{situation}, so the result should be {finite}.")


@CHECKS.add(
    Exercise("DynamicScaler", "A scale that finds itself", points=3, minutes=14),
    "Besides the four settings you need one counter: the good steps in a row since the scale "
    "last changed.",
    "In step, first divide the gradients by the scale that backward used, then decide whether to "
    "step, and change the scale last.",
    "On overflow, multiply the scale by backoff_factor and reset the counter. Otherwise add one "
    "to it, and when it reaches growth_interval, multiply by growth_factor and reset it too.",
)
def dynamic_scaler(answer: Answer) -> None:
    forbid(answer, "GradScaler")
    # A dot is a good step. At an x a gradient is infinite, and at an n it is NaN.
    for history, settings in (
        (".......x..x....nx......", (1024.0, 2.0, 0.5, 3)),
        ("..x.....n.x....", (0.5, 4.0, 0.25, 2)),
    ):
        _follow_grad_scaler(answer(*settings), history, *settings)


def _follow_grad_scaler(
    scaler: Any, history: str, initial: float, growth: float, backoff: float, interval: int
) -> None:
    reference = torch.amp.GradScaler("cpu", initial, growth, backoff, interval)
    parameters, optimizer = _optimizer_with_momentum()
    twins, twin_optimizer = _optimizer_with_momentum()
    for twin, parameter in zip(twins, parameters, strict=True):
        twin.data.copy_(parameter.data)
    expect(as_number(scaler.scale, "`scale`"), initial, "`scale` should start at init_scale.")

    for count, event in enumerate(history, start=1):
        slopes = torch.randn(3, 4)
        slopes[2 if count > 10 else 0, 1] = {".": 1.0, "x": math.inf, "n": math.nan}[event]
        before, old_scale = joined(parameters), reference.get_scale()
        optimizer.zero_grad()
        twin_optimizer.zero_grad()
        loss = (torch.stack(list(parameters[:3])) * slopes).sum()
        logged = loss.item()
        scaler.backward(loss)
        require(close(loss, logged), "`loss *= scale` changes the loss that the caller will log.")
        reference.scale((torch.stack(list(twins[:3])) * slopes).sum()).backward()
        require(
            parameters[1].grad is not None and close(parameters[1].grad, slopes[1] * old_scale),
            "After backward the gradients should be `scale` times the true ones. Unscale in step.",
        )
        stepped = scaler.step(optimizer)
        reference.step(twin_optimizer)
        reference.update()

        new_scale = reference.get_scale()
        if event != ".":
            require(
                close(joined(parameters), before),
                f"A gradient was {'inf' if event == 'x' else 'NaN'}, and the weights changed. Look "
                "at every gradient of every group, and skip the whole step.",
            )
        elif not close(joined(parameters), joined(twins), rtol=1e-5, atol=1e-6):
            cause = "Unscale with the scale that backward used, and change it afterwards."
            if count == 1:
                cause = _explain_step(
                    joined(parameters) - before, joined(twins) - before, old_scale
                )
            require(False, f"After step {count} the weights differ from GradScaler's. {cause}")
        require(
            as_flag(stepped) == (event == "."),
            "step should return True when it stepped, and False when it skipped.",
        )

        got = as_number(scaler.scale, "`scale`")
        if event != ".":
            rule = "An overflow multiplies the scale by backoff_factor."
        elif new_scale != old_scale:
            rule = "The good step that completes growth_interval multiplies it by growth_factor."
            rule += " So does each further run of that many." if count > interval else ""
        elif set(history[:count]) != {"."}:
            rule = "An overflow also restarts the count of good steps."
        elif count > interval:
            rule = "Growing restarts the count of good steps."
        else:
            rule = "It stays the same until growth_interval good steps are complete."
        events = ", ".join("good" if past == "." else "overflow" for past in history[:count])
        expect(
            got,
            new_scale,
            f"DynamicScaler({initial:g}, {growth:g}, {backoff:g}, {interval}) after the steps "
            f"[{events}] should have the scale {new_scale:g}, not {got:g}. {rule}",
        )


def _explain_step(moved: torch.Tensor, right: torch.Tensor, scale: float) -> str:
    causes = {
        0.0: "They did not move. Call optimizer.step(), and unscale only once.",
        1 / scale: f"Your gradients are {scale:g} times too small: they were unscaled twice.",
        scale: f"Your gradients are {scale:g} times too large: they were never unscaled.",
        scale**2: "The gradients were multiplied by the scale again, not divided.",
        2.9: "The optimizer stepped twice. step_if_finite takes the step itself.",  # 2 + momentum
    }
    for factor, cause in causes.items():
        if close(moved, factor * right, rtol=1e-2, atol=1e-6):
            return cause
    return "Unscale every gradient of every parameter group."
