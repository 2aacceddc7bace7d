"""Checks and hints for lesson 7."""

import itertools

import torch
from torch import nn

from ampcourse.course.catalog import Exercise
from ampcourse.course.checking import (
    Answer,
    Checks,
    as_number,
    as_tensor,
    as_tuple,
    close,
    describe,
    expect,
    forbid,
    require,
    seeds,
)

CHECKS = Checks()


@CHECKS.add(
    Exercise("kahan_add", "Kahan summation", points=3, minutes=8),
    "Follow the three steps, one line each. How far the weight really moved is the new weight "
    "minus the old one.",
    "Mind the brackets in the last step: subtract the two weights from each other first. That "
    "difference is exact, while anything added to a weight is rounded.",
)
def kahan_add(answer: Answer) -> None:
    for _ in seeds(2):
        start = (torch.rand(20) + 1).bfloat16()
        weight, compensation, exact = start, torch.zeros_like(start), start.double()
        for step in range(200):
            update = (5e-4 * (torch.rand(20) + 0.5)).bfloat16()
            given = [tensor.clone() for tensor in (weight, compensation, update)]
            results = as_tuple(answer(*given), "weight", "compensation")
            require(
                all(map(torch.equal, given, (weight, compensation, update))),
                "Your function changed its inputs. With +=, the old weight is gone too soon.",
            )
            weight, compensation = (as_tensor(result, "Each result") for result in results)
            require(
                weight.dtype == compensation.dtype == torch.bfloat16,
                "Both results have to be bfloat16. In float32 they would be master weights.",
            )
            exact = exact + update
            if step == 0:
                mistakes = {
                    "It has the wrong sign: it is what is owed minus what arrived.": -update,
                    "It was rounded away. Take the difference of the two weights first.": 0
                    * update,
                }
                problem = (
                    "The first update is too small to arrive, so it should be the compensation."
                )
                expect(compensation, update, problem, mistakes, rtol=0.01)
        expect(
            weight,
            exact,
            "After 200 small updates the weight is not at their total.",
            {"It never moved: what is owed is the update plus the old compensation.": start},
            "Once the weight has moved, what arrived is no longer owed.",
            atol=0.012,
        )


