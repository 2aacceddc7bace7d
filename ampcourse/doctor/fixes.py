"""What to do about a finding, given where it is and how this training is set up."""

from dataclasses import dataclass

import torch

from ampcourse.doctor.measures import type_name
from ampcourse.doctor.shadows import Suspect

_STABLE_FORMS = {
    "softmax": "Take log_softmax in place of the logarithm of a softmax.",
    "sigmoid": "Use logsigmoid, or a loss that takes logits, in place of a sigmoid's logarithm.",
    "exp": "Subtract the maximum before exp, or use softmax or logsumexp.",
}
_DOMAINS = {
    "log": "Keep the input of the logarithm above zero, or use log_softmax or logsigmoid.",
    "sqrt": "Keep the input of the root above zero: clamp it, or add an eps under the root.",
    "div": "Keep the divisor away from zero with an eps. In a backward pass, that also means the "
    "input of a root or a logarithm, even in a branch that torch.where discards.",
    "exp": _STABLE_FORMS["exp"],
    "acos": "Clamp the input to a little inside -1 to 1.",
}


@dataclass(frozen=True)
class Setup:
    weights: torch.dtype | None  # If they are stored in 16 bits
    scale: float  # 1 without loss scaling


def fix_for(suspect: Suspect, setup: Setup) -> str:
    if suspect.fix:
        return suspect.fix
    site = suspect.site
    if suspect.cause == "bad_input":
        return "Find that sample, and drop it or fill it in. Float32 would fail on it too."
    if suspect.cause == "not_precision":
        known = (advice for op, advice in _DOMAINS.items() if site.op.startswith(op))
        return f"{next(known, f'Check the inputs of {site.op}.')} More precision will not help."
    if suspect.cause == "poisoned_state":
        return "Mend the fault on the rank where it began."
    if site.phase == "optimizer":
        return _for_updates(suspect, setup)
    if site.phase == "backward":
        return _for_gradients(suspect, setup)

    advice = [_in_fp32(suspect, setup)]
    if suspect.cause == "lost_update":
        return "Keep the sum in float32, and cast it only when it is complete."
    if suspect.cause == "underflow" or site.op == "exp":
        advice += [text for op, text in _STABLE_FORMS.items() if site.op.lstrip("_") == op]
    if suspect.cause != "lost_resolution" and suspect.dtype == torch.float16:
        advice.append("Or use bfloat16, which has float32's range.")
    return " ".join(advice)


def _in_fp32(suspect: Suspect, setup: Setup) -> str:
    how = "call .float() on its inputs"
    if setup.weights is None:
        how += ", inside torch.autocast(device_type, enabled=False)"
    if not suspect.site.module:
        return f"Compute this line in float32: {how}."
    call = f'ampcourse.set_precision(model, "{suspect.site.module}", torch.float32)'
    return f"Compute it in float32: {how}, or switch the whole module with {call}."


def _for_gradients(suspect: Suspect, setup: Setup) -> str:
    if suspect.cause == "underflow" and setup.scale == 1:
        scaler = "a GradScaler" if setup.weights is None else "a loss scale and master weights"
        return f"Add {scaler}, or use bfloat16, which has float32's range."
    if suspect.cause == "underflow":
        return (
            f"A loss scale of {setup.scale:g} is too low for these gradients. Let it grow or start "
            "higher, or use bfloat16, which has float32's range."
        )
    if suspect.cause == "lost_update":
        return "Add these gradients up in float32: keep float32 weights, and use autocast."
    skip = " A GradScaler would skip such steps." if setup.scale == 1 else ""
    return f"{_in_fp32(suspect, setup)} Or use bfloat16, or a loss of smaller size.{skip}"


def _for_updates(suspect: Suspect, setup: Setup) -> str:
    name = type_name(suspect.dtype or torch.float16)
    if not suspect.site.optimizer and not suspect.site.module:
        return f"Compute this line in float32, or keep float32 weights and use {name} autocast."
    masters = (
        f"Keep float32 master weights: leave the model in float32 and use {name} autocast, or "
        "wrap the optimizer in ampcourse.MasterWeights."
    )
    if suspect.cause == "underflow" and "eps" in suspect.evidence:
        return f"{masters} Or raise eps to 1e-4, which stops the NaN but not the underflow."
    if suspect.cause == "lost_update":
        return f"{masters} ampcourse.KahanUpdates does it with less memory."
    return masters
