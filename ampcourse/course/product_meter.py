"""How much of a training's matrix work is done in 16 bits."""

from typing import Any

from ampcourse._torch_internals import TorchDispatchMode
from ampcourse.numerics.formats import SIXTEEN_BITS

# Where the first factor is among the arguments. Layers, `@` and einsum all come down to these.
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}


class ProductMeter(TorchDispatchMode):
    """Counts multiplications below autocast, where each product has the type it really runs in."""

    def __init__(self) -> None:
        super().__init__()
        self.in_16_bits = self.wider = 0
        self.narrow_shapes: set[tuple[int, ...]] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        position = _PRODUCTS.get(func.overloadpacket.__name__.rstrip("_"))
        if position is not None:
            work = result.numel() * args[position].shape[-1]
            if args[position].dtype in SIXTEEN_BITS:
                self.in_16_bits += work
                self.narrow_shapes.add(tuple(args[position + 1].shape))
            else:
                self.wider += work
        return result
