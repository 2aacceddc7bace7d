"""`emulate_gpu`: make 16-bit arithmetic and autocast on the CPU behave as they do on CUDA."""

import threading
import warnings
from contextlib import ExitStack
from typing import Self

from ampcourse.emulation import atomic_sums, cuda_autocast, roundings, scalars, scans, tensor_cores
from ampcourse.emulation.dispatch import kernel_library, wrap_cpu_kernels
from ampcourse.emulation.gpus import DEFAULT_GPU, Gpu, find_gpu
from ampcourse.emulation.stand_in import device
from ampcourse.emulation.stand_in.refusals import as_refusal

# Torch has one dispatcher for the whole process, so all emulations share one installation.
_lock = threading.Lock()
_running: list["Emulation"] = []
_arithmetic, _stand_in = ExitStack(), ExitStack()


class Emulation:
    """A claim on the emulation, which stays on for as long as any claim is running."""

    def __init__(self, gpu: str | None = None) -> None:
        self.gpu = gpu

    def start(self) -> Self:
        """Switch the emulation on. `emulate_gpu` has done that already."""
        with _lock, ExitStack() as on_failure, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            on_failure.callback(_remove_what_nobody_claims)
            if not _running:
                _arithmetic.push(_install_arithmetic())
            if self.gpu and not emulated_gpu():
                _stand_in.push(device.install(_present_gpu, lambda: Emulation(emulated_gpu())))
            if self.gpu:
                device.enter_this_thread()
                device.forget_cached_answers()
            _running.append(self)
            on_failure.pop_all()
        return self

    def stop(self) -> None:
        """Undo one `start`. Stopping an emulation that is not running does nothing."""
        with _lock:
            if self in _running:
                _running.remove(self)
                _remove_what_nobody_claims()
                if self.gpu:
                    device.forget_cached_answers()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.stop()
        if self.gpu and error and (refusal := as_refusal(error)) and refusal is not error:
            raise refusal from error

    def __repr__(self) -> str:
        return f"<GPU emulation, {'running' if self in _running else 'stopped'}>"


def emulate_gpu(*, cuda: bool = False, gpu: str | None = None) -> Emulation:
    """Give CPU tensors a GPU's 16-bit arithmetic and CUDA's autocast rules, in every thread.

    Use `with emulate_gpu():` for a block, or `emulation = emulate_gpu().start()` until
    `emulation.stop()`. Run the backward pass inside it too. docs/emulation.md has the limits.

    Args:
        cuda: Also add a stand-in CUDA device, so that code that says "cuda" runs on the CPU.
        gpu: The GPU that the stand-in says it is, such as "t4" or "h100". The default is "a100".

    Example:
        >>> with ampcourse.emulate_gpu(cuda=True):
        ...     assert torch.ones(1, device="cuda").is_cuda
    """
    if not isinstance(cuda, bool):
        raise TypeError(f'cuda is {cuda!r}. Use True or False, and name a GPU with gpu="t4".')
    if gpu is None:
        return Emulation(DEFAULT_GPU if cuda else None)
    find_gpu(gpu)
    if not cuda:
        raise ValueError(f"gpu={gpu!r} chooses what the stand-in device answers. Add cuda=True.")
    return Emulation(gpu)


def is_emulating() -> bool:
    return bool(_running)


def emulated_gpu() -> str | None:
    """The GPU that the latest claim on the stand-in device names, if there is such a claim."""
    return next((claim.gpu for claim in reversed(_running) if claim.gpu), None)


def _present_gpu() -> Gpu:
    return find_gpu(emulated_gpu() or DEFAULT_GPU)


def _remove_what_nobody_claims() -> None:
    if not emulated_gpu():
        _stand_in.close()
    if not _running:
        _arithmetic.close()


def _install_arithmetic() -> ExitStack:
    with ExitStack() as undo:
        library = kernel_library(undo)
        tensor_cores.install(library, undo)
        for part in (atomic_sums, roundings, scalars, scans):
            wrap_cpu_kernels(undo, part.RULES)
        cuda_autocast.install(library, undo)
        return undo.pop_all()
