"""Checks and hints for lesson 1."""

import math
import random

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
    forbid,
    require,
    seeds,
    teachers_offset,
)
from ampcourse.numerics.formats import FloatFormat, float_format

CHECKS = Checks()

# The last two have no torch dtype, so nothing but the bit counts can give their values.
FORMATS = (
    *(float_format(name) for name in ("fp16", "bf16", "fp32")),
    FloatFormat("an 8-bit format", 3, 4),
    FloatFormat("a 12-bit format", 6, 5),
)
ONLY_FP16 = "It was right for fp16, so look for a number in your code that only fits fp16."


@CHECKS.add(
    Exercise("decode_bits", "Read a float", points=3, minutes=10),
    "Slice the string into its three fields. int(field, 2) reads a field as a whole number.",
    "With m mantissa bits, the fraction is the mantissa field divided by 2**m. The bias is "
    "2**(exponent_bits - 1) - 1.",
    "Treat the exponent fields of all ones and all zeros first. All zeros means fraction * "
    "2**(1 - bias), with no leading 1. Apply the sign last, to every case.",
)
def decode_bits(answer: Answer) -> None:
    for format in FORMATS:
        _decode_format(answer, format)


def _decode_format(answer: Answer, format: FloatFormat) -> None:
    def decodes(sign: int, field: int, mantissa: int, value: float, why: dict[str, float]) -> None:
        bits = f"{sign}{field:0{format.exponent_bits}b}{mantissa:0{format.mantissa_bits}b}"
        got = as_number(answer(bits, format.exponent_bits))
        problem = f'decode_bits("{bits}", {format.exponent_bits}) should be {value}, not {got}.'
        if format is not FORMATS[0]:
            problem, why = f"{problem} {ONLY_FP16}", {}
        fields = f"{bits[0]}, {bits[1 : -format.mantissa_bits]} and {bits[-format.mantissa_bits :]}"
        compare = (
            f"Compare your steps: the fields are {fields}, so E is {field} and f is "
            f"{mantissa}/{2**format.mantissa_bits}. The bias is {format.bias}."
        )
        expect(got, value, problem, why, compare, rtol=1e-12)

    draw = random.Random(format.bits + teachers_offset())
    all_ones, bias = 2**format.exponent_bits - 1, format.bias
    for field in (bias + 1, 1, all_ones - 1, *(draw.randrange(1, all_ones) for _ in range(6))):
        mantissa = draw.randrange(1, 2**format.mantissa_bits)
        fraction, power = mantissa * format.eps, 2.0 ** (field - bias)
        value = (1 + fraction) * power
        why = {
            "The bias has not been subtracted from the exponent field.": value * 2.0**bias,
            "The bias is off by one: it is 2**(exponent_bits - 1) - 1.": value / 2,
            "The leading 1, which is not stored, is missing.": fraction * power,
            "The mantissa field has to be divided by 2**mantissa_bits.": (1 + mantissa) * power,
        }
        decodes(0, field, mantissa, value, why)
        decodes(1, field, mantissa, -value, {"The sign bit is ignored.": value})

    smallest = format.smallest_normal
    for mantissa in (5, 1, 0):
        value = mantissa * format.eps * smallest
        why = {
            "An exponent field of zero marks a subnormal, which has no leading 1.": (
                (smallest + value) / 2
            ),
            "Subnormals use the exponent 1 - bias, not 0 - bias.": value / 2,
            "A subnormal has no leading 1.": smallest + value,
        }
        decodes(0, 0, mantissa, value, why)
        decodes(1, 0, mantissa, -value, {"Subnormals have a sign too.": value})

    special = "An exponent field of all ones is kept for infinity and NaN."
    only_nan = "It is NaN only when the mantissa is not zero."
    decodes(0, all_ones, 0, math.inf, {special: 2.0 ** (bias + 1), only_nan: math.nan})
    decodes(1, all_ones, 0, -math.inf, {"Infinity has a sign too.": math.inf})
    decodes(0, all_ones, 3, math.nan, {"It is infinity only when the mantissa is zero.": math.inf})


