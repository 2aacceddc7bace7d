import copy
import json
import math
from collections import OrderedDict

import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import ampcourse
from ampcourse import NonFiniteError, audit, precision_plan, set_precision
from ampcourse.cli import main
from ampcourse.models import MLP, SmallCNN
from ampcourse.numerics.formats import SIXTEEN_BITS
from ampcourse.planning import fp8
from ampcourse.planning.storage import judge_storage
from tests.precision.loops import assert_identical

IMAGES, LABELS = ampcourse.data.mnist()[0][:16]


def classify(model):
    return cross_entropy(model(IMAGES), LABELS)


def gains(**factors):
    """Layers that only multiply, so that each value is known."""
    layers = OrderedDict((name, nn.Linear(4, 4, bias=False)) for name in factors)
    for name, factor in factors.items():
        layers[name].weight.data = factor * torch.eye(4)
    return nn.Sequential(layers)


def mean_at(size):
    return lambda model: model(torch.full((2, 4), float(size))).float().mean()


def loud():
    return gains(first=1, up=1024, down=1 / 1024, last=1)


def test_errors_are_those_of_a_comparison_by_hand(device):
    model, images, labels = MLP().to(device).eval(), IMAGES.to(device), LABELS.to(device)
    results = audit(model, lambda m: cross_entropy(m(images), labels), ["fp16", torch.bfloat16])

    def by_hand(dtype, scale):
        model.zero_grad()
        with ampcourse.emulate_gpu():
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                output = model(images)
                loss = cross_entropy(output, labels)
            (loss * scale).backward()
        return output.float(), torch.cat([w.grad.flatten() for w in model.parameters()]) / scale

    right = by_hand(None, 1)
    for name, dtype, scale in (("fp16", torch.float16, 2**16), ("bf16", torch.bfloat16, 1)):
        pairs = zip(by_hand(dtype, scale), right, strict=True)
        errors = [((own - true).norm() / true.norm()).item() for own, true in pairs]
        result = results[name]
        assert [result.output_error, result.gradient_error] == pytest.approx(errors, rel=1e-3)
        assert (result.verdict, result.plan) == ("safe", {})


def test_an_overflow_gets_the_smallest_plan_and_each_layer_its_headroom():
    results = audit(loud(), mean_at(128))
    assert [each.verdict for each in results.values()] == ["needs_plan", "safe", "safe"]
    assert results["fp16"].plan == {"up": torch.float32, "down": torch.float32}
    headrooms = [layer.headroom for layer in results["fp16"].layers.values()]
    assert headrooms == [65504 / 128, 65504 / 2**17, 65504 / 2**17, 65504 / 128]
    assert results["fp16"].output_error == 0


@pytest.mark.parametrize("sign", [1, -1])
def test_the_margin_covers_a_batch_that_is_still_finite(sign):
    verdicts = [audit(loud(), mean_at(sign * 32), "fp16", margin=m)["fp16"].verdict for m in (1, 4)]
    assert verdicts == ["safe", "needs_plan"]


def test_any_of_several_batches_counts():
    def verdict(sizes):
        result = audit(loud(), lambda m, size: mean_at(size)(m), "fp16", batches=iter(sizes))
        return result["fp16"].verdict

    assert [verdict([1, 2]), verdict([1, 128, 2])] == ["safe", "needs_plan"]


def test_the_printed_call_makes_the_model_safe():
    model = loud()
    printed = repr(audit(model, mean_at(128), "fp16"))
    call = next(part for part in printed.split("\n\n") if part.startswith("ampcourse."))
    exec(call, {"ampcourse": ampcourse, "torch": torch, "model": model})
    again = audit(model, mean_at(128), "fp16")["fp16"]
    assert again.verdict == "safe" and min(each.headroom for each in again.layers.values()) > 4
    assert list(precision_plan(model)) == ["up", "down"]


def test_an_overflow_that_a_later_layer_hides_is_found():
    model = nn.Sequential(gains(up=1024), nn.Tanh(), nn.Linear(4, 4))
    assert list(audit(model, mean_at(128), "fp16")["fp16"].plan) == ["0.up"]


