"""Convert a model's weights to 16 bits, except those of its normalisation layers."""

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from ampcourse._containers import cast_floats
from ampcourse.precision.policy import parse_dtype

M = TypeVar("M", bound=nn.Module)
Norms = tuple[type[nn.Module], ...]

BATCH_NORMS: Norms = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
# With fp32 weights, these refuse a 16-bit input on some devices, which BatchNorm never does.
_NEED_FP32_INPUT: Norms = (
    *(nn.LayerNorm, nn.GroupNorm, nn.RMSNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)


def half_with_float_norms(model: M, dtype: torch.dtype | str = torch.float16) -> M:
    """Convert a model to 16 bits, but leave its normalisation layers in fp32, digit for digit.

    The model is converted in place and returned. It takes and returns tensors of `dtype`.

    Args:
        model: Any module.
        dtype: torch.float16 or torch.bfloat16.

    Example:
        >>> logits = ampcourse.half_with_float_norms(model)(images.half())
    """
    convert_weights(model, parse_dtype(dtype), (*BATCH_NORMS, *_NEED_FP32_INPUT))
    return model


def require_convertible(model: nn.Module, dtype: torch.dtype, float_norms: Norms) -> None:
    for name, module, target in _targets(model, dtype, float_norms):
        for own_name, weight in (
            *module.named_parameters(name, False),
            *module.named_buffers(name, False),
        ):
            if nn.parameter.is_lazy(weight):
                raise ValueError(f"{own_name} is not initialised. Run the lazy model once first.")
            if (
                not weight.is_floating_point()
                or weight.is_meta
                or weight.is_sparse
                or weight.dtype == target
            ):
                continue
            # A buffer's -1e9 is a mask, and works as -inf too.
            overflows = torch.isinf if isinstance(weight, nn.Parameter) else torch.isposinf
            if (weight.isfinite() & overflows(weight.to(target))).any():
                raise ValueError(
                    f"{own_name} holds {weight.abs().max():g}, which would be infinite in "
                    f"{target}. "
                    "Nothing was converted. Use bfloat16, or autocast with fp32 weights."
                )


def convert_weights(model: nn.Module, dtype: torch.dtype, float_norms: Norms) -> None:
    require_convertible(model, dtype, float_norms)
    for _, module, target in _targets(model, dtype, float_norms):
        # Assigning to .data keeps each tensor's identity, for optimizers and for tied weights.
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if tensor.is_floating_point():
                gradient, tensor.grad = tensor.grad, None
                tensor.data = tensor.data.to(target)
                tensor.grad = cast_floats(gradient, target)
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
        if target != dtype and isinstance(module, _NEED_FP32_INPUT):
            if not hasattr(module, "_ampcourse_output_type"):
                module.register_forward_pre_hook(_widen_input, with_kwargs=True)
                module.register_forward_hook(_narrow_output)
            vars(module)["_ampcourse_output_type"] = dtype


def _targets(
    model: nn.Module, dtype: torch.dtype, float_norms: Norms
) -> Iterator[tuple[str, nn.Module, torch.dtype]]:
    for name, module in model.named_modules():
        yield name, module, torch.float32 if isinstance(module, float_norms) else dtype


def _widen_input(norm: nn.Module, args: Any, kwargs: Any) -> Any:
    return cast_floats((args, kwargs), torch.float32)


def _narrow_output(norm: nn.Module, args: Any, output: Any) -> Any:
    layer = getattr(vars(norm).get("forward"), "layer", None)
    if layer and layer.dtype:
        return output  # A precision plan has the say here.
    return cast_floats(output, vars(norm)["_ampcourse_output_type"])
