import gc
import os
import sys
from contextlib import nullcontext
from functools import lru_cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import ampcourse
from ampcourse.emulation.stand_in.device import forget_cached_answers
from benchmarks.on_gpu.rehearsal import rehearsal

# The main tests of each part that are quick
QUICK = """
    numerics emulation/test_emulation.py precision/test_interfaces.py precision/test_optimizer.py
    doctor/checks doctor/test_light_looks.py training/test_runner.py test_reference.py
    course/test_notebooks.py course/test_gathering.py course/test_workspace.py
""".split()  # noqa: SIM905

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--submission",
        type=Path,
        metavar="DIR",
        help="folder of notebooks for tests/autograder to grade (default: the solutions)",
    )
    parser.addoption(
        "--all-lessons",
        action="store_true",
        help="run every lesson's demonstrations again in reverse, which takes some minutes",
    )
    parser.addoption("--quick", action="store_true", help="run only the main tests of each part")
    parser.addoption("--slow", action="store_true", help="add the repetitions and the long runs")
    parser.addoption(
        "--rehearse",
        action="store_true",
        help="run the tests marked cuda on the stand-in device",
    )


def pytest_configure(config):
    if config.getoption("--quick"):
        config.args = [str(config.rootpath / "tests" / name) for name in QUICK]
    folders = [*map(str, config.getini("pythonpath")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    # Parallel workers that each start a thread for every core slow one another down many times.
    if "PYTEST_XDIST_WORKER" in os.environ:
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@lru_cache(maxsize=1)
def freeze_what_is_imported(module_count):
    """The garbage collector would spend a third of the time on the imported libraries."""
    forget_cached_answers()  # The stand-in has to find the libraries' caches first.
    gc.collect()
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], 10)  # Python's default: see startup/sitecustomize.py


def pytest_runtest_setup(item):
    freeze_what_is_imported(len(sys.modules))
    has_gpu = torch.cuda.is_available() or item.config.getoption("--rehearse")
    if item.get_closest_marker("cuda") and not has_gpu:
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def rehearsed(request):
    is_wanted = request.config.getoption("--rehearse") and request.node.get_closest_marker("cuda")
    with rehearsal() if is_wanted else nullcontext():
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def emulated():
    with ampcourse.emulate_gpu():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def download():
    """Gives the folder of a pretrained model, or skips the test where there is no network."""

    def folder_of(name):
        hub = pytest.importorskip("huggingface_hub")
        try:
            return hub.snapshot_download(
                name, allow_patterns=["*.json", "*.safetensors", "*.model"]
            )
        except Exception as error:
            pytest.skip(f"{name} could not be downloaded: {error}")

    return folder_of


@pytest.fixture(scope="session")
def t5(download):
    """The folder of a pretrained model that overflows in fp16."""
    return download("google/flan-t5-small")
