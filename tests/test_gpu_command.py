"""The logic of benchmarks/gpu.py, which has to be right the first time that it meets a GPU."""

import json
import math

import pytest
import torch

from ampcourse.emulation import cuda_autocast
from benchmarks import gpu
from benchmarks.on_gpu import (
    ROOT,
    Settings,
    calls,
    doctor,
    figures,
    helpers,
    kernels,
    lessons,
    memory,
    operators,
    recipes,
)
from benchmarks.on_gpu.rehearsal import rehearsal

HALF = torch.float16


@pytest.fixture
def settings(tmp_path):
    return Settings(is_rehearsal=True, figures=tmp_path / "figures.json")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_without_a_gpu_it_refuses(capsys):
    with pytest.raises(SystemExit, match="2"):
        gpu.main([])
    assert "no CUDA GPU" in capsys.readouterr().err


@pytest.mark.parametrize(("share", "status"), [("1/3", 0), ("2/3", 1), ("3/3", 1)])
def test_a_mismatch_or_an_error_fails_it_and_is_logged(share, status, tmp_path, monkeypatch):
    checks = {"same": lambda: "", "other": lambda: "it differs", "broken": lambda: 1 / 0}
    monkeypatch.setattr(operators, "checks", lambda _: checks)
    assert (
        gpu.main(["operators", "--rehearse", "--share", share, "--logs", str(tmp_path)]) == status
    )
    logged = json.loads((tmp_path / "rehearsed-operators.jsonl").read_text())
    assert (logged["check"], bool(logged["mismatch"])) == (list(checks)[int(share[0]) - 1], status)


@pytest.mark.parametrize(
    ("real", "words"),
    [
        ([torch.tensor([1.0, 2.002], dtype=HALF)], ""),
        ([torch.tensor([1.0, 2.02], dtype=HALF)], "gaps"),
        ([torch.tensor([1.0, math.inf], dtype=HALF)], "inf or NaN"),
        ([torch.tensor([1.0, 2.0])], "float32"),
        (RuntimeError("no kernel"), "only the GPU refuses"),
    ],
)
def test_what_counts_as_a_difference(real, words):
    found = operators.difference([torch.tensor([1.0, 2.0], dtype=HALF)], real, HALF)
    assert words in found and bool(found) == bool(words)


def test_a_wrong_rule_in_the_emulation_is_caught(settings, monkeypatch):
    check = operators.checks(settings)["softmax.int"]
    assert check() == ""
    right_rules = dict(cuda_autocast.RULES)

    def real_device(_):
        monkeypatch.setattr(cuda_autocast, "RULES", right_rules)
        return rehearsal()

    monkeypatch.setitem(cuda_autocast.RULES, "softmax.int", cuda_autocast._as_given)
    monkeypatch.setattr(Settings, "device", real_device)
    assert "the GPU gives [(torch.float32" in check()


def test_every_operator_has_a_call_that_runs(settings, emulated):
    outcomes = {
        name: operators.outcome_of(run, "cpu", HALF) for name, run in operators.runs().items()
    }
    refused = [name for name, outcome in outcomes.items() if isinstance(outcome, Exception)]
    assert [name for name in refused if not ("mixed" in name or "16-bit" in name)] == [
        "binary_cross_entropy on fp32 inputs"
    ]
    assert len(outcomes) > 500


def test_a_doctors_case_runs_on_the_device_with_the_same_numbers(settings, tmp_path):
    case = ROOT / "tests" / "doctor" / "cases" / "adam_eps_half.py"
    assert doctor.compare(case, case.stem, settings) == ""
    healthy_on_a_gpu = case.read_text().replace("lr=1e-3", 'eps=1e-8 if "cpu" != "cuda" else 1e-3')
    (tmp_path / "case.py").write_text(healthy_on_a_gpu)
    assert "the emulation [('underflow'" in doctor.compare(tmp_path / "case.py", "case", settings)
    assert doctor.checks(settings)["pair_distance_sqrt_at_zero-float16_steps_skipped"]() == ""
    torch.manual_seed(0)
    expected = torch.nn.Linear(2, 2).weight.tolist()
    torch.manual_seed(0)
    with rehearsal(), torch.device("cuda"), doctor._DrawOnTheCpu():
        assert torch.nn.Linear(2, 2).weight.tolist() == expected


