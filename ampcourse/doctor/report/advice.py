"""What to do about a finding, given its operation and how this training is set up."""

import ast
import json
from typing import NamedTuple

import torch

from ampcourse.doctor.evidence import AUTOCAST, OUT_OF_RANGE, Cause, Evidence, Fact, Remedy
from ampcourse.doctor.report.sentences import phrase
from ampcourse.doctor.report.set_up import Setup
from ampcourse.tracing.operators import CASTS, MODEL_CAST, PRODUCTS, UNIFORM_DRAWS

_SUBTRACT_THE_MAXIMUM = "Subtract the maximum before exp, or use softmax or logsumexp."
_STABLE_FORMS = {
    "_softmax": "Take log_softmax in place of the logarithm of a softmax.",
    "sigmoid": "Use logsigmoid, or a loss that takes logits, in place of a sigmoid's logarithm.",
    "exp": _SUBTRACT_THE_MAXIMUM,
}
_DOMAINS = {
    **dict.fromkeys(
        ("log", "log2", "log10", "log1p"),
        "Keep the input of the logarithm above zero, or use log_softmax or logsigmoid.",
    ),
    "sqrt": "Keep the input of the root above zero: clamp it, or add an eps under the root.",
    "div": "Keep the divisor away from zero with an eps. In a backward pass, that also means the "
    "input of a root or a logarithm, even in a branch that torch.where discards.",
    "exp": _SUBTRACT_THE_MAXIMUM,
    "acos": "Clamp the input to a little inside -1 to 1.",
}
_CASTING_METHODS = ("to", "half", "bfloat16", "type", "type_as")
_AUTOCAST_OFF = "inside `torch.autocast(device_type, enabled=False)`"
_SUM_IN_FP32 = "Keep the sum in float32, and cast it only when it is complete."
_CAST_BY_A_LIBRARY = (
    "The library makes this cast to match 16-bit weights or inputs. Keep those in float32 and use "
    f"{AUTOCAST}. Or pass these values as integers, or centre and scale them first."
)
_OF_TYPES = (*OUT_OF_RANGE, Cause.LOST_UPDATE, Cause.LOST_RESOLUTION, Cause.DTYPE_ERROR)
_OR_BF16 = "Or use bfloat16, which has float32's range."


class Cure(NamedTuple):
    """A plan that was tried on a model, and cured it.

    `prefix` is what the report puts before the names of this model's layers.
    """

    variable: str
    prefix: str
    plan: dict[str, torch.dtype]


def fix_for(evidence: Evidence, setup: Setup, cure: Cure | None) -> str:
    site, advice = evidence.site, _advice(evidence, setup, cure)
    is_about_weights = site.optimizer or (site.phase, evidence.cause) == (
        "optimizer",
        Cause.DTYPE_ERROR,
    )
    follows_a_cast = setup.cast_in_step is not None and site.step >= setup.cast_in_step
    if follows_a_cast and evidence.cause == Cause.DTYPE_ERROR:
        return setup.how_to_widen
    if evidence.cause in _OF_TYPES and (is_about_weights or follows_a_cast):
        return f"{setup.how_to_widen} {advice}"
    return advice


def _advice(evidence: Evidence, setup: Setup, cure: Cure | None) -> str:
    remedy, site = evidence.remedy, evidence.site
    name = site.op.removeprefix("_foreach_").removesuffix("_")
    if isinstance(remedy, Fact):
        return phrase(remedy)
    if remedy is Remedy.GUARD_THE_DOMAIN:
        advice = _DOMAINS.get(name, f"Check the inputs of {site.op}.")
        return f"{advice} More precision will not help."
    if remedy is Remedy.SEE_ANOTHER_RANK:
        return "Mend the fault on the rank where it began."
    if remedy is Remedy.DIVIDE_BEFORE_THE_SUM:
        return "Divide by the number of ranks before the sum, or reduce in float32."
    if name in UNIFORM_DRAWS:
        return "Draw these numbers in float32, and cast only what is computed from them."
    if site.op == MODEL_CAST:
        return f"Keep {site.module} in float32. Casting a model casts its buffers too."
    if site.phase == "optimizer":
        return _for_updates(evidence, name, setup)
    if site.phase == "backward":
        return _for_gradients(evidence, name, setup)

    is_a_sum = evidence.cause == Cause.LOST_UPDATE
    ways = [_SUM_IN_FP32 if is_a_sum else _in_fp32(evidence, name, setup)]
    if name in _STABLE_FORMS and (evidence.cause == Cause.UNDERFLOW or name == "exp"):
        ways.append(_STABLE_FORMS[name])
    if cure:
        ways.append(_as_calls(cure))
    if evidence.cause in OUT_OF_RANGE and evidence.dtype == torch.float16:
        ways.append(_OR_BF16)
    return " ".join(ways)


