RIGHT = {
    "kahan_add": [
        """
def kahan_add(weight, compensation, update):
    total = weight.float() + compensation + update
    return total.bfloat16(), (total - total.bfloat16()).bfloat16()
"""
    ],
    "stochastic_bf16": [
        """
def stochastic_bf16(x):
    near = x.bfloat16()
    far = torch.nextafter(near, torch.where(x > near, torch.inf, -torch.inf).bfloat16())
    return torch.where(torch.rand_like(x) < (x - near) / (far.float() - near), far, near)
"""
    ],
    "activation_bytes": [
        """
def activation_bytes(model, inputs):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t), lambda t: t):
        model(inputs)
    storages = {t.untyped_storage() for t in kept}
    return sum(s.nbytes() for s in storages - {w.untyped_storage() for w in model.parameters()})
"""
    ],
    "choose_recipe": [
        """
def choose_recipe(has_bf16, largest, update):
    if has_bf16:
        return torch.bfloat16, False, update < 2**-7
    if largest < 65504:
        return torch.half, True, update < 2**-10
    return torch.float, False, update < 2**-23
"""
    ],
}

WRONG = {
    "kahan_add": [
        ("owed - (new_weight - weight)", "(new_weight - weight) - owed", "wrong sign"),
        ("owed - (new_weight - weight)", "owed + weight - new_weight", "rounded away"),
        ("update + compensation", "update", "never moved"),
    ],
    "stochastic_bf16": [
        ("torch.randint_like(bits, 2**16)", "torch.randint(2**16, ())", "all rounded the same"),
        ("(jumped & ~0xFFFF)", "jumped", "round again"),
    ],
    "activation_bytes": [
        ("sizes[tensor.untyped_storage().data_ptr()]", "sizes[tensor.data_ptr()]", "Two slices"),
        (" if address not in own", "", "view of a weight"),
        ("tensor.untyped_storage().nbytes()", "tensor.numel()", "number of elements"),
    ],
    "choose_recipe": [
        ("dtype == torch.float16,", "dtype != torch.float32,", "only there"),
        ("torch.finfo(dtype).eps", "1e-3", "about the updates"),
    ],
}
