"""Each test puts into Shoal a fault that only a GPU would show, and the simulation must show it."""

import gc
import re
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from shoal.engine.errors import ShoalError, Unavailable
from shoal.engine.sampling.download import Download
from shoal.engine.sampling.ops import SamplingOps
from shoal.worker.collectives.distributed import DistributedCollective
from shoal.worker.devices.cuda import CudaDevice
from shoal.worker.models.vocabulary import VocabularySlice
from tests.simulated_cuda.device.gpu import Fault, faults
from tests.simulated_cuda.engines import (
    OVERLAPPED,
    assert_decodes_within,
    assert_same_answers,
    checks_of,
    serve,
)


@contextmanager
def caught(pattern):
    """On the engine's thread, a fault reaches the caller as one of Shoal's errors."""
    with pytest.raises((Fault, ShoalError)):
        yield
    assert re.search(pattern, str(faults[0]))
    faults.clear()


def run(llama, gpus=(0,)):
    with serve(llama[0], gpus) as llm:
        assert_same_answers(llm, llama[1])


def change_result(monkeypatch, owner, name, change):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: change(real(*args)))


def test_a_host_tensor_in_the_forward_pass(llama, monkeypatch):
    change_result(monkeypatch, VocabularySlice, "embed", lambda x: x * torch.ones(x.shape[1]))
    with caught("mul mixes tensors on cpu and cuda:0, at simulated_cuda/test_seeded_faults"):
        run(llama)


def test_a_wait_inside_a_capture(llama, monkeypatch):
    change_result(monkeypatch, VocabularySlice, "embed", lambda x: x * x.isfinite().all().item())
    with serve(llama[0]) as llm:  # it goes on without graphs
        assert "waits for the GPU during a capture" in checks_of(llm)["CUDA graphs"]
        assert_same_answers(llm, llama[1])
    assert len(faults) == 1
    faults.clear()


def test_a_scalar_that_changes_after_the_capture(llama, monkeypatch):
    scale = SimpleNamespace(value=0.5)
    change_result(monkeypatch, VocabularySlice, "logits", lambda x: x * scale.value)
    with serve(llama[0]) as llm:
        scale.value = 1.0
        with pytest.raises(AssertionError, match="other log-probabilities"):
            assert_same_answers(llm, llama[1])


def test_a_graphs_input_that_is_freed(llama, monkeypatch):
    capture = CudaDevice.executor

    def capture_and_replace_the_rotary_tables(device, rank):
        execute = capture(device, rank)
        rank.model.attach(rank.pool, rank.capacity)
        gc.collect()
        return execute

    monkeypatch.setattr(CudaDevice, "executor", capture_and_replace_the_rotary_tables)
    with caught("rotate_kernel .* uses memory that was freed"):
        run(llama)


def test_tokens_that_are_read_before_their_copy(llama, monkeypatch):
    monkeypatch.setattr(Download, "wait", Download.read)
    with pytest.raises(Unavailable, match="NaN"):
        run(llama)


def test_a_pinned_buffer_that_is_used_again_too_soon(llama, monkeypatch):
    """It would be safe if each step ended before the next was staged."""
    empty, kept = torch.empty, cache(torch.empty)
    monkeypatch.setattr(
        torch, "empty", lambda *a, **k: (kept if k.get("pin_memory") else empty)(*a, **k)
    )
    with caught(r"a pinned buffer changed before its upload \(devices/graph_inputs.py"):
        run(llama)


def test_a_thread_on_the_wrong_gpu(llama, monkeypatch):
    with serve(llama[0], [3]) as llm:
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
        with caught("draw_kernel is launched on cuda:0 with tensors on cuda:3"):
            llm.submit([5, 6], max_new_tokens=2, temperature=1.0).result(60)


def test_ranks_that_disagree_on_a_collective(llama, monkeypatch):
    broadcast = DistributedCollective.broadcast

    def in_another_type_on_rank_0(collective, x):
        return broadcast(collective, x if collective.rank else x.long())

    monkeypatch.setattr(DistributedCollective, "broadcast", in_another_type_on_rank_0)
    with caught(r"the ranks disagree .*broadcast of \d+ torch.int64.*int32"):
        run(llama, [0, 1])


def test_a_kernel_that_start_up_does_not_compile(llama, monkeypatch):
    monkeypatch.setattr("shoal.worker.devices.cuda.rehearse", lambda rank: None)
    late = r"compiled after start-up: \[.*draw_kernel"
    with pytest.raises(AssertionError, match=late), serve(llama[0]) as llm:
        llm.submit([5, 6], max_new_tokens=2, temperature=1.0).result(60)


def test_a_wait_that_ends_the_overlap(llama, monkeypatch):
    change_result(monkeypatch, SamplingOps, "argmax", lambda x: x.clamp(max=x.max().item()))
    with serve(llama[0]) as llm, pytest.raises(AssertionError, match="over its budget"):
        assert_decodes_within(llm, OVERLAPPED._replace(launches=100))