def test_a_lesson_whose_claim_fails_is_a_mismatch(settings, tmp_path):
    (tmp_path / "01.py").write_text("import torch\nassert not torch.cuda.is_available(), 'a claim'")
    assert "AssertionError: a claim" in lessons.run_lesson(tmp_path / "01.py", settings)
    assert len(lessons.checks(settings)) == len(list(ROOT.glob("notebooks/*.ipynb")))


@pytest.mark.slow
def test_a_rehearsal_measures_but_records_nothing(settings, monkeypatch):
    monkeypatch.setattr(recipes, "MEASURED", dict(list(recipes.MEASURED.items())[::2]))
    checks = recipes.checks(settings) | kernels.checks(settings)
    checks = [
        *checks.values(),
        *memory.checks(settings).values(),
        *helpers.checks(settings).values(),
    ]
    assert [check() for check in checks] == [""] * 7 and not settings.figures.exists()


def test_a_recipe_that_does_not_learn_is_a_mismatch():
    losses = {"fp32": (2.3, 2.0), "nan": (2.3, math.nan), "other": (3.0, 2.0), "same": (2.31, 2.1)}
    found = {name: {"first_loss": a, "last_loss": b} for name, (a, b) in losses.items()}
    assert [part.split()[0] for part in recipes.mismatch_in(found).split("; ")] == [
        "nan",
        "other",
    ]


def test_other_figures_and_those_of_other_gpus_are_kept(settings, monkeypatch):
    for gpu_name, part, value in (("A", "x", 1), ("B", "x", 2), ("A", "y", 3), ("A", "x", 4)):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda name=gpu_name: name)
        figures.record(settings.figures, part, value)
    saved = json.loads(settings.figures.read_text())["gpus"]
    assert (saved["A"]["x"], saved["A"]["y"], saved["B"]["x"]) == (4, 3, 2)


def test_an_estimate_that_is_far_from_the_peak_is_a_mismatch():
    estimates = {"low": 80, "near": 95, "high": 120}
    found = {name: {"estimated_bytes": n, "peak_bytes": 100} for name, n in estimates.items()}
    assert [part.split()[0] for part in memory.mismatch_in(found).split("; ")] == ["low", "high"]


def held_to(file):
    """How the stand-in differs from each GPU that has left its outcomes in the file."""
    return [
        problem
        for own in json.loads(file.read_bytes())["gpus"].values()
        for group in calls.GROUPS
        if (kept := own.get(f"calls_{group}"))
        for problem in calls.differences(group, kept["outcomes"], kept["capability"])
    ]


@pytest.mark.skipif(not figures.FILE.exists(), reason="no GPU has left a record yet")
def test_the_stand_in_agrees_with_the_recorded_gpus():
    assert held_to(figures.FILE) == []


def test_a_record_of_calls_is_written_and_holds_the_stand_in(settings, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A")
    assert calls.checks(settings)["refusals"]() == ""
    saved = json.loads(settings.figures.read_text())
    real = saved["gpus"]["A"]["calls_refusals"]["outcomes"]
    real["CPU indices, float32"] = real["numpy, float32"]
    real["a view of attention's result, float32"]["raises"] = "ValueError"
    real["plus a CPU scalar tensor, float32"]["results"][0]["error"] = 1e-3
    real["an fp32 BatchNorm on fp16 inputs, float32"]["results"][0]["nonfinite"] = 0.5
    settings.figures.write_text(json.dumps(saved))
    assert [problem.split()[1] for problem in held_to(settings.figures)] == [
        *("indices,", "view", "fp32", "a")
    ]
