"""How long each lesson takes to run and to grade, and whether its claims hold for other seeds.

python benchmarks/lessons.py [LESSON ...]
python benchmarks/lessons.py --seeds 1 2 3 [--full] [LESSON ...]
"""

import argparse
import subprocess
import sys
import time

from timing import describe_machine

from ampcourse._install import bundled
from ampcourse.course.catalog import LESSONS, Lesson, find_lesson

RUN_ALL_TARGET, GRADE_TARGET = 60, 10
# What any training script pays before its first step. It leaves without unloading, as kernels do.
START_TORCH = "import os, torch; torch.optim.SGD([torch.zeros(1)]); os._exit(0)"


def seconds_for(*arguments: object) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - started


def time_lessons(lessons: list[Lesson]) -> bool:
    print(f"{describe_machine()}\n\n| Lesson | Run All | Grade | Grade / starting torch |")
    print("| --- | --- | --- | --- |")
    within_targets = True
    for lesson in lessons:
        run_all = seconds_for("-m", "jupyter", "execute", lesson.solution)
        grade = seconds_for("-m", "ampcourse", "grade", lesson.solution)
        start = seconds_for("-c", START_TORCH)
        print(f"| {lesson.id} | {run_all:.0f} s | {grade:.1f} s | {grade / start:.2f} |")
        within_targets &= run_all <= RUN_ALL_TARGET and grade <= GRADE_TARGET
    return within_targets


def holds(lesson: Lesson, seed: int, full: bool) -> bool:
    """Run the lesson's source with other initial weights and another order of the batches."""
    source = bundled("notebooks", "source", f"{lesson.id}.py").read_text(encoding="utf-8")
    source = source.replace("manual_seed(0)", f"manual_seed({seed})")
    source = source.replace("FULL_MNIST = False", f"FULL_MNIST = {full}")
    reseed = f"import ampcourse.data; ampcourse.data.batches.__kwdefaults__['seed'] = {seed}  "
    run = subprocess.run(
        [sys.executable, "-X", "utf8", "-"], input=(reseed + source).encode(), capture_output=True
    )
    problem = " ".join(run.stderr.decode().split())[-200:] if run.returncode else "holds"
    print(f"{lesson.id}, seed {seed}: {problem}", flush=True)
    return run.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lessons", nargs="*", type=find_lesson, metavar="LESSON")
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--full", action="store_true", help="with --seeds: use the full data set")
    options = parser.parse_args()
    lessons = options.lessons or list(LESSONS)
    if not options.seeds:
        return 0 if time_lessons(lessons) else 1
    results = [holds(lesson, seed, options.full) for lesson in lessons for seed in options.seeds]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
