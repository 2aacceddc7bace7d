"""What Triton's interpreter lacks: bf16 arithmetic, and the functions of NVIDIA's libdevice.

NumPy has no bf16, so the interpreter keeps the bits in integers, and would compute with those.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch

from ampcourse._patching import around, replaced

# torch has a function of the same name and meaning for each.
LIBDEVICE = """
    acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1
    floor fmod hypot lgamma log log10 log1p log2 pow rsqrt sin sinh sqrt tan tanh trunc
"""
# The interpreter's steps that compute. Each gets its bf16 operands in fp32.
_ROUNDED_TO_BF16 = ("binary_op", "unary_op", "create_fma")


def fill(undo: ExitStack) -> None:
    """Add what Triton's interpreter lacks, such as bf16 arithmetic, for one launch."""
    interpreter = import_module("triton.runtime.interpreter")
    builder = interpreter.interpreter_builder
    for name in _ROUNDED_TO_BF16:
        undo.enter_context(around(builder, name, _in_fp32))
    undo.enter_context(around(builder, "create_dot", _with_wide_operands))
    undo.enter_context(around(builder, "cast_impl", _cast))
    undo.enter_context(replaced(builder, "get_bf16", lambda x: _to_bf16(builder.get_fp32(x))))
    undo.enter_context(around(interpreter.ReduceScanOpInterface, "apply", _reduce))
    for library in ("libdevice", "cuda.libdevice"):
        module = import_module(f"triton.language.extra.{library}")
        for name in filter(partial(hasattr, module), LIBDEVICE.split()):
            undo.enter_context(replaced(module, name, partial(_elementwise, getattr(torch, name))))


def _language() -> Any:
    return import_module("triton.language")


def _is_bf16(value: Any) -> bool:
    """Whether a value is one of the interpreter's TensorHandles, of the type bf16."""
    return hasattr(value, "get_element_ty") and value.dtype.scalar.is_bf16()


def _widened(value: Any) -> Any:
    if not _is_bf16(value):
        return value
    return type(value)((value.data.astype(np.uint32) << 16).view(np.float32), _language().float32)


def _to_bf16(value: Any) -> Any:
    rounded = torch.from_numpy(value.data.astype(np.float32)).bfloat16()
    return type(value)(rounded.view(torch.uint16).numpy(), _language().bfloat16)


def _with_wide_operands(step: Callable[..., Any], *operands: Any) -> Any:
    return step(*map(_widened, operands))


def _in_fp32(step: Callable[..., Any], *operands: Any) -> Any:
    if not _is_bf16(operands[0]):
        return step(*operands)
    result = _with_wide_operands(step, *operands)
    return result if result.data.dtype == bool else _to_bf16(result)


def _cast(cast: Callable[..., Any], value: Any, to_type: Any) -> Any:
    return _to_bf16(_widened(value)) if to_type.scalar.is_bf16() else cast(_widened(value), to_type)


def _reduce(apply: Callable[..., Any], reduction: Any, given: Any) -> Any:
    if not isinstance(given, tuple):  # It comes back here in a tuple.
        return apply(reduction, given)
    language = _language()
    is_bf16 = [each.dtype.is_bf16() for each in given]
    if not any(is_bf16):
        return apply(reduction, given)
    wide = tuple(each.to(language.float32) if each.dtype.is_bf16() else each for each in given)
    return tuple(
        result.to(language.bfloat16) if was_bf16 else result
        for result, was_bf16 in zip(apply(reduction, wide), is_bf16, strict=True)
    )


def _elementwise(function: Callable[..., torch.Tensor], *operands: Any) -> Any:
    language = _language()
    ones = language.zeros_like(sum(operands[1:], operands[0])) + 1  # The result's shape and type
    if ones.dtype not in (language.float32, language.float64):
        raise TypeError(f"libdevice has no {function.__name__} for {ones.dtype}")
    values = (torch.from_numpy((each * ones).handle.data) for each in operands)
    return language.tensor(type(ones.handle)(function(*values).numpy(), ones.dtype), ones.type)
