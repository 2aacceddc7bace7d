"""The advice names the line to change, and works as it is typed."""

import ast
import re

import pytest
import torch

from ampcourse import diagnose
from ampcourse.doctor.api.script import examine_script
from tests.doctor.failures import FAILURES, HALF, net, train
from tests.doctor.overflowing import batch, loud_pair

SCRIPT = """
import torch
model = {model}
optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", 16)
{before}
for step in range(1, 6):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        loss = {loss}
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    {after}
    scaler.update()
"""


def findings_of(folder, model="torch.nn.Linear(2, 2)", loss="model(torch.ones(2)).sum()", **lines):
    lines = {"before": "", "after": "", **lines}
    (folder / "train.py").write_text(SCRIPT.format(model=model, loss=loss, **lines))
    return examine_script(folder / "train.py", [], steps=5).findings


@pytest.mark.parametrize("cast", ["model.half()", "model.bias.data = model.bias.data.half()"])
def test_the_line_that_changed_a_type_in_mid_run_is_named(cast, tmp_path):
    (finding,) = findings_of(tmp_path, after=f"if step == 2: {cast}")
    assert (finding.cause, finding.step) == ("dtype_error", 3)
    assert cast in finding.fix and "train.py:12 made the weights float16 in step 2" in finding.fix
    assert "before the optimizer is made" not in finding.fix


def test_a_copy_that_was_cast_for_validation_is_named(tmp_path):
    (finding,) = findings_of(
        tmp_path,
        model="torch.nn.BatchNorm1d(2, momentum=1.0)",
        loss="model(1e3 * torch.randn(8, 2)).square().mean()",
        before="import copy",
        after="if step == 2: copy.deepcopy(model).eval().half()(torch.ones(1, 2).half())",
    )
    assert finding.cause == "overflow" and finding.location.endswith("train.py:12")


def test_the_optimizer_without_gradients_is_named(tmp_path):
    idle = "critic = torch.nn.Linear(2, 1); critic_optimizer = torch.optim.SGD(critic.parameters())"
    (finding,) = findings_of(tmp_path, before=idle, after="scaler.step(critic_optimizer)")
    assert finding.cause == "scaler_misuse"
    assert "No weight of `critic_optimizer` (SGD) has a gradient" in finding.evidence


def test_a_checkpoint_in_16_bits_is_to_be_loaded_in_fp32(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).half().save_pretrained(tmp_path / "model")
    load = f"__import__('transformers').GPT2LMHeadModel.from_pretrained({str(tmp_path / 'model')!r}"
    loss = "model(ids := torch.arange(8)[None], labels=ids).loss"
    (finding,) = findings_of(tmp_path, f"{load})", loss)
    assert "from_pretrained(..., dtype=torch.float32)" in finding.fix
    assert findings_of(tmp_path, f"{load}, dtype=torch.float32)", loss) == []
    assert (
        "from_pretrained"
        not in findings_of(tmp_path, f"{load}, dtype='float32').half()", loss)[0].fix
    )


@pytest.mark.slow
def test_fp16_autocast_is_never_recommended_without_a_scaler():
    recommending = []
    for case in FAILURES.values():
        model, optimizer, step = case.build(False)
        fixes = [finding.fix for finding in diagnose(step, model, optimizer, steps=2).findings]
        recommending += [
            fix for fix in fixes if re.search(r"(use|under|or) (float16 )?autocast", fix)
        ]
    assert recommending and all("GradScaler" in fix for fix in recommending)


def test_master_weights_for_fp16_come_with_a_scaler():
    model, optimizer, step = train(net(), weights=HALF, optimizer=torch.optim.Adam)
    step = train(model, weights=HALF, optimizer=lambda _: optimizer, inputs=torch.zeros(4, 16))[2]
    assert "float16 autocast with a GradScaler" in diagnose(step, model, optimizer).findings[0].fix


def test_a_layers_name_is_quoted_as_python():
    name = 'say "\\$1"'
    model = torch.nn.ModuleDict({name: loud_pair(), "other": torch.nn.Identity()}).half()
    (finding,) = diagnose(lambda: model[name](batch(100).half()), model, steps=1).findings
    calls = [
        ast.parse(line.strip(), mode="eval").body
        for line in finding.fix.splitlines()
        if "set_prec" in line
    ]
    assert calls and [call.args[1].value for call in calls] == list(finding.plan)


@pytest.mark.parametrize("wrapper", ["MasterWeights", "KahanUpdates", "StochasticUpdates"])
def test_a_script_that_has_taken_the_advice_on_lost_updates_gets_no_word_about_them(
    wrapper, tmp_path
):
    (tmp_path / "train.py").write_text(f"""
import torch, ampcourse
from torch import nn

model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 4)).bfloat16()
optimizer = ampcourse.{wrapper}(torch.optim.AdamW(model.parameters(), lr=5e-5))
inputs = torch.randn(64, 16).bfloat16()
for _ in range(3):
    model(inputs).float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
""")
    report = examine_script(tmp_path / "train.py", [], steps=3)
    assert report.steps == 3 and (report.findings, report.notes) == ([], [])
