"""Exchanges with known results, which all ranks make at once before they trust the group.

Each trial makes all its exchanges before it judges any, so that no rank leaves another waiting.
"""

import threading
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from shoal.worker.collectives import symmetric_memory
from shoal.worker.collectives.interface import Collective
from shoal.worker.collectives.symmetric_memory import OneShotSum

ONE_SHOT_TIMEOUT_S = 20.0
_SIZES = (16, 16 << 10, 2 << 20)  # in bytes; NCCL has a protocol for each

Outcome = tuple[str, Tensor | None, Tensor | None]  # of what, the result, and the right one


def try_exchanges(group: Collective, device: torch.device, dtype: torch.dtype) -> None:
    """Every kind that a step makes."""
    parts = _parts(group.size, 64).to(dtype)
    own, widths, joined = parts[group.rank, None].to(device), [64] * group.size, parts.view(1, -1)
    token_ids = parts.int()
    _judge(
        *_sums(group.all_reduce, group, device, [dtype], _SIZES),
        ("a gather", group.gather_columns(own, widths), None if group.rank else joined),
        ("an all-gather", group.all_gather_columns(own, widths), joined),
        ("a broadcast", group.broadcast(token_ids[group.rank].to(device, copy=True)), token_ids[0]),
    )


def try_one_shot(one_shot: OneShotSum, group: Collective, device: torch.device) -> None:
    """On the numbers that the plain sum has passed on, and up to the largest size that it takes."""
    sizes, is_late = (*_SIZES[:2], symmetric_memory.MAX_BYTES), threading.Event()

    def give_up() -> None:
        is_late.set()
        one_shot.release()

    timer = threading.Timer(ONE_SHOT_TIMEOUT_S, give_up)
    timer.start()
    try:
        outcomes = [*_sums(one_shot, group, device, symmetric_memory.DTYPES, sizes)]
        torch.cuda.synchronize(device)
    finally:
        timer.cancel()
        timer.join()
    if is_late.is_set():
        raise TimeoutError(f"it did not end within {ONE_SHOT_TIMEOUT_S:g} s")
    _judge(*outcomes)


def _sums(
    all_reduce: Callable[[Tensor], Tensor],
    group: Collective,
    device: torch.device,
    dtypes: Sequence[torch.dtype],
    sizes: Sequence[int],
) -> Iterator[Outcome]:
    cases = [_parts(group.size, n // dtype.itemsize).to(dtype) for dtype in dtypes for n in sizes]
    # All are uploaded first, so that the sums follow each other as closely as a step's do.
    inputs = [parts[group.rank].to(device, copy=True) for parts in cases]
    for parts, own in zip(cases, inputs, strict=True):
        yield f"a sum of {len(own)} {own.dtype}", all_reduce(own), parts.sum(0)


def _parts(ranks: int, count: int) -> Tensor:
    """A row for each rank, of integers so small that any dtype sums them exactly, in any order."""
    random = torch.Generator().manual_seed(count)
    return torch.randint(max(256 // ranks, 2), (ranks, count), generator=random, dtype=torch.uint8)


def _judge(*outcomes: Outcome) -> None:
    for what, result, expected in outcomes:
        if expected is not None and (result is None or not torch.equal(result.cpu(), expected)):
            raise ArithmeticError(f"{what} came out wrong")
