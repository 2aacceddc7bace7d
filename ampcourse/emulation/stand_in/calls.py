"""Run each call of torch on the CPU, and keep track of where the program believes its result is."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ampcourse._containers import map_tensors
from ampcourse._torch_internals import (
    PACKING_FUNCTIONS,
    OpOverloadPacket,
    factories,
    parse_arguments_of_to,
)
from ampcourse.emulation.stand_in import attention, autocast, gradients, legacy_types, recurrent
from ampcourse.emulation.stand_in.places import (
    CPU,
    cuda_device,
    first_place,
    memory_of,
    place_of,
    places_of,
    scalar_type_name,
    this_thread,
    type_name,
)
from ampcourse.emulation.stand_in.running import Place, call_in, placed, run, run_mixed

Function = Callable[..., Any]

_pinned: WeakSet[Any] = WeakSet()


class StandInMode(TorchFunctionMode):
    """Intercepts each call of torch, to make the stand-in device answer for "cuda".

    Only a thread can take the mode off its own stack, so it can also be switched off.
    """

    is_on = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_on or func in _WITHOUT_A_PLACE:
            return func(*args, **kwargs)
        if type(func) is OpOverloadPacket:
            func = autocast.with_cudas_casts(func)
        return _HANDLERS.get(func, compute)(func, *args, **kwargs)


def compute(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """The usual call. Its result is on the device that it names, or else where its inputs are."""
    if kwargs.pop("pin_memory", False):
        return _pin(compute(func, *args, **kwargs))
    places = places_of((*args, *kwargs.values()))
    place = next((each for each in places if each is not CPU), None)
    if (named := kwargs.get("device")) is not None:
        if place := cuda_device(named):
            kwargs["device"] = "cpu"
    elif len(places) > 1 and not this_thread.is_unsure_of_places:
        return run_mixed(func, args, kwargs, place)
    result = run(func, args, kwargs, place, CPU in places)
    if (generator := kwargs.get("generator")) is not None:
        _require_beside(generator, result)
    return result


def _require_beside(generator: torch.Generator, result: Any) -> None:
    """Raise CUDA's error if a generator is on another device than its result.

    The rule is from ATen/core/Generator.h. The default generator serves both devices.
    """
    for place in places_of([result]):
        if generator.device.type != place.type and generator is not torch.default_generator:
            raise RuntimeError(
                f"Expected a '{place.type}' device type for generator but found "
                f"'{generator.device.type}'"
            )


def _beside_the_first(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Run a call whose result is on its first argument's device, wherever the others are."""
    if kwargs.get("device") is not None or not args:
        return compute(func, *args, **kwargs)
    return run(func, args, kwargs, first_place(args[:1]), on_the_cpu=True)


