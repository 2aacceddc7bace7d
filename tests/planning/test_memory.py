import copy
import json
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import ampcourse
from ampcourse import amp, estimate_memory
from ampcourse.models import MLP, SmallCNN, SmallTransformer
from ampcourse.planning.recipes import RECIPES
from benchmarks.allocator import peak_of_training
from tests.precision.loops import assert_identical

IMAGES, LABELS = ampcourse.data.mnist()[0][:32]
WEIGHTS = 4 * 128 * 128


def classify(model):
    return cross_entropy(model(IMAGES.to(next(model.parameters()).dtype)), LABELS)


def stack(width=128):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(4)))


def summed(model, rows=2):
    return model(torch.ones(rows, 128)).sum()


@pytest.mark.parametrize(
    ("build", "recipe"),
    [(MLP, "fp32"), (SmallCNN, "fp32"), (SmallTransformer, "fp32"), (MLP, "bf16-kahan-lean")],
)
def test_the_peak_is_that_of_the_allocator(build, recipe):
    real = peak_of_training(build, classify, RECIPES[recipe])
    assert estimate_memory(build(), classify, recipes=recipe)[recipe].peak == pytest.approx(
        real, rel=0.1
    )


def test_an_lstm_keeps_its_gates():
    def loss_of(model):
        return model(torch.ones(80, 24, 96))[0].sum()

    build = partial(nn.LSTM, 96, 160, 2)
    real = peak_of_training(build, loss_of, RECIPES["fp32"])
    estimate = estimate_memory(build(), loss_of, recipes="fp32")["fp32"]
    assert estimate.peak == pytest.approx(real, rel=0.1)


def test_fused_experts_and_an_optimizer_that_reads_norms():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))
    ids = torch.zeros(1, 16, dtype=torch.long)
    budget = estimate_memory(
        model, lambda m: m(ids, labels=ids).loss, torch.optim.Adafactor, "fp32"
    )
    assert budget["fp32"].gradients == 4 * model.num_parameters()
    assert 0 < budget["fp32"].optimizer < 0.1 * budget["fp32"].gradients


def test_bytes_a_weight_of_each_recipe():
    budgets = estimate_memory(stack(), summed, recipes=RECIPES)
    found = {
        name: [round(part / WEIGHTS) for part in (b.weights, b.gradients, b.optimizer)]
        for name, b in budgets.items()
    }
    assert found == {
        "fp32": [4, 4, 8],
        "fp16-mixed": [4, 4, 8],
        "bf16-mixed": [4, 4, 8],
        "bf16-true": [2, 2, 4],
        "as-loaded": [4, 4, 8],
        "bf16-kahan": [2, 2, 10],
        "bf16-kahan-lean": [2, 2, 6],
        "bf16-stochastic": [2, 2, 8],
        "bf16-stochastic-lean": [2, 2, 4],
    }


def test_frozen_weights_have_no_gradient_or_state_and_stay_narrow_under_autocast():
    model = stack().bfloat16()
    model[:3].requires_grad_(False)
    sgd = partial(torch.optim.SGD, momentum=0.9)
    budget = estimate_memory(model, summed, sgd, "bf16-mixed")["bf16-mixed"]
    layer = WEIGHTS // 4
    assert (budget.weights, budget.gradients, budget.optimizer) == (
        10 * layer,
        4 * layer,
        4 * layer,
    )


def test_tied_weights_count_once():
    model = stack()
    model[1].weight = model[0].weight
    assert estimate_memory(model, summed)["fp32"].weights == 3 * WEIGHTS


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_only_what_lies_between_its_parts(reentrant):
    def in_parts(model):
        x = torch.ones(4096, 128, requires_grad=True)
        for part in model:
            x = checkpoint(part, x, use_reentrant=reentrant)
        return x.sum()

    model = nn.Sequential(*(stack() for _ in range(4)))
    plain, saving = (
        estimate_memory(model, loss_of, recipes="fp32")["fp32"]
        for loss_of in (partial(summed, rows=4096), in_parts)
    )
    assert [round(b.activations / (4096 * 128 * 4)) for b in (plain, saving)] == [16, 4]
    assert saving.peak < 0.7 * plain.peak


def test_inference_has_no_gradients_and_frees_as_it_goes():
    budget = estimate_memory(stack(), lambda m: m(torch.ones(1024, 128)), None)["fp32"]
    assert (budget.gradients, budget.optimizer) == (0, 0)
    assert budget.activations == 3 * 1024 * 128 * 4  # The input, and one layer's input and output


