"""Lesson 16's solutions, and what it says of them, against the libraries that people tune with."""

import copy
import os
from contextlib import nullcontext
from functools import cache
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import ampcourse
from ampcourse.data import smollm2_slices
from tests.course.solutions import define

accelerate = pytest.importorskip("accelerate")
bitsandbytes = pytest.importorskip("bitsandbytes")
lightning = pytest.importorskip("lightning")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

FP32, BF16, FP16 = TYPES = torch.float32, torch.bfloat16, torch.float16
every_type = pytest.mark.parametrize("dtype", TYPES, ids=str)
solved = cache(define)
TOKENS = torch.arange(16).view(2, 8)


@pytest.fixture(scope="class")
def gpu():
    """Provide a GPU or the stand-in, since these libraries turn fp16 down on a CPU."""
    with nullcontext() if torch.cuda.is_available() else ampcourse.emulate_gpu(cuda=True):
        yield


@pytest.fixture
def fresh_libraries(monkeypatch, tmp_path):
    """Accelerate would keep its device and its precision for the whole process."""
    monkeypatch.chdir(tmp_path)
    forget = accelerate.state.AcceleratorState._reset_state
    forget(reset_partial_state=True)
    with mock.patch.dict(os.environ):
        yield
    forget(reset_partial_state=True)


class Probe(nn.Module):
    """Notes the type in which it multiplies."""

    def __init__(self):
        super().__init__()
        self.embed, self.linear = nn.Embedding(16, 8), nn.Linear(8, 8)

    def forward(self, tokens):
        output = self.linear(self.embed(tokens))
        self.computed_in = output.dtype
        return {"loss": 1e-3 * output.float().square().mean()}


class Wrapped(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def in_transformers(model, setting):
    options = {} if setting == "no" else {setting: True}
    arguments = transformers.TrainingArguments(
        "output", max_steps=1, save_strategy="no", report_to=[], disable_tqdm=True, **options
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"tokens": TOKENS[0]}])
    trainer.train()
    return trainer.optimizer


def in_accelerate(model, setting, **options):
    accelerator = accelerate.Accelerator(mixed_precision=setting)
    optimizer = torch.optim.AdamW(model.to(accelerator.device).parameters(), **options)
    model, optimizer = accelerator.prepare(model, optimizer)
    accelerator.backward(model(TOKENS.to(accelerator.device))["loss"])
    optimizer.step()
    return optimizer


def in_lightning(model, setting):
    trainer = lightning.Trainer(precision=setting, devices=1, max_steps=1, barebones=True)
    trainer.fit(Wrapped(model), DataLoader(TOKENS))
    return trainer.optimizers[0]


def with_peft(model, *layers, rank=4, alpha=6):
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=list(layers))
    model = peft.get_peft_model(model, config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(weight, std=0.01)
    return model


@pytest.mark.usefixtures("gpu", "fresh_libraries")
@pytest.mark.filterwarnings("ignore:::lightning")
class TestOnAGpu:
    @every_type
    @pytest.mark.parametrize(
        ("train", "setting"),
        [
            *(
                (train, s)
                for train in (in_transformers, in_accelerate)
                for s in ("no", "bf16", "fp16")
            ),
            *(
                (in_lightning, s)
                for s in ("32-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true")
            ),
        ],
    )
    def test_a_setting_stores_and_computes_as_the_table_says(self, train, setting, dtype):
        storage, compute, refuses = solved("framework_types")(setting, dtype)
        model, complaint = Probe().to(dtype), ""
        try:
            optimizer = train(model, setting)
        except (ValueError, RuntimeError) as error:
            complaint = str(error)
        assert (model.linear.weight.dtype, model.computed_in) == (storage, compute), complaint
        if refuses:
            assert "Attempting to unscale FP16 gradients" in complaint
        elif complaint:
            assert (storage, compute) == (
                BF16,
                FP16,
            ) and "not implemented for 'BFloat16'" in complaint
        else:
            # No master copy hides in the optimizer.
            assert set(optimizer.state) == set(model.parameters())
            assert {state["exp_avg"].dtype for state in optimizer.state.values()} == {storage}

    def test_a_fused_optimizer_without_clipping_lets_fp16_weights_through(self):
        model = Probe().half()
        in_accelerate(model, "fp16", fused=True)
        assert model.linear.weight.dtype == FP16

    def test_peft_makes_the_adapters_fp32_and_bf16_true_undoes_it(self):
        model = with_peft(Probe().bfloat16(), "linear")
        assert {w.dtype for w in model.parameters() if w.requires_grad} == {FP32}
        in_lightning(model, "bf16-true")
        assert {w.dtype for w in model.parameters()} == {BF16}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """The folder of a tiny Llama in bf16."""
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    folder = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


def load(checkpoint, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, **options)


def test_the_defaults_that_the_lesson_names(checkpoint):
    assert load(checkpoint).dtype == BF16
    assert load(checkpoint, dtype=FP32).dtype == FP32
    assert transformers.TrainingArguments.learning_rate == 5e-5
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True)
    assert (four_bits.bnb_4bit_quant_type, four_bits.bnb_4bit_compute_dtype) == ("fp4", FP32)


