"""The one observer of a training loop, to which the examination and the comparison both listen.

`observer` finds the steps, with the help of `hooks` and `hand_updates`, and tells each `listener`.
`models`, `stored` and `variables` find the models, their tensors and their names. `loss_scale`
reads the scale from a loss, and `requests` remembers which precision the program asked for.
"""
