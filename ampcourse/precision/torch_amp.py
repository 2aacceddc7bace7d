"""ColossalAI's `torch_amp` interface."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ampcourse._names import refuse_unknown
from ampcourse.precision.model import call_with_policy
from ampcourse.precision.optimizer import MixedOptimizer, require_unwrapped, scaler_for
from ampcourse.precision.policy import autocast_policy
from ampcourse.precision.scaler import LossScaler

CONFIG_KEYS = (
    "init_scale",
    "growth_factor",
    "backoff_factor",
    "growth_interval",
    "enabled",
    "dtype",
)


class TorchAMPModel(nn.Module):
    """Runs `model` under autocast. Its state dict and its attributes are those of `model`."""

    def __init__(self, model: nn.Module, dtype: torch.dtype | str = torch.float16) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise TypeError(f"Expected a torch module, but got a {type(model).__name__}.")
        self._policy = autocast_policy(dtype)
        self.model, self.training = model, model.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return call_with_policy(self._policy, self.model, self.model, args, kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        """Inside another module, such as DDP, loading comes by this way."""
        own = {key: state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
        state_dict |= {f"{prefix}model.{key[len(prefix) :]}": value for key, value in own.items()}

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "model" or name.startswith("_"):
                raise
            return getattr(self.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = name in ("model", "forward") or name.startswith("_") or name in vars(self)
        if is_ours or not hasattr(self.model, name):
            super().__setattr__(name, value)
        else:
            setattr(self.model, name, value)


class TorchAMPLoss(nn.Module):
    """Runs `loss`, a module or a function, under autocast."""

    def __init__(self, loss: Callable[..., Any], dtype: torch.dtype | str = torch.float16) -> None:
        super().__init__()
        self.loss = loss
        self._policy = autocast_policy(dtype)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return call_with_policy(self._policy, None, self.loss, args, kwargs)


class TorchAMPOptimizer(MixedOptimizer):
    """Steps `optim` with a dynamic loss scale, which bf16 does without.

    Optimizers that share a loss have to share a scale: pass the first one's `scaler` to the others.
    """

    def __init__(
        self,
        optim: Optimizer,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        *,
        dtype: torch.dtype | str = torch.float16,
        scaler: LossScaler | None = None,
    ) -> None:
        if not isinstance(enabled, bool):
            raise TypeError(f"enabled is {enabled!r}. Use True or False.")
        if not isinstance(scaler, LossScaler | None):
            raise TypeError(f"scaler is {scaler!r}. Pass another TorchAMPOptimizer's .scaler.")
        loss_scale = autocast_policy(dtype).loss_scale
        scaler = scaler or scaler_for(
            optim,
            loss_scale if enabled else None,
            init_scale=init_scale,
            growth_factor=growth_factor,
            backoff_factor=backoff_factor,
            growth_interval=growth_interval,
        )
        super().__init__(optim, scaler)


def convert_to_torch_amp(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    criterion: Callable[..., Any] | None = None,
    amp_config: Any = None,
) -> tuple[TorchAMPModel, Any, Any]:
    """Return the wrapped (model, optimizer, criterion). A list of optimizers gives a list.

    `amp_config` is a mapping, or an object with attributes, of TorchAMPOptimizer's arguments.
    """
    config = _as_dict(amp_config)
    refuse_unknown(config, CONFIG_KEYS, "amp_config")
    dtype = config.get("dtype", torch.float16)
    wrapped_model = TorchAMPModel(model, dtype)
    several = isinstance(optimizer, Sequence)
    plain: list[Any] = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    for each in plain:
        require_unwrapped(each)
    wrapped: list[TorchAMPOptimizer] = []
    for each in plain:
        wrapped.append(
            TorchAMPOptimizer(each, **config, scaler=wrapped[0].scaler if wrapped else None)
        )
    wrapped_criterion = None if criterion is None else TorchAMPLoss(criterion, dtype)
    return wrapped_model, wrapped if several else wrapped[0], wrapped_criterion


def _as_dict(config: Any) -> dict[str, Any]:
    if config is None or isinstance(config, Mapping):
        return dict(config or {})
    if isinstance(config, str | int | float | list | torch.dtype):
        raise TypeError(f"amp_config is {config!r}. Use a mapping, such as dict(init_scale=1024).")
    attributes = {name: getattr(config, name) for name in dir(config) if not name.startswith("_")}
    return {name: value for name, value in attributes.items() if not callable(value)}
