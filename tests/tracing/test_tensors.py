import pytest
import torch

from ampcourse.tracing.tensors import floats_in, has_memory, hidden_kind, is_freed, widened


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: torch.ones(4), ""),
        (lambda: torch.ones(4).to_sparse(), ""),
        (lambda: torch.ones(4, device="meta"), "meta tensors"),
        (freed, "tensors with freed memory"),
    ],
)
def test_a_tensor_whose_values_cannot_be_read_is_named_and_passed_over(make, kind):
    tensor = make()
    found = hidden_kind(tensor), has_memory(tensor), len(floats_in([tensor]))
    assert found == ((kind, False, 0) if kind else ("", True, 1))


def test_an_expanded_tensor_is_larger_than_its_memory_and_not_freed():
    assert not is_freed(torch.ones(1).expand(100))


def test_floats_are_found_in_containers_and_in_complex_numbers():
    found = floats_in([{"loss": torch.tensor([1.0])}, torch.tensor([2]), torch.tensor([3 + 4j])])
    assert [tensor.tolist() for tensor in found] == [[1], [[3, 4]]]


def test_only_narrow_floats_are_widened():
    given = [torch.float8_e4m3fn, torch.bfloat16, torch.float64, torch.int16]
    found = [widened(torch.ones(1).to(dtype)).dtype for dtype in given]
    assert found == [torch.float32, torch.float32, torch.float64, torch.int16]
