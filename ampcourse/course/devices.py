"""`choose_device`: the first thing that a lesson does."""

import warnings

import torch

from ampcourse._torch_internals import import_compiler
from ampcourse.course.loading import interrupts_put_off
from ampcourse.emulation.switch import emulate_gpu

_emulation = emulate_gpu()


def choose_device(use_gpu: bool = True) -> torch.device:
    """Return a CUDA GPU that works, or else the CPU with a GPU's 16-bit arithmetic switched on.

    Args:
        use_gpu: False asks for the CPU.

    Example:
        >>> device = course.choose_device()
    """
    with interrupts_put_off():
        import_compiler()  # Or the first optimizer would import it.
    _emulation.stop()  # The cell may be running for a second time.
    if use_gpu and torch.cuda.is_available():
        if not (problem := _why_the_gpu_fails()):
            return torch.device("cuda")
        print(
            f"This version of PyTorch cannot use your GPU ({problem}).\n"
            "The lesson runs on the CPU instead. Set USE_GPU = False to hide this message."
        )
    _emulation.start()
    return torch.device("cpu")


def _why_the_gpu_fails() -> str:
    """Try a product on the GPU, and return its error, or "" if it works.

    Torch also counts a GPU as available if it is too old or too new for its kernels.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            ones = torch.ones(8, 8, dtype=torch.float16, device="cuda")
            (ones @ ones).sum().item()
    except RuntimeError as error:
        return str(error).strip().splitlines()[0]
    return ""
