"""The right cause in the right place, and no alarm where all is well."""

import json
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampcourse
from ampcourse import amp, diagnose, watch
from benchmarks.doctor_cases import FOLDER, load_cases
from tests.doctor.failures import BF16, FAILURES, HALF, Apply, classify, net, train
from tests.doctor.healthy_models import MODELS, amp_training
from tests.doctor.overflowing import Labelled

CASES = FAILURES | load_cases(FOLDER)
# Their fix protects the buffers, and leaves the one bad batch as it is.
STILL_MEET_A_BAD_BATCH = {"batchnorm_stats_poisoned"}
KNOWN_MISSES = {
    "rmsprop_second_moment_zero": "steps that are a few times too long are only a note",
    "reward_scores_tie": "scores that tie are a finding only where a product spreads the error",
}
MISSED_BY_WATCH = {
    "finite_difference_normals": "the error shows after the model's call, where watch ends a step"
}
# Their fault leaves all values finite, and begins after watch's last close look.
BEGIN_LATE = {
    "embedding_table_after_lr_drop",
    "quiet_speech_power",
    "router_balance_bias_stalls",
    "plateau_lr_half_sgd",
    "warmup_counter_stalls",
}


def watched(step, model, optimizer, steps, deep=False):
    with watch(model, optimizer, deep=deep) as watcher:
        for _ in range(steps):
            step()
    return watcher.report


def examine(name, way=diagnose, fixed=False):
    model, optimizer, step = CASES[name].build(fixed)
    options = {"deep": True} if way is watched and name in BEGIN_LATE else {}
    return way(step, model, optimizer, steps=CASES[name].STEPS, **options)


@pytest.mark.parametrize("way", [diagnose, pytest.param(watched, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_first_finding_is_the_root_cause(name, way, request):
    if reason := (KNOWN_MISSES | (MISSED_BY_WATCH if way is watched else {})).get(name):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    expected, report = CASES[name].EXPECT, examine(name, way)
    if expected["cause"] == "healthy":
        assert report.findings == []
        return
    assert report.findings
    first = report.findings[0]
    assert (first.cause, first.module, first.phase) == (
        expected["cause"],
        expected["module"],
        expected["phase"],
    )
    assert first.location.startswith(str(Path("tests", "doctor")))
    assert first.fix and any(character.isdigit() for character in first.evidence)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_fixed_run_has_no_findings(name):
    causes = [finding.cause for finding in examine(name, fixed=True).findings]
    assert causes == (["overflow"] if name in STILL_MEET_A_BAD_BATCH else [])


@pytest.mark.parametrize("name", FAILURES)
@pytest.mark.slow
def test_a_batch_that_is_a_tensor_subclass_gets_the_same_finding(name):
    def relabel(_, inputs):
        return tuple(x.as_subclass(Labelled) if torch.is_tensor(x) else x for x in inputs)

    model, optimizer, step = CASES[name].build(False)
    model.register_forward_pre_hook(relabel)
    first = diagnose(step, model, optimizer, steps=CASES[name].STEPS).findings[0]
    assert {key: getattr(first, key) for key in ("cause", "module", "phase")} == CASES[name].EXPECT


@pytest.mark.parametrize("dtype", [HALF, BF16], ids=str)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_healthy_amp_training_has_no_findings(name, dtype, device, emulated):
    model, optimizer, step = amp_training(name, dtype, device.type)
    assert diagnose(step, model, optimizer, steps=3).findings == []


def test_lesson_two(device, emulated):
    model = ampcourse.models.SmallCNN().half().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    images, labels = (t.to(device) for t in ampcourse.data.mnist()[0][:20])

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images.half()), labels).backward()
        optimizer.step()

    (finding,) = diagnose(step, model, optimizer).findings
    assert (finding.cause, finding.phase, finding.step) == ("underflow", "optimizer", 1)
    assert finding.code == "optimizer.step()"
    assert "Adam's denominator for this weight is zero in float16" in finding.evidence
    assert "second moment" in finding.evidence and "eps (1e-08) both underflow" in finding.evidence
    assert "master weights" in finding.fix and "raise eps" in finding.fix


def test_finding_names_the_line_the_operation_and_the_numbers():
    (finding,) = examine("attention_logits_overflow").findings
    assert finding.code == "weights = (q @ k.mT / 4).softmax(-1)"
    assert (finding.op, finding.step, finding.rank) == ("bmm", 1, None)
    assert "65504" in finding.evidence and "The loss is NaN." in finding.consequences


def test_consequences_are_folded_into_the_root_cause():
    (finding,) = examine("lr_too_high").findings
    assert any("overflow" in consequence for consequence in finding.consequences)
    assert len(examine("log_of_softmax_underflow").findings) == 1


def test_scaler_finding_its_scale_is_a_note():
    assert "loss scale is found" in examine("healthy_scaler_warmup").notes[0]


def loud(middle=None):
    return net(middle, gain=3e4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, nullcontext])
def test_inference_needs_no_optimizer(mode, device):
    model, inputs = loud(nn.GELU()).half().to(device), 4 * torch.randn(8, 16).half().to(device)
    with mode():
        (finding,) = diagnose(lambda: model(inputs), model).findings
        assert diagnose(lambda: model(inputs / 1e4), model).findings == []
    assert (finding.cause, finding.module) == ("overflow", "stem")


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    def build(factor):
        inner = nn.Sequential(nn.Linear(32, 32), Apply(lambda x: (x * factor).square().tanh()))
        middle = Apply(lambda x: checkpoint(inner, x, use_reentrant=reentrant))
        middle.inner = inner
        return train(net(middle), autocast=HALF, scale=256)

    model, optimizer, step = build(1)
    assert watched(step, model, optimizer, 3).findings == []
    model, optimizer, step = build(1e6)
    first = watched(step, model, optimizer, 3).findings[0]
    assert (first.cause, first.module, first.phase) == ("overflow", "middle.inner.1", "forward")