@CHECKS.add(
    Exercise("format_limits", "Find a format's limits", points=2, minutes=6),
    "Write down the bits of each of the three values, and decode them on paper.",
    "The largest has the exponent field just below all ones, which gives the exponent `bias`, and "
    "a mantissa of all ones, which gives the factor 2 - 2**-mantissa_bits.",
    "The smallest normal is 1 * 2**(1 - bias). The smallest subnormal has the same exponent, no "
    "leading 1, and only the last mantissa bit set.",
)
def format_limits(answer: Answer) -> None:
    forbid(answer, "finfo", "float_format", "FloatFormat")
    names = ("largest", "smallest_normal", "smallest_subnormal")
    for format in FORMATS:
        call = f"format_limits({format.exponent_bits}, {format.mantissa_bits})"
        results = as_tuple(answer(format.exponent_bits, format.mantissa_bits), *names)
        order = f"Return them in the order {', '.join(names)}."
        normal, subnormal = format.smallest_normal, format.smallest_subnormal
        mistakes = (
            {
                "The exponent is one too high. The bias is 2**(exponent_bits - 1) - 1, and the "
                "field of all ones is kept for infinity and NaN.": 2 * format.max,
                "The mantissa stops one step short of 2.": 2.0 ** (format.bias + 1),
                "The largest value also has a mantissa of all ones.": 2.0**format.bias,
                order: subnormal,
            },
            {"The smallest normal has the exponent field 1, not 0.": normal / 2, order: subnormal},
            {"Subnormals use the exponent 1 - bias, not 0 - bias.": subnormal / 2},
        )
        limits = (format.max, normal, subnormal)
        e, m = format.exponent_bits, format.mantissa_bits
        patterns = (f"{2**e - 2:b} {'1' * m}", f"{1:0{e}b} {0:0{m}b}", f"{0:0{e}b} {1:0{m}b}")
        for name, result, limit, why, bits in zip(
            names, results, limits, mistakes, patterns, strict=True
        ):
            got = as_number(result, f"`{name}`")
            problem = f"For {call}, `{name}` should be {limit}, not {got}."
            problem += "" if format is FORMATS[0] else f" {ONLY_FP16}"
            decode = f"Its bits are 0 {bits}. Decode them with the table."
            expect(got, limit, problem, why, decode, rtol=1e-12)


@CHECKS.add(
    Exercise("gap_at", "Measure the gap", points=2, minutes=6),
    "The gap depends only on the exponent of x: it is the worth of the last mantissa bit.",
    "The exponent is math.floor(math.log2(abs(x))), and the gap is 2**(exponent - mantissa_bits).",
    "Below the smallest normal the gap stops shrinking. Raise abs(x) to at least 2**(1 - bias) "
    "before taking the logarithm, which also takes care of zero.",
)
def gap_at(answer: Answer) -> None:
    forbid(answer, "nextafter", "spacing")
    for format in FORMATS:
        exponents = [(1.75, 0), (2.0, 1), (12.5, 3), (0.3125, -2), (-3.0, 1)]
        exponents += [(2.0**power, power) for power in range(1 - format.bias, format.bias)]
        tiny = [(x, 1 - format.bias) for x in (format.smallest_normal / 4, 0.0)]
        for x, exponent in (*exponents, (format.max, format.bias), *tiny):
            gap = 2.0**exponent * format.eps
            got = as_number(answer(x, format.exponent_bits, format.mantissa_bits))
            problem = (
                f"gap_at({x}, {format.exponent_bits}, {format.mantissa_bits}) should be {gap}, "
                f"not {got}."
            )
            if abs(x) < format.smallest_normal:
                problem += (
                    " Zero and all subnormals have the same gap as the smallest normal, whose "
                    f"exponent is 1 - bias: {exponent} in this format."
                )
            why = {
                "The gap is the same all the way from one power of two to the next.": (
                    abs(x) * format.eps
                ),
                "The exponent is one too high. Round the logarithm down, which int() and round() "
                "do not always do, and mind that frexp counts from 0.5.": 2 * gap,
                "That is half the gap. At a power of two, use the gap above it, and mind that "
                "math.log(x, 2) can be slightly off there where math.log2 is not.": gap / 2,
                "That is the gap at 1. It grows and shrinks with x.": format.eps,
            }
            expect(got, gap, problem, why if abs(x) >= format.smallest_normal else {}, rtol=1e-12)


