"""Tensors in two places: what a GPU refuses, and what it lets pass."""

import pickle
import re
from contextlib import nullcontext
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing._internal.two_tensor import TwoTensor

pytestmark = pytest.mark.filterwarnings(
    "ignore:To copy", "ignore:Full backward hook", "ignore:Sparse invariant"
)
TWO_DEVICES = "found at least two devices, cuda:0 and cpu!"


def there(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def here(*shape, **options):
    return torch.ones(shape, **options)


def assigned(tensor, index, value):
    tensor[index] = value
    return tensor


def step_with_state_left_behind():
    layer = nn.Linear(2, 1)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(here(2)).backward()
    optimizer.step()
    layer.cuda()
    optimizer.step()


REFUSED = {
    "sum": (lambda: there(2) + here(2), TWO_DEVICES),
    "one element is no number": (lambda: here(1) * there(2), TWO_DEVICES),
    "a number on the device": (lambda: here(2) * there(), TWO_DEVICES),
    "written number": (lambda: here().add_(there()), TWO_DEVICES),
    "batch": (lambda: nn.Linear(2, 2).cuda()(here(3, 2)), "got mat1 is on cpu, different from"),
    "layer": (lambda: nn.Linear(2, 2)(there(3, 2)), "got mat1 is on cuda:0, different from"),
    "labels": (lambda: F.cross_entropy(there(2, 3), here(2).long()), "got target is on cpu"),
    "tokens": (lambda: nn.Embedding(2, 2).cuda()(here(2).long()), "on the same device"),
    "mask": (lambda: there(2).masked_fill(here(2).bool(), 0), "got mask on cpu and self on"),
    "mask of one": (lambda: there(2).masked_fill(here().bool(), 0), "got mask on cpu and self on"),
    "filling": (lambda: here(2).masked_fill(here(2).bool(), there()), "inputs to be on same"),
    "list": (lambda: torch.cat([there(2), here(2)]), "on the same device"),
    "stacked numbers": (lambda: torch.stack([there(), here()]), "on the same device"),
    "out": (lambda: torch.neg(there(2), out=here(2)), TWO_DEVICES),
    "images": (
        lambda: nn.Conv2d(1, 1, 1).cuda()(here(1, 1, 2, 2)),
        r"Input type \(torch.\w+Tensor\) and weight type \(torch.cuda.\w+Tensor\)",
    ),
    "indices": (lambda: here(2)[there(2).long()], r"the indexed tensor \(cpu\)"),
    "values": (lambda: assigned(there(2), there(2).bool(), here(2)), "on the same device"),
    "steps": (lambda: nn.GRU(2, 2).cuda()(here(3, 2)), "Input and parameter tensors are not at"),
    "state": (lambda: nn.GRU(2, 2).cuda()(there(3, 2), here(1, 2)), "Input and hidden tensors"),
    "lengths": (
        lambda: nn.utils.rnn.pack_padded_sequence(there(1, 2, 2), there(2).long()),
        "1D CPU int64 tensor, but got 1D cuda:0 Long tensor",
    ),
    "generator": (
        lambda: torch.rand(2, device="cuda", generator=torch.Generator()),
        "Expected a 'cuda' device type for generator but found 'cpu'",
    ),
    "its generator": (
        lambda: here(2).normal_(generator=torch.Generator("cuda")),
        "Expected a 'cpu' device type for generator but found 'cuda'",
    ),
    "pinning": (lambda: there(2).pin_memory(), "cannot pin 'torch.cuda.FloatTensor'"),
}
ALLOWED = {
    "number": lambda: here() * there(2),
    "numbers to choose from": lambda: torch.where(there(2).bool(), here(), 0 * here()),
    "indices": lambda: there(3)[here(2).long()],
    "mask": lambda: there(2)[here(2).bool()],
    "filling": lambda: (0 * there(2)).masked_fill(there(2).bool(), here()),
    "one index": lambda: here(3, 2)[there().long()].cuda(),
    "written through indices": lambda: assigned(0 * there(2), torch.arange(2), there(2)),
    "written number": lambda: assigned(0 * there(2), there(2).bool(), here()),
    "written slice": lambda: assigned(0 * there(2), slice(None), here(2)),
    "collected": lambda: assigned(here(2), 0, there()).cuda(),
    "copy": lambda: (0 * there(2)).copy_(here(2)),
    "shape": lambda: there(1).expand_as(here(2)),
    "size": lambda: there(1).repeat(2 * here().long()),
    "split": lambda: there(3).tensor_split(here(1).long())[1],
    "lists": lambda: torch._foreach_mul([here(2), there(2)], [here(2), there(2)])[1],
    "ctc": lambda: (
        there(2) + F.ctc_loss(0 * there(1, 1, 2), *(here(*s).long() for s in ([1, 1], [1], [1])))
    ),
    "probabilities": lambda: (0 * there(2)).bernoulli_(here(2)),
    "sparse": lambda: torch.sparse_coo_tensor(torch.arange(2)[None], there(2)).to_dense(),
    "jagged": lambda: torch.nested.nested_tensor(
        [there(1), there(1)], layout=torch.jagged
    ).values(),
    "wrapper's inside": lambda: (TwoTensor(there(2), there(2)) * 1).b * there(2),
}


def outcome(call, mode):
    try:
        with mode():
            result = call()
    except RuntimeError as error:
        return str(error)
    return f"{result.tolist()} on {result.device}" if torch.is_tensor(result) else "no error"


@pytest.mark.parametrize(
    "mode", [nullcontext, torch.inference_mode, lambda: torch.autocast("cuda")]
)
def test_refused_mixes(mode, gpu):
    found = {name: outcome(call, mode) for name, (call, _) in REFUSED.items()}
    assert {name: got for name, got in found.items() if not re.search(REFUSED[name][1], got)} == {}


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_allowed_mixes(mode, gpu):
    found = {name: outcome(call, mode) for name, call in ALLOWED.items()}
    assert found == dict.fromkeys(ALLOWED, "[1.0, 1.0] on cuda:0")


def test_an_optimizer_whose_state_stayed_behind(gpu):
    with pytest.raises(RuntimeError, match=TWO_DEVICES):
        step_with_state_left_behind()


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, np.asarray])
def test_numpy_needs_the_cpu(convert, gpu):
    tensor = there(2)
    with pytest.raises(TypeError, match="can't convert cuda:0 device type tensor to numpy"):
        convert(tensor)
    tensor.numpy(force=True)[:] = 0
    assert convert(tensor.cpu()).tolist() == [1, 1]


