"""Run the user's batches through the model in one format, always from the same state."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import nn

from ampcourse._containers import map_tensors, tensors_in
from ampcourse._patching import replaced
from ampcourse.emulation.switch import emulate_gpu
from ampcourse.planning import fp8
from ampcourse.planning.surveys import sample
from ampcourse.precision.plans import apply_plan, precision_plan
from ampcourse.tracing.measures import Share, are_surely_finite, norm, share
from ampcourse.tracing.snapshot import Snapshot
from ampcourse.tracing.tensors import floats_in, is_narrow, widened
from ampcourse.tracing.tracer import untraced

_OUTPUT_SAMPLE = 2**18
_MASKED_BELOW = -5e3  # Masks are -10000 or less.
_FIRST_SCALE, _LAST_SCALE = 2.0**16, 2.0**-8
_DROPOUTS = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    *(nn.AlphaDropout, nn.FeatureAlphaDropout),
)


@dataclass
class Outcome:
    """`gradients` are added up over the batches, and unscaled. They are empty for inference."""

    outputs: list[torch.Tensor] = field(default_factory=list)
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)
    answers: list[torch.Tensor] = field(default_factory=list)  # Where each row of scores peaks
    batch_gradients: list[torch.Tensor] = field(default_factory=list)  # A sample for each batch
    is_finite: bool = True
    loss_scale: float = 1.0

    def output_error(self, reference: "Outcome") -> float:
        """Returns the error of the worst output in the worst batch."""
        if not self.is_finite or len(self.outputs) != len(reference.outputs):
            return math.inf
        pairs = zip(self.outputs, reference.outputs, strict=True)
        return max(relative_error([own], [right]) for own, right in pairs)

    def gradient_error(self, reference: "Outcome", names: Sequence[str] = ()) -> float | None:
        """Returns the error of all the weights' gradients as one vector, or of the named ones."""
        right = {n: reference.gradients[n] for n in names or reference.gradients}
        if not right:
            return None
        if not self.is_finite:
            return math.inf
        own = [self.gradients[n] if n in self.gradients else 0 * right[n] for n in right]
        return relative_error(own, list(right.values()))

    def changed_answers(self, reference: "Outcome") -> Share | None:
        """Returns in how many rows of scores another class wins, or None if there are no scores."""
        shapes = [[each.shape for each in outcome.answers] for outcome in (self, reference)]
        if not reference.answers or shapes[0] != shapes[1]:
            return None
        return share(torch.cat(self.answers) != torch.cat(reference.answers))

    def batch_errors(self, reference: "Outcome") -> list[float]:
        """Returns the gradient's error in each batch by itself."""
        pairs = zip(self.batch_gradients, reference.batch_gradients, strict=False)
        return [relative_error([own], [right]) for own, right in pairs] if self.is_finite else []


def relative_error(own: Sequence[torch.Tensor], right: Sequence[torch.Tensor]) -> float:
    """|own - right| / |right|. What is masked with -inf on both sides is left out."""
    if [tensor.shape for tensor in own] != [tensor.shape for tensor in right]:
        return math.inf
    errors, sizes = [], []
    for mine, true in zip(own, right, strict=True):
        if mine.numel() and true.min() < -1e30:
            mine, true = mine[true >= -1e30], true[true >= -1e30]
        errors.append(norm(mine - true))
        sizes.append(norm(true))
    error, size = math.hypot(*errors), math.hypot(*sizes)
    if not math.isfinite(error) or (error and not size):
        return math.inf
    return error / size if error else 0.0


