"""`emulate` and `doctor` on scripts that were written for a GPU."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from ampcourse.cli import main

SCRIPTS = Path(__file__).with_name("scripts")
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


def ampcourse(*words, folder=SCRIPTS, launcher=()):
    command = [sys.executable, *launcher, "-m", "ampcourse", *map(str, words)]
    return subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", timeout=300)


def doctor(tmp_path, *words):
    """The exit status, the headline, and the report."""
    words = ["doctor", "--steps=1", f"--json={tmp_path / 'report.json'}", *words]
    if "plain_loop.py" in words:
        with contextlib.chdir(SCRIPTS):
            run = CliRunner().invoke(main, words)
        status = run.exit_code
    else:  # A framework keeps its choice of a device for the whole process.
        run = ampcourse(*words)
        status = run.returncode
    assert (tmp_path / "report.json").exists(), run.stderr
    headline = " ".join(run.stdout.split("\n\n")[0].split())
    return status, headline, json.loads((tmp_path / "report.json").read_text())


SMALL = [
    ("plain_loop.py", "always-cuda", "0"),
    ("plain_loop.py", "new", "0"),
    ("plain_loop.py", "old", "0"),
    ("with_lightning.py", "16-mixed", "net.0"),
]


@pytest.mark.parametrize("where", ["stand-in", pytest.param("real", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("script", "style", "module"), SMALL)
def test_the_overflow_is_found(script, style, module, where, tmp_path, pytestconfig):
    flags = ["--emulate-gpu"] * (where == "stand-in" or pytestconfig.getoption("--rehearse"))
    status, _, report = doctor(tmp_path, *flags, script, style, "broken")
    assert status == 1 and report["coverage"]["scaler_active"]
    assert [(f["cause"], f["module"]) for f in report["findings"]] == [("overflow", module)]


@pytest.mark.parametrize(("script", "style", "_"), SMALL)
@pytest.mark.slow
def test_a_healthy_version_has_no_findings(script, style, _, tmp_path):
    status, headline, report = doctor(
        tmp_path, "--emulate-gpu", "--steps=5", script, style, "healthy"
    )
    assert (status, headline) == (0, "No findings in 5 steps.")
    assert report["coverage"]["operations"]["float16"] > 20


@pytest.mark.parametrize(("loop", "precision"), [("trainer", "fp16"), ("accelerate", "bf16")])
@pytest.mark.slow
def test_t5_overflows_in_fp16_only(loop, precision, t5, tmp_path):
    status, headline, report = doctor(
        tmp_path, "--emulate-gpu", "with_transformers.py", loop, precision, t5
    )
    if precision == "bf16":
        assert (status, headline) == (0, "No findings in 1 step.")
        assert report["coverage"]["operations"]["bfloat16"] > 500
    else:
        (finding,) = report["findings"]
        assert status == 1 and finding["cause"] == "overflow"
        assert finding["module"].endswith("DenseReluDense.wo")
        assert "modeling_t5.py" in finding["library_location"] and "train()" in finding["code"]
        assert f'set_precision(model, "{next(iter(finding["plan"]))}"' in finding["fix"]


@without_a_gpu
@pytest.mark.parametrize(
    ("words", "asker", "instead"),
    [
        ("plain_loop.py new broken", 'autocast("cuda") at plain_loop.py:', "float32"),
        ("plain_loop.py old broken", 'autocast("cuda") at plain_loop.py:', "float32"),
        ("with_lightning.py 16-mixed broken", "precision='16-mixed'", "bfloat16"),
        ("with_transformers.py trainer fp16 T5", "fp16 setting", "float32"),
        ("with_transformers.py accelerate fp16 T5", "fp16 setting", "float32"),
    ],
)
@pytest.mark.slow
def test_replaced_16_bits_are_the_headline(words, asker, instead, tmp_path, request):
    words = [request.getfixturevalue("t5") if word == "T5" else word for word in words.split()]
    status, headline, _ = doctor(tmp_path, *words)
    assert status == 2 and "No findings" not in headline
    assert asker in headline and f"ran in {instead}" in headline and "--emulate-gpu" in headline


@without_a_gpu
def test_a_script_that_finds_no_gpu_is_told_the_flag():
    run = ampcourse("doctor", "plain_loop.py", "always-cuda", "broken")
    assert run.returncode == 2 and "--emulate-gpu" in run.stderr and "torchrun" not in run.stderr


def test_emulate_runs_a_script_to_its_end_from_any_folder(tmp_path):
    run = ampcourse("emulate", SCRIPTS / "plain_loop.py", "new", "broken", folder=tmp_path)
    assert (run.returncode, run.stdout) == (0, "Last loss: nan\n")
    assert "not a GPU's" in run.stderr


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        ("print(torch.cuda.get_device_name(), sys.argv[1:])", 0, "T4 (stand-in) ['--gpu', 'x']"),
        ("sys.exit(7)", 7, ""),
        ("sys.exit('No data.')", 1, "No data."),
        ("open('no such file')", 1, "FileNotFoundError"),
        ("raise KeyboardInterrupt", 130, ""),
        ("torch.cuda.CUDAGraph()", 1, "A CUDA graph needs a real GPU"),
    ],
)
def test_emulate_ends_as_the_script_does(code, status, words, tmp_path):
    (tmp_path / "run.py").write_text(f"import sys, torch\n{code}")
    has_gpu = torch.cuda.is_available()
    result = CliRunner().invoke(
        main, ["emulate", "--gpu=T4", str(tmp_path / "run.py"), "--gpu", "x"]
    )
    assert result.exit_code == status and words in result.output
    assert "stand_in" not in result.output and torch.cuda.is_available() == has_gpu


def test_the_device_outlasts_the_scripts_last_line_and_reaches_its_children(tmp_path):
    (tmp_path / "run.py").write_text("""
