"""Float formats, rounding, range statistics, and a GPU's 16-bit arithmetic on a CPU."""
