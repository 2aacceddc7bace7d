"""Some programs train weights without ever calling a module, as a matrix factorisation does."""

import json

import pytest
import torch

from ampcourse import watch
from tests.doctor.test_ways_in import doctor

SCRIPT = """
import sys
import torch

torch.manual_seed(0)
{set_up}
optimizer = torch.optim.{optimizer}
for step in range(1, 100):
    def closure():
        optimizer.zero_grad()
        gain = float(sys.argv[1]) if step >= 3 else 1.0
        with torch.autocast("cpu", torch.float16):
            scores = gain * (table @ table.T)
        loss = scores.float().square().mean()
        loss.backward()
        return loss
    {update}
"""
SET_UPS = {
    "tensor": "table = torch.randn(8, 4, requires_grad=True)",
    "module": "model = torch.nn.Embedding(8, 4); table = model.weight",
}


@pytest.mark.parametrize("update", ["closure(); optimizer.step()", "optimizer.step(closure)"])
@pytest.mark.parametrize("set_up", SET_UPS)
def test_the_command_follows_such_a_script(set_up, update, tmp_path):
    script = SCRIPT.format(set_up=SET_UPS[set_up], optimizer="SGD([table], 1e-3)", update=update)
    options = ["--steps", "5", "--json", str(tmp_path / "report.json")]
    healthy = doctor(tmp_path, "1", script=script, options=options)
    assert (healthy.exit_code, healthy.output.splitlines()[0]) == (0, "No findings in 5 steps.")

    doctor(tmp_path, "6e4", script=script, options=options)
    (finding,) = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert (finding["cause"], finding["phase"], finding["step"]) == ("overflow", "forward", 3)
    assert finding["code"] == "scores = gain * (table @ table.T)"


def test_watch_counts_its_steps_and_names_the_weight():
    model = torch.nn.Embedding(8, 4).bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with watch(model, optimizer) as watcher:
        for _ in range(4):
            optimizer.zero_grad()
            model.weight.square().sum().backward()
            optimizer.step()
    assert watcher.report.steps == 4 and not watcher.report.coverage.unseen
    assert [(f.cause, f.module) for f in watcher.findings] == [("lost_update", "weight")]
