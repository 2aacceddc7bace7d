"""A class as Canvas, Moodle and Gradescope hand it to a teacher, and what the gradebook keeps."""

import io
import json
import os
import subprocess
import sys
import time
import zipfile

import pytest

from ampcourse.course.grading import classroom
from ampcourse.course.grading.grader import LessonGrade, Submission
from ampcourse.course.grading.submissions.gathering import gather
from ampcourse.course.grading.submissions.students import find_students
from ampcourse.course.verdict import State, Verdict
from tests.course.classes import OPTIONS_HERE, UNTOUCHED, grade_class, rows_of
from tests.course.hand_ins import LESSON, WRONG_GAP, contents, pack, solved, write


@pytest.fixture
def by_file_names(monkeypatch):
    """Grade without kernels: a student earns the exercises that their notebooks are named for."""

    def grade(hand_in, lessons, timeout, launcher):
        with gather(hand_in) as gathered:
            names = " ".join(gathered.notebooks.values())
        verdicts = {
            e: Verdict(State.RIGHT if e.id in names else State.WRONG) for e in LESSON.exercises
        }
        submission = Submission({LESSON.id: LessonGrade(LESSON, names, verdicts, [])})
        submission.add_zeros(lessons)
        return submission

    monkeypatch.setattr(classroom, "grade_hand_in", grade)


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


