import math
import re
from pathlib import Path

import pytest

from tests.gpu_scripts.test_commands import ampcourse

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
def test_one_line_heals_t5_in_each_framework(t5, tmp_path):
    pytest.importorskip("lightning")
    script = tmp_path / "all_three.py"  # One process, since the imports take as long as a run.
    script.write_text(
        f"import runpy, sys\nsys.path.insert(0, {str(EXAMPLES)!r})\n"
        "for name in ('trainer', 'lightning', 'accelerate'):\n"
        "    runpy.run_module(f'heal_in_{name}')\n"
    )
    run = ampcourse("emulate", "--gpu=t4", script, folder=tmp_path)
    assert run.returncode == 0, run.stderr
    losses = dict(re.findall(r"(\w+)'s loss: (\S+)", run.stdout))
    assert list(losses) == ["Trainer", "Lightning", "Accelerate"]
    assert all(0 < float(loss) < math.log(100) for loss in losses.values())
    assert run.stderr.count("Guard promoted") >= 3 and "needs_plan" in run.stdout
