"""Turn what was measured at one operation into a suspect, with the numbers that prove it."""

import math

import torch

from ampcourse.doctor.measures import gap, largest, rms, share, smallest, span, type_name
from ampcourse.doctor.operations import Call, is_narrow, widened
from ampcourse.doctor.shadows import Flush, Rounding, Suspect
from ampcourse.doctor.sites import Site
from ampcourse.doctor.stored import Slot

_CASTS = ("_to_copy", "copy_", "to")
_ADAM_STATE = {"addcmul_": "the second moment", "_foreach_addcmul_": "the second moment"}


def spoken(op: str) -> str:
    return "a cast" if op in _CASTS else op


def overflow(call: Call, real: torch.Tensor, right: torch.Tensor | None) -> Suspect:
    name, limit = type_name(real.dtype), torch.finfo(real.dtype).max
    bad = share(~widened(real).isfinite())
    what = "gradients" if call.site.phase == "backward" else "values"
    if right is None:
        text = f"{call.site.op} gives {bad} inf or NaN in {name} from finite inputs."
        text += " It could not be run again in float32, so the overflow is inferred."
    elif largest(right) < limit:
        text = f"{call.site.op} overflows inside its {name} kernel: {bad} {what} are inf or NaN, "
        text += f"where float32 gives at most {largest(right):.3g}."
    else:
        text = f"{spoken(call.site.op)} gives {what} up to {largest(right):.3g}, and {name} ends "
        text += f"at {limit:.6g}, so {bad} overflow."
    return Suspect("overflow", call.site, text, real.dtype, None if right is None else span(right))


def refused_constant(call: Call, error: RuntimeError) -> Suspect | None:
    """Some operators test that a constant fits, and raise."""
    constants = [abs(v) for v in call.arguments.values() if isinstance(v, int | float)]
    if "without overflow" not in str(error) or not constants:
        return None
    text = f"{call.site.op} is given a constant of size {max(constants):.3g}: {error}."
    fix = "Take the constant from the tensor's own type, such as torch.finfo(x.dtype).min."
    return Suspect("overflow", call.site, text, fix=fix)


def underflow(call: Call, real: torch.Tensor, right: torch.Tensor, error: float) -> Suspect:
    what = "gradients" if call.site.phase == "backward" else "values"
    text = (
        f"{spoken(call.site.op)} gives {what} of about {rms(right):.2g}, and "
        f"{type_name(real.dtype)} has nothing between 0 and {smallest(real.dtype):.1g}. "
        f"{share((widened(real) == 0) & (right != 0))} become zero, an error of {error:.0%}."
    )
    return Suspect("underflow", call.site, text, real.dtype, span(right))


def flushes_in(call: Call, real: torch.Tensor, right: torch.Tensor) -> tuple[Flush, ...]:
    """What this call itself rounded to zero."""
    vanishes, found = smallest(real.dtype) / 2, []
    for constant in _scalars(call):
        if 0 < abs(constant) <= vanishes:
            name = "eps" if call.site.optimizer else "the constant"
            return (Flush(call.site, real.dtype, f"{name} ({constant:.3g})", True),)
    lost = (widened(real) == 0) & (right != 0) & (right.abs() <= vanishes)
    if lost.any():
        name = _ADAM_STATE.get(call.site.op, "") if call.site.optimizer else ""
        what = f"{name or f'the result of {spoken(call.site.op)}'} ({share(lost)} values)"
        found.append(Flush(call.site, real.dtype, what, False))
    return tuple(found)


def _scalars(call: Call) -> list[float]:
    if not call.operation.name.removeprefix("_foreach_").startswith(("add", "clamp", "sub")):
        return []
    listed = [v for value in call.arguments.values() if isinstance(value, list) for v in value]
    return [*call.constants().values(), *(v for v in listed if isinstance(v, float))]


def flushed_to_zero(call: Call, flushes: tuple[Flush, ...], outcome: str) -> Suspect:
    first = flushes[0]
    causes = " and ".join(flush.what for flush in flushes)
    verb = ("underflows", "both underflow", "all underflow")[min(len(flushes), 3) - 1]
    divides = "div" in call.operation.name or call.operation.name == "reciprocal"
    subject = "the denominator" if divides else f"the input of {call.site.op}"
    if divides and call.site.optimizer:
        subject = f"{call.site.optimizer}'s denominator for this weight"
    text = (
        f"{subject} is zero in {type_name(first.dtype)}, because {causes} {verb}: up to "
        f"{smallest(first.dtype) / 2:.1g} rounds to zero. {outcome}"
    )
    return Suspect("underflow", first.site, text, first.dtype)


