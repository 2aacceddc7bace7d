"""Every cure that the doctor prints as code is applied as typed, and has to work."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import ampcourse
from ampcourse import diagnose
from ampcourse.doctor.api.script import examine_script
from ampcourse.doctor.evidence import Cause, Evidence, Fact
from ampcourse.doctor.report.advice import Setup, fix_for
from ampcourse.tracing.sites import Site
from benchmarks.doctor_cases import load_cases
from tests.doctor.failures import FAILURES, HALF, classify
from tests.doctor.overflowing import batch, loud_pair
from tests.doctor.test_findings import CASES, KNOWN_MISSES

REWRITE = re.compile(r"write `(?P<new>[^`]+)` in place of `(?P<old>[^`]+)`")
# Only these get a plan or a rewritten expression.
IN_THE_FORWARD_PASS = [
    name
    for name, case in CASES.items()
    if case.EXPECT["phase"] == "forward" and name not in KNOWN_MISSES
]


def printed_calls(finding):
    """The import, and a call for each layer."""
    return re.findall(r"(?m)^ +(import ampcourse.*|ampcourse\.set_precision.*)$", str(finding))


def fault(finding):
    return finding.cause, finding.phase, finding.module, finding.op


def findings_of(case, calls=()):
    model, optimizer, step = case.build(False)
    exec("\n".join(calls), {"model": model})
    return diagnose(step, model, optimizer, steps=case.STEPS).findings


@pytest.mark.parametrize("name", IN_THE_FORWARD_PASS)
@pytest.mark.slow
def test_the_printed_cures_of_each_case(name, tmp_path):
    first = findings_of(CASES[name])[0]
    calls, rewrite = printed_calls(first), REWRITE.search(first.fix)
    assert len(calls[1:]) == len(first.plan)
    if calls:
        left = findings_of(CASES[name], calls)
        assert [f for f in left if f.phase == "forward"] == []
    if rewrite:
        file, _, number = first.location.rpartition(":")
        lines = Path(file).read_text(encoding="utf-8").splitlines()
        assert rewrite["old"] in lines[int(number) - 1]
        lines[int(number) - 1] = lines[int(number) - 1].replace(rewrite["old"], rewrite["new"])
        cured = tmp_path / Path(file).name
        cured.write_text("\n".join(lines), encoding="utf-8")
        cases = runpy.run_path(str(cured))["FAILURES"] if name in FAILURES else load_cases(cured)
        assert fault(first) not in map(fault, findings_of(cases[name]))


def test_a_plan_has_all_the_layers_that_it_takes_and_leaves_the_model_alone():
    classifier = loud_pair()

    def step():
        with torch.autocast("cpu", HALF):
            return classify(classifier(batch(100)))

    (finding,) = diagnose(step, classifier, steps=1).findings
    assert finding.plan == {"up": torch.float32, "down": torch.float32}
    assert finding.to_dict()["plan"] == {"up": "float32", "down": "float32"}
    assert ampcourse.precision_plan(classifier) == {}
    exec("\n".join(printed_calls(finding)), {"classifier": classifier})
    assert step().isfinite()


def test_no_plan_is_printed_where_none_works():
    class Stubborn(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", HALF):
                return super().forward(x)

    model = nn.Sequential(Stubborn(4, 4))
    (finding,) = diagnose(lambda: model(batch(1e6)), model, steps=1).findings
    assert (finding.cause, finding.plan, printed_calls(finding)) == ("overflow", {}, [])


CACHING = """
import torch
from tests.doctor.overflowing import batch, loud_pair

class Coder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.squeeze = loud_pair().eval(), torch.nn.Linear(3, 2)

    def encode(self, x):
        return self.squeeze(self.encoder(x))

class Pipeline:
    vae = None

pipeline = Pipeline()
pipeline.vae = Coder().half()
# Here
with torch.no_grad():
    latents = [pipeline.vae.encode(batch(100).half()) for _ in range(2)]
"""


def test_a_script_whose_model_is_an_attribute_and_is_called_in_parts(tmp_path):
    script = tmp_path / "cache.py"
    script.write_text(CACHING)
    calls = printed_calls(examine_script(script, [], steps=9).findings[0])
    assert calls[1].startswith('ampcourse.set_precision(pipeline.vae, "encoder.up"')
    script.write_text(CACHING.replace("# Here", "\n".join(calls)))
    assert all(latent.isfinite().all() for latent in runpy.run_path(str(script))["latents"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_bf16_is_offered_for_a_gradients_overflow_only_where_it_is_not_in_use(dtype):
    site = Site(1, "backward", "conv", "convolution_backward", None)
    fix = fix_for(Evidence(Cause.OVERFLOW, site, Fact(""), dtype), Setup(None, 1), None)
    assert ("use bfloat16" in fix) == (dtype == torch.float16)
