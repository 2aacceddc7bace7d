"""Give the whole of torch's interface to an optimizer that has only some of it."""

from typing import Any

from torch.optim import Optimizer


def as_optimizer(given: Any) -> Any:
    """Wrap any object with `param_groups` and `step` as an Optimizer, since Apex accepts those."""
    is_foreign = hasattr(given, "param_groups") and hasattr(given, "step")
    return _Foreign(given) if is_foreign and not isinstance(given, Optimizer) else given


class _Foreign(Optimizer):
    def __init__(self, given: Any) -> None:
        self.given = given
        super().__init__([{"params": []}], {})  # For its hooks. The groups are those of `given`.
        for name in ("param_groups", "state", "defaults"):
            if hasattr(given, name):
                delattr(self, name)
        for name in ("state_dict", "load_state_dict", "add_param_group"):
            if hasattr(given, name):
                setattr(self, name, getattr(given, name))

    def step(self) -> Any:  # type: ignore[override]
        return self.given.step()

    def __getattr__(self, name: str) -> Any:
        if name == "given":
            raise AttributeError(name)
        return getattr(self.given, name)
