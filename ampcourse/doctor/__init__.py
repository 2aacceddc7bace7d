"""Find out where a low-precision pass goes wrong, and repair it."""
