"""What a reader can download: the whole course as an archive, and each lesson's notebook."""

import shutil
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from ampcourse.course.catalog import LESSONS

FOLDER, ARCHIVE = "downloads", "ampcourse.zip"
# What `bootstrap.py start` and `pip install` need. Whole folders are avoided where a teacher may
# keep files that are not for the public.
_IN_THE_ARCHIVE = """
    bootstrap.py hatch_build.py pyproject.toml environment.yml LICENSE README.md CHANGELOG.md
    ampcourse/**/* notebooks/*.md docs/*.md docs/*.png examples/*.py configs/*.yml
    data/*.npz data/*.txt data/README.md
"""


def write(checkout: Path, folder: Path) -> None:
    folder.mkdir()
    for lesson in LESSONS:
        shutil.copyfile(lesson.notebook, folder / lesson.file_name)
    paths = [path for pattern in _IN_THE_ARCHIVE.split() for path in checkout.glob(pattern)]
    names = [path.relative_to(checkout) for path in paths if path.is_file()]
    for lesson in LESSONS:
        names += [Path("notebooks", where, lesson.file_name) for where in ("", "solutions")]
    with ZipFile(folder / ARCHIVE, "w", ZIP_DEFLATED, strict_timestamps=False) as archive:
        for name in sorted(names):
            if not any(part.startswith(".") or part == "__pycache__" for part in name.parts):
                archive.write(checkout / name, "ampcourse" / name)
