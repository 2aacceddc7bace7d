"""Stochastic rounding for the update step, where time and scratch memory count."""

from zlib import crc32

import torch

from ampcourse.numerics.formats import float_format
from ampcourse.numerics.rounding import spacing

# Drawing a number for each value would take longer than the whole update. So each step draws this
# many, and repeats them. Each value's number is still uniform and new at each step, which is what
# makes the rounding right on average. A prime keeps the rows of a matrix from getting the same. A
# weight shares its number with its entries in the optimizer's state.
_PERIOD = 16381


class Dice:
    """The random numbers of one step. They depend on nothing else, so all ranks get the same."""

    def __init__(self, seed: int, step: int) -> None:
        self._seed = crc32(repr((seed, step)).encode())
        self._drawn: dict[torch.device, torch.Tensor] = {}

    def round_(self, values: torch.Tensor, dtype: torch.dtype, start: int) -> None:
        """Move each of the fp32 `values` to one of its two neighbours in `dtype`.

        The last dimension runs over weights, and `start` counts the weights before these. A NaN
        whose bits are all ones, as a GPU makes it, may become zero.
        """
        first = start % _PERIOD
        noise = self._noise(values)[first : first + _PERIOD]
        if dtype == torch.bfloat16:
            # bf16 is the upper half of fp32. Add 16 random bits to the lower half and cut it off:
            # the larger it was, the likelier a carry.
            _add_repeated(values.view(torch.int32), noise).bitwise_and_(-(2**16))
        elif dtype == torch.float16:
            # fp32 has 13 more bits than fp16, so the sum with 13 random ones is exact.
            gap, fraction = spacing(values, float_format(dtype)), (noise >> 3) / 2**13
            _add_repeated(values.div_(gap), fraction).floor_().mul_(gap)

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        """Two periods of 16-bit numbers, so that one may begin anywhere."""
        device = like.device
        if device not in self._drawn:
            has_values = like.untyped_storage().device.type != "meta"  # Nor has a fake tensor.
            generator = torch.Generator(device).manual_seed(self._seed) if has_values else None
            numbers = like.new_empty(_PERIOD, dtype=torch.int32).random_(2**16, generator=generator)
            self._drawn[device] = torch.cat([numbers, numbers])
        return self._drawn[device]


def _add_repeated(values: torch.Tensor, period: torch.Tensor) -> torch.Tensor:
    repeats, rest = divmod(values.shape[-1], _PERIOD)
    whole, tail = values.split_with_sizes([repeats * _PERIOD, rest], -1)
    whole.view(*values.shape[:-1], repeats, _PERIOD).add_(period)
    tail.add_(period[:rest])
    return values
