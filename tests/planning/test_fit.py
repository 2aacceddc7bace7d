"""`fit` says which recipes fit a card, and its lines for Trainer run as they are printed."""

import ast
import json
import re
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import ampcourse
from ampcourse.cli import main
from ampcourse.emulation.gpus import GPUS, find_gpu_or_size
from ampcourse.integrations.fitting.advice import trainer_lines
from ampcourse.integrations.fitting.search import Search
from ampcourse.integrations.fitting.ways import Way
from ampcourse.integrations.text_steps import NEXT_TOKEN
from tests.gpu_scripts.test_commands import ampcourse as command

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")
PAGE = Path(__file__).parents[2] / "docs" / "planning.md"
SMOL = "HuggingFaceTB/SmolLM2-135M"


def llama(depth=1, width=64, vocabulary=256, **more):
    return transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=depth,
        num_attention_heads=4,
        num_key_value_heads=2,
        **more,
    )


def fit(*words):
    return CliRunner().invoke(main, ["fit", *map(str, words)])


@pytest.mark.parametrize("way", [Way("bf16-mixed", 512), Way("fp16-mixed", 512, 8, 4, True)])
def test_a_deep_model_is_known_from_two_shallow_ones(way):
    config = llama(7, 512, 32000)
    search = Search(config, GPUS["t4" if way.lora else "a100"])
    derived, whole = search._measure(way, 2).budget, search._measure_model(config, way, 2).budget
    assert (derived.weights, derived.optimizer) == (whole.weights, whole.optimizer)
    assert whole.peak <= derived.peak <= 1.02 * whole.peak


def test_layers_that_differ_are_all_measured():
    sizes = {
        "hidden_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "vocab_size": 64,
    }
    config = transformers.Qwen3MoeConfig(num_hidden_layers=8, mlp_only_layers=[6], **sizes)
    assert not Search(config, GPUS["a100"])._has_equal_layers


def test_the_largest_batch_fits_and_the_next_does_not():
    search, way = Search(llama(1, 256, 32000), GPUS["t4"]), Way("fp16-mixed", 1024)
    row = search._row(way)
    assert 10 < row.largest_batch < 100
    assert row.budget.peak == pytest.approx(search._budget(way, row.largest_batch).peak, rel=1e-3)
    assert row.budget.fits and not search._budget(way, row.largest_batch + 1).fits


def test_kahans_state_is_that_of_the_wrapper():
    config, way = llama(1, 256), Way("bf16-kahan", 8)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    ids = torch.zeros(1, 8, dtype=torch.long)
    real = ampcourse.estimate_memory(model, lambda m: m(ids, labels=ids).loss, recipes=way.recipe)
    found = Search(config, GPUS["a100"])._budget(way, 1)
    assert found.optimizer == pytest.approx(real[way.recipe].optimizer, rel=0.01)


def test_the_lines_for_kahan_keep_trainers_rate_and_decay(tmp_path):
    transformers.LlamaForCausalLM(llama(1, 64)).save_pretrained(tmp_path)
    kind, way = transformers.LlamaForCausalLM, Way("bf16-kahan", 8)
    lines = trainer_lines(way, kind, NEXT_TOKEN, str(tmp_path), 1, 1)
    exec(lines.partition("trainer = ")[0], made := {})
    (group,), arguments = made["optimizer"].param_groups, made["arguments"]
    assert (group["lr"], group["weight_decay"]) == (arguments.learning_rate, arguments.weight_decay)


@pytest.mark.parametrize(("size", "card"), [(16, "t4"), (24, "l4"), (48, "a40"), (12, "rtx-3060")])
def test_a_size_promises_no_more_memory_than_a_card_of_that_size_has(size, card):
    assert find_gpu_or_size(size).total_memory <= GPUS[card].total_memory


def test_a_loss_in_chunks_allows_a_larger_batch():
    config = llama(1, 256, 32000)
    whole, chunked = (
        ampcourse.fit(config, "t4", 1024, lora=4, chunked_loss=c) for c in (False, True)
    )
    assert (
        chunked.recipes["fp16-mixed"].largest_batch > 3 * whole.recipes["fp16-mixed"].largest_batch
    )
    assert "use_liger_kernel=True" in chunked.lines


