import errno
import itertools
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from ampcourse import CheckpointError, NonFiniteError
from tests.precision.loops import assert_identical
from tests.training.problems import points, problem, train

pytestmark = pytest.mark.usefixtures("no_pictures")
O2 = {"apex": True, "opt_level": "O2"}


def load(logdir, name="last_full"):
    return torch.load(logdir / "checkpoints" / f"{name}.pth", weights_only=True)


def contents(logdir):
    return {path.name: path.read_bytes() for path in (logdir / "checkpoints").iterdir()}


def assert_same_files(actual, expected):
    for name in ("best", "last", "best_full", "last_full"):
        own, other = load(actual, name), load(expected, name)
        assert_identical(own["model_state_dict"], other["model_state_dict"])
        assert (own["epoch"], own["valid_metrics"]) == (other["epoch"], other["valid_metrics"])
    assert (actual / "metrics.csv").read_text() == (expected / "metrics.csv").read_text()


@pytest.mark.parametrize("fp16", [None, True, {"amp": True, "dtype": "bfloat16"}, O2], ids=str)
def test_a_resumed_run_ends_as_an_unbroken_one(fp16, tmp_path):
    def own_generator(parts):
        generator = torch.Generator().manual_seed(5)
        parts["loaders"]["train2"] = DataLoader(points(20), 10, shuffle=True, generator=generator)
        return parts

    whole, halves = tmp_path / "whole", tmp_path / "halves"
    train(own_generator(problem()), fp16=fp16, logdir=whole, num_epochs=4)
    train(own_generator(problem()), fp16=fp16, logdir=halves, num_epochs=2)
    resume = halves / "checkpoints" / "last_full.pth"
    train(own_generator(problem(seed=9)), fp16=fp16, logdir=halves, num_epochs=4, resume=resume)
    assert_same_files(halves, whole)
    assert {"format_version", "model_state_dict", "epoch", "valid_metrics"} <= load(
        whole, "best"
    ).keys()
    assert "optimizer_state_dict" not in load(whole, "last")
    assert not (halves / "earlier").exists()


def test_dying_between_any_two_writes_loses_nothing(tmp_path, monkeypatch):
    # The highest loss is "best", so the best epoch lies before the resume and must be remembered.
    options = {"fp16": O2, "num_epochs": 3, "minimize_metric": False}
    train(problem(), logdir=tmp_path / "whole", **options)
    replace = Path.replace
    for fatal in range(4, 11):
        logdir, writes = tmp_path / str(fatal), itertools.count()

        def die(path, target, fatal=fatal, writes=writes):
            if next(writes) == fatal:
                raise KeyboardInterrupt
            return replace(path, target)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Path, "replace", die)
            train(problem(), logdir=logdir, **options)
        train(problem(1), logdir=logdir, resume=logdir / "checkpoints/last_full.pth", **options)
        assert_same_files(logdir, tmp_path / "whole")


def test_a_process_that_is_killed_resumes(tmp_path, pytestconfig):
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    script = (
        "import sys; from tests.training.problems import *; "
        "train(problem(), fp16=True, logdir=sys.argv[1], num_epochs=10**6)"
    )
    resume = killed / "checkpoints" / "last_full.pth"
    with subprocess.Popen([sys.executable, "-c", script, killed], cwd=pytestconfig.rootpath) as run:
        while not resume.exists():
            assert run.poll() is None
            time.sleep(0.05)
        time.sleep(1)
        run.kill()
    epochs = load(killed)["epoch"] + 2
    train(problem(1), fp16=True, logdir=killed, num_epochs=epochs, resume=resume)
    train(problem(), fp16=True, logdir=whole, num_epochs=epochs)
    assert_same_files(killed, whole)
    assert len(contents(killed)) == 4


@pytest.fixture
def logdir(tmp_path):
    train(problem(), logdir=tmp_path)
    return tmp_path


def test_a_model_that_is_not_finite_is_not_saved(logdir):
    before, parts = contents(logdir), problem()
    parts["loaders"]["train"].dataset.tensors[0][3] = math.nan
    with pytest.raises(NonFiniteError, match="After epoch 2"):
        train(parts, logdir=logdir, num_epochs=3, resume=logdir / "checkpoints/last_full.pth")
    assert contents(logdir) == before


def test_an_intended_infinity_and_numpy_numbers_are_saved(tmp_path):
    parts = problem()
    parts["model"].register_buffer("mask", torch.tensor([0, -math.inf]))
    scheduler = torch.optim.lr_scheduler.LambdaLR(parts["optimizer"], np.cos)
    train(parts, scheduler=scheduler, logdir=tmp_path)
    assert load(tmp_path)["scheduler_state_dict"]["_last_lr"] == [0.1 * math.cos(1)]


def test_a_full_disk_leaves_the_checkpoints(logdir, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(logdir)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(CheckpointError, match=r"No space left.*intact"):
        train(problem(1), logdir=logdir)
    assert contents(logdir) == before


def test_a_new_run_keeps_the_earlier_runs_files(logdir):
    before = contents(logdir)
    train(problem(1), logdir=logdir, num_epochs=2)
    (kept,) = (logdir / "earlier").iterdir()
    assert {name: (kept / name).read_bytes() for name in before} == before != contents(logdir)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    weight = torch.load(path)["model_state_dict"]["0.weight"].numpy().tobytes()
    content[content.index(weight)] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:999]), r"damaged.*best_full\.pth"),
        (flip_a_bit, "wrong checksum"),
        (Path.unlink, "no checkpoint file"),
        (lambda path: torch.save({"weight": 1}, path), "not written by"),
        (lambda path: torch.save({"format_version": 99}, path), "Upgrade"),
        (lambda path: path.with_name("last.pth").replace(path), "only the model"),
        (lambda path: train(problem(plain=True), logdir=path.parents[1]), "does not fit"),
    ],
)
def test_an_unusable_checkpoint_changes_nothing(logdir, spoil, words):
    path, parts = logdir / "checkpoints" / "last_full.pth", problem(1)
    spoil(path)
    before = contents(logdir)
    with pytest.raises(CheckpointError, match=words):
        train(parts, logdir=logdir, num_epochs=2, resume=path)
    assert contents(logdir) == before
    assert_identical(parts["model"].state_dict(), problem(1)["model"].state_dict())
