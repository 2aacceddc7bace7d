"""The arithmetic of each variant. It is changed below autocast, so the script needs no change."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch

from ampcourse._containers import map_tensors
from ampcourse._patching import around
from ampcourse._torch_internals import EagerDispatchMode, schema_of, without_function_modes
from ampcourse.doctor.compare.recording import is_readable
from ampcourse.numerics.formats import SIXTEEN_BITS
from ampcourse.tracing.tf32 import Switch, tf32_switch

aten = torch.ops.aten
_DRAWS = {aten.rand, aten.rand_like, aten.randn, aten.randn_like, aten.normal}
_DRAWS_IN_PLACE = {aten.normal_, aten.uniform_}
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv}
_PRODUCTS |= {aten.convolution, aten.convolution_backward, aten.mkldnn_rnn_layer}


class AsWritten(EagerDispatchMode):
    """Rounds fp32's random numbers, since one seed gives others in 16 bits.

    What allows a product to use TF32 is added to `tf32`.
    """

    def __init__(self, tf32: set[Switch]) -> None:
        super().__init__()
        self._tf32 = tf32

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_function_modes():
            self._tf32.update(filter(None, [tf32_switch(op.overloadpacket.__name__, args)]))
        if op.overloadpacket in _DRAWS_IN_PLACE and args[0].dtype in SIXTEEN_BITS:
            return args[0].copy_(op(args[0].float(), *args[1:], **kwargs))
        if op.overloadpacket in _DRAWS and "pin_memory" in kwargs:  # Those that take a dtype
            like = args[0].dtype if torch.is_tensor(args[0]) else torch.get_default_dtype()
            if (dtype := kwargs.get("dtype") or like) in SIXTEEN_BITS:
                drawn = op(*args, **kwargs | {"dtype": torch.float32}).to(dtype)
                is_below_one = op.overloadpacket in (aten.rand, aten.rand_like)
                return drawn.clamp_(max=1 - torch.finfo(dtype).eps / 2) if is_below_one else drawn
        return op(*args, **kwargs)


class InFloat32(EagerDispatchMode):
    """Answers each request for 16 bits with fp32, and adds the type to `asked`.

    With `digits_of` it is the control: products have that type's digits, but fp32's range.
    """

    def __init__(self, asked: set[torch.dtype], digits_of: torch.dtype | None = None) -> None:
        super().__init__()
        self._asked = asked
        self._last_bit = int(torch.finfo(digits_of).eps * 2**23) if digits_of else 0

    def install(self, undo: ExitStack) -> None:
        # TF32 has the digits of fp16, and would be no reference. This beats the script's switches.
        undo.enter_context(mock.patch.dict(os.environ, NVIDIA_TF32_OVERRIDE="0"))
        undo.enter_context(around(torch.autocast, "__init__", self._without_autocast))
        undo.enter_context(around(torch, "set_default_dtype", lambda f, t: f(self._wide_type(t))))
        undo.enter_context(self)

    def _without_autocast(
        self,
        init: Callable[..., None],
        block: Any,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        init(block, device_type, dtype, False, cache_enabled)
        if enabled:
            self._wide_type(block.fast_dtype)

    def _wide_type(self, value: Any) -> Any:
        if isinstance(value, torch.dtype) and value in SIXTEEN_BITS:
            self._asked.add(value)
            return torch.float32
        return value

    def _widened(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._wide_type(tensor.dtype)) if tensor.dtype in SIXTEEN_BITS else tensor

    def _rounded(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype != torch.float32 or not is_readable(tensor):
            return tensor
        bits = tensor.view(torch.int32) + self._last_bit // 2
        return bits.bitwise_and_(-self._last_bit).view(torch.float32)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.lift_fresh.default:  # From torch.tensor or NumPy
            return self._widened(op(*args))
        # Loading points an empty tensor at the file's bytes, which have to keep their type.
        if op.is_view or (op is aten.empty.memory_format and list(args[0]) == [0]):
            return op(*args, **kwargs)
        if not schema_of(op).is_mutable:
            args = map_tensors(self._widened, tuple(map(self._wide_type, args)))
        kwargs = {name: self._wide_type(value) for name, value in kwargs.items()}
        if self._last_bit and op.overloadpacket in _PRODUCTS and "out" not in kwargs:
            return map_tensors(self._rounded, op(*map_tensors(self._rounded, args), **kwargs))
        return op(*args, **kwargs)
