RIGHT = {
    "update_running_stats": [
        """
def update_running_stats(mean, var, batch, momentum):
    rows = batch.float().transpose(0, 1).flatten(1)
    squares = ((rows - rows.mean(1, keepdim=True)) ** 2).sum(1)
    return mean.lerp_(rows.mean(1), momentum), var.lerp_(squares / (rows.shape[1] - 1), momentum)
"""
    ],
    "batchnorm_eval": [
        """
def batchnorm_eval(x, mean, var, weight, bias, eps):
    gain = weight * torch.rsqrt(var + eps)
    return (x.movedim(1, -1) * gain + (bias - mean * gain)).movedim(-1, 1).type_as(x)
"""
    ],
    "half_except_norms": [
        """
def half_except_norms(model):
    norms = [m for m in model.modules() if isinstance(m, BATCH_NORMS)]
    kept = [{key: value.clone() for key, value in m.state_dict().items()} for m in norms]
    model.half()
    for norm, state in zip(norms, kept):
        norm.float().load_state_dict(state)
    return model
"""
    ],
    "surviving_eps": [
        """
def surviving_eps(eps, dtype):
    info = torch.finfo(dtype)
    gap = 2.0 ** math.floor(math.log2(max(eps, info.tiny))) * info.eps
    return math.ceil(eps / gap) * gap
"""
    ],
}

WRONG = {
    "update_running_stats": [
        ("batch.float()", "batch", "computed in float16"),
        ("dim=(0, 2, 3)", "dim=(0, 2, 3), correction=0", "divides by n."),
        ("    return (", "    momentum = 1 - momentum\n    return (", "weight of the new batch"),
    ],
    "batchnorm_eval": [
        ("(var + eps)", "(var.half() + eps)", "became inf"),
        ("x.float() - mean", "x - mean.to(x)", "before the very end"),
        (".to(x.dtype)", "", "next layer needs"),
        ("view(-1, 1, 1)", "view(-1)", "line up with the width"),
    ],
    "half_except_norms": [
        ("continue", "module.half().float()\n            continue", "values changed"),
        (
            "isinstance(module, BATCH_NORMS)",
            "'Norm' in type(module).__name__",
            "LayerNorm is still",
        ),
        ("module, BATCH_NORMS", "module, nn.BatchNorm2d", "Every kind of BatchNorm"),
        ("if tensor.is_floating_point()", "if True", "not floating-point"),
        (", *module.buffers(recurse=False)", ",", "buffers have to be converted"),
    ],
    "surviving_eps": [
        ("value.item() < eps", "value.item() == 0", "less than eps"),
        ("value.item() < eps", "True", "only when rounding went down"),
        ("value.item()\n", "max(value.item(), torch.finfo(dtype).tiny)\n", "Subnormals go lower"),
    ],
}
