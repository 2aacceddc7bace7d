"""A report says what ran, and never calls a run clean that it could not see."""

import json
import re
import threading

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import ampcourse
from ampcourse import diagnose, watch
from ampcourse.cli import main
from ampcourse.tracing.operations import Operation
from tests.doctor.failures import BF16, HALF, Apply, net, train

without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available")


def headline(report):
    return " ".join(str(report).split("\n\n")[0].split())


def test_operations_are_counted_by_type():
    model = nn.Linear(2, 2).bfloat16()
    inputs = torch.ones(1, 2, dtype=BF16)
    report = diagnose(lambda: model(inputs).float().exp().sum(), model, steps=2)
    assert report.coverage.operations == {"float32": 6, "bfloat16": 2}
    assert headline(report) == "No findings in 2 steps."
    for shown in (str(report), report._repr_html_()):
        assert "6 in float32, 2 in bfloat16. No loss scaler was active." in shown
    assert json.loads(json.dumps(report.to_dict()))["coverage"] == report.coverage.to_dict()


def test_an_active_scaler_is_named():
    model, optimizer, step = train(net(), autocast=HALF, scale=256)
    coverage = diagnose(step, model, optimizer).coverage
    assert (coverage.scaler_active, coverage.loss_scale, coverage.unseen) == (True, 256, ())


def test_a_run_in_fp32_is_told_so():
    model, optimizer, step = train(net())
    assert "used no 16 bits" in headline(diagnose(step, model, optimizer))


def test_a_crash_is_the_headline():
    model, optimizer, step = train(net(), autocast=BF16)
    with pytest.raises(KeyError), watch(model, optimizer) as watcher:
        step()
        raise KeyError("label")
    where = watcher.report.error_location
    assert re.search(r"test_coverage.py:\d+$", where)
    assert headline(watcher.report) == f"The run crashed with KeyError: 'label' (at {where})"


@without_a_gpu
def test_an_autocast_that_switched_itself_off_is_the_headline():
    model = net()

    def step(enabled):
        with torch.autocast("cuda", BF16, enabled):
            return model(torch.ones(16))

    assert "asks for bfloat16, but it ran in float32" in headline(
        diagnose(lambda: step(True), model)
    )
    assert diagnose(lambda: step(False), model).coverage.replaced == ()


def test_a_model_that_was_left_on_the_cpu_is_the_headline():
    with ampcourse.emulate_gpu(cuda=True):
        model = net()
        report = diagnose(lambda: torch.autocast("cuda")(model)(torch.ones(16)), model)
    assert "The model is on cpu" in headline(report)


def test_a_fault_in_a_last_step_that_was_passed_over_is_found():
    batches = torch.randn(3, 32, 16)
    batches[2, 0, 0] = torch.nan
    model, optimizer, step = train(net(), inputs=iter(batches).__next__)
    with watch(model, optimizer, every=4) as watcher:
        for _ in batches:
            step()
    assert [finding.cause for finding in watcher.findings] == ["poisoned_state"]
    assert "2 of the 3 steps" in watcher.report.coverage.unseen[0]


def test_an_autocast_for_another_device_than_the_models_is_the_headline():
    with ampcourse.emulate_gpu(cuda=True):
        model = net().cuda()
        step = torch.autocast("cpu", HALF)(lambda: model(torch.ones(16, device="cuda")))
        report = diagnose(lambda: torch.autocast("cpu", HALF)(step)(), model)
    assert 'autocast("cpu")' in headline(report) and "The model is on cuda" in headline(report)


def test_a_model_that_is_kept_in_fp32_on_purpose_has_nothing_replaced():
    model = net()
    ampcourse.set_precision(model, "", torch.float32)
    report = diagnose(lambda: ampcourse.TorchAMPModel(model)(torch.ones(16)), model)
    assert report.coverage.replaced == () and "used no 16 bits" in headline(report)


@torch.library.custom_op("coverage_test::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


def in_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (lambda model, x: halve(model(x).detach()), "inside halve"),
        (lambda model, x: torch.compile(model, backend="eager")(x), "torch.compile"),
        (lambda model, x: in_a_thread(lambda: model(x)), "other threads"),
        (lambda model, x: model(x).to("meta").exp(), "meta tensors"),
        (lambda model, x: None, "never called"),
    ],
)
def test_what_was_not_seen_is_named(run, words):
    model, inputs = net().half(), torch.ones(2, 16).half()
    report = diagnose(lambda: run(model, inputs), model, steps=1)
    assert "not all of the run could be seen" in headline(report)
    assert words in " ".join(report.coverage.unseen)


def test_steps_that_were_all_skipped_show_no_update():
    model, optimizer, step = train(net(), autocast=HALF, scale=2.0**24)
    report = diagnose(step, model, optimizer, steps=2)
    assert not report.findings and "An update of the weights" in report.coverage.unseen[0]


@pytest.mark.parametrize(
    "run_out",
    [
        lambda: torch.empty(2**60),
        lambda: (_ for _ in ()).throw(torch.OutOfMemoryError("No memory")),
    ],
    ids=["cpu", "cuda"],
)
def test_running_out_of_memory_ends_with_a_note(run_out, monkeypatch):
    model, optimizer, step = train(net(Apply(torch.tanh)), autocast=HALF, scale=256)
    monkeypatch.setattr(Operation, "earlier", lambda *_: run_out())
    report = diagnose(step, model, optimizer, steps=1)
    assert "memory" in report.notes[0] and "not all of the run could be seen" in headline(report)


MODEL = "import torch\nmodel = torch.nn.Linear(2, 2)\n"


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        ("model(torch.ones(2)); 1 / 0", 1, "The run crashed with ZeroDivisionError"),
        ("model(torch.ones(2)); model.half()", 0, "used no 16 bits for computing"),
        ("torch.optim.SGD(model.parameters()); model(torch.ones(2))", 0, "never took a step"),
        ("import io, sys; sys.stdout = io.StringIO(); model(torch.ones(2))", 0, "Operations:"),
        ("model(torch.ones(2)); raise SystemExit(3)", 1, "The run crashed with SystemExit"),
        (
            "import multiprocessing as m; child = m.Process(); child.start(); child.join()\n"
            "model(torch.ones(2))",
            0,
            "Not seen: The processes that the script started",
        ),
        pytest.param(
            "with torch.autocast('cpu', enabled=torch.cuda.is_available()): model(torch.ones(2))",
            0,
            "Not seen: The script's path for a GPU",
            marks=without_a_gpu,
        ),
        pytest.param(
            "torch.GradScaler()\nwith torch.autocast('cpu'): model(torch.ones(2))",
            2,
            "asks for float16, but it ran in bfloat16",
            marks=without_a_gpu,
        ),
        pytest.param(
            "torch.GradScaler()\nwith torch.autocast('cpu', torch.half): model(torch.ones(2))",
            0,
            "Not seen: Loss scaling",
            marks=without_a_gpu,
        ),
    ],
)
def test_the_commands_verdict(code, status, words, tmp_path):
    (tmp_path / "run.py").write_text(MODEL + code)
    result = CliRunner().invoke(main, ["doctor", str(tmp_path / "run.py")])
    assert result.exit_code == status and words in " ".join(result.output.split())
    assert ("No findings" in result.output) == (status == 0)
