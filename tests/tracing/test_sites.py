import json

import numpy as np
import pytest
import torch

from ampcourse.tracing import sites


@pytest.mark.parametrize(
    ("file", "whose"),
    [
        (__file__, "user"),
        (np.__file__, "library"),
        (torch.optim.Adam.__init__.__code__.co_filename, "library"),
        (torch.nn.functional.__file__, "plumbing"),
        (sites.__file__, "plumbing"),
        (json.__file__, "plumbing"),
    ],
)
def test_a_file_is_the_users_a_librarys_or_plumbing(file, whose):
    assert sites.owner(file) == whose


def test_an_error_inside_torch_is_put_on_the_users_line_and_expression():
    layer, x = torch.nn.Linear(2, 2), torch.ones(3)
    with pytest.raises(RuntimeError) as caught:
        x = 2 * layer(x)
    line = sites.users_line(sites.frames_of(caught.value))
    assert (line.file, line.inner) == (__file__, None)
    assert (line.code(), line.expression()) == ("x = 2 * layer(x)", "layer(x)")


def test_the_line_of_a_library_is_kept_beside_the_users():
    with pytest.raises(ValueError) as caught:
        torch.optim.Adam([torch.ones(1)], lr=-1)
    line = sites.users_line(sites.frames_of(caught.value))
    assert line.code().startswith("torch.optim.Adam(")
    assert line.inner.file.endswith("adam.py")
