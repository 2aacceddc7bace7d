"""TF32 is a precision like the others: the doctor names it, and its switch."""

import pytest
import torch
from torch import nn

import ampcourse
from benchmarks.comparison import compare
from tests.doctor.failures import Apply

MESH = """
import torch
torch.set_float32_matmul_precision("high")
points = (3000 + 60 * torch.randn(512, 4)).cuda()
pose = (torch.eye(4) - 0.25).cuda()
target = (points[:, None] * pose).sum(-1) + 0.1 * torch.randn(512, 4).cuda()
model = torch.nn.Embedding(512, 4, _weight=torch.zeros(512, 4)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=100)
for step in range(6):
    optimizer.zero_grad()
    ((points + model(torch.arange(512).cuda())) @ pose - target).square().mean().backward()
    optimizer.step()
"""


@pytest.fixture(autouse=True)
def torchs_defaults():
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = True


def examine(compute, gpu="a100"):
    model = Apply(compute)
    with ampcourse.emulate_gpu(cuda=True, gpu=gpu):
        return ampcourse.diagnose(lambda: model(3000 + torch.rand(8, 1, 64).cuda()), model, steps=2)


def by_a_product(x):
    return x @ torch.eye(64, device="cuda") - 3000


def by_a_convolution(x):
    return nn.functional.conv1d(x, torch.ones(1, 1, 1, device="cuda")) - 3000


@pytest.mark.parametrize("compute", [by_a_product, by_a_convolution])
@pytest.mark.parametrize("spelling", ["allow_tf32 = True", "fp32_precision = 'tf32'"])
def test_the_printed_line_cures_what_tf32_does(compute, spelling):
    exec(f"torch.backends.cuda.matmul.{spelling}")
    (finding,) = examine(compute).findings
    assert finding.cause == "lost_resolution"
    assert "to TF32, whose numbers are 2 apart" in finding.evidence
    exec(finding.fix.splitlines()[-1].strip())
    report = examine(compute)
    assert (report.findings, report.coverage.tf32) == ([], {})


def test_a_harmless_use_is_named_with_its_switch():
    report = examine(
        lambda x: nn.functional.conv1d(torch.randn_like(x), torch.ones(1, 1, 1, device="cuda"))
    )
    assert report.findings == [] and "float32 and TF32" in report.summary()
    assert report.to_dict()["coverage"]["tf32"] == {"torch.backends.cudnn.allow_tf32 = False": 2}
    assert "TF32" not in str(examine(by_a_convolution, gpu="t4"))


def test_the_comparison_does_not_take_it_for_chaos(tmp_path):
    (tmp_path / "fit.py").write_text(MESH)
    comparison = compare("", 6, tmp_path / "fit.py", gpu="a100")
    (finding,) = comparison.findings
    assert (finding.cause, comparison.obstacle) == ("lost_resolution", "")
    assert 'set_float32_matmul_precision("highest")' in finding.fix
