"""What people do to an optimizer in mid-run has the effect that it has on a plain one in fp32."""

import gc
import weakref
from collections import defaultdict
from functools import partial

import pytest
import torch
from torch import nn

from ampcourse import KahanUpdates, MasterWeights, StochasticUpdates, TorchAMPOptimizer, amp

pytestmark = pytest.mark.usefixtures("emulated")
BF16, HALF = torch.bfloat16, torch.float16
WAYS = {
    "masters": (MasterWeights, BF16),
    "masters-fp16": (partial(MasterWeights, loss_scale=8), HALF),
    "kahan": (KahanUpdates, BF16),
    "kahan-lean": (partial(KahanUpdates, state_dtype=BF16), BF16),
    "kahan-fp16": (partial(KahanUpdates, loss_scale=8), HALF),
    "stochastic": (StochasticUpdates, BF16),
    "stochastic-lean-fp16": (partial(StochasticUpdates, loss_scale=8, state_dtype=BF16), HALF),
    "loss-scale-alone": (partial(TorchAMPOptimizer, init_scale=8), torch.float32),
}
EDITS = []


class Run:
    """Two weights that Adam moves by about 0.01 a step."""

    def __init__(self, wrap, dtype):
        self.dtype = dtype
        self.weights = [self.new_weight(), self.new_weight()]
        self.plain = torch.optim.Adam(self.weights, 0.01)
        self.optimizer = wrap(self.plain)

    def new_weight(self):
        return nn.Parameter(torch.zeros(400, dtype=self.dtype))

    def step(self, weights, slope=1.0, set_to_none=True):
        loss = sum(weight.float().sum() for weight in weights) * slope
        getattr(self.optimizer, "backward", torch.Tensor.backward)(loss)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=set_to_none)

    def train(self, **options):
        for _ in range(4):
            self.step(self.weights, **options)


@EDITS.append
def zero_gradients_let_an_idle_weight_roll_on(run):
    run.train(set_to_none=False)
    for set_to_none in (False, False, True, False, False):
        run.step(run.weights[:1], set_to_none=set_to_none)


@EDITS.append
def the_state_is_reset_through_setstate(run):
    run.optimizer.__setstate__({"state": defaultdict(dict)})


@EDITS.append
def the_moments_are_replaced_in_the_weights_type(run):
    for weight in run.weights:
        for key in ("exp_avg", "exp_avg_sq"):
            run.optimizer.state[weight][key] = torch.zeros_like(weight)


@EDITS.append
def a_weight_is_pruned_into_a_new_one(run):
    old, state = run.weights[0], run.optimizer.state
    new = run.weights[0] = run.optimizer.param_groups[0]["params"][0] = nn.Parameter(old[:300])
    state[new] = {key: v[:300] if v.dim() else v for key, v in state.pop(old).items()}


@EDITS.append
def a_weight_is_resized(run):
    weight = run.weights[0]
    weight.data = torch.cat([weight.data, weight.data])
    del run.optimizer.state[weight]


@EDITS.append
def a_weight_is_appended_to_a_group(run):
    run.weights.append(run.new_weight())
    run.optimizer.param_groups[0]["params"].append(run.weights[-1])


@EDITS.append
def a_group_is_added_to_the_inner_optimizer(run):
    run.weights.append(run.new_weight())
    run.plain.add_param_group({"params": run.weights[-1:], "lr": 0.02})


@EDITS.append
def a_tied_weight_is_listed_twice(run):
    run.optimizer.param_groups[0]["params"].append(run.weights[0])


def means_after(edit, wrap=lambda plain: plain, dtype=torch.float32, saves=False):
    run = Run(wrap, dtype)
    run.train()
    edit(run)
    if saves:
        run.optimizer.load_state_dict(run.optimizer.state_dict())
    run.train(slope=-1.0)
    return [weight.float().mean().item() for weight in run.weights]


@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("edit", EDITS, ids=lambda edit: edit.__name__)
def test_the_weights_end_where_plain_fp32_ones_do(edit, way, saves):
    assert means_after(edit, *WAYS[way], saves) == pytest.approx(means_after(edit), abs=1e-3)


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("whole_loop", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_compiling_the_step_changes_nothing(whole_loop, way):
    def compile_step(run):
        torch.compiler.reset()
        owner = run if whole_loop else run.optimizer
        owner.step = torch.compile(owner.step, backend="aot_eager")

    expected = means_after(lambda run: None)
    assert means_after(compile_step, *WAYS[way]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("size", [2, 4000])
@pytest.mark.parametrize("wrapper", [KahanUpdates, StochasticUpdates])
def test_moments_of_the_old_size_are_refused_and_nothing_is_lost(wrapper, size):
    run = Run(wrapper, BF16)
    run.train()
    resized, other = run.weights
    resized.data, before = torch.zeros(size, dtype=BF16), other.clone()
    with pytest.raises(ValueError, match=rf"shape \({size},\).*exp_avg.*\(400,\)"):
        run.step(run.weights)
    assert torch.equal(other, before)
    del run.optimizer.state[resized]
    run.optimizer.step()
    assert [w.float().mean().item() for w in run.weights] == pytest.approx([-0.01, -0.05], abs=1e-3)


@pytest.mark.parametrize("wrapper", [MasterWeights, KahanUpdates])
def test_nothing_is_kept_of_a_weight_that_has_left(wrapper):
    run = Run(wrapper, BF16)
    run.train()
    gone = weakref.ref(run.weights.pop())
    del run.optimizer.state[run.optimizer.param_groups[0]["params"].pop()]
    run.train()
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize("make", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("way", ["masters", "kahan", "O2"])
def test_weights_that_take_turns_in_the_group_keep_their_small_updates(way, make):
    model = nn.ParameterList([torch.ones(4), torch.ones(4)])
    optimizer = make(model.parameters(), 1e-4)
    if way == "O2":
        model, optimizer = amp.initialize(model, optimizer, opt_level="O2", loss_scale=8)
    else:
        optimizer = WAYS[way][0](optimizer)
        model.half()
    stepped = list(optimizer.param_groups[0]["params"])
    for turn in [0, 1] * 50:
        optimizer.param_groups[0]["params"] = [stepped[turn]]
        optimizer.backward(model[turn].float().sum())
        optimizer.step()
        optimizer.zero_grad()
    assert [weight[0].item() for weight in model] == pytest.approx([0.995] * 2, abs=3e-4)


def test_apexs_masters_follow_a_weight_that_is_appended_or_resized():
    model = nn.Linear(2, 2)
    plain = torch.optim.SGD([model.bias], 1e-4)
    model, optimizer = amp.initialize(model, plain, opt_level="O2", loss_scale=8)
    nn.init.ones_(model.weight)
    optimizer.param_groups[0]["params"].append(model.weight)
    for _ in range(20):
        optimizer.zero_grad()
        with amp.scale_loss(model(torch.ones(2)).sum(), optimizer) as scaled:
            scaled.backward()
        optimizer.step()
    assert (model.weight == torch.tensor(1 - 20e-4).half()).all()
    model.bias.data = torch.ones(3, dtype=HALF)
    optimizer.step()
    masters = [(master.dtype, master.shape) for master in amp.master_params(optimizer)]
    assert masters == [(torch.float32, (3,)), (torch.float32, (2, 2))]
