"""Answers that each check is tried with, besides the solution and the stub: one module a lesson.

`RIGHT` has other right answers, as source code. `WRONG` has mistakes, each as a piece of the
solution, what a learner might write in its place, and words that the check must then say.
"""