class Trials:
    """Use it within `borrowed(model)`. Each of `calls` runs one batch."""

    def __init__(self, model: nn.Module, calls: Sequence[Callable[[], Any]]) -> None:
        self.model, self._calls = model, calls
        self._device = next(chain(model.parameters(), [torch.zeros(())])).device.type
        self._snapshot = Snapshot(model)
        self._loss_scale = _FIRST_SCALE

    def run(
        self, format: str, *, backward: bool = True, observer: Callable[[], Any] = nullcontext
    ) -> Outcome:
        """Runs one trial. In fp16 it lowers the loss scale until the gradients are finite."""
        scale = self._loss_scale if format == "fp16" and backward else 1.0
        while True:
            outcome = self._run_once(format, scale if backward else None, observer())
            gradients = list(outcome.gradients.values())
            if format != "fp16" or not (outcome.is_finite and gradients) or scale <= _LAST_SCALE:
                return outcome
            if are_surely_finite(gradients):
                self._loss_scale = scale
                return outcome
            scale /= 4

    def _run_once(
        self, format: str, scale: float | None, observer: AbstractContextManager[Any]
    ) -> Outcome:
        outcome = Outcome(loss_scale=scale or 1.0)
        self._snapshot.restore()
        self.model.zero_grad()
        dtype = torch.float16 if format == "fp16" else torch.bfloat16
        simulation = fp8.simulating(self.model, fp8.TYPES[format]) if format in fp8.TYPES else None
        with simulation or nullcontext():
            for call in self._calls:
                with torch.autocast(self._device, dtype, enabled=format != "fp32"), observer:
                    result, outputs = self._with_outputs(call)
                # Not the smallest value: -inf is how scores are masked.
                peaks = [tensor.detach().max() for tensor in floats_in([*outputs, result])]
                outcome.is_finite &= are_surely_finite(peaks)
                _note_outputs(outcome, outputs)
                if scale and outcome.is_finite and _is_loss(result) and result[0].requires_grad:
                    (result[0].float() * scale).backward()
                    so_far = _sample_of_gradients(self.model) / scale
                    outcome.batch_gradients.append(so_far - sum(outcome.batch_gradients))
        for name, weight in self.model.named_parameters():
            if weight.grad is not None:
                outcome.gradients[name] = weight.grad.to_dense().div_(outcome.loss_scale)
        self.model.zero_grad()
        return outcome

    def _with_outputs(self, call: Callable[[], Any]) -> tuple[Any, list[torch.Tensor]]:
        """A loss hides most errors in its mean, so what the model returned is judged instead."""
        returned: list[Any] = []
        with self.model.register_forward_hook(lambda _, __, output: returned.append(output)):
            given = call()
        has_loss = isinstance(given, Mapping) and given.get("loss") is not None
        result = floats_in(tensors_in(given["loss"] if has_loss else given))
        if not result:
            raise TypeError(
                "loss_of has to return the loss or the model's output, as tensors of floats, but "
                f"returned {given!r:.80}."
            )
        outputs = floats_in(tensors_in(returned)) if _is_loss(result) else result
        return result, [output for output in outputs if output.numel() > 1] or result


def _note_outputs(outcome: Outcome, outputs: list[torch.Tensor]) -> None:
    """Adding one number to all of a row's scores changes nothing, but would hide their error."""
    outcome.outputs += [sample(output, _OUTPUT_SAMPLE) for output in outputs]
    tables = [output for output in outputs if output.dim() in (2, 3) and output.shape[-1] > 1]
    with untraced():
        for scores in tables:
            is_open = scores > _MASKED_BELOW
            mean = scores.where(is_open, 0).sum(-1, True, dtype=torch.float32) / is_open.sum(
                -1, True
            ).clamp(min=1)
            outcome.outputs.append(sample(scores - mean, _OUTPUT_SAMPLE))
        # A model returns its scores before its hidden states.
        outcome.answers += [scores.argmax(-1).flatten() for scores in tables[:1]]


def _sample_of_gradients(model: nn.Module) -> torch.Tensor:
    """Each sample is weighted so that it has about its whole gradient's length."""
    parts = []
    for weight in filter(
        lambda weight: weight.requires_grad and weight.numel(), model.parameters()
    ):
        values = sample(weight).zero_() if weight.grad is None else sample(weight.grad)
        parts.append(values * math.sqrt(weight.numel() / len(values)))
    return torch.cat([part.cpu() for part in parts] or [torch.zeros(0)])


def _is_loss(result: list[torch.Tensor]) -> bool:
    return len(result) == 1 and result[0].numel() == 1


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Meanwhile the model is in fp32 and without dropout. A copy might not fit beside it."""
    with ExitStack() as undo:
        with_gradients = torch.is_grad_enabled()
        undo.enter_context(torch.inference_mode(False))  # Its tensors must not end up in the model.
        undo.enter_context(torch.set_grad_enabled(with_gradients))
        undo.callback(apply_plan, model, precision_plan(model))
        for weight in model.parameters():
            undo.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
        stored = list(filter(is_narrow, chain(model.parameters(), model.buffers())))
        for tensor in stored:
            undo.callback(setattr, tensor, "data", tensor.data)
            tensor.data = tensor.data.float()
        if stored:
            undo.enter_context(model.register_forward_pre_hook(_widen_inputs, with_kwargs=True))
        for layer in model.modules():  # A 4-bit layer of bitsandbytes has a type of its own.
            if isinstance(getattr(layer, "compute_dtype", None), torch.dtype):
                undo.enter_context(replaced(layer, "compute_dtype", torch.float32))
                undo.enter_context(replaced(layer, "compute_type_is_set", True))
                if isinstance(bias := layer.bias, torch.Tensor):  # It casts that in place.
                    undo.callback(setattr, bias, "data", bias.data)
        undo.callback(Snapshot(model).restore)
        undo.callback(model.zero_grad)

        # On a GPU, dropout's masks differ between types, which would look like rounding error.
        for module in model.modules():
            for name, value in list(vars(module).items()):
                is_rate = "dropout" in name or (name == "p" and isinstance(module, _DROPOUTS))
                if is_rate and isinstance(value, float):
                    undo.enter_context(replaced(module, name, 0.0))
        # The fused transformer would bypass the layers in fp32, and not under autocast.
        undo.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        if all(weight.device.type == "cpu" for weight in model.parameters()):
            undo.enter_context(emulate_gpu())
        yield


def _widen_inputs(_: nn.Module, args: Any, kwargs: Any) -> Any:
    return map_tensors(widened, (args, kwargs))
