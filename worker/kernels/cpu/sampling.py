"""Sampling's arithmetic, on the C library: a row per task, and no sorting."""

from array import array
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from shoal.engine.sampling.ops import Filter, SamplingOps
from shoal.worker.kernels.cpu.library import CPU, Routines


class CpuSamplingOps(SamplingOps):
    def __init__(self, routines: Routines, threads: int) -> None:
        self._routines, self._threads = routines, threads

    def warp(self, scores: Tensor, filters: Sequence[Filter]) -> None:
        if not _is_plain(scores, len(filters)):
            return super().warp(scores, filters)
        table = array("d", chain.from_iterable(filters))
        self._routines.warp(self._threads, scores.data_ptr(), *scores.shape, table.buffer_info()[0])

    def argmax(self, scores: Tensor) -> Tensor:
        if not _is_plain(scores, scores.shape[0]):
            return super().argmax(scores)
        return self._pick(scores, None)

    def draw(self, scores: Tensor, uniforms: Sequence[float]) -> Tensor:
        if not _is_plain(scores, len(uniforms)):
            return super().draw(scores, uniforms)
        points = array("d", uniforms)
        return self._pick(scores, points.buffer_info()[0])

    def _pick(self, scores: Tensor, uniforms: int | None) -> Tensor:
        tokens = torch.empty(scores.shape[0], dtype=torch.int64, device=CPU)
        self._routines.pick(
            self._threads, scores.data_ptr(), *scores.shape, uniforms, tokens.data_ptr()
        )
        return tokens


def _is_plain(scores: Tensor, rows: int) -> bool:
    """Whether the library may read these scores as one array."""
    dense = scores.is_cpu and scores.dtype == torch.float32 and scores.is_contiguous()
    return dense and scores.shape[0] == rows
