import copy
import json
import pickle
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampcourse
from ampcourse import amp, load_plan, precision_plan, precision_table, save_plan, set_precision
from tests.precision.loops import assert_identical

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


class Attention(nn.Module):
    """A module whose own code multiplies two layers' results, and uses a third layer's weight."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.tied = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        return (self.q(x) @ self.k(x).mT).softmax(-1) @ nn.functional.linear(x, self.tied.weight)


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU())
        self.blocks = nn.ModuleList(
            [Attention(), nn.TransformerEncoderLayer(8, 2, 8, 0, batch_first=True)]
        )
        self.reader, self.head = nn.GRU(8, 8, batch_first=True), nn.Linear(8, 2)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(self.reader(x)[0])


SETTABLE = [name for name, _ in Zoo().named_modules() if not name.endswith(("tied", "out_proj"))]
HOSTS = {
    "fp32": lambda model: (model, FP32),
    "autocast": lambda model: (ampcourse.TorchAMPModel(model), FP32),
    "O1": lambda model: (amp.initialize(model), FP32),
    "O2": lambda model: (amp.initialize(model, opt_level="O2"), FP32),
    "half": lambda model: (model.half(), FP16),
    "half, float norms": lambda model: (ampcourse.half_with_float_norms(model), FP16),
}


@given(
    st.sampled_from(sorted(HOSTS)),
    st.dictionaries(
        st.sampled_from(SETTABLE), st.sampled_from([FP16, BF16, FP32]), min_size=1, max_size=4
    ),
    st.booleans(),
)
def test_any_plan_runs_on_any_host_and_can_be_undone(host, plan, training):
    torch.manual_seed(0)
    plain, x = Zoo().train(training), torch.randn(3, 4, 8)
    exact = copy.deepcopy(plain)(x)
    model, input_type = HOSTS[host](plain)
    x, weights = x.to(input_type), list(model.parameters())
    types = {name: tensor.dtype for name, tensor in model.state_dict().items()}
    with ampcourse.emulate_gpu(), torch.set_grad_enabled(training):
        before = model(x)
        for name, dtype in plan.items():
            set_precision(model, name, dtype)
        assert precision_plan(model) == plan
        output = model(x)
        torch.testing.assert_close(output.float(), exact, atol=0.05, rtol=0)
        if training:
            output.float().sum().backward()
            assert plain.stem[0].weight.grad.dtype == plain.stem[0].weight.dtype
        assert all(now is then for now, then in zip(model.parameters(), weights, strict=True))
        assert {name: tensor.dtype for name, tensor in model.state_dict().items()} == types
        for name in plan:
            set_precision(model, name, None)
        assert_identical(model(x), before)


def chain():
    return nn.Sequential(
        nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), nn.Linear(2, 2)
    )


@pytest.mark.parametrize("host", ["autocast", "O1", "O2", "half"])
def test_the_table_shows_a_wide_output_a_childs_setting_and_the_next_layers_cast(
    host, device, emulated
):
    model, input_type = HOSTS[host](chain().to(device))
    set_precision(model, "1", FP32)
    set_precision(model, "1.0", "bf16")
    table = precision_table(model, torch.ones(1, 2, dtype=input_type, device=device))
    assert [
        (row.input, row.compute, row.output) for row in map(table.get, ("1.0", "1.1", "2"))
    ] == [
        ([FP32], [BF16], [BF16]),
        ([BF16], [FP32], [FP32]),
        ([FP32], [FP16], [FP16]),
    ]
    assert str(table).splitlines()[3].split() == [
        "1.0",
        "Linear",
        "bfloat16",
        "float32",
        "bfloat16",
        "bfloat16",
    ]


def test_a_promoted_half_layer_has_fp32s_range_and_keeps_its_statistics(emulated):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.BatchNorm1d(1)).half()
    nn.init.constant_(model[0].weight, 1000)
    set_precision(model, nn.Linear, FP32)
    assert model[0](torch.full((1, 1), 1000).half()) == 1e6
    set_precision(model, "*", FP32)
    model(torch.tensor([[0.0], [0.25]]).half())
    assert_identical(model[1].running_mean, torch.tensor([12.5]).half())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("half", [False, True])
def test_activation_checkpointing_inside_a_promoted_parent(half, reentrant, emulated):
    class Block(nn.Sequential):
        saves_memory = False

        def forward(self, x):
            for layer in self:
                x = checkpoint(layer, x, use_reentrant=reentrant) if self.saves_memory else layer(x)
            return x

    gradients = []
    for saves_memory in (False, True):
        torch.manual_seed(0)
        model = Block(Block(Attention(), nn.Linear(8, 8)), Attention()).to(FP16 if half else FP32)
        Block.saves_memory = saves_memory
        for name, dtype in {"0": FP32, "0.0.q": BF16, "1.k": FP32}.items():
            set_precision(model, name, dtype)
        x = torch.randn(3, 8, dtype=FP16 if half else FP32, requires_grad=True)
        with nullcontext() if half else torch.autocast("cpu", FP16):
            output = model(x)
        output.float().sum().backward()
        gradients.append([weight.grad for weight in model.parameters()])
    # The reentrant form adds a tensor's 16-bit gradients in another order.
    torch.testing.assert_close(*gradients, rtol=0, atol=0.01 if reentrant else 0)


@pytest.mark.parametrize("host", ["autocast", "O2", "half"])
def test_a_compiled_model_follows_a_switch_between_steps(host, emulated):
    torch.compiler.reset()
    model, input_type = HOSTS[host](nn.Sequential(nn.Linear(8, 8), Attention(), nn.Linear(8, 8)))
    compiled, x = torch.compile(model, backend="aot_eager"), torch.randn(3, 8).to(input_type)
    outputs = []
    for dtype in (None, FP32, BF16, None):
        set_precision(compiled, "1.q", dtype)
        set_precision(compiled, "2", dtype)
        outputs.append(compiled(x))
        outputs[-1].float().sum().backward()
        assert_identical(outputs[-1], model(x))
    assert not torch.equal(outputs[0], outputs[1])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_a_plan_of_its_own(duplicate, emulated):
    model, x = Zoo().half(), torch.randn(3, 4, 8).half()
    set_precision(model, "reader", FP32)
    set_precision(model, "head", FP32)
    expected, twin = model(x), duplicate(model)
    set_precision(model, "head", None)
    nn.init.zeros_(model.head.weight)
    assert_identical(twin(x), expected)
    assert precision_plan(twin) == {"reader": FP32, "head": FP32}


def test_nested_arguments_and_a_registered_container():
    class Sparse:
        def __init__(self, features, indices):
            self.features, self.indices = features, indices

        def replace_feature(self, features):
            return Sparse(features, self.indices)

    class Types(nn.Module):
        def forward(self, sparse, *, extra):
            return [t.dtype for t in (sparse.features, sparse.indices, *extra["pair"])]

    ampcourse.register_container(Sparse, lambda x, cast: x.replace_feature(cast(x.features)))
    model, half, whole = Types(), torch.ones(1).half(), torch.arange(1)
    set_precision(model, "", FP32)
    assert model(Sparse(half, whole), extra={"pair": (half, whole)}) == [FP32, torch.int64] * 2


@pytest.mark.parametrize(
    ("pattern", "dtype", "words"),
    [
        ("blocks.*.lienar1", FP32, "nearest names are: blocks.1.linear1"),
        ("linear2", FP32, "nearest names are: blocks.1.linear2"),
        (nn.Conv3d, FP32, "no Conv3d. Its classes are: Attention"),
        ("*.out_proj", FP32, 'never called.*Set "blocks.1.self_attn" instead'),
        ("blocks.0.tied", FP32, 'never called.*Set "blocks.0" instead'),
        ("head", torch.int8, "Use float16 or bfloat16 or float32"),
    ],
)
def test_a_setting_that_would_do_nothing_is_an_error(pattern, dtype, words):
    model = Zoo()
    with pytest.raises(ValueError, match=words):
        set_precision(model, pattern, dtype)
    assert precision_plan(model) == {}


def test_a_class_leaves_out_what_is_never_called_and_says_so():
    with pytest.warns(UserWarning, match="2 of the matches are left out"):
        names = set_precision(Zoo(), nn.Linear, FP32)
    assert names == ["blocks.0.q", "blocks.0.k", "blocks.1.linear1", "blocks.1.linear2", "head"]


def test_a_name_with_a_slash_at_its_end_is_a_folder(tmp_path):
    save_plan(chain(), f"{tmp_path}/adapter/")
    assert (tmp_path / "adapter" / "precision_plan.json").is_file()


def test_plans_are_saved_as_versioned_json(tmp_path):
    model, other, path = chain(), chain(), tmp_path / "plan.json"
    set_precision(model, "1.*", BF16)
    set_precision(other, "0", FP32)
    save_plan(ampcourse.TorchAMPModel(model), path)
    assert json.loads(path.read_text()) == {
        "format_version": 1,
        "modules": {"1.0": "bfloat16", "1.1": "bfloat16"},
    }
    load_plan(other, path)
    for text, words in {
        "{": "Expecting",
        "[]": "save_plan did not write it",
        '{"format_version": 2}': "Upgrade",
        '{"format_version": 1, "modules": {"0": "fp32", "1.7": "fp32"}}': 'no module "1.7"',
        '{"format_version": 1, "modules": {"0": "int8"}}': 'The type of "0"',
    }.items():
        path.write_text(text)
        with pytest.raises(ValueError, match=rf"plan\.json.*{words}"):
            load_plan(other, path)
    assert precision_plan(other) == precision_plan(model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_a_parents_own_code_in_a_half_model(reentrant, emulated):
    class Saving(Attention):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    gradients = []
    for build in (Attention, Saving):
        torch.manual_seed(0)
        model = build().half()
        set_precision(model, "q", FP32)
        model(torch.randn(3, 8, dtype=FP16, requires_grad=True)).sum().backward()
        gradients.append(model.k.weight.grad)
    assert_identical(*gradients)
    with pytest.raises(RuntimeError, match="dtype"):  # Nothing stays switched on.
        torch.eye(2) @ torch.eye(2).half()


def test_a_promoted_result_is_scattered_and_a_sparse_table_is_promoted(emulated):
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.expert = nn.Embedding(5, 2, sparse=True), nn.Linear(2, 2)

        def forward(self, rows):
            total = torch.zeros(5, 2, dtype=FP16)
            total[rows] = result = self.expert(self.table(rows))
            return total.index_add(0, rows, result)

    model = Routed().half()
    set_precision(model, "*", FP32)
    output = model(torch.tensor([1, 3]))
    output.sum().backward()
    assert (output.dtype, model.table.weight.grad.is_sparse) == (FP32, True)


def test_a_part_that_no_setting_can_reach_runs_without_the_slow_mode(emulated):
    class Part(nn.Sequential):
        def forward(self, x):
            modes.append(len(torch.overrides._get_current_function_mode_stack()))
            return super().forward(x)

    modes, model = [], nn.Sequential(Part(Part(nn.Linear(2, 2))), nn.Linear(2, 2), Part(nn.ReLU()))
    set_precision(model, "1", FP32)
    with torch.autocast("cpu", FP16):
        assert model(torch.ones(2, dtype=FP16)).dtype == FP32
    assert modes == [0, 0, 1]
