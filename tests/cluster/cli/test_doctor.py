import os
import subprocess
import sys
from pathlib import Path

import pytest

from shoal.worker.doctor import examination
from shoal.worker.doctor.rates import TrialLoad
from shoal.worker.models.vocabulary import VocabularySlice
from shoal.worker.ranks.rank import Rank

TINY, LOAD = (300, 64, 96, 2, 4, 2), (8, 4, 3, 32, 2)
SCRIPT = f"""
import sys
sys.modules["ray"] = None
from shoal.cluster.cli import main
from shoal.worker.doctor import examination
examination.SHAPES["cpu"], examination.LOADS["cpu"] = {TINY}, examination.TrialLoad{LOAD}
main(["doctor", "--tensor-parallel", "2", "--seconds", "0.3"])
"""


@pytest.fixture
def doctor(shoal, monkeypatch):
    monkeypatch.setitem(examination.SHAPES, "cpu", TINY)
    monkeypatch.setitem(examination.LOADS, "cpu", TrialLoad(*LOAD))
    return lambda *flags: shoal("doctor", "--seconds", 0, *flags)


def test_two_ranks_are_checked_and_timed_with_no_ray_no_hub_and_no_secret(tmp_path):
    secrets = dict.fromkeys(["SHOAL_API_KEY", "HF_TOKEN", "NCCL_COMM_ID"], "s3cret")
    (temporary := tmp_path / "temporary").mkdir()
    variables = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "TMPDIR": str(temporary)}
    environment = os.environ | secrets | variables | {"SHOAL_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for part in "torch 2.", "SHOAL_THREADS=1", "Kernels: ", "ok      sum over ranks":
        assert part in done.stdout
    assert "ok      answers against transformers" in done.stdout
    assert done.stdout.count("tokens/s") == 3
    assert "s3cret" not in done.stdout + done.stderr
    assert not list(temporary.glob("shoal*"))


def test_a_part_that_was_replaced_fails_the_report(doctor, monkeypatch):
    def broken():
        raise OSError(f"{Path.home()}/cache is full")

    load = Rank.load
    monkeypatch.setattr(
        Rank, "load", lambda r: r.checks.passes("norms", broken, "torch") or load(r)
    )
    result = doctor()
    assert result.status == 1
    assert "FAILED  norms, on rank 0: ~/cache is full; torch is used instead" in result.out


def test_wrong_answers_are_noticed(doctor, monkeypatch):
    real = VocabularySlice.logits
    monkeypatch.setattr(VocabularySlice, "logits", lambda *args: real(*args).roll(1, 1))
    result = doctor()
    assert result.status == 1
    assert "FAILED  answers against transformers: logits are off" in result.out


def test_a_gpu_that_torch_cannot_use_is_a_failure(doctor, monkeypatch):
    monkeypatch.setattr(examination, "has_gpu_hardware", lambda: True)
    monkeypatch.setattr(examination, "cuda_failure", lambda: "the driver is too old")
    result = doctor()
    assert result.status == 1
    assert "FAILED  CUDA: the driver is too old; the CPU is used instead" in result.out
    assert "ok      answers" in result.out


def test_a_crash_leaves_a_report(doctor, monkeypatch):
    monkeypatch.setattr(Rank, "load", lambda rank: 1 / 0)
    result = doctor()
    assert result.status == 1
    assert "Versions: shoal-serve" in result.out
    assert "FAILED  running a model: ZeroDivisionError" in result.out
    assert "cli/test_doctor.py:" in result.out


def test_a_bad_flag_gets_one_line(doctor):
    assert doctor("--dtype", "int3").failed_with("dtype")


def test_a_doctor_that_is_killed_leaves_no_weights(tmp_path):
    script = """
import os, pathlib
from shoal.worker.doctor.scratch import scratch_folder
with scratch_folder() as folder:
    pathlib.Path(folder, "weights").touch()
    print(folder, flush=True)
    os.kill(os.getpid(), 9)
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    # This waits for all who hold the pipes, and so for the child that removes the folder.
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, Path(done.stdout.strip()).parent) == (-9, tmp_path)
    assert not list(tmp_path.iterdir())
