"""Find out where a low-precision run goes wrong, and repair it.

`tracing` sees single operations. `guard` uses it, with `origins` and `promotion`, to heal a pass.

`diagnosis`, `watching` and `script` are three ways into one mechanism:

1. `examiner` runs each operation again in fp32, and keeps the results as `shadows`.
2. `finite` and `nonfinite` compare, and name a suspect where the difference begins.
3. `forward_pass`, `backward_pass` and `steps` see whether a suspect does harm. `changes` and
   `poison` do so for stored tensors, `scaling` and `skips` for the loss scale, and `divergence` for
   the course of the loss.
4. `casebook` puts the root cause first, and `conclusions` writes the `report`.
"""