def _from_numbers(make: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    """Run a factory. The tensors that it reads as numbers do not decide where its result is."""
    if kwargs.get("device") is None and kwargs.get("out") is None and first_place(args):
        args = map_tensors(lambda tensor: _moved(tensor, tensor, None), args)
    return compute(make, *args, **kwargs)


def _sparse(make: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    """Make a sparse tensor, and copy its parts to its device.

    That is the device of its values, unless another is named.
    """
    if place := cuda_device(kwargs.get("device") or first_place(args)):
        args = map_tensors(lambda tensor: _moved(tensor, tensor, place), args)
    return compute(make, *args, **kwargs)


def _backward(run_backward: Function, /, *args: Any, **kwargs: Any) -> Any:
    return call_in(first_place(args), run_backward, args, kwargs)


def _grad(grad: Function, outputs: Any, inputs: Any, /, *args: Any, **kwargs: Any) -> Any:
    found = _backward(grad, outputs, inputs, *args, **kwargs)
    if not isinstance(found, tuple):
        return placed(found, first_place([outputs]))
    # An input may also be an edge of the graph, which has no place.
    places = (first_place([each if isinstance(each, Tensor) else outputs]) for each in inputs)
    return tuple(map(gradients.beside, found, places))


# Moving a tensor. Between two places that is a copy, so a write to one does not reach the other.


def _moved(source: Tensor, converted: Tensor, place: Place) -> Tensor:
    if converted is source and place != place_of(source):
        converted = source.to("cpu", copy=True)
    return placed(converted, place, (source,))


def _to(to: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    first = args[0] if args else kwargs.get("other", kwargs.get("tensor", kwargs.get("device")))
    if isinstance(first, Tensor):
        place = place_of(first)
    elif first is None or isinstance(first, torch.dtype):
        place = place_of(tensor)
    elif (place := cuda_device(first)) and args:
        args = ("cpu", *args[1:])
    elif place:
        kwargs["device"] = "cpu"
    return _moved(tensor, to(tensor, *args, **kwargs), place)


def _cuda(
    _: Function, tensor: Tensor, /, device: Any = None, non_blocking: bool = False, **kwargs: Any
) -> Tensor:
    place = cuda_device("cuda" if device is None else device)
    if place is None:
        raise RuntimeError(f"Invalid device, must be cuda device, but got {device!r}")
    return _moved(tensor, tensor.to("cpu", **kwargs), place)


def _cpu(cpu: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    return _moved(tensor, cpu(tensor, *args, **kwargs), None)


def _type(convert: Function, tensor: Tensor, /, dtype: Any = None, *args: Any, **kw: Any) -> Any:
    if dtype is None:
        name = convert(tensor)
        return name.replace("torch.", "torch.cuda.") if place_of(tensor) else name
    if on_cpu := legacy_types.cpu_twin(dtype):
        return _moved(tensor, convert(tensor, on_cpu), cuda_device("cuda"))
    place = place_of(tensor) if isinstance(dtype, torch.dtype) else None
    return _moved(tensor, convert(tensor, dtype, *args, **kw), place)


def _from_data(make: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    """Make a tensor from data, as `torch.tensor` does.

    A tensor stays in its place. A list of them is read number by number.
    """
    is_list = args and isinstance(args[0], list | tuple)
    return (_from_numbers if is_list else compute)(make, *args, **kwargs)


def _as_tensor(convert: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    """Run `as_tensor` or its like, and copy the result if it changes device.

    These calls share the memory of their input when they can, which a GPU and a CPU cannot.
    """
    if len(args) == 3:
        *first, kwargs["device"] = args
        args = tuple(first)
    if kwargs.get("device") is None:
        return _from_data(convert, *args, **kwargs)
    if place := cuda_device(kwargs["device"]):
        kwargs["device"] = "cpu"
    result = convert(*args, **kwargs)
    if place != first_place((*args, *kwargs.values())):
        result = result.clone()
    return placed(result, place)


def _naming_a_device(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Pass a bare device index on as a GPU, which a build of torch without CUDA does not know."""
    if args and type(args[0]) is int:
        args = (torch.device("cuda", args[0]), *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = torch.device("cuda", kwargs["device"])
    return func(*args, **kwargs)


def _parse_to(parse: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Parse the arguments of `to`, so that `module.to(tensor)` gets the tensor's device."""
    device, *others = _naming_a_device(parse, *args, **kwargs)
    return first_place((*args, *kwargs.values())) or device, *others


def _numpy(convert: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    place = place_of(tensor)
    if place and not (kwargs.get("force") or this_thread.is_unsure_of_places):
        raise TypeError(  # torch/csrc/utils/tensor_numpy.cpp
            f"can't convert {place} device type tensor to numpy. Use Tensor.cpu() to copy the "
            "tensor to host memory first."
        )
    return convert(_moved(tensor, tensor, None), *args, **kwargs)


def _pin(tensor: Tensor) -> Tensor:
    if place_of(tensor):  # ATen/native/Memory.cpp
        raise RuntimeError(f"cannot pin '{type_name(tensor)}' only dense CPU tensors can be pinned")
    _pinned.add(memory_of(tensor))
    return tensor


def _packing(func: Function, data: Tensor, lengths: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if place := place_of(lengths):  # ATen/native/PackedSequence.cpp
        raise RuntimeError(
            "'lengths' argument should be a 1D CPU int64 tensor, but got "
            f"{lengths.dim()}D {place} {scalar_type_name(lengths)} tensor"
        )
    values, lengths = func(data, lengths, *args, **kwargs)
    return placed(values, place_of(data)), lengths


def _attention(attend: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    """Run attention. Nested tensors get the CPU's kernels, as they never reach CUDA's rules."""
    if args and args[0].is_nested:
        return attention.with_the_cpus_kernels(compute, attend, *args, **kwargs)
    return compute(attend, *args, **kwargs)


def _getter(name: str) -> Function:
    return getattr(Tensor, name).__get__


_HANDLERS: dict[Any, Function] = {
    **{
        factory: _sparse if factory.__name__.startswith("sparse_") else _from_numbers
        for factory in factories()
        if not factory.__name__.startswith("nested_")
    },
    _getter("grad"): gradients.read_gradient,
    Tensor.register_hook: gradients.register_hook,
    Tensor.backward: _backward,
    torch.autograd.backward: _backward,
    torch.autograd.grad: _grad,
    _getter("device"): lambda get, tensor: place_of(tensor) or get(tensor),
    _getter("is_cuda"): lambda get, tensor: bool(place_of(tensor)) or get(tensor),
    _getter("is_cpu"): lambda get, tensor: not place_of(tensor) and get(tensor),
    Tensor.get_device: lambda get, tensor: p.index if (p := place_of(tensor)) else get(tensor),
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.cuda: _cuda,
    Tensor.cpu: _cpu,
    Tensor.type: _type,
    Tensor.numpy: _numpy,
    Tensor.__array__: _numpy,
    Tensor.new_tensor: _beside_the_first,
    torch.ctc_loss: _beside_the_first,  # ATen/native/LossCTC.cpp
    torch.nn.functional.ctc_loss: _beside_the_first,
    torch.tensor: _from_data,
    torch.as_tensor: _as_tensor,
    torch.asarray: _as_tensor,
    torch.device: _naming_a_device,
    parse_arguments_of_to: _parse_to,
    Tensor.pin_memory: lambda _, tensor, *__, **___: _pin(compute(Tensor.clone, tensor)),
    Tensor.is_pinned: lambda _, tensor, *__, **___: memory_of(tensor) in _pinned,
    torch.nn.functional.scaled_dot_product_attention: _attention,
    **dict.fromkeys(PACKING_FUNCTIONS, _packing),
    **dict.fromkeys(recurrent.LAYERS, recurrent.run_layer),
}
# Most calls are such questions, so they get a short cut.
_WITHOUT_A_PLACE = frozenset(
    [
        *map(_getter, ("dtype", "shape", "ndim", "requires_grad", "is_sparse", "is_nested")),
        *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.item, Tensor.is_floating_point),
        *(torch.is_complex, Tensor.is_complex),
    ]
)
