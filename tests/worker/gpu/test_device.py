"""A whole engine on `CudaDevice`, with the CPU standing in for the GPU.

The graph executor, the rehearsal and the overlapped step are the real ones. CUDA's capture and its
memory counters are not.
"""

from types import SimpleNamespace

import pytest
import torch

from shoal.engine.errors import SetupError, Unavailable
from shoal.engine.settings import EngineSettings
from shoal.worker import LLM
from shoal.worker.devices import cuda as gpu
from shoal.worker.devices.cpu import Device
from shoal.worker.devices.graphs import GraphExecutor
from shoal.worker.kernels.reference import ReferenceKernels
from shoal.worker.ranks import group
from shoal.worker.ranks.launch import ChildProcesses
from shoal.worker.ranks.spec import Placement
from shoal.worker.startup import start_engine
from tests.models import save_tiny_model
from tests.worker.driver import random_tokens

MIB = 1 << 20


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny_model(folder)


@pytest.fixture
def cuda(monkeypatch):
    """What the stand-in reports, the replays so far, and a fault for the next one to raise."""
    state = SimpleNamespace(peak=MIB, replays=0, fault=None)

    def capture(work):
        def replay():
            state.replays += 1
            if state.fault:
                raise state.fault
            work()

        return replay

    def open_device(kind, index):
        device = gpu.CudaDevice(index)
        device.torch_device = torch.device("cpu")
        return device

    for name in "set_device", "synchronize", "empty_cache", "reset_peak_memory_stats":
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (500 * MIB, 500 * MIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: state.peak)
    monkeypatch.setattr(gpu, "_Recorder", lambda: capture)
    monkeypatch.setattr(group, "open_device", open_device)
    monkeypatch.setattr(ReferenceKernels, "capturable", True)
    monkeypatch.setenv("SHOAL_KERNELS", "reference")
    return state


def load(checkpoint, **settings):
    small = {"max_batch_tokens": 16, "max_model_len": 256, "memory_fraction": 0.8, "threads": 1}
    return LLM(checkpoint[0], device="cpu", **small | settings)


def test_overlapped_steps_on_graphs_give_transformers_tokens(checkpoint, cuda, monkeypatch):
    ahead, resolve = [], GraphExecutor.resolve
    monkeypatch.setattr(GraphExecutor, "resolve", lambda *args: ahead.append(1) or resolve(*args))
    prompts = random_tokens([30, 3, 11, 20, 7], 259)
    with load(checkpoint, block_size=4, num_blocks=24) as llm:
        results = llm.generate_batch(prompts, max_new_tokens=20, progress_bar=False)
        stats = llm.stats()
    for prompt, result in zip(prompts, results, strict=True):
        expected = checkpoint[1].generate(torch.tensor([prompt]), max_new_tokens=20)
        assert result.token_ids == expected[0, len(prompt) :].tolist()
    assert stats.preemptions > 0
    assert cuda.replays >= stats.steps / 2
    assert len(ahead) >= stats.steps / 2


def test_the_pool_gets_what_the_profiled_peak_leaves(checkpoint, cuda):
    def blocks(peak):
        cuda.peak = peak
        with load(checkpoint) as llm:
            return llm.stats().total_blocks

    block = 2 * 2 * 3 * 16 * 16 * 4  # layers, keys and values, heads, their size, tokens, bytes
    assert blocks(4 * MIB) == (400 * MIB - gpu.DRIVER_BYTES - 4 * MIB) // block
    with pytest.raises(SetupError, match="not enough memory"):
        blocks(40 * MIB)


def test_running_out_of_memory_in_the_rehearsal_says_what_to_lower(checkpoint, cuda, monkeypatch):
    def rehearse(rank):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(gpu, "rehearse", rehearse)
    with pytest.raises(SetupError, match="lower --max-batch-tokens"):
        load(checkpoint)


@pytest.mark.parametrize("fault", [torch.OutOfMemoryError, torch.AcceleratorError])
def test_a_device_fault_makes_the_engine_unavailable(checkpoint, cuda, fault):
    """That is the error on which a gateway moves a stream."""
    with load(checkpoint) as llm:
        cuda.fault = fault("the device failed")
        with pytest.raises(Unavailable, match="the device failed"):
            llm.submit([5, 6], max_new_tokens=4).result(60)
        with pytest.raises(Unavailable):
            llm.submit([5, 6], max_new_tokens=4)


def test_an_assistant_loads_on_the_gpu_of_rank_0(checkpoint, monkeypatch):
    """Under Ray a rank may see every GPU of its node, those of other replicas too."""
    opened, launcher, model = [], ChildProcesses(), str(checkpoint[0])
    monkeypatch.setattr(launcher, "place", lambda size: [Placement(gpu=3)])
    monkeypatch.setattr(group, "open_device", lambda kind, index: opened.append(index) or Device())
    settings = EngineSettings(model=model, device="cpu", assistant_models={"draft": model})
    start_engine(settings, print, launcher=launcher).close()
    assert opened == [3, 3]


def test_graphs_can_be_switched_off(checkpoint, cuda, monkeypatch):
    monkeypatch.setenv("SHOAL_CUDA_GRAPHS", "0")
    with load(checkpoint) as llm:
        assert len(llm.submit([5, 6], max_new_tokens=4, ignore_eos=True).result(60).token_ids) == 4
    assert cuda.replays == 0
