"""The run has crashed because of a tensor's type."""

import re
from dataclasses import replace
from types import FrameType

import torch
from typing_extensions import override

from ampcourse._containers import tensors_in
from ampcourse.doctor.checks.base import Check, Outcomes
from ampcourse.doctor.checks.refusals import refusal_for
from ampcourse.doctor.events import Crash
from ampcourse.doctor.evidence import AUTOCAST, Cause, Evidence, Fact, Harm, Severity
from ampcourse.doctor.loop.listener import ScalerCall
from ampcourse.doctor.loop.stored import weights_of
from ampcourse.doctor.report.sentences import first_line
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.sites import Site, frames_of, owner, users_line
from ampcourse.tracing.tensors import floats_in, is_narrow, is_plain

# Torch tests many types before any operation runs. Then its message is all that there is.
_ABOUT_16_BITS = re.compile(r"Half|BFloat16|\bb?float16\b")
_ONE_TYPE = Fact(
    "Give them one type: cast the one that is made there with .to(other.dtype), or keep the "
    f"weights in float32 and run the forward pass and the loss under {AUTOCAST}."
)
_IN_FP32 = Fact("It has no kernel for that type. Call .float() on its inputs.")
_NO_SCALER = Fact(
    "bfloat16 needs no loss scale. Leave out the GradScaler, or give it enabled=False. In Trainer, "
    "write bf16=True in place of fp16=True."
)
_NORM_IN_ONE_TYPE = Fact(
    "On a GPU, only BatchNorm takes 16-bit inputs with float32 weights. Write "
    f"`norm(x.float()).to(x.dtype)`, or cast this norm with the model, or use {AUTOCAST}."
)
_WITH_LOGITS = Fact(
    "Leave out the sigmoid, and use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
)


class DtypeError(Check):
    @override
    def on_crash(self, crash: Crash) -> Outcomes:
        message = first_line(str(crash.error))
        if refusal_for(message):  # That has a check and a cure of its own.
            return
        if isinstance(crash.during, ScalerCall):
            evidence = self._unscaling(crash, message)
        elif isinstance(crash.during, Operation):
            evidence = self._in_an_operation(crash.during, message)
        else:
            evidence = self._before_an_operation(crash, message)
        if evidence:
            yield Harm(evidence, Severity.NONFINITE)

    def _unscaling(self, crash: Crash, message: str) -> Evidence | None:
        call = crash.during
        assert isinstance(call, ScalerCall)
        if not (narrow := [w for w in call.weights_with_gradients() if is_narrow(w)]):
            return None
        names = [self.run.stored.name_of(weight) for weight in narrow]
        fact = Fact(
            "the scaler refuses: {message}. {count} of the {all} trainable parameters are stored "
            "in {dtype}: {names:some}.",
            message=message,
            count=len(narrow),
            all=sum(weight.requires_grad for weight in weights_of(call.optimizer)),
            dtype=narrow[0].dtype,
            names=names,
        )
        remedy = Fact(
            "Store whatever is trained in float32, and keep autocast and the GradScaler. Add this "
            "before the optimizer is made:\n"
            "    for p in {model}.parameters(): "
            "p.data = p.data.float() if p.requires_grad else p.data",
            model=self.run.models.variable_of(narrow[0], frames_of(crash.error)),
        )
        if narrow[0].dtype == torch.bfloat16 and not self.run.requests.has_fp16_autocast:
            remedy = _NO_SCALER
        line = users_line(frames_of(crash.error))
        site = Site(self.run.step, "optimizer", names[0], call.name, line)
        return Evidence(Cause.DTYPE_ERROR, site, fact, remedy=remedy)

    def _in_an_operation(self, operation: Operation, message: str) -> Evidence | None:
        site, constants = operation.site, list(map(abs, operation.constants()))
        constants += [abs(v) for v in operation.arguments.values() if isinstance(v, int)]
        tensors = {
            self._name(name, tensor): tensor
            for name, value in operation.arguments.items()
            for tensor in tensors_in(value)
            if is_plain(tensor) and (tensor.is_floating_point() or tensor.is_complex())
        }
        if constants and "without overflow" in message:
            wording = "{op} is given a constant of size {size:.3g}: {message}."
            fact = Fact(wording, op=site.op, size=max(constants), message=message)
            remedy = (
                "The tensor is {dtype} here, whatever the layer's input is. Use a constant that "
                "this type can hold, such as torch.finfo(torch.{dtype}).min for a mask."
            )
            dtype = next((tensor.dtype for tensor in tensors.values()), torch.float16)
            return Evidence(Cause.OVERFLOW, site, fact, remedy=Fact(remedy, dtype=dtype))
        if (
            any(map(is_narrow, floats_in(operation.arguments.values())))
            and operation.runs_in_fp32()
        ):
            return _evidence(site, message, tensors)
        return None

    def _name(self, argument: str, tensor: torch.Tensor) -> str:
        slot = self.run.stored.slot_of(tensor)
        return str(slot) if slot else "the input" if argument in ("self", "input") else argument

    def _before_an_operation(self, crash: Crash, message: str) -> Evidence | None:
        is_banned = "unsafe to autocast" in message
        positions = frames_of(crash.error)
        if not (is_banned or _ABOUT_16_BITS.search(message)) or not (line := users_line(positions)):
            return None
        frames = [frame for frame, _, _ in positions]
        modules = (frame.f_locals.get("self") for frame in frames)
        module = next((m for m in modules if isinstance(m, torch.nn.Module)), None)
        innermost = next(f for f in frames if owner(f.f_code.co_filename) != "plumbing")
        tensors = _mentioned((line.inner or line).code(), innermost)
        if module is not None and module in self.run.names and not any(module.children()):
            tensors |= {self.run.stored.name_of(w): w for w in module.parameters()}
        site = Site(self.run.step, "forward", self.run.names.get(module), "", line)  # type: ignore[arg-type]
        evidence = _evidence(site, message, tensors)
        return replace(evidence, remedy=_WITH_LOGITS) if is_banned else evidence


def _mentioned(code: str, frame: FrameType) -> dict[str, torch.Tensor]:
    variables = frame.f_globals | dict(frame.f_locals)
    named = {name: variables.get(name) for name in re.findall(r"(?<![.\w])\w+", code)}
    return {n: t for n, t in named.items() if isinstance(t, torch.Tensor) and t.is_floating_point()}


def _evidence(site: Site, message: str, tensors: dict[str, torch.Tensor]) -> Evidence:
    typed = [Fact("{name} is {dtype}", name=name, dtype=t.dtype) for name, t in tensors.items()]
    wording = "torch refuses: {message}." + (" Here {typed:and}." if typed else "")
    are_mixed = len({tensor.dtype for tensor in tensors.values()}) > 1
    is_unsupported = re.search("not implemented|unsupported|not support", message, re.IGNORECASE)
    remedy = _IN_FP32 if is_unsupported and not are_mixed else _ONE_TYPE
    if site.op in ("native_layer_norm", "native_group_norm"):
        remedy = _NORM_IN_ONE_TYPE
    return Evidence(
        Cause.DTYPE_ERROR, site, Fact(wording, message=message, typed=typed), remedy=remedy
    )
