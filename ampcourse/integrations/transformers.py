"""Callbacks for transformers' Trainer: `Trainer(..., callbacks=[GuardCallback()])`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerState

from ampcourse._patching import wrap_method
from ampcourse.guard.attachment import Attachment
from ampcourse.guard.guard import Guard
from ampcourse.integrations.doctor_on_call import DoctorOnCall
from ampcourse.precision.naming import unwrap
from ampcourse.precision.plans import save_plan_beside_weights
from ampcourse.tracing.sites import running_frames


class GuardCallback(TrainerCallback):
    """Heals overflows in Trainer's steps of training, evaluation and prediction.

    `guard.events` lists what it did. The plan is saved beside the weights, in each checkpoint and
    by `save_model`, and comes back on resuming.
    """

    def __init__(self) -> None:
        self.guard: Guard | None = None
        self._attachment: Attachment | None = None

    def on_init_end(self, args: Any, state: TrainerState, control: Any, **given: Any) -> None:
        trainer = _calling_trainer()
        if not hasattr(trainer, "_first_guard_callback"):
            trainer._first_guard_callback = self
            # Only here do all ranks call the model together. Elsewhere one may do so alone.
            for step in ("training_step", "prediction_step"):
                wrap_method(trainer, step, partial(self._guarded, trainer))
            wrap_method(trainer, "save_model", partial(self._save_model, trainer))
        # On resuming, Trainer may replace the user's callback by a new one. They share a guard.
        self.guard = trainer._first_guard_callback._guard_of(trainer.model)

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **given: Any) -> None:
        self.on_init_end(args, state, control)  # It may have been added to the Trainer later.
        self._guard_of(given["model"]).load_state_dict(self._entry(state).get("plan", {}))

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **given: Any) -> None:
        self._entry(state)["plan"] = self._guard_of(given["model"]).state_dict()

    # An evaluation may promote more layers between the step and its checkpoint.
    on_evaluate = on_step_end

    def _guard_of(self, model: Any) -> Guard:
        if self.guard is None or self.guard.model is not unwrap(model):
            self.guard, self._attachment = Guard(model), None
        return self.guard

    def _guarded(self, trainer: Trainer, step: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        if not any(isinstance(each, GuardCallback) for each in trainer.callback_handler.callbacks):
            return step(*args, **kw)
        guard = self._guard_of(trainer.model)
        self._attachment = self._attachment.install() if self._attachment else guard.attach()
        with self._attachment:
            return step(*args, **kw)

    def _save_model(
        self,
        trainer: Any,
        save: Callable[..., None],
        output_dir: str | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if trainer.args.should_save:  # First, so that an upload to the Hub has it.
            save_plan_beside_weights(trainer.model, Path(output_dir or trainer.args.output_dir))
        save(output_dir, *args, **kwargs)

    def _entry(self, state: Any) -> dict[str, Any]:
        """Return this callback's entry in the Trainer's state.

        Trainer's own way, ExportableState, cannot resume a run that began without us.
        """
        return state.stateful_callbacks.setdefault(type(self).__name__, {})


def _calling_trainer() -> Any:
    """Find the Trainer on the call stack, since no event of a callback is given it."""
    callers = (frame.f_locals.get("self") for frame, _, _ in running_frames())
    return next(caller for caller in callers if isinstance(caller, Trainer))


class DoctorCallback(DoctorOnCall, TrainerCallback):
    """Runs `watch` over `trainer.train()`, and leaves `report`. It takes `every` and `deep`.

    Give it to Trainer's constructor. Added later, it does not hear of a crash.
    """

    def on_init_end(self, args: Any, state: TrainerState, control: Any, **given: Any) -> None:
        wrap_method(_calling_trainer(), "train", self._train)  # No event tells of an exception.

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **given: Any) -> None:
        optimizer = given["optimizer"]  # In Accelerate's wrapper, whose steps call no hooks
        self._begin(given["model"], [getattr(optimizer, "optimizer", optimizer)])

    def on_log(self, args: Any, state: TrainerState, control: Any, **given: Any) -> None:
        if self._is_watching:
            self._tell_news()

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **given: Any) -> None:
        self._end()

    def _train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return train(*args, **kwargs)
        except BaseException as error:
            self._end(error)
            raise
