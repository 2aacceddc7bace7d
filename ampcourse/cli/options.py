"""What several commands share."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ampcourse._files import replacing
from ampcourse.cli.program import BadInput, main
from ampcourse.course.catalog import (
    LESSONS,
    Lesson,
    find_lesson,
)
from ampcourse.course.grading import DEFAULT_TIMEOUT
from ampcourse.emulation.gpus import DEFAULT_GPU, GPUS, find_gpu

if TYPE_CHECKING:  # It imports torch, which takes seconds.
    from ampcourse.emulation.script import Script


class _Lessons(click.ParamType):
    name = "lessons"

    def convert(self, value: Any, param: Any, ctx: Any) -> set[Lesson]:
        chosen: set[Lesson] = set()
        for part in str(value).split(","):
            start, dash, end = part.partition("-")
            first, last = find_lesson(start), find_lesson(end if dash else start)
            if first.number > last.number:
                self.fail(f'"{part}" runs backwards. Write {last.number}-{first.number}.')
            chosen.update(LESSONS[LESSONS.index(first) : LESSONS.index(last) + 1])
        return chosen


def _positive_seconds(ctx: click.Context, param: click.Parameter, seconds: float) -> float:
    if not 0 < seconds < math.inf:
        raise BadInput(f"--timeout is {seconds:g}. Give a positive number of seconds.")
    return seconds


def _in_order(ctx: click.Context, param: click.Parameter, given: Any) -> tuple[Lesson, ...]:
    return tuple(lesson for lesson in LESSONS if any(lesson in chosen for chosen in given))


lessons_option = click.option(
    "--lessons",
    type=_Lessons(),
    multiple=True,
    callback=_in_order,
    metavar="LIST",
    help="The lessons that count, such as 5 or 1-4,7.",
)
timeout_option = click.option(
    "--timeout",
    type=float,
    default=DEFAULT_TIMEOUT,
    show_default=True,
    callback=_positive_seconds,
    metavar="SECONDS",
    help="Time limit for one cell or one check.",
)
seed_option = click.option(
    "--seed",
    type=click.IntRange(0, 10**6),
    default=0,
    metavar="N",
    help="Give the checks other random inputs than those that students have seen.",
)
GRADER_NEEDS = ("jupyter_client", "ipykernel", "psutil", "matplotlib")


SCRIPT_COMMAND = {"allow_interspersed_args": False}


def _script(ctx: click.Context, param: click.Parameter, name: str) -> "Script":
    if not ctx.meta.get("is_module"):
        return click.Path(exists=True, dir_okay=False, path_type=Path)(name, param, ctx)
    if name.endswith(".py") or "/" in name or "\\" in name:
        raise BadInput(f"-m takes a module's name, such as scripts.train. Leave it out for {name}.")
    from ampcourse.emulation.script import Module

    return Module(name)


module_option = click.option(
    "-m",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=lambda ctx, _, is_module: ctx.meta.update(is_module=is_module),
    help="SCRIPT is a module's name, as with python -m.",
)
script_argument = click.argument("script", callback=_script)
arguments_of_the_script = click.argument(
    "arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED
)


def _known_gpu(ctx: click.Context, param: click.Parameter, name: str | None) -> str | None:
    try:
        if name is not None:
            find_gpu(name)
    except ValueError as error:
        raise BadInput(str(error)) from None
    return name


gpu_option = click.option(
    "--gpu",
    callback=_known_gpu,
    metavar="NAME",
    help=f"The GPU that the stand-in says it is: {', '.join(GPUS)}.  [default: {DEFAULT_GPU}]",
)
OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)


def start_stand_in(gpu: str | None) -> None:
    from ampcourse.emulation.switch import emulate_gpu

    emulation = emulate_gpu(cuda=True, gpu=gpu).start()
    # A script's threads and exit handlers go on after its last line, and need the device too.
    if not main.owns_the_process:
        click.get_current_context().call_on_close(emulation.stop)


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2))


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))
