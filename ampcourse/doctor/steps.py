"""The doctor's view of a training step: its phases, and the places where harm shows.

A suspect counts only when it reaches one of these: a module's output, the loss, a parameter's
gradient, or a tensor that outlives the step.
"""

import math
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ampcourse.doctor.casebook import Entry, Harm
from ampcourse.doctor.divergence import Divergence
from ampcourse.doctor.evidence import collapsed_sequence
from ampcourse.doctor.examiner import Examiner
from ampcourse.doctor.finite import tied_outputs
from ampcourse.doctor.hooks import around
from ampcourse.doctor.inquiry import GROSS
from ampcourse.doctor.measures import Span, is_finite, rms, span, total_norm
from ampcourse.doctor.operations import Call, floats_in, is_narrow
from ampcourse.doctor.scaling import ScaleAudit, mark_scaled
from ampcourse.doctor.shadows import Suspect
from ampcourse.doctor.skips import Skips
from ampcourse.precision.containers import tensors_in
from ampcourse.precision.optimizer import MixedOptimizer

# The error that a suspect must still have when it leaves a module.
_NOTICEABLE = 0.05


class StepExaminer(Examiner):
    """Its user says when steps begin and end. It finds optimizers and scalers itself."""

    _current: "StepExaminer | None" = None

    def __init__(self) -> None:
        super().__init__()
        self.audit = ScaleAudit(self.casebook, self.here)
        self.skips, self.divergence = Skips(), Divergence()
        self.outputs: dict[str, Span] = {}
        self.gradients: dict[str, Span] = {}
        self.dtype: torch.dtype | None = None  # The 16-bit type that layers give
        self.is_ruined = self.has_seen_the_model = False
        self.steps_looked_at = 0
        self._thread = threading.get_ident()
        self._has_looked_away = True
        self._in_backward = self._in_scaler_step = self._model_has_run = False
        self._overflow: tuple[Suspect, float] | None = None
        self._spoiled_loss: Suspect | None = None
        self._had_backward = self._draws_ranges = False

    # What a subclass may want to know.

    def meets(self, thing: Any) -> None:
        """An optimizer or a scaler is about to be used."""

    def has_tried_to_update(self, optimizer: Any) -> None:
        """`optimizer` is None if a scaler or the caller decided on it."""

    def __enter__(self) -> Self:
        if StepExaminer._current:
            raise RuntimeError(
                "The doctor is at work already. Use one diagnose or watch at a time."
            )
        super().__enter__()
        StepExaminer._current = self
        undo = self._undo
        undo.callback(setattr, StepExaminer, "_current", None)
        undo.enter_context(around(torch.autograd, "backward", self._backward))
        undo.enter_context(around(torch.autograd, "grad", self._grad))
        undo.enter_context(around(GradScaler, "scale", self._scale))
        undo.enter_context(around(GradScaler, "unscale_", self._unscale))
        undo.enter_context(around(GradScaler, "step", self._scaler_step))
        undo.enter_context(around(GradScaler, "update", self._scaler_update))
        undo.enter_context(register_optimizer_step_pre_hook(self._before_update))
        undo.enter_context(register_optimizer_step_post_hook(self._after_update))
        return self

    def _is_ours(self) -> bool:
        return threading.get_ident() == self._thread

    def add_optimizer(self, optimizer: Optimizer) -> None:
        optimizer = optimizer.optim if isinstance(optimizer, MixedOptimizer) else optimizer
        if optimizer not in self.stored.optimizers:
            self.stored.optimizers.append(optimizer)
            self.meets(optimizer)

    def open_step(self, *, look: bool = True, close: bool = True) -> None:
        self.begin_step()
        self.is_looking = look and not self.is_ruined
        self.is_close = close and self.is_looking
        self._had_backward = self._model_has_run = False
        if not self.is_looking:
            self._has_looked_away = True
            self.ledger.clear()
            self.audit.forget_gradients()
            self.pause()
            return
        self.resume()
        self.steps_looked_at += 1
        self.casebook.close_looks += self.is_close
        self.casebook.last_step = self.step
        # The picture shows the first step that went wrong, and otherwise the latest.
        self._draws_ranges = self.is_close and not (self.casebook and self.outputs)
        self.take_stock()

    def take_stock(self, *, again: bool = False) -> None:
        with self.carefully():
            self.stored.find_parameters()
            if self.is_close:
                self.changes.begin()
            if self._has_looked_away or again:
                site = self.here("")
                self.poison.take_stock(site)
                for slot in self.stored.model_slots():
                    if slot.kind == "buffer" and (suspect := collapsed_sequence(slot, site)):
                        self._harm(suspect, Harm.WRONG_VALUES, "")
        self._has_looked_away = False

    def close_step(self) -> None:
        if not self.is_looking:
            return
        self.is_looking = False
        for suspect, consequence in self.unconfirmed:
            self._harm(suspect, Harm.NONFINITE, consequence)
        self.unconfirmed.clear()
        with self.carefully():
            self._judge_stored_tensors()
        if self._overflow and not self.is_ruined:
            self.skips.overflowed(self._overflow[0], self.step, self.audit, self._overflow[1])
        elif self._had_backward:
            self.skips.succeeded()
        self._overflow = self._spoiled_loss = None

    def _judge_stored_tensors(self) -> None:
        slots, site = list(self.stored.slots()), self.here("")
        self.is_ruined = self.poison.judge(slots, site, self._spoiled_loss)
        if not self.is_ruined:
            self.changes.judge(slots, site)
        # The next step's shadows start from what is really stored.
        for tensor in (
            [slot.tensor for slot in slots] + self.changes.written() if self.ledger else ()
        ):
            trace = self.ledger.get(tensor)
            if trace and not trace.is_nonfinite:
                self.ledger.forget(tensor)
        self.changes.clear()

    def note_call(self, call: Call) -> None:
        self.audit.note_call(call)

    def entries(self) -> list[Entry]:
        verdicts = self.skips.verdict(), self.divergence.verdict(self.casebook)
        return self.casebook.ranked([verdict for verdict in verdicts if verdict])

    def explains_an_error(self) -> bool:
        """Whether an exception may come from what was found, and not from a bug of its own."""
        return any(entry.harm <= Harm.NONFINITE for entry in self.entries())

    def _harm(self, suspect: Suspect, harm: Harm, consequence: str) -> None:
        self.casebook.add(suspect, harm, consequence, self.step)

    # The forward pass.

    def module_starts(self, module: nn.Module, inputs: Any) -> None:
        is_outermost = self.module is None and module in self.names
        if is_outermost and self.is_looking and not self._in_backward and self._is_ours():
            self.phase = "forward"
            self.resume()
            self._judge_batch(inputs)

    def _judge_batch(self, inputs: Any) -> None:
        """What goes wrong before the model is called has gone wrong in making the batch."""
        tensors = floats_in(tensors_in(inputs)) if self.ledger.has_suspects else []
        for suspect in filter(None, map(self.ledger.suspect_in, tensors)):
            if suspect.site.module is None and not self._model_has_run:
                suspect.site = suspect.site._replace(phase="forward", step=self.step)
                if suspect.cause == "not_precision" and not suspect.is_intended:
                    suspect.cause = "bad_input"
        self._model_has_run = self.has_seen_the_model = True

    def module_ends(self, module: nn.Module, output: Any) -> None:
        if not self.is_looking or not (self.is_close or self.ledger.has_suspects):
            return
        name, is_outermost = self.names[module], self.module is None
        what = f"The output of {name}" if name else "The model's output"
        with self.carefully():
            tensors = floats_in(tensors_in(output))
            if self._draws_ranges and tensors and module._parameters:
                self._draw(self.outputs, name, tensors[0])
            for tensor in tensors if not self._in_backward else []:
                self._judge_values(tensor, what, with_underflow=is_outermost)
                if is_outermost:
                    self.suspect_result(tensor, what)
                    self._judge_ties(tensor)

    def _judge_ties(self, output: torch.Tensor) -> None:
        """Only for inference, since a model that has not learnt yet often gives one answer."""
        trace, shadow = self.ledger.get(output), self.ledger.shadow(output)
        if self.stored.optimizers or output.requires_grad or not trace or shadow is None:
            return
        if suspect := tied_outputs(output, shadow, trace):
            self._harm(suspect, Harm.WRONG_VALUES, "")

    def _draw(self, ranges: dict[str, Span], name: str, tensor: torch.Tensor) -> None:
        shadow = self.ledger.shadow(tensor)
        if found := span(tensor if shadow is None else shadow):
            ranges[name] = found
        if is_narrow(tensor) and self.dtype != torch.float16:
            self.dtype = tensor.dtype

    def judge_returned(self, result: Any) -> None:
        """Without a backward pass there is no loss to look at, but the step may return one."""
        if self.is_looking and not self._had_backward:
            with self.carefully():
                for tensor in floats_in(tensors_in(result)):
                    self._judge_values(tensor, "The result", with_underflow=True)
                    self.suspect_result(tensor, "The result")

    def _judge_values(self, tensor: torch.Tensor, what: str, *, with_underflow: bool) -> None:
        """A branch whose values vanish may be meant to be small, so that needs more proof."""
        trace = self.ledger.get(tensor)
        if not trace or not trace.suspect or not _NOTICEABLE <= trace.strength < math.inf:
            return
        if trace.suspect.cause != "underflow" or (with_underflow and trace.strength >= GROSS):
            text = f"{what} is finite, but off by {trace.error:.0%}."
            self._harm(trace.suspect, Harm.WRONG_VALUES, text)

    # The backward pass.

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

    # The scaler and the optimizer.

    def _use(self, scaler: GradScaler) -> bool:
        if not scaler.is_enabled() or not self._is_ours():
            return False
        if scaler is not self.audit.scaler:
            self.audit.scaler = scaler
            self.meets(scaler)
        return self.is_looking

    def _scale(self, scale: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        is_followed = self._use(scaler)
        self.audit.check_penalty()
        scaled = scale(scaler, outputs)
        if is_followed:
            with self.carefully():
                mark_scaled(scaled, scaler.get_scale())
        return scaled

    def _unscale(self, unscale: Callable[..., None], scaler: GradScaler, optimizer: Any) -> None:
        if self._use(scaler) and not self._in_scaler_step:
            with self.carefully():
                self.audit.before_unscaling(scaler, optimizer, "unscale_")
        self._noting_refusals("unscale_", lambda: unscale(scaler, optimizer))

    def _scaler_step(
        self, step: Callable[..., Any], scaler: GradScaler, optimizer: Any, *args: Any, **kw: Any
    ) -> Any:
        if isinstance(optimizer, Optimizer) and self._is_ours():
            self.add_optimizer(optimizer)
        if self._use(scaler):
            with self.carefully():
                self.audit.before_unscaling(scaler, optimizer, "step")
        self._in_scaler_step = scaler.is_enabled()
        try:
            return self._noting_refusals("step", lambda: step(scaler, optimizer, *args, **kw))
        finally:
            self._in_scaler_step = False
            if isinstance(optimizer, Optimizer):
                self.audit.before_step(optimizer, through_scaler=True)
                self.has_tried_to_update(optimizer)

    def _scaler_update(self, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._noting_refusals("update", lambda: update(*args, **kwargs))
        if args[0].is_enabled():
            self.has_tried_to_update(None)

    def _noting_refusals(self, op: str, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except (RuntimeError, ValueError, AssertionError) as error:
            if self._is_ours() and not self.stepping:
                self.audit.note_refusal(op, error)
            raise

    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._is_ours():
            return
        self.add_optimizer(optimizer)
        self.phase, self.stepping = "optimizer", type(optimizer).__name__
        self.divergence.updates += 1
        if not self.is_looking:
            return
        self.divergence.last_update = self.here("step")
        self.divergence.learning_rate = max(float(g.get("lr", 0)) for g in optimizer.param_groups)
        with self.carefully():
            self.audit.before_step(optimizer, through_scaler=self._in_scaler_step)
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        has_closure = len(args) > 1 or kwargs.get("closure")
        has_fp16 = any(weight.dtype == torch.float16 for weight in weights)
        if not (self.is_close or has_closure or has_fp16 or self.ledger.has_suspects):
            self.pause()  # What it leaves behind is tested when the step ends.

    def _after_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._is_ours():
            return
        self.stepping = ""
        if self.is_looking:
            self.resume()
        self.has_tried_to_update(optimizer)


def _is_for_the_scaler(suspect: Suspect) -> bool:
    return suspect.cause == "overflow" and suspect.site.phase == "backward"
