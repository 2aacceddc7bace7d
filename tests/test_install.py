"""bootstrap.py with real environments and a stand-in for pip's work, and the built wheel."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from ampcourse.course.catalog import LESSONS


@pytest.fixture
def bootstrap(tmp_path, pytestconfig):
    for name in ("bootstrap.py", "pyproject.toml"):
        shutil.copy(pytestconfig.rootpath / name, tmp_path)
    spec = importlib.util.spec_from_file_location("bootstrap", tmp_path / "bootstrap.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def installs(monkeypatch):
    """What each `pip install` will do: exit with a status, or be interrupted."""
    outcomes, real_run = [], subprocess.run

    def run(command, **options):
        if "install" not in command:
            return real_run(command, **options)
        outcome = outcomes.pop(0)
        if outcome == "interrupted":
            raise KeyboardInterrupt
        return subprocess.CompletedProcess(command, outcome)

    monkeypatch.setattr(subprocess, "run", run)
    return outcomes


def test_an_interrupted_install_is_redone_and_a_finished_one_is_kept(bootstrap, installs, capfd):
    installs += ["interrupted", 0]
    with pytest.raises(KeyboardInterrupt):
        bootstrap.prepare_venv()
    half_written = bootstrap.VENV / "half-written-package"
    half_written.mkdir()
    bootstrap.prepare_venv()
    assert not half_written.exists()
    assert "unfinished" in capfd.readouterr().err
    bootstrap.prepare_venv()
    assert (installs, capfd.readouterr().err) == ([], "")

    project = bootstrap.ROOT / "pyproject.toml"
    project.write_text(project.read_text().replace("click>=", "click>=0"))
    installs.append(1)
    with pytest.raises(SystemExit, match="pip failed"):
        bootstrap.prepare_venv()


def test_a_venv_folder_of_the_users_own_is_never_deleted(bootstrap):
    bootstrap.VENV.mkdir()
    (bootstrap.VENV / "notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match="Move or delete it"):
        bootstrap.prepare_venv()
    assert (bootstrap.VENV / "notes.txt").exists()


def test_an_active_environment_that_has_everything_is_used(bootstrap):
    assert bootstrap.choose_python("course", "dev") == sys.executable
    assert not bootstrap.VENV.exists()
    assert not bootstrap.is_satisfied("torch>=99.0")
    assert not bootstrap.is_satisfied("no-such-package>=1")


def test_a_mistyped_command_installs_nothing(bootstrap):
    assert bootstrap.main(["strat"]) == 2
    assert not bootstrap.VENV.exists()


def test_the_conda_environment_has_every_requirement(bootstrap, pytestconfig):
    text = (pytestconfig.rootpath / "environment.yml").read_text()
    text = text.replace("pytorch", "torch").replace("matplotlib-base", "matplotlib")
    listed = set(re.findall(r"- (\S+>=\S+)", text.replace("_", "-")))
    missing = set(bootstrap.requirements("course", "dev")) - listed
    assert {name.partition(">=")[0] for name in missing} == set(bootstrap.LINTERS)


def test_the_wheel_works_outside_the_checkout(tmp_path, pytestconfig):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=pytestconfig.rootpath, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert not [name for name in wheel.namelist() if re.search("pycache|checkpoints/", name)]
    script = """if True:
        import ampcourse.cli
        assert "site" in ampcourse.__file__ and len(ampcourse.data.mnist()[0]) == 4000
        for arguments in (["start", "--no-lab"], ["solution", "1"]):
            ampcourse.cli.main(arguments, standalone_mode=False)
    """
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert len(list((tmp_path / "my-course").rglob("*.ipynb"))) == len(LESSONS) + 1
