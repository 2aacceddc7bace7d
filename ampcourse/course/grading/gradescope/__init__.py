"""The autograder for Gradescope: its export, its two scripts, and what they run."""
