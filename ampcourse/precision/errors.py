"""What training in low precision can end in."""


class LossScaleError(RuntimeError):
    """Raised when so many steps in a row have overflowed that no loss scale is going to help.

    Example:
        >>> model, optimizer, _ = ampcourse.convert_to_torch_amp(model, optimizer)
        >>> try:
        ...     optimizer.backward(model(images).mean())
        ...     optimizer.step()
        ... except ampcourse.LossScaleError:
        ...     print("Too many steps in a row were skipped.")
    """


class NonFiniteError(RuntimeError):
    """A result or a model holds inf or NaN, and no promotion cures it.

    `reason` is one of these:

    - "input": the batch was not finite.
    - "state": a weight or a buffer is not finite already.
    - "fp32": it fails with the whole model in fp32 too.
    - "outside": the trouble is in 16-bit code outside the model.
    - "fixed_type": the model itself casts to 16 bits or stores in them, whatever the plan says.
    - "not_repeatable": the function gave different results on the same batch.

    Args:
        message: The sentence for a person.
        reason: One of the words above, for a program.

    Example:
        >>> broken = images / 0
        >>> try:
        ...     ampcourse.Guard(model)(lambda: model(broken))
        ... except ampcourse.NonFiniteError as error:
        ...     assert error.reason == "input"
    """

    def __init__(self, message: str, reason: str = "state") -> None:
        super().__init__(message)
        self.reason = reason
