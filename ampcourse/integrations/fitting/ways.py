"""The ways to set up a fine-tuning that `fit` compares."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

_USUAL_RANK = 16


@dataclass(frozen=True)
class Way:
    recipe: str  # One of `estimate_memory`'s
    length: int
    lora: int | None = None
    bits: int | None = None  # Of the frozen weights
    has_checkpointing: bool = False
    has_8bit_adam: bool = False
    has_chunked_loss: bool = False

    @property
    def name(self) -> str:
        extras = {"checkpointing": self.has_checkpointing, "8-bit Adam": self.has_8bit_adam}
        return ", ".join([self.recipe, *(name for name, is_on in extras.items() if is_on)])

    @property
    def narrow_type(self) -> torch.dtype:
        return torch.float16 if self.recipe.startswith("fp16") else torch.bfloat16

    @property
    def loaded_as(self) -> torch.dtype:
        """Weights that train need fp32 or Kahan's compensation. Frozen ones need neither."""
        return self.narrow_type if self.lora or self.recipe == "bf16-kahan" else torch.float32


def ways_from(plain: Way) -> Iterator[Way]:
    """Yields the fastest first. Each later one gives up something to save memory."""
    yield plain
    yield (saving := replace(plain, has_checkpointing=True))
    if plain.lora:  # Adapters have too little state for the rest to matter.
        return
    if plain.narrow_type == torch.bfloat16:
        yield replace(saving, recipe="bf16-kahan")
    yield replace(saving, has_8bit_adam=True)


def savings_from(plain: Way, *, can_chunk: bool) -> Iterator[tuple[str, Way]]:
    """Yields ever larger changes to what was asked for, each with its options for the command."""
    way, options = replace(plain, has_checkpointing=True), []
    if not way.lora:
        way = replace(way, lora=_USUAL_RANK)
        options.append(f"--lora {_USUAL_RANK}")
        yield " ".join(options), way
    if way.bits != 4:
        way = replace(way, bits=4)
        options.append("--4bit")
        yield " ".join(options), way
    if can_chunk and not way.has_chunked_loss:
        way = replace(way, has_chunked_loss=True)
        options.append("--chunked-loss")
        yield " ".join(options), way
    while way.length >= 512:
        way = replace(way, length=way.length // 2)
        yield " ".join([*options, f"--length {way.length}"]), way
