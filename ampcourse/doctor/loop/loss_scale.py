"""Read from a loss's graph by what it has been multiplied."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.amp import GradScaler

from ampcourse._torch_internals import constant_factor
from ampcourse.doctor.thresholds import LIMITS
from ampcourse.tracing.sites import Line

_MARK = "ampcourse_loss_scale"
_DEPTH = 6
_PRODUCTS = {"MulBackward", "DivBackward"}
_LINEAR = _PRODUCTS | {
    f"{name}Backward" for name in ("Add", "Sub", "Neg", "Sum", "Mean", "Stack", "ToCopy", "View")
}


class LossScale:
    """The scale of the latest loss. It stays on the device until somebody asks for its value."""

    def __init__(self) -> None:
        self.scaler: GradScaler | None = None
        self.made_at: Line | None = None  # Of the latest scaler, if the doctor saw that
        self.by_hand = 1.0
        self._terms: list[torch.Tensor | float] = [1.0]
        self._latest_mark: torch.Tensor | None = None

    @property
    def of_terms(self) -> set[float]:
        """Return, for each term of the loss, the product of the scales that it was given."""
        return set(map(float, self._terms))

    @property
    def value(self) -> float:
        return max(self.of_terms) * self.by_hand

    def mark(self, scaled: torch.Tensor, scale: torch.Tensor) -> None:
        if node := _behind_aliases(scaled.grad_fn):
            node.metadata[_MARK] = self._latest_mark = scale

    def note_loss(self, loss: torch.Tensor, *, may_read: bool) -> None:
        latest, self._latest_mark = self._latest_mark, None
        self._terms = [*scales_in(loss)] if may_read or latest is None else [latest]
        self.by_hand = 1.0 if self.scaler else _hand_made_scale(loss)

    def unscaled(self, loss: torch.Tensor) -> torch.Tensor:
        return loss.float() / max(self._terms) / self.by_hand


def scales_in(loss: torch.Tensor) -> set[float]:
    return _scales_behind(loss.grad_fn, _DEPTH) if loss.grad_fn else {1.0}


def weights_in(loss: torch.Tensor) -> list[float]:
    """The plain numbers by which the loss and its terms are multiplied, without the scale."""
    return list(_weights_behind(loss.grad_fn, _DEPTH)) if loss.grad_fn else []


def _scales_behind(node: Any, depth: int) -> set[float]:
    node = _behind_aliases(node)
    own = float(node.metadata.get(_MARK, 1.0))
    found = {scale for term in _terms(node, depth) for scale in _scales_behind(term, depth - 1)}
    if found and _kind(node) in _PRODUCTS:  # A factor's scale is the whole product's.
        found = {max(found)}
    return {own * scale for scale in found or {1.0}}


def _weights_behind(node: Any, depth: int) -> Iterator[float]:
    node = _behind_aliases(node)
    if _MARK not in node.metadata and (factor := _factor(node)) is not None:
        yield abs(factor)
    for term in _terms(node, depth):
        yield from _weights_behind(term, depth - 1)


def _hand_made_scale(loss: torch.Tensor) -> float:
    """The power of two in `(loss * 1024).backward()`, or 1."""
    factor = (loss.grad_fn and _factor(_behind_aliases(loss.grad_fn))) or 1.0
    is_a_scale = factor >= LIMITS.least_hand_made_scale and math.frexp(factor)[0] == 0.5
    return factor if is_a_scale else 1.0


def _factor(node: Any) -> float | None:
    if _kind(node) != "MulBackward" or len(_terms(node, 1)) != 1:
        return None
    factor = torch.as_tensor(constant_factor(node))
    return float(factor) if factor.numel() == 1 else None


def _terms(node: Any, depth: int) -> list[Any]:
    is_linear = depth and _kind(node) in _LINEAR
    return [term for term, _ in node.next_functions if term] if is_linear else []


def _kind(node: Any) -> str:
    return str(node.name()).rstrip("0123456789")


def _behind_aliases(node: Any) -> Any:
    """Return the first node that is no alias. A tensor subclass adds one to each operation."""
    while node and _kind(node) == "AliasBackward":
        node = node.next_functions[0][0]
    return node
