"""`doctor --compare`: run a script as written and in fp32, and see whether the runs part.

`runs` starts a process for each variant. There `arithmetic` sets the precision, and `recorder`
fills a `recording`. `judging` asks `likeness` whether the runs can be compared, `partings` what
parted, by its `distances` and `thresholds`, and `explaining` why.
"""

from ampcourse.doctor.compare.runs import compare_script
from ampcourse.doctor.report.comparison import Comparison

__all__ = ["Comparison", "compare_script"]
