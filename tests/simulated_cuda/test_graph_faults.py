"""A model that no graph can hold, and graphs that are wrong, cost speed and change no answer."""

import itertools

import pytest
import torch
from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXMLP

from shoal.worker.devices.graphs import GraphExecutor
from shoal.worker.kernels.triton import TritonKernels
from tests.simulated_cuda.device.gpu import GPUS, Launch, faults, gpu_of
from tests.simulated_cuda.device.graphs import Graph
from tests.simulated_cuda.engines import assert_same_answers, checks_of, notes_of, serve
from tests.worker.families import save_family

TINY_STEPS = {"max_batch_tokens": 4}
_counter = itertools.count()


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return folder, save_family(folder, "gpt_neox", num_key_value_heads=6, num_hidden_layers=1)


def assert_right_without_graphs(llm, model):
    for gpu in GPUS:
        gpu.log.clear()
    assert_same_answers(llm, model, lengths=(6, 3), max_new_tokens=3)
    assert not any(Launch("graph") in gpu.log for gpu in GPUS)


def add_to_the_mlp(monkeypatch, extra):
    forward = GPTNeoXMLP.forward

    def with_extra(module, x):
        if x.is_cuda:
            extra(module, x)
        return forward(module, x)

    monkeypatch.setattr(GPTNeoXMLP, "forward", with_extra)


def keep_state(module, x):
    module.total = vars(module).get("total", 0) + x.isnan().sum()


OBSTACLES = {
    "a branch": (lambda _, x: bool(x.isnan().any()), "waits for the GPU, at test_graph_faults"),
    "a wait in one bucket": (lambda _, x: x.shape[1] == 2 and x[x > 0], "waits for the GPU"),
    "a download": (lambda _, x: x.tolist(), "copies between the host and the GPU"),
    "a constant": (lambda _, x: torch.tensor([1.0], device=x.device), "copies between"),
    "a count on the host": (lambda _, x: x * next(_counter), "same operations in every pass"),
    "state": (keep_state, "kept from an earlier pass"),
}


@pytest.mark.parametrize("name", OBSTACLES)
def test_an_obstacle_is_found_before_any_capture(stock, monkeypatch, name):
    extra, said = OBSTACLES[name]
    add_to_the_mlp(monkeypatch, extra)
    monkeypatch.delattr(torch.cuda, "graph")
    with serve(stock[0], **TINY_STEPS) as llm:
        (note,) = notes_of(llm)
        assert said in note
        assert not checks_of(llm)
        assert_right_without_graphs(llm, stock[1])


def test_an_obstacle_on_one_rank_stops_all_of_them(stock, monkeypatch):
    add_to_the_mlp(monkeypatch, lambda _, x: x.device.index == 1 and x.sum().item())
    with serve(stock[0], [0, 1], **TINY_STEPS) as llm:
        assert "rank 1: it waits for the GPU" in notes_of(llm)[0]
        assert_right_without_graphs(llm, stock[1])


def test_kernels_that_wait_on_one_rank_stop_graphs_on_all(llama, monkeypatch):
    capturable = property(lambda kernels: kernels.device.index == 0, lambda *_: None)
    monkeypatch.setattr(TritonKernels, "capturable", capturable)
    with serve(llama[0], [0, 1], **TINY_STEPS) as llm:
        assert_right_without_graphs(llm, llama[1])


def test_an_obstacle_is_found_in_inference_mode_too(stock, monkeypatch):
    add_to_the_mlp(monkeypatch, lambda _, x: torch.where(x > 0))
    with torch.inference_mode(), serve(stock[0], **TINY_STEPS) as llm:
        assert "waits for the GPU" in notes_of(llm)[0]


def test_a_capture_that_cuda_ends_leaves_the_gpu_usable(stock, monkeypatch):
    """No operation of torch's shows this wait."""
    add_to_the_mlp(monkeypatch, lambda _, x: torch.cuda.synchronize())
    with serve(stock[0], [0, 1], **TINY_STEPS) as llm:
        assert "during a capture" in checks_of(llm)["CUDA graphs"]
        assert_right_without_graphs(llm, stock[1])
    assert [str(fault).partition(",")[0] for fault in faults] == [
        "the whole GPU waits for the GPU during a capture"
    ] * 2
    faults.clear()


@pytest.mark.parametrize(("gpus", "wrong"), [([0], 0), ([0, 1], 1)])
def test_a_replay_that_skips_work_is_not_used(llama, monkeypatch, caplog, gpus, wrong):
    record = Graph.record

    def without_attention(graph, gpu, name, work, arguments):
        is_lost = name.startswith("attend") and gpu_of() is GPUS[wrong]
        return [] if is_lost else record(graph, gpu, name, work, arguments)

    monkeypatch.setattr(Graph, "record", without_attention)
    with serve(llama[0], gpus, **TINY_STEPS) as llm:
        assert "off those of the same step run plainly" in checks_of(llm)["CUDA graphs"]
        assert_right_without_graphs(llm, llama[1])
    assert caplog.text.count("CUDA graphs failed its check,") == len(gpus)


@pytest.mark.parametrize("mixed", [False, True])
def test_a_replay_of_stale_inputs_is_not_used(llama, monkeypatch, mixed):
    """Only one kind of bucket is wrong."""
    start = GraphExecutor.__init__

    def with_stale_inputs(executor, *arguments):
        start(executor, *arguments)
        upload = executor._inputs.upload
        executor._inputs.upload = lambda bucket, plan, sampled: upload(
            bucket, None if bucket.mixed == mixed else plan, sampled
        )

    monkeypatch.setattr(GraphExecutor, "__init__", with_stale_inputs)
    with serve(llama[0], **TINY_STEPS) as llm:
        assert f"a replayed {'mixed' if mixed else 'decode'} step" in checks_of(llm)["CUDA graphs"]
        assert not llm._engine.running.ranks.leader.pool.any().item()
        assert_right_without_graphs(llm, llama[1])


def test_engines_never_capture_on_the_same_stream(llama, monkeypatch):
    """Closing one would free the cuBLAS workspace that the other's graphs write to."""
    only = torch.cuda.Stream()
    monkeypatch.setattr(torch.cuda, "Stream", lambda *_, **__: only)
    with serve(llama[0], **TINY_STEPS) as first, serve(llama[0], **TINY_STEPS) as second:
        assert not any(check.fault for check in first.checks[0])
        (failed,) = [check for check in second.checks[0] if check.fault]
        assert "every one of torch's streams" in failed.fault
        assert_right_without_graphs(second, llama[1])
    with serve(llama[0], **TINY_STEPS) as third:
        assert not any(check.fault for check in third.checks[0])
