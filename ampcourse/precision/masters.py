"""Master weights: a lasting fp32 copy of each weight, which the optimizer updates."""

from typing import Any

import torch
from torch.optim import Optimizer
from typing_extensions import override

from ampcourse._torch_internals import (
    copy_each,
    count_writes,
    local_shard,
    negated_copies,
    norm_of_each,
    subtract_each,
)
from ampcourse.numerics.formats import SIXTEEN_BITS
from ampcourse.precision.gradients import has_peers, put_gradient
from ampcourse.precision.optimizer import scaler_for
from ampcourse.precision.policy import parse_loss_scale
from ampcourse.precision.scaler import LossScaler
from ampcourse.precision.wide_updates import Copies, WideUpdates, wide_type, widen_replaced_state


class _WithMasters(WideUpdates):
    def __init__(self, optim: Optimizer, scaler: LossScaler) -> None:
        self._masters: Copies = {}
        self._unused: set[torch.Tensor] = set()  # Weights whose masters are as they were made
        super().__init__(optim, scaler)

    @override
    def _adopt(self, weight: torch.Tensor) -> None:
        values = weight.detach().to(wide_type(weight), copy=True)
        self._masters[weight] = torch.nn.Parameter(values, weight.requires_grad)
        self._unused.add(weight)

    @override
    def _disown(self, weight: torch.Tensor) -> None:
        del self._masters[weight]
        self._unused.discard(weight)

    @override
    def _update_weights(self) -> None:
        self._follow_the_model()
        self._widen_gradients()
        stepped = list(self._gradients())
        for weight, master in self._masters.items():
            master.grad = weight.grad
        for state in self.optim.state.values():
            widen_replaced_state(self.optim, state)
        self._step_masters()
        _copy_all(stepped, [self._masters[weight] for weight in stepped])

    def _step_masters(self) -> None:
        with self._in_place_of_the_weights(self._masters):
            self.optim.step()

    @override
    def _widen_gradients(self) -> None:
        self._place_masters()
        dense = {
            weight: gradient
            for weight, gradient in self._gradients().items()
            if gradient.dtype in SIXTEEN_BITS and not gradient.is_sparse
        }
        wide = _blanks_like([self._masters[weight] for weight in dense])
        _copy_all(wide, list(dense.values()))
        for weight, gradient in zip(dense, wide, strict=True):
            put_gradient(weight, gradient)
        super()._widen_gradients()

    @override
    def _clear_gradients(self) -> None:
        for weight, master in self._masters.items():
            weight.grad = master.grad = None

    def _place_masters(self) -> None:
        """Give each weight a master on its own device.

        Trainer and Accelerate move the model to its device after the optimizer is made.
        """
        self._follow_the_groups()
        for weight, master in self._masters.items():
            if master.device != weight.device:
                master.data = master.to(weight.device)

    def _follow_the_model(self) -> None:
        """Take over what was written into the model meanwhile, by load_state_dict for one."""
        self._place_masters()
        if has_peers():
            # DDP has made the ranks' rounded weights equal, but not the digits that were cut off.
            _copy_all([self._masters[weight] for weight in self._unused], list(self._unused))
        self._unused.clear()
        for weight in self._changed_weights():
            master, values = local_shard(self._masters[weight]), local_shard(weight)
            master.copy_(torch.where(master.to(values.dtype) == values, master, values))

    def _changed_weights(self) -> list[torch.Tensor]:
        """Return the weights that no longer equal their rounded masters.

        The values are compared, because no counter sees a write to `.data`.
        """
        weights = [weight for weight in self._masters if local_shard(weight).numel()]
        if not weights:
            return []
        shards = [local_shard(weight) for weight in weights]
        differences = _blanks_like(shards)
        _copy_all(differences, [self._masters[weight] for weight in weights])
        subtract_each(differences, shards)
        sizes = torch.stack([size.to(shards[0].device) for size in norm_of_each(differences, 1)])
        return [weight for weight, size in zip(weights, sizes.tolist(), strict=True) if size != 0]

    @override
    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        self._follow_the_model()
        masters = [self._masters[weight].detach() for weight in self.model_weights()]
        return super().state_dict() | {"master_weights": masters}

    @override
    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if "master_weights" not in state_dict:
            return
        self._unused.clear()
        for weight, saved in zip(self.model_weights(), state_dict["master_weights"], strict=True):
            weight.copy_(self._masters[weight].copy_(saved))


class MasterWeights(_WithMasters):
    """Updates an fp32 copy of each weight. Made before model.half(), it keeps all digits.

    Args:
        optimizer: The optimizer of the 16-bit weights. Go on with this wrapper in its place.
        loss_scale: "dynamic" or a number. bf16 needs none. With one, call
            `optimizer.backward(loss)` in place of `loss.backward()`.

    Example:
        >>> optimizer = ampcourse.MasterWeights(optimizer)
        >>> model.bfloat16()(images.bfloat16()).sum().backward()
        >>> optimizer.step()
    """

    def __init__(self, optimizer: Optimizer, loss_scale: float | str | None = None) -> None:
        super().__init__(optimizer, scaler_for(optimizer, parse_loss_scale(loss_scale)))


