"""`audit`: run a model in fp32 and in narrow formats, compare, and find what must stay wide.

reference = run(fp32)
for format in formats:
    promote layers until every value is `margin` times below overflow
    promote more until the errors of outputs and gradients are within their limits
    run once more with that plan, and report on that run
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sized
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ampcourse.numerics.formats import FormatLike, float_format
from ampcourse.planning import fp8
from ampcourse.planning.audits import Audit, FormatAudit, percent
from ampcourse.planning.layer_figures import Surveyed, layer_figures, surveyed
from ampcourse.planning.plan_search import PlanSearch
from ampcourse.planning.storage import Storage, judge_storage
from ampcourse.planning.trials import Outcome, Trials, borrowed
from ampcourse.precision.errors import NonFiniteError
from ampcourse.precision.model import policy_of
from ampcourse.precision.naming import is_never_called, named_modules, unwrap
from ampcourse.precision.plans import apply_plan, precision_plan
from ampcourse.tracing.measures import are_surely_finite
from ampcourse.tracing.tensors import has_memory

FORMATS = ("fp16", "bf16", *fp8.TYPES)
# A plan that covers more of the weights leaves too little to gain.
_LARGEST_PLAN = 0.5
# Two fp32 runs differ by this much at most, where a GPU's kernels add in a changing order.
_MOST_NOISE = 1e-4


def audit(
    model: nn.Module,
    loss_of: Callable[..., Any],
    formats: Iterable[FormatLike] | FormatLike = ("fp16", "bf16", "e4m3"),
    *,
    batches: Iterable[Any] | None = None,
    margin: float = 4.0,
    learning_rate: float = 5e-5,
) -> Audit:
    """Say how the model fares under autocast in each format. It is left as it was.

    Args:
        model: With its real weights. A precision plan that it has is audited with it.
        loss_of: Takes the model, and returns the loss of one batch, or for inference the output.
        formats: Any of "fp16", "bf16", and the simulated fp8 formats "e4m3" and "e5m2".
        batches: A few batches. With them, the call is `loss_of(model, batch)`.
        margin: How many times larger the values may get before they overflow.
        learning_rate: Adam's, by which weights in 16 bits are judged. The default is Trainer's.

    Example:
        >>> result = ampcourse.audit(model, lambda model: model(images).mean())["fp16"]
        >>> for name, dtype in result.plan.items():
        ...     ampcourse.set_precision(model, name, dtype)
    """
    model, names = unwrap(model), format_names(formats)
    if isinstance(margin, bool) or not (isinstance(margin, int | float) and 1 <= margin < math.inf):
        raise ValueError(f"margin is {margin!r}. Use a number of at least 1.")
    if not (isinstance(learning_rate, int | float) and 0 < learning_rate < math.inf):
        raise ValueError(f"learning_rate is {learning_rate!r}. Use a positive number.")
    calls = _calls(model, loss_of, batches)
    _require_plain(model)
    storage = judge_storage(model, learning_rate)
    with borrowed(model):
        trials, own_plan = Trials(model, calls), precision_plan(model)
        apply_plan(model, {})
        reference, results = _reference(trials), Audit()
        for name in names:
            apply_plan(model, own_plan)
            result = _judge(PlanSearch(trials, reference.outcome, name, margin), reference)
            results[name] = (
                _with_storage(result, storage) if reference.outcome.gradients else result
            )
    return results


def format_names(formats: Iterable[FormatLike] | FormatLike) -> list[str]:
    given = formats if isinstance(formats, Iterable) and not isinstance(formats, str) else [formats]
    names = ["e4m3" if each == "fp8" else float_format(each).name for each in given]  # type: ignore[arg-type]
    if not names or not set(names) <= set(FORMATS):
        raise ValueError(f"Cannot audit the formats {names}. Use any of {', '.join(FORMATS)}.")
    return list(dict.fromkeys(names))


def _calls(
    model: nn.Module, loss_of: Callable[..., Any], batches: Iterable[Any] | None
) -> list[Callable[[], Any]]:
    if not callable(loss_of):
        raise TypeError(f"loss_of is a {type(loss_of).__name__}. Give a function of the model.")
    if batches is None:
        return [partial(loss_of, model)]
    if isinstance(batches, Mapping | torch.Tensor):
        raise TypeError("batches is one batch. Put it in a list.")
    if isinstance(batches, Sized) and len(batches) > 64:
        raise ValueError(
            f"batches has {len(batches)} entries, and each is run dozens of times. Give a few: "
            "itertools.islice(loader, 4)"
        )
    if calls := [partial(loss_of, model, batch) for batch in batches]:
        return list(calls)
    raise ValueError("batches is empty.")


def _require_plain(model: nn.Module) -> None:
    if policy_of(model):
        raise ValueError("Audit the model before amp.initialize, which fixes its types.")
    for name, weight in model.named_parameters():
        is_float = weight.is_floating_point() or weight.is_complex()
        if not (has_memory(weight) and (is_float or not weight.requires_grad)):
            raise ValueError(
                f"{name} has no plain floats to compute with: it is lazy, on the meta device, "
                "sharded or a tensor subclass. Audit it with its real weights, before such a step."
            )


def _reference(trials: Trials) -> Surveyed:
    under_autocast: set[bool] = set()

    def note(module: nn.Module, *_: Any) -> None:
        for weight in module.parameters(recurse=False):
            under_autocast.add(torch.is_autocast_enabled(weight.device.type))

    with ExitStack() as hooks:
        for module in trials.model.modules():
            hooks.enter_context(module.register_forward_pre_hook(note))
        again = trials.run("fp32", backward=False)
    if not under_autocast:
        raise ValueError("loss_of called no layer of the model. It has to use its argument.")
    if all(under_autocast):
        raise ValueError(
            "The model runs under an autocast of its own, so there is no fp32 run to compare with. "
            "Take autocast out of loss_of, and audit before a framework prepares the model."
        )
    reference = surveyed(trials, "fp32")
    if not (again.is_finite and are_surely_finite(list(reference.outcome.gradients.values()))):
        raise NonFiniteError(
            "The result or a gradient is not finite in fp32, so precision is not the cause. "
            "ampcourse.diagnose finds the place.",
            "fp32",
        )
    if again.output_error(reference.outcome) > _MOST_NOISE:
        raise ValueError(
            "Two fp32 runs of loss_of gave different results. Draw the batches outside it, and "
            "let it change nothing but buffers and random state."
        )
    return reference


def _judge(search: PlanSearch, reference: Surveyed) -> FormatAudit:
    model, format, right = search.trials.model, search.format, reference.outcome
    own_plan = precision_plan(model)
    obstacle, reasons = search.mend_range(), []
    if precision_plan(model) != own_plan:
        reasons.append(f"Some values overflow, or would if they grew {search.margin:g} times.")
    run = as_given = surveyed(search.trials, format)
    if not obstacle and search.excess(run.outcome) > 1:
        reasons.append(_errors_in_words(run.outcome, right))
        obstacle = search.mend_accuracy()
        run = surveyed(search.trials, format)

    modules = named_modules(model)
    plan = {
        name: dtype
        for name, dtype in precision_plan(model).items()
        if own_plan.get(name) != dtype and not is_never_called(modules, name)
    }
    apply_plan(model, own_plan)
    share = _share_of_weights(model, plan, format)
    is_large = share > _LARGEST_PLAN * _share_of_weights(model, [""], format)
    if not obstacle and is_large and search.excess(as_given.outcome) > 1:
        obstacle = f"The smallest plan that was found takes most of the weights out of {format}."
    if obstacle:
        plan, share, run = {}, 0.0, as_given
    ending = obstacle or ("The plan below was run, and holds." if plan else "No plan is needed.")
    changed = run.outcome.changed_answers(right)
    return FormatAudit(
        format=format,
        verdict="unsafe" if obstacle else "needs_plan" if plan else "safe",
        reason=" ".join([*reasons, ending]),
        plan=plan,
        planned_share=share,
        output_error=run.outcome.output_error(right),
        gradient_error=run.outcome.gradient_error(right),
        scaling=_scaling(model, format, run),
        margin=search.margin,
        layers=layer_figures(model, format, reference, run),
        changed_answers=changed.part / changed.whole if changed else None,
        batch_errors=run.outcome.batch_errors(right),
        computes_safely=not obstacle,
    )


def _with_storage(result: FormatAudit, storage: Storage) -> FormatAudit:
    if not storage.obstacle:
        return replace(result, update_kept=storage.kept)
    reason = f"{storage.obstacle} As for the arithmetic: {result.reason}"
    return replace(result, verdict="unsafe", reason=reason, update_kept=storage.kept)


def _errors_in_words(outcome: Outcome, right: Outcome) -> str:
    errors = {"outputs": outcome.output_error(right), "gradients": outcome.gradient_error(right)}
    parts = [f"{percent(error)} for {kind}" for kind, error in errors.items() if error is not None]
    changed = outcome.changed_answers(right)
    answers = f", and changes {changed.part:,} of {changed.whole:,} answers" if changed else ""
    return f"Rounding gives an error of {' and '.join(parts)}{answers}."


def _share_of_weights(model: nn.Module, names: Iterable[str], format: str) -> float:
    """Returns the share of all weights that is in these modules and would use the format."""
    modules = named_modules(model)
    inside = (module for name in names for module in modules[name].modules())
    chosen = filter(fp8.is_simulated, inside) if format in fp8.TYPES else inside
    weights = {weight for module in chosen for weight in module.parameters(recurse=False)}
    return sum(w.numel() for w in weights) / sum(w.numel() for w in model.parameters())


def _scaling(model: nn.Module, format: str, run: Surveyed) -> str:
    if format in fp8.TYPES:
        if not (share := _share_of_weights(model, [""], format)):
            return "No layer could be simulated in fp8, so these are the figures of bf16."
        return (
            f"Simulated in the linear layers and convolutions, which hold {percent(share)} of the "
            f"weights: inputs and weights in {format} and gradients in e5m2, each tensor scaled by "
            "a power of two from its own maximum. The rest is bf16."
        )
    is_scaled = format == "fp16" and run.outcome.gradients
    return f"The loss scale was {run.outcome.loss_scale:g}." if is_scaled else ""
