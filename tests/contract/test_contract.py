"""Test that each helper ends where the same fp32 training without it ends, or refuses by name."""

import itertools
import os
import re
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ampcourse
from tests.contract.frameworks import FRAMEWORKS
from tests.contract.helpers import EPOCHS, HELPERS, Helper, Unguarded

FEATURES = ("clipping", "accumulation", "checkpointing", "resuming", "compiling")
# Any two features come together in one of these, and each comes without each other one.
MIXES = [
    ("clipping", "accumulation", "checkpointing", "resuming", "compiling"),
    ("clipping", "accumulation"),
    ("clipping", "checkpointing"),
    ("accumulation", "resuming"),
    ("checkpointing", "compiling"),
    ("resuming", "compiling"),
]
# The distance from fp32's weights, as a share of the way that those have come
LIMIT = 0.05
SLOW = pytest.mark.slow


def weights_of(model):
    return torch.cat([weight.detach().flatten().float() for weight in model.parameters()])


def train(framework, helper, features, folder):
    run = FRAMEWORKS[framework]
    torch.compiler.reset()
    folder.mkdir(parents=True, exist_ok=True)
    # Accelerate and Trainer leave their settings in the environment.
    with ampcourse.emulate_gpu(), mock.patch.dict(os.environ):
        if "resuming" in features:
            run(helper, features, folder, 1, resumes=False)
            if dist.is_initialized():
                dist.barrier()
        return weights_of(run(helper, features, folder, EPOCHS, "resuming" in features))


@cache
def in_fp32(framework, features):
    with tempfile.TemporaryDirectory() as folder:
        return train(framework, Helper(), features, Path(folder))


def distance(weights, framework, features):
    """The training in fp32 is never interrupted, compiled or checkpointed."""
    right = in_fp32(framework, tuple(f for f in features if f in ("clipping", "accumulation")))
    start = weights_of(Helper().build(checkpoints=False)[0])
    return ((weights - right).norm() / (right - start).norm()).item()


def refusal(framework, helper, features):
    """What the error has to name, if this training is one that cannot be done."""
    if helper.has_own_backward and framework != "loop":
        return r"optimizer\.backward\(loss\)"
    return "clip_grad_norm" if helper.refuses_stock_clipping and "clipping" in features else None


def hold_to_the_contract(framework, name, features, folder):
    if words := refusal(framework, HELPERS[name], features):
        with pytest.raises(RuntimeError, match=words):
            train(framework, HELPERS[name], features, folder)
        return None
    weights = train(framework, HELPERS[name], features, folder)
    assert distance(weights, framework, features) < LIMIT, (name, features)
    return weights


def cases():
    """Pair each helper with each framework, and each of either with each feature."""
    for (row, name), (column, framework) in itertools.product(
        enumerate(HELPERS), enumerate(FRAMEWORKS)
    ):
        numbers = {(row + column) % 5 + 1}
        if framework == "loop":  # Those with a backward pass of their own get far only here.
            numbers |= {0, 3, 4} if HELPERS[name].has_own_backward else {0}
        for features in (MIXES[number] for number in sorted(numbers)):
            name_of_case = f"{framework}, {name}, {'+'.join(features)}"
            marks = SLOW if features == FEATURES else ()
            yield pytest.param(framework, name, features, id=name_of_case, marks=marks)


@pytest.mark.parametrize(("framework", "name", "features"), list(cases()))
def test_in_one_process(framework, name, features, tmp_path):
    hold_to_the_contract(framework, name, features, tmp_path)


def on_each_rank(folder, frameworks, names, features):
    return [
        hold_to_the_contract(
            framework, name, features, folder / re.sub(r"\W", "_", framework + name)
        )
        for framework, name in itertools.product(frameworks, names)
    ]


LOOP, *OTHERS = FRAMEWORKS
ALL, ONE_OF_EACH_KIND = list(HELPERS), ["O2 bf16", "KahanUpdates bf16", "Guard", "watch"]
UNCOMPILED = FEATURES[:-1]


@pytest.mark.parametrize(
    ("frameworks", "names", "features"),
    [
        pytest.param([LOOP], ALL, UNCOMPILED, id="loop"),
        pytest.param([LOOP], ONE_OF_EACH_KIND, FEATURES, id="compiled", marks=SLOW),
        pytest.param(OTHERS, ALL, UNCOMPILED, id="frameworks", marks=SLOW),
    ],
)
def test_on_two_ranks(frameworks, names, features, tmp_path):
    ends = ampcourse.run_on_ranks(on_each_rank, tmp_path, frameworks, names, features, timeout=280)
    torch.testing.assert_close(*ends, rtol=0, atol=0)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_contract_notices_a_feature_that_is_ignored(framework, tmp_path):
    for feature in ("clipping", "accumulation"):
        assert distance(in_fp32(framework, ()), framework, (feature,)) > 4 * LIMIT
    assert train(framework, Unguarded(), (), tmp_path).isnan().any()


def test_the_mixes_have_each_pair_of_features():
    for first, second in itertools.permutations(FEATURES, 2):
        assert any(first in mix and second in mix for mix in MIXES)
        assert any(first in mix and second not in mix for mix in MIXES)