@pytest.mark.parametrize(
    "use",
    [
        lambda n: here(2).to(n),
        lambda n: torch.ones(2, device=f"cuda:{n}"),
        lambda n: torch.cuda.set_device(n),
    ],
)
def test_a_gpu_that_is_not_there(use, gpu):
    missing = torch.device(torch.cuda.device_count())
    with pytest.raises(torch.AcceleratorError, match="invalid device ordinal"):
        use(missing.index)


def test_two_gpus_do_not_mix(stand_in, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="cuda:0 and cuda:1!"):
        there(2) + there(2).to(1)


def test_each_autocast_keeps_to_its_own_tensors(gpu):
    def types():
        return [(x @ x).dtype for x in (here(2, 2), there(2, 2))]

    with torch.autocast("cuda"):
        assert types() == [torch.float32, torch.float16]
        with torch.autocast("cpu", torch.bfloat16):
            assert types() == types() == [torch.bfloat16, torch.float16]


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize(
    "hook", ["tensor", "register_full_backward_hook", "register_backward_hook"]
)
def test_gradients_that_a_hook_keeps_are_on_the_device(hook, gpu):
    layer, kept = nn.Tanh(), []
    if hook != "tensor":
        getattr(layer, hook)(lambda _, __, outputs: kept.append(outputs[0]))
    activations = layer(there(2, requires_grad=True))
    if hook == "tensor":
        activations.register_hook(kept.append)
    (3 * activations).sum().backward()
    assert (kept[0] * there(2)).tolist() == [3, 3]


def test_what_a_hook_takes_to_the_cpu_stays_there(gpu):
    weight, total = there(2, requires_grad=True), torch.zeros(2)
    kept = []
    weight.register_hook(lambda gradient: kept.append(total + gradient.cpu().abs()))
    (-2 * weight).sum().backward()
    assert kept[0].numpy().tolist() == [2, 2]


def test_a_gradient_is_where_its_tensor_is(gpu):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 2 * x)
        backward = staticmethod(lambda _, gradient: 2 * gradient)

    first, second = here(2, requires_grad=True), there(2, requires_grad=True)
    loss = (Doubled.apply(first).cuda() + second).sum()
    found = torch.autograd.grad(loss, [first, second], retain_graph=True)
    loss.backward()
    for gradients in (found, (first.grad, second.grad)):
        assert [gradient.device.type for gradient in gradients] == ["cpu", "cuda"]


def test_a_model_in_two_places_can_be_clipped_and_updated(gpu):
    first, second = nn.Parameter(here(1)), nn.Parameter(there(1))
    (3 * first.cuda() + 4 * second).backward()
    norm = nn.utils.clip_grad_norm_([second, first], 1, foreach=True)
    torch.optim.SGD([first, second], 1, foreach=True).step()
    assert norm.is_cuda and [norm.item(), first.item(), second.item()] == pytest.approx(
        [5, 0.4, 0.2], abs=1e-5
    )


def test_a_tensor_for_another_process_keeps_its_place(stand_in):
    sent = bytes(ForkingPickler.dumps([there(2), here(2)]))
    assert [tensor.device.type for tensor in pickle.loads(sent)] == ["cuda", "cpu"]