def test_the_command_reaches_the_wanted_batch_and_warns_of_the_traps(tmp_path):
    llama(1, 256, 32000, dtype="bfloat16").save_pretrained(folder := tmp_path / 'my "model"')
    options = [
        "--gpu",
        "Tesla T4",
        "--length",
        2048,
        "--batch",
        48,
        "--json",
        tmp_path / "fit.json",
    ]
    result = fit(folder / "config.json", *options)
    figures = json.loads((tmp_path / "fit.json").read_text())
    assert (result.exit_code, figures["chosen"]) == (0, "fp16-mixed")
    batch, accumulation = map(int, re.findall(r"(?:batch_size|steps)=(\d+)", figures["lines"]))
    assert batch * accumulation == 48 and batch <= figures["recipes"]["fp16-mixed"]["largest_batch"]
    constants = [n.value for n in ast.walk(ast.parse(figures["lines"])) if hasattr(n, "kind")]
    assert str(folder) in constants and figures["lines"] in result.output
    assert "no bf16 hardware" in figures["warnings"][0]
    assert "lose most of their small updates" in figures["warnings"][-1]


@pytest.mark.slow
def test_where_nothing_fits_it_names_a_card_and_a_saving_that_do(tmp_path):
    llama(8, 4096, 32000).save_pretrained(tmp_path)
    result = fit(tmp_path, "--gpu", "12GB", "--length", 128)
    words = " ".join(result.output.split())
    assert result.exit_code == 1 and "it fits with --lora 16." in words
    card = re.search(r"cards with that much are: ([\w-]+)", words)[1]
    assert fit(tmp_path, "--gpu", card, "--length", 128).exit_code == 0


@pytest.mark.parametrize(
    "config",
    [
        transformers.BertConfig(
            num_hidden_layers=1, architectures=["BertForSequenceClassification"]
        ),
        transformers.T5Config(
            num_layers=1, decoder_start_token_id=0, architectures=["T5ForConditionalGeneration"]
        ),
        transformers.GPT2Config(n_layer=1),
    ],
    ids=lambda config: config.model_type,
)
def test_other_kinds_of_model_show_a_picture(config):
    result = ampcourse.fit(config, "l4", 128, lora=4, bits=8)
    assert result.chosen == "bf16-mixed" and "image/png" in result._repr_html_()


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        (llama(), ["--gpu", "RTX 3060 Ti"], "Ti'. Give the card's size in GB"),
        (llama(), ["--gpu", "0"], "size in GB"),
        (llama(), ["--4bit"], "Add --lora"),
        (llama(), ["--4bit", "--8bit"], "not both"),
        (llama(), ["--length", "99999"], "at most 2048 tokens"),
        (llama(quantization_config={"quant_method": "awq"}), [], "quantised with awq"),
        (transformers.ViTConfig(), [], "no text model"),
        (llama(hidden_act="SILU"), [], "KeyError: 'SILU'"),
        (None, [], "Cannot build a model"),
    ],
)
def test_bad_input_is_named(config, options, words, tmp_path):
    if config:
        config.save_pretrained(tmp_path)
    result = fit(tmp_path, "--gpu", "t4", "--length", 8, *options)
    assert result.exit_code == 2 and words in result.output


def test_the_figures_are_not_written_over_the_config(tmp_path):
    llama().save_pretrained(tmp_path)
    result = fit(tmp_path, "--gpu", "t4", "--length", 8, "--json", tmp_path / "config.json")
    assert result.exit_code == 2 and "hidden_size" in (tmp_path / "config.json").read_text()


@pytest.mark.slow
def test_the_page_takes_smollm2_with_qlora_to_a_training_step(download, tmp_path):
    download(SMOL)
    page = PAGE.read_text(encoding="utf-8")
    asked = re.search(r"^ampcourse fit (.*)$", page, re.MULTILINE)[1].split()
    printed = fit(*asked, "--json", tmp_path / "fit.json").stdout
    for row in re.findall(r"^fp16-mixed.*$", printed, re.MULTILINE):
        assert row in page
    script = re.search(r"```\w*\n(# train.py\n.*?)```", page, re.DOTALL)[1]
    lines = json.loads((tmp_path / "fit.json").read_text())["lines"].splitlines()
    assert set(lines) <= set(script.splitlines())
    (tmp_path / "train.py").write_text(script, encoding="utf-8")
    run = command("emulate", "--gpu=t4", "train.py", folder=tmp_path)
    assert run.returncode == 0, run.stderr
    assert 0 < float(re.search(r"The loss is (\S+)", run.stdout)[1]) < 8  # Guessing gives 10.8.
