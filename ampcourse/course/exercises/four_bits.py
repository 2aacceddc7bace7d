"""Checks and hints for lesson 19."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from ampcourse._torch_internals import TorchDispatchMode
from ampcourse.course.catalog import Exercise
from ampcourse.course.checking import (
    Answer,
    Checks,
    as_number,
    as_tensor_of,
    as_tuple,
    close,
    expect,
    forbid,
    names_used,
    require,
    seeds,
)
from ampcourse.numerics.quantisers import Scheme, quantise
from ampcourse.numerics.rounding import round_to

CHECKS = Checks(also_on_a_gpu=True)
E4M3 = torch.float8_e4m3fn
_QUANTISERS = ("quantise", "int8_vectorwise_quant", "to_mx", "to_nvfp4", "nvfp4_quantize")

Rounding = Callable[[torch.Tensor], torch.Tensor]


def _call_on_copies(answer: Answer, *tensors: torch.Tensor) -> Any:
    copies = [tensor.clone() for tensor in tensors]
    result = answer(*copies)
    require(
        all(map(torch.equal, copies, tensors)),
        "Your code changed a tensor that it was given, which the caller still needs.",
    )
    return result


def _typed(value: Any, what: str, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """Require a type and a shape, and return the values in float32."""
    return as_tensor_of(value, what, dtype, shape).detach().float()


class _NanBecomesJunk(TorchDispatchMode):
    """Makes a cast of NaN to an integer give junk.

    C++ leaves open which whole number NaN converts to. Many processors happen to give 0.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        place_of_source = {"_to_copy": 0, "copy_": 1}.get(func.overloadpacket.__name__)
        if place_of_source is not None and not result.is_floating_point():
            result.masked_fill_(torch.as_tensor(args[place_of_source]).isnan(), 77)
        return result


@CHECKS.add(
    Exercise("int8_per_token", "A scale for each token", points=2, minutes=6),
    "It is int8_one_scale with another amax: .amax(dim=-1, keepdim=True) gives one for each row.",
    "Begin with x.float(). Divide by the scales and call .round() before .to(torch.int8), which "
    "would only cut off the fraction.",
    "A row of zeros has the amax 0, and 0 / 0 is NaN. torch.where can give it the scale 1.",
)
def int8_per_token(answer: Answer) -> None:
    forbid(answer, *_QUANTISERS, "quantize_per_channel")
    cases = (
        ((6, 40), torch.float32, 1.0),
        ((2, 5, 24), torch.float32, 1e-12),
        ((7, 32), torch.bfloat16, 1.0),
        ((2, 3, 16), torch.float16, 1e-2),
    )
    for shape, dtype, size in cases:
        x = torch.randn(shape)
        x[..., 3] = -4 - torch.rand(shape[:-1])
        x[..., 0, :] *= 500
        x[..., 2, :] = 0
        x = (size * x).to(dtype)
        with _NanBecomesJunk():
            stored, scales = as_tuple(_call_on_copies(answer, x), "stored", "scales")
        stored = _typed(stored, "`stored`", torch.int8, shape)
        scales = _typed(scales, "`scales`, with one for each row,", torch.float32, (*shape[:-1], 1))
        amaxes = x.float().abs().amax(-1, keepdim=True)
        used = amaxes[..., 0] > 0
        require(
            scales.isfinite().all() and not stored[~used].any(),
            "A row of zeros should get a finite scale, and stay zero. Do you divide 0 by 0? That "
            "is NaN, which may become any whole number.",
        )
        in_fp32 = f"x is {dtype} here. Convert it to float32 before any arithmetic."
        right = amaxes[used] / 127
        expect(
            scales[used],
            right,
            "The scales are wrong.",
            {
                "They are the inverses. Here a scale is what a stored 1 stands for.": 1 / right,
                "With 128, a positive amax would not fit into int8.": amaxes[used] / 128,
                "The largest magnitude can belong to a negative value.": (
                    x.float().amax(-1, keepdim=True)[used] / 127
                ),
                "All rows have the scale of the whole tensor.": right.max().expand_as(right),
            },
            in_fp32
            if dtype != torch.float32
            else "Each is its row's amax / 127, however small. An epsilon would change that.",
            rtol=1e-5,
        )
        exact = x.float()[used] / right
        require(
            _is_nearest(stored[used], exact),
            "The scales are right, but the whole numbers are not the nearest to x / scales. "
            + (in_fp32 if dtype != torch.float32 else "Converting to int8 does not round."),
        )


def _is_nearest(whole_numbers: torch.Tensor, exact: torch.Tensor) -> bool:
    """Whether each whole number is the nearest one. A value next to a tie may go either way."""
    return bool(((whole_numbers - exact).abs() <= 0.5001).all())