@every_type
@pytest.mark.parametrize("frozen", [BF16, FP16], ids=str)
def test_preparing_a_llama_gives_what_peft_gives(checkpoint, dtype, frozen):
    ours, theirs = load(checkpoint, dtype=dtype), load(checkpoint, dtype=dtype)
    trained = [name for name, _ in ours.named_parameters() if "norm" in name or "embed" in name]
    solved("prepare_for_tuning")(ours, trained, frozen)
    for name, weight in theirs.named_parameters():
        weight.requires_grad_(name in trained)
    peft.cast_mixed_precision_params(theirs, frozen)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    assert ours.model.rotary_emb.inv_freq.dtype == FP32

    with ampcourse.emulate_gpu(), torch.autocast("cpu", frozen):
        loss = ours(TOKENS, labels=TOKENS).loss
        loss.backward()
    gradients = {name: w.grad.dtype for name, w in ours.named_parameters() if w.grad is not None}
    assert gradients == dict.fromkeys(trained, FP32)


def adapter_of(layer):
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight


@every_type
@pytest.mark.parametrize("autocast", [False, True])
def test_the_lora_layer_is_pefts_in_both_passes(emulated, dtype, autocast):
    base = nn.Linear(24, 40, dtype=dtype)
    ours = solved("LoraLinear")(copy.deepcopy(base), 4, 6)
    theirs = with_peft(nn.Sequential(base), "0").get_base_model()[0]
    ours.A.data, ours.B.data = (weight.detach().clone() for weight in adapter_of(theirs))
    x, arriving = torch.randn(2, 5, 24, dtype=dtype, requires_grad=True), torch.randn(2, 5, 40)

    def both_passes(layer):
        with torch.autocast("cpu", BF16, enabled=autocast):
            output = layer(x)
        trained = [weight for weight in layer.parameters() if weight.requires_grad]
        return output, *torch.autograd.grad(output, (x, *trained), arriving.to(output))

    torch.testing.assert_close(both_passes(ours), both_passes(theirs))


@every_type
@pytest.mark.parametrize("layer", ["mlp", "attention"])
def test_nf4_has_the_bytes_of_bitsandbytes(dtype, layer):
    weight = getattr(smollm2_slices(), layer).weight.to(dtype).contiguous()
    weight[3, :64] = 0
    packed, scales = solved("to_nf4")(weight, ampcourse.nf4_values())
    theirs, state = bitsandbytes.functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    # A block of zeros decodes to zeros whatever its codes and however small its scale.
    torch.testing.assert_close(scales, state.absmax, rtol=0, atol=1e-30)
    # Its levels differ from ours in the last digit, which can tip a tie.
    assert (packed != theirs.flatten()).view(-1, 32)[scales > 0].float().mean() < 0.001

    state.absmax = scales
    decoded = bitsandbytes.functional.dequantize_4bit(packed[:, None], state)
    torch.testing.assert_close(decoded, ampcourse.quantise(weight, "nf4").dequantise())


@every_type
def test_the_merge_is_pefts_and_no_less_exact(dtype):
    model = with_peft(nn.Sequential(nn.Linear(64, 48, dtype=dtype)), "0")
    layer = model.get_base_model()[0]
    a, b = adapter_of(layer)
    ours = solved("merge_adapter")(layer.weight, a, b, 6, dtype)
    exact = layer.weight.double() + 1.5 * b.double() @ a.double()
    theirs = model.merge_and_unload(safe_merge=True)[0].weight
    torch.testing.assert_close(ours, theirs, rtol=0, atol=torch.finfo(dtype).eps / 4)
    assert (ours - exact).norm() <= 1.01 * (theirs - exact).norm()


@pytest.mark.filterwarnings("ignore:Merge lora module to 4-bit")
def test_pefts_merge_into_nf4_loses_a_small_adapter_and_the_lessons_advice_keeps_it(
    checkpoint, tmp_path
):
    def load_in_nf4():
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=BF16
        )
        return load(checkpoint, quantization_config=config, device_map="cpu")

    def layer_of(model):
        return model.model.layers[0].self_attn.q_proj

    def decoded(weight):
        return bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)

    tuned = with_peft(load_in_nf4(), "q_proj", alpha=0.5)
    tuned.save_pretrained(tmp_path, save_embedding_layers=False)
    layer = layer_of(tuned.get_base_model())
    base = decoded(layer.weight)
    wanted = solved("merge_adapter")(base, *adapter_of(layer), 0.5, FP32)

    def share_lost(weight):
        return (weight - wanted).norm() / (base - wanted).norm()

    assert share_lost(decoded(layer_of(tuned.merge_and_unload()).weight)) > 0.9
    in_bf16 = peft.PeftModel.from_pretrained(load_in_nf4().dequantize(), tmp_path)
    weight = layer_of(in_bf16.merge_and_unload()).weight
    assert weight.dtype == BF16 and share_lost(weight) < 0.3
