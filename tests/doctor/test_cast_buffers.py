"""The command sees what casting a model does to its buffers."""

import pytest

from ampcourse.doctor.api.script import examine_script

SCRIPT = """
import sys, torch

class Denoiser(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("kept", 1 - torch.linspace(float(sys.argv[1]), 0.9, 16)[:, None])

    def forward(self, x):
        return super().forward(x).float() * (self.kept / (1 - self.kept)).log()

model = Denoiser().bfloat16().to("cpu")
model(torch.randn(16, 4).bfloat16())
"""


@pytest.mark.parametrize(
    ("first_noise", "found"),
    [("1e-4", [("lost_resolution", "kept")]), ("0", [("not_precision", "")]), ("0.1", [])],
)
def test_a_schedule_whose_first_entry_rounds_to_one(first_noise, found, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    findings = examine_script(tmp_path / "train.py", [first_noise], steps=1).findings
    assert [(finding.cause, finding.module) for finding in findings] == found
    if first_noise == "1e-4":
        assert "bfloat16()" in findings[0].code and "Keep kept in float32" in findings[0].fix