@pytest.mark.parametrize("masked", [-math.inf, None])
def test_a_mask_is_no_overflow(masked):
    class Attention(nn.Linear):
        def forward(self, x):
            scores = super().forward(x)
            value = masked or torch.finfo(scores.dtype).min
            return scores.masked_fill(torch.eye(4, dtype=torch.bool), value).softmax(1) @ x

    x = torch.randn(4, 4)
    assert audit(Attention(4, 4), lambda m: m(x).square().mean())["fp16"].verdict == "safe"


def test_lost_digits_get_a_plan_for_the_layer_that_loses_them():
    shifted = nn.Linear(16, 16)
    nn.init.constant_(
        shifted.bias, 100
    )  # The norm takes it off again, but bf16's gap there is 0.5.
    model = nn.Sequential(nn.Linear(16, 16), shifted, nn.LayerNorm(16), nn.Linear(16, 16))
    x = torch.randn(64, 16)
    result = audit(model, lambda m: m(x).square().mean(), "bf16")["bf16"]
    assert (result.verdict, result.plan) == ("needs_plan", {"1": torch.float32})
    assert result.output_error < 0.01


def test_what_no_plan_reaches_is_unsafe():
    def loss_of(model):
        output = model(torch.full((2, 4), 300.0))
        return (output @ output.T).float().mean()

    result = audit(gains(only=1), loss_of, "fp16")["fp16"]
    assert (result.verdict, result.plan, result.output_error) == ("unsafe", {}, math.inf)
    assert "loss_of" in result.reason
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["output_error"] == "inf"


def test_underflow_is_the_share_that_rounds_to_zero():
    x = torch.tensor([[1.0, 1e-9, 1e-9, 0.0], [1.0, 1.0, 0.0, 0.0]])
    results = audit(gains(only=1), lambda m: m(x).float().sum() * 1e-14, ["fp16", "bf16"])
    fp16, bf16 = (each.layers["only"] for each in results.values())
    assert (fp16.underflow, fp16.gradient_underflow) == (2 / 5, 1)
    assert (bf16.underflow, bf16.gradient_underflow) == (0, 0)
    assert results["fp16"].verdict == "unsafe"


def test_the_loss_scale_comes_down_until_the_gradients_fit():
    result = audit(gains(only=1), lambda m: 8000 * mean_at(1)(m), "fp16")["fp16"]
    assert (result.verdict, result.scaling) == ("safe", "The loss scale was 16.")


@pytest.mark.parametrize("name", fp8.TYPES)
def test_fp8_rounds_as_the_courses_own_rounding_does(name):
    values = torch.randn(1000) * 1e-3
    most = ampcourse.float_format(name).max
    scale = 2.0 ** math.floor(math.log2(most / values.abs().max()))
    expected = ampcourse.round_to(values * scale, name) / scale
    assert torch.equal(fp8.rounded(values, fp8.TYPES[name]), expected)


def test_fewer_digits_give_larger_errors():
    results = audit(MLP(), classify, ["fp16", "bf16", "fp8"])
    fp16, bf16, e4m3 = (next(iter(each.layers.values())).error for each in results.values())
    assert 4 * fp16 < bf16 < e4m3 / 4
    assert "power of two" in results["e4m3"].scaling


def test_inference_has_no_gradient_error():
    results = audit(loud().eval(), lambda model: model(torch.full((2, 4), 128.0)))
    assert (results["fp16"].verdict, results["fp16"].gradient_error) == ("needs_plan", None)
    assert "inference only" in repr(results)


def test_dropout_and_checkpointing_change_no_figure():
    model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.5), nn.Linear(32, 8))
    x = torch.randn(16, 8)
    plain = audit(model.eval(), lambda m: m(x).square().mean())
    other = audit(model.train(), lambda m: checkpoint(m, x, use_reentrant=False).square().mean())
    assert other.to_dict() == plain.to_dict()
    assert model[1].p == 0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("interrupted_call", [None, 5])
