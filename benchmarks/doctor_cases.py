"""Score the doctor on a folder of failure cases. tests/doctor/cases/README.md has the format.

python benchmarks/doctor_cases.py [FOLDER]
"""

import runpy
import sys
from pathlib import Path

import ampcourse


def main(folder: Path) -> int:
    paths, right, false_alarms = sorted(folder.glob("*.py")), 0, 0
    for path in paths:
        case = runpy.run_path(str(path))
        firsts = []
        for fixed in (False, True):
            model, optimizer, step = case["build"](fixed)
            findings = ampcourse.diagnose(step, model, optimizer, steps=case["STEPS"]).findings
            firsts.append((findings[0].cause, findings[0].module) if findings else ("healthy", ""))
        expected = case["EXPECT"]["cause"], case["EXPECT"]["module"]
        right += firsts[0] == expected
        false_alarms += firsts[1][0] != "healthy"
        if firsts != [expected, ("healthy", "")]:
            print(f"{path.name}: expected {expected}, found {firsts[0]}; fixed: {firsts[1]}")
    print(f"Right cause and place: {right} of {len(paths)}. Fixed runs flagged: {false_alarms}.")
    return 0 if paths and right >= 0.9 * len(paths) else 1


if __name__ == "__main__":
    default = Path(__file__).parents[1] / "tests" / "doctor" / "cases"
    sys.exit(main(Path(sys.argv[1]) if len(sys.argv) > 1 else default))
