"""Grade a notebook: read it, choose its cells, run them in a kernel, and report."""

DEFAULT_TIMEOUT = 30.0
