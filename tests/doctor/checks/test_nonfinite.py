import pytest
import torch
from torch import nn

from ampcourse.doctor.checks.nonfinite import NonFinite
from tests.doctor.checks.alone import alone, is_quiet, places
from tests.doctor.failures import HALF, Apply, net, train


@pytest.mark.parametrize(
    ("middle", "cause", "op"),
    [
        (lambda x: x * 1e5 * 1e5, "overflow", "mul"),
        (lambda x: x.log(), "not_precision", "log"),
        (lambda x: x / (x * 0 + 1e-8), "underflow", "add"),
    ],
)
def test_a_nan_loss_is_traced_to_its_operation(middle, cause, op):
    first = alone(NonFinite, train(net(middle), weights=HALF), steps=1).findings[0]
    assert (first.cause, first.module, first.op) == (cause, "middle", op)


def test_a_masks_infinity_is_no_harm():
    masked = Apply(lambda x: x.masked_fill(torch.arange(32) > 9, -torch.inf).softmax(-1))
    assert is_quiet(alone(NonFinite, train(net(masked), weights=HALF)))


def test_two_faults_with_one_cause_and_phase_stay_two():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Linear(16, 4)
            self.early = Apply(lambda x: x * 1e4 * 1e4)
            self.late = Apply(lambda x: (x + 30).exp())
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return (self.early if self.calls == 1 else self.late)(self.stem(x))

    model = Twice().half()
    report = alone(NonFinite, (model, None, lambda: model(torch.randn(8, 16).half())))
    assert places(report) == [("overflow", "forward", "early"), ("overflow", "forward", "late")]


def test_a_bad_target_is_placed_where_it_is_used_and_not_in_the_librarys_loader():
    collation = pytest.importorskip("transformers.data.data_collator")
    samples = [{"target": torch.full((4,), value)} for value in (1.0, torch.nan)]

    def loss(output):
        batch = collation.torch_default_data_collator(samples)
        return (output - batch["target"]).square().mean()

    (finding,) = alone(NonFinite, train(net(), loss, inputs=torch.randn(2, 16)), steps=1).findings
    assert finding.cause == "bad_input" and 'batch["target"]' in finding.code


def test_a_bad_input_is_named_by_its_variable_and_the_layer_that_reads_it():
    model = net()

    def step():
        batch = {"mask": torch.ones(8, 16), "depth": readings[0][8:]}
        return model(batch["depth"]) * batch["mask"].mean()

    readings = [torch.randn(16, 16).sqrt()]
    (finding,) = alone(NonFinite, (model, None, step), steps=1).findings
    assert finding.cause == "bad_input" and "first used in stem" in finding.evidence
    assert 'from `batch["depth"]`' in finding.evidence


def test_a_fault_in_torchs_optimizer_is_one_finding_with_the_formula_that_failed():
    training = train(net(), weights=HALF, optimizer=torch.optim.Adam)
    (finding,) = alone(NonFinite, training, steps=1).findings
    assert finding.library_location.startswith("torch/optim/adam.py:")
    assert "exp_avg_sq" in finding.library_code


@pytest.mark.parametrize(("temperature", "is_harmed"), [(1e-6, True), (0.1, False)])
def test_a_token_that_is_chosen_from_nan_after_the_model(temperature, is_harmed):
    model, inputs = net().half(), torch.randn(8, 16).half()

    def step():
        return (model(inputs) / temperature).softmax(-1).argmax(-1)

    findings = alone(NonFinite, (model, None, step)).findings
    assert [(f.cause, f.op) for f in findings] == [("overflow", "div")] * is_harmed


def test_a_bad_input_is_placed_where_it_is_used_and_not_where_it_is_stacked():
    model, samples = net(), [torch.randn(16).sqrt() for _ in range(4)]

    def step():
        batch = torch.stack(samples)
        return model(2 * batch)

    (finding,) = alone(NonFinite, (model, None, step), steps=1).findings
    assert (finding.cause, finding.op) == ("bad_input", "mul")


@pytest.mark.parametrize(("mend", "is_harmed"), [(torch.clone, True), (torch.nan_to_num, False)])
def test_an_overflow_after_the_model_counts_in_inference_if_the_program_keeps_it(mend, is_harmed):
    model, inputs, prices = net().half(), torch.randn(8, 16).half(), []

    @torch.no_grad()
    def step():
        prices.append(mend((model(inputs) + 12).exp()))

    findings = alone(NonFinite, (model, None, step)).findings
    assert [(f.cause, f.op) for f in findings] == [("overflow", "exp")] * is_harmed


def test_a_crash_on_nan_is_traced_and_a_huge_constant_is_offered_as_its_reason():
    model, inputs = net().half(), torch.randn(8, 16).half()
    forced = torch.tensor([2.0**30, 0, 0, 0]).half()

    def step():
        return torch.multinomial((model(inputs) + forced).softmax(-1), 1)

    report = alone(NonFinite, (model, None, step))
    (finding,) = report.findings
    assert "probability tensor" in report.error and "`forced`" in finding.evidence
    assert finding.op == "add" and "beyond 65504" in finding.fix


@pytest.mark.parametrize(("beta", "cause"), [(0, "overflow"), (1, "bad_input")])
def test_the_term_that_a_product_ignores_is_not_blamed(beta, cause):
    leftovers = torch.full((1, 8, 8), torch.nan, dtype=HALF)
    model = Apply(lambda x: torch.baddbmm(leftovers, x, x.mT, beta=beta))
    inputs = torch.full((1, 8, 4), 500.0, dtype=HALF)
    assert alone(NonFinite, (model, None, lambda: model(inputs))).findings[0].cause == cause
