"""Random numbers. The device draws from the CPU's generator, so seeding one seeds both."""

from contextlib import ExitStack
from typing import Any

import torch

from ampcourse._patching import replaced
from ampcourse.emulation.stand_in.answers import answer_for
from ampcourse.emulation.stand_in.places import cuda_device, device_count

_TorchGenerator: Any = torch.Generator
# A real GPU's state is a seed and an offset, of eight bytes each.
_GPU_STATE_BYTES = 16


class _AnyGenerator(type(_TorchGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _TorchGenerator)


class Generator(_TorchGenerator, metaclass=_AnyGenerator):
    """A torch.Generator that accepts the stand-in device, and makes torch's own for any other."""

    _place: torch.device

    def __new__(cls, device: Any = "cpu") -> Any:
        if (place := cuda_device(device)) is None:
            return _TorchGenerator(device)
        generator = super().__new__(cls)
        generator._place = place
        return generator

    def __init__(self, device: Any = "cpu") -> None:
        pass

    @property
    def device(self) -> torch.device:
        return self._place

    def set_state(self, new_state: torch.Tensor) -> Any:
        return _restore(super(), new_state)

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self._place,), super().__reduce__()[2]


def _restore(generator: Any, state: torch.Tensor) -> Any:
    """Set a generator's state. A real GPU's state, which the CPU cannot use, serves as a seed."""
    if state.numel() == _GPU_STATE_BYTES:
        return generator.manual_seed(sum(state.view(torch.int64).tolist()) % 2**63)
    return generator.set_state(state)


def install(undo: ExitStack) -> None:
    shared = torch.default_generator

    def set_state(new_state: torch.Tensor, device: Any = None) -> None:
        _restore(shared, new_state)

    def manual_seed(seed: int) -> None:
        shared.manual_seed(int(seed))

    answers = {
        "get_rng_state": lambda device=None: shared.get_state(),
        "set_rng_state": set_state,
        "initial_seed": shared.initial_seed,
        **dict.fromkeys(("manual_seed", "manual_seed_all"), manual_seed),
        **dict.fromkeys(("seed", "seed_all"), shared.seed),
    }
    answer_for(undo, torch.cuda, answers)
    undo.enter_context(replaced(torch.cuda, "default_generators", (shared,) * device_count()))
    undo.enter_context(replaced(torch, "Generator", Generator))
