"""Simulate fp8 training: each linear layer and convolution sees rounded inputs and weights.

forward:   y = layer(round(x), round(weight))      in bf16, whose sums are in fp32
backward:  y's gradient is rounded to e5m2, before it meets the same rounded x and weight
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ampcourse._torch_internals import own_parameters
from ampcourse.precision.layer_precision import is_layer
from ampcourse.precision.plans import planned_type
from ampcourse.tracing.tracer import untraced

TYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def rounded(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The scale is a power of two, so that bf16 holds the result exactly."""
    if not values.numel():
        return values
    with untraced():
        room = torch.finfo(dtype).max / values.abs().max().float().clamp(min=1e-30)
        scale = room.log2().floor().exp2()
        return ((values.float() * scale).to(dtype).float() / scale).to(values.dtype)


class _Round(torch.autograd.Function):
    """Rounds the values to one type, or their gradient to another."""

    @staticmethod
    def forward(ctx: Any, values: Any, dtype: Any, gradient_dtype: Any) -> torch.Tensor:
        ctx.dtype = gradient_dtype
        return rounded(values, dtype) if dtype else values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:  # type: ignore[override]
        return rounded(gradient, ctx.dtype) if ctx.dtype else gradient, None, None


def is_simulated(module: nn.Module) -> bool:
    """Whether a layer runs in fp8. Its weight decides, since GPT-2 has a class of its own."""
    weight = own_parameters(module).get("weight")
    others = nn.Embedding | nn.EmbeddingBag | nn.LayerNorm | nn.RMSNorm
    has_matrix = weight is not None and weight.is_floating_point() and weight.squeeze().dim() > 1
    is_product = has_matrix and is_layer(module) and not isinstance(module, others)
    return is_product and planned_type(module) is None


@contextmanager
def simulating(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Layers that a precision plan covers are left out."""

    def before(module: nn.Module, args: Any) -> Any:
        own_parameters(module)["weight"] = _Round.apply(module.weight, dtype, None)
        return tuple(_Round.apply(x, dtype, None) if _is_float(x) else x for x in args)

    def after(weight: Any, module: nn.Module, _: Any, output: Any) -> Any:
        own_parameters(module)["weight"] = weight
        return _Round.apply(output, None, torch.float8_e5m2) if _is_float(output) else None

    with ExitStack() as hooks:
        for module in model.modules():
            if is_simulated(module):
                put_back = partial(after, module.weight)
                hooks.callback(put_back, module, None, None)  # An interrupt skips all hooks.
                hooks.enter_context(module.register_forward_pre_hook(before))
                hooks.enter_context(module.register_forward_hook(put_back, always_call=True))
        yield


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
