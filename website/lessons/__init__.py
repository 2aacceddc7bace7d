"""A lesson as a page for reading: the learner's text, the outputs, the hints and the solutions."""
