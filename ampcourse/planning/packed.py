"""Layers and optimizers that take the memory of quantised ones, and compute nothing useful."""

import math
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer

from ampcourse.tracing.tensors import is_wrapper, unwrapped

# In QLoRA, 64 weights share an fp32 scale. That scale may itself be stored in 8 bits.
_BLOCK = 64
_BYTES_A_SCALE, _BYTES_A_QUANTISED_SCALE = 4, 1 + 4 / 256
_STATE_BLOCK, _SMALLEST_QUANTISED_STATE = 256, 4096


class _PackedProduct(torch.autograd.Function):
    """Each pass unpacks the weight for one product. Only the packed weight is kept between them."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, packed: torch.Tensor, outputs: int) -> torch.Tensor:
        ctx.packed, ctx.shape = packed, (outputs, x.shape[-1])
        return x @ packed.new_empty(ctx.shape, dtype=x.dtype).T

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:  # type: ignore[override]
        return gradient @ ctx.packed.new_empty(ctx.shape, dtype=gradient.dtype), None, None


class PackedLinear(nn.Module):
    """A frozen linear layer whose weight takes `nbytes` bytes."""

    def __init__(self, inputs: int, outputs: int, nbytes: int, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = inputs, outputs, bias
        packed = torch.empty(nbytes, dtype=torch.uint8, device="meta")
        self.weight = nn.Parameter(packed, requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        device = x.device.type
        narrow = x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x
        result = _PackedProduct.apply(narrow, self.weight, self.out_features)
        if self.bias is not None:
            result = result + self.bias.to(result.dtype)
        return result.to(x.dtype)  # As bitsandbytes does, also under autocast


def packed_layers(model: nn.Module, frozen_bits: int | None) -> dict[nn.Module, PackedLinear]:
    """Returns a replacement for each layer that is quantised, or that `frozen_bits` asks to be."""
    # transformers leaves the output layer as it is, and those that a model keeps in fp32.
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    wide, packed = layers_kept_in_fp32(model), {}
    for layer in model.modules():
        if sizes := _sizes_of(layer):
            is_spared = layer is head or layer in wide
            nbytes = _packed_bytes(layer.weight, *sizes, None if is_spared else frozen_bits)
            if nbytes:
                packed[layer] = PackedLinear(*sizes, nbytes, layer.bias)  # type: ignore[arg-type]
    return packed


def layers_kept_in_fp32(model: nn.Module) -> set[nn.Module]:
    """Returns those that a Hugging Face model refuses to load in fp16, such as T5's `wo`."""
    kept = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    return {layer for name, layer in model.named_modules() if kept & set(name.split("."))}


def _sizes_of(layer: Any) -> tuple[int, int] | None:
    if type(layer).__name__ == "Conv1D":  # GPT-2's linear layer
        return layer.nx, layer.nf
    # Other subclasses may do more, or never be called, as the one in nn.MultiheadAttention.
    is_bnb = isinstance(layer, nn.Linear) and type(layer).__module__.startswith("bitsandbytes")
    return (layer.in_features, layer.out_features) if type(layer) is nn.Linear or is_bnb else None


def _packed_bytes(weight: Any, inputs: int, outputs: int, bits: int | None) -> int:
    """Returns 0 for a weight that stays as it is."""
    if is_wrapper(weight):  # As torchao's are
        return 0 if weight.requires_grad else sum(part.nbytes for part in unwrapped(weight))
    own_bits = {"Params4bit": 4, "Int8Params": 8}.get(type(weight).__name__)
    bits = own_bits or (None if weight.requires_grad else bits)
    if bits == 4:
        has_small_scales = getattr(weight, "compress_statistics", True)
        scale = _BYTES_A_QUANTISED_SCALE if has_small_scales else _BYTES_A_SCALE
        return math.ceil(inputs * outputs * (1 / 2 + scale / _BLOCK))
    return outputs * (inputs + _BYTES_A_SCALE) if bits == 8 else 0


class FusedState(Optimizer):
    """Holds the state of an optimizer that updates in one kernel, with no further memory.

    Args:
        weights: What it trains.
        bits: For each number of the state. None means as many as the weight has.
        moments: How many such numbers there are for each weight.
    """

    def __init__(self, weights: Iterable[Any], bits: int | None = None, moments: int = 2) -> None:
        super().__init__(weights, {})
        self._bits, self._moments = bits, moments
        self._embeddings: set[torch.Tensor] = set()

    def with_wide_embeddings_of(self, model: nn.Module) -> Self:
        """Trainer has bitsandbytes keep the state of embeddings in 32 bits."""
        self._embeddings = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
        return self

    def bytes_for(self, weight: torch.Tensor) -> int:
        count = weight.numel()
        if self._bits is None:
            return self._moments * count * weight.itemsize
        if self._bits == 32 or count < _SMALLEST_QUANTISED_STATE or weight in self._embeddings:
            return self._moments * count * 4
        return self._moments * math.ceil(count * (self._bits / 8 + _BYTES_A_SCALE / _STATE_BLOCK))

    def step(self, closure: Any = None) -> Any:
        for weight in (weight for group in self.param_groups for weight in group["params"]):
            if weight.grad is not None and not self.state[weight]:
                size = self.bytes_for(weight)
                self.state[weight]["moments"] = weight.new_empty(size, dtype=torch.uint8)


def with_kernels_left_out(optimizer: Optimizer, model: nn.Module) -> Optimizer:
    """The kernels of bitsandbytes and torchao cannot run on fake tensors."""
    kind, package = type(optimizer), type(optimizer).__module__.partition(".")[0]
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    if package == "torchao" and kind.__name__.endswith(("4bit", "8bit", "Fp8")):
        return FusedState(weights, 4 if kind.__name__.endswith("4bit") else 8)
    if package == "bitsandbytes":
        has_one = any(base.__name__ == "Optimizer1State" for base in kind.__mro__)
        moments = 1 if has_one else 3 if "AdEMAMix" in kind.__name__ else 2
        bits = optimizer.args.optim_bits  # type: ignore[attr-defined]
        return FusedState(weights, bits, moments).with_wide_embeddings_of(model)
    return optimizer.with_wide_embeddings_of(model) if type(optimizer) is FusedState else optimizer
