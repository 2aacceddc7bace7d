"""An attached guard heals the call that was made, whatever that call changes or is wrapped in."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.distributions import Normal
from torch.utils.checkpoint import checkpoint

from ampcourse import Guard, TorchAMPModel, precision_plan, set_precision
from tests.doctor.overflowing import batch, gain
from tests.precision.loops import assert_identical

pytestmark = pytest.mark.usefixtures("emulated")
HEALED = {"hot.0": torch.float32}


@pytest.fixture(autouse=True)
def nothing_compiled():
    yield
    torch.compiler.reset()


def fp16():
    return torch.autocast("cpu", torch.float16)


class Hot(nn.Module):
    """`prepare` makes the input of the layer that overflows from what the model is given."""

    def __init__(self, prepare=lambda model, x: x):
        super().__init__()
        self.hot, self.prepare = nn.Sequential(gain(3000), nn.LayerNorm(4)), prepare
        self.shift, self.calls, self.memory = nn.Parameter(torch.ones(4)), 0, torch.zeros(4)

    def forward(self, given):
        return self.hot(self.prepare(self, given))


def healed_twin(model):
    twin = copy.deepcopy(model)
    set_precision(twin, list(HEALED), torch.float32)
    return twin


def count_and_scale(model, x):
    model.calls += 1
    return x + 10 * model.calls * torch.arange(4)


@dataclass(slots=True)
class Slotted:
    x: torch.Tensor


def scale_the_slot(_, given):
    given.x = given.x * torch.arange(4)
    return given.x


def scale_by_the_array(_, given):
    x, array = given
    array += np.arange(4, dtype="float32")
    return x * torch.from_numpy(array.copy())


def seeded():
    return torch.Generator().manual_seed(1)


# What a model is given, and what it does to that
WRITES = {
    "a tensor": (lambda x: x, lambda _, x: x.sub_(torch.arange(4) * 10)),
    "through .data": (lambda x: x, lambda _, x: x.data.sub_(torch.arange(4) * 10)),
    "a weight into it": (lambda x: x, lambda model, x: x.add_(model.shift)),
    "a view": (lambda x: x[2:], lambda _, x: x.mul_(torch.arange(4))),
    "a key": (lambda x: {"x": x}, lambda _, given: given.pop("x")),
    "a list": (lambda x: [x / 2, x], lambda _, given: given.pop()),
    "an object": (lambda x: SimpleNamespace(x=x), lambda _, g: g.x.mul_(torch.arange(4))),
    "a slot": (Slotted, scale_the_slot),
    "an array": (lambda x: (x, np.ones(4, "float32")), scale_by_the_array),
    "a generator": (
        lambda x: (x, seeded()),
        lambda _, g: g[0] * (1 + torch.rand(4, generator=g[1])),
    ),
    "the shape": (lambda x: x, lambda _, x: x.unsqueeze_(0)),
    "its own tensor": (lambda x: x, lambda model, x: x + model.memory.add_(torch.arange(4) * 10)),
    "its own attribute": (lambda x: x, count_and_scale),
}


@pytest.mark.parametrize("has_history", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_what_a_call_changes_is_changed_once(write, has_history):
    def outcome(model):
        source = batch(100).requires_grad_(has_history)
        x = source * 1
        with fp16():
            output = model(pack(x))
        output.float()[:, 0].sum().backward()
        return output, x, source.grad, [weight.grad for weight in model.parameters()], model.calls

    pack, prepare = WRITES[write]
    model = Hot(prepare)
    right = outcome(healed_twin(model))
    with Guard(model).attach():
        assert_identical(outcome(model), right)
    assert precision_plan(model) == HEALED


@pytest.mark.parametrize(
    ("pack", "prepare", "words"),
    [
        (lambda x: iter([x, x]), lambda _, given: next(given), "given an iterator"),
        (lambda x: x, lambda model, x: x + model.shift.data.add_(1), "changes the weight shift"),
    ],
)
def test_a_call_that_cannot_be_restored_is_refused(pack, prepare, words):
    model = Hot(prepare)
    with Guard(model).attach(), fp16(), pytest.raises(RuntimeError, match=words):
        model(pack(batch(100)))


def test_a_weight_that_each_call_clamps_is_no_obstacle():
    model = Hot(lambda model, x: x + model.shift.data.clamp_(max=0.5))
    with Guard(model).attach(), fp16():
        assert model(batch(100)).isfinite().all()


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda y: SimpleNamespace(y=y), lambda result: result.y),
        (lambda y: [Normal(y, 1.0, validate_args=False)], lambda result: result[0].mean),
        (lambda y: y.masked_fill(torch.arange(4) == 3, -torch.inf), lambda result: result[:, :3]),
    ],
)
def test_a_result_in_an_object_or_under_a_mask_is_healed(pack, unpack):
    class Packing(Hot):
        def forward(self, x):
            return pack(super().forward(x))

    model = Packing()
    with Guard(model).attach(), fp16():
        assert unpack(model(batch(100))).isfinite().all()
    assert precision_plan(model) == HEALED


def test_a_named_part_is_still_guarded_after_an_exception_in_the_model():
    model = Hot()
    with Guard(model).attach(model.hot), fp16():
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.ones(2, 7))
        assert model.hot(batch(100)).isfinite().all()


class Checkpointed(Hot):
    reentrant = False

    def forward(self, x):
        return checkpoint(self.hot, x, use_reentrant=self.reentrant)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return [weight.grad for weight in model.hot.parameters()]


@pytest.mark.parametrize("reentrant", [False, True])
def test_two_checkpointed_passes_share_a_backward_pass_across_a_promotion(reentrant):
    def loss_of(model, size):
        with fp16():
            return model(batch(size).requires_grad_()).float()[:, 0].sum()

    model = Checkpointed()
    model.reentrant, twin = reentrant, healed_twin(model)
    parts = gradients(model, loss_of(model, 1)), gradients(twin, loss_of(twin, 100))
    with Guard(model).attach():
        got = gradients(model, loss_of(model, 1) + loss_of(model, 100))
        right = [first + second for first, second in zip(*parts, strict=True)]
        # The reentrant kind repeats the first pass with the promotion, which only adds digits.
        torch.testing.assert_close(got, right, rtol=0.01 * reentrant, atol=1e-3 * reentrant)
        assert_identical(gradients(model, loss_of(model, 100)), parts[1])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_guarded_call(reentrant):
    def gradients_of(model):
        with fp16():
            output = checkpoint(model, batch(100).requires_grad_(), use_reentrant=reentrant)
        return gradients(model, output.float()[:, 0].sum())

    model = Hot()
    right = gradients_of(healed_twin(model))
    with Guard(model).attach():
        assert_identical(gradients_of(model), right)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_model_that_is_one_graph_is_healed(in_place):
    model = Hot()
    with fp16():
        right = healed_twin(model)(batch(100))
    if in_place:
        model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    compiled = model if in_place else torch.compile(model, fullgraph=True, backend="aot_eager")
    with Guard(compiled).attach(), fp16():
        assert compiled(batch(1)).isfinite().all()
        assert_identical(compiled(batch(100)), right)


def test_a_guarded_model_may_be_compiled_as_one_graph_but_not_into_a_larger_one():
    model = Hot()
    with Guard(model).attach(), fp16():
        assert torch.compile(model, fullgraph=True, backend="eager")(batch(100)).isfinite().all()
        with pytest.raises(Exception, match=r"attach Guard\(compiled_model\)"):
            torch.compile(lambda x: model(x).sum(), fullgraph=True, backend="eager")(batch(1))


def test_attaching_for_each_step_compiles_nothing_again():
    model, counter, counts = Hot(), CompileCounter(), []
    compiled, attachment = torch.compile(model, backend=counter), Guard(model).attach()
    for _ in range(4):
        with attachment.install(), fp16():
            compiled(batch(1))
        counts.append(counter.frame_count)
    assert counts[0] == counts[-1] > 0


@pytest.mark.parametrize("strict", [False, True])
def test_a_healed_model_is_exported_with_its_plan(strict):
    model = TorchAMPModel(nn.Sequential(gain(3000), nn.LayerNorm(4)))
    with Guard(model).attach():
        right = model(batch(100))
        exported = torch.export.export(model, (batch(100),), strict=strict).module()
    assert right.isfinite().all()
    assert_identical(exported(batch(100)), right)
