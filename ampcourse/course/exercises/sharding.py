"""Checks and hints for lesson 17. The functions named `_try_...` run on each rank."""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional as F

from ampcourse._containers import tensors_in
from ampcourse._torch_internals import TorchDispatchMode
from ampcourse.course.catalog import Exercise
from ampcourse.course.checking import (
    Answer,
    Checks,
    as_tensor,
    close,
    describe,
    expect,
    forbid,
    names_used,
    recording_saved_tensors,
    require,
)
from ampcourse.course.on_ranks import WORLD_SIZE, on_ranks

CHECKS = Checks()

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
_FSDP = ("fully_shard", "FullyShardedDataParallel", "distribute_tensor", "DTensor")
_WITH_PIECES = ("allgather_.", "reduce_scatter_.")


def _shards(matrix: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
    return F.pad(matrix, (0, 0, 0, -len(matrix) % count)).chunk(count)


@CHECKS.add(
    Exercise("take_shard", "Cut a shard", points=2, minutes=6),
    "A shard has math.ceil(rows / world_size) rows. Rank r's begin at r times that number.",
    "A slice shares the memory of the whole tensor, and .float() makes no copy of what is fp32 "
    "already.",
    "Make an fp32 tensor of zeros in the shard's shape, and copy the rank's rows into its top. "
    "There may be fewer of them than fit, or none.",
)
def take_shard(answer: Answer) -> None:
    forbid(answer, *_FSDP)
    for rows, count, dtype in (
        (6, 2, BF16),
        (6, 3, FP32),
        (7, 2, FP32),
        (5, 4, FP16),
        (3, 1, FP32),
        (7, 2, torch.float64),
    ):
        weight = torch.randn(rows, 4).to(dtype)
        for rank, right in enumerate(_shards(weight.to(FP32, copy=True), count)):
            shard = as_tensor(answer(weight, rank, count))
            situation = f"With {rows} rows on {count} ranks, the shard of rank {rank}"
            require(
                shard.dtype == FP32,
                f"The shard of a {dtype} weight is {shard.dtype}. It is the master copy, so it has "
                "to be fp32.",
            )
            require(
                shard.shape == right.shape,
                f"{situation} should have the shape {tuple(right.shape)}, not "
                f"{tuple(shard.shape)}. Every shard has {rows} / {count} rows, rounded up if that "
                "is not a whole number, and padding adds rows, not columns.",
            )
            own = range(rows)[rank * len(right) : (rank + 1) * len(right)]
            expect(
                shard,
                right,
                f"{situation} has the wrong values.",
                {"Take neighbouring rows, and do not deal them out in turn.": weight[rank::count]},
                f"It should hold exactly the weight's rows {list(own)}, and zeros in any row that "
                "is left below them.",
            )
            memory = shard.untyped_storage()
            require(
                memory.nbytes() == shard.nbytes and shard.data_ptr() != weight.data_ptr(),
                f"{situation} is a view, which keeps the whole matrix in memory. Copy the rows.",
            )
    try:
        follows = as_tensor(answer(torch.empty(7, 4, device="meta"), 1, 2)).is_meta
    except RuntimeError:  # Tensors on two devices have met.
        follows = False
    require(follows, "The check also tries a weight on another device. Make all on weight.device.")


class _Collectives(TorchDispatchMode):
    """Notes the types that are sent, and refuses unequal pieces, on which gloo would abort."""

    def __init__(self) -> None:
        super().__init__()
        self.types: set[torch.dtype] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            tensors = tensors_in(args)
            self.types.update(tensor.dtype for tensor in tensors)
            shapes = sorted({tuple(tensor.shape) for tensor in tensors})
            require(
                len(shapes) == 1 or not func.__name__.startswith(_WITH_PIECES),
                f"You give the collective tensors of the shapes {shapes}. All of them need the "
                "shape of one shard, with its padding.",
            )
        return func(*args, **(kwargs or {}))


def _try_gathering(answer: Answer, weight: torch.Tensor, dtype: torch.dtype) -> tuple[Any, ...]:
    """Run the answer's gather on this rank, and return what happened.

    The caller judges, since an error on a rank would make the next check start new ranks.
    """
    own = _shards(weight, WORLD_SIZE)[dist.get_rank()]
    shard = own.clone()
    with _Collectives() as sent:
        whole = answer(shard, len(weight), dtype)
    return whole, sent.types, shard.dtype == FP32 and close(shard, own)


def _cleanly_gathered(whole: Any, sent: set[torch.dtype], shard_is_intact: bool) -> torch.Tensor:
    require(sent, "The ranks never talked. Each needs the other's shard: use an all-gather.")
    require(
        FP32 not in sent,
        "The shards travelled in fp32, which is twice the bytes. Cast before you gather.",
    )
    require(
        shard_is_intact,
        "The shard itself was changed. It is the master copy, so send a rounded copy of it.",
    )
    return as_tensor(whole)


@CHECKS.add(
    Exercise("gather_weight", "A 16-bit gather", points=2, minutes=8),
    "There are four steps: cast the shard, gather, join the pieces, and cut off the padding.",
    "all_gather needs a list of dist.get_world_size() separate tensors, each like the one that you "
    "send. [tensor] * 2 would be the same tensor twice.",
)
def gather_weight(answer: Answer) -> None:
    forbid(answer, *_FSDP)
    require(
        not names_used(answer, "all_gather_object"),
        "all_gather_object pickles its argument, on the CPU. Send tensors, with dist.all_gather.",
    )
    for rows, dtype in ((6, BF16), (5, FP16)):
        weight = torch.randn(rows, 4)
        right = weight.to(dtype)
        for rank, observed in enumerate(on_ranks(_try_gathering, answer, weight, dtype)):
            whole = _cleanly_gathered(*observed)
            require(whole.dtype == dtype, f"The result should be {dtype}, but is {whole.dtype}.")
            require(
                whole.shape == right.shape,
                f"The weight has the shape {tuple(right.shape)}, and yours {tuple(whole.shape)}. "
                "Join the shards one below the other, and keep the first `rows` rows.",
            )
            mistakes = {
                f"Both halves are rank {sender}'s shard. Each piece needs a tensor of its own.": (
                    shard.repeat(WORLD_SIZE, 1)[:rows]
                )
                for sender, shard in enumerate(_shards(right, WORLD_SIZE))
            }
            for name, detour in (("bf16", BF16), ("fp16", FP16)):
                message = f"It was rounded to {name} on the way. Cast straight to `dtype`."
                mistakes[message] = weight.to(detour).to(dtype)
            otherwise = "Join the shards in the order of the ranks."
            expect(whole, right, f"The weight on rank {rank} is wrong.", mistakes, otherwise)


def _try_reducing(answer: Answer, gradients: torch.Tensor) -> Any:
    with _Collectives():
        return answer(gradients[dist.get_rank()].clone())


@CHECKS.add(
    Exercise("reduce_gradient", "An fp32 reduction", points=3, minutes=10),
    "Convert to fp32 first. A collective adds in the type of the tensors that it is given.",
    "Pad the gradient with rows of zeros until it divides evenly. Then .chunk(world_size) gives "
    "the pieces, and F.pad(matrix, (0, 0, 0, n)) is one way to add n rows.",
    "reduce_scatter takes an fp32 tensor of one piece's shape, and then the list of the pieces. "
    "It gives the sum, so divide afterwards.",
)
def reduce_gradient(answer: Answer) -> None:
    forbid(answer, *_FSDP)
    ordinary = torch.randn(WORLD_SIZE, 6, 4).to(BF16)
    uneven = torch.randn(WORLD_SIZE, 5, 4).to(BF16)
    # In fp16, the sum of the large ones overflows, and half of the smallest number rounds to zero.
    extreme = (40_000 + 20_000 * torch.rand(WORLD_SIZE, 4, 3)).to(FP16)
    extreme[..., 0] = 2.0**-24
    for gradients, otherwise in (
        (
            ordinary,
            "Each rank has to send all the pieces of its gradient, in the order of the ranks.",
        ),
        (uneven, "Pad as the weight was padded, with zeros at the very end."),
        (extreme, "fp16 has overflowed or underflowed. Convert to fp32 before you add or divide."),
    ):
        mean = gradients.float().mean(dim=0)
        for rank, result in enumerate(on_ranks(_try_reducing, answer, gradients)):
            right, rounded, own = (
                _shards(matrix, WORLD_SIZE)[rank]
                for matrix in (mean, mean.to(gradients.dtype), gradients[rank])
            )
            require(
                as_tensor(result).dtype == FP32,
                f"The result is {result.dtype}. The gradient of an fp32 shard has to be fp32.",
            )
            require(
                result.shape == right.shape,
                f"For a gradient of the shape {tuple(mean.shape)}, rank {rank} should get "
                f"{tuple(right.shape)}, not {tuple(result.shape)}: its own rows, padded as its "
                "shard is.",
            )
            mistakes = {
                "It is the sum over the ranks. Divide by their number.": right * WORLD_SIZE,
                "It was divided by the number of ranks twice.": right / WORLD_SIZE,
                "The sum was rounded to 16 bits. Convert to fp32 before the ranks add.": rounded,
                "It comes from this rank's batch alone. The ranks have to add theirs up.": own,
            }
            expect(result, right, f"The gradient on rank {rank} is wrong.", mistakes, otherwise)


class _Products(TorchDispatchMode):
    """Notes the types in which matrices are multiplied."""

    def __init__(self) -> None:
        super().__init__()
        self.types: set[torch.dtype] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in ("mm", "bmm", "addmm"):
            self.types.update(tensor.dtype for tensor in tensors_in(args))
        return func(*args, **(kwargs or {}))


class _TwoRanks:
    """The two collectives as rank 0 sees them. They note how they are called."""

    def __init__(self, dtype: torch.dtype) -> None:
        master = torch.randn(6, 12)
        self.shard = master[:3].clone().requires_grad_()
        self.weight = master.to(dtype)
        self.other_gradient = torch.randn(6, 12)
        self.gathers = 0
        self.reduced: list[torch.Tensor] = []

    def gather(self, shard: torch.Tensor) -> torch.Tensor:
        require(
            torch.is_tensor(shard) and close(shard.detach(), self.shard.detach()),
            f"Give gather the shard as it is. You gave it {describe(shard)}.",
        )
        self.gathers += 1
        return self.weight.clone()

    def reduce(self, gradient: torch.Tensor) -> torch.Tensor:
        require(
            as_tensor(gradient, "What reduce gets").shape == self.weight.shape,
            f"reduce needs the gradient of the whole weight, of the shape "
            f"{tuple(self.weight.shape)}. You gave it {describe(gradient)}.",
        )
        self.reduced.append(gradient)
        return self.own_part_of_mean(gradient)

    def own_part_of_mean(self, gradient: torch.Tensor) -> torch.Tensor:
        return ((gradient.float() + self.other_gradient) / 2)[:3]


@CHECKS.add(
    Exercise("ShardedLinear", "A sharded layer", points=4, minutes=16),
    "In forward: gather the weight, cast x to its type, and multiply. Save that x and the shard "
    "with ctx.save_for_backward, and keep the two functions as ctx.gather and ctx.reduce.",
    "backward starts by gathering the weight again. The table above has its two products.",
    "backward returns four things: the gradient of x, what reduce makes of the weight's gradient, "
    "and None twice.",
)
def sharded_linear(answer: Any) -> None:
    forbid(answer, *_FSDP)
    for dtype, input_dtype in ((BF16, BF16), (FP16, FP32)):
        ranks = _TwoRanks(dtype)
        x = torch.randn(8, 12).to(input_dtype).requires_grad_()
        output = _check_forward(answer, x, ranks)
        _check_backward(output, x, ranks)


def _check_forward(answer: Any, x: torch.Tensor, ranks: _TwoRanks) -> torch.Tensor:
    dtype = ranks.weight.dtype
    with recording_saved_tensors() as kept:
        output = as_tensor(answer.apply(x, ranks.shard, ranks.gather, ranks.reduce), "The output")
    require(
        output.dtype == dtype,
        f"The gathered weight is {dtype}, and your output {output.dtype}. Compute in the weight's "
        "type.",
    )
    _expect_product(output, x.detach().to(dtype), ranks.weight.T, "The output", "x @ weight.T")
    kept += tensors_in(vars(output.grad_fn))
    require(
        all(tensor.numel() != ranks.weight.numel() for tensor in kept),
        "You keep the whole weight for the backward pass. If every layer did, each rank would hold "
        "the whole model. Keep the shard, and gather again.",
    )
    require(
        all(tensor.dtype == dtype for tensor in kept if tensor.numel() == x.numel()),
        "You keep x in fp32 for the backward pass. Its 16-bit copy takes half the memory.",
    )
    require(
        all(t.numel() == x.numel() or t.data_ptr() == ranks.shard.data_ptr() for t in kept),
        "You keep an extra tensor for the backward pass. Keep only the 16-bit x and the shard "
        "itself, which unlike a copy costs no memory.",
    )
    return output


def _check_backward(output: torch.Tensor, x: torch.Tensor, ranks: _TwoRanks) -> None:
    dtype = ranks.weight.dtype
    arriving = torch.randn(output.shape).to(dtype)
    try:
        with _Products() as products:
            output.backward(arriving)
    except RuntimeError as error:
        require(
            "invalid gradient at index 1" not in str(error),
            "The second result of backward needs the shard's shape. Give the whole weight's "
            "gradient to reduce, and return what comes back.",
        )
        raise
    require(
        ranks.gathers == 2,
        f"Each pass should gather the weight once. You gathered it {ranks.gathers} times in all.",
    )
    require(
        len(ranks.reduced) == 1,
        f"backward should call reduce once, not {len(ranks.reduced)} times. Without it, a shard "
        "learns only from its own rank's batch.",
    )
    (whole,) = ranks.reduced
    require(
        whole.dtype == dtype,
        f"You give reduce a {whole.dtype} gradient. Multiply in {dtype}, and let reduce convert.",
    )
    require(
        products.types <= {dtype},
        f"A product of backward runs in fp32, which is slow on a GPU. Multiply in {dtype}.",
    )
    _expect_product(whole, arriving.T, x.detach().to(dtype), "What you give reduce", "g.T @ x")
    _expect_product(x.grad, arriving, ranks.weight, "The gradient of x", "g @ weight")
    right = ranks.own_part_of_mean(whole)
    expect(
        as_tensor(ranks.shard.grad, "The shard's gradient"),
        right,
        "The shard's gradient is wrong.",
        {
            "You round what reduce returns to 16 bits again. Leave it in fp32.": right.to(dtype),
            "reduce has taken the mean over the ranks already.": right / 2,
        },
        "Return what reduce gives you.",
    )


def _expect_product(actual: Any, a: torch.Tensor, b: torch.Tensor, what: str, rule: str) -> None:
    right = a.double() @ b.double()
    problem = f"{what} is wrong. It should be {rule}."
    expect(as_tensor(actual, what).detach(), right, problem, rtol=0.02, atol=0.02)
