"""`ampcourse audit`."""

import sys
from pathlib import Path

import click

from ampcourse._install import require_extra
from ampcourse.cli.options import OUTPUT_FILE, write_json, write_text
from ampcourse.cli.program import BadInput, main


@main.command()
@click.argument("model")
@click.option(
    "--text",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A UTF-8 file with text like yours.  [default: Python's language reference]",
)
@click.option(
    "--formats", default="fp16,bf16", show_default=True, metavar="LIST", help="Also e4m3 or e5m2."
)
@click.option("--batches", type=click.IntRange(1, 64), default=2, show_default=True)
@click.option(
    "--tokens",
    type=click.IntRange(8),
    default=64,
    show_default=True,
    help="The length of each of a batch's two texts.",
)
@click.option("--inference", is_flag=True, help="Judge the outputs only, and no gradients.")
@click.option("--fp32-weights", is_flag=True, help="Load a 16-bit checkpoint in float32.")
@click.option("--json", "json_file", type=OUTPUT_FILE, help="Write all figures here.")
@click.option("--plan", "plan_file", type=OUTPUT_FILE, help="Write the first format's plan here.")
def audit(
    model: str,
    text: Path | None,
    formats: str,
    batches: int,
    tokens: int,
    inference: bool,
    fp32_weights: bool,
    json_file: Path | None,
    plan_file: Path | None,
) -> None:
    """Say how a Hugging Face text model fares in fewer bits. MODEL is a name or a folder.

    The exit status is 1 if a format needs a plan or is unsafe.
    """
    require_extra("models", "ampcourse audit", "transformers")
    from ampcourse import data
    from ampcourse.integrations.text_models import TextTask
    from ampcourse.planning.audit import audit as audit_model
    from ampcourse.planning.audit import format_names
    from ampcourse.precision.errors import NonFiniteError
    from ampcourse.precision.plan_files import plan_as_json

    try:
        names = format_names(formats.replace(",", " ").split())
        content = text.read_text(encoding="utf-8-sig") if text else data.text()
        task = TextTask(model, inference, in_fp32=fp32_weights)
        examples = task.batches(content, batches, tokens)
        click.echo(f"Auditing {task.describe(examples)}.", err=True)
        results = audit_model(task.model, task.loss_of, names, batches=examples)
    except UnicodeDecodeError:
        raise BadInput(f"{text} is not UTF-8 text. Save it in that encoding.") from None
    except (ValueError, NonFiniteError) as error:
        raise BadInput(str(error)) from None
    click.echo(results)
    if json_file:
        write_json(json_file, results.to_dict())
    if plan_file and not results[names[0]].computes_safely:
        click.echo(f"No plan makes {names[0]} safe, so {plan_file} was not written.", err=True)
    elif plan_file:
        write_text(plan_file, plan_as_json(results[names[0]].plan))
        click.echo(f"{plan_file} has the plan for {names[0]}.", err=True)
    sys.exit(any(result.verdict != "safe" for result in results.values()))
