"""The generated notebooks against their sources, and the form that every lesson must have."""

import ast
import re

import nbformat
import pytest

from ampcourse.course import workspace
from ampcourse.course.build import SOLUTION_REGION, generate, source_of, with_stored_outputs
from ampcourse.course.catalog import LESSONS
from ampcourse.course.grading.planning import plan_run
from ampcourse.course.grading.submissions.reading import read_notebook
from ampcourse.course.pages import PAGES

pytestmark = pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.id)

REBUILD = "Run: python -m ampcourse.course.build"

# Learners' notebooks hold these, so never change them. Newer lessons need no entry: the build
# refuses to change what the catalog has recorded.
PERMANENT_IDS = {
    "00_why": "mixed_step",
    "01_floats": "decode_bits format_limits gap_at safe_sum stable_logsumexp",
    "02_naive_half": "model_bytes average_loss first_nonfinite adam_update half_safe_optimizer",
    "03_batchnorm_in_float": "update_running_stats batchnorm_eval half_except_norms surviving_eps",
    "04_master_weights": "lost_updates make_masters MasterOptimizer load_weights",
    "05_loss_scaling": "gradient_fates scaled_backward largest_safe_scale "
    "step_if_finite DynamicScaler",
    "06_autocast": "TinyAutocast clipped_step accumulated_step scheduled_step Checkpointer",
    "07_bfloat16": "kahan_add stochastic_bf16 activation_bytes choose_recipe",
    "08_amp_in_one_line": "level_settings AmpModel AmpLoss AmpOptimizer my_config",
    "09_switching_precision": "find_origin promote try_forward heal",
    "10_distributed": "train_on_rank accumulate_on_rank should_skip agreed_origin",
    "11_fp8": "quantise Fp8Linear DelayedScale to_mxfp8",
    "12_clinic": "CureA CureB CureC CureD CureE CureF",
    "13_language_model": "shift_error rotate_by_position safe_attention rms_norm token_loss",
    "14_speed_and_memory": "honest_timer step_flops roofline_seconds quiet_steps training_bytes",
    "15_autocast_edges": "fresh_steps Fp32Island AmpMatmul TypedCheckpoint",
    "16_fine_tuning": "framework_types prepare_for_tuning LoraLinear to_nf4 merge_adapter",
    "17_sharding": "take_shard gather_weight reduce_gradient ShardedLinear",
    "18_small_optimizers": "second_moment_bf16 nonlinear_code BlockCodec SmallAdam",
    "19_four_bits": "int8_per_token rotate_both to_mxfp4 to_nvfp4 Fp4Linear",
    "20_same_weights": "score_tokens policy_gap importance_weights corrected_loss",
    "21_project": "BronzeRecipe SilverRecipe GoldRecipe PlatinumRecipe",
    "22_fused_kernels": "online_softmax tiled_attention logit_gradient ChunkedLoss",
    "23_second_clinic": "CureG CureH CureI CureJ CureK CureL",
}


def test_ids_are_permanent(lesson):
    if lesson.number >= len(PERMANENT_IDS):
        pytest.skip("the build guards the ids of newer lessons")
    assert [exercise.id for exercise in lesson.exercises] == PERMANENT_IDS[lesson.id].split()


def test_the_learners_notebook_is_what_the_source_gives(lesson):
    assert nbformat.read(lesson.notebook, 4) == generate(lesson, solved=False), REBUILD


def test_the_solution_is_what_the_source_gives_and_was_run_in_order(lesson):
    solution = nbformat.read(lesson.solution, 4)
    code = [cell for cell in solution.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell.outputs]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 2
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]
    texts = [o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs]
    assert not re.search(r"/(home|tmp|root|work|Users)/", "".join(texts))
    for cell in code:
        cell.outputs, cell.execution_count = [], None
    assert solution == generate(lesson, solved=True), REBUILD


def test_refreshing_the_text_keeps_the_solutions_outputs(lesson):
    refreshed = nbformat.writes(with_stored_outputs(lesson))
    assert f"{refreshed}\n" == lesson.solution.read_text(encoding="utf-8"), REBUILD