@CHECKS.add(
    Exercise("stochastic_bf16", "Stochastic rounding", points=3, minutes=12),
    "The lower 16 bits say how far x is on its way to the next bf16 value, in 65536ths.",
    "Add a random integer from 0 to 65535 to the bits, with torch.randint_like. It carries into "
    "the upper half with exactly that chance.",
    "Then clear the lower half with `& ~0xFFFF`, view the result as float32, and convert it to "
    "bfloat16, which is exact now.",
)
def stochastic_bf16(answer: Answer) -> None:
    forbid(answer, "round_to")
    for value in (1.001, 1.006, -1.001, 300.5, 1.003 * 2**-70, 1.5, 0.0):
        x = torch.full((100, 200), value)
        given = x.clone()
        result = as_tensor(answer(given))
        require(torch.equal(given, x), "Your function changed x. A view shares its memory.")
        require(
            result.dtype == torch.bfloat16 and result.shape == x.shape,
            f"The result should be bfloat16 with x's shape, but is {describe(result)}."
            + (
                " Random integers are int64 by default: ask for int32."
                if result.shape == (100, 400)
                else ""
            ),
        )
        inner = (x[0, :1].view(torch.int32) & ~0xFFFF).view(torch.float32).item()
        outer = ((x[0, :1].view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32).item()
        outcomes = set(result.unique().tolist())
        require(
            outcomes <= {inner, outer},
            f"{value:g} should become {inner:g} or {outer:g}, but also became "
            f"{min(outcomes - {inner, outer}, default=0):g}. The noise has to be less than one "
            "gap.",
        )
        if inner != outer:
            require(
                len(outcomes) == 2,
                f"20000 copies of {value:g} were all rounded the same way. Each needs its own "
                "random number, spanning a whole gap, and a negative value goes down when its "
                "size goes up.",
            )
            chance, got = (value - inner) / (outer - inner), (result == outer).float().mean().item()
            require(
                close(got, chance, atol=0.015),
                f"{value:g} should go away from zero {chance:.0%} of the time, and yours does "
                f"{got:.0%}. Does the noise span a whole gap? Does the last step round again?",
            )


@CHECKS.add(
    Exercise("activation_bytes", "Count the activations", points=2, minutes=8),
    "Start from the cell above, and let `pack` note each tensor's storage instead of printing.",
    "A dictionary from a storage's data_ptr() to its nbytes() counts each storage once.",
    "Collect the data_ptr() of each parameter's storage too, and leave those out of the sum. "
    "isinstance(tensor, nn.Parameter) would miss the views.",
)
def activation_bytes(answer: Answer) -> None:
    for rows, size in ((8, 4), (50, 4), (8, 2)):
        model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
        with torch.autocast("cpu", torch.bfloat16, enabled=size == 2):
            got = as_number(answer(model, torch.randn(rows, 6)))
        inputs, hidden, weight = rows * 6 * size, rows * 16 * size, 16 * 3 * size
        # Under autocast the saved weight is a 16-bit copy, which is extra memory and counts.
        right = inputs + hidden + (weight if size == 2 else 0)
        expect(
            got,
            right,
            f"For {rows} rows{' under autocast' if size == 2 else ''}, Linear(6, 16), ReLU and "
            f"Linear(16, 3) keep {right} bytes, and you count {got:g}.",
            {
                "ReLU's output is saved twice, but it is one storage.": right + hidden,
                "A view of a weight is counted. Compare storages, not tensors.": right + weight,
                "That is every saved tensor, shared ones and weights too.": right + hidden + weight,
                "That is the number of elements, not of bytes.": right / size,
                "The first layer saves its input, and that counts too.": right - inputs,
                "Nothing was saved. Is the pass inside the hooks, with gradients on?": 0,
            },
        )
    rows_of_one_table = torch.randn(100, 6)[10:18]
    expect(
        as_number(answer(_BothEnds(6, 3), rows_of_one_table)),
        2400,
        "Two slices of one 100 x 6 tensor keep its whole storage alive, once: 2400 bytes. Take "
        "both "
        "the address and the size from the storage, and not from the tensor.",
    )


class _BothEnds(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input[:2]) + super().forward(input[-2:])


@CHECKS.add(
    Exercise("choose_recipe", "Choose a recipe", points=2, minutes=5),
    "Choose the compute type first. The other two answers follow from it.",
    "fp16 ends at 65504. Only one of the three types has a range too narrow for gradients.",
    "For the third answer, suppose that the weights are stored in the compute type too, and not "
    "kept in fp32 as under autocast. Compare relative_update with that type's eps.",
)
def choose_recipe(answer: Answer) -> None:
    for case in itertools.product((True, False), (30.0, 6e4, 7e4), (0.02, 6e-3, 3e-3, 7e-4, 1e-9)):
        has_bf16, largest, update = case
        dtype, scales, helps = as_tuple(answer(*case), "dtype", "scaling", "help")
        right, why = torch.float16, "bf16 is not fast here, and the activations fit into fp16"
        if has_bf16:
            right, why = torch.bfloat16, "bf16 is fast here, and has the range for any activation"
        elif largest > 65504:
            right, why = torch.float32, "bf16 is not fast here, and the activations overflow fp16"
        call, gap = f"choose_recipe{case}", torch.finfo(right).eps
        require(dtype == right, f"{call} should compute in {right}: {why}.")
        require(
            scales == (right == torch.float16),
            f"{call} is wrong about loss scaling. Gradients underflow in fp16, and only there.",
        )
        require(
            helps == (update < gap),
            f"{call} is wrong about the updates. Suppose that the weights are stored in {right} "
            f"too, and compare {update:g} with that type's gap, {gap:.2g}.",
        )
