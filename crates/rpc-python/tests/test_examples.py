"""The examples, the benchmark and the manual's programs run."""

import json
import re
from pathlib import Path

import pytest
from harness import free_port, python, rust_program, write_script

CRATE = Path(__file__).parents[1]


def test_a_rust_worker_serves_a_trainer():
    done = python(CRATE / "examples/batch_trainer.py", rust_program("batch_server"))
    assert "Rust was told 1.50" in done.stdout


def test_a_model_trains_over_three_workers():
    first, last = re.findall(r"\d\.\d{3}\b", python(CRATE / "examples/model_parallel.py").stdout)
    assert float(last) < float(first) / 2


def test_the_readmes_program_runs(tmp_path):
    source = re.search(r"```python\n(.*?)```", (CRATE / "../../README.md").read_text(), re.S)[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    done = python("-m", "torch.distributed.run", *launch, write_script(tmp_path, source))
    assert "tensor([2., 4.])" in done.stdout


@pytest.mark.parametrize(
    ("suite", "cases"), [("calls", "scalar,rate,rref"), ("training", "pipeline")]
)
def test_the_benchmark_times_its_cases(suite, cases):
    options = ["--suite", suite, "--only", cases, "--seconds", "0.01"]
    times = json.loads(python(CRATE / "bench/measure.py", "tensor_rpc", *options).stdout)
    assert list(times) == cases.split(",") and all(times.values())


def test_the_gpu_checks_run_on_the_cpu():
    script = CRATE / "../rpc-gpu-matrix/bundle/python_checks.py"
    assert "0 failed" in python(script, "--device", "cpu").stdout
