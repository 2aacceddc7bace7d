"""`ampcourse fit`."""

import sys
from pathlib import Path

import click

from ampcourse.cli.options import OUTPUT_FILE, write_json
from ampcourse.cli.program import BadInput, main
from ampcourse.emulation.gpus import GPUS

_COUNT = click.IntRange(min=1)


@main.command()
@click.argument("model")
@click.option(
    "--gpu", required=True, metavar="NAME", help=f"{', '.join(GPUS)}, or any card's size in GB."
)
@click.option(
    "--length", type=_COUNT, required=True, metavar="N", help="The tokens in your longest text."
)
@click.option("--lora", type=_COUNT, metavar="RANK", help="Train adapters, and freeze the model.")
@click.option("--4bit", "four_bits", is_flag=True, help="Keep the frozen weights in 4 bits: QLoRA.")
@click.option("--8bit", "eight_bits", is_flag=True, help="Keep the frozen weights in 8 bits.")
@click.option("--chunked-loss", is_flag=True, help="Compute the loss in chunks, as Liger does.")
@click.option(
    "--batch",
    type=_COUNT,
    default=16,
    show_default=True,
    metavar="N",
    help="The texts that you want in each update.",
)
@click.option("--json", "json_file", type=OUTPUT_FILE, help="Write all figures here.")
def fit(
    model: str,
    gpu: str,
    length: int,
    lora: int | None,
    four_bits: bool,
    eight_bits: bool,
    chunked_loss: bool,
    batch: int,
    json_file: Path | None,
) -> None:
    """Say with which recipe and batch size a Hugging Face text model trains on a card.

    MODEL is a name, a folder or a config.json. No weights are downloaded. The exit status is 1 if
    no recipe fits.
    """
    if four_bits and eight_bits:
        raise BadInput("Give --4bit or --8bit, and not both.")
    configs = {Path(model).expanduser().resolve() / name for name in ("", "config.json")}
    if json_file and json_file.resolve() in configs:
        raise BadInput(f"--json would write over the model's config, {json_file}.")
    from ampcourse.integrations import fitting

    bits = 4 if four_bits else 8 if eight_bits else None
    try:
        result = fitting.fit(
            model, gpu, length, lora=lora, bits=bits, chunked_loss=chunked_loss, batch=batch
        )
    except ValueError as error:
        raise BadInput(str(error)) from None
    click.echo(result)
    if json_file:
        write_json(json_file, result.to_dict())
    sys.exit(result.chosen is None)
