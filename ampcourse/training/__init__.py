"""The training loop, its checkpoints and configs, and running it on several ranks."""
