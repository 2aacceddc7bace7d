"""`emulate_gpu`: make 16-bit arithmetic and autocast on the CPU behave as they do on CUDA."""

import threading
import warnings
from contextlib import ExitStack
from typing import Self

import torch

from ampcourse.numerics import cuda_autocast, tensor_cores

# Torch has one dispatcher for the whole process, so all emulations share one installation.
_lock = threading.Lock()
_running: list["Emulation"] = []
_uninstall = ExitStack()


class Emulation:
    """A claim on the emulation, which stays on for as long as any claim is running."""

    def start(self) -> Self:
        with _lock:
            if not _running:
                _uninstall.push(_install())
            _running.append(self)
        return self

    def stop(self) -> None:
        """Undo one `start`. Stopping an emulation that is not running does nothing."""
        with _lock:
            if self in _running:
                _running.remove(self)
                if not _running:
                    _uninstall.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<GPU emulation, {'running' if self in _running else 'stopped'}>"


def emulate_gpu() -> Emulation:
    """Give CPU tensors a GPU's 16-bit arithmetic and CUDA's autocast rules, in every thread.

    Use `with emulate_gpu():` for a block, or `emulation = emulate_gpu().start()` until
    `emulation.stop()`. Run the backward pass inside it too. docs/emulation.md has the limits.
    """
    return Emulation()


def is_emulating() -> bool:
    return bool(_running)


def _install() -> ExitStack:
    with ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        library = torch.library.Library("aten", "IMPL")
        # Dropping the library would do the same, but only when the garbage collector gets to it.
        undo.callback(library._destroy)
        tensor_cores.install(library)
        cuda_autocast.install(library, undo)
        return undo.pop_all()
