"""`doctor --compare` names harm that builds up, and is quiet about rounding that does none.

A fresh process takes seconds to import torch, so all runs but one are made in this one.
"""

import json
import math
import textwrap

import pytest

from ampcourse.doctor.api.script import examine_script
from ampcourse.doctor.compare import Comparison, compare_script, runs
from ampcourse.doctor.compare.partings import result_partings
from benchmarks.comparison import compare, in_this_process


@pytest.fixture
def script(tmp_path):
    """Writes a regression without an optimizer. `before` and `each_step` are lines to add."""

    def write(before="", each_step="", steps=100):
        file = tmp_path / "train.py"
        text = f"""
            import os, pathlib, sys, time, torch
            here = pathlib.Path(__file__).parent
            model = torch.nn.Linear(64, 16).bfloat16()
            rate, shrink = 1.0, 1.0
            {before}
            for step in range(1, {steps} + 1):
                inputs = torch.randn(8, 64, dtype=torch.bfloat16)
                targets = inputs[:, :16].float()
                {each_step}
                model.zero_grad()
                (model(inputs).float() - targets).square().mean().backward()
                for weight in model.parameters():
                    weight.data.mul_(shrink).sub_(weight.grad, alpha=rate)
        """
        file.write_text(textwrap.dedent(text))
        return file

    return write


@pytest.mark.parametrize(
    ("arguments", "steps", "cause", "phase", "module"),
    [
        ("--weights bf16 --rate 1e-5", 12, "lost_update", "optimizer", "2.weight"),
        ("--average bf16", 12, "lost_update", "optimizer", "average.2.weight"),
        ("--autocast fp16 --loss-factor 1e-6", 4, "underflow", "backward", "2."),
    ],
)
def test_an_exact_cause_is_named_where_the_evidence_decides(arguments, steps, cause, phase, module):
    [finding] = compare(arguments, steps).findings
    assert (finding.cause, finding.phase) == (cause, phase)
    assert finding.module.startswith(module)


def test_a_second_moment_that_cannot_decay_is_named():
    [finding] = compare("--optimizer handmade --moment bf16 --spike 100", 28).findings
    assert "The optimizer state square of" in finding.evidence
    assert "stored in bfloat16" in finding.evidence


def test_a_lost_weight_decay_shows_in_the_size(script):
    before = "rate, shrink = 0.01, 0.999; model.weight.data.normal_(0, 0.1)"
    [finding] = compare("", 100, script(before, "targets = 30 * targets.flip(0)")).findings
    assert finding.cause == "drift"
    assert "of that run's size" in str(finding.consequences)
    assert "decay" in finding.evidence


def test_weights_that_autocast_keeps_are_drift():
    [finding] = compare("--autocast bf16 --stale --rate 0.01", 6).findings
    assert finding.cause == "drift"
    assert "inside an autocast block" in finding.evidence


def test_a_nan_is_left_to_the_close_look():
    comparison = compare("--weights fp16", 5)
    assert "look at every step" in comparison.findings[0].fix
    assert "!!!!" in str(comparison)
    content = json.loads(json.dumps(comparison.to_dict(), allow_nan=False))
    assert content["losses"]["as written"][1:] == [None] * 4
    assert content["findings"][0]["step"] == 2


@pytest.mark.parametrize(
    "arguments",
    [
        "--autocast bf16",
        "--weights bf16 --rate 1e-5 --updates kahan",
        "--weights bf16 --rate 1e-5 --updates stochastic",
        "--weights bf16 --updates stochastic --model transformer",
        "--weights bf16 --rate 1e-5 --optimizer handmade --compensate",
    ],
)
def test_healthy_training_with_dropout_shuffling_and_no_seed_is_quiet(arguments):
    comparison = compare(arguments, 12)
    assert (comparison.findings, comparison.obstacle) == ([], "")
    assert str(comparison).startswith("The run keeps with float32 for 12 steps.")
    assert 0 < comparison.loss_error < 0.01


def test_chaos_is_no_finding():
    comparison = compare("--model mlp --autocast bf16 --rate 0.2", 14)
    assert (comparison.findings, comparison.obstacle) == ([], "")
    assert comparison.loss_error > 0.1
    assert "chaotic" in str(comparison)


