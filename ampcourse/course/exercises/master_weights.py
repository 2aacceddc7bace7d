"""Checks and hints for lesson 4."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from ampcourse.course.catalog import Exercise
from ampcourse.course.checking import (
    Answer,
    Checks,
    as_number,
    as_tensor,
    close,
    describe,
    expect,
    forbid,
    joined,
    require,
    seeds,
)

CHECKS = Checks()

READ_ONCE = "`parameters` can be read only once, so make a list of it first and use only that."


def _mixed_parameters() -> list[nn.Parameter]:
    """Two float16 parameters and, as a BatchNorm would have, a float32 one. All are 1 to 2."""
    tensors = (torch.rand(3, 4).half(), torch.rand(3).half(), torch.rand(5))
    return [nn.Parameter(tensor + 1) for tensor in tensors]


@CHECKS.add(
    Exercise("lost_updates", "Count the lost updates", points=2, minutes=5),
    "You need no formula for the gap. Do the subtraction and look at what changed.",
    "An update is lost where (weights - updates) == weights, unless it was zero to begin with.",
)
def lost_updates(answer: Answer) -> None:
    for dtype in (torch.float16, torch.bfloat16, torch.float16):
        weights = torch.randn(20, 30).to(dtype)
        updates = (torch.randn(20, 30) * 10 ** (-1 - 4 * torch.rand(20, 30))).to(dtype)
        updates[:3] = 0
        # Below a power of two the gap is narrower, so these arrive only if they are subtracted.
        weights[3], updates[3] = 1, 0.4 * torch.finfo(dtype).eps
        given = weights.clone()
        got = as_number(answer(given, updates.clone()))
        require(torch.equal(given, weights), "Your function changed the weights. Only count.")
        unchanged = int((weights - updates == weights).sum())
        zeros = int((updates == 0).sum())
        lost = unchanged - zeros
        wide = "The subtraction has to be done in the weights' own type, where it rounds."
        problem = f"Of 600 {dtype} updates, {lost} are lost, not {got:g}."
        mistakes = {
            "An update of zero is not lost: it had nothing to change.": unchanged,
            "That is the number of updates that arrived.": 600 - unchanged,
            "Return a count, not a share.": lost / 600,
            "The update is subtracted, not added.": int((weights + updates == weights).sum())
            - zeros,
            wide: int(((weights.float() - updates == weights) & (updates != 0)).sum()),
        }
        otherwise = (
            f"Subtract in {dtype}, without converting, and compare exactly. A threshold only "
            "estimates it, and updates of both signs count."
        )
        expect(got, lost, problem, mistakes, otherwise)


@CHECKS.add(
    Exercise("make_masters", "Make the master copies", points=2, minutes=5),
    "parameter.float() is still tied to the parameter by autograd. detach() cuts that tie.",
    "For a parameter that is float32 already, .float() returns the very same tensor. clone() "
    "always makes a new one.",
    "Chain detach, clone, float and requires_grad_, for each parameter.",
)
def make_masters(answer: Answer) -> None:
    for _ in seeds(2):
        parameters = _mixed_parameters()
        types = [parameter.dtype for parameter in parameters]
        masters = answer(list(parameters))
        require(
            isinstance(masters, list | tuple) and len(masters) == 3,
            f"For 3 parameters the result should be a list of 3, but is {describe(masters)}.",
        )
        require(
            [parameter.dtype for parameter in parameters] == types,
            "The parameters themselves were converted. They have to stay as they are.",
        )
        for parameter, master in zip(parameters, masters, strict=True):
            as_tensor(master, "Each master")
            require(master.dtype == torch.float32, f"A master is {master.dtype}, not float32.")
            require(close(master, parameter), "A master does not start at its parameter's value.")
            require(
                master.is_leaf,
                "A master is not a leaf, so an optimizer would refuse it: it was computed from a "
                "tensor that requires a gradient. Detach first, and set requires_grad last.",
            )
            require(master.requires_grad, "A master should have requires_grad=True.")
            require(
                master.data_ptr() != parameter.data_ptr(),
                "The master of a float32 parameter shares its memory: .float() makes no copy of a "
                "tensor that is float32 already.",
            )


@CHECKS.add(
    Exercise("MasterOptimizer", "An optimizer with masters", points=4, minutes=15),
    "In __init__, keep three things: the parameters as a list, their masters, and "
    "make_optimizer(masters).",
    "step has three parts. Set each master's .grad to its parameter's gradient in float32, or to "
    "None if there is none. Step the inner optimizer. Copy each master into its parameter.",
    "Copy with parameter.copy_(master) under torch.no_grad(), which also rounds. In zero_grad, "
    "set the .grad of the model's parameters to None: those are the ones that backward adds to.",
)
def master_optimizer(answer: Answer) -> None:
    forbid(answer, "MasterWeights")
    _follow_fp32(answer, partial(torch.optim.SGD, lr=0.1), 1e-3, "With SGD and small updates,")
    _follow_fp32(answer, partial(torch.optim.SGD, lr=0.1), 1.0, "With SGD and large updates,")
    _follow_fp32(answer, partial(torch.optim.Adam, lr=0.01), 1e-3, "With Adam,")


def _follow_fp32(
    answer: Answer, make: Callable[..., torch.optim.Optimizer], gradient_size: float, setting: str
) -> None:
    parameters = _mixed_parameters()
    types, start = [parameter.dtype for parameter in parameters], joined(parameters)
    in_fp32 = [parameter.detach().float().clone() for parameter in parameters]
    reference = make(in_fp32)
    made: list[torch.optim.Optimizer] = []

    def make_optimizer(params: list[torch.Tensor]) -> torch.optim.Optimizer:
        params = list(params)
        require(params, f"make_optimizer was given no tensors. {READ_ONCE}")
        made.append(make(params))
        return made[-1]

    # Like model.parameters(), this can be read only once.
    optimizer = answer(iter(parameters), make_optimizer)
    for step in range(40):
        optimizer.zero_grad()
        require(
            all(p.grad is None or not p.grad.any() for p in parameters),
            "After zero_grad the model's parameters still have their gradients, and the next "
            "backward pass would add to them. The inner optimizer knows only the masters.",
        )
        reference.zero_grad()
        # The second parameter is not used in the later steps.
        for index in (0, 1, 2) if step < 20 else (0, 2):
            gradient = (gradient_size * (torch.rand_like(in_fp32[index]) + 0.5)).to(types[index])
            parameters[index].grad, in_fp32[index].grad = gradient, gradient.float().clone()
        optimizer.step()
        reference.step()

        require(
            len(made) == 1,
            "Build the inner optimizer with `make_optimizer`, and only once: a new one forgets its "
            "state.",
        )
        stepped = [master for group in made[0].param_groups for master in group["params"]]
        require(
            all(master.dtype == torch.float32 for master in stepped),
            "The inner optimizer was given float16 tensors. Give it the float32 masters.",
        )
        require(
            [parameter.dtype for parameter in parameters] == types,
            "After a step the model's parameters have another dtype. Copy the masters into them "
            "with copy_, which rounds, instead of replacing their data.",
        )
        require(
            not close(joined(stepped), start),
            "The masters never moved. They need the model's gradients, then the inner step, and "
            f"nothing may overwrite them afterwards. Mind too that {READ_ONCE}",
        )
        expected = joined(master.to(dtype) for master, dtype in zip(in_fp32, types, strict=True))
        if close(joined(parameters), expected, rtol=1e-3):
            require(
                not close(parameters[2], parameters[2].half()),
                "A float32 parameter was rounded to float16. copy_ rounds to each one's own type.",
            )
            continue
        require(
            not close(joined(stepped), joined(in_fp32)),
            "The masters are right, but the model's parameters are not. Copy the masters back.",
        )
        require(
            close(parameters[1], in_fp32[1], rtol=1e-3) or step < 20,
            "An unused parameter went on moving. Its gradient and its master's have to be None: an "
            "old gradient moves it, and with momentum so does a gradient of zero.",
        )
        cause = " Small updates get lost, so the masters are being rounded or made anew each step."
        require(
            False,
            f"{setting} the weights differ from float32 training after {step + 1} steps."
            + (cause if gradient_size < 1 else " Is each gradient used once, and only once?"),
        )


@CHECKS.add(
    Exercise("load_weights", "Load weights that stay loaded", points=2, minutes=5),
    "There are two copies of every weight. Both have to change, and in place, since the model and "
    "the optimizer hold on to these very tensors.",
    "Under torch.no_grad(), use copy_ twice. Fill the master from the saved weight and not from "
    "the parameter, which has lost digits.",
)
def load_weights(answer: Answer) -> None:
    for _ in seeds(2):
        parameters = _mixed_parameters()
        masters = [parameter.detach().float().clone().requires_grad_() for parameter in parameters]
        types, old = [parameter.dtype for parameter in parameters], joined(parameters)
        weights = [torch.randn(parameter.shape) for parameter in parameters]
        exact = joined(weights)
        rounded = joined(weight.to(dtype) for weight, dtype in zip(weights, types, strict=True))
        answer(list(parameters), list(masters), weights)
        expect(
            joined(masters),
            exact,
            "The masters do not hold the saved weights.",
            {
                "They have not changed, so the next step would bring the old weights back. Write "
                "into the tensors themselves, not into the list.": old,
                "They went through float16 and lost digits on the way.": rounded,
            },
        )
        require(
            [parameter.dtype for parameter in parameters] == types,
            "The parameters changed their dtype. copy_ keeps it; assigning to .data does not.",
        )
        stale = "They have not changed, so the next forward pass would use the old weights."
        all_half = {"Some are float32, and need no rounding.": joined(w.half() for w in weights)}
        problem = "The parameters do not hold the saved weights."
        expect(joined(parameters), rounded, problem, {stale: old} | all_half)
        require(
            not {t.data_ptr() for t in (*masters, *parameters)} & {w.data_ptr() for w in weights},
            "A tensor shares its memory with a saved weight, which training would then overwrite.",
        )
