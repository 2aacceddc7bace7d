"""Pictures with controls. Where scripts do not run, each shows a static picture in its place."""

import base64
import html
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from ampcourse.models import SmallGPT
from ampcourse.numerics.formats import float_format
from ampcourse.numerics.quantisers import quantise
from ampcourse.numerics.rounding import round_to
from ampcourse.plots.amounts import stacked_bars
from ampcourse.plots.canvas import as_png
from ampcourse.plots.curves import lines
from ampcourse.plots.formats import bit_layout, exponent_histogram

_SCRIPTS = Path(__file__).with_name("scripts")


@dataclass(frozen=True, repr=False)
class Explorer:
    """An interactive picture for a notebook. `name` names its script, which gets `given`."""

    name: str
    description: str
    given: Mapping[str, Any]
    still: Figure

    def __repr__(self) -> str:
        return f"<Explorer: {self.description}>"

    def _repr_html_(self) -> str:
        tag = f"ampcourse-{self.name}"
        shared, own = ((_SCRIPTS / f"{n}.js").read_text("utf-8") for n in ("explorer", self.name))
        picture = base64.b64encode(as_png(self.still)).decode()
        return (
            f'<{tag} data-given="{html.escape(json.dumps(self.given, separators=(",", ":")))}">'
            f'<img alt="{self.description}" src="data:image/png;base64,{picture}"></{tag}>\n'
            f'<script>if (!customElements.get("{tag}")) {{\n{shared}\n'
            f'customElements.define("{tag}",\n{own});\n}}</script>'
        )


def explore_bits(value: float = 0.1) -> Explorer:
    """Type a number and see its bits in each format, or flip a bit and see the number.

    Args:
        value: The number to begin with.

    Example:
        >>> ampcourse.plots.explore_bits(65504)
    """
    formats = {
        each.name: (each.exponent_bits, each.mantissa_bits, each.specials == "ieee")
        for each in map(float_format, ("fp16", "bf16", "fp32", "e4m3", "e5m2"))
    }
    given = {"formats": formats, "value": repr(float(value))}
    return Explorer("bits", "The bits of a number", given, bit_layout(["fp16", "bf16"], value))


def explore_loss_scale(gradients: torch.Tensor) -> Explorer:
    """Move the loss scale, and see which gradients fp16 loses. Those that are zero do not count.

    Args:
        gradients: The true gradients, in fp32.

    Example:
        >>> ampcourse.plots.explore_loss_scale(1e-7 * torch.randn(1000))
    """
    sizes = gradients.detach().cpu().double().abs().flatten()
    if not sizes.isfinite().all() or not sizes.any():
        raise ValueError("The gradients must be finite, and not all zero. Compute them in fp32.")
    sizes = sizes[sizes > 0]
    counts = torch.stack(sizes.log2().floor().long().unique(return_counts=True), dim=1)
    scaled = (round_to(sizes * 2.0**power, "fp16") for power in range(33))
    fates = [(int((each == 0).sum()), int(each.isinf().sum())) for each in scaled]
    given = {"counts": counts.tolist(), "fates": fates, "total": len(sizes)}
    still = exponent_histogram({"with no scale": sizes}, "fp16")
    return Explorer("loss-scale", "Gradients against the range of fp16", given, still)


def explore_budget(
    models: Mapping[str, SmallGPT],
    cards: Mapping[str, tuple[float, float, float]],
    block_bytes: float,
) -> Explorer:
    """Choose a model, a card and a recipe, and see an AdamW step's memory and the roofline.

    Args:
        models: A GPT for each name. It may be on the meta device.
        cards: For each name, its gigabytes, its peak in FLOPs a second, and its bytes a second.
        block_bytes: What a block keeps for one token, divided by the model's width.

    Example:
        >>> card = (80, 989e12, 3350e9)
        >>> ampcourse.plots.explore_budget({"GPT": ampcourse.models.SmallGPT()}, {"H100": card}, 40)
    """
    sizes = {
        name: (gpt.embed.embedding_dim, len(gpt.blocks), sum(w.numel() for w in gpt.parameters()))
        for name, gpt in models.items()
    }
    bars = {
        name: {
            "weights, gradients and state": 16 * count / 1e9,
            "activations": 4096 * depth * width * block_bytes / 1e9,
        }
        for name, (width, depth, count) in sizes.items()
    }
    still = stacked_bars(bars, "fp32 weights and 4,096 tokens a step", label="{:.0f} GB")
    given = {"models": sizes, "cards": cards, "blockBytes": block_bytes}
    return Explorer("budget", "The memory and the roofline of a model on a card", given, still)


def explore_block(values: torch.Tensor) -> Explorer:
    """Grow the first of 32 values into an outlier, and see what each scaling does to the rest.

    Args:
        values: 32 numbers, with a typical size of 1.

    Example:
        >>> ampcourse.plots.explore_block(torch.randn(32))
    """
    if values.shape != (32,):
        raise ValueError(f"values has the shape {tuple(values.shape)}. Give one row of 32.")
    sizes: list[float] = [2, 3, 5, 8, 12, 20, 30, 50, 80, 120, 200, 300, 500, 1000]
    rows = values.detach().cpu().float().repeat(len(sizes), 1)
    rows[:, 0] = torch.tensor(sizes)
    hadamard = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5] * 5)
    rounded, errors = {}, {}
    for name in ("int8, one scale", "FP4, one scale", "MXFP4", "NVFP4"):
        plain = torch.stack([_through(name, row) for row in rows])
        rotated = torch.stack([_through(name, row @ hadamard) @ hadamard for row in rows])
        rounded[name] = torch.stack([plain, rotated]).double().round(decimals=4).tolist()
        shares = (plain - rows)[:, 1:].norm(dim=1) / rows[0, 1:].norm()
        errors[name] = dict(zip(sizes, (100 * shares).tolist(), strict=True))
    given = {"values": rows[0].tolist(), "sizes": sizes, "rounded": rounded}
    still = lines(errors, xlabel="outlier", ylabel="error of the others, in %", logx=True)
    return Explorer("block", "A row with an outlier, under each way of scaling", given, still)


def _through(name: str, row: torch.Tensor) -> torch.Tensor:
    if name == "FP4, one scale":
        scale = row.abs().max() / 6
        return round_to(row / scale, "e2m1") * scale
    scheme: Any = name.partition(",")[0].lower()
    return quantise(row, scheme).dequantise()
