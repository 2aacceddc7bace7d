"""Find out where a low-precision run goes wrong, why, and what cures it.

`api` has three ways into one `examination`:

1. `loop` observes the training and finds its steps. The `schedule` says how closely to look.
2. `site_tracer` hands over each operation. The `inspector` examines it, or keeps it for a `replay`.
3. `shadows` runs the operations again in fp32, and names a suspect where the two begin to differ.
4. Each of the `checks` hears the step's `events`, looks for one kind of harm, and gives `evidence`.
5. `findings` puts the root cause first, and `cures` tries which layers have to be in fp32.
6. `report` turns all that into sentences.

`compare` listens to the same `loop`, and sets a whole run beside the same run in fp32, or compiled.
"""
