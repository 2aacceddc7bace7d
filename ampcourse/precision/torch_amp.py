"""ColossalAI's `torch_amp` interface."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ampcourse._names import refuse_unknown
from ampcourse.precision.model import call_with_policy
from ampcourse.precision.optimizer import MixedOptimizer, require_unwrapped, scaler_for
from ampcourse.precision.optimizer_traits import treats_tensors_alone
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
    """Runs `model`, and its `generate`, under autocast.

    Its state dict, its attributes and the signature of its `forward` are those of `model`.

    Args:
        model: Any module. It is not changed.
        dtype: torch.float16 or torch.bfloat16.

    Example:
        >>> assert ampcourse.TorchAMPModel(model)(images).dtype == torch.float16
    """

    def __new__(cls, model: Any = None, *args: Any, **kwargs: Any) -> "TorchAMPModel":
        is_plain = cls is TorchAMPModel and isinstance(model, nn.Module)
        return super().__new__(_wrapper_class(model.__class__) if is_plain else cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _empty_wrapper, (type(self.model), self._named_class()), self.__getstate__()

    @classmethod
    def _named_class(cls) -> type:
        """Return the class under which pickle can find a generated wrapper class."""
        return TorchAMPModel if "_is_generated" in vars(cls) else cls

    def __init__(self, model: nn.Module, dtype: torch.dtype | str = torch.float16) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise TypeError(f"Expected a torch module, but got a {type(model).__name__}.")
        self._policy = autocast_policy(dtype)
        self.model, self.training = model, model.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model with these arguments, under autocast."""
        return call_with_policy(self._policy, self.model, self.model, args, kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own state dict, which also loads into the model without this wrapper."""
        return self.model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Load a state dict into the model, with the arguments that `nn.Module` takes."""
        return self.model.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        """Map the plain model's keys to the wrapper's, when loading inside a module like DDP."""
        own = {key: state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
        state_dict |= {f"{prefix}model.{key[len(prefix) :]}": value for key, value in own.items()}

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "model" or name.startswith("_"):
                raise
        found = getattr(self.model, name)
        return functools.wraps(found)(self._under_autocast(found)) if name == "generate" else found

    def _under_autocast(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: call_with_policy(
            self._policy, self.model, function, args, kwargs
        )

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = name in ("model", "forward") or name.startswith("_") or name in vars(self)
        if is_ours or not hasattr(self.model, name):
            super().__setattr__(name, value)
        else:
            setattr(self.model, name, value)


@functools.cache
def _wrapper_class(model_class: Any) -> Any:
    """Return a wrapper class whose `forward` has the signature of this model class's.

    Trainer looks for the labels in the `forward` of a model's class, not of the model.
    """

    def forward(self: TorchAMPModel, *args: Any, **kwargs: Any) -> Any:
        """Call the loss with these arguments, under autocast."""
        return TorchAMPModel.forward(self, *args, **kwargs)

    if not inspect.isfunction(original := inspect.getattr_static(model_class, "forward")):
        return TorchAMPModel
    vars(forward)["__signature__"] = inspect.signature(original)
    members = {"forward": forward, "_is_generated": True, "__module__": __name__}
    return type(f"TorchAMP{model_class.__name__}", (TorchAMPModel,), members)


def _empty_wrapper(model_class: type, named_class: type) -> Any:
    is_plain = named_class is TorchAMPModel
    return object.__new__(_wrapper_class(model_class) if is_plain else named_class)


class TorchAMPLoss(nn.Module):
    """Runs `loss`, a module or a function, under autocast.

    Args:
        loss: The criterion.
        dtype: torch.float16 or torch.bfloat16.

    Example:
        >>> criterion = ampcourse.TorchAMPLoss(torch.nn.CrossEntropyLoss())
        >>> loss = criterion(model(images), labels)
    """

    def __init__(self, loss: Callable[..., Any], dtype: torch.dtype | str = torch.float16) -> None:
        super().__init__()
        self.loss = loss
        self._policy = autocast_policy(dtype)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return call_with_policy(self._policy, None, self.loss, args, kwargs)


class TorchAMPOptimizer(MixedOptimizer):
    """Steps `optim` with a dynamic loss scale, which bf16 does without.

    Optimizers that share a loss have to share a scale: pass the first one's `scaler` to the others.

    Args:
        optim: The optimizer. Go on with this wrapper in its place.
        init_scale: The first loss scale.
        growth_factor: What the scale is multiplied by after `growth_interval` good steps.
        backoff_factor: What it is multiplied by after an overflow.
        growth_interval: A number of steps.
        enabled: False turns the scaling off.
        dtype: torch.float16 or torch.bfloat16.
        scaler: Another wrapper's, to share it.

    Example:
        >>> optimizer = ampcourse.TorchAMPOptimizer(optimizer)
        >>> optimizer.backward(model(images).mean())
        >>> optimizer.step()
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

    Args:
        model: The model, on its device already.
        optimizer: One optimizer, or a list of those that share a loss.
        criterion: The loss function, if there is one.
        amp_config: Settings, such as `{"dtype": torch.bfloat16}`.

    Example:
        >>> model, optimizer, _ = ampcourse.convert_to_torch_amp(model, optimizer)
        >>> optimizer.backward(model(images).mean())
        >>> optimizer.step()
    """
    config = config_as_dict(amp_config)
    refuse_unknown(config, CONFIG_KEYS, "amp_config")
    dtype = config.get("dtype", torch.float16)
    wrapped_model = TorchAMPModel(model, dtype)
    several = isinstance(optimizer, Sequence)
    plain: list[Any] = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    for each in plain:
        require_unwrapped(each)
        _check_fp16_weights(model, each)
    wrapped: list[TorchAMPOptimizer] = []
    for each in plain:
        wrapped.append(
            TorchAMPOptimizer(each, **config, scaler=wrapped[0].scaler if wrapped else None)
        )
    wrapped_criterion = None if criterion is None else TorchAMPLoss(criterion, dtype)
    return wrapped_model, wrapped if several else wrapped[0], wrapped_criterion


def _check_fp16_weights(model: nn.Module, optimizer: Optimizer) -> None:
    names = {weight: name for name, weight in model.named_parameters()}
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if not (weight.requires_grad and weight.dtype == torch.float16):
                continue
            problem = f"{names.get(weight, 'A parameter')} is trained, and is stored in float16"
            advice = (
                "Autocast expects fp32 weights: call model.float(), or load the model with "
                "dtype=torch.float32. To keep 16-bit weights, use MasterWeights or KahanUpdates."
            )
            eps = group.get("eps")
            if treats_tensors_alone(optimizer) and isinstance(eps, float) and eps <= 2**-25:
                raise ValueError(
                    f"{problem}, in which {type(optimizer).__name__}'s eps of {eps:g} and the "
                    f"squares of small gradients are zero. Its update would divide by 0. {advice}"
                )
            warnings.warn(f"{problem}, so small updates are lost. {advice}", stacklevel=3)
            return


def config_as_dict(config: Any) -> dict[str, Any]:
    if config is None or isinstance(config, Mapping):
        return dict(config or {})
    if isinstance(config, str | int | float | list | torch.dtype):
        raise TypeError(f"amp_config is {config!r}. Use a mapping, such as dict(init_scale=1024).")
    attributes = {name: getattr(config, name) for name in dir(config) if not name.startswith("_")}
    return {name: value for name, value in attributes.items() if not callable(value)}
