"""What `estimate_memory` returns."""

from dataclasses import asdict, dataclass, replace
from importlib import import_module
from typing import Any, Self

from ampcourse._tables import Rows
from ampcourse.emulation.gpus import Gpu
from ampcourse.planning.display import Shown

LEFT_OUT = (
    "Left out: the batch, the scratch memory of most operations, evaluation, and what DDP, FSDP or "
    "torch.compile change."
)
NO_BF16 = "It has no bf16 hardware, so bf16 is slow there and its attention keeps all scores."
# What a GPU needs beyond the tensors. docs/benchmarks.md compares these with published peaks.
ALLOCATOR_SLACK, CONTEXT_BYTES = 0.17, 600_000_000


@dataclass(frozen=True)
class Budget:
    """Bytes for one step. The parts are not all at their largest at once, so `peak` is no sum.

    Attributes:
        weights: The weights and buffers.
        gradients: The gradients of the weights that train.
        optimizer: The optimizer's state.
        activations: What the forward pass leaves for the backward pass.
        peak: The most that all tensors take at once.
        needed: What a GPU has to have, with the allocator's slack and CUDA's context, or None.
        fits: Whether the named card has that much, or None if no card was named.
    """

    weights: int
    gradients: int
    optimizer: int
    activations: int
    peak: int
    needed: int | None = None
    fits: bool | None = None

    def on(self, card: Gpu | None) -> Self:
        """Returns the budget with what it needs on a GPU, and whether it fits this one.

        :meta private:
        """
        needed = round(self.peak * (1 + ALLOCATOR_SLACK)) + CONTEXT_BYTES
        return replace(self, needed=needed, fits=needed <= card.total_memory if card else None)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


class Budgets(Shown, dict[str, Budget]):
    """A `Budget` for each recipe, by its name."""

    #: What the estimate assumed about the device, in words
    assumptions = ""

    def to_dict(self) -> dict[str, Any]:
        """Returns plain values, ready for `json.dump`."""
        recipes = {name: budget.to_dict() for name, budget in self.items()}
        return {
            "format": 1,
            "recipes": recipes,
            "assumptions": self.assumptions,
            "left_out": LEFT_OUT,
        }

    def plot(self) -> Any:
        """Returns a matplotlib figure of what each recipe needs, or without a GPU of its peak."""
        size, unit = self._unit()
        amounts = {name: (budget.needed or budget.peak) / size for name, budget in self.items()}
        title = "Memory needed" if any(b.needed for b in self.values()) else "Peak memory"
        # By name, since the library itself must work without matplotlib.
        return import_module("ampcourse.plots").bars(amounts, title, label="{:.1f} " + unit)

    def _parts(self) -> list[str | Rows]:
        size, unit = self._unit()

        def cell(value: int | bool) -> str:
            return ("no", "yes")[value] if isinstance(value, bool) else f"{value / size:.2f}"

        known = {
            name: {part: value for part, value in asdict(budget).items() if value is not None}
            for name, budget in self.items()
        }
        rows = [[name, *map(cell, parts.values())] for name, parts in known.items()]
        return [[[unit, *next(iter(known.values()))], *rows], self.assumptions, LEFT_OUT]

    def _unit(self) -> tuple[float, str]:
        return (1e9, "GB") if max(budget.peak for budget in self.values()) > 2e9 else (1e6, "MB")