class ApexMasters(_WithMasters):
    """Master weights as Apex's O2 has them: in `param_groups`, and with gradients summed in fp32.

    A weight and its master share one gradient, so it can be clipped through either.
    """

    def __init__(self, optim: Optimizer, scaler: LossScaler) -> None:
        self._shared: dict[torch.Tensor, torch.Tensor | None] = {}  # What each master was given
        self._set_aside: dict[torch.Tensor, torch.Tensor] = {}  # Sums of earlier backward passes
        self._writes: dict[torch.Tensor, int] = {}
        super().__init__(optim, scaler)

    @override
    def _adopt(self, weight: torch.Tensor) -> None:
        if weight in self._masters:  # It was resized.
            self._replace({self._masters[weight]: weight})
            del self._weight_of[self._masters[weight]]
        super()._adopt(weight)
        self._weight_of[self._masters[weight]] = weight

    @override
    def _is_given_up(self, absent: torch.Tensor) -> bool:
        return False  # The program may hold the master, and put it back.

    @override
    def _follow_the_groups(self) -> None:
        super()._follow_the_groups()
        self._replace(self._masters)

    @torch.no_grad()
    def take_digits_from(self, earlier: "ApexMasters") -> None:
        """Copy an earlier optimizer's masters, since the model has only rounded weights."""
        for weight in self._masters.keys() & earlier._masters.keys():
            self._masters[weight].copy_(earlier._masters[weight])
            self._unused.discard(weight)

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        self._share_gradients()  # After a plain `loss.backward()`, nothing else has done so.
        return self.optim.param_groups

    def _share_gradients(self) -> None:
        for weight, master in self._masters.items():
            if master.grad is not self._shared.get(weight):  # It was replaced through the master.
                put_gradient(weight, master.grad)
            is_true = self._scaled_by is None and weight not in self._set_aside
            self._shared[weight] = weight.grad if is_true else None
            put_gradient(master, self._shared[weight])

    @override
    def before_backward(self, scaler: LossScaler) -> None:
        if self._scaled_by is None:
            self.unscale()
            # On several ranks the sum stays in the weights, where DDP averages it after `no_sync`.
            self._set_aside = {} if has_peers() else self._gradients()
            self._remove_known_overflows(self._set_aside)
            for weight, gradient in self._set_aside.items():
                # If these zeros go, model.zero_grad() was called. Torch cannot add sparse fp16.
                weight.grad = None if gradient.is_sparse else torch.zeros_like(weight)
        super().before_backward(scaler)
        self._share_gradients()

    @override
    @torch.no_grad()
    def unscale(self, *, checks: bool = True) -> None:
        self._share_gradients()
        self._widen_gradients()
        super().unscale(checks=checks)
        earlier, self._set_aside = self._set_aside, {}
        for weight, gradient in earlier.items():
            if weight.grad is not None:
                weight.grad = weight.grad + gradient
            elif gradient.is_sparse:
                put_gradient(weight, gradient)
        self._share_gradients()

    @override
    def _has_gradients(self) -> bool:
        return bool(self._set_aside) or super()._has_gradients()

    @override
    def zero_grad(self, set_to_none: bool = True) -> None:
        self._clear_gradients()
        self._forget_gradients()

    @override
    def _clear_gradients(self) -> None:
        super()._clear_gradients()
        self._shared, self._set_aside = {}, {}

    @override
    def _step_masters(self) -> None:
        self.optim.step()

    @override
    def _update_weights(self) -> None:
        self._share_gradients()
        super()._update_weights()
        self._writes = {weight: count_writes(weight) for weight in self._masters}

    @override
    def _changed_weights(self) -> list[torch.Tensor]:
        """Return the weights that have been written to.

        Programs for Apex also write to the masters, so a difference alone says nothing.
        """
        return [w for w in self._masters if count_writes(w) != self._writes.get(w)]


def _copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy the tensors with one call for each pair of types.

    A GPU would take a mixed list tensor by tensor.
    """
    pairs = list(zip(map(local_shard, targets), map(local_shard, sources), strict=True))
    for types in dict.fromkeys((target.dtype, source.dtype) for target, source in pairs):
        alike = [pair for pair in pairs if (pair[0].dtype, pair[1].dtype) == types]
        copy_each([target for target, _ in alike], [source for _, source in alike])


def _blanks_like(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """New tensors to be overwritten. Torch has no `empty_like` for a list, but this is one call."""
    return list(negated_copies(tensors)) if tensors else []
