"""Choose what to follow of a script's set-up, where examining everything would only cost time.

Data and tables that the script rounds there are followed into its steps. Weights are not, since a
model is judged by those that it really has.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ampcourse._containers import tensors_in
from ampcourse.doctor.shadows.ledger import Ledger
from ampcourse.doctor.thresholds import LIMITS
from ampcourse.tracing.sites import owner, users_line
from ampcourse.tracing.tensors import floats_in, is_narrow_type


def is_worth_following(arguments: list[Any], ledger: Ledger) -> bool:
    tensors = tensors_in(arguments)
    if ledger and any(map(ledger.get, floats_in(tensors))):
        return True
    types = [value for value in arguments if isinstance(value, torch.dtype)]
    if not any(map(is_narrow_type, (*types, *(tensor.dtype for tensor in tensors)))):
        return False
    if any(isinstance(t, nn.Parameter) or t.numel() > LIMITS.largest_table for t in tensors):
        return False
    line = users_line()
    return bool(line and not line.inner and owner(line.file) == "user")


def forget_how_weights_were_made(weights: Iterable[torch.Tensor], ledger: Ledger) -> None:
    """Drop the traces that the weights got before the first step.

    A write through `.data` looks like one to any other tensor, so it may have been followed.
    """
    for weight in floats_in(weights):
        trace = ledger.get(weight)
        if trace and trace.written_at and not trace.written_at.step:
            ledger.forget_finite([weight.untyped_storage()])