def test_no_solution_leaks_into_any_learners_notebook(lesson):
    def lines(text):
        return [line.strip() for line in text.splitlines() if line.strip()]

    regions = SOLUTION_REGION.finditer(source_of(lesson).read_text(encoding="utf-8"))
    solutions = [lines(region["code"]) for region in regions]
    assert len(solutions) >= len(lesson.exercises)
    for other in LESSONS[: lesson.number + 1]:
        text = "\n".join(cell.source for cell in nbformat.read(other.notebook, 4).cells)
        assert "SOLUTION" not in text
        # Lines such as optimizer.zero_grad() are everywhere. All lines of an answer are not.
        assert not [solution for solution in solutions if set(solution) <= set(lines(text))]


@pytest.mark.parametrize("solved", [False, True])
def test_answers_and_checks_carry_nbgraders_metadata(lesson, solved):
    notebook = nbformat.read(lesson.solution if solved else lesson.notebook, 4)
    nbformat.validate(notebook)
    graded = [cell for cell in notebook.cells if "nbgrader" in cell.metadata]
    for exercise, answer, check in zip(lesson.exercises, graded[::2], graded[1::2], strict=True):
        common = {"schema_version": 3, "task": False}
        assert answer.metadata.nbgrader == common | {
            "grade_id": exercise.id,
            "solution": True,
            "grade": False,
            "locked": False,
        }
        assert check.metadata.nbgrader == common | {
            "grade_id": f"{exercise.id}-check",
            "solution": False,
            "grade": True,
            "locked": True,
            "points": exercise.points,
        }
        assert check.metadata.get("tags", []) == ([] if solved else ["raises-exception"])
        assert ("raise NotImplementedError" in answer.source) != solved
        assert '"""' in answer.source


def test_demonstrations_and_answers_are_independent(lesson):
    notebook = read_notebook(lesson.solution)
    demonstrations = [cell for cell in notebook.cells if "demo" in cell.tags]
    names = "|".join(exercise.id for exercise in lesson.exercises)
    for cell in demonstrations:
        # Only a cell that says which answers it needs may use any.
        required = re.findall(r"require_answers\((.*)\)", cell.source)
        assert bool(required) == ("use" in cell.tags)
        used = set(re.findall(rf"\b({names})\b", cell.source))
        assert used == set(re.findall(r"\w+", "".join(required)))
    planned = {planned.cell for planned in plan_run(notebook, lesson).cells}
    assert planned == set(notebook.cells) - set(demonstrations)


@pytest.mark.parametrize("solved", [False, True])
def test_links_lead_to_files_of_the_course_folder(lesson, solved, tmp_path):
    workspace.update_folder(tmp_path)
    path = workspace.add_solution(tmp_path, lesson) if solved else tmp_path / lesson.file_name
    prose = "".join(c.source for c in nbformat.read(path, 4).cells if c.cell_type == "markdown")
    targets = {path.parent / target for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose)}
    assert [target for target in targets if not target.is_file()] == []
    neighbours = [other.file_name for other in LESSONS if abs(other.number - lesson.number) == 1]
    assert {*PAGES, *neighbours} <= {target.name for target in targets}


def test_a_cell_runs_once_its_hash_is_removed_and_no_cell_gives_a_claim_away(lesson):
    cells = [c for c in nbformat.read(lesson.notebook, 4).cells if c.cell_type == "code"]
    offers = [cell for cell in cells if cell.id.endswith(("-hint", "progress"))]
    assert len(offers) == len(lesson.exercises) + 1
    for cell in offers:
        assert ast.parse("".join(cell.source.rsplit("#", 1))).body
    assert [c.id for c in cells if not c.source or re.search(r"(?m)^assert ", c.source)] == []


def test_a_lesson_has_its_form(lesson):
    cells = nbformat.read(lesson.notebook, 4).cells
    prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    assert prose.startswith(f"# {lesson.number}. {lesson.title}\n")
    solution = nbformat.read(lesson.solution, 4).cells[0].source
    assert solution.startswith(f"# {lesson.number}. {lesson.title} (solution)\n")
    fewest = 1 if lesson.number == 0 else 3
    assert fewest <= prose.count("### Exercise") == len(lesson.exercises) <= 6
    assert all(part in prose for part in ("**Predict", "## Recap", "In a real project"))
    for following in LESSONS[lesson.number + 1 :][:1]:
        assert (
            f"]({following.file_name})"
            in [cell for cell in cells if cell.cell_type == "markdown"][-1].source
        )
