"""The tests that are marked `cuda`."""

from functools import partial

from benchmarks.on_gpu import Check, Settings, failure_of

# The course's own tests need Jupyter, and none of them is for CUDA.
FOLDERS = ("numerics", "emulation", "precision", "guard", "doctor", "training", "gpu_scripts")


def checks(settings: Settings) -> dict[str, Check]:
    pytest = ["-m", "pytest", "-q", "--tb=short", "-m", "cuda", "-p", "no:cacheprovider"]
    pytest += ["--continue-on-collection-errors"]
    pytest += ["-o", "addopts=--import-mode=importlib", *["--rehearse"] * settings.is_rehearsal]
    return {folder: partial(failure_of, *pytest, f"tests/{folder}") for folder in FOLDERS}
