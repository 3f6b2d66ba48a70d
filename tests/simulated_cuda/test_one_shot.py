"""What ranks on GPUs exchange: the one-shot sum, its ways of failing, and the logits."""

from types import SimpleNamespace

import pytest
import torch
from torch._C import _distributed_c10d as c10d

from shoal.engine.errors import SetupError, Unavailable
from shoal.worker.checks import Check
from shoal.worker.collectives import symmetric_memory, trials
from shoal.worker.collectives.symmetric_memory import OneShotSum
from shoal.worker.collectives.torch_backends import TorchBackend
from shoal.worker.ranks import choices, starting
from shoal.worker.ranks.commands import RunStep
from tests.simulated_cuda.device.gpu import GPUS, Launch, gpu_of
from tests.simulated_cuda.device.symmetric_memory import REAL, SymmetricMemory
from tests.simulated_cuda.engines import (
    OVERLAPPED,
    assert_decodes_within,
    assert_same_answers,
    serve,
)

ONE_SHOT, NCCL = Launch("one_shot_all_reduce"), Launch("allreduce")


@pytest.fixture
def no_graphs(monkeypatch):
    """So that the log shows each exchange, and the start is short."""
    monkeypatch.setenv("SHOAL_CUDA_GRAPHS", "0")


def sums_in_steps(llm, model):
    GPUS[0].log.clear()
    assert_same_answers(llm, model, max_new_tokens=2)
    return {ONE_SHOT, NCCL} & set(GPUS[0].log)


def faults_of(llm):
    return [[check.fault for check in own if check.fault] for own in llm.checks]


def test_torch_still_has_the_names_that_are_stood_in_for():
    for name in "empty_strided_p2p", "rendezvous", "get_signal_pad":
        assert hasattr(REAL.memory, name)
    assert "dtype" in REAL.memory.get_signal_pad.__doc__
    assert "DeviceType" in REAL.connectivity.__doc__
    schema = torch.ops.symm_mem.one_shot_all_reduce_copy.default._schema
    names = [argument.name for argument in schema.arguments]
    assert names == ["symm_buffer", "local_input", "reduce_op", "group_name"]


def test_graphs_hold_one_shot_sums(llama, monkeypatch):
    calls, real = [], SymmetricMemory.sum
    monkeypatch.setattr(SymmetricMemory, "sum", lambda *args: calls.append(1) or real(*args))
    with serve(llama[0], [0, 3, 1]) as llm:
        assert all(Check("one-shot sum") in own for own in llm.checks)
        calls.clear()
        assert not sums_in_steps(llm, llama[1])
        assert calls
        assert_decodes_within(llm, OVERLAPPED)


@pytest.mark.usefixtures("no_graphs")
def test_large_sums_go_through_nccl(llama, monkeypatch):
    with serve(llama[0], [0, 1]) as llm:
        assert sums_in_steps(llm, llama[1]) == {ONE_SHOT}
        monkeypatch.setattr(symmetric_memory, "MAX_BYTES", 4 * 96 * 4)  # four tokens
        assert sums_in_steps(llm, llama[1]) == {ONE_SHOT, NCCL}


@pytest.mark.parametrize(
    ("x", "is_taken"),
    [
        (torch.empty(2, 4), True),
        (torch.empty(8, dtype=torch.bfloat16), True),
        (torch.empty(8, dtype=torch.float16), False),
        (torch.empty(8, dtype=torch.int64), False),
        (torch.empty(3), False),
        (torch.empty(0, 8), False),
    ],
)
def test_it_takes_only_what_torchs_kernel_does(x, is_taken):
    assert OneShotSum.takes(x) == is_taken


def no_nvlink(patch):
    links = SimpleNamespace(matrix=[[0] * 4] * 4)
    patch.setattr(c10d, "_detect_dma_connectivity", lambda *_: links)


def on_gpu_1(patch, name, instead):
    real = getattr(SymmetricMemory, name)
    patch.setattr(
        SymmetricMemory, name, lambda *a: instead(real, *a) if gpu_of() is GPUS[1] else real(*a)
    )


