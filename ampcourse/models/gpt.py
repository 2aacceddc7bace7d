"""A language model that predicts the next character. It has the parts of a large one."""

from collections import OrderedDict
from typing import Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from ampcourse._install import bundled
from ampcourse.data import CHARACTERS

# For each attention layer, the keys and the values of the tokens that it has seen so far.
Cache = dict[nn.Module, tuple[torch.Tensor, torch.Tensor]]


class RMSNorm(nn.Module):
    """Divides each token's vector by its root mean square, which it works out in fp32."""

    def __init__(self, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        wide = _at_least_fp32(x)
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        return self.weight * normed.to(x.dtype)


class Rotary(nn.Module):
    """Turns pairs of features by angles that grow with the position, pairing them as Llama does."""

    def forward(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """`x` is (batch, heads, tokens, features), and `positions` has an integer a token."""
        # The frequencies are no buffer, because model.bfloat16() would round a buffer.
        first, second = _at_least_fp32(x).chunk(2, dim=-1)
        pairs = first.shape[-1]
        frequencies = 10_000 ** -(torch.arange(pairs, device=x.device, dtype=first.dtype) / pairs)
        angles = positions[:, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Attention(nn.Module):
    """Lets each token read from itself and from the tokens before it."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.rotary: nn.Module = Rotary()
        self.out = nn.Linear(width, width, bias=False)

    def forward(
        self, x: torch.Tensor, positions: torch.Tensor, cache: Cache | None = None
    ) -> torch.Tensor:
        queries, keys, values = (
            self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        queries, keys = self.rotary(queries, positions), self.rotary(keys, positions)
        visible = None
        if cache is not None:
            if self in cache:
                keys = torch.cat([cache[self][0], keys], dim=2)
                values = torch.cat([cache[self][1], values], dim=2)
                # is_causal would line the first query up with the first key, which is an older one.
                new, seen = queries.shape[2], keys.shape[2]
                visible = torch.ones(new, seen, dtype=torch.bool, device=x.device).tril(seen - new)
            cache[self] = keys, values
        mixed = F.scaled_dot_product_attention(
            queries, keys, values, visible, is_causal=visible is None
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    """Attention and then a small MLP. Each adds its result to the tokens' vectors."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(width)
        self.attention = Attention(width, heads)
        self.mlp_norm = RMSNorm(width)
        self.mlp = nn.Sequential(
            OrderedDict(
                up=nn.Linear(width, 4 * width, bias=False),
                gelu=nn.GELU(),
                down=nn.Linear(4 * width, width, bias=False),
            )
        )

    def forward(
        self, x: torch.Tensor, positions: torch.Tensor, cache: Cache | None = None
    ) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x), positions, cache)
        return x + self.mlp(self.mlp_norm(x))


class SmallGPT(nn.Module):
    """A GPT with RMSNorm and rotary positions. At its default size it has 110,912 weights.

    Args:
        width: The length of each token's vector.
        depth: The number of blocks.
        heads: The number of attention heads, among which the width is divided.

    Example:
        >>> logits = ampcourse.models.SmallGPT()(ampcourse.data.encode("Hello")[None])
    """

    def __init__(self, width: int = 64, depth: int = 2, heads: int = 4) -> None:
        super().__init__()
        if heads < 1 or width % (2 * heads):
            raise ValueError(
                f"width is {width} and heads is {heads}. Each head turns its features in pairs, so "
                "use a width that is a multiple of twice the number of heads."
            )
        self.embed = nn.Embedding(len(CHARACTERS), width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm = RMSNorm(width)
        self.head = nn.Linear(width, len(CHARACTERS), bias=False)

    @classmethod
    def pretrained(cls) -> Self:
        """The default size, in fp32, trained on windows of 64 characters of the bundled text."""
        model = cls()
        with np.load(bundled("data", "small_gpt.npz")) as stored:
            model.load_state_dict({name: torch.from_numpy(stored[name]) for name in stored})
        return model

    def forward(
        self, tokens: torch.Tensor, start: int = 0, cache: Cache | None = None
    ) -> torch.Tensor:
        """Return the logits of each next token, with the shape (batch, tokens, 96).

        Args:
            tokens: Integers of the shape (batch, tokens), as `ampcourse.data.encode` gives them.
            start: The position of the first of them.
            cache: A dictionary, empty at first, in which the model keeps what it has seen. A later
                call with the same one needs only the new tokens, and their `start`.
        """
        positions = torch.arange(start, start + tokens.shape[1], device=tokens.device)
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, positions, cache)
        return self.head(self.norm(x))

    @torch.no_grad()
    def generate(self, tokens: torch.Tensor, count: int, temperature: float = 1.0) -> torch.Tensor:
        """Append `count` tokens to each row, each drawn after reading the last 64."""
        if not temperature > 0:
            raise ValueError(f"temperature is {temperature}. Use a number above 0.")
        for _ in range(count):
            logits = self(tokens[:, -64:])[:, -1].float()
            drawn = torch.multinomial((logits / temperature).softmax(-1), 1)
            tokens = torch.cat([tokens, drawn], dim=1)
        return tokens


def _at_least_fp32(x: torch.Tensor) -> torch.Tensor:
    """Widen a tensor to fp32, but keep float64, so that such a model can be the reference."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
