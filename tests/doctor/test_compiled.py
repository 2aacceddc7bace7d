"""`--compare` runs a script that compiles both eagerly and compiled."""

import shutil
from functools import partial

import pytest
import torch

from benchmarks.comparison import compare

SCRIPT = """
import sys, torch
from torch import nn

device, fault = sys.argv[1:]
{cure}

class Angles(nn.Module):
    def forward(self, x):
        return (x * 700 + 3000).cos() if fault == "rounding" else x

class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 32), Angles(), nn.Dropout(0.2))
        self.head = nn.Linear(32, 1)
        nn.init.normal_(self.head.weight, std=1e-3)

    def forward(self, x):
        features = self.body(x)
        with torch.autocast(device, enabled=False):
            return self.head(features.float()).squeeze(-1)

x = torch.randn(64, 16, device=device)
target = (2e5 if fault == "backward" else 1) + x[:, 0]
model = Regressor().to(device)
compiled = torch.compile(model)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
scaler = torch.amp.GradScaler(device, init_scale=16)
for step in range(6):
    with torch.autocast(device, torch.float16):
        loss = nn.functional.mse_loss(compiled(x), target)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""
needs_a_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs g++")
on_the_cpu = [needs_a_compiler, pytest.mark.slow]
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def compiled(tmp_path):
    def run(device, fault, cure=""):
        torch.compiler.reset()
        (tmp_path / "train.py").write_text(SCRIPT.format(cure=cure))
        gpu = "a100" if device == "cuda" else None
        with torch._functorch.config.patch(backward_pass_autocast="same_as_forward"):
            return compare(f"{device} {fault}", 6, tmp_path / "train.py", gpu).compiled

    return run


@pytest.mark.parametrize("device", ["cuda", pytest.param("cpu", marks=on_the_cpu)])
def test_a_backward_pass_that_is_traced_under_autocast(device, compiled):
    finding = compiled(device, "backward").finding
    assert (finding.cause, finding.phase, finding.module) == ("overflow", "backward", "head.weight")
    cure = "\n".join(line.strip() for line in finding.fix.splitlines()[1:])
    cured = compiled(device, "backward", cure)
    assert (cured.finding, cured.obstacle, cured.passes) == (None, "", 6)
    assert bool(cured.unseen) == (device == "cuda")


@needs_a_compiler
@pytest.mark.slow
def test_a_rounding_that_the_compiler_leaves_out(compiled):
    finding = compiled("cpu", "rounding").finding
    assert (finding.cause, finding.phase, finding.module) == (
        "compiled_differs",
        "forward",
        "body.1",
    )
    assert "emulate_precision_casts = True" in finding.fix


def test_a_compiled_run_that_fails_is_an_obstacle(compiled, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda *_: 1 / 0))
    result = compiled("cpu", "none")
    assert "ZeroDivisionError" in result.obstacle and result.finding is None
