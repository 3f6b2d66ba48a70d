import copy
import shutil

import pytest
import torch

from shoal.engine.errors import SetupError
from shoal.worker.checks import Check, Checks
from shoal.worker.collectives.shared_memory import SharedMemoryCollective
from shoal.worker.kernels import load_kernels
from shoal.worker.kernels.cpu import choice, library


def load():
    return load_kernels(torch.device("cpu"), torch.bfloat16, threads=1)


@pytest.fixture(autouse=True)
def _no_override(monkeypatch):
    monkeypatch.delenv("SHOAL_KERNELS", raising=False)


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
def test_the_default_is_the_fastest_that_runs():
    assert load().name == f"cpu-{next(iter(library.runnable_routines()))}"


def test_the_environment_can_name_the_kernels(monkeypatch):
    for isa in library.runnable_routines():
        monkeypatch.setenv("SHOAL_KERNELS", isa)
        assert load().name == f"cpu-{isa}"
    monkeypatch.setenv("SHOAL_KERNELS", "reference")
    assert load().name == "torch"
    monkeypatch.setenv("SHOAL_KERNELS", "mmx")
    with pytest.raises(SetupError, match="'mmx' cannot run here; choose from auto"):
        load()


def test_without_the_library_torch_runs_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(library, "load_library", lambda: None)
    assert load().name == "torch"
    assert "install a C compiler" in caplog.text
    assert not SharedMemoryCollective.available()


def test_a_triton_that_cannot_start_gives_way_to_torch(monkeypatch, caplog):
    def start(_):
        raise RuntimeError("Failed to find C compiler")

    driver = pytest.importorskip("triton").runtime.driver
    monkeypatch.setattr(type(driver), "active", property(start))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    assert load_kernels(torch.device("cuda", 0), torch.bfloat16, threads=1).name == "torch"
    assert "Python's headers, which Triton needs at run time (Failed to find C" in caplog.text


def test_kernels_that_give_wrong_answers_are_passed_over(routines, monkeypatch, caplog):
    def stop_early(threads, linear, gate, x, count, out):
        return routines.linear(threads, linear, gate, x, min(count, 12), out)

    broken = copy.copy(routines)
    broken.linear = stop_early
    choices = {
        "broken": broken,
        "sound": routines,
        "portable": library.runnable_routines()["portable"],
    }
    monkeypatch.setattr(choice, "runnable_routines", lambda: choices)
    checks = Checks()
    assert choice.best_routines(checks) is routines
    failed, passed = checks.made
    assert (failed.name, failed.replacement, passed) == (
        "cpu-broken",
        "cpu-sound",
        Check("cpu-sound"),
    )
    assert choice.best_routines(checks, ["cpu-broken", "cpu-sound"]) is choices["portable"]
    assert checks.made[2:] == [Check("cpu-portable")]
    assert "wrong answers" in caplog.text
