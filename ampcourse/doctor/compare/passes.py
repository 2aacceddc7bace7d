"""Record the first backward passes of a run, by which compiled code is compared with eager code."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim import Optimizer
from typing_extensions import override

from ampcourse.doctor.compare.recording import Pass, Recording, Values, is_readable, sample
from ampcourse.doctor.compare.thresholds import LIMITS
from ampcourse.doctor.loop.listener import Listener
from ampcourse.doctor.loop.observer import Loop
from ampcourse.doctor.loop.stored import weights_of
from ampcourse.tracing.tracer import untraced


class PassRecorder(Listener):
    """Records the first backward passes, and calls `when_full` after `count` of them."""

    def __init__(
        self, loop: Loop, recording: Recording, count: int, when_full: Callable[[], None]
    ) -> None:
        self._loop, self._recording, self._count, self._when_full = (
            loop,
            recording,
            count,
            when_full,
        )
        self._optimizers: list[Optimizer] = []
        self._order_of_outputs: dict[nn.Module, None] = {}

    def probe_outputs(self, undo: ExitStack) -> None:
        """Keep a sample of each module's output. The hook becomes part of the compiled code."""

        def keep(module: Any, _: Any, output: Any) -> None:
            first = output[0] if isinstance(output, tuple | list) and output else output
            if isinstance(first, torch.Tensor) and first.is_floating_point():
                values = first.detach().flatten()
                module.ampcourse_probe = values[:: len(values) // LIMITS.sample_size | 1].clone()
                if not torch.compiler.is_compiling():
                    self._order_of_outputs.setdefault(module)

        undo.enter_context(register_module_forward_hook(keep))

    @override
    def on_new_optimizer(self, optimizer: Optimizer) -> None:
        if len(self._recording.passes) < self._count:
            self._optimizers.append(optimizer)

    @override
    @contextmanager
    def around_backward(self, loss: torch.Tensor | None) -> Iterator[None]:
        passes = self._recording.passes
        if len(passes) >= self._count:
            yield
            return
        self._loop.add_idle_models()
        self._loop.stored.find_parameters()
        value, outputs = unscaled_value(self._loop, loss), self._probed_outputs()
        yield
        passes.append(Pass(len(self._recording.steps) + 1, value, *self._gradients(), outputs))
        if len(passes) == self._count:
            self._when_full()

    def _probed_outputs(self) -> dict[str, Values]:
        names = self._loop.names
        modules = (module for module in (*self._order_of_outputs, *names) if module in names)
        probes = {names[module]: vars(module).get("ampcourse_probe") for module in modules}
        return {name: sample(probe) for name, probe in probes.items() if probe is not None}

    def _gradients(self) -> tuple[bool, list[tuple[str, Values]]]:
        """Returns whether all are finite, and a sample of each, in the optimizers' order."""
        stored, scale = self._loop.stored, self._loop.loss_scale.value or math.nan
        stepped = [weight for each in self._optimizers for weight in weights_of(each)]
        weights = dict.fromkeys(stepped or stored.parameters)
        gradients: list[tuple[str, Any]] = [(stored.name_of(w), w.grad) for w in weights]
        with untraced():
            is_finite = all(g.isfinite().all() for _, g in gradients if is_readable(g))
        return is_finite, [(name, sample(gradient) / scale) for name, gradient in gradients]


def unscaled_value(loop: Loop, loss: torch.Tensor | None) -> float:
    if loss is None or not is_readable(loss):
        return 0.0
    with untraced():
        loop.loss_scale.note_loss(loss, may_read=True)
        return loop.loss_scale.unscaled(loss).item()
