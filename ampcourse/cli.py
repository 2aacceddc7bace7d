"""The `ampcourse` command. Each subcommand imports what it needs, so that --help is quick."""

import io
import json
import math
import signal
import sys
from pathlib import Path
from typing import Any

import click

from ampcourse import __version__
from ampcourse._files import replacing
from ampcourse._install import MissingExtraError, require_extra
from ampcourse.course import workspace
from ampcourse.course.catalog import LESSONS, UnknownNameError, find_exercise, find_lesson
from ampcourse.course.grading import DEFAULT_TIMEOUT
from ampcourse.course.notebook_tools import hint_text


class BadInput(click.ClickException):
    exit_code = 2


class _Program(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        # A file name or a message must not crash a console that lacks one of its characters.
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        # Unwind as for Ctrl-C, so that kernels and servers are stopped too.
        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            return super().invoke(ctx)
        except (UnknownNameError, MissingExtraError, workspace.NoCourseFolderError) as error:
            raise BadInput(str(error)) from None
        except OSError as error:
            if error.filename is None:
                raise
            raise BadInput(f"{error.filename}: {error.strerror}.") from None
        finally:
            signal.signal(signal.SIGTERM, previous)


@click.group(cls=_Program, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="ampcourse")
def main() -> None:
    """Learn mixed-precision training in PyTorch.

    Exit status: 0 if all is well, 1 if something failed or was found, 2 for a wrong call or
    unreadable input.
    """


@main.command()
@click.argument(
    "folder", metavar="[DIR]", required=False, type=click.Path(file_okay=False, path_type=Path)
)
@click.option("--no-lab", is_flag=True, help="Only copy the lessons.")
def start(folder: Path | None, no_lab: bool) -> None:
    """Copy the lessons into DIR and open JupyterLab there.

    Files that DIR has already are never overwritten. The default is the current folder if it is
    a course folder, and ./my-course if not.
    """
    if not no_lab:
        require_extra("course", "ampcourse start", "jupyterlab", "matplotlib")
    folder = folder or workspace.find_course_folder() or Path(workspace.DEFAULT_FOLDER)
    added = workspace.add_missing_lessons(folder)
    click.echo(
        f"Your lessons are in {folder.resolve()}: {len(added)} copied, "
        f"{len(LESSONS) - len(added)} there already and left as they are."
    )
    if not no_lab:
        click.echo("Opening JupyterLab. To stop it, press Ctrl-C twice.")
        # JupyterLab reopens a returning learner's own tabs.
        first = LESSONS[0].file_name if LESSONS[0] in added else None
        sys.exit(1 if workspace.open_jupyterlab(folder, first) else 0)


@main.command()
@click.argument(
    "paths", metavar="[PATH]...", nargs=-1, type=click.Path(exists=True, path_type=Path)
)
@click.option(
    "--json",
    "json_file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write the results in Gradescope's format.",
)
@click.option(
    "--timeout",
    type=float,
    default=DEFAULT_TIMEOUT,
    show_default=True,
    metavar="SECONDS",
    help="Time limit for one cell or one check.",
)
def grade(paths: tuple[Path, ...], json_file: Path | None, timeout: float) -> None:
    """Grade notebooks, or those directly in a folder.

    The default is the current course folder. Grading runs the notebooks' code with your
    permissions and no sandbox. It never writes to them.
    """
    require_extra(
        "course", "ampcourse grade", "jupyter_client", "ipykernel", "psutil", "matplotlib"
    )
    from rich.console import Console
    from rich.text import Text

    from ampcourse.course.grading.grader import grade_submission
    from ampcourse.course.grading.report import gradescope_results, print_report
    from ampcourse.course.grading.runner import KernelStartError

    if not 0 < timeout < math.inf:
        raise BadInput(f"--timeout is {timeout:g}. Give a positive number of seconds.")
    if json_file and (
        json_file.suffix.lower() == ".ipynb" or json_file.resolve() in map(Path.resolve, paths)
    ):
        raise BadInput(f"--json would write over the notebook {json_file}. Name a .json file.")
    console = Console(highlight=False)
    with console.status("Grading") as status:
        try:
            submission = grade_submission(
                paths or [workspace.find_course_folder() or Path()],
                timeout,
                on_start=lambda path: status.update(Text(f"Grading {path.name}")),
            )
        except KernelStartError as error:
            raise click.ClickException(str(error)) from None
    print_report(submission, console)
    for problem in submission.errors:
        click.echo(problem, err=True)
    if json_file:
        json_file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(json_file) as file:
            file.write(json.dumps(gradescope_results(submission), indent=2).encode())
    sys.exit(2 if submission.errors else int(submission.points < submission.possible))


@main.command()
@click.argument("exercise")
def hint(exercise: str) -> None:
    """Show one more hint for EXERCISE, such as decode_bits or 1.1."""
    _, found = find_exercise(exercise)
    folder = workspace.require_course_folder()
    click.echo(hint_text(found.id, workspace.count_hint(folder, found.id)))


@main.command()
@click.argument("lesson")
def solution(lesson: str) -> None:
    """Copy the solved LESSON, such as 01_floats or 1, into solutions/."""
    found = find_lesson(lesson)
    path = workspace.add_solution(workspace.require_course_folder(), found)
    click.echo(f"The solution is in {path}. Open it in JupyterLab.")


@main.command()
@click.argument("lesson")
def reset(lesson: str) -> None:
    """Start LESSON afresh. Your notebook is kept in backups/."""
    found = find_lesson(lesson)
    backup = workspace.reset_lesson(workspace.require_course_folder(), found)
    if backup:
        click.echo(f"Your work is kept in {backup}.")
    click.echo(f"{found.file_name} is fresh. If it is open, use File > Reload Notebook from Disk.")


class _ConfigPath(click.ParamType):
    name = "config"

    def convert(self, value: Any, param: Any, ctx: Any) -> Path:
        # Click takes the = of -C=file for a part of the name.
        return Path(value if Path(value).exists() else str(value).removeprefix("="))


@main.command()
@click.option(
    "-C",
    "--config",
    "configs",
    type=_ConfigPath(),
    multiple=True,
    required=True,
    help="A YAML file. Repeat it to merge several, later ones winning.",
)
@click.option(
    "--amp",
    is_flag=True,
    default=None,
    help="Use autocast and a loss scale, whatever opt_level says.",
)
@click.option("--apex", is_flag=True, default=None, help="Use the file's opt_level, or O1.")
@click.option("--logdir", metavar="DIR", help="Where results go.  [default: logs/NAME_OF_CONFIG]")
@click.option("--expdir", metavar="DIR", help="A folder with the modules that the config names.")
@click.option("--resume", metavar="FILE", help="Go on from a checkpoint, such as last_full.pth.")
@click.option("--seed", type=click.IntRange(0, 2**31 - 1), metavar="N", help="The random seed.")
@click.option(
    "--distributed/--no-distributed",
    default=None,
    help="Launch a rank for each GPU, or two on the CPU.",
)
@click.option("--verbose/--no-verbose", default=None, help="Show progress bars.")
def run(configs: tuple[Path, ...], **flags: Any) -> None:
    """Train from a YAML config. A flag overrides the file only when it is given."""
    if flags["amp"] and flags["apex"]:
        raise BadInput("--amp and --apex are two back ends. Choose one.")
    from ampcourse.precision.errors import LossScaleError, NonFiniteError
    from ampcourse.training.checkpoints import CheckpointError, CheckpointWriteError
    from ampcourse.training.experiment import Experiment
    from ampcourse.training.launch import RankError
    from ampcourse.training.yaml_reader import ConfigError

    try:
        try:
            Experiment(list(configs), {k: v for k, v in flags.items() if v is not None}).run()
        except RankError as failure:
            ours = isinstance(failure.error, CheckpointError | LossScaleError | NonFiniteError)
            raise failure.error if failure.error and ours else failure from None
    except (CheckpointWriteError, LossScaleError, NonFiniteError, RankError) as error:
        raise click.ClickException(str(error)) from None
    except (ConfigError, CheckpointError) as error:
        raise BadInput(str(error)) from None
