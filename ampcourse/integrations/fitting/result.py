"""What `fit` returns."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

from ampcourse._tables import Rows
from ampcourse.planning.budgets import Budget
from ampcourse.planning.display import Code, Shown

_ESTIMATE = (
    "The figures are estimates for the largest batch, or for one text where none fits. They cover "
    'training with accumulation on one card, and not evaluating or generating. "Other" is what '
    "the loss and the backward pass need for a moment, the allocator's slack and CUDA's context."
)


class Row(NamedTuple):
    """`budget` is that of the largest batch. If that is 0, it is that of one text."""

    largest_batch: int
    budget: Budget

    def gigabytes(self) -> dict[str, float]:
        """Returns what takes the memory. "other" is all that the step and CUDA need besides."""
        budget = self.budget
        parts = {
            "weights": budget.weights,
            "gradients": budget.gradients,
            "optimizer": budget.optimizer,
            "activations": budget.activations,
        }
        parts["other"] = (budget.needed or 0) - sum(parts.values())
        return {name: nbytes / 1e9 for name, nbytes in parts.items()}


@dataclass(frozen=True, repr=False)
class Fit(Shown):
    """The recipes that fit a card.

    Attributes:
        heading: What was estimated.
        usable_bytes: The card's memory.
        recipes: The `largest_batch` and the `budget` of each recipe, the fastest first.
        chosen: The first recipe that fits, or None.
        lines: Python that sets up Trainer with that recipe.
        way_out: If nothing fits, which card or which saving would.
        warnings: The traps that this model and card have.
    """

    heading: str
    usable_bytes: int
    recipes: dict[str, Row]
    chosen: str | None
    lines: str
    way_out: str
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Returns plain values, ready for `json.dump`."""
        recipes = {
            name: {"largest_batch": row.largest_batch, **row.budget.to_dict()}
            for name, row in self.recipes.items()
        }
        return {"format": 1, **vars(self), "recipes": recipes}

    def plot(self) -> Any:
        """Returns a matplotlib figure of what takes the memory under each recipe."""
        rows = {
            f"{name}\nlargest batch: {row.largest_batch}": row.gigabytes()
            for name, row in self.recipes.items()
        }
        # By name, since the library itself must work without matplotlib.
        draw = import_module("ampcourse.plots").stacked_bars
        return draw(rows, "Memory needed", label="{:.1f} GB", limit=self.usable_bytes / 1e9)

    def _parts(self) -> list[str | Rows]:
        parts = next(iter(self.recipes.values())).gigabytes()
        table = [["recipe", "largest batch", "GB", *parts]]
        for name, row in self.recipes.items():
            sizes = (sum(row.gigabytes().values()), *row.gigabytes().values())
            table.append(
                [name, str(row.largest_batch or "does not fit"), *(f"{n:.1f}" for n in sizes)]
            )
        outcome = (
            [f"For Trainer, with {self.chosen}:", Code(self.lines)]
            if self.chosen
            else [self.way_out]
        )
        return [self.heading, table, _ESTIMATE, *outcome, *(f"Note: {w}" for w in self.warnings)]
