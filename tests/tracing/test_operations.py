import math

import pytest
import torch

from ampcourse.tracing.operations import Operation
from ampcourse.tracing.operators import describe
from ampcourse.tracing.sites import Site

aten = torch.ops.aten
SITE = Site(step=1, phase="forward", module="", op="", line=None)


def run(overload, *arguments):
    operator = describe(overload)
    named = dict(zip(operator.parameters, arguments, strict=False))
    return Operation(operator, named, SITE, overload(*arguments))


@pytest.mark.parametrize(
    ("overload", "writes", "is_on_lists"),
    [
        (aten.add.Tensor, (), False),
        (aten.add_.Tensor, ("self",), False),
        (aten.add.out, ("out",), False),
        (aten._foreach_add_.List, ("self",), True),
    ],
)
def test_the_forms_of_an_operator_share_one_name(overload, writes, is_on_lists):
    operator = describe(overload)
    assert (operator.name, operator.writes, operator.is_on_lists) == ("add", writes, is_on_lists)


def test_batch_norm_writes_its_statistics_though_its_schema_does_not_say_so():
    assert describe(aten.native_batch_norm.default).writes == ("running_mean", "running_var")


def test_a_copy_does_not_read_what_it_overwrites():
    target, source = torch.full((2,), math.nan), torch.ones(2)
    assert list(map(id, run(aten.copy_.default, target, source).reads())) == [id(source)]


def test_a_repetition_in_fp32_starts_from_the_earlier_values_and_changes_no_tensor():
    values = torch.full((2,), 300.0).half()
    earlier = values.clone()
    operation = run(aten.mul_.Tensor, values, values.clone())
    operation.before[id(values)] = earlier
    assert operation.in_fp32()[0].tolist() == [90_000, 90_000]
    assert values.isinf().all()
    assert earlier.tolist() == [300, 300]


def test_dropout_is_repeated_with_its_own_mask_and_other_draws_not_at_all():
    dropout = run(aten.native_dropout.default, torch.ones(64).half(), 0.5, True)
    assert torch.equal(dropout.in_fp32()[0], dropout.result[0].float())
    assert run(aten.randn_like.default, torch.ones(4).half()).in_fp32() is None


def test_a_foreach_call_has_a_part_for_each_tensor():
    operation = run(aten._foreach_mul.Scalar, [torch.ones(1), torch.ones(2)], 3.0)
    assert [part.outputs()[0].tolist() for part in operation.parts()] == [[3], [3, 3]]
