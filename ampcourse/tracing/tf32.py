"""Tell whether a product of fp32 tensors may run in TF32, and run one without it."""

from collections.abc import Callable
from enum import Enum
from typing import Any

import torch

from ampcourse._containers import map_tensors, tensors_in
from ampcourse._patching import replaced
from ampcourse.emulation.stand_in.places import this_thread
from ampcourse.emulation.stand_in.tf32 import is_allowed
from ampcourse.tracing.operators import CONVOLUTIONS, MATRIX_PRODUCTS, RECURRENT_LAYERS

_backends: Any = torch.backends
_SETTINGS = {
    **dict.fromkeys(MATRIX_PRODUCTS, _backends.cuda.matmul),
    **dict.fromkeys(CONVOLUTIONS, _backends.cudnn.conv),
    **dict.fromkeys(RECURRENT_LAYERS, _backends.cudnn.rnn),
}


class Switch(Enum):
    """What allows TF32. The value is the line that turns it off, in all of torch's spellings."""

    MATMUL = 'torch.set_float32_matmul_precision("highest")'
    CUDNN = "torch.backends.cudnn.allow_tf32 = False"


def tf32_switch(name: str, arguments: Any) -> Switch | None:
    """Returns what lets the operator of this name read these arguments as TF32, if anything."""
    if (setting := _SETTINGS.get(name)) is None:
        return None
    if not any(is_allowed(setting, tensor) for tensor in tensors_in(arguments)[:1]):
        return None
    return Switch.MATMUL if name in MATRIX_PRODUCTS else Switch.CUDNN


def without_tf32(product: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Run a product with all of fp32's digits.

    The switches are shared by all threads and have several spellings, so they are left alone.
    """
    if any(tensor.is_cuda for tensor in tensors_in(arguments)):
        result = product(**map_tensors(_cast(torch.float32, torch.float64), arguments))
        return map_tensors(_cast(torch.float64, torch.float32), result)
    with replaced(this_thread, "running_on", None):  # The stand-in then computes as the CPU does.
        return product(**arguments)


def _cast(old: torch.dtype, new: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda tensor: tensor.to(new) if tensor.dtype == old else tensor
