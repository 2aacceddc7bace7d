"""What `watch` leaves out to be quick, and what it must see all the same."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from ampcourse import watch
from tests.doctor.failures import BF16, HALF
from tests.doctor.healthy_models import amp_training

READS = {"aten::item", "aten::equal", "aten::nonzero", "aten::_unique2"}


def reads_in(step):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        step()
    return sum(event.name() in READS for event in profiler.profiler.kineto_results.events())


@pytest.mark.parametrize(("name", "dtype"), [("resnet18", HALF), ("transformer", BF16)])
def test_a_healthy_light_look_reads_at_most_three_values(name, dtype, emulated):
    """On a GPU, each is a wait."""
    model, optimizer, step = amp_training(name, dtype, first_scale=16.0)
    step()
    plain = reads_in(step)
    with watch(model, optimizer) as watcher:
        counts = [reads_in(step) - plain for _ in range(7)]
    assert watcher.report.findings == []
    assert counts[0] > 100  # A close look, which shows that they are counted
    assert 0 < max(counts[5:]) <= 3


def watched_steps(count, model, optimizer, loss_at):
    with watch(model, optimizer) as watcher:
        for step in range(1, count + 1):
            optimizer.zero_grad()
            loss_at(step).backward()
            optimizer.step()
    return watcher.report


@pytest.mark.parametrize("bad_step", [6, 8], ids=["light look", "routine close look"])
def test_a_gradient_whose_square_overflows_fp32_is_followed_into_the_update(bad_step):
    model = torch.nn.Linear(4, 4, bias=False)
    optimizer, inputs = torch.optim.Adam(model.parameters()), torch.ones(2, 4)

    def loss_at(step):
        output = model(inputs)
        if step == bad_step:
            output.register_hook(lambda gradient: gradient * 1e25)
        return output.sum()

    (finding,) = watched_steps(bad_step, model, optimizer, loss_at).findings
    assert (finding.cause, finding.step, finding.op) == ("poisoned_state", bad_step, "addcmul_")


def test_a_routine_look_examines_an_update_in_16_bits():
    torch.manual_seed(0)
    model = torch.nn.Linear(16, 16).to(BF16)
    optimizer, inputs = torch.optim.Adam(model.parameters()), torch.randn(8, 16, dtype=BF16)

    def loss_at(step):
        optimizer.param_groups[0]["lr"] = 1e-2 if step < 2 else 3e-5
        return model(inputs).float().square().mean()

    finding = watched_steps(8, model, optimizer, loss_at).findings[0]
    assert (finding.cause, finding.step) == ("lost_update", 8)


def test_a_light_look_makes_autograd_copy_no_gradient():
    model = torch.nn.Linear(4, 4)
    optimizer, made, kept = torch.optim.SGD(model.parameters(), 0.01), [], []
    model.bias.register_hook(lambda gradient: made.append(gradient.data_ptr()))
    model.bias.register_post_accumulate_grad_hook(lambda bias: kept.append(bias.grad.data_ptr()))
    watched_steps(3, model, optimizer, lambda _: (model(torch.ones(4)) * model.bias).sum())
    assert kept[2] == made[2]
