"""The command examines the training, wherever in the script that is, and says if it saw none."""

import json
import sys

import pytest
import torch

import ampcourse
from tests.doctor.test_ways_in import doctor

SET_UP = """
import sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(8, 2).half()
x, y = torch.randn(16, 8).half(), torch.randint(2, (16,))
x[:, 0] = 0
"""
EVALUATE = """
with torch.no_grad():
    for _ in range(50):
        model(x)
"""
TRAIN = """
def train(*_):
    optimizer = torch.optim.{optimizer}(model.parameters(), 0.1)
    for _ in range(100):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
"""
TO_NAN, HEALTHY = TRAIN.format(optimizer="Adam"), TRAIN.format(optimizer="SGD")
FOR_EVER = "\nwhile True: model(x)\n"


def run(folder, script, *options):
    file = folder / "report.json"
    result = doctor(
        folder, script=SET_UP + script, options=["--steps", "3", "--json", file, *options]
    )
    return result, json.loads(file.read_text())


def test_an_evaluation_does_not_use_up_the_steps(tmp_path):
    result, report = run(tmp_path, TO_NAN + EVALUATE + "train()")
    assert result.exit_code == 1
    assert [(f["cause"], f["step"]) for f in report["findings"]] == [("underflow", 1)]
    result, report = run(tmp_path, HEALTHY + EVALUATE + "train()")
    assert (result.exit_code, result.stdout.splitlines()[0]) == (0, "No findings in 3 steps.")


def test_a_fault_of_the_evaluation_is_kept(tmp_path):
    _, report = run(tmp_path, HEALTHY + "model(x * 6e4)" + EVALUATE + "train()")
    assert [(f["cause"], f["step"]) for f in report["findings"]] == [("overflow", 1)]


def test_a_training_without_an_optimizer_follows_an_evaluation_too(tmp_path):
    by_hand = (
        "\nwhile True: model(x).sum().backward(); model.weight.data -= 6e4 * model.weight.grad"
    )
    assert run(tmp_path, EVALUATE + by_hand)[0].exit_code == 1


def test_inference_ends_after_its_steps(tmp_path):
    result, _ = run(tmp_path, FOR_EVER)
    assert (result.exit_code, result.stdout.splitlines()[0]) == (0, "No findings in 3 steps.")


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        (FOR_EVER + "train()", "Use --wait"),
        (
            "model(x); import threading as t; t = t.Thread(target=train); t.start(); t.join()",
            "thread",
        ),
        ("model(x); import multiprocessing as m; p = m.Process(); p.start(); p.join()", "process"),
        (
            "model(x); import subprocess; subprocess.run([sys.executable, '-c', '# a.py'])",
            "process",
        ),
    ],
)
def test_a_training_that_was_not_seen_is_no_all_clear(ending, words, tmp_path):
    result, report = run(tmp_path, HEALTHY + ending, "--wait", "0.1")
    assert result.exit_code == 2 and result.stdout.startswith("No training was seen.")
    assert words in report["coverage"]["missed_training"]


@pytest.mark.parametrize("handler", ["pass", "continue", "print('skipping a bad batch')"])
def test_a_bare_except_does_not_swallow_the_stop(handler, tmp_path):
    script = f"""
optimizer = torch.optim.SGD(model.parameters(), 0.1)
try:
    while True:
        try:
            while True:
                try:
                    optimizer.zero_grad(); model(x).mean().backward(); optimizer.step()
                except:
                    {handler}
        except BaseException:
            {handler}
finally:
    print("cleaned up")
"""
    tracer = sys.gettrace()
    result, report = run(tmp_path, script)
    assert (result.exit_code, report["steps"], sys.gettrace()) == (0, 3, tracer)
    assert "cleaned up" in result.stdout


def test_a_handler_that_turns_the_stop_into_an_exit_is_no_crash(tmp_path):
    result, report = run(tmp_path, HEALTHY + "try: train()\nexcept: sys.exit('failed')")
    assert (result.exit_code, report["error"]) == (0, "")


def test_the_steps_of_a_second_training_count_too(tmp_path):
    script = HEALTHY.replace("100", "4") + "train(); train(); train()"
    assert run(tmp_path, script, "--steps", "20")[1]["steps"] == 12


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("model(x); {}['label']", "KeyError: 'label'"),
        ("model(x.float())", "must have the same dtype"),
    ],
)
def test_a_crash_is_printed_once_with_its_line(ending, message, tmp_path):
    result, report = run(tmp_path, ending)
    assert " ".join(result.output.split()).count(message) == 1
    assert report["error_location"].endswith(".py:7")
    assert report["error_location"] in " ".join(result.stdout.split("\n\n")[0].split())


def test_each_rank_labels_its_report():
    def on_rank():
        model = torch.nn.Linear(2, 2)
        return ampcourse.diagnose(lambda: model(torch.ones(2)), model, steps=1).summary()[:7]

    assert ampcourse.run_on_ranks(on_rank, world_size=2, timeout=120) == ["Rank 0:", "Rank 1:"]


@pytest.mark.parametrize("way", ["compiled module", "compiled function", "inference mode"])
def test_a_step_may_begin_where_torch_holds_the_dispatchers_state(way):
    net, batches = torch.nn.Linear(4, 4).half(), torch.ones(5, 2, 4).half()
    batches[4] = 6e4
    torch.nn.init.ones_(net.weight)
    model = {
        "compiled module": torch.compile(net, backend="eager"),
        "compiled function": torch.compile(lambda x: net(x), backend="eager"),
        "inference mode": net,
    }[way]
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    with ampcourse.watch(net, optimizer, every=2) as watcher:
        for batch in batches:
            if way == "inference mode":
                with torch.inference_mode():
                    net(batches[0])
            optimizer.zero_grad()
            model(batch).float().mean().backward()
            optimizer.step()
    assert [(f.cause, f.op, f.step) for f in watcher.findings] == [("overflow", "addmm", 5)]


def test_weights_are_judged_as_they_are_however_the_set_up_wrote_them(tmp_path):
    script = """
model = torch.nn.Sequential(torch.nn.Conv2d(8, 16, 3, bias=False), torch.nn.Flatten())
model = model.half().to(memory_format=torch.channels_last)
model[0].reset_parameters()
torch.nn.init.dirac_(model[0].weight.data[:8])
x = torch.randn(16, 8, 3, 3).half()
"""
    assert run(tmp_path, script + HEALTHY + "train()")[1]["findings"] == []
