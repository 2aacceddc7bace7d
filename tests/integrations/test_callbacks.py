"""The frameworks refuse fp16 on a CPU, so these models turn autocast on themselves."""

import logging

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from ampcourse import Guard, load_plan, precision_plan, run_on_ranks, set_precision
from tests.doctor.overflowing import batch, loud_pair
from tests.precision.loops import assert_identical

lightning = pytest.importorskip("lightning")
transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

from ampcourse.integrations import lightning as for_lightning  # noqa: E402
from ampcourse.integrations import transformers as for_transformers  # noqa: E402

pytestmark = pytest.mark.usefixtures("emulated")
HEALED = {"net.up": torch.float32, "net.down": torch.float32}


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def rows(size):
    return [{"x": x, "labels": torch.tensor(1)} for x in batch(size)]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = loud_pair()

    def forward(self, x, labels):
        with torch.autocast("cpu", torch.float16):
            return {"loss": cross_entropy(self.net(x), labels)}


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = loud_pair()

    def training_step(self, given):
        return Classifier.forward(self, **given)["loss"]

    def validation_step(self, given):
        self.valid_loss = self.training_step(given)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-6)


def in_trainer(folder, callbacks, size, steps, resume=False, **options):
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, max_steps=steps, save_steps=1, disable_tqdm=True, **options
    )
    trainer = transformers.Trainer(
        Classifier(), arguments, train_dataset=rows(size), callbacks=callbacks
    )
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(folder / "final")
    return trainer.model


def in_lightning(folder, callbacks, size, steps, resume=False):
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=steps, callbacks=callbacks, barebones=True
    )
    model, path = Lit(), folder / "last.ckpt"
    trainer.fit(model, DataLoader(rows(size), 8), ckpt_path=path if resume else None)
    trainer.save_checkpoint(path)
    trainer.save_checkpoint(folder / "final", weights_only=True)
    return model


frameworks = pytest.mark.parametrize(
    ("train", "ours"),
    [(in_trainer, for_transformers), (in_lightning, for_lightning)],
    ids=["Trainer", "Lightning"],
)


def is_finite(model):
    return all(tensor.isfinite().all() for tensor in model.state_dict().values())


@frameworks
def test_the_guard_heals_and_its_plan_comes_back_on_resume(train, ours, tmp_path):
    assert not is_finite(train(tmp_path / "plain", [], 100, 2))
    model = train(tmp_path, [ours.GuardCallback()], 100, 2)
    assert is_finite(model) and precision_plan(model) == HEALED
    # Nothing overflows on these batches, so the plan can only come from the checkpoint.
    resumed = train(tmp_path, [callback := ours.GuardCallback()], 1, 3, resume=True)
    assert (precision_plan(resumed), callback.guard.events) == (HEALED, [])


@frameworks
def test_the_final_model_is_saved_with_its_plan(train, ours, tmp_path, caplog):
    model = train(tmp_path, [ours.GuardCallback()], 100, 1)
    assert f"load_plan(model, {str(tmp_path / 'final')!r})" in caplog.text
    load_plan(fresh := type(model)(), tmp_path / "final")
    assert precision_plan(fresh) == HEALED


def test_the_users_callback_hears_of_events_when_trainer_restores_its_own(tmp_path):
    in_trainer(tmp_path, [for_transformers.GuardCallback()], 1, 1)
    callback = for_transformers.GuardCallback()
    in_trainer(tmp_path, [callback], 100, 2, True, restore_callback_states_from_checkpoint=True)
    assert len(callback.guard.events) == 1


def on_each_rank(folder):
    """Train under Trainer and under Lightning, on one rank of two.

    After Trainer only the first rank calls the model. In Lightning only the second overflows.
    """
    rank = torch.distributed.get_rank()
    model = in_trainer(folder, [for_transformers.GuardCallback()], 100, 1)
    alone = rank or model(batch(1), torch.ones(8).long())["loss"].isfinite().item()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=1,
        callbacks=[for_lightning.GuardCallback()],
        barebones=True,
    )
    trainer.fit(lit := Lit(), DataLoader(rows(1), 4), DataLoader(rows(100 if rank else 1), 4))
    return bool(alone), lit.valid_loss.isfinite().item(), precision_plan(lit)


@pytest.mark.slow
def test_on_two_ranks_validation_is_healed_and_the_guard_ends_with_the_training(tmp_path):
    assert run_on_ranks(on_each_rank, tmp_path, timeout=200) == [(True, True, HEALED)] * 2


@frameworks
def test_a_run_may_gain_the_guard_or_drop_it_on_resume(train, ours, tmp_path):
    train(tmp_path, [], 1, 1)
    assert precision_plan(train(tmp_path, [ours.GuardCallback()], 100, 2, resume=True)) == HEALED
    assert is_finite(train(tmp_path, [], 1, 3, resume=True))


@frameworks
def test_the_doctor_names_the_overflow(train, ours, tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "ampcourse"):
        train(tmp_path, [doctor := ours.DoctorCallback()], 100, 2)
    first = doctor.report.findings[0]
    assert (first.cause, first.module) == ("overflow", "net.up")
    assert "net.up" in caplog.text


@frameworks
def test_both_callbacks_leave_a_healthy_run_as_it_is(train, ours, tmp_path):
    plain = train(tmp_path, [], 1, 3)
    watched = train(tmp_path, [doctor := ours.DoctorCallback(), ours.GuardCallback()], 1, 3)
    assert_identical(watched.state_dict(), plain.state_dict())
    assert (doctor.report.steps, list(doctor.report.findings)) == (3, [])


@frameworks
def test_the_doctor_does_not_accuse_a_run_that_the_guard_has_healed(train, ours, tmp_path):
    model = train(tmp_path, [doctor := ours.DoctorCallback(), ours.GuardCallback()], 100, 3)
    assert is_finite(model) and precision_plan(model) == HEALED
    assert "overflow" not in [finding.cause for finding in doctor.report.findings]


@frameworks
def test_the_doctor_leaves_when_the_training_crashes(train, ours, tmp_path, monkeypatch):
    monkeypatch.setattr(Classifier, "forward", lambda self, x, labels: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, [doctor := ours.DoctorCallback()], 1, 2)
    assert "ZeroDivisionError" in doctor.report.error
    assert torch._C._len_torch_dispatch_stack() == 0
    assert not nn.modules.module._global_forward_hooks


def test_accelerates_checkpoint_keeps_the_plan(tmp_path):
    def prepared():
        accelerator = accelerate.Accelerator(cpu=True)
        guard = Guard(model := accelerator.prepare(Classifier()))
        guard.attach()
        accelerator.register_for_checkpointing(guard)
        return accelerator, model

    accelerator, model = prepared()
    assert model(batch(100), torch.ones(8).long())["loss"].isfinite()
    accelerator.save_state(tmp_path)
    accelerator, resumed = prepared()
    accelerator.load_state(tmp_path)
    assert precision_plan(resumed) == HEALED


@pytest.mark.parametrize("plan_first", [False, True])
def test_accelerate_can_take_its_autocast_off_a_planned_model(plan_first):
    accelerator, model = accelerate.Accelerator(cpu=True, mixed_precision="bf16"), loud_pair()
    if plan_first:
        set_precision(model, "up", torch.float32)
    model = accelerator.prepare(model)
    set_precision(model, "down", torch.float32)
    seen = []
    for layer in (model.down, model.head):
        layer.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    model(batch(1))
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)(batch(1))
    assert seen == [torch.float32, torch.bfloat16, torch.float32, torch.float32]