def test_the_model_is_left_as_it_was(dtype, interrupted_call):
    model, calls = SmallCNN().to(dtype), []
    set_precision(model, nn.Linear, torch.float32)
    next(model.parameters()).grad = gradient = torch.ones_like(next(model.parameters()))
    state, plan = copy.deepcopy(model.state_dict()), precision_plan(model)
    weights, random_state = list(model.parameters()), torch.get_rng_state()

    def loss_of(model):
        calls.append(1)
        if len(calls) == interrupted_call:
            raise KeyboardInterrupt
        return cross_entropy(model(IMAGES[:4].to(dtype)), LABELS[:4])

    if interrupted_call:
        with pytest.raises(KeyboardInterrupt):
            audit(model, loss_of)
    else:
        audit(model, loss_of)
    assert_identical(model.state_dict(), state)
    assert precision_plan(model) == plan
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
    assert weights[0].grad is gradient and gradient.eq(1).all()
    assert all(weight.grad is None for weight in weights[1:])
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_inference_mode_leaves_a_16_bit_model_able_to_train():
    model = gains(only=1).bfloat16()
    address = model.only.weight.data_ptr()
    with torch.inference_mode():
        assert audit(model, mean_at(1))["bf16"].gradient_error is None
    assert (model.only.weight.is_inference(), model.only.weight.data_ptr()) == (False, address)


def test_a_result_with_a_loss_in_it_counts_as_that_loss():
    whole = audit(loud(), lambda m: {"loss": mean_at(1)(m), "extra": torch.ones(3)})
    assert whole.to_dict() == audit(loud(), mean_at(1)).to_dict()


def test_fp8_says_how_much_it_simulates():
    x, reader = torch.randn(3, 4), nn.LSTM(4, 4)
    assert "No layer" in audit(reader, lambda m: m(x)[0], "e4m3")["e4m3"].scaling
    model = nn.Sequential(nn.Embedding(12, 4), nn.Linear(4, 4, bias=False))
    assert "25.0%" in audit(model, lambda m: m(torch.arange(12)), "e4m3")["e4m3"].scaling


def test_a_notebook_gets_tables_and_a_picture_with_names_as_text():
    results = audit(gains(**{"<b>": 1024}), mean_at(128))
    for shown in (results, results["fp16"]):
        html = shown._repr_html_()
        assert "<table" in html and "image/png" in html and "<b>" not in html


def test_bad_input_is_named():
    def with_autocast(model):
        with torch.autocast("cpu", torch.bfloat16):
            return mean_at(1)(model)

    model, sizes = loud(), iter(range(1, 100))
    for loss_of, options, message in [
        (mean_at(1), {"formats": ["fp61"]}, "not a known format"),
        (mean_at(1), {"formats": ["fp32"]}, "Use any of fp16"),
        (mean_at(1), {"margin": 0.5}, "margin"),
        (mean_at(1), {"batches": []}, "empty"),
        (mean_at(1), {"batches": {"x": IMAGES}}, "one batch"),
        (mean_at(1), {"batches": range(1000)}, "Give a few"),
        (torch.ones(()), {}, "Give a function"),
        (lambda m: mean_at(1)(m).item(), {}, "as tensors"),
        (lambda _: mean_at(1)(loud()), {}, "use its argument"),
        (lambda m: mean_at(next(sizes))(m), {}, "different results"),
        (with_autocast, {}, "autocast of its own"),
        (mean_at(math.nan), {}, "not finite in fp32"),
    ]:
        with pytest.raises((TypeError, ValueError, NonFiniteError), match=message):
            audit(model, loss_of, **options)
    with pytest.raises(ValueError, match="meta device"):
        audit(loud().to("meta"), mean_at(1))


@pytest.mark.slow
def test_the_command_finds_a_small_plan_for_t5_that_holds_on_other_text(t5, tmp_path):
    transformers = pytest.importorskip("transformers")
    plan, figures = tmp_path / "plan.json", tmp_path / "audit.json"
    options = ["--formats", "fp16", "--batches", "1", "--tokens", "16", "--inference"]
    arguments = ["audit", t5, *options, "--plan", str(plan), "--json", str(figures)]
    result = CliRunner().invoke(main, arguments)
    assert (result.exit_code, "needs_plan" in result.output) == (1, True), result.output
    assert 0 < json.loads(figures.read_bytes())["formats"]["fp16"]["planned_share"] < 0.05

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(t5)
    batch = transformers.AutoTokenizer.from_pretrained(t5)(
        "Translate English to German: Good day.", text_target="Guten Tag.", return_tensors="pt"
    )
    with ampcourse.emulate_gpu(), torch.autocast("cpu", torch.float16), torch.no_grad():
        assert model(**batch).loss.isnan()
        ampcourse.load_plan(model, plan)
        assert model(**batch).loss.isfinite()


