"""Checks and hints for lesson 18."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from ampcourse.course.catalog import Exercise
from ampcourse.course.checking import (
    Answer,
    Checks,
    as_tensor,
    as_tuple,
    close,
    describe,
    expect,
    forbid,
    require,
    seeds,
)

CHECKS = Checks(also_on_a_gpu=True)

_SMALLEST_ENCODED = 4096
_LEARNING_RATE = 0.01
# Another order of the same operations now and then tips a value over to the next entry of a code.
_UPDATE_TOLERANCE = 0.003


@CHECKS.add(
    Exercise("second_moment_bf16", "A second moment that decays", points=2, minutes=8),
    "In bf16, 0.999 * v is already v again. Convert both tensors with .float() before you compute.",
    "Round the fp32 result stochastically. It is then still an fp32 tensor, and .bfloat16() "
    "converts it without any further change.",
)
def second_moment_bf16(answer: Answer) -> None:
    cases = ((1.5, 0.0, 0.999), (3e-12, 0.0, 0.999), (1.0, -1.5, 0.999), (0.01, 1.0625, 0.95))
    for old, size, beta2 in cases:
        v, gradient = (torch.full((200, 200), value).bfloat16() for value in (old, size))
        given = v.clone(), gradient.clone()
        result = as_tensor(answer(*given, beta2))
        require(all(map(torch.equal, given, (v, gradient))), "Your function changed its inputs.")
        require(
            result.dtype == torch.bfloat16 and result.shape == v.shape,
            f"The result should be bfloat16 with v's shape, but is {describe(result)}. A wider "
            "type would save no memory.",
        )
        old = v[0, 0].item()
        exact = beta2 * old + (1 - beta2) * size**2
        gap = 2.0 ** (math.floor(math.log2(exact)) - 7)
        got = result.double().mean().item()
        problem = (
            f"With v = {old:.5g}, a gradient of {size:g} and beta2 = {beta2}, the mean result "
            f"should be {exact:.5g}, and yours is {got:.5g}."
        )
        mistakes = {
            "v is stuck. Compute in fp32, where the change survives, and then round "
            "stochastically.": old,
            "The gradient has to be squared.": beta2 * old + (1 - beta2) * size,
            "The square has to be multiplied by 1 - beta2.": beta2 * old + size**2,
            "Use the beta2 that you are given.": 0.999 * old + 0.001 * size**2,
        }
        advice = "Is all arithmetic in fp32, and does each element get its own random rounding?"
        expect(got, exact, problem, mistakes, advice, rtol=0, atol=0.02 * gap)
        require(
            (result.double() - exact).abs().max() < gap,
            "The mean is right, but each result should be one of the exact value's two bf16 "
            "neighbours. Yours has more noise than that.",
        )
        require(
            not torch.equal(result, answer(*given, beta2)),
            "Two calls roll the same dice, so a value that is stuck once stays stuck. Do not set "
            "a seed inside the function.",
        )


def _code(smallest: float, signed: bool) -> torch.Tensor:
    positive = (smallest ** torch.linspace(1, 0, 127 if signed else 256).double()).float()
    return torch.cat([-positive.flip(0), torch.zeros(1), positive]) if signed else positive


@CHECKS.add(
    Exercise("nonlinear_code", "A non-linear code", points=2, minutes=8),
    "Equal ratios between the entries mean equal gaps between their logarithms.",
    "torch.logspace(a, b, count) runs from 10**a to 10**b. You need math.log10(smallest) for a.",
    "For the signed code, join three pieces with torch.cat. The negative piece has to start at "
    "-1, so reverse it with .flip(0).",
)
def nonlinear_code(answer: Answer) -> None:
    forbid(answer, "create_dynamic_map")
    for smallest, signed in ((1e-7, False), (1e-4, True), (0.003, False), (2e-6, True)):
        call, right = f"nonlinear_code({smallest:g}, signed={signed})", _code(smallest, signed)
        code = as_tensor(answer(smallest, signed))
        require(
            code.dtype == torch.float32 and code.shape == right.shape,
            f"{call} should be a float32 tensor of {len(right)} entries, but is {describe(code)}.",
        )
        require(
            (code.diff() > 0).all(),
            f"{call} is not sorted from low to high, or has an entry twice. Mind that negating "
            "the entries reverses their order.",
        )
        positive = code[code > 0]
        if signed:
            require(
                code[127] == 0 and close(code, -code.flip(0), rtol=1e-4),
                f"{call} should have zero in the middle, and the negative of each positive entry.",
            )
        else:
            require(
                len(positive) == 256,
                f"{call} should have only positive entries. Adam divides by v, so not even zero.",
            )
        expect(
            positive[[0, -1]],
            (smallest, 1),
            f"The positive entries of {call} should run from {smallest:g} to 1, and yours run from "
            f"{positive[0]:.3g} to {positive[-1]:.3g}.",
            {"torch.logspace takes logarithms to base 10.": (10 ** math.log(smallest), 1)},
            rtol=1e-4,
        )
        expect(
            positive,
            right[right > 0],
            f"In {call}, each positive entry should be the same multiple of the one before.",
            {
                "Yours have equal gaps, which makes a linear code.": torch.linspace(
                    smallest, 1, len(positive)
                )
            },
            rtol=1e-4,
        )


@dataclass(frozen=True)
class _Codec:
    """The codec that the checks compare with, and hand to the learner's optimizer."""

    code: torch.Tensor
    block_size: int = 256

    def spread(self, amaxes: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        return amaxes[torch.arange(like.numel()) // self.block_size].view(like.shape)

    def encode(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        amaxes = torch.stack([block.abs().max() for block in x.flatten().split(self.block_size)])
        fractions = (x / self.spread(amaxes, x)).nan_to_num().contiguous()
        borders = (self.code[:-1] + self.code[1:]) / 2
        return torch.bucketize(fractions, borders).to(torch.uint8), amaxes

    def decode(self, indices: torch.Tensor, amaxes: torch.Tensor) -> torch.Tensor:
        return self.code[indices.long()] * self.spread(amaxes, indices)

    def rounded(self, x: torch.Tensor) -> torch.Tensor:
        return self.decode(*self.encode(x))


@CHECKS.add(
    Exercise("BlockCodec", "Codes in blocks", points=3, minutes=12),
    "`in_blocks` shows how to pad a tensor, cut it into blocks and divide by the amaxes. Cut the "
    "padding off again before you give the indices the shape of x.",
    "The nearest entry changes halfway between two neighbours. So the borders for torch.bucketize "
    "are the means of code[:-1] and code[1:].",
    "To decode, code[indices.long()] gives the fractions, and amaxes.repeat_interleave(block_size) "
    "gives an amax for each value, with some to spare at the end.",
)
def block_codec(answer: Answer) -> None:
    forbid(answer, "quantise", "quantize_blockwise", "dequantize_blockwise")
    uneven = torch.tensor([-1, -0.3, -0.01, 0, 0.2, 0.25, 1])
    for code, size in ((_code(1e-4, True), 256), (_code(1e-7, False), 64), (uneven, 8)):
        codec, reference = answer(code.clone(), size), _Codec(code, size)
        stored = []
        for shape in ((4, size), (3, 5, 37), (5,)):
            x = torch.randn(shape) * 10 ** (-3 * torch.rand(shape))
            x = x if code[0] < 0 else x**2 * 1e-16
            x.view(-1)[size : 2 * size] = 0
            indices, amaxes = _encoded_by(codec.encode, reference, x)
            right = reference.decode(indices, amaxes)
            values = as_tensor(codec.decode(indices, amaxes), "The result of decode")
            require(
                values.dtype == torch.float32 and values.shape == indices.shape,
                f"decode should return float32 in the shape of the indices, "
                f"{tuple(indices.shape)}, but returns {describe(values)}.",
            )
            in_turn = amaxes.repeat(size)[: indices.numel()].view(indices.shape)
            fractions = code[indices.long()]
            mistakes = {
                "They were never multiplied by the amaxes.": fractions,
                "The amaxes take turns, where each should cover a whole block. Compare repeat "
                "with repeat_interleave.": fractions * in_turn,
            }
            advice = "Each is its entry of the code times the amax of its block."
            expect(values, right, "decode gives the wrong values.", mistakes, advice, rtol=1e-5)
            stored.append((indices, amaxes, right))
        require(
            all(_still_decodes(codec.decode, *kept) for kept in stored),
            "decode works only for the tensor that was encoded last. Keep nothing about x in self: "
            "the indices have its shape.",
        )


def _still_decodes(
    decode: Answer, indices: torch.Tensor, amaxes: torch.Tensor, right: torch.Tensor
) -> bool:
    try:
        return close(decode(indices, amaxes), right, rtol=1e-5)
    except (RuntimeError, IndexError):
        return False


def _encoded_by(
    encode: Answer, reference: _Codec, x: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    given = x.clone()
    results = as_tuple(encode(given), "indices", "amaxes")
    indices, amaxes = (as_tensor(result, "Each result of encode") for result in results)
    require(torch.equal(given, x), "encode changed x. A flattened tensor shares its memory.")
    require(
        indices.dtype == torch.uint8 and indices.shape == x.shape,
        f"The indices should be uint8, one byte each, in the shape {tuple(x.shape)}. Yours are "
        f"{describe(indices)}.",
    )
    right_indices, right_amaxes = reference.encode(x)
    require(
        amaxes.dtype == torch.float32 and amaxes.shape == right_amaxes.shape,
        f"For {x.numel()} values in blocks of {reference.block_size}, the amaxes should be float32 "
        f"of shape {tuple(right_amaxes.shape)}, but are {describe(amaxes)}.",
    )
    largest = torch.stack([block.max() for block in x.flatten().split(reference.block_size)])
    mistakes = {
        "An amax is the largest magnitude, which may be that of a negative value.": largest,
        "That of a block of zeros is 0.": right_amaxes.where(right_amaxes > 0, 1),
    }
    advice = "Each is the largest magnitude in its block of the flattened tensor."
    expect(amaxes, right_amaxes, "The amaxes are wrong.", mistakes, advice, atol=1e-25)

    code, scales = reference.code, reference.spread(right_amaxes, x)
    require(
        int(indices.max()) < len(code),
        f"The code has {len(code)} entries, so there is no index {int(indices.max())}.",
    )
    # Any index will do in a block of zeros, and either neighbour for a value halfway between two.
    distance = (reference.decode(indices, right_amaxes) - x).abs()
    least = (reference.decode(right_indices, right_amaxes) - x).abs()
    missed = distance > least + 1e-5 * x.abs()
    if missed.any():
        fraction, chosen = (x / scales)[missed][0], code[indices.long()][missed][0]
        off_by = (indices.long() - right_indices.long())[missed]
        advice = "Divide each block by its amax first."
        if right_amaxes.max() < 1e-12:  # tensors of an ordinary size have passed by now
            advice = (
                f"That amax is only {scales[missed][0]:.1g}, so an eps or a clamp distorts it. "
                "Treat only an amax of exactly 0 differently."
            )
        elif off_by.abs().max() == 1:
            advice = "The borders lie halfway between the entries, and not at the entries."
        require(
            False,
            f"A value that is {fraction:.4g} times its amax gets the entry {chosen:.4g}, but the "
            f"nearest is {code[right_indices.long()][missed][0]:.4g}. {advice}",
        )
    return indices, amaxes


def _total_update(
    gradients: list[torch.Tensor | None],
    codecs: tuple[_Codec, _Codec] | None,
    *,
    corrects: bool = True,
    remembers: bool = True,
    rounds_first: bool = False,
    counts_skipped: bool = False,
) -> torch.Tensor:
    """How far 8-bit Adam moves one tensor. The options are the mistakes that the check knows."""
    total = m = v = torch.zeros(())
    steps = 0
    for gradient in gradients:
        steps += gradient is not None or counts_skipped
        if gradient is None:
            continue
        new_m, new_v = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2
        if remembers:
            m, v = (
                (codecs[0].rounded(new_m), codecs[1].rounded(new_v)) if codecs else (new_m, new_v)
            )
        if rounds_first:
            new_m, new_v = m, v
        if corrects:
            new_m, new_v = new_m / (1 - 0.9**steps), new_v / (1 - 0.999**steps)
        total = total - _LEARNING_RATE * new_m / (new_v.sqrt() + 1e-8)
    return total


def _tensors_in(value: object, seen: set[int]) -> Iterator[torch.Tensor]:
    """All tensors that `value` holds, apart from the model's weights and the check's codes."""
    if id(value) in seen or isinstance(value, nn.Parameter | _Codec) or callable(value):
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _tensors_in(part, seen)
    else:
        parts = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for part in parts.values():
            yield from _tensors_in(part, seen)


@CHECKS.add(
    Exercise("SmallAdam", "8-bit Adam", points=4, minutes=15),
    "Start from RoundedAdam's step. For each weight, self.state has to hold three things: its "
    "count of steps, m and v. A weight that is not in there yet starts with zeros.",
    "For a large tensor, keep the pair that codec.encode(m) returns. In the next step, "
    "codec.decode(*pair) gives you m again.",
    "The order is: skip if there is no gradient, decode, count the step, mix in the gradient, "
    "update the weight, encode. Store the moments without their correction.",
)
def small_adam(answer: Answer) -> None:
    forbid(answer, "Adam", "AdamW", "Adam8bit", "AdamW8bit")
    codecs = _Codec(_code(1e-4, signed=True)), _Codec(_code(1e-7, signed=False))
    # Each tensor's shape, and the steps in which it has no gradient.
    tensors = (((64, 64), ()), ((50, 90), (0, 2)), ((4095,), ()))
    for _ in seeds(2):
        weights = [nn.Parameter(0.1 * torch.randn(shape)) for shape, _ in tensors]
        histories = []
        for shape, skipped in tensors:
            sizes = 10 ** (-2 - 2 * torch.rand(shape))
            sizes[:8] = 0
            histories.append(
                [None if n in skipped else sizes * torch.randn(shape) for n in range(6)]
            )
        optimizer = answer(iter(weights), _LEARNING_RATE, *codecs)
        paths = [[weight.detach().clone()] for weight in weights]
        for gradients in zip(*histories, strict=True):
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = None if gradient is None else gradient.clone()
            optimizer.step()
            for weight, path in zip(weights, paths, strict=True):
                path.append(weight.detach().clone())

        require(
            not torch.equal(weights[0], paths[0][0]),
            "The weights never moved. Change them in place, as with `weight -= ...`.",
        )
        require(
            not torch.equal(paths[2][1], paths[2][0]),
            "A tensor that has a gradient did not move. Is the whole update inside the loop, and "
            "does the loop `continue` after a tensor whose grad is None?",
        )
        small, large = weights[2].numel(), weights[0].numel() + weights[1].numel()
        kept = sum(tensor.nbytes for tensor in _tensors_in(optimizer, set()))
        require(
            kept < 8 * small + 2.5 * large,
            f"Between steps you keep {kept:,} bytes, where about {8 * small + 2 * large:,} are "
            f"enough. For a tensor of {_SMALLEST_ENCODED:,} values or more, keep only what encode "
            "returns.",
        )
        for path, history in zip(paths, histories, strict=True):
            _compare_updates(path, history, codecs)


def _compare_updates(
    path: list[torch.Tensor], history: list[torch.Tensor | None], codecs: tuple[_Codec, _Codec]
) -> None:
    """Require that a tensor has moved as 8-bit Adam would move it.

    `path` is the tensor at the start and after each step, and `history` its gradients.
    """

    def is_near(update: torch.Tensor, step: int = -1) -> bool:
        return bool((path[step] - path[0] - update).norm() < _UPDATE_TOLERANCE * update.norm())

    moved = path[-1] - path[0]
    used = codecs if moved.numel() >= _SMALLEST_ENCODED else None
    right = _total_update(history, used)
    if is_near(right):
        return
    require(
        moved.isfinite().all(),
        "Some weights became inf or NaN. Is eps in the denominator, and does the count start at 1?",
    )
    mistakes = {
        "It went uphill: the update is subtracted.": -right,
        "The moments were not corrected for their start at zero.": _total_update(
            history, used, corrects=False
        ),
        "The moments start from zero in every step. Store the new ones.": _total_update(
            history, used, remembers=False
        ),
        "The update used the rounded moments. Encode them after it.": _total_update(
            history, used, rounds_first=True
        ),
        "A step in which it had no gradient was counted.": _total_update(
            history, used, counts_skipped=True
        ),
        "m went through v's codec, which has no negative values.": _total_update(
            history, used and (codecs[1], codecs[1])
        ),
        "v went through m's codec, whose range is too narrow for it.": _total_update(
            history, used and (codecs[0], codecs[0])
        ),
        f"Only tensors of {_SMALLEST_ENCODED:,} values or more are encoded.": _total_update(
            history, None if used else codecs
        ),
    }
    advice = "Compare your formulas with RoundedAdam's."
    if is_near(_total_update(history[:1], used), step=1):
        advice = (
            "Its first step is right, so look at what carries over. Each tensor keeps its own "
            "count of steps, and m and v without their correction, each in its own codec. They "
            "decay by 0.9 and 0.999."
        )
    reason = next((words for words, update in mistakes.items() if is_near(update)), advice)
    require(False, f"A tensor of {moved.numel():,} values ends in the wrong place. {reason}")
