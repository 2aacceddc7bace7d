"""Run one call of torch in its place: under that place's autocast, and with its results there."""

from collections.abc import Callable
from typing import Any

import torch

from ampcourse._containers import tensors_in
from ampcourse.emulation.stand_in import autocast
from ampcourse.emulation.stand_in.mixing import MixedCall
from ampcourse.emulation.stand_in.places import memory_of, put_results, this_thread

Place = torch.device | None


def call_in(
    place: Place, func: Callable[..., Any], args: Any, kwargs: Any, on_the_cpu: bool = False
) -> Any:
    """Call `func` on a device, under that device's autocast.

    Fake tensors have neither a place nor `on_the_cpu`, and get whichever autocast is on.
    """
    outer, this_thread.running_on = this_thread.running_on, place
    try:
        if (place or on_the_cpu) and (own_autocast := autocast.for_a_call(on_device=bool(place))):
            with own_autocast:
                return func(*args, **kwargs)
        return func(*args, **kwargs)
    finally:
        this_thread.running_on = outer


def run(
    func: Callable[..., Any], args: Any, kwargs: Any, place: Place, on_the_cpu: bool = False
) -> Any:
    """Call `func` and put its result on `place`. `on_the_cpu` says if any argument is there."""
    result = call_in(place, func, args, kwargs, on_the_cpu)
    return placed(result, place, (*args, *kwargs.values()) if on_the_cpu else ())


def run_mixed(func: Callable[..., Any], args: Any, kwargs: Any, place: Place) -> Any:
    inputs = (*args, *kwargs.values())
    with MixedCall(_without_dicts(inputs)) as call:
        result = call_in(place, func, args, kwargs)
    put_results(result, place, but=call.on_the_cpu)
    return result


def placed(result: Any, place: Place, inputs: tuple[Any, ...] = ()) -> Any:
    """Put a result on `place`, and return it. A view of an input stays where that input is."""
    if place is not None:
        sources = tensors_in(_without_dicts(inputs)) if inputs else ()
        put_results(result, place, but={id(memory_of(tensor)) for tensor in sources})
    return result


def _without_dicts(inputs: tuple[Any, ...]) -> list[Any]:
    """Drop the dicts from the inputs, since the memo of deepcopy ends up holding the result."""
    return [each for each in inputs if not isinstance(each, dict)]