def test_compiled_model_keeps_its_names(recwarn):
    model, optimizer, step = train(
        torch.compile(loud(nn.GELU())), autocast=HALF, scale=1, inputs=4 * torch.randn(8, 16)
    )
    assert diagnose(step, model, optimizer).findings[0].module == "stem"
    assert [w for w in recwarn if "hook" in str(w.message)] == []


@pytest.mark.parametrize("dtype", [HALF, BF16], ids=str)
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_our_own_recipes_are_healthy_with_tiny_updates(level, dtype):
    model = net(nn.BatchNorm1d(32))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    model, optimizer = amp.initialize(model, optimizer, opt_level=level, dtype=dtype)

    def step():
        optimizer.zero_grad()
        for _ in range(2):
            with amp.scale_loss(classify(model(torch.randn(32, 16))), optimizer) as scaled:
                scaled.backward()
        nn.utils.clip_grad_norm_(amp.master_params(optimizer), 0.1)
        optimizer.step()

    assert diagnose(step, model, optimizer).findings == []
    report = watched(step, model, optimizer, 6)
    assert (report.findings, report.steps) == ([], 6)


@pytest.mark.parametrize("by_hand", [False, True])
def test_clipping_with_our_wrapper_is_misuse_only_after_scaling_by_hand(by_hand):
    plain = net()
    model, optimizer, _ = ampcourse.convert_to_torch_amp(plain, torch.optim.SGD(plain.parameters()))

    def step():
        optimizer.zero_grad()
        loss = classify(model(torch.randn(32, 16)))
        optimizer.scaler.scale(loss).backward() if by_hand else optimizer.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    causes = [finding.cause for finding in diagnose(step, model, optimizer).findings]
    assert causes[:1] == ["scaler_misuse"] * by_hand


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=str)
def test_optimizers_that_step_all_weights_at_once(options):
    adam = partial(torch.optim.AdamW, lr=1e-3, **options)
    model, optimizer, step = train(net(nn.LayerNorm(32)), weights=BF16, optimizer=adam)
    assert diagnose(step, model, optimizer).findings[0].module == "middle.weight"
    model, optimizer, step = train(net(), autocast=HALF, scale=2.0**20, optimizer=adam)
    assert diagnose(step, model, optimizer).findings == []


def test_sparse_and_complex_tensors():
    spectrum = Apply(lambda x: torch.fft.irfft(torch.fft.rfft(x.float()).conj()))
    model = nn.Sequential(nn.Embedding(9, 16, sparse=True), net(spectrum))
    model, optimizer, step = train(model, autocast=HALF, scale=256, inputs=torch.arange(9))
    assert diagnose(step, model, optimizer).findings == []
    model[1].stem.weight.data *= 1e5
    assert diagnose(step, model, optimizer).findings[0].module == "1.stem"


def test_overflow_that_guard_heals_is_no_harm():
    model, inputs = loud(nn.LayerNorm(32)), 4 * torch.randn(8, 16)
    optimizer, guard = torch.optim.SGD(model.parameters()), ampcourse.Guard(model)

    def step():
        with torch.autocast("cpu", HALF):
            loss = guard(lambda: classify(model(inputs)))
        (loss * 1024).backward()

    assert diagnose(step, model, optimizer).findings == []
    assert guard.events and ampcourse.precision_plan(model) == {}


def test_report_as_text_json_and_html():
    report = examine("norm_variance_overflow")
    assert "1. overflow in norm (step 1 and 2 more, forward pass)" in str(report)
    assert max(map(len, str(report).splitlines())) <= 100
    stored = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (stored["format"], stored["findings"][0]["op"]) == (1, "pow")
    assert "data:image/png" in report._repr_html_()
    labels = [label.get_text() for label in report.plot().axes[0].get_yticklabels()]
    assert labels == ["stem", "norm", "head", "norm: pow"]


def test_fp32_run_has_no_picture():
    model, optimizer, step = train(net())
    report = diagnose(step, model, optimizer)
    assert "<img" not in report._repr_html_()
    with pytest.raises(ValueError, match="nothing to draw"):
        report.plot()


@pytest.mark.slow
def test_flan_t5_small(emulated, t5):
    from examples.heal_t5 import load

    model, batch = load("cpu")
    with torch.no_grad(), torch.autocast("cpu", HALF):
        findings = diagnose(lambda: model(**batch).loss, model, steps=1).findings
    assert [(f.cause, f.module) for f in findings] == [
        ("overflow", "encoder.block.6.layer.1.DenseReluDense.wo")
    ]
    with torch.no_grad(), torch.autocast("cpu", BF16):
        assert diagnose(lambda: model(**batch).loss, model, steps=1).findings == []


def test_infinite_gradient_that_a_relu_drops_is_no_harm():
    def loss(output):
        return classify(output) + 1e3 * (output - 1e3).relu().float().sum()

    model, optimizer, step = train(net(), loss, autocast=HALF, scale=1024)
    report = diagnose(step, model, optimizer)
    assert (report.findings, report.notes) == ([], [])


@pytest.mark.parametrize("name", [n for n, c in FAILURES.items() if c.EXPECT["phase"] == "forward"])
@pytest.mark.slow
def test_a_forward_pass_inside_an_optimizers_closure_gets_the_same_finding(name):
    model, optimizer, step = CASES[name].build(False)
    outer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    first = diagnose(lambda: outer.step(step), model, optimizer, steps=CASES[name].STEPS).findings[
        0
    ]
    assert {key: getattr(first, key) for key in ("cause", "module", "phase")} == CASES[name].EXPECT
