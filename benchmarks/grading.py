"""How long grading takes: the whole course, and a class beside nbgrader, bigger, or unconfined.

python benchmarks/grading.py [PART ...] [--students N] [--lesson LESSON]

nbgrader is not a dependency. Install it into an environment that also has ampcourse[course], and
name its program with --nbgrader unless it is on the PATH.
"""

import argparse
import csv
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from timing import describe_machine

from ampcourse.course.catalog import LESSONS, Lesson, find_lesson
from ampcourse.course.grading.kernels.workers import default_jobs

COURSE_TARGET = 60
CONFINEMENT_TARGET = 1.2
ROUNDS = 3
# The peak depends on what the kernels happen to be doing when it is sampled.
MEMORY_TOLERANCE = 1.1
AMPCOURSE = (sys.executable, "-m", "ampcourse")
PARTS = ("course", "nbgrader", "scale", "confinement")


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float


def measure(what: str, *command: object, folder: Path, status: int = 0) -> Cost:
    """Run a command, and print its time and the peak memory of all its processes together."""
    peak, started = 0, time.perf_counter()
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(list(map(str, command)), cwd=folder, stdout=log, stderr=log) as run:
            while run.poll() is None:
                peak = max(peak, family_memory(run.pid))
                with suppress(subprocess.TimeoutExpired):
                    run.wait(0.5)
        cost = Cost(time.perf_counter() - started, peak / 2**20)
        if run.returncode != status:
            log.seek(0)
            sys.exit(f"{what}: exit status {run.returncode}\n{log.read().decode(errors='replace')}")
    print(f"| {what} | {cost.seconds:.1f} s | {cost.megabytes:.0f} MB |", flush=True)
    return cost


def family_memory(pid: int) -> int:
    """Return the memory of a process and all its descendants.

    Pages that several processes share count once on Linux, and for each of them elsewhere.
    """
    total, family = 0, []
    with suppress(psutil.Error):
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    for process in family:
        with suppress(psutil.Error):
            is_linux = sys.platform == "linux"
            total += process.memory_full_info().pss if is_linux else process.memory_info().rss
    return total


def make_class(folder: Path, handout: Path, lesson: Lesson, size: int) -> dict[str, int]:
    """Write a class's notebooks, and return the points that each student should get.

    No two notebooks are alike, and every other one has a wrong answer.
    """
    solved = {
        c["id"]: "".join(c["source"]) for c in json.loads(lesson.solution.read_bytes())["cells"]
    }
    expected = {}
    for number in range(size):
        student, notebook = f"student{number:04}", json.loads(handout.read_bytes())
        wrong = lesson.exercises[number // 2 % len(lesson.exercises)] if number % 2 else None
        answers = {e.id: solved[e.id] for e in lesson.exercises}
        if wrong:
            answers[wrong.id] += f"\n\ndel {wrong.id}\ndef {wrong.id}(*args, **kwargs): return None"
        for cell in notebook["cells"]:
            if answer := answers.get(cell["metadata"].get("nbgrader", {}).get("grade_id")):
                cell["source"] = f"{answer}\n# by {student}"
        path = folder / student / lesson.id / lesson.file_name
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(notebook), encoding="utf-8")
        expected[student] = sum(e.points for e in lesson.exercises if e != wrong)
    return expected


def require_grades(table: Path, name: str, points: str, expected: dict[str, int]) -> None:
    with table.open(encoding="utf-8-sig", newline="") as file:
        given = {row[name]: float(row[points]) for row in csv.DictReader(file)}
    if given != expected:
        sys.exit(f"{table.name} has the wrong grades.\nIt has:   {given}\nExpected: {expected}")


def grade_class(folder: Path, lesson: Lesson, expected: dict[str, int], *options: str) -> Cost:
    what = " ".join([f"ampcourse, {len(expected)} submissions of {lesson.id}", *options])
    shutil.rmtree(folder / "out", ignore_errors=True)
    command = (*AMPCOURSE, "grade", "--class", "submitted", "--lessons", lesson.id, "--out", "out")
    cost = measure(what, *command, *options, folder=folder, status=1)
    require_grades(folder / "out" / "gradebook.csv", "student", "total", expected)
    return cost


def whole_course(folder: Path, lessons: list[Lesson]) -> dict[str, bool]:
    solutions = [lesson.solution for lesson in lessons]
    what = f"ampcourse, the solutions of {len(lessons)} lessons"
    cost = measure(what, *AMPCOURSE, "grade", *solutions, folder=folder)
    return {f"{cost.seconds:.0f} s, at most {COURSE_TARGET} s": cost.seconds <= COURSE_TARGET}


