"""What is known of the run under examination."""

from collections.abc import Container, Mapping
from enum import IntEnum
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch import nn

from ampcourse.doctor.loop.loss_scale import LossScale
from ampcourse.doctor.loop.models import Models
from ampcourse.doctor.loop.observer import Loop
from ampcourse.doctor.loop.requests import Requests
from ampcourse.doctor.loop.stored import StoredTensors
from ampcourse.doctor.shadows.casts import Casts
from ampcourse.doctor.shadows.ledger import Ledger, LedgerView
from ampcourse.doctor.shadows.samples import Samples
from ampcourse.doctor.tally import Tally
from ampcourse.tracing.sites import Site


class Look(IntEnum):
    """How closely a step is examined."""

    NONE = 0
    LIGHT = 1  # Operations are only recorded.
    REPLAYED = 2  # A light look met an inf, and has been close since the start of its record.
    CLOSE = 3


class Run:
    """The state of an examined run.

    Only the examination and the shadows write to it. The checks get it as a `RunView`.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop, self.here = loop, loop.here
        self.names, self.models, self.stored = loop.names, loop.models, loop.stored
        self.loss_scale, self.requests = loop.loss_scale, Requests()
        self.ledger, self.samples, self.casts, self.tally = Ledger(), Samples(), Casts(), Tally()
        self.look = Look.NONE
        self.begin_step()

    def begin_step(self) -> None:
        self.made: WeakSet[Any] = WeakSet()
        self.unseen_gradients: dict[str, Any] = {}
        self.has_had_backward = self.has_updated = False
        self.has_communicated = self.has_communicated_in_the_model = False
        self.has_lost_its_record = False  # Since it grew too large

    @property
    def step(self) -> int:
        return self._loop.step

    @property
    def updates(self) -> int:
        return self._loop.updates

    @property
    def is_training(self) -> bool:
        return bool(self.stored.optimizers)


class RunView(Protocol):
    """What a check may read of the run. The type checker refuses an assignment to any of it."""

    def here(self, op: str) -> Site:
        """Returns the present step, phase, module and line."""

    @property
    def step(self) -> int: ...
    @property
    def look(self) -> Look: ...
    @property
    def updates(self) -> int: ...
    @property
    def is_training(self) -> bool: ...
    @property
    def names(self) -> Mapping[nn.Module, str]: ...
    @property
    def models(self) -> Models: ...
    @property
    def stored(self) -> StoredTensors: ...
    @property
    def loss_scale(self) -> LossScale: ...
    @property
    def requests(self) -> Requests: ...
    @property
    def ledger(self) -> LedgerView: ...
    @property
    def samples(self) -> Samples: ...
    @property
    def casts(self) -> Casts: ...

    # In this step

    @property
    def has_had_backward(self) -> bool: ...
    @property
    def has_updated(self) -> bool: ...
    @property
    def has_communicated(self) -> bool: ...
    @property
    def made(self) -> Container[Any]:
        """The storages of the step's own results."""

    @property
    def unseen_gradients(self) -> Mapping[str, torch.Tensor | None]:
        """The gradients of an update that was passed over, by their weights' names."""
