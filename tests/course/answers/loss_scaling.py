RIGHT = {
    "gradient_fates": [
        """
def gradient_fates(gradients, scale):
    size, count = gradients.abs() * scale, gradients.count_nonzero()
    return ((size > 0) & (size <= 2**-25)).sum() / count, (size >= 65520).sum() / count
"""
    ],
    "scaled_backward": [
        """
def scaled_backward(loss, parameters, scale):
    found = torch.autograd.grad(loss, parameters, torch.tensor(scale), allow_unused=True)
    for parameter, gradient in zip(parameters, found):
        parameter.grad = None if gradient is None else gradient * (1 / scale)
"""
    ],
    "largest_safe_scale": [
        """
def largest_safe_scale(gradients):
    scale = 2.0**60
    while (gradients.abs() * scale > 65504).any():
        scale /= 2
    return scale
"""
    ],
    "step_if_finite": [
        """
def step_if_finite(optimizer):
    for group in optimizer.param_groups:
        for p in group["params"]:
            if p.grad is not None and (p.grad.isnan() | p.grad.isinf()).any():
                return False
    optimizer.step()
    return True
"""
    ],
    "DynamicScaler": [
        """
class DynamicScaler:
    def __init__(self, init_scale, growth_factor, backoff_factor, growth_interval):
        self.scale, self.up, self.down = init_scale, growth_factor, backoff_factor
        self.wait = self.interval = growth_interval

    def backward(self, loss):
        loss.backward(torch.tensor(self.scale))

    def step(self, optimizer):
        grads = [p.grad for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
        good = all([g.div_(self.scale).isfinite().all() for g in grads])
        self.wait -= 1
        if good:
            optimizer.step()
        if not good or not self.wait:
            self.scale, self.wait = self.scale * (self.up if good else self.down), self.interval
        return good
"""
    ],
}

WRONG = {
    "gradient_fates": [
        ("[gradients != 0]", "", "zero already"),
        (" * scale).half()", ").half() * scale", "Scale first"),
        ("isinf()", "isposinf()", "Negative gradients"),
    ],
    "scaled_backward": [
        ("parameter.grad /= scale", "pass", "65536 times too large: they were never unscaled"),
        ("(loss * scale)", "loss.mul_(scale)", "will log"),
        ("    (loss * scale)", "    scale = 65536\n    (loss * scale)", "by `scale`"),
        ("/= scale", "/= scale\n        else:\n            break", "after an unused"),
        ("if parameter.grad is not None", "if True", "TypeError"),
    ],
    "largest_safe_scale": [
        ("math.floor(", "(", "not a power of two"),
        (".abs()", "", "Negative gradients"),
        ("65504 /", "65536 /", "just short of 65536"),
    ],
    "step_if_finite": [
        ("grad.isfinite().all()", "not grad.isnan().any()", "as bad as a NaN"),
        ("optimizer.param_groups", "optimizer.param_groups[:1]", "second parameter group"),
        ("grad.isfinite().all()", "grad.sum().isfinite()", "only their sum"),
        ("optimizer.step()", "pass", "0 steps"),
    ],
    "DynamicScaler": [
        ("self.good_steps = 0\n            return False", "return False", "overflow also restarts"),
        ("== self.growth_interval", "> self.growth_interval", "completes growth_interval"),
        ("parameter.grad /= self.scale", "pass", "never unscaled"),
        (
            "        self.good_steps += 1",
            "        optimizer.step()\n        self.good_steps += 1",
            "stepped twice",
        ),
        ("*= self.backoff_factor", "/= 2", "by backoff_factor"),
    ],
}