METADATA = """---
submission_101:
  :submitters:
  - :name: Zoë Wells
    :sid: '007'
    :email: zoe@example.org
  - :name: Bo Li
    :sid:
    :email: bo@example.org
  :created_at: 2026-03-01 10:00:00.000000000 Z
  :results:
    output: !binary |-
      AAEC
...
submission_102:
  :submitters:
  - :name: Kim
    :sid: '5512'
  :created_at: 2026-03-02 10:00:00.000000000 Z
"""
DOWNLOADS = {
    "Canvas": (
        {
            "wellszoë_LATE_334244_394803489_decode_bits-1.ipynb": UNTOUCHED,
            "wellszoë_LATE_334244_394803490_gap_at.ipynb": UNTOUCHED,
            "libo_334245_394803491_work.zip": zipped({"week/gap_at.ipynb": UNTOUCHED}),
            "kim_334246_text.html": b"",
        },
        [
            ("kim", "334246", "no", "0"),
            ("libo", "334245", "no", "2"),
            ("wellszoë", "334244", "yes", "5"),
        ],
    ),
    "Moodle": (
        {
            "Zoë Wells_657717_assignsubmission_file_/decode_bits.ipynb": UNTOUCHED,
            "Zoë Wells_657717_assignsubmission_onlinetext_/onlinetext.html": b"",
            "Bo Li_657718_assignsubmission_file/gap_at.ipynb": UNTOUCHED,
            "Kim_657719_assignsubmission_file_gap_at.ipynb": UNTOUCHED,
        },
        [
            ("Bo Li", "657718", "", "2"),
            ("Kim", "657719", "", "2"),
            ("Zoë Wells", "657717", "", "3"),
        ],
    ),
    "Gradescope": (
        {
            "assignment_9_export/submission_metadata.yml": METADATA.encode(),
            "assignment_9_export/submission_101/decode_bits.ipynb": UNTOUCHED,
            "assignment_9_export/submission_102/gap_at.ipynb": UNTOUCHED,
        },
        [
            ("Bo Li", "bo@example.org", "", "3"),
            ("Kim", "5512", "", "2"),
            ("Zoë Wells", "'007", "", "3"),
        ],
    ),
}
WAYS = {
    "the zip": lambda folder, files: pack(folder / "download.zip", files),
    "the zip in the folder": lambda folder, files: pack(folder / "download.zip", files).parent,
    "unpacked": write,
    "unpacked in a subfolder": lambda folder, files: write(folder / "download", files).parent,
    "zipped again on a Mac": lambda folder, files: pack(
        folder / "again.zip",
        {f"download/{name}": data for name, data in files.items()} | {"__MACOSX/._a": b""},
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("system", DOWNLOADS)
def test_each_student_gets_one_named_row(system, way, tmp_path, by_file_names):
    files, expected = DOWNLOADS[system]
    source = WAYS[way](tmp_path / "class", files)
    before = contents(tmp_path / "class")
    result = grade_class(source, "--lessons", "1", "--out", tmp_path / "out")
    rows = rows_of(tmp_path / "out").values()
    assert [(r["student"], r["id"], r["late"], r["total"]) for r in rows] == expected
    assert "not graded" not in result.output
    assert contents(tmp_path / "class") == before


@pytest.mark.slow
def test_a_real_grading_of_canvas_files_with_a_module_and_a_namesake(tmp_path):
    files = {
        "kim_1001_5001_01_floats-2.ipynb": solved(gap_at="from mine import gap_at"),
        "kim_1001_5002_mine-2.py": WRONG_GAP["gap_at"].encode(),
        "kim_1002_5003_01_floats.ipynb": solved(),
    }
    grade_class(pack(tmp_path / "submissions.zip", files), "--lessons", "1")
    feedback = {p.name: p.read_text() for p in tmp_path.glob("submissions-grades/feedback/*")}
    assert "should be" in feedback["kim 1001.txt"] and "10/10" in feedback["kim 1002.txt"]


def test_a_folder_that_came_by_mail_counts_beside_a_download(tmp_path, by_file_names):
    files = DOWNLOADS["Canvas"][0] | {"Ada/ada_1001_5001_gap_at.ipynb": UNTOUCHED, "x.txt": b""}
    result = grade_class(write(tmp_path / "class", files), "--lessons", "1")
    assert list(rows_of(tmp_path / "class-grades")) == ["Ada", "kim", "libo", "wellszoë"]
    assert "x.txt is not graded" in result.output


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("cs_101_2026_ada.zip cs_101_2026_bob.zip", ["cs_101_2026_ada", "cs_101_2026_bob"]),
        ("Bob/a.ipynb Bob/IMG_20261003_142233_1.jpg Bob/IMG_20261004_091500_1.jpg", ["Bob"]),
        ("Bob/hw_2026_1003_a.ipynb Bob/hw_2025_1003_a.ipynb", ["Bob"]),
        ("Bob/a.ipynb grades_2026_1003_final.csv Bob/submission_metadata.yml", ["Bob"]),
        (
            "anon_aB3xZ_9001_a.ipynb LATE_anon_54321_9002_a.ipynb",
            ["anon 54321 yes", "anon aB3xZ no"],
        ),
        ("Ada/a.ipynb late/bob_LATE_102_9002_a.ipynb", ["Ada", "bob 102 yes"]),
        ("more/Kim_7_assignsubmission_file_/a.ipynb", ["Kim 7"]),
        ("ada_101_9001_a.ipynb bob_7_9002_a.ipynb", ["ada 101 no", "bob 7 no"]),
        ("cs_101_55_9001_a.ipynb ee_101_56_9002_a.ipynb", ["cs_101 55 no", "ee_101 56 no"]),
        ("cs_101_555_9001_a.ipynb ee_101_556_9002_a.ipynb", ["cs_101 555 no", "ee_101 556 no"]),
        ("team_1_555_9001_a.ipynb team_2_556_9002_a.ipynb", ["team_1 555 no", "team_2 556 no"]),
        (
            "cs_101_555_9001_01_a.ipynb ee_7_LATE_556_9002_a.ipynb me_9_557_text.html",
            ["cs_101 555 no", "ee_7 556 yes", "me_9 557 no"],
        ),
        ("ada_101_9001_20261003_a.ipynb bob_102_9002_10_a.ipynb", ["ada 101 no", "bob 102 no"]),
        ("ada_101_9001_2611_a.ipynb bob_102_9002_2612_a.ipynb", ["ada 101 no", "bob 102 no"]),
        (
            "A_5_assignsubmission_file/a.ipynb Default_assignsubmission_file/a.ipynb",
            ["A 5", "Default"],
        ),
        (
            "T-1_5_assignsubmission_file/a.ipynb T-2_6_assignsubmission_file/a.ipynb",
            ["T-1 5", "T-2 6"],
        ),
        ("ada_101_9001_hw.zip ada_101_9001_hw/a.ipynb", ["ada 101 no"]),
    ],
)
def test_names_that_look_like_a_download_or_are_an_unusual_one(names, expected, tmp_path):
    with find_students(write(tmp_path, dict.fromkeys(names.split(), b""))) as (students, _):
        late = {True: "yes", False: "no", None: ""}
        found = [f"{s.name} {s.person.id} {late[s.person.late]}".strip() for s in students]
    assert sorted(found) == expected


