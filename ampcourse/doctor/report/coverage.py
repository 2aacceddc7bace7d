"""What ran in a run, and what of it the doctor could not see."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, repr=False)
class Coverage:
    """What a report rests on.

    Attributes:
        operations: How many operations were examined, by the type of their result.
        scaler_active: Whether a loss scaler was switched on.
        loss_scale: The latest loss scale, or None if the loss was not scaled.
        unseen: A sentence for each part that could not be examined.
        replaced: A sentence for each request for 16 bits that torch or a framework dropped.
        computed_in_16_bits: Whether any arithmetic ran in 16 bits. Casts and moves do not count.
        missed_training: Where the training may have been, if the command saw none.
        tf32: How many fp32 products were allowed to use TF32, by the line that would turn it off.
    """

    operations: dict[str, int] = field(default_factory=dict)
    scaler_active: bool = False
    loss_scale: float | None = None
    unseen: tuple[str, ...] = ()
    replaced: tuple[str, ...] = ()
    computed_in_16_bits: bool = False
    missed_training: str = ""
    tf32: dict[str, int] = field(default_factory=dict)

    @property
    def used_16_bits(self) -> bool:
        return any(name not in ("float32", "float64") for name in self.operations)

    def sentences(self) -> list[str]:
        counts = ", ".join(f"{count:,} in {name}" for name, count in self.operations.items())
        if self.scaler_active:
            scaler = "A loss scaler was active"
            scaler += f", last at {self.loss_scale:g}." if self.loss_scale else "."
        elif self.loss_scale:
            scaler = (
                f"No loss scaler was active, but the loss was multiplied by {self.loss_scale:g}."
            )
        else:
            scaler = "No loss scaler was active."
        tf32 = [
            f"TF32 was allowed in {count:,} of the float32 products. `{line}` turns that off."
            for line, count in self.tf32.items()
        ]
        unseen = [f"Not seen: {text}" for text in self.unseen]
        return [f"Operations: {counts or 'none'}. {scaler}", *tf32, *unseen]

    def __repr__(self) -> str:
        return "\n".join(self.sentences())

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "operations": dict(self.operations),
            "tf32": dict(self.tf32),
            "unseen": list(self.unseen),
            "replaced": list(self.replaced),
        }