def _as_calls(cure: Cure) -> str:
    names = [json.dumps(name, ensure_ascii=False) for name in cure.plan]  # Valid Python too
    calls = [f"ampcourse.set_precision({cure.variable}, {name}, torch.float32)" for name in names]
    lines = "".join(f"\n    {call}" for call in ("import ampcourse, torch", *calls))
    return f"Or add this after the model is made. It was tried on the calls that failed:{lines}\n"


def _in_fp32(evidence: Evidence, name: str, setup: Setup) -> str:
    line = evidence.site.line
    source = (line.inner or line).expression() if line else ""
    try:
        node = ast.parse(source, mode="eval").body
    except SyntaxError:  # A statement such as `total += part`, or no source at all
        node = None
    what = f"`{source}`" if source else "this line"
    if name in CASTS and line and line.inner and evidence.site.module is None:
        return _CAST_BY_A_LIBRARY
    called = node.func if isinstance(node, ast.Call) else None
    if name in CASTS and isinstance(called, ast.Attribute) and called.attr in _CASTING_METHODS:
        return f"Leave out the cast: write `{ast.unparse(called.value)}` in place of {what}."
    if name in PRODUCTS | CASTS and setup.weights is None:  # Autocast would cast them back.
        return f"Compute {what} in float32: call .float() on its inputs, {_AUTOCAST_OFF}."
    if name in PRODUCTS and called:
        return f"Compute {what} in float32: call .float() on its inputs and its weights."
    if node and (widened := _with_float_operand(node)):
        return f"Compute it in float32: write `{widened}` in place of {what}."
    return f"Compute {what} in float32: call .float() on its tensors first."


def _with_float_operand(node: ast.expr) -> str:
    """Rewrite an operation on a tensor and a number with `.float()`, or else return "".

    Only beside a number is it sure which operand is the tensor.
    """
    if not isinstance(node, ast.BinOp):
        return ""
    for tensor, number in (("left", node.right), ("right", node.left)):
        if isinstance(number, ast.Constant):
            setattr(node, tensor, ast.Call(ast.Attribute(getattr(node, tensor), "float"), [], []))
            return ast.unparse(node)
    return ""


def _for_gradients(evidence: Evidence, name: str, setup: Setup) -> str:
    if evidence.cause == Cause.UNDERFLOW and setup.scale == 1:
        scaler = "a GradScaler" if setup.weights is None else "a loss scale and master weights"
        return f"Add {scaler}, or use bfloat16, which has float32's range."
    if evidence.cause == Cause.UNDERFLOW:
        return (
            f"A loss scale of {setup.scale:g} is too low for these gradients. Let it grow or start "
            "higher, or use bfloat16, which has float32's range."
        )
    if evidence.cause == Cause.LOST_UPDATE:
        return f"Add these gradients up in float32: keep float32 weights, and use {AUTOCAST}."
    ways = [_in_fp32(evidence, name, setup)]
    if name in CASTS:  # It is the gradient of a cast, and the trouble is in what comes before.
        ways = ["Compute what leads to this line in float32."]
    if evidence.dtype != torch.bfloat16:
        ways.append(_OR_BF16)
    ways.append("Or use a smaller loss.")
    if setup.scale == 1:
        ways.append("A GradScaler would skip such steps.")
    return " ".join(ways)


def _for_updates(evidence: Evidence, name: str, setup: Setup) -> str:
    is_bf16 = evidence.dtype == torch.bfloat16
    autocast = "bfloat16 autocast" if is_bf16 else "float16 autocast with a GradScaler"
    if not evidence.site.optimizer and not evidence.site.module:
        advice = _in_fp32(evidence, name, setup)
        return f"{advice} Or keep float32 weights, and use {autocast}." if setup.weights else advice
    masters = (
        f"Keep float32 master weights: leave the model in float32 and use {autocast}, or "
        "write `optimizer = ampcourse.MasterWeights(optimizer)`."
    )
    if evidence.remedy is Remedy.MORE_PRECISION_OR_EPS:
        return f"{masters} Or raise eps to 1e-4, which stops the NaN but not the underflow."
    if evidence.cause == Cause.LOST_UPDATE:
        return f"{masters} ampcourse.KahanUpdates also keeps what is rounded off."
    return masters