def test_a_model_and_a_batch_on_the_meta_device_count_the_same():
    with torch.device("meta"):
        model, images, labels = SmallCNN(), torch.empty(IMAGES.shape), torch.zeros(32).long()
    on_meta = estimate_memory(model, lambda m: cross_entropy(m(images), labels))
    for name, real in estimate_memory(SmallCNN(), classify).items():
        assert on_meta[name].peak == pytest.approx(real.peak, rel=0.02)


def test_for_a_gpu_attention_keeps_no_scores_and_adam_needs_a_copy():
    layer = nn.TransformerEncoderLayer(32, 8, 64, dropout=0.1, batch_first=True)
    scores = 8 * 512 * 512 * 4
    cpu, gpu = (
        estimate_memory(layer, lambda m: m(torch.ones(1, 512, 32)).sum(), for_gpu=flag)["fp32"]
        for flag in (False, True)
    )
    assert gpu.activations < scores < cpu.activations
    assert round(estimate_memory(stack(), summed, for_gpu=True)["fp32"].peak / WEIGHTS) == 20


@pytest.mark.cuda
def test_the_peak_is_that_of_cudas_allocator():
    def loss_of(model):
        return model(torch.ones(4096, 4096, device="cuda")).sum()

    real = peak_of_training(lambda: stack(4096).cuda(), loss_of, RECIPES["bf16-mixed"], "cuda")
    estimate = estimate_memory(stack(4096).cuda(), loss_of)["bf16-mixed"]
    assert estimate.peak == pytest.approx(real, rel=0.1)


