"""What ran in a run, and what of it the doctor could not see."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, repr=False)
class Coverage:
    """What a report rests on.

    `operations` counts those that were examined, by the type of their result. `loss_scale` is the
    latest one, or None if the loss was not scaled. `unseen` has a sentence for each part that could
    not be examined, and `replaced` for each request for 16 bits that torch or a framework dropped.
    Casting or moving values does not count for `computed_in_16_bits`. `missed_training` says where
    the training may have been, if the command saw none. `tf32` counts the fp32 products that were
    allowed to use TF32, by the line that would turn it off for them.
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
