"""Run each lesson's source as a plain script. Its own assertions test what its prose claims."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.on_gpu import ROOT, Check, Settings, failure_of

_RUN = "import runpy; runpy.run_path('lesson.py', run_name='__main__')"
_REHEARSE = f"from benchmarks.on_gpu import rehearsal\nwith rehearsal(): {_RUN}"


def run_lesson(source: Path, settings: Settings) -> str:
    code = source.read_text(encoding="utf-8")
    code = code.replace("from IPython.display import display", "display = print")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "lesson.py").write_text(code, encoding="utf-8")
        return failure_of("-c", _REHEARSE if settings.is_rehearsal else _RUN, folder=Path(folder))


def checks(settings: Settings) -> dict[str, Check]:
    sources = sorted((ROOT / "notebooks" / "source").glob("[0-9]*.py"))
    return {source.stem: partial(run_lesson, source, settings) for source in sources}
