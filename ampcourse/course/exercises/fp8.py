"""Checks and hints for lesson 11."""

import itertools
from typing import Any

import torch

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
    recording_saved_tensors,
    require,
    seeds,
)

CHECKS = Checks()
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_BLOCK = 32


def _stored_and_scale(
    answer: Answer, x: torch.Tensor, dtype: torch.dtype, *more: torch.dtype
) -> tuple[torch.Tensor, Any]:
    """Call a quantiser, and return its stored values in float32 beside its scale."""
    given = x.clone()
    stored, scale = as_tuple(answer(given, *more), "stored", "scale")
    require(torch.equal(given, x), "Your code changed x, which the caller still needs.")
    require(
        as_tensor(stored, "The first result").dtype == dtype and stored.shape == x.shape,
        f"The stored tensor should be {dtype} of shape {tuple(x.shape)}, but is "
        f"{describe(stored)}.",
    )
    return stored.float(), scale


def _is_rounding_of(stored: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether `stored` is `exact` rounded to `dtype`. A value next to a tie may go either way."""
    largest = torch.finfo(dtype).max
    exact = exact.clamp(-largest, largest)
    least_error = (exact.to(dtype).float() - exact).abs()
    return bool(((stored - exact).abs() <= least_error + 1e-5 * exact.abs()).all())


@CHECKS.add(
    Exercise("quantise", "A quantiser with a scale", points=2, minutes=6),
    "The scale is torch.finfo(dtype).max divided by the amax. Multiply by it, then convert with "
    ".to(dtype).",
    "Begin with x.float(). A scale for small gradients is far too large for fp16.",
    "An amax of zero would give an infinite scale, and 0 * inf is NaN. Treat that case apart, "
    "with an `if` or with torch.where.",
)
def quantise(answer: Answer) -> None:
    kinds = ((torch.float32, 1e3), (torch.float32, 1e-15), (torch.half, 1e-4), (torch.bfloat16, 1))
    for (given_as, size), dtype in itertools.product(kinds, (E4M3, E5M2)):
        x = size * torch.randn(6, 20)
        x[2, 3] = -7.3 * size
        x = -x.abs() if size == 1e3 and dtype == E5M2 else x
        x, largest = x.to(given_as), torch.finfo(dtype).max
        amax = x.abs().max().item()
        stored, scale = _stored_and_scale(answer, x, dtype, dtype)
        scale = as_number(scale, "The scale of a whole tensor")
        in_fp32 = f"x is {given_as} here. Convert it to float32 before any arithmetic."
        expect(
            scale,
            largest / amax,
            f"For an amax of {amax:.3g} and {dtype}, the scale should be {largest / amax:.6g}, "
            f"not {scale:.6g}.",
            {
                "That is its inverse. Ours is the number that x is multiplied by.": amax / largest,
                "The largest magnitude belongs to a negative element.": largest / x.max().item(),
                "That is E4M3's scale. Ask torch.finfo(dtype) for the limit.": 448 / amax,
                "An epsilon changes the scale of a small tensor.": largest / (amax + 1e-8),
                "A floor under the amax changes the scale of a small tensor.": largest
                / max(amax, 1e-12),
            },
            in_fp32 if given_as != torch.float32 else "Divide the type's largest value by it.",
            rtol=1e-5,
        )
        require(
            _is_rounding_of(stored, x.float() * scale, dtype),
            "The scale is right, but the stored values are not x times the scale, rounded once. "
            + (in_fp32 if given_as != torch.float32 else "Multiply first, and then convert."),
        )
    stored, scale = _stored_and_scale(answer, torch.zeros(3, 4), E5M2, E5M2)
    require(
        as_number(scale) == 1 and not stored.any(),
        f"A tensor of zeros should get the scale 1 and stay zero. Its scale is {float(scale):g}.",
    )


def _to_fp8(x: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    scale = torch.finfo(dtype).max / x.detach().abs().max()
    return (x.detach() * scale).to(dtype), scale


def _restored(x: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    stored, scale = _to_fp8(x, dtype)
    return stored.float() / scale, scale


def _expect_product(
    actual: Any, what: str, left: torch.Tensor, left_type: torch.dtype, right: torch.Tensor
) -> None:
    """Require left @ right, with `left` rounded to `left_type` and `right` to E4M3."""
    (a, a_scale), (b, b_scale) = _restored(left, left_type), _restored(right, E4M3)
    product, other_type = a @ b, E5M2 if left_type == E4M3 else E4M3
    formats = "Inputs and weights go into E4M3, and the arriving gradient into E5M2."
    unrounded = "Both factors have to go through fp8, and"
    mistakes = {
        "The scales are still in it. Divide by both.": product * a_scale * b_scale,
        "The first factor's scale is still in it.": product * a_scale,
        "The second factor's scale is still in it.": product * b_scale,
        "It was multiplied by the scales instead of divided.": product * (a_scale * b_scale) ** 2,
        f"{unrounded} neither did.": left @ right,
        f"{unrounded} the first did not.": left @ b,
        f"{unrounded} the second did not.": a @ right,
        f"The first factor is in the wrong format. {formats}": _restored(left, other_type)[0] @ b,
        f"The second factor is in the wrong format. {formats}": a @ _restored(right, E5M2)[0],
    }
    require(
        as_tensor(actual, what).dtype == torch.float32 and actual.shape == product.shape,
        f"{what} should be float32 of shape {tuple(product.shape)}, but is {describe(actual)}.",
    )
    error = (actual.detach() - product).norm() / product.norm()
    for explanation, value in mistakes.items():
        is_match = (actual.detach() - value).norm() < 1e-4 * value.norm()
        require(not is_match, f"{what} is wrong. {explanation}")
    require(
        error < 1e-4,
        f"{what} is wrong. Multiply two stored tensors in float32, and divide by the scales of "
        f"those same two. {formats}",
    )


@CHECKS.add(
    Exercise("Fp8Linear", "An fp8 linear layer", points=4, minutes=14),
    "All three products have one form: stored_a.float() @ stored_b.float(), divided by both "
    "scales. The table says which two tensors, and which of them is transposed.",
    "In forward, give ctx.save_for_backward the two stored tensors and their two scales. In "
    "backward, ctx.saved_tensors returns them in the same order.",
    "backward needs the quantiser too, so keep it as ctx.to_fp8. It returns three things: the "
    "gradients of x and of the weight, and None for the quantiser.",
)
def fp8_linear(answer: Any) -> None:
    for number in seeds(2):
        x = (30 * torch.randn(8, 12)).requires_grad_()
        weight = (0.02 * torch.randn(5, 12)).requires_grad_()
        arriving = 10.0 ** (-2 - 3 * number) * torch.randn(8, 5)
        with recording_saved_tensors() as saved:
            output = answer.apply(x, weight, _to_fp8)
        _expect_product(output, "The output", x, E4M3, weight.T)
        kept = [tensor for tensor in saved if tensor.numel() > 1]
        require(kept, "Nothing was saved. Give the two stored tensors to ctx.save_for_backward.")
        for tensor in kept:
            require(
                tensor.dtype == E4M3,
                f"You save {describe(tensor)} for the backward pass. Save the fp8 tensors, which "
                "take one byte for each element.",
            )
        on_ctx = [value for value in vars(output.grad_fn).values() if torch.is_tensor(value)]
        require(
            all(tensor.numel() == 1 or tensor.dtype == E4M3 for tensor in on_ctx),
            "You keep a wide tensor on ctx as well. That takes the memory that fp8 was to save.",
        )
        output.backward(arriving)
        for name, tensor in (("x", x), ("the weight", weight)):
            require(tensor.grad is not None, f"backward returned no gradient for {name}.")
        _expect_product(x.grad, "The gradient of x", arriving, E5M2, weight)
        _expect_product(weight.grad, "The weight's gradient", arriving.T, E5M2, x)


@CHECKS.add(
    Exercise("DelayedScale", "A delayed scale", points=2, minutes=8),
    "Keep the amaxes of the earlier calls in a list. Work out the scale from that list first, and "
    "only then add the amax of x.",
    "A deque(maxlen=history) forgets its oldest entry by itself, and max(amaxes, default=0) copes "
    "with an empty one.",
    "Use clamp(-largest, largest) on x times the scale before you convert it. The amax that you "
    "remember is that of x itself.",
)
def delayed_scale(answer: Answer) -> None:
    runs = (
        (E5M2, 3, [2.0, 1.0, 50.0, 3.0, 0.5, 0.25, 0.4, 0.1]),
        (E4M3, 2, [900.0, 0.01, 0.02, 0.0, 0.0, 0.03, 0.01]),
        (E5M2, 1, [1e6, 1e-6, 3e-6, 2e-6, 1e-14, 1e-14]),
    )
    for dtype, history, amaxes in runs:
        quantiser, largest = answer(dtype, history), torch.finfo(dtype).max
        for call, amax in enumerate(amaxes):
            x = amax * (1.8 * torch.rand(4, 10) - 0.9)
            x[1, 2] = -amax
            stored, scale = _stored_and_scale(quantiser, x, dtype)
            scale, past = as_number(scale, "The scale"), amaxes[:call]

            def scale_for(remembered: list[float], largest: float = largest) -> float:
                return largest / max(remembered) if any(remembered) else 1.0

            expect(
                scale,
                right := scale_for(past[-history:]),
                f"With history={history} and the earlier amaxes {past}, the scale should be "
                f"{right:.6g}, not {scale:.6g}.",
                {
                    "You used the amax of x itself, which is not known in time.": scale_for([amax]),
                    "That is from the latest amax. Use the largest one.": scale_for(past[-1:]),
                    f"Only the last {history} count: forget the older ones.": scale_for(past),
                },
                "Remember the largest magnitude of each x, before scaling and clamping. The scale "
                "is 1 while you remember nothing but zeros.",
                rtol=1e-5,
            )
            require(
                stored.isfinite().all(),
                f"An amax of {amax:g} outgrew the scale, and the stored tensor is not finite. "
                "Clamp at both ends before you convert.",
            )
            require(
                _is_rounding_of(stored, x * scale, dtype),
                "The scale is right, but the stored values are not x times that scale, clamped "
                f"to {largest:g} at both ends and rounded.",
            )


@CHECKS.add(
    Exercise("to_mxfp8", "Block scales", points=3, minutes=10),
    "x.split(32, dim=1) gives the blocks of all rows, 32 columns at a time, and copes with a "
    "short last block. Find each one's amax with .abs().amax(dim=1, keepdim=True).",
    "448 / amax is the scale that would just fit. The power of two below a number n is "
    "2 ** floor(log2(n)).",
    "scales.repeat_interleave(32, dim=1) gives each element its block's scale. Cut it to the "
    "width of x.",
)
def to_mxfp8(answer: Answer) -> None:
    for rows, columns in ((3, 64), (4, 96), (2, 80)):
        count = -(-columns // _BLOCK)
        sizes = 10.0 ** torch.randint(-6, 5, (rows, count)).repeat_interleave(_BLOCK, dim=1)
        x = sizes[:, :columns] * torch.randn(rows, columns)
        x[:, ::_BLOCK] = -(4 + 4 * torch.rand(rows, count)) * sizes[:, ::_BLOCK]
        x[0, :_BLOCK] = (3 * torch.rand(_BLOCK)).index_fill(0, torch.tensor(5), -7)  # 448 / 64
        x[1, :_BLOCK] = (3 * torch.rand(_BLOCK)).index_fill(0, torch.tensor(5), 6.5)  # just below
        if rows == 4:
            x[1, _BLOCK : 2 * _BLOCK] = 0
        stored, scales = _stored_and_scale(answer, x, E4M3)
        require(
            as_tensor(scales, "The scales").shape == (rows, count),
            f"A {rows} x {columns} matrix has {rows} x {count} blocks, a short last one included, "
            f"but your scales are {describe(scales)}.",
        )
        scales = scales.float()
        amaxes = torch.stack([block.abs().amax(1) for block in x.split(_BLOCK, dim=1)], dim=1)
        require(
            (scales[amaxes == 0] == 1).all(),
            "A block of zeros should get the scale 1. With an infinite one, it turns into NaN.",
        )
        exact = torch.where(amaxes > 0, 448 / amaxes, 1.0)
        right, too_large = exact.log2().floor().exp2(), "so the largest elements do not fit."
        expect(
            scales,
            right,
            "The scales are wrong.",
            {
                "They are not powers of two, and E8M0 could not store them.": exact,
                f"They were rounded up, {too_large}": exact.log2().ceil().exp2(),
                f"Some were rounded up to the nearest, {too_large}": exact.log2().round().exp2(),
                "An amax that lands exactly on 448 still fits.": torch.where(
                    right == exact, right / 2, right
                ),
                "They are the inverses. Ours are what x is multiplied by.": 1 / right,
                "That is the MX specification's rule, which lets an amax saturate. Here it has "
                "to stay at or below 448.": torch.where(
                    amaxes > 0, 256 / amaxes.log2().floor().exp2(), 1.0
                ),
            },
            "Each should take its own block's largest magnitude to above 224 and at most 448.",
        )
        require(
            close(stored, (x * right.repeat_interleave(_BLOCK, dim=1)[:, :columns]).to(E4M3)),
            "The scales are right, but the stored values are not. Multiply the first 32 elements "
            "of a row by its first scale, the next 32 by its second, and so on.",
        )
