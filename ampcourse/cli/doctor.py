"""`ampcourse doctor`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ampcourse.cli.options import (
    OUTPUT_FILE,
    SCRIPT_COMMAND,
    arguments_of_the_script,
    gpu_option,
    module_option,
    script_argument,
    start_stand_in,
    write_json,
    write_text,
)
from ampcourse.cli.program import BadInput, main
from ampcourse.emulation.gpus import DEFAULT_GPU

if TYPE_CHECKING:
    from ampcourse.emulation.script import Script


@main.command(context_settings=SCRIPT_COMMAND)
@click.option(
    "--steps",
    type=click.IntRange(min=1),
    default=20,
    show_default=True,
    metavar="N",
    help="Stop the script after this many steps.",
)
@click.option(
    "--every",
    type=click.IntRange(min=1),
    default=1,
    show_default=True,
    metavar="N",
    help="Look at every Nth step only.",
)
@click.option(
    "--wait",
    type=click.FloatRange(min=0),
    default=120,
    show_default=True,
    metavar="SECONDS",
    help="How long an evaluation may run on before the training.",
)
@click.option(
    "--json",
    "json_file",
    type=OUTPUT_FILE,
    help="Also write the report as JSON.",
)
@click.option(
    "--html",
    "html_file",
    type=OUTPUT_FILE,
    help="Also write the report as one page with its pictures.",
)
@click.option(
    "--compare", is_flag=True, help="Also run it in fp32 and compiled, and say what parts first."
)
@click.option(
    "--emulate-gpu", is_flag=True, help='Run it as a GPU would, with a stand-in for "cuda".'
)
@gpu_option
@module_option
@script_argument
@arguments_of_the_script
def doctor(
    script: "Script",
    arguments: tuple[str, ...],
    steps: int,
    every: int,
    wait: float,
    json_file: Path | None,
    html_file: Path | None,
    compare: bool,
    emulate_gpu: bool,
    gpu: str | None,
) -> None:
    """Run an unchanged training script, and say where its numbers go wrong.

    The doctor's own options come before SCRIPT. All that follows goes to the script. The exit
    status is 0 for a healthy run, 1 for findings or a crash, and 2 if the doctor could not judge.
    """
    json_file, html_file = _target("json", json_file, script), _target("html", html_file, script)
    if json_file and json_file == html_file:
        raise BadInput(f"--json and --html both name {json_file}. Give each a file of its own.")
    from ampcourse.doctor.api.script import ScriptError, examine_script
    from ampcourse.doctor.compare import compare_script

    gpu, comparison = gpu or (DEFAULT_GPU if emulate_gpu else None), None
    if compare:  # First, so that the files which are left come from the run that is shown.
        click.echo(
            "ampcourse: running the script several times in silence, to compare it.", err=True
        )
        comparison = compare_script(script, arguments, steps=steps, gpu=gpu)
    if gpu:
        start_stand_in(gpu)
    try:
        report = examine_script(script, arguments, steps=steps, every=every, wait=wait)
    except ScriptError as error:
        raise BadInput(str(error)) from None
    report = report.with_comparison(comparison) if comparison else report
    click.echo(report)
    suffix = f".rank{report.rank}" if report.rank else ""
    if json_file:
        write_json(json_file.with_stem(json_file.stem + suffix), report.to_dict())
    if html_file:
        write_text(html_file.with_stem(html_file.stem + suffix), report.to_html(script.name))
    has_failed = bool(report.error or report.findings)
    is_incomplete = report.coverage.missed_training or (comparison and comparison.is_incomplete)
    is_undecided = is_incomplete and not has_failed
    sys.exit(2 if report.coverage.replaced or is_undecided else int(has_failed))


def _target(kind: str, file: Path | None, script: "Script") -> Path | None:
    is_the_script = file and isinstance(script, Path) and file.resolve() == script.resolve()
    if file and (file.suffix == ".py" or is_the_script):
        raise BadInput(f"--{kind} would write over the script {file}. Name a .{kind} file.")
    return file and file.absolute()  # The script may change the working folder.