def lost_resolution(rounding: Rounding, outcome: str) -> Suspect:
    name = type_name(rounding.dtype)
    text = (
        f"{spoken(rounding.site.op)} rounds values of about {rounding.size:.4g} to {name}, whose "
        f"numbers are {gap(rounding.size, rounding.dtype):.3g} apart there, so values that must "
        f"differ become equal. {outcome}"
    )
    site = rounding.site
    if site.phase == "optimizer" and not site.optimizer:  # In a loop, it makes the next batch.
        site = site._replace(phase="forward")
    return Suspect("lost_resolution", site, text, rounding.dtype)


def lost_additions(call: Call, real: torch.Tensor, right: torch.Tensor) -> Suspect:
    reached = largest(real)
    text = (
        f"{call.site.op} keeps a sum in {type_name(real.dtype)}. It reaches {reached:.4g}, where "
        f"float32 gives {largest(right):.4g}: numbers are {gap(reached, real.dtype):.3g} apart "
        "there, and smaller additions are rounded away."
    )
    return Suspect("lost_update", call.site, text, real.dtype)


def outcome_nonfinite(call: Call, real: torch.Tensor) -> str:
    where = " in the backward pass" if call.site.phase == "backward" else ""
    bad = share(~widened(real).isfinite())
    return f"Then {call.site.op}{where} gives {bad} inf or NaN, and in float32 it does not."


def mathematics(call: Call, real: torch.Tensor) -> Suspect:
    ranges = [_range_of(call.earlier(tensor)) for tensor in call.reads()[:3]]
    inputs = f" Its inputs: {'; '.join(ranges)}." if ranges else ""
    text = (
        f"{call.site.op} gives {share(~widened(real).isfinite())} inf or NaN, and does so in "
        f"float32 too.{inputs}"
    )
    return Suspect("not_precision", call.site, text, real.dtype)


def _range_of(tensor: torch.Tensor) -> str:
    values = widened(tensor)
    low, high = (end.item() for end in torch.aminmax(values))
    text = f"{low:.3g}" if low == high or math.isnan(low) else f"{low:.3g} to {high:.3g}"
    zeros = int((values == 0).sum())
    return f"{text} ({zeros:,} of them zero)" if zeros and low != high else text


def bad_input(site: Site, tensor: torch.Tensor) -> Suspect:
    bad = ~widened(tensor).isfinite()
    index = tuple(bad.nonzero()[0].tolist())
    text = (
        f"a {type_name(tensor.dtype)} tensor of shape {tuple(tensor.shape)} comes into the step "
        f"with {share(bad)} values not finite, first {tensor[index].item()} at {list(index)}."
    )
    return Suspect("bad_input", site._replace(phase="forward", module=""), text, tensor.dtype)


def collapsed_sequence(slot: Slot, site: Site) -> Suspect | None:
    """A table of positions that was cast with the model, before anything could be traced."""
    if not is_narrow(slot.tensor) or max(slot.tensor.shape, default=0) != slot.tensor.numel():
        return None
    values, dtype = slot.tensor.flatten().float(), slot.tensor.dtype
    steps = values.diff()
    if len(steps) < 64 or not ((steps[:16] > 0).all() and (steps >= 0).all()):
        return None
    stride, first_tie = steps[:16].mean().item(), int((steps == 0).int().argmax())
    is_even = abs(values[-1] - values[0] - stride * len(steps)) < 0.05 * stride * len(steps)
    if not is_even or (steps == 0).float().mean() < 0.1 or gap(largest(values), dtype) <= stride:
        return None
    text = (
        f"{slot} counts in steps of {stride:.3g}, but from {values[first_tie].item():.4g} on, "
        f"{type_name(dtype)} has wider gaps: {share(steps == 0)} neighbours are equal."
    )
    fix = f"Keep {slot} in float32 or as integers. Casting the model casts its buffers too."
    return Suspect("lost_resolution", site._replace(module=slot.owner), text, dtype, fix=fix)
