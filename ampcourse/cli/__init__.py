"""The `ampcourse` command. Each subcommand imports what it needs, so that --help is quick."""

# Importing a command's module adds it to `main`.
from ampcourse.cli import audit, doctor, emulate, export, fit, grade, in_a_course, run, start  # noqa: F401
from ampcourse.cli.program import main

__all__ = ["main"]
