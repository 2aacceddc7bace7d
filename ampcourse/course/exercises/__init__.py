"""The checks and hints, one module a lesson."""
