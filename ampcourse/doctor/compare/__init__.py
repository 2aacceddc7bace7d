"""`doctor --compare`: run a script as written and in fp32, and see whether the runs part.

`runs` starts a process for each of the `jobs`. There `arithmetic` sets the precision, and
`recorder` listens to the loop and fills a `recording`. `judging` asks `likeness` whether the runs
can be compared, `partings` what parted, by its `distances` and `thresholds`, and `explaining` why.
If the script compiles, `compiled` sets its first `passes` beside the eager ones.
"""

from ampcourse.doctor.compare.runs import compare_script
from ampcourse.doctor.report.comparison import Comparison

__all__ = ["Comparison", "compare_script"]
