"""Judge the update of a large tensor by some of its elements.

An optimizer's operations work element by element. So they are examined on small samples, which
hold every nth element of each tensor, and the shadows are as small.
"""

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ampcourse._containers import map_tensors, tensors_in
from ampcourse.doctor.thresholds import LIMITS
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.tensors import is_plain


class Samples:
    def __init__(self) -> None:
        self._samples: WeakKeyDictionary[Any, dict[Any, torch.Tensor]] = WeakKeyDictionary()

    def clear(self) -> None:
        self._samples.clear()

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns its sample if it has one, and otherwise the tensor itself."""
        return self._samples.get(tensor.untyped_storage(), {}).get(_place(tensor), tensor)

    def is_a_sample(self, tensor: torch.Tensor) -> bool:
        return any(tensor is t for each in self._samples.values() for t in each.values())

    def forget(self, tensor: torch.Tensor) -> None:
        self._samples.pop(tensor.untyped_storage(), None)

    def can_sample(self, operation: Operation) -> bool:
        """Whether an operation may be judged by a sample of its elements.

        fp16 is never sampled, since there a single element that underflows can make a NaN.
        """
        if not (operation.operator.is_elementwise and operation.site.optimizer):
            return False
        tensors = tensors_in(operation.arguments)
        large = [tensor for tensor in tensors if not is_plain(tensor) or tensor.numel() > 1]
        return (
            bool(large)
            and all(is_plain(t) and t.is_contiguous() and t.shape == large[0].shape for t in large)
            and large[0].numel() > 4 * LIMITS.sample_size
            and all(tensor.dtype in (torch.bfloat16, torch.float32) for tensor in large)
        )

    def before(self, operation: Operation) -> Operation:
        arguments = {name: map_tensors(self._take, v) for name, v in operation.arguments.items()}
        return replace(operation, arguments=arguments, before={})

    def after(self, sampled: Operation, real: Operation) -> None:
        for tensor in real.written():
            self._take(tensor)
        sampled.result = map_tensors(self._take, real.result)

    def _take(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() <= 1:
            return tensor
        # An odd stride does not keep to a few columns of a matrix.
        values = tensor.detach().reshape(-1)[:: tensor.numel() // LIMITS.sample_size | 1]
        samples = self._samples.setdefault(tensor.untyped_storage(), {})
        if _place(tensor) not in samples:
            samples[_place(tensor)] = values.new_empty(values.shape)
        return samples[_place(tensor)].copy_(values)


def _place(tensor: torch.Tensor) -> Any:
    return tensor.storage_offset(), tensor.numel(), tensor.dtype