def refuse(*_):
    raise RuntimeError("the driver refused")


def no_memory(patch):
    on_gpu_1(patch, "empty_strided_p2p", refuse)


def no_meeting(patch):
    patch.setattr(starting, "MEETING_TIMEOUT_S", 0.5)
    on_gpu_1(patch, "rendezvous", refuse)


def wrong_sum(patch):
    on_gpu_1(patch, "sum", lambda real, *args: real(*args) * 2)


def no_kernel(patch):
    patch.setattr(trials, "ONE_SHOT_TIMEOUT_S", 0.5)
    on_gpu_1(patch, "sum", refuse)


@pytest.mark.usefixtures("no_graphs")
@pytest.mark.parametrize(
    ("plant", "faults"),
    [
        (lambda patch: patch.setenv("SHOAL_ONE_SHOT_SUM", "0"), (None, None)),
        (no_nvlink, (None, None)),
        (no_memory, (None, "refused")),
        (no_meeting, ("timeout", "refused")),
        (wrong_sum, (None, "came out wrong")),
        (no_kernel, ("did not end within", "refused")),
    ],
)
def test_nccl_takes_over_on_every_rank(llama, monkeypatch, plant, faults):
    plant(monkeypatch)
    with serve(llama[0], [0, 1]) as llm:
        assert sums_in_steps(llm, llama[1]) == {NCCL}
        for expected, found in zip(faults, faults_of(llm), strict=True):
            assert [expected in fault for fault in found] == [True] * bool(expected)


@pytest.mark.usefixtures("no_graphs")
def test_a_sum_that_waits_for_a_lost_rank_is_released(llama, monkeypatch):
    with serve(llama[0], [0, 1]) as llm:
        monkeypatch.setattr(RunStep, "run", refuse)  # only followers call it
        GPUS[0].log.clear()
        with pytest.raises(Unavailable, match="rank 1"):
            llm.submit([5, 6], max_new_tokens=4).result(50)
        assert ONE_SHOT in GPUS[0].log


@pytest.mark.usefixtures("no_graphs")
@pytest.mark.parametrize(("deterministic", "dtype"), [(False, "float16"), (True, "float32")])
def test_logits_go_to_rank_0_in_the_models_dtype(llama, monkeypatch, deterministic, dtype):
    seen, real = set(), TorchBackend.gather

    def gather(backend, parts, x, timeout_s):
        seen.add((x.device.index, parts is not None, x.dtype))
        real(backend, parts, x, timeout_s)

    with serve(llama[0], [0, 1], dtype="float16", deterministic=deterministic) as llm:
        monkeypatch.setattr(TorchBackend, "gather", gather)
        [entry] = llm.submit([5, 6, 7], max_new_tokens=1, logprobs=0).result(60).logprobs
    expected = llama[1](torch.tensor([[5, 6, 7]])).logits[0, -1].log_softmax(0)[entry.token_id]
    assert entry.logprob == pytest.approx(expected.item(), abs=0.05)
    assert seen == {(0, True, getattr(torch, dtype)), (1, False, getattr(torch, dtype))}


@pytest.mark.usefixtures("no_graphs")
def test_deterministic_ranks_share_no_memory(llama, monkeypatch):
    monkeypatch.setattr(OneShotSum, "__init__", None)
    with serve(llama[0], [0, 1], deterministic=True) as llm:
        assert not sums_in_steps(llm, llama[1])
        assert faults_of(llm) == [[], []]


def test_a_rank_without_graphs_is_refused(llama, monkeypatch):
    def is_switched_on(variable):
        return variable != "SHOAL_CUDA_GRAPHS" or gpu_of() is GPUS[0]

    monkeypatch.setattr(choices, "is_switched_on", is_switched_on)
    refusal = "differ in SHOAL_CUDA_GRAPHS: rank 0 has on, and rank 1 has off"
    with pytest.raises(SetupError, match=refusal), serve(llama[0], [0, 1]):
        pass