def test_rows_are_found_again_after_a_spreadsheet_and_a_teacher(tmp_path, by_file_names, caplog):
    names = ["ada_101_9001_a.ipynb", "bo_202612345678_9002_a.ipynb", "007/a.ipynb", "Cy/a.ipynb"]
    write(tmp_path / "class", dict.fromkeys(names, UNTOUCHED))
    grade_class(tmp_path / "class", "--lessons", "1")
    assert caplog.text == ""
    book = tmp_path / "class-grades" / "gradebook.csv"
    book.write_text(
        "note,student,01_floats,id,note\n"
        "a,Ada Lovelace,9,101,b\nc,bo,9,2.02612E+11,d\ne,7,9,,f\ng,Cy,9,555,h\n"
    )
    grade_class(tmp_path / "class", "--lessons", "1")
    rows = [(n, r["01_floats"], r["note"] + r["note (5)"]) for n, r in rows_of(book.parent).items()]
    assert rows == [
        ("7", "0", "ef"),
        ("Ada Lovelace", "0", "ab"),
        ("bo", "0", "cd"),
        ("Cy", "0", "gh"),
    ]

    book.write_text("name,points\nCy,9\n")
    assert "cannot be kept" in grade_class(tmp_path / "class", "--student", "Cy").output
    assert book.read_text() == "name,points\nCy,9\n"


def test_a_download_cannot_write_outside_its_folders(tmp_path, by_file_names):
    files = {f"A_1_assignsubmission_file_/{'../' * 9}{tmp_path}/out.ipynb": UNTOUCHED}
    grade_class(pack(tmp_path / "m.zip", files), "--lessons", "1")
    assert "leads out" in rows_of(tmp_path / "m-grades")["A"]["problems"]
    assert not (tmp_path / "out.ipynb").exists()


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (DOWNLOADS["Canvas"][0] | {"submissions.zip": zipped(DOWNLOADS["Canvas"][0])}, "Keep one"),
        ({"ada_2026_1005_a.zip": b"", "kim_2026_1005_a.zip": b""}, "the same id"),
        ({"submission_1/a.ipynb": b"", "submission_2/a.ipynb": b""}, "metadata.yml with"),
        ({"submission_metadata.yml": b"- 1", "submission_1/a.ipynb": b""}, "Export it again"),
    ],
)
def test_an_ambiguous_layout_gets_a_message(files, words, tmp_path):
    result = grade_class(write(tmp_path / "class", files))
    assert (result.exit_code, words in result.output) == (2, True), result.output
    assert not (tmp_path / "class-grades").exists()


def own_work(number, comment=""):
    names = (exercise.id for exercise in LESSON.exercises)
    return solved(**{name: f"def {name}(*_):{comment}\n    return {number}" for name in names})


def test_copies_are_flagged_and_keep_their_points(tmp_path, by_file_names):
    files = {
        "ada/gap_at.ipynb": solved(**WRONG_GAP),
        "bo/gap_at.ipynb": own_work(1),
        "cy/gap_at.ipynb": own_work(1, "  # Mine"),
        "di/gap_at.ipynb": own_work(2),
        "ed/gap_at.ipynb": UNTOUCHED,
        "flo/gap_at.ipynb": UNTOUCHED,
        "all.zip": zipped({"x/gap_at.ipynb": own_work(3), "y/gap_at.ipynb": own_work(4)}),
    }
    grade_class(write(tmp_path / "class", files), "--lessons", "1")
    rows = rows_of(tmp_path / "class-grades")
    assert {row["total"] for row in rows.values()} == {"2"}
    assert "several students" in rows.pop("all")["flags"]
    assert {name: row["flags"] for name, row in rows.items() if row["flags"]} == {
        "ada": "Lesson 1: 4 of 5 answers are the published solution's.",
        "bo": "Lesson 1: the answers are identical to those of cy.",
        "cy": "Lesson 1: the answers are identical to those of bo.",
    }


@pytest.mark.parametrize(
    "names",
    [
        [
            f"{name}_assignsubmission_file_/gap_at.ipynb"
            for name in ("T-1-Ada_1", "T-1-Jo-Ann_2", "U-2-Cy_3")
        ],
        ["ada_1_9001_gap_at.ipynb", "joann_2_9001_gap_at.ipynb", "cy_3_9002_gap_at.ipynb"],
    ],
    ids=["Moodle", "Canvas"],
)
def test_a_group_is_flagged_for_another_groups_work_but_not_for_its_own(
    names, tmp_path, by_file_names
):
    grade_class(pack(tmp_path / "all.zip", dict.fromkeys(names, own_work(1))))
    rows = rows_of(tmp_path / "all-grades").values()
    others = {row["id"]: row["flags"].partition("those of ")[2].lower() for row in rows}
    assert (others["1"], others["2"]) == ("cy 3.", "cy 3.")
    assert others["3"].replace("-", "") == "ada 1, joann 2."


