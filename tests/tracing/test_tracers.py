"""What a tracer sees of a model's operations, and where it says that an inf began."""

import math
from collections import OrderedDict

import pytest
import torch
from torch import nn

from ampcourse.tracing.origins import OriginTracer
from ampcourse.tracing.tracer import OperationTracer, untraced
from ampcourse.tracing.type_table import precision_table


class Recorder(OperationTracer):
    def __init__(self, model):
        super().__init__(model)
        self.seen = []

    def observe(self, operator, arguments, run):
        result = run()
        self.seen.append((self.module, operator.overloadpacket.__name__, result.dtype))
        return result


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def chain(**layers):
    return nn.Sequential(OrderedDict(layers))


def blamed(model, x):
    with OriginTracer(model) as tracer:
        result = model(x)
    return tracer.blame(result)


def test_a_tracer_sees_the_module_and_the_type_under_autocast():
    model, x = chain(linear=nn.Linear(2, 2), act=nn.ReLU()), torch.ones(1, 2)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16), Recorder(model) as tracer:
        model(x).neg()
        with untraced():
            x.exp()
    assert tracer.seen[-3:] == [
        ("linear", "addmm", torch.bfloat16),
        ("act", "relu", torch.bfloat16),
        (None, "neg", torch.bfloat16),
    ]


def test_a_module_that_raises_no_longer_counts_as_running():
    model = chain(linear=nn.Linear(2, 2))
    with Recorder(model) as tracer:
        with pytest.raises(RuntimeError):
            model(torch.ones(1, 3))
        assert tracer.module is None


def test_the_overflow_is_blamed_and_not_the_nan_that_follows():
    model = chain(square=Apply(lambda x: x * x), centre=Apply(lambda x: x - x.mean()))
    origin = blamed(model, torch.tensor([1.0, 300.0]).half())
    assert origin.describe() == "mul gave inf or NaN in float16 in square, from inputs up to 300"
    assert blamed(model, torch.ones(2).half()) is None


def test_a_mask_that_ends_in_a_softmax_is_not_blamed():
    mask = torch.tensor([0, -math.inf]).half()
    model = chain(
        attend=Apply(lambda x: (x + mask).softmax(-1)), grow=Apply(lambda x: (20 * x).exp())
    )
    assert blamed(model, torch.ones(2).half()).module == "grow"


def test_a_bad_batch_is_told_from_a_bad_weight():
    model = chain(scale=nn.PReLU())
    assert blamed(model, torch.tensor([math.nan])).kind == "input"
    model.scale.weight.data.fill_(math.nan)
    origin = blamed(model, -torch.ones(1))
    assert (origin.kind, origin.what) == ("state", "scale.weight")


def test_the_table_has_each_layers_types_and_leaves_the_buffers_alone():
    model = chain(linear=nn.Linear(2, 2), norm=nn.BatchNorm1d(2))
    with torch.autocast("cpu", torch.bfloat16):
        row = precision_table(model, torch.randn(4, 2))["linear"]
    assert (row.input, row.compute) == ([torch.float32], [torch.bfloat16])
    assert model.norm.num_batches_tracked == 0