def test_nothing_real_is_changed():
    model, temperature = SmallCNN(), torch.ones((), requires_grad=True)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    estimate_memory(model, lambda m: (m(torch.randn(4, 1, 28, 28)) * temperature).sum())
    assert_identical(model.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(tensor.grad is None for tensor in (temperature, *model.parameters()))


def test_a_model_with_billions_of_weights_needs_no_memory():
    pytest.importorskip("transformers")
    pytest.importorskip("resource")
    script = """
import resource, sys, torch, transformers, ampcourse
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=8))
ids = torch.zeros(1, 2048, dtype=torch.long)
batch = dict(input_ids=ids, labels=ids, attention_mask=torch.ones_like(ids))
budget = ampcourse.estimate_memory(model, lambda m: m(**batch).loss, recipes="bf16-mixed")
assert round(budget["bf16-mixed"].optimizer / model.num_parameters(), 3) == 8
assert budget["bf16-mixed"].peak > 30e9
unit = 1 if sys.platform == "darwin" else 1024
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit < 2e9
"""
    # A shell in between, or the child would inherit this process's record of peak memory.
    command = ["sh", "-c", '"$0" -c "$1"; exit $?', sys.executable, script]
    assert subprocess.run(command, check=False).returncode == 0


def test_it_shows_a_table_a_picture_and_what_it_leaves_out():
    budgets = estimate_memory(stack(), summed)
    assert repr(budgets).split()[:6] == [
        "MB",
        "weights",
        "gradients",
        "optimizer",
        "activations",
        "peak",
    ]
    assert "Left out" in repr(budgets)
    assert "<table" in budgets._repr_html_() and "image/png" in budgets._repr_html_()
    assert json.loads(json.dumps(budgets.to_dict()))["recipes"]["fp32"]["weights"] == 4 * WEIGHTS


def test_bad_input_is_named():
    model = stack()
    converted, _ = amp.initialize(
        other := stack(), torch.optim.SGD(other.parameters()), opt_level="O1"
    )
    for arguments, message in [
        ((model, summed, torch.optim.AdamW, ["bf16-mixd"]), "bf16-mixed"),
        ((model, summed, torch.optim.AdamW, []), "empty"),
        ((model, summed, torch.optim.AdamW(model.parameters())), "Give its class"),
        ((model, summed, lambda _: torch.optim.AdamW(model.parameters())), "optimizer has weights"),
        ((model, lambda _: summed(model)), "uses the real model"),
        ((model, lambda m: m(torch.ones(2, 128))), "return the loss"),
        ((model, lambda m: summed(m).item()), "reads a tensor's values"),
        ((stack().requires_grad_(False), summed), "frozen"),
        ((nn.LazyLinear(3), summed), "lazy"),
        ((converted, summed), "before amp.initialize"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            estimate_memory(*arguments)
    assert model[0].weight.grad is None


def test_the_stand_in_device_gives_the_estimate_for_a_gpu():
    def peaks(device):
        model = ampcourse.models.SmallGPT(32, 1, 2).to(device)
        tokens = torch.zeros(16, 64, dtype=torch.long, device=device)
        budgets = ampcourse.estimate_memory(model, lambda m: m(tokens).float().mean(), for_gpu=True)
        return {recipe: budget.peak for recipe, budget in budgets.items()}

    expected = peaks("cpu")
    with ampcourse.emulate_gpu(cuda=True):
        assert peaks("cuda") == expected


def test_a_named_card_adds_what_a_gpu_needs_besides_the_tensors():
    with torch.device("meta"):
        model = stack(15000)
    for card, fits in (("T4", False), ("RTX 4090", True), (16, False), (24.0, True), (True, None)):
        budgets = estimate_memory(
            model, lambda m: m(torch.ones(2, 15000)).sum(), recipes="fp32", for_gpu=card
        )
        assert budgets["fp32"].needed > budgets["fp32"].peak and budgets["fp32"].fits is fits
    assert estimate_memory(stack(), summed)["fp32"].needed is None
    with pytest.raises(ValueError, match="size in GB"):
        estimate_memory(stack(), summed, for_gpu="radeon")


def test_a_t4_keeps_the_scores_of_bf16_attention():
    layer = nn.TransformerEncoderLayer(64, 8, 64, batch_first=True)
    t4, a100 = (
        estimate_memory(layer, lambda m: m(torch.ones(1, 2048, 64)).sum(), for_gpu=card)
        for card in ("t4", "a100")
    )
    scores = 8 * 2048 * 2048 * 4
    assert t4["bf16-mixed"].activations > scores > 10 * a100["bf16-mixed"].activations
    assert t4["fp16-mixed"].activations == a100["bf16-mixed"].activations


def test_the_default_recipes_have_the_one_for_the_weights_as_loaded():
    model = stack().bfloat16()
    assert "bf16-true" in estimate_memory(model, summed)
    model[:3].requires_grad_(False)
    model[3].float().register_forward_pre_hook(lambda _, args: args[0].float())
    budget = estimate_memory(model, summed)["as-loaded"]
    assert (budget.weights, budget.gradients) == (10 * WEIGHTS // 4, WEIGHTS)


def test_accumulation_keeps_the_gradients_through_the_forward_pass():
    single, several = (
        estimate_memory(stack(), partial(summed, rows=4096), accumulation=count)["fp32"]
        for count in (1, 4)
    )
    assert several.peak - single.peak == pytest.approx(single.gradients, rel=0.3)
    assert several.activations == single.activations


@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_layers_count_as_they_are_stored(bits):
    bnb = pytest.importorskip("bitsandbytes")
    make = bnb.nn.LinearNF4 if bits == 4 else partial(bnb.nn.Linear8bitLt, has_fp16_weights=False)
    real, plain = stack(), stack()
    real[1] = make(128, 128, bias=False).to("cpu")
    plain[1].requires_grad_(False)
    found = estimate_memory(real, summed)["bf16-mixed"]
    assert found == estimate_memory(plain, summed, frozen_bits=bits)["bf16-mixed"]
    assert found.weights - 3 * WEIGHTS == pytest.approx(real[1].weight.nbytes, rel=0.04)
    assert found.gradients == 3 * WEIGHTS


@pytest.mark.parametrize("package", ["bitsandbytes", "torchao"])
def test_an_8_bit_optimizer_has_two_bytes_a_weight(package):
    adam = pytest.importorskip(f"{package}.optim").AdamW8bit
    budget = estimate_memory(stack(), summed, adam, "fp32")["fp32"]
    assert 2 < budget.optimizer / WEIGHTS < 2.1


def test_a_build_without_onednn_can_estimate_a_convolution(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    assert estimate_memory(SmallCNN(), classify)["bf16-mixed"].peak > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["GPT-2 in bf16", "ViT-L in bf16", "An output layer, beside an idle one"]
)
def test_what_is_needed_covers_a_published_peak(name):
    peaks = pytest.importorskip("benchmarks.published_peaks")
    assert peaks.is_on_target(peaks.PEAKS[name], peaks.estimate(peaks.PEAKS[name]).needed)
