"""The process of one variant. Its argument is a file with the job, and gets the recording."""

import sys
from pathlib import Path

from ampcourse.doctor.compare.runs import record_and_exit

record_and_exit(Path(sys.argv[1]))
