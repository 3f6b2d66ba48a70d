"""Graphs, overlap, memory and failures, in whole engines."""

from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from shoal.engine.errors import SetupError, Unavailable
from shoal.engine.settings import EngineSettings
from shoal.worker.devices import buckets, cuda
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.ranks.group import RankGroup
from tests.models import save_tiny_model
from tests.simulated_cuda.device.gpu import GPUS, Launch, Wait
from tests.simulated_cuda.engines import (
    OVERLAPPED,
    SMALL,
    Cost,
    assert_decodes_within,
    assert_same_answers,
    serve,
)
from tests.simulated_cuda.quick_kernels import use_quick_kernels
from tests.simulated_cuda.threads import follower_threads
from tests.worker.driver import assert_matches
from tests.worker.families import save_case

MIB = 1 << 20
REPLAY = Launch("graph")


@pytest.mark.parametrize("gpus", [[0], [2, 3, 1]], ids=len)
def test_a_crowd_runs_on_graphs_with_one_wait_for_each_step(llama, gpus):
    leader, *followers = (GPUS[index] for index in gpus)
    with serve(llama[0], gpus, num_blocks=11, max_model_len=40) as llm:
        for gpu in GPUS:
            gpu.log.clear()
        assert_same_answers(llm, llama[1], lengths=(30, 3, 11, 20, 7), max_new_tokens=10)
        assert llm.stats().preemptions > 0
        assert Launch("attention_kernel") not in leader.log
        assert sum(isinstance(entry, Wait) for entry in leader.log) <= leader.log.count(REPLAY)
        assert_decodes_within(llm, OVERLAPPED, gpus[0])
    assert not [entry for gpu in followers for entry in gpu.log if isinstance(entry, Wait)]
    assert {gpu.device.index for gpu in GPUS if gpu.has_context} == set(gpus)


@pytest.mark.parametrize("gpus", [[0], [0, 1]], ids=len)
def test_padded_steps_and_steps_too_large_for_a_graph_give_transformers_logits(
    tmp_path, monkeypatch, gpus
):
    model = save_case(tmp_path, "qwen3")
    use_quick_kernels(monkeypatch)
    monkeypatch.setattr(buckets, "MOST_TOKENS", 20)
    sizes = SMALL | {"max_batch_tokens": 24, "num_blocks": 256}
    settings = EngineSettings(model=str(tmp_path), tensor_parallel=len(gpus), **sizes)
    with (
        follower_threads(gpus) as launcher,
        closing(RankGroup(settings, Checkpoint.open(settings), launcher=launcher)) as ranks,
    ):
        assert len(ranks.capacity.groups) == 2
        replayed = []

        def run(plan):
            GPUS[0].log.clear()
            logits = ranks.run(plan).cpu()
            replayed.append(REPLAY in GPUS[0].log)
            return logits

        runner = SimpleNamespace(capacity=ranks.capacity, vocab_size=ranks.vocab_size, run=run)
        assert_matches(runner, model, lengths=(41, 7, 22, 30, 3))
    assert set(replayed) == {True, False}


def test_graphs_can_be_switched_off(llama, monkeypatch):
    monkeypatch.setenv("SHOAL_CUDA_GRAPHS", "0")
    with serve(llama[0]) as llm:
        assert_same_answers(llm, llama[1])
        assert_decodes_within(llm, Cost(launches=42, waits=1, stalls=0))
    assert REPLAY not in GPUS[0].log


@pytest.mark.parametrize(("family", "graphs"), [("llama", "1"), ("llama", "0"), ("gpt_neox", "1")])
def test_a_long_context_compiles_nothing(tmp_path, monkeypatch, family, graphs):
    """A step too large for a graph comes first, and then a decode is split among programs."""
    monkeypatch.setattr(buckets, "MOST_TOKENS", 64)
    monkeypatch.setenv("SHOAL_CUDA_GRAPHS", graphs)
    model = save_tiny_model(tmp_path, family, num_hidden_layers=1, num_key_value_heads=6)
    sizes = {"max_batch_tokens": 300, "max_model_len": 512, "block_size": 16}
    with serve(tmp_path, **sizes) as llm:
        assert_same_answers(llm, model, lengths=(400, 3), max_new_tokens=3)


def test_the_pool_gets_what_the_profiled_peak_leaves(llama):
    def blocks(peak):
        GPUS[0].total_bytes, GPUS[0].peak_bytes = 530 * MIB, peak
        settings = {"block_size": 16, "memory_fraction": 0.8, "max_adapters": 0}
        with serve(llama[0], num_blocks=None, **settings) as llm:
            return llm.stats().total_blocks

    block = 2 * 2 * 3 * 16 * 16 * 4  # layers, keys and values, heads, their size, tokens, bytes
    graphs = 6 * cuda.OWN_LAUNCHES * cuda.LAUNCH_BYTES  # of 1, 2, 4 and 8 decodes; 4 and 8 tokens
    assert blocks(4 * MIB) == (424 * MIB - cuda.DRIVER_BYTES - graphs - 4 * MIB) // block
    with pytest.raises(SetupError, match="not enough memory"):
        blocks(40 * MIB)


def test_running_out_of_memory_in_the_rehearsal_says_what_to_lower(llama, monkeypatch):
    def rehearse(rank):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(cuda, "rehearse", rehearse)
    with pytest.raises(SetupError, match="lower --max-batch-tokens"), serve(llama[0]):
        pass


@pytest.mark.parametrize("fault", [torch.OutOfMemoryError, torch.AcceleratorError])
def test_a_device_fault_makes_the_engine_unavailable(llama, fault):
    """That is the error on which a gateway moves a stream."""
    with serve(llama[0]) as llm:
        GPUS[0].error = fault("the device failed")
        with pytest.raises(Unavailable, match="the device failed"):
            llm.submit([5, 6], max_new_tokens=4).result(60)
        with pytest.raises(Unavailable):
            llm.submit([5, 6], max_new_tokens=4)


def test_an_assistant_loads_on_the_gpu_of_rank_0(llama):
    """Under Ray a rank may see every GPU of its node, those of other replicas too."""
    with serve(llama[0], [3], assistant_models={"draft": str(llama[0])}) as llm:
        llm.submit([5, 6], max_new_tokens=4, assistant_model="draft").result(60)
        assert llm.stats().drafted_tokens
    assert [gpu.device.index for gpu in GPUS if gpu.has_context] == [3]