def beside_nbgrader(folder: Path, lesson: Lesson, size: int, nbgrader: str) -> dict[str, bool]:
    def run(*command: object) -> None:
        done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)

    # It calls alembic, which lies beside it.
    os.environ["PATH"] = os.pathsep.join([str(Path(nbgrader).parent), os.environ["PATH"]])
    run(*AMPCOURSE, "export", "nbgrader", "--lessons", lesson.id)
    run(nbgrader, "generate_assignment", lesson.id)
    handout = folder / "release" / lesson.id / lesson.file_name
    expected = make_class(folder / "submitted", handout, lesson, size)
    ours, outcomes = grade_class(folder, lesson, expected), {}
    # ampcourse skips the demonstrations, and nbgrader can be told to.
    variants = {"nbgrader": [], "nbgrader without demos": ["--Execute.skip_cells_with_tag=demo"]}
    for name, options in variants.items():
        command = (nbgrader, "autograde", lesson.id, "--force", "--Execute.timeout=300", *options)
        theirs = measure(f"{name}, the same submissions", *command, folder=folder)
        run(nbgrader, "export")
        require_grades(folder / "grades.csv", "student_id", "score", expected)
        speedup = theirs.seconds / ours.seconds
        outcomes[f"{speedup:.1f} times as fast as {name}"] = speedup > 1
    return outcomes


def scale(folder: Path, lesson: Lesson, size: int, factor: int) -> dict[str, bool]:
    costs = []
    for students in (size, size * factor):
        course = folder / str(students)
        expected = make_class(course / "submitted", lesson.notebook, lesson, students)
        costs.append(grade_class(course, lesson, expected))
    longer, more = costs[1].seconds / costs[0].seconds, costs[1].megabytes / costs[0].megabytes
    return {
        f"{factor} times the students take {longer:.1f} times as long": longer <= factor,
        f"and {more:.2f} times the memory, at most {MEMORY_TOLERANCE}": more <= MEMORY_TOLERANCE,
    }


def confinement(folder: Path, lesson: Lesson, size: int) -> dict[str, bool]:
    """Time confined grading against unconfined. They take turns, so both meet the same load."""
    expected = make_class(folder / "submitted", lesson.notebook, lesson, size)
    ratio = statistics.median(
        grade_class(folder, lesson, expected).seconds
        / grade_class(folder, lesson, expected, "--unconfined").seconds
        for _ in range(ROUNDS)
    )
    outcome = f"confined takes {ratio:.2f} times as long, at most {CONFINEMENT_TARGET}"
    return {outcome: ratio <= CONFINEMENT_TARGET}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; default: all"
    )
    parser.add_argument("--students", type=int, default=30, help="size of the class; default: 30")
    parser.add_argument("--factor", type=int, default=10, help="for scale; default: 10")
    parser.add_argument("--lesson", type=find_lesson, default=LESSONS[1], help="of the class")
    parser.add_argument(
        "--course", nargs="+", type=find_lesson, metavar="LESSON", help="only these"
    )
    parser.add_argument("--nbgrader", default="nbgrader", metavar="PROGRAM")
    options = parser.parse_args()
    parts, nbgrader = options.parts or PARTS, shutil.which(options.nbgrader)
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}. Use: {', '.join(PARTS)}")
    if min(options.students, options.factor) < 2:
        parser.error("--students and --factor have to be 2 or more")
    if "nbgrader" in parts and not nbgrader:
        parser.error(f"{options.nbgrader} was not found. Name the program with --nbgrader")

    print(f"{describe_machine()}, {default_jobs()} jobs\n")
    print("| Grading | Time | Peak memory |\n| --- | --- | --- |")
    outcomes: dict[str, bool] = {}
    for part in parts:
        with tempfile.TemporaryDirectory() as scratch:
            if part == "course":
                outcomes |= whole_course(Path(scratch), options.course or list(LESSONS))
            elif part == "nbgrader":
                program = str(Path(str(nbgrader)).absolute())
                outcomes |= beside_nbgrader(
                    Path(scratch), options.lesson, options.students, program
                )
            elif part == "confinement":
                outcomes |= confinement(Path(scratch), options.lesson, options.students)
            else:
                outcomes |= scale(Path(scratch), options.lesson, options.students, options.factor)
    print()
    for outcome, is_met in outcomes.items():
        print(f"{'met' if is_met else 'MISSED'}: {outcome}")
    return 0 if all(outcomes.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
