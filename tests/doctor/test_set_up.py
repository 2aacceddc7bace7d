"""The command follows what a script rounds before its first step."""

import pytest

from ampcourse.doctor.api.script import examine_script

SCRIPT = """
import torch

torch.manual_seed(0)
data = {data}
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for batch in data.split(32):
    batch = batch.float()
    loss = model((batch - batch.mean()) / batch.std().clamp(min=1)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("(3e4 * torch.randn(128, 4)).half()", "overflow"),
        ("(1e6 + 100 * torch.randn(128, 4)).to(torch.bfloat16)", "lost_resolution"),
        ("torch.arange(1e5, 1e5 + 512, dtype=torch.bfloat16).view(128, 4)", "lost_resolution"),
        ("(100 * torch.randn(128, 4)).half()", None),
    ],
)
def test_data_that_is_cast_when_it_is_loaded(data, cause, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT.format(data=data))
    findings = examine_script(tmp_path / "train.py", [], steps=3).findings
    assert [(f.cause, f.code) for f in findings] == [(cause, f"data = {data}")] * bool(cause)


def test_a_set_up_in_16_bits_does_not_make_an_fp32_run_a_16_bit_one(tmp_path):
    (tmp_path / "train.py").write_text(
        SCRIPT.format(data="(torch.randn(64, 4).half() * 2).float()")
    )
    assert not examine_script(tmp_path / "train.py", [], steps=2).coverage.used_16_bits
