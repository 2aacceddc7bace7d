RIGHT = {
    "train_on_rank": [
        """
def train_on_rank(model, optimizer, scaler, batches):
    for batch in batches:
        x, y = (tensor.chunk(dist.get_world_size())[dist.get_rank()] for tensor in batch)
        model.zero_grad()
        with torch.autocast("cpu", torch.half):
            loss = F.cross_entropy(model(x), y) / dist.get_world_size()
        scaler.scale(loss).backward()
        for weight in model.parameters():
            dist.all_reduce(weight.grad)
        scaler.step(optimizer)
        scaler.update()
"""
    ],
    "accumulate_on_rank": [
        """
def accumulate_on_rank(model, scaler, micro_batches):
    def one(x, y):
        with torch.autocast("cpu", torch.half):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss / len(micro_batches)).backward()

    with model.no_sync():
        for batch in micro_batches[:-1]:
            one(*batch)
    one(*micro_batches[-1])
"""
    ],
    "should_skip": [
        """
def should_skip(loss):
    losses = [None] * dist.get_world_size()
    dist.all_gather_object(losses, loss.item())
    return not all(map(math.isfinite, losses))
"""
    ],
    "agreed_origin": [
        """
def agreed_origin(names, own_origin):
    votes = torch.tensor([float(name == own_origin) for name in names])
    dist.all_reduce(votes)
    return next((name for name, count in zip(names, votes) if count), None)
"""
    ],
}

WRONG = {
    "train_on_rank": [
        ("parallel(images", "model(images", "weights differ"),
        ("slice(dist.get_rank(), None, dist.get_world_size())", "slice(None)", "16 of the 32"),
        ("slice(dist.get_rank(),", "slice(0,", "different shares"),
    ],
    "accumulate_on_rank": [
        ("number == len(micro_batches)", "False", "never talked"),
        ("number == len(micro_batches)", "True", "talked 3 times"),
        (" / len(micro_batches)", "", "not averaged"),
    ],
    "should_skip": [
        ("dist.all_reduce(bad_ranks)", "pass", "ranks disagree"),
        ("~loss.isfinite()", "loss.isnan()", "inf counts too"),
        ("dist.all_reduce", "if bad_ranks: dist.all_reduce", "still waiting"),
    ],
    "agreed_origin": [
        ("ReduceOp.MIN", "ReduceOp.MAX", "earlier layer counts"),
        (
            "dist.all_reduce(position, op=dist.ReduceOp.MIN)",
            "dist.broadcast(position, 1)",
            "in `names`",
        ),
    ],
}
