"""Floating-point formats, described by their bit counts."""

from dataclasses import dataclass
from typing import Literal

import torch

from ampcourse._names import did_you_mean

SIXTEEN_BITS = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class FloatFormat:
    """A binary format with a sign bit, subnormals and the usual exponent bias.

    `specials` says which bit patterns are not numbers. With "ieee" the top exponent is kept for
    infinity and NaN. With "nan" only the pattern of all ones is kept, for NaN. With "none" every
    pattern is a number.

    Args:
        name: What messages and pictures call it.
        exponent_bits: They set its range.
        mantissa_bits: They set its digits.
        specials: "ieee", "nan" or "none".

    Example:
        >>> toy = ampcourse.FloatFormat("toy", exponent_bits=3, mantissa_bits=2)
        >>> assert toy.max == 14
    """

    name: str
    exponent_bits: int
    mantissa_bits: int
    specials: Literal["ieee", "nan", "none"] = "ieee"

    def __post_init__(self) -> None:
        if self.specials not in ("ieee", "nan", "none"):
            raise ValueError(f'specials is {self.specials!r}. Use "ieee", "nan" or "none".')
        widest_exponent = 8 if self.specials == "ieee" else 7
        if not (2 <= self.exponent_bits <= widest_exponent and 1 <= self.mantissa_bits <= 23):
            raise ValueError(
                f"{self.name} has {self.exponent_bits} exponent and {self.mantissa_bits} mantissa "
                f"bits. Use 2 to {widest_exponent} and 1 to 23, so that float32 holds its values."
            )

    @property
    def bits(self) -> int:
        """How many bits a value takes, with its sign."""
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def bias(self) -> int:
        """What is subtracted from the stored exponent to get the power of two."""
        return 2 ** (self.exponent_bits - 1) - 1

    @property
    def eps(self) -> float:
        """The gap between 1 and the next larger value."""
        return 2.0**-self.mantissa_bits

    @property
    def max_exponent(self) -> int:
        """The largest power of two that a finite value has."""
        return self.bias if self.specials == "ieee" else self.bias + 1

    @property
    def max(self) -> float:
        """The largest finite value."""
        gaps_below_two = 2 if self.specials == "nan" else 1
        return (2 - gaps_below_two * self.eps) * 2.0**self.max_exponent

    @property
    def smallest_normal(self) -> float:
        """The smallest positive value that has all of the format's digits."""
        return 2.0 ** (1 - self.bias)

    @property
    def smallest_subnormal(self) -> float:
        """The smallest positive value."""
        return self.smallest_normal * self.eps


FormatLike = FloatFormat | torch.dtype | str

FORMATS = {
    described.name: described
    for described in (
        FloatFormat("fp32", 8, 23),
        FloatFormat("tf32", 8, 10),
        FloatFormat("fp16", 5, 10),
        FloatFormat("bf16", 8, 7),
        FloatFormat("e5m2", 5, 2),
        FloatFormat("e4m3", 4, 3, specials="nan"),
        FloatFormat("e3m2", 3, 2, specials="none"),
        FloatFormat("e2m3", 2, 3, specials="none"),
        FloatFormat("e2m1", 2, 1, specials="none"),
    )
}

_TORCH_NAMES = {
    "float32": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
    "float8_e5m2": "e5m2",
    "float8_e4m3fn": "e4m3",
}


def float_format(format: FormatLike) -> FloatFormat:
    """Look a format up by its name, such as "fp16" or "e4m3", or by its torch dtype.

    Args:
        format: A name such as "fp16" or "e4m3", a torch dtype, or a FloatFormat.

    Example:
        >>> assert ampcourse.float_format("fp16").max == 65504
    """
    if isinstance(format, FloatFormat):
        return format
    name = str(format).lower().removeprefix("torch.")
    name = _TORCH_NAMES.get(name, name)
    if name not in FORMATS:
        raise ValueError(
            f"{format!r} is not a known format.{did_you_mean(name, FORMATS)} "
            f"Use {', '.join(FORMATS)}, one of their torch dtypes, or a FloatFormat."
        )
    return FORMATS[name]
