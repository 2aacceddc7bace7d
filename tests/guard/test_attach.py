import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ampcourse import Guard, NonFiniteError, TorchAMPModel, precision_plan, set_precision
from tests.doctor.overflowing import batch, loud_pair
from tests.precision.loops import assert_identical

pytestmark = pytest.mark.usefixtures("emulated")
HEALED = {"up": torch.float32, "down": torch.float32}


def count_calls(module):
    calls = []
    module.register_forward_hook(lambda *_: calls.append(1))
    return calls


def test_a_healed_call_equals_one_clean_call(device):
    model, x = TorchAMPModel(loud_pair().to(device)), batch(100).to(device)
    twin = copy.deepcopy(model)
    for name in HEALED:
        set_precision(twin, name, torch.float32)
    for each in (model, twin):
        torch.manual_seed(3)
        with Guard(each).attach():
            each(x).float().square().mean().backward()
    assert precision_plan(model) == HEALED
    assert_identical(model.state_dict(), twin.state_dict())
    assert_identical([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def test_it_ends_with_its_block_and_leaves_nothing_behind():
    model = loud_pair()
    before = set(vars(model))
    with Guard(model).attach():
        Guard(model).attach().remove()
    assert set(vars(model)) == before
    assert not TorchAMPModel(model)(batch(100)).isfinite().all()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_a_guard_of_its_own(duplicate):
    model = TorchAMPModel(loud_pair())
    Guard(model).attach()
    twin = duplicate(model)
    assert twin(batch(100)).isfinite().all()
    assert (precision_plan(model), precision_plan(twin)) == ({}, HEALED)


def test_it_still_guards_after_an_interrupt():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = TorchAMPModel(loud_pair())
    Guard(model).attach()
    with model.model.up.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(batch(1))
    assert model(batch(100)).isfinite().all()


def test_a_bad_batch_is_passed_on_with_one_warning_and_spoils_no_buffer(caplog):
    model = TorchAMPModel(loud_pair())
    before = copy.deepcopy(model.state_dict())
    Guard(model).attach()
    assert model(batch(math.nan)).isnan().all() and model(batch(math.nan)).isnan().all()
    assert len(caplog.messages) == 1 and "The input is not finite" in caplog.text
    assert_identical(model.state_dict(), before)


def test_broken_weights_raise():
    model = TorchAMPModel(loud_pair())
    model.model.up.weight.data[0, 0] = math.nan
    with Guard(model).attach(), pytest.raises(NonFiniteError, match=r"up.weight holds"):
        model(batch(1))


def test_masked_scores_are_learned_once_and_overflow_is_still_healed(caplog):
    class Masked(nn.Sequential):
        def forward(self, x):
            return super().forward(x).index_fill(1, torch.tensor([0]), -math.inf)

    model = TorchAMPModel(Masked(loud_pair()))
    Guard(model).attach()
    model(batch(1))
    calls = count_calls(model.model[0])
    model(batch(1))
    assert (len(calls), caplog.messages) == (1, [])
    assert model(batch(100))[:, 1:].isfinite().all()


def test_parts_that_the_loop_calls_directly_and_under_checkpointing():
    model = nn.ModuleDict({"net": loud_pair()})
    Guard(model).attach(model.net)
    with torch.autocast("cpu", torch.float16):
        output = checkpoint(model.net, batch(100).requires_grad_(), use_reentrant=True)
    output.float().mean().backward()
    assert list(precision_plan(model)) == ["net.up", "net.down"]
    assert model.net.head.weight.grad.isfinite().all()


def test_a_compiled_model():
    model = loud_pair()
    Guard(model).attach()
    with torch.autocast("cpu", torch.float16):
        assert torch.compile(model, backend="eager")(batch(100)).isfinite().all()
    assert precision_plan(model) == HEALED


@pytest.fixture(scope="module")
def translator(t5):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    text = "Translate English to German: The house is wonderful."
    inputs = AutoTokenizer.from_pretrained(t5)(text, return_tensors="pt")
    return AutoModelForSeq2SeqLM.from_pretrained(t5), inputs


@pytest.mark.parametrize("wrapped", [False, True], ids=["greedy", "sampled with peft"])
@pytest.mark.slow
def test_generate_is_healed(translator, wrapped):
    from peft import LoraConfig, get_peft_model

    model, inputs = copy.deepcopy(translator)
    options = {"max_new_tokens": 3, **inputs}
    right = model.generate(**options)
    if wrapped:
        model = get_peft_model(model, LoraConfig(task_type="SEQ_2_SEQ_LM")).eval()
        options |= {"do_sample": True, "top_k": 1}
    with torch.autocast("cpu", torch.float16):
        assert wrapped or not torch.equal(model.generate(**options), right)
        with Guard(model).attach():
            assert torch.equal(model.generate(**options), right)
    assert 1 <= len(precision_plan(model)) <= 4


def test_a_call_with_a_cache_is_not_repeated(translator):
    from transformers import DynamicCache, EncoderDecoderCache

    model, inputs = translator
    cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
    with (
        torch.autocast("cpu", torch.float16),
        Guard(model).attach(),
        pytest.raises(NonFiniteError, match="given past_key_values cannot be made again"),
    ):
        model(**inputs, decoder_input_ids=torch.tensor([[0]]), past_key_values=cache)
    assert cache.get_seq_length() == 1
