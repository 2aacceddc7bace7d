"""Run a model on fake tensors, which have a shape, a type and a device, but no memory."""

import copy
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from ampcourse._containers import map_tensors, tensors_in
from ampcourse._torch_internals import fake_tensors, without_dispatch_modes
from ampcourse.planning.packed import packed_layers
from ampcourse.planning.recipes import Recipe
from ampcourse.planning.scratch import call_on_fakes, scratch_bytes
from ampcourse.tracing.meter import MemoryMeter

# Models look at their masks and positions, so what is small and needs no weight is computed.
_MOST_REAL_BYTES = 2**24
_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class FakeRun(MemoryMeter):
    """Makes whatever is large or touches a weight fake, and meters the tensors that it makes."""

    def __init__(self, device: torch.device, on_gpu: bool) -> None:
        super().__init__()
        self._on_cpu = not on_gpu
        # For an optimizer, such as Adafactor, that reads norms. They do not change its memory.
        self.makes_up_values = False
        self._device, self._fakes = device, fake_tensors()
        self._mode = self._fakes.FakeTensorMode(allow_non_fake_inputs=True)
        self._older: WeakSet[torch.UntypedStorage] = WeakSet()
        self._real_gradients: dict[torch.Tensor, torch.Tensor | None] = {}
        self._model_weights: set[torch.Tensor] = set()

    def twin_of(self, model: nn.Module, recipe: Recipe, frozen_bits: int | None) -> nn.Module:
        """Returns a copy with fake weights and buffers, stored as the recipe says."""
        twins: dict[int, Any] = {}
        packed = packed_layers(model, frozen_bits)
        layers = {name: packed.get(layer, layer) for name, layer in model.named_modules()}
        for name, tensor in chain.from_iterable(map(_own_tensors, layers.items())):
            if type(tensor) not in (nn.Parameter, torch.Tensor):
                raise TypeError(
                    f"{name} is of the class {type(tensor).__name__}, whose memory is not known. "
                    "Give the model with plain weights, before it is sharded. Only frozen linear "
                    "layers may be quantised."
                )
            twin = self._fake_like(tensor, recipe.type_of(tensor))
            is_weight = isinstance(tensor, nn.Parameter)
            twins[id(tensor)] = nn.Parameter(twin, tensor.requires_grad) if is_weight else twin
        twins |= {id(layer): copy.deepcopy(new, twins) for layer, new in packed.items()}
        self._model_weights = set(model.parameters())
        twin_model = copy.deepcopy(model, twins)
        floats = (weight.dtype for weight in twin_model.parameters() if weight.is_floating_point())
        dtype = recipe.weights or next(floats, torch.float32)
        twin_model.register_forward_pre_hook(partial(self._fit_inputs, dtype), with_kwargs=True)
        return twin_model

    def _fit_inputs(self, dtype: torch.dtype, _: nn.Module, args: Any, kwargs: Any) -> Any:
        """Casts the inputs to the weights' type, which `loss_of` cannot know."""

        def fitted(tensor: torch.Tensor) -> torch.Tensor:
            tensor = self._off_meta(tensor)
            return tensor.to(dtype) if tensor.is_floating_point() else tensor

        return map_tensors(fitted, (args, kwargs))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim":  # Asking a fake tensor for its device is no work.
            return func(*args, **kwargs or {})
        args, kwargs = map_tensors(self._off_meta, (args, kwargs or {}))
        given = tensors_in((args, kwargs))
        for tensor in given:
            self._note_argument(tensor)
        run = partial(self._run, func, all_real=not any(map(self._is_fake, given)))
        result = super().__torch_dispatch__(run, types, args, kwargs)
        if scratch := scratch_bytes(func, args, result, self._on_cpu):
            self.add_scratch(scratch)
        return result

    def _run(self, func: Any, *args: Any, all_real: bool, **kwargs: Any) -> Any:
        if all_real and (func.is_view or not _DEPENDS_ON_VALUES.isdisjoint(func.tags)):
            return func(*args, **kwargs)
        if self.makes_up_values and torch.Tag.data_dependent_output in func.tags:
            return 1.0
        with self._mode:
            result = call_on_fakes(func, *args, **kwargs)
        if all_real and sum(t.nbytes for t in tensors_in([result])) <= _MOST_REAL_BYTES:
            return func(*args, **kwargs)
        return result

    def _note_argument(self, tensor: torch.Tensor) -> None:
        if self._is_fake(tensor):
            return
        if tensor in self._model_weights:
            raise ValueError(
                "loss_of uses the real model. It has to use its argument, which is a copy "
                "without memory: lambda model: model(batch).sum()"
            )
        if tensor.requires_grad and tensor.is_leaf and tensor not in self._real_gradients:
            self._real_gradients[tensor], tensor.grad = tensor.grad, None
        if not self.knows(tensor):
            self._older.add(tensor.untyped_storage())  # A batch may be a view of a whole data set.

    def _note(self, values: Iterable[Any]) -> None:
        super()._note(
            tensor
            for tensor in tensors_in([*values])
            if self._is_fake(tensor) or tensor.untyped_storage() not in self._older
        )

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        for tensor, gradient in self._real_gradients.items():
            tensor.grad = gradient

    def _is_fake(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, self._fakes.FakeTensor)

    def _off_meta(self, tensor: torch.Tensor) -> torch.Tensor:
        is_meta = not self._is_fake(tensor) and tensor.is_meta
        return self._fake_like(tensor, tensor.dtype) if is_meta else tensor

    def _fake_like(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        with without_dispatch_modes():
            shape = torch.empty_like(tensor, dtype=dtype, device="meta")
            return self._fakes.FakeTensor(self._mode, shape, self._device)


def _own_tensors(named: tuple[str, nn.Module]) -> Iterator[tuple[str, torch.Tensor]]:
    name, layer = named
    return chain(layer.named_parameters(name, False), layer.named_buffers(name, False))