@pytest.mark.parametrize(("beyond", "step"), [((40, 44), None), ((40, 55), 41), ((96, 100), 97)])
def test_a_short_excursion_that_heals_is_no_parting(beyond, step):
    errors = [0.3 if done in range(*beyond) else 0.001 for done in range(100)]
    partings = result_partings("outputs", errors, [0.001] * 100)
    assert [parting.step for parting in partings] == ([step] if step else [])


def test_float32_skips_the_steps_that_a_scaler_skips_on_the_stand_in():
    comparison = compare("--device cuda --autocast fp16 --scaler --rate 0.01", 6, gpu="a100")
    assert (comparison.findings, comparison.obstacle) == ([], "")
    assert comparison.skipped > 0
    assert 0 < comparison.loss_error < 1e-3


def test_a_run_without_16_bits_is_not_called_healthy():
    assert str(compare("", 3)).startswith("The run used no 16 bits")


@pytest.mark.parametrize(
    ("before", "each_step", "steps", "words"),
    [
        ("torch.seed(); model.reset_parameters()", "", 0, "another weight in each run"),
        ("", "if step == 5: targets += time.time_ns() % 999_983", 4, "differ in step 5"),
        # Only the first run differs here, so two later runs would agree with each other.
        ("new = not (here / 'x').exists(); (here / 'x').touch()", "targets += new", 0, "differ"),
        ("", "if inputs.element_size() == 4: inputs = -inputs", 0, "other inputs in step 1"),
        ("", "assert step < 5 or inputs.element_size() == 2", 3, "float32 run ended with Assert"),
        ("", "if step == 5: targets /= 0", 4, "not finite in float32"),
        ("raise KeyError('data')", "", 0, "The script ended with KeyError('data')."),
        ("sys.exit()", "", 0, "made no training step"),
        ("", "if step == 3: break", 2, "It takes 3 updates"),
    ],
)
def test_runs_that_cannot_be_made_alike_say_so(script, before, each_step, steps, words):
    comparison = compare("", 6, script(before, each_step))
    assert words in comparison.obstacle
    assert (comparison.findings, comparison.steps) == ([], steps)
    assert str(comparison).startswith("The run could not be compared")


def test_the_last_run_to_write_files_is_as_written(script, tmp_path):
    compare("", 4, script("open(here / 'log', 'a').write(f'{model.weight.element_size()} ')"))
    assert (tmp_path / "log").read_text().split() == ["2", "4", "4", "2"]


def test_a_fresh_process_records_what_this_one_does(script, monkeypatch):
    file, fresh, pairs = script(), runs._in_fresh_process, []

    def control_in_a_fresh_process(job):
        if not job.digits_of:
            return in_this_process(job)
        pairs.append((fresh(job), in_this_process(job)))
        return pairs[0][0]

    monkeypatch.setattr(runs, "_in_fresh_process", control_in_a_fresh_process)
    comparison = compare_script(file, [], steps=5, gpu=None)
    there, here = ([step.loss for step in recording.steps] for recording in pairs[0])
    assert there == pytest.approx(here, rel=1e-6)
    assert (comparison.steps, comparison.obstacle) == (5, "")


def test_nothing_runs_for_no_steps_or_several_ranks(script, monkeypatch):
    with pytest.raises(ValueError, match="steps is 0"):
        compare_script(script(), [], steps=0, gpu=None)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "several ranks" in compare_script(script(), [], steps=5, gpu=None).obstacle


def test_both_curves_are_drawn_on_one_scale():
    losses = {"as written": [8.0, 8.0, math.inf], "float32": [8.0, 4.0, 1.0]}
    *_, written, wide = str(Comparison(losses=losses)).splitlines()
    assert written.split() == ["as", "written", "8", "██!", "inf"]
    assert wide.split() == ["float32", "8", "█▄▁", "1"]


def test_a_weight_has_the_name_that_the_close_look_gives_it(tmp_path):
    (tmp_path / "train.py").write_text("""
import torch

class Job:
    def __init__(self):
        self.net = torch.nn.Linear(64, 16, bias=False).bfloat16()
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=1e-3)

    def run(self):
        for step in range(12):
            self.optimizer.zero_grad()
            self.net(torch.randn(8, 64).bfloat16()).float().square().mean().backward()
            self.optimizer.step()

Job().run()
""")
    close_look = examine_script(tmp_path / "train.py", [], steps=3)
    comparison = compare("", 12, tmp_path / "train.py")
    assert close_look.findings[0].module == comparison.findings[0].module == "weight"
