"""Write the zip that Gradescope builds an autograder from."""

import json
import stat
import sys
import zipfile
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

import ampcourse
from ampcourse._files import replacing
from ampcourse._install import bundled
from ampcourse.course.catalog import CATALOG_FILE, LESSONS, Lesson

# What the grader and the lessons import. JupyterLab is not needed there.
DISTRIBUTIONS = (
    *("torch", "numpy", "click", "rich", "tqdm", "pydantic", "cloudpickle"),
    *("filelock", "typing-extensions", "ruamel.yaml", "beautifulsoup4", "lazy-loader"),
    *("torchvision", "matplotlib", "ipykernel", "jupyter-client", "psutil"),
)
_SCRIPTS = ("setup.sh", "run_autograder")


def export_gradescope(path: Path, lessons: Sequence[Lesson], timeout: float, seed: int) -> None:
    settings = {"lessons": [lesson.id for lesson in lessons], "timeout": timeout, "seed": seed}
    contents = {
        # Bash cannot read the line ends that a Windows checkout may have.
        **{name: Path(__file__).with_name(name).read_text("utf-8").encode() for name in _SCRIPTS},
        "settings.json": json.dumps(settings, indent=2).encode(),
        "python-version": "{}.{}\n".format(*sys.version_info).encode(),
        "requirements.txt": "".join(map(_pin, DISTRIBUTIONS)).encode(),
        **{f"package/ampcourse/{name}": file.read_bytes() for name, file in _package_files()},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in contents.items():
            entry = zipfile.ZipInfo(name)
            entry.create_system = 3  # Unix, or the permissions would be ignored.
            entry.external_attr = (stat.S_IFREG | (0o755 if name in _SCRIPTS else 0o644)) << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)


def _pin(distribution: str) -> str:
    """Return a requirement for the installed version, so that Gradescope grades as we do here.

    A suffix like +cu130 names only a build, and is left out.
    """
    return f"{distribution}=={metadata.version(distribution).partition('+')[0]}\n"


def _package_files() -> Iterator[tuple[str, Path]]:
    """Yield the package's files as the wheel has them, without the solutions.

    A submission could read those.
    """
    package = Path(ampcourse.__file__).parent
    for path in sorted([*package.rglob("*.py"), *package.glob("*.pyi"), CATALOG_FILE]):
        yield path.relative_to(package).as_posix(), path
    for lesson in LESSONS:
        yield f"_bundled/notebooks/{lesson.file_name}", lesson.notebook
    for path in sorted(bundled("data").iterdir()):
        if path.suffix in (".npz", ".json", ".txt", ".md"):
            yield f"_bundled/data/{path.name}", path
