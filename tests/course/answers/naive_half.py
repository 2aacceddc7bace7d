RIGHT = {
    "model_bytes": [
        """
def model_bytes(model):
    return sum({t.data_ptr(): t.nbytes for t in model.state_dict().values()}.values())
"""
    ],
    "average_loss": [
        """
def average_loss(model, batches):
    each = [F.cross_entropy(model(x).float(), y, reduction="none") for x, y in batches]
    return torch.cat(each).mean().item()
"""
    ],
    "first_nonfinite": [
        """
def first_nonfinite(timeline):
    return next((name for name, t in timeline if t.isnan().any() or t.isinf().any()), None)
"""
    ],
    "adam_update": [
        """
def adam_update(grad, m, v, step, lr, eps):
    m.lerp_(grad, 0.1)
    v.mul_(0.999).addcmul_(grad, grad, value=0.001)
    return m / (v.sqrt() / (1 - 0.999**step) ** 0.5 + eps) * (lr / (1 - 0.9**step)), m, v
"""
    ],
    "half_safe_optimizer": ["half_safe_optimizer = lambda weights: torch.optim.SGD(weights, 0.01)"],
}

WRONG = {
    "model_bytes": [
        (", *model.buffers()", "", "buffers are missing"),
        (
            "in stored",
            "in stored if tensor.requires_grad or not isinstance(tensor, nn.Parameter)",
            "frozen",
        ),
        ("tensor.element_size()", "4", "Not every element takes 4"),
        ("[*model.parameters(), *model.buffers()]", "model.state_dict().values()", "twice"),
    ],
    "average_loss": [
        (" * len(labels)", "", "divided twice"),
        ("    return loss_sum", "            return loss_sum", "Only the first batch"),
        ("model(images)", "model.float()(images.float())", "caller's model"),
        (".item()", "", "total overflowed"),
    ],
    "first_nonfinite": [
        ("not torch.isfinite(tensor).all()", "tensor.isnan().any()", "inf counts too"),
        ("isfinite(tensor)", "isfinite(tensor.sum())", "large but finite"),
        ("torch.isfinite(tensor)", "(tensor.abs() <= 65504)", "100000 is finite"),
        ("in timeline", "in reversed(timeline)", "comes first"),
    ],
    "adam_update": [
        ("v_hat.sqrt() + eps", "(v_hat + eps).sqrt()", "outside the square root"),
        ("eps), m, v", "eps), m_hat, v_hat", "without the correction"),
        ("0.001 * grad**2", "0.001 * grad.double() ** 2", "stay in the dtype"),
    ],
    "half_safe_optimizer": [
        ("lr=1e-3, eps=1e-4", "lr=1e-5", "very first update"),
        ("eps=1e-4", "eps=1e-7", "too large"),
        ("lr=1e-3", "lr=1e-7", "70% is needed"),
    ],
}