@CHECKS.add(
    Exercise("safe_sum", "A sum that does not stall", points=1, minutes=4),
    "Two sums can go wrong: the one inside each batch, and the running total.",
    "batch.sum() returns float16 for a float16 batch. Widen before the sum, not after it.",
)
def safe_sum(answer: Answer) -> None:
    def total_of(batches: list[torch.Tensor]) -> float:
        # An iterator, since a real loop cannot keep all its batches either.
        result = answer(iter(batches))
        require(
            getattr(result, "dtype", None) != torch.float16,
            "The total is float16, so it stalls or overflows. Keep it wider, and return a float.",
        )
        return as_number(result)

    expect(
        got := total_of([torch.ones(1).half()] * 3000),
        3000,
        f"3000 batches that hold a single 1 should give 3000, not {got}.",
        {"The running total is float16, and stalled where its gap became 2.": 2048},
    )
    expect(
        got := total_of([torch.full((10, 10), 1000.0).half()] * 2),
        200_000,
        f"Two batches, each of 100 elements that are all 1000, should give 200000, not {got}.",
        {"A sum overflowed float16 before it was widened.": math.inf},
        "Add up every element, in float32 or wider: neither 16-bit type has enough digits.",
    )
    for _ in seeds(3):
        batches = [(30 * torch.randn(size) + 10).half() for size in (50, 7, 128, 1)]
        exact, got = torch.cat(batches).double().sum().item(), total_of(batches)
        problem = f"Some random batches add up to {exact:.4f}, not {got:.4f}."
        if close(got, exact, rtol=2e-3):
            problem += " Only three digits are right, so a sum was rounded to float16."
        expect(got, exact, problem, rtol=1e-5)


@CHECKS.add(
    Exercise("stable_logsumexp", "Log-sum-exp without overflow", points=2, minutes=8),
    "Choose the shift so that the largest argument of exp is 0. Then nothing overflows, and at "
    "least one term of the sum is 1.",
    "Each row needs its own shift: logits.amax(dim=-1, keepdim=True).",
    "Subtract the shift, apply exp, sum over the last dimension, apply log, and add the shift "
    "again without its extra dimension.",
)
def stable_logsumexp(answer: Answer) -> None:
    forbid(answer, "logsumexp", "logcumsumexp", "log_softmax", "softmax", "logaddexp")
    for _ in seeds(3):
        ordinary = torch.randn(4, 6)
        cases = (
            (ordinary, "ordinary logits", ""),
            (ordinary + 20, "logits near 20", "exp overflowed: shift the logits first."),
            (
                ordinary * 9000,
                "logits in the thousands",
                "Without the right shift, exp overflows or every term of a row underflows to 0, "
                "even in float64. Shift each row by its own maximum.",
            ),
            (
                ordinary + torch.tensor([[-900.0], [0], [30], [900]]),
                "rows of very different size",
                "Every term of a low row underflowed to 0. Shift each row by its own maximum.",
            ),
        )
        for values, name, why_not_finite in cases:
            logits = values.half()
            given = logits.clone()
            result = as_tensor(answer(given))
            require(torch.equal(given, logits), "Your function changed its input in place.")
            require(
                result.shape == (4,) and result.dtype == torch.float16,
                "For float16 logits of shape (4, 6) the result should be float16 of shape (4,), "
                f"but it is {describe(result)}.",
            )
            require(
                result.isfinite().all(), f"For {name} the result is not finite. {why_not_finite}"
            )
            exact = logits.double().logsumexp(-1)
            expect(
                result,
                exact,
                f"For {name} the first row should give {exact[0]:.3f}, and gives {result[0]:.3f}.",
                {
                    "The shift has to be added back after the logarithm.": exact - logits.amax(-1),
                    "That is only the maximum. The other logits add to it.": logits.amax(-1),
                },
                "Take both the shift and the sum within each row, along the last dimension.",
                rtol=2e-3,
                atol=5e-3,
            )
    one_row = as_tensor(answer(torch.zeros(1, 6).half()))
    require(
        one_row.shape == (1,), "One row should give shape (1,). Squeeze only the last dimension."
    )
