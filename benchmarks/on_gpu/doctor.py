"""The doctor's cases: it must say on the GPU what it says in the emulation, broken and fixed."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

import ampcourse
from benchmarks.doctor_cases import FOLDER, Case, load_cases
from benchmarks.on_gpu import Check, Settings

_RANDOM = """
    rand randn randint randperm rand_like randn_like randint_like normal bernoulli multinomial
    poisson uniform_ normal_ bernoulli_ exponential_ log_normal_ random_ kaiming_uniform_
"""


class _DrawOnTheCpu(TorchFunctionMode):
    """Draws all random numbers on the CPU.

    A case was chosen with its seed, and a GPU would draw other numbers from that.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name not in _RANDOM.split():
            return func(*args, **kwargs)
        cpu_args, cpu_kwargs = tree_map_only(
            torch.Tensor, lambda t: t.detach().cpu(), (args, kwargs)
        )
        if name.endswith("_"):
            target = args[0] if args else kwargs["tensor"]
            target.detach().copy_(func(*cpu_args, **cpu_kwargs))
            return target
        if not any(map(torch.is_tensor, args)):
            cpu_kwargs["device"] = "cpu"
        drawn = func(*cpu_args, **cpu_kwargs)
        return drawn.detach().cuda().requires_grad_(drawn.requires_grad)


def verdicts(case: Case, device: str) -> list[tuple[str, ...]]:
    """The first finding's cause, module and phase, for the broken run and for the fixed one."""
    found = []
    for fixed in (False, True):
        model, optimizer, step = case.build(fixed)
        if any(weight.device.type != device for weight in model.parameters()):
            raise RuntimeError(f"The case's model is not on {device}.")
        report = ampcourse.diagnose(step, model, optimizer, steps=case.STEPS)
        found.append(next(((f.cause, f.module, f.phase) for f in report.findings), ("healthy",)))
    return found


def compare(path: Path, name: str, settings: Settings) -> str:
    with ampcourse.emulate_gpu():
        emulated = verdicts(load_cases(path)[name], "cpu")
    with settings.device(), torch.device("cuda"), _DrawOnTheCpu():
        real = verdicts(load_cases(path, "cuda")[name], "cuda")
    return "" if real == emulated else f"the GPU gives {real}, and the emulation {emulated}"


def checks(settings: Settings) -> dict[str, Check]:
    return {
        name: partial(compare, path, name, settings)
        for path in sorted(FOLDER.glob("*.py"))
        for name in load_cases(path)
    }