import atexit, torch
made_at_import = torch.ones(1).cuda()
def show(_=None):
    print((made_at_import + 1).device, flush=True)
if __name__ == "__main__":
    torch.multiprocessing.spawn(show)
    atexit.register(show)
""")
    assert ampcourse("emulate", "run.py", folder=tmp_path).stdout.split() == ["cuda:0"] * 2


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("emulate -m a_package.train -m x", 0, "cuda:0 train.py ['-m', 'x']"),
        ("doctor --emulate-gpu --steps=1 -m a_package.train", 0, "No findings in 1 step"),
        ("emulate -m a_package.missing", 1, "No module named a_package.missing"),
        ("emulate -m a_package/train.py", 2, "-m takes a module's name"),
        ("emulate a_package.train", 2, "does not exist"),
    ],
)
def test_a_module_runs_as_with_python_m(words, status, said, tmp_path, monkeypatch):
    (tmp_path / "a_package").mkdir()
    (tmp_path / "a_package" / "sizes.py").write_text("WIDTH = 2")
    (tmp_path / "a_package" / "train.py").write_text("""
import os, sys, torch
from .sizes import WIDTH
model = torch.nn.Linear(WIDTH, 1).cuda()
optimizer = torch.optim.SGD(model.parameters())
print(model.weight.device, os.path.basename(sys.argv[0]), sys.argv[1:])
for _ in range(2):
    optimizer.zero_grad()
    model(torch.ones(WIDTH).cuda()).backward()
    optimizer.step()
""")
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, words.split())
    for name in ("a_package", "a_package.sizes"):
        sys.modules.pop(name, None)
    assert result.exit_code == status and said in result.output and "runpy" not in result.output


@pytest.mark.skipif(sys.platform == "win32", reason="torchrun --standalone needs libuv")
def test_torchrun_with_nccl(tmp_path):
    (tmp_path / "run.py").write_text("""
import os, torch, torch.distributed as dist
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda(), device_ids=[rank])
with torch.autocast("cuda"):
    output = model(torch.full((1, 1), 1.0 + rank))
output.sum().backward()
dist.barrier()
os.write(1, f"{output.device} {output.dtype} {model.module.weight.grad.item()}\\n".encode())
dist.destroy_process_group()
""")
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    run = ampcourse(
        "emulate", "run.py", folder=tmp_path, launcher=(*torchrun, "--nproc-per-node=2")
    )
    lines = sorted(line for line in run.stdout.splitlines() if line.startswith("cuda"))
    assert lines == ["cuda:0 torch.float16 1.5", "cuda:1 torch.float16 1.5"], run.stderr
