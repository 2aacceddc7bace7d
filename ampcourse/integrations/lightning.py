"""Callbacks for Lightning's Trainer: `Trainer(..., callbacks=[GuardCallback()])`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from ampcourse._patching import wrap_method
from ampcourse.guard.attachment import Attachment
from ampcourse.guard.guard import Guard
from ampcourse.integrations.doctor_on_call import DoctorOnCall
from ampcourse.precision.plan_files import LIGHTNING_KEY, say_how_to_load


class GuardCallback(Callback):
    """Heals overflows in each call that a step makes of the module or of a child.

    `guard.events` lists what it did. The plan is saved in each checkpoint, and comes back when the
    Trainer is given that checkpoint.
    """

    def __init__(self) -> None:
        self.guard: Guard | None = None
        self._attachment: Attachment | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.guard is None or self.guard.model is not pl_module:
            self.guard = Guard(pl_module)
        self._attachment = None  # The module may still make its layers.
        strategy = trainer.strategy
        if vars(strategy).setdefault("_guard_callbacks", []).count(self):
            return
        vars(strategy)["_guard_callbacks"].append(self)
        # Only in its steps do all ranks call the model together. Elsewhere one may do so alone.
        for step in ("training_step", "validation_step", "test_step", "predict_step"):
            wrap_method(strategy, step, partial(self._guarded, trainer))
        # A callback's own hooks are not called for a checkpoint that has only the weights.
        wrap_method(strategy, "save_checkpoint", partial(self._save, trainer))
        wrap_method(strategy, "load_model_state_dict", partial(self._load, trainer))

    def _guarded(self, trainer: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run one of Lightning's steps with the guard attached to the model.

        The step itself logs and counts, and so cannot be repeated. The calls in it can.
        """
        if self.guard is None or self not in trainer.callbacks:
            return step(*args, **kwargs)
        if self._attachment is None:
            self._attachment = self.guard.attach(*_called_parts(self.guard.model))
        with self._attachment.install():
            return step(*args, **kwargs)

    def _save(
        self,
        trainer: Trainer,
        save: Callable[..., None],
        checkpoint: dict[str, Any],
        filepath: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        plan = checkpoint[LIGHTNING_KEY] = Guard(trainer.lightning_module).state_dict()
        save(checkpoint, filepath, *args, **kwargs)
        if plan and trainer.is_global_zero:
            say_how_to_load(str(filepath))

    def _load(
        self, trainer: Trainer, load: Callable[..., None], checkpoint: Any, *args: Any, **kw: Any
    ) -> None:
        load(checkpoint, *args, **kw)
        Guard(trainer.lightning_module).load_state_dict(checkpoint.get(LIGHTNING_KEY, {}))


def _called_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The children with weights. Those without may be metrics, which count their calls."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _called_parts(child)
        elif next(child.parameters(), None) is not None:
            yield child


class DoctorCallback(DoctorOnCall, Callback):
    """Runs `watch` over `trainer.fit()`, and leaves `report`. It takes `every` and `deep`."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(pl_module, trainer.optimizers)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step % max(trainer.log_every_n_steps, 1) == 0:  # type: ignore[attr-defined]
            self._tell_news()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._end(exception)
