"""Three ways from a batch to its loss: a criterion, the model's own, or the user's method."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from typing_extensions import override

from ampcourse.training import ranks

Keys = str | Sequence[str]
Criterion = Callable[..., torch.Tensor]


class Parts(NamedTuple):
    """A batch, as the model's positional and keyword arguments and the target."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any


class Outcome(NamedTuple):
    output: Any
    loss: Any
    metrics: Mapping[str, Any] = {}


@dataclass(frozen=True)
class BatchKeys:
    """The keys under which a dict has the model's input, its output and the target."""

    input: Keys
    output: str
    target: str

    @property
    def inputs(self) -> list[str]:
        return [self.input] if isinstance(self.input, str) else list(self.input)

    def split(self, batch: Any) -> Parts:
        """Split a batch into the model's arguments and the target. It has to have both."""
        if isinstance(batch, Mapping):
            if missing := [key for key in (*self.inputs, self.target) if key not in batch]:
                raise KeyError(
                    f"The batch has no {missing[0]!r}, only {list(batch)}. Give SupervisedRunner "
                    "the right input_key and input_target_key."
                )
        elif not isinstance(batch, list | tuple) or len(batch) != 2:
            raise TypeError(f"A batch must be a pair or a dict, not this {type(batch).__name__}.")
        return self.without_target(batch)._replace(target=self.target_in(batch))

    def without_target(self, batch: Any) -> Parts:
        if not isinstance(batch, Mapping):
            return Parts((batch[0] if isinstance(batch, list | tuple) else batch,), {}, None)
        if not all(key in batch for key in self.inputs):
            return Parts((), {key: batch[key] for key in batch if key != self.target}, None)
        if isinstance(self.input, str):
            return Parts((batch[self.input],), {}, None)
        return Parts((), {key: batch[key] for key in self.inputs}, None)

    def target_in(self, batch: Any) -> Any:
        if isinstance(batch, Mapping):
            return batch.get(self.target, batch.get("labels"))
        return batch[1] if isinstance(batch, list | tuple) and len(batch) == 2 else None

    def output_in(self, result: Any) -> Any:
        has_key = isinstance(result, Mapping) and self.output in result
        return result[self.output] if has_key else result


class WithCriterion:
    def __init__(self, keys: BatchKeys, criterion: Any) -> None:
        self.keys, self.criterion = keys, criterion
        self._has_warned = False

    def parts(self, batch: Any) -> Parts:
        return self.keys.split(batch)

    def __call__(self, model: nn.Module, parts: Parts, loader: str) -> Outcome:
        output = self.keys.output_in(model(*parts.args, **parts.kwargs))
        self._warn_of_broadcasting(output, parts.target)
        return Outcome(output, self.criterion(output, parts.target))

    def _warn_of_broadcasting(self, output: Any, target: Any) -> None:
        tensors = isinstance(output, torch.Tensor) and isinstance(target, torch.Tensor)
        if self._has_warned or not tensors or not target.is_floating_point():
            return
        if target.dim() == 1 and output.shape == (len(target), 1):
            self._has_warned, n = True, len(target)
            # Torch's own would repeat for each batch size. The caller restores the filters.
            warnings.filterwarnings("ignore", "Using a target size")
            if ranks.rank() == 0:
                warnings.warn(
                    f"The model's output has the shape ({n}, 1) and the target ({n},). An "
                    f"elementwise loss broadcasts them to ({n}, {n}), and so compares every output "
                    "with every target. Give the targets a last dimension: y.unsqueeze(1).",
                    stacklevel=1,
                )


class WithOwnLoss(WithCriterion):
    """Handles batches for a model that takes the whole batch and returns its own loss."""

    @override
    def parts(self, batch: Any) -> Parts:
        if isinstance(batch, Mapping):
            return Parts((), dict(batch), self.keys.target_in(batch))
        args = tuple(batch) if isinstance(batch, list | tuple) else (batch,)
        return Parts(args, {}, self.keys.target_in(batch))

    @override
    def __call__(self, model: nn.Module, parts: Parts, loader: str) -> Outcome:
        result = model(*parts.args, **parts.kwargs)
        loss = (
            result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
        )
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise TypeError(
                "Without a criterion the model must return its loss, alone or under the name "
                '"loss". Give train a criterion, or put the labels into the batch.'
            )
        return Outcome(self.keys.output_in(result), loss)


class WithOwnMethod(WithCriterion):
    """Handles batches through a method of the user's runner.

    `handle(model, batch, loader)` returns the output and the metrics, perhaps with the loss.
    """

    def __init__(self, keys: BatchKeys, criterion: Any, handle: Callable[..., Any]) -> None:
        super().__init__(keys, criterion)
        self._handle = handle

    @override
    def parts(self, batch: Any) -> Parts:
        return Parts((batch,), {}, self.keys.target_in(batch))

    @override
    def __call__(self, model: nn.Module, parts: Parts, loader: str) -> Outcome:
        result, metrics = self._handle(model, *parts.args, loader)
        output = self.keys.output_in(result)
        if "loss" in metrics:
            return Outcome(output, metrics.pop("loss"), metrics)
        if output is None or self.criterion is None or parts.target is None:
            raise TypeError(
                '_handle_batch gave no loss. Set self.batch_metrics["loss"]. Or set self.output, '
                "and give train a criterion and batches with a target."
            )
        return Outcome(output, self.criterion(output, parts.target), metrics)
