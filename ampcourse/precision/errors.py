"""What training in low precision can end in."""


class LossScaleError(RuntimeError):
    """So many steps in a row overflowed that no loss scale is going to help."""


class NonFiniteError(RuntimeError):
    """A result or a model holds inf or NaN, and nothing here can cure it."""
