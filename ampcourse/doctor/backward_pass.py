"""Harm that shows in the loss, or in the gradients of the parameters."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ampcourse.doctor.casebook import Harm
from ampcourse.doctor.divergence import Divergence
from ampcourse.doctor.forward_pass import ForwardExaminer
from ampcourse.doctor.inquiry import GROSS
from ampcourse.doctor.measures import Span, is_finite, rms, total_norm
from ampcourse.doctor.operations import Call, floats_in
from ampcourse.doctor.scaling import ScaleAudit
from ampcourse.doctor.shadows import Suspect


class BackwardExaminer(ForwardExaminer):
    def __init__(self) -> None:
        super().__init__()
        self.audit, self.divergence = ScaleAudit(self.casebook, self.here), Divergence()
        self.gradients: dict[str, Span] = {}
        self._overflow: tuple[Suspect, float] | None = None
        self._spoiled_loss: Suspect | None = None

    def has_tried_to_update(self, optimizer: Any) -> None:
        """`optimizer` is None if a scaler or the caller decided on it."""

    def note_call(self, call: Call) -> None:
        self.audit.note_call(call)

    def _backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kw: Any) -> None:
        if self._in_backward or not self._is_ours() or not self.is_looking:
            return backward(tensors, *args, **kw)
        root = tensors[0] if isinstance(tensors, list | tuple) and len(tensors) == 1 else tensors
        is_seeded = (args[0] if args else kw.get("grad_tensors")) is not None
        loss = root if isinstance(root, torch.Tensor) and not is_seeded else None
        scales: set[float] = set()
        loss_is_finite = True
        with self.carefully():
            scales = self.audit.before_backward(loss)
            loss_is_finite = loss is None or self._judge_loss(loss)

        reached: list[torch.Tensor] = []
        with ExitStack() as undo:
            for weight in self.stored.parameters():
                if weight.requires_grad and weight.is_leaf:
                    # This runs before DDP mixes in the other ranks' gradients.
                    hook = weight.register_post_accumulate_grad_hook
                    undo.enter_context(hook(lambda w: self._gradient_is_ready(w, reached)))
            undo.callback(setattr, self, "_in_backward", False)
            self.phase, self._in_backward, self.largest_overflow = "backward", True, 0.0
            backward(tensors, *args, **kw)
        self.phase, self._had_backward = "optimizer", True
        with self.carefully():
            self._judge_finished_gradients(reached, scales, loss_is_finite)
        return None

    def _grad(self, grad: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        gradients = grad(outputs, *args, **kwargs)
        if self.is_looking and kwargs.get("create_graph") and not self._in_backward:
            self.audit.note_gradients_for_a_penalty(outputs)
        return gradients

    def _judge_loss(self, loss: torch.Tensor) -> bool:
        shadow = self.ledger.shadow(loss)
        value = (loss if shadow is None else shadow).item() / self.audit.scale
        origin = self.ledger.suspect_in(loss)
        if not (origin and origin.cause == "bad_input"):
            self.divergence.note_loss(value, self.stored.parameters(), self.here("backward"))
        self.unconfirmed.clear()
        if is_finite(loss):
            self._judge_values(loss, "The loss", with_underflow=True)
            return True
        suspect = self.ledger.suspect_in(loss) or self.stranger(self.here("backward"), loss, loss)
        self._harm(suspect, Harm.NONFINITE, f"The loss is {loss.item()}.".replace("nan", "NaN"))
        self._spoiled_loss = self._spoiled_loss or suspect
        return False

    def _gradient_is_ready(self, weight: torch.Tensor, reached: list[torch.Tensor]) -> None:
        reached.append(weight)
        if not (self.is_close or self.ledger.has_suspects):
            return
        with self.carefully():
            for gradient in floats_in([weight.grad]):
                if self._draws_ranges and weight.dim() > 1:
                    self._draw(self.gradients, self.stored.name_of(weight), gradient)
                self._judge_gradient(weight, gradient)

    def _judge_gradient(self, weight: torch.Tensor, gradient: torch.Tensor) -> None:
        trace, shadow = self.ledger.get(gradient), self.ledger.shadow(gradient)
        if trace and not trace.suspect and trace.error > 1:
            self.changes.has_noise_for_a_gradient.add(self.stored.name_of(weight))
        if not trace or not trace.suspect or trace.is_nonfinite or shadow is None:
            return
        limit = GROSS / 2 if trace.suspect.cause == "lost_update" else 1.5 * GROSS
        if min(trace.error, trace.strength) < limit:
            return
        text = f"The gradient of {self.stored.name_of(weight)} is off by {trace.error:.0%}."
        if not gradient.any():
            text = f"The gradient of {self.stored.name_of(weight)} is all zero."
        if trace.suspect.cause == "underflow" and self._is_negligible(weight, rms(shadow)):
            self.casebook.note("negligible", f"{text} It is too small to matter in float32 too.")
        else:
            self._harm(trace.suspect, Harm.WRONG_VALUES, text)

    def _is_negligible(self, weight: torch.Tensor, scaled_size: float) -> bool:
        """Under a high loss scale, what still vanishes is mostly too small to train anything."""
        if self.audit.scale < 1024:
            return False
        size = scaled_size / self.audit.scale
        for optimizer in self.stored.optimizers:
            for group in optimizer.param_groups:
                if isinstance(group.get("eps"), float):  # It divides by the gradient's size.
                    return size < group["eps"]
                if any(weight is other for other in group["params"]):
                    return size * float(group.get("lr", 1.0)) < 1e-6 * rms(weight)
        return size < 1e-8

    def _judge_finished_gradients(
        self, weights: list[torch.Tensor], scales: set[float], loss_is_finite: bool
    ) -> None:
        norms = {weight: total_norm(floats_in([weight.grad])) for weight in weights}
        self.audit.after_backward(scales, norms)
        suspects = []
        for weight, size in norms.items() if self.ledger else ():
            for gradient in floats_in([weight.grad]):
                trace = self.ledger.get(gradient)
                if math.isfinite(size) and trace:
                    trace.is_gradient = True
                elif trace and trace.suspect and trace.is_nonfinite:
                    suspects.append(trace.suspect)
        if not suspects or not loss_is_finite:
            return
        # Only an overflow in the backward pass can be cured by a lower loss scale.
        suspect = min(suspects, key=lambda s: (_is_for_the_scaler(s), s.order))
        if _is_for_the_scaler(suspect):
            self._overflow = suspect, self.largest_overflow
        elif not (suspect.is_unsure and suspect.cause == "poisoned_state"):
            self._harm(suspect, Harm.NONFINITE, "The loss is finite, but its gradients are not.")
        if not self.audit.scaler:
            self.has_tried_to_update(None)


def _is_for_the_scaler(suspect: Suspect) -> bool:
    return suspect.cause == "overflow" and suspect.site.phase == "backward"