def test_a_file_of_another_type_is_graded_or_named(tmp_path):
    files = {
        "ada_101_9001_01_floats.ipynb.json": UNTOUCHED,
        "bo_102_9002_work.zip": zipped({"01_floats.IPYNB.txt": UNTOUCHED, "more.tar.gz": b""}),
        "cy_103_9003_work.7z": b"7z",
        "di_104_9004_01_floats.pdf": b"%PDF",
        "ed_105_9005_01_floats.py": b"",
        "flo_106_9006_01_floats.ipynb": UNTOUCHED,
        "flo_106_9007_plot.png": b"",
    }
    grade_class(pack(tmp_path / "submissions.zip", files), "--lessons", "1")
    rows = rows_of(tmp_path / "submissions-grades")
    assert [name for name, row in rows.items() if "Missing" in row["problems"]] == [
        "cy",
        "di",
        "ed",
    ]
    assert rows["ada"]["problems"] == rows["flo"]["problems"] == ""
    named = {"bo": "more.tar.gz", "cy": "work.7z", "di": "01_floats.pdf", "ed": "01_floats.py"}
    for student, file in named.items():
        assert file in rows[student]["problems"]
        assert file in (tmp_path / f"submissions-grades/feedback/{student}.txt").read_text()


@pytest.mark.parametrize("given", ["class/submissions.zip", "class"])
@pytest.mark.parametrize("first", [UNTOUCHED, zipped({"a.ipynb": b"{}"})], ids=["file", "zip"])
def test_a_download_that_was_cut_off_is_said_to_be(given, first, tmp_path):
    whole = zipped({"ada_101_9001_a.zip": first, "bo_102_9002_a.ipynb": UNTOUCHED})
    write(tmp_path, {"class/submissions.zip": whole[:5000]})
    result = grade_class(tmp_path / given)
    assert (result.exit_code, "cut off. Download it again" in result.output) == (2, True)


@pytest.mark.parametrize("separator", [",", ";"])
def test_a_late_student_joins_the_gradebook_as_the_teacher_left_it(
    separator, tmp_path, by_file_names
):
    write(tmp_path, {"class/Zoë/a.ipynb": UNTOUCHED, "class/kim/a.ipynb": UNTOUCHED})
    grade_class(tmp_path / "class", "--lessons", "1")
    book = tmp_path / "class-grades" / "gradebook.csv"
    lines = book.read_text("utf-8-sig").replace('"', "").splitlines()
    edited = [f"{line},{extra}" for line, extra in zip(lines, ("bonus", 1, 2), strict=True)]
    book.write_bytes("\r\n".join(edited).replace(",", separator).encode("cp1252"))

    write(tmp_path, {"late/ada/gap_at.ipynb": UNTOUCHED})
    assert "earlier grading: 2" in grade_class(tmp_path / "late", "--out", book.parent).output
    write(tmp_path, {f"class/{name}/decode_bits.ipynb": UNTOUCHED for name in ("kim", "Zoë")})
    grade_class(tmp_path / "class", "--student", "kim")
    rows = [(n, r["total"], r["possible"], r["bonus"]) for n, r in rows_of(book.parent).items()]
    assert rows == [("ada", "2", "10", ""), ("kim", "3", "10", "1"), ("Zoë", "0", "10", "2")]
    assert 'Did you mean "kim"' in grade_class(tmp_path / "class", "--student", "kin").output


def test_a_killed_grading_keeps_the_students_that_it_had_finished(tmp_path):
    hanging = json.loads(UNTOUCHED)
    hanging["cells"].insert(0, {"cell_type": "code", "source": "import time; time.sleep(60)"})
    write(tmp_path, {"c/ada/a.ipynb": json.dumps(hanging).encode(), "c/kim/a.ipynb": UNTOUCHED})
    command = [sys.executable, "-m", "ampcourse", "grade", "--class", tmp_path / "c", "--jobs=2"]
    command += OPTIONS_HERE
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as grading:
        while not (tmp_path / "c-grades" / "gradebook.csv").exists():
            assert grading.poll() is None
            time.sleep(0.05)
        grading.kill()
    assert list(rows_of(tmp_path / "c-grades")) == ["kim"]
