"""The rules of the simulation that no seeded fault depends on."""

import pytest
import torch

from tests.simulated_cuda.device.gpu import GPUS, Fault, Wait, faults

WAITING = {
    "item": lambda x: x[0].item(),
    "tolist": lambda x: x.tolist(),
    "truth": lambda x: bool(x.any()),
    "download": lambda x: x.cpu(),
    "upload": lambda x: torch.tensor([1], device="cuda"),
    "pageable upload": lambda x: x.copy_(torch.ones(4), non_blocking=True),
    "list of indices": lambda x: x[[0, 2]],
    "mask": lambda x: x[x > 1],
    "nonzero": lambda x: x.nonzero(),
    "bincount": lambda x: x.long().bincount(),
    "repeats": lambda x: x.repeat_interleave(x.long()),
}
NOT_WAITING = {
    "host scalar": lambda x: x * torch.tensor(2.0) % 3,
    "pinned upload": lambda x: torch.ones(4).pin_memory().to("cuda", non_blocking=True),
    "masked fill": lambda x: x.__setitem__(x > 1, 0),
}
REFUSED = {
    "two GPUs": lambda x: x + x.to("cuda:1"),
    "device indices for a host tensor": lambda x: torch.ones(4)[x.long()],
    "a host scalar as the result": lambda x: torch.tensor(1.0).add_(x[0]),
    "a product of integers": lambda x: x.long()[None] @ x.long()[:, None],
    "a generator of the CPU": lambda x: x.uniform_(generator=torch.Generator()),
}


@pytest.fixture
def x():
    return torch.arange(4.0, device="cuda")


@pytest.mark.parametrize("name", WAITING | NOT_WAITING)
def test_waits_are_counted(x, name):
    (WAITING | NOT_WAITING)[name](x)
    assert any(isinstance(entry, Wait) for entry in GPUS[0].log) == (name in WAITING)


@pytest.mark.parametrize("name", REFUSED)
def test_what_cuda_refuses_is_refused(x, name):
    with pytest.raises(Fault):
        REFUSED[name](x)
    faults.clear()


def test_new_memory_holds_garbage():
    assert torch.empty(3, device="cuda").isnan().all()


def test_an_index_out_of_range_breaks_the_gpu_for_good(x):
    with pytest.raises(torch.AcceleratorError):
        x[x.long() + 1]
    with pytest.raises(torch.AcceleratorError):
        x + 1


def test_an_event_completes_only_the_copies_before_it(x):
    first = x.to("cpu", non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    second = x.to("cpu", non_blocking=True)
    event.synchronize()
    assert first.tolist() == [0, 1, 2, 3]
    assert second.isnan().all()


def test_a_capture_computes_nothing_and_a_replay_reads_what_is_there_now(x):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = x.add_(1) * 2
    assert x.tolist() == [0, 1, 2, 3]
    assert doubled.isnan().all()
    x.fill_(5)
    graph.replay()
    assert doubled.tolist() == [12] * 4