def test_the_command_names_bad_input(t5, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "short.txt").write_text("Hello")
    (tmp_path / "wide.txt").write_text("Grüße", encoding="utf-16")
    for arguments, message in [
        ([str(tmp_path)], "Cannot load the model"),
        ([str(tmp_path / "missing")], "no folder"),
        ([t5, "--formats", "fp61"], "not a known format"),
        ([t5, "--text", str(tmp_path / "short.txt")], "fewer than 8 tokens"),
        ([t5, "--text", str(tmp_path / "wide.txt")], "not UTF-8"),
    ]:
        result = CliRunner().invoke(main, ["audit", *arguments])
        assert (result.exit_code, message in result.output) == (2, True), result.output


def test_a_common_offset_of_the_scores_does_not_hide_their_error():
    model, x = nn.Linear(32, 50), torch.randn(200, 32)
    plain = audit(model, lambda m: m(x), "bf16")["bf16"]
    assert plain.verdict == "safe" and plain.changed_answers < 0.05
    model.bias.data += 100
    shifted = audit(model, lambda m: m(x), "bf16")["bf16"]
    with ampcourse.emulate_gpu(), torch.autocast("cpu", torch.bfloat16):
        answers = model(x).argmax(-1)
    assert shifted.changed_answers == pytest.approx((answers != model(x).argmax(-1)).float().mean())
    assert shifted.verdict == "unsafe" and shifted.output_error > 0.2
    assert "of 200 answers" in shifted.reason


def test_the_verdict_covers_the_type_that_the_weights_are_stored_in():
    model, x = nn.Linear(64, 64).bfloat16(), torch.randn(8, 64)
    result = audit(model, lambda m: m(x).square().mean(), "bf16")["bf16"]
    assert (result.verdict, result.computes_safely) == ("unsafe", True)
    assert "dtype=torch.float32" in result.reason
    assert audit(model, lambda m: m(x), "bf16")["bf16"].verdict == "safe"
    fast = audit(model, lambda m: m(x).square().mean(), "bf16", learning_rate=0.01)["bf16"]
    assert fast.verdict == "safe"

    before, optimizer = model.weight.float().clone(), torch.optim.Adam(model.parameters(), 5e-5)
    model(x.bfloat16()).square().mean().backward()
    optimizer.step()
    arrived = (model.weight.float() - before).abs().mean().item() / 5e-5
    assert result.update_kept == pytest.approx(arrived, abs=0.03)


@pytest.mark.parametrize("types", [SIXTEEN_BITS, SIXTEEN_BITS[::-1]])
def test_weights_in_fp16_are_an_obstacle_wherever_they_stand(types):
    model = nn.Sequential(*(nn.Linear(8, 8, dtype=dtype) for dtype in types))
    obstacle = judge_storage(model, learning_rate=0.01).obstacle
    assert "stored in bfloat16 and float16" in obstacle and "GradScaler refuses" in obstacle


def test_batches_that_disagree_or_are_too_few_are_named():
    model, x = nn.Linear(16, 16, bias=False), torch.randn(64, 16)
    exact = model(x).detach()

    def loss_of(model, distance):
        return (model(x) - (exact + distance * x.flip(0))).square().mean()

    results = audit(model, loss_of, "bf16", batches=[1, 1e-3])
    first, second = results["bf16"].batch_errors
    assert first < 0.02 and second > 0.3 and "The batches disagree" in repr(results)
    assert "disagree" not in (alike := repr(audit(model, loss_of, "bf16", batches=[1, 2])))
    assert "too few" not in alike and "too few" in repr(audit(model, loss_of, "bf16", batches=[1]))


def test_a_qlora_model_is_audited_and_left_as_it_was():
    bnb, peft = pytest.importorskip("bitsandbytes"), pytest.importorskip("peft")
    base = nn.Sequential(bnb.nn.LinearNF4(64, 64, compute_dtype=torch.bfloat16)).to("cpu")
    base.is_loaded_in_4bit, x = True, torch.randn(8, 64)
    model = peft.get_peft_model(
        base, peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    )
    layer = base[0].base_layer
    bias = layer.bias.clone()
    results = audit(model, lambda m: m(x).square().mean())
    assert 0 < 4 * results["fp16"].output_error < results["bf16"].output_error < 0.02
    assert results["fp16"].verdict == "safe" and results["fp16"].gradient_error > 0
    assert layer.compute_dtype == torch.bfloat16 and torch.equal(layer.bias, bias)
