"""Long queries go through torch's paged attention, to a stand-in for FlashAttention-3."""

from dataclasses import replace

import pytest
import torch

from shoal.worker.checks import Check, Checks
from shoal.worker.kernels import load_kernels
from shoal.worker.kernels.reference import ReferenceKernels
from shoal.worker.kernels.trials.judge import on_host
from shoal.worker.kernels.triton import TritonKernels, attention, flash_attention
from tests.kernels_triton.cases import Contexts, Shape, assert_close
from tests.simulated_cuda.device import flash_attention_3
from tests.simulated_cuda.device.gpu import GPUS, Launch
from tests.simulated_cuda.quick_kernels import use_quick_kernels

GPU = torch.device("cuda", 0)
EVEN = Shape(groups=(2, 2), head_dim=16, block_size=4)
SPANS = {0: range(10, 80), 1: range(28, 30), 2: range(0)}


@pytest.fixture(autouse=True)
def _installed():
    with flash_attention_3.installed():
        yield


def attend(shape=EVEN, dtype=torch.float16, **options):
    """The kernels' name and checks, and whether a step used the library."""
    checks = Checks()
    kernels = load_kernels(GPU, dtype, threads=1, checks=checks, **options)
    arguments = Contexts(kernels, shape, [80, 30, 0]).arguments(SPANS)
    kernels.attend(*arguments)
    GPUS[0].log.clear()
    assert_close(kernels.attend(*arguments).cpu(), expected(arguments))
    return kernels.name, checks.made, Launch("flash_attn_3") in GPUS[0].log


def expected(arguments):
    return ReferenceKernels(torch.device("cpu"), arguments[0].dtype).attend(*on_host(arguments))


def test_a_graph_gives_long_queries_to_the_library_and_short_ones_to_triton(monkeypatch):
    monkeypatch.setattr(attention, "PROGRAMS_PER_SM", 0)
    kernels, graph = TritonKernels(GPU, torch.float16), torch.cuda.CUDAGraph()
    flash_attention.activate()
    arguments = Contexts(kernels, EVEN, [80, 30, 0]).arguments(SPANS)
    kernels.attend_with(*arguments, split=True, flash=True)
    GPUS[0].log.clear()
    with torch.cuda.graph(graph):
        out = kernels.attend_with(*arguments, split=True, flash=True)
    graph.replay()
    assert [GPUS[0].log.count(Launch(name)) for name in ("flash_attn_3", "attention_kernel")] == [
        1,
        1,
    ]
    assert_close(out.cpu(), expected(arguments))


@pytest.fixture
def quick(monkeypatch):
    """The library's own launch is then left with nothing to compute."""
    use_quick_kernels(monkeypatch)
    monkeypatch.setattr(flash_attention_3, "_attend", lambda *_: None)


def test_it_is_used_once_it_has_passed(quick):
    name, made, is_used = attend()
    assert (name, is_used) == ("triton+fa3", True)
    assert Check("FlashAttention-3") in made


@pytest.mark.parametrize(
    "options",
    [
        {"deterministic": True},
        {"dtype": torch.float32},
        {"without": ["FlashAttention-3"]},
        {"shape": replace(EVEN, groups=(3, 1))},
        {"shape": replace(EVEN, head_dim=12)},
        {"shape": replace(EVEN, window=50)},
        {"shape": replace(EVEN, softcap=5.0)},
        {"shape": replace(EVEN, sinks=True)},
        {"shape": replace(EVEN, causal=False)},
        {"shape": replace(EVEN, kv="int8")},
    ],
)
def test_what_it_does_not_suit_stays_on_triton(quick, options):
    name, made, is_used = attend(**options)
    assert (name, is_used) == ("triton", False)
    assert made == [Check("attention"), Check("split attention")]


def test_a_library_that_does_not_load_gives_way_to_triton(quick, monkeypatch):
    def refuse(_):
        raise ImportError("undefined symbol")

    monkeypatch.setattr(torch.nn.attention, "activate_flash_attention_impl", refuse)
    name, made, is_used = attend()
    assert (name, is_used) == ("triton", False)
    assert made[-1] == Check("FlashAttention-3", "undefined symbol", "Triton's attention")