def _in_groups(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    return (x.unflatten(-1, (-1, len(matrix))) @ matrix).flatten(-2)


@CHECKS.add(
    Exercise("rotate_both", "A rotation", points=2, minutes=8),
    "x and the weight get exactly the same treatment, so write it once, as a small function.",
    "tensor.unflatten(-1, (-1, size)) turns the features into groups, and .flatten(-2) joins them "
    "again.",
    "Once the last dimension is one group, `* signs` and `@ matrix` act on every group at once.",
)
def rotate_both(answer: Answer) -> None:
    require(
        not names_used(answer, "block_diag"),
        "The matrix of `block_diag` is nearly all zeros, which wastes work. Reshape the features "
        "into groups, and multiply those by the one small matrix.",
    )
    forbid(answer)
    for shape, doublings in (((5, 24), 3), ((2, 3, 64), 4), ((4, 4), 2)):
        size = 2**doublings
        matrix = torch.ones(1, 1)
        for _ in range(doublings):
            matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, matrix)
        signs = torch.where(torch.randperm(size) < size // 2 - 1, -1.0, 1.0)
        x, weight = torch.randn(shape), torch.randn(6, shape[-1])
        results = as_tuple(_call_on_copies(answer, x, weight, signs), "new_x", "new_weight")
        for name, given, result in zip(("x", "weight"), (x, weight), results, strict=True):
            right = _in_groups(given, signs[:, None] * matrix)
            signs_last = (
                "The weight needs the same steps as x, in the same order, and not their inverse."
                if name == "weight"
                else "The signs come first. After the matrix, they change no magnitude. "
                "`signs * matrix` flips the matrix's columns, which also puts them last."
            )
            expect(
                _typed(result, f"`new_{name}`", torch.float32, given.shape),
                right,
                f"`new_{name}` is wrong.",
                {
                    "It is not rotated. The rotations cancel only if both factors get one.": given,
                    "The signs were left out.": _in_groups(given, matrix),
                    signs_last: _in_groups(given, matrix * signs),
                    f"It is too large. Entries of the matrix are ±1 / sqrt({size}).": (
                        right * size**0.5
                    ),
                    "It is too small. hadamard() has already divided by the root of the size.": (
                        right / size**0.5
                    ),
                },
                f"Each {size} neighbouring features are a group. Multiply it by the signs, and "
                "then by the Hadamard matrix.",
                rtol=1e-4,
                atol=1e-5,
            )


def _uneven_blocks(shape: tuple[int, ...], size: int, decades: int) -> torch.Tensor:
    """Blocks of many sizes, of shape (..., blocks, size). One is zeros, and one is very faint."""
    blocks = torch.randn(shape).unflatten(-1, (-1, size))
    blocks[..., 3] = -4 - 4 * torch.rand(blocks.shape[:-1])
    blocks *= 10 ** (-decades * torch.rand(*blocks.shape[:-1], 1))
    blocks.view(-1, size)[1] = 0
    blocks.view(-1, size)[2] *= 1e-7
    return blocks


def _is_e2m1_of(elements: torch.Tensor, exact: torch.Tensor) -> bool:
    """Whether the elements are `exact` rounded to e2m1. One next to a tie may go either way."""
    below, above = (round_to(exact * factor, "e2m1") for factor in (1 - 1e-5, 1 + 1e-5))
    return bool(((elements == below) | (elements == above)).all())


def _expect_elements(
    elements: torch.Tensor, blocks: torch.Tensor, scales: torch.Tensor, divisor: str
) -> None:
    elements, exact = elements.reshape_as(blocks), blocks / scales[..., None]
    problem = "The scales are right, but the elements are not."
    require(elements.isfinite().all(), f"{problem} Some are not finite: look at a block of zeros.")
    require(
        not close(elements, round_to(exact, "e2m1") * scales[..., None], rtol=1e-4),
        f"{problem} You multiplied them by the scales again. Return them as they are stored.",
    )
    require(
        torch.equal(elements, round_to(elements, "e2m1")),
        f'{problem} Some are not values of E2M1. Round with ampcourse.round_to(..., "e2m1").',
    )
    require(
        _is_e2m1_of(elements, exact),
        f"{problem} Divide each block of {blocks.shape[-1]} neighbouring values by {divisor}, "
        "and round to the nearest.",
    )


@CHECKS.add(
    Exercise("to_mxfp4", "MXFP4", points=3, minutes=9),
    "x.unflatten(-1, (-1, 32)) gives the blocks, and .abs().amax(dim=-1) their amaxes.",
    "Work with exponents. That of the power of two below an amax is amax.log2().floor(), and "
    "dividing by 4 takes 2 from it.",
    "The log2 of 0 is -inf, so clamp the exponents at -127. Divide the blocks by 2 ** exponents, "
    "and store exponents + 127.",
)
def to_mxfp4(answer: Answer) -> None:
    forbid(answer, *_QUANTISERS)
    for shape, size in (((6, 64), 1e3), ((2, 3, 96), 1e-12), ((3, 160), 1e9)):
        blocks = size * _uneven_blocks(shape, 32, decades=6)
        blocks.view(-1, 32)[0] = torch.linspace(-8, 5, 32)  # An amax that is a power of two.
        blocks.view(-1, 32)[3] = torch.linspace(-5.8, 1, 32)  # Nearer to 8 in log2, yet below 6.
        x = blocks.flatten(-2)
        elements, stored = as_tuple(_call_on_copies(answer, x), "elements", "scale_bytes")
        elements = _typed(elements, "`elements`", torch.float32, shape)
        stored = _typed(stored, "`scale_bytes`", torch.uint8, blocks.shape[:-1])
        amaxes = blocks.abs().amax(-1)
        used = amaxes > 0
        right = amaxes[used].log2().floor() - 2 + 127
        worst = (stored[used] - right).abs().argmax()
        expect(
            stored[used],
            right,
            "The scale bytes are wrong.",
            {
                "That is lesson 11's rule, which never saturates. Here, round the amax down.": (
                    (amaxes[used] / 6).log2().ceil() + 127
                ),
                "You rounded amax / 6 down. Round the amax itself down, then divide by 4.": (
                    (amaxes[used] / 6).log2().floor() + 127
                ),
                "Each amax lands from 1 to 2. Divide the power of two by 4.": right + 2,
                "The exponent was rounded to the nearest. Round it down.": (
                    amaxes[used].log2().round() + 125
                ),
                "Add 127 to the exponent, since a byte cannot be negative.": (right - 127) % 256,
                "They are those of the inverse. A scale is what a stored 1 stands for.": (
                    254 - right
                ),
                "The largest magnitude can belong to a negative value.": (
                    blocks.amax(-1)[used].log2().floor() + 125
                ),
                "A negative exponent was rounded towards zero. Use floor, which rounds down.": (
                    amaxes[used].log2().trunc() + 125
                ),
            },
            f"An amax of {amaxes[used][worst]:.4g}, rounded down to a power of two and divided by "
            f"4, gives the scale 2**{right[worst] - 127:.0f}. Its byte is that exponent plus 127, "
            f"which is {right[worst]:.0f}, but yours is {stored[used][worst]:.0f}.",
        )
        require(
            not stored[~used].any(),
            "A block of zeros gets the smallest scale, 2**-127. That is the byte 0, but yours is "
            f"{stored[~used].max():.0f}.",
        )
        _expect_elements(
            elements, blocks, torch.where(used, (stored - 127).exp2(), 1.0), "its scale"
        )


@CHECKS.add(
    Exercise("to_nvfp4", "NVFP4", points=3, minutes=9),
    "Cut the blocks as for MXFP4, 16 at a time. The tensor's amax is the largest of their amaxes.",
    "Clamp the block scales to the range from 2**-6 to 448 before .to(E4M3). That also keeps a "
    "block of zeros from being divided by zero.",
    "Whoever reads the tensor has only the stored scales. So divide each block by "
    "block_scales.float() * tensor_scale.",
)
def to_nvfp4(answer: Answer) -> None:
    forbid(answer, *_QUANTISERS)
    for shape, size in (((8, 64), 1e4), ((2, 3, 48), 1e-9), ((3, 160), 1.0)):
        blocks = size * _uneven_blocks(shape, 16, decades=3)
        names = ("elements", "block_scales", "tensor_scale")
        results = as_tuple(_call_on_copies(answer, blocks.flatten(-2)), *names)
        elements = _typed(results[0], "`elements`", torch.float32, shape)
        block_scales = _typed(results[1], "`block_scales`", E4M3, blocks.shape[:-1])
        tensor_scale = as_number(results[2], "`tensor_scale`")
        amaxes = blocks.abs().amax(-1)
        amax = amaxes.max().item()
        expect(
            tensor_scale,
            amax / (6 * 448),
            f"For an amax of {amax:.4g} the tensor's scale should be {amax / (6 * 448):.4g}, not "
            f"{tensor_scale:.4g}.",
            {
                "That is its inverse. A scale is what a stored 1 stands for.": 6 * 448 / amax,
                "You multiplied by 448. Put brackets around 6 * 448.": amax / 6 * 448,
                "An element can be as large as 6, so divide by that too.": amax / 448,
                "A block's scale can be as large as 448, so divide by that too.": amax / 6,
                "The largest magnitude belongs to a negative value.": blocks.max() / (6 * 448),
            },
            rtol=1e-5,
        )
        unclamped = amaxes / 6 / tensor_scale
        wanted = unclamped.clamp(2**-6, 448)
        expect(
            block_scales,
            wanted.to(E4M3).float(),
            "The block scales are wrong.",
            {
                "A faint block's scale has become zero. Keep it at 2**-6 or above.": (
                    unclamped.to(E4M3).float()
                ),
                "Divide them by the tensor's scale too, which fits them into E4M3's range.": (
                    (amaxes / 6).clamp(2**-6, 448).to(E4M3).float()
                ),
            },
            "Each is its block's amax / 6 / tensor_scale, clamped between 2**-6 and 448, and "
            "rounded. That goes for a block of zeros too.",
        )
        require(
            not _is_e2m1_of(
                elements.reshape_as(blocks), blocks / (wanted * tensor_scale)[..., None]
            ),
            "You divided by the block scales as they were before rounding. The elements will be "
            "multiplied by the stored ones, so divide by those.",
        )
        _expect_elements(
            elements, blocks, block_scales * tensor_scale, "(block scale * tensor scale)"
        )


def _rounding_to(scheme: Scheme) -> Rounding:
    return lambda x: quantise(x, scheme).dequantise()


def _ways_to_round(factor: torch.Tensor, rounding: Rounding) -> dict[str, torch.Tensor]:
    """What may have become of a factor whose rows are summed over. "" is the right way."""
    across = rounding(factor.T).T
    return {
        "": rounding(factor),
        "was not rounded": factor,
        "has its blocks along the wrong dimension": across,
        "was rounded in one direction and then in the other, so start from the original": (
            rounding(across)
        ),
    }


def _expect_product(
    actual: Any, what: str, summed: str, factors: dict[str, torch.Tensor], rounding: Rounding
) -> None:
    """Require first @ second.T of the two named `factors`, each rounded along its rows."""
    ways = [_ways_to_round(factor.detach(), rounding) for factor in factors.values()]
    actual = _typed(actual, what, torch.float32, tuple(map(len, factors.values())))
    rule = f"This product sums over the {summed}, so both factors need blocks along the {summed}."
    for first, second in itertools.product(*ways):
        product = ways[0][first] @ ways[1][second].T
        if (actual - product).norm() < 1e-4 * product.norm():
            faults = [f"{n} {way}" for n, way in zip(factors, (first, second), strict=True) if way]
            require(not faults, f"{what} is wrong: {', and '.join(faults)}. {rule}")
            return
    require(
        False,
        f"{what} is wrong. Use the rounding that you were given on each factor, and not on the "
        f"result. {rule}",
    )


@CHECKS.add(
    Exercise("Fp4Linear", "Three products in FP4", points=3, minutes=12),
    "In a @ b, the sum runs along the rows of a and down the columns of b. `rounding` cuts its "
    "blocks along rows.",
    "To get blocks down the columns of a matrix, transpose it, round it, and transpose it back.",
    "Every product a @ b becomes rounding(a) @ rounding(b.T).T. Save the unrounded x and weight "
    "with ctx.save_for_backward, and keep the function as ctx.rounding.",
)
def fp4_linear(answer: Any) -> None:
    forbid(answer, "quantise")
    cases: tuple[tuple[Scheme, int, int, int], ...] = (("nvfp4", 48, 32, 16), ("mxfp4", 32, 64, 96))
    for _, (scheme, tokens, inputs, outputs) in zip(seeds(2), cases, strict=True):
        rounding = _rounding_to(scheme)
        x, weight, arriving = (
            torch.randn(shape) * torch.randn(shape).exp()
            for shape in ((tokens, inputs), (outputs, inputs), (tokens, outputs))
        )
        own_x, own_weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
        output = answer.apply(own_x, own_weight, rounding)
        require(
            torch.equal(own_x, x) and torch.equal(own_weight, weight),
            "Your code changed x or the weight. They have to keep their fp32 values.",
        )
        _expect_product(output, "The output", "inputs", {"x": x, "the weight": weight}, rounding)
        output.backward(arriving.clone())
        for_x = {"the arriving gradient": arriving, "the weight": weight.T}
        _expect_product(own_x.grad, "The gradient of x", "outputs", for_x, rounding)
        for_weight = {"the arriving gradient": arriving.T, "x": x.T}
        _expect_product(own_weight.grad, "The weight's gradient", "tokens", for_weight, rounding)
