"""Refuse a mix of devices where CUDA refuses it.

Only a call whose arguments lie in several places comes here. It is judged operator by operator, as
on a GPU. By then torch has read the tensors that only serve as a size or a number.
Sources are files of PyTorch's aten/src/ATen.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ampcourse._containers import tensors_in
from ampcourse._torch_internals import (
    EagerDispatchMode,
    OpOverload,
    has_kernel_for,
    schema_of,
    take_apart,
    without_function_modes,
)
from ampcourse.emulation.stand_in.places import (
    CPU,
    is_on_the_cpu,
    memory_of,
    place_of,
    put_results,
    type_name,
)

# Arguments that may lie anywhere, by the operator's name without a final underscore
FROM_ANYWHERE = {
    "bernoulli": "p",  # native/cuda/DistributionTemplates.h
    "copy": "src",  # native/Copy.cpp
    "_foreach_copy": "src",  # native/ForeachOpsKernels.cpp
    **dict.fromkeys(("_foreach_addcdiv", "_foreach_addcmul"), "scalars"),  # native/ForeachUtils.h
    "fill": "value",  # native/Fill.cpp
    "index_fill": "value",  # native/TensorAdvancedIndexing.cpp
    **dict.fromkeys(("index_put", "_index_put_impl"), "indices"),  # The same
    "is_set_to": "tensor",  # native/TensorProperties.cpp
    "is_same_size": "other",  # native/TensorProperties.cpp
    "resize_as": "the_template",  # native/Resize.cpp
}
# A single number on the CPU goes with any device (TensorIterator.cpp). These operators take
# from the CPU only the argument that is named here, if any.
ONLY_FROM_THE_CPU = {
    **dict.fromkeys(("index", "_unsafe_index"), "indices"),  # native/TensorAdvancedIndexing.cpp
    "masked_fill": "value",  # native/cuda/Indexing.cu
    "stack": "",  # native/TensorShape.cpp
    "equal": "",  # core/adaption.cpp
}


class _Argument(NamedTuple):
    name: str
    tensor: Tensor
    place: torch.device
    is_written: bool


class MixedCall(EagerDispatchMode):
    """Follows the place of each tensor through one call of torch."""

    supports_higher_order_operators = True

    def __init__(self, inputs: Iterable[Any]) -> None:
        super().__init__()
        # Holding the memories keeps their ids from being used again.
        self.on_the_cpu: dict[int, Any] = {}
        self._keep_on_the_cpu(filter(is_on_the_cpu, tensors_in([*inputs])))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Other libraries have rules of their own, and nested tensors keep their sizes on the CPU.
        if func.namespace != "aten" or _name_of(func).startswith("_nested"):
            return func(*args, **kwargs)
        if has_kernel_for(func.name(), "CompositeImplicitAutograd") and not types:
            with self:  # Inference mode has skipped the layer that takes these apart.
                return take_apart(func, *args, **kwargs)
        with without_function_modes():
            places = [_common_place(func, group) for group in self._groups(func, args, kwargs)]
            result = func(*args, **kwargs)
            parts = result if _works_on_lists(func) and isinstance(result, list) else [result]
            for part, place in zip(parts, places, strict=False):
                if place == CPU:
                    self._keep_on_the_cpu(tensors_in([part]))
                else:
                    put_results(part, place, but=self.on_the_cpu)
            return result

    def _keep_on_the_cpu(self, tensors: Iterable[Tensor]) -> None:
        self.on_the_cpu |= {id(memory): memory for memory in map(memory_of, tensors)}

    def _groups(self, operator: OpOverload, args: Any, kwargs: Any) -> Iterator[list[_Argument]]:
        """The arguments that have to be in one place. A foreach operator has many such groups."""
        schema = schema_of(operator)
        given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        given.pop(FROM_ANYWHERE.get(_name_of(operator), ""), None)
        if "indices" in FROM_ANYWHERE.get(_name_of(operator), "") and not given["values"].dim():
            del given["values"]
        written = {each.name for each in schema.arguments if each.is_write}
        for position in range(len(args[0])) if _works_on_lists(operator) else [None]:
            yield [
                _Argument(name, tensor, place, name in written)
                for name, value in given.items()
                for tensor in tensors_in([_at(position, value)])
                if (place := self._place_of(tensor))
            ]

    def _place_of(self, tensor: Tensor) -> torch.device | None:
        """Return a tensor's device, or None for one that the call made, which fits either."""
        return place_of(tensor) or (CPU if id(memory_of(tensor)) in self.on_the_cpu else None)


def _name_of(operator: OpOverload) -> str:
    return operator.overloadpacket.__name__.removesuffix("_")


def _works_on_lists(operator: OpOverload) -> bool:
    return _name_of(operator).startswith("_foreach_")


def _at(position: int | None, value: Any) -> Any:
    return value[position : position + 1] if position is not None and type(value) is list else value


def _common_place(operator: OpOverload, group: list[_Argument]) -> torch.device | None:
    name = _name_of(operator)

    def is_taken_along(argument: _Argument) -> bool:
        if argument.place != CPU or argument.is_written:
            return False
        if name in ONLY_FROM_THE_CPU:
            return argument.name == ONLY_FROM_THE_CPU[name]
        return not argument.tensor.dim()

    if not (binding := [argument for argument in group if not is_taken_along(argument)]):
        return CPU if group else None
    for other in binding:
        if other.place != binding[0].place:
            raise RuntimeError(_message(operator, binding[0], other))
    return binding[0].place


def _message(operator: OpOverload, first: _Argument, other: _Argument) -> str:
    name = _name_of(operator)
    if name == "index":  # native/TensorAdvancedIndexing.cpp
        return (
            "indices should be either on cpu or on the same device as the indexed tensor "
            f"({first.place})"
        )
    if name == "masked_fill":  # native/cuda/Indexing.cu
        if other.name == "value":
            return "masked_fill_: Expected inputs to be on same device"
        return (
            f"expected self and mask to be on the same device, but got mask on {other.place} and "
            f"self on {first.place}"
        )
    if name == "convolution" and CPU in (first.place, other.place):  # native/Convolution.cpp
        return (
            f"Input type ({type_name(first.tensor)}) and {other.name} type "
            f"({type_name(other.tensor)}) should be the same"
        )
    start = "Expected all tensors to be on the same device, but"
    if torch.Tag.pointwise in operator.tags or _works_on_lists(operator):  # TensorIterator.cpp
        one, another = sorted((first.place, other.place), key=lambda place: place == CPU)
        return f"{start} found at least two devices, {one} and {another}!"
    return (  # core/adaption.cpp
        f"{start} got {other.name} is on {other.place}, different from other tensors on "
        f"{first.place} (when checking argument in method wrapper_CUDA_{name})"
    )
