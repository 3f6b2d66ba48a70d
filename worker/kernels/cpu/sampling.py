"""Sampling's arithmetic, on the C library: a row per task, and no sorting."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shoal.engine.sampling.ops import Filter, SamplingOps
from shoal.worker.kernels.cpu.library import CPU, Routines, ffi, pointer


class CpuSamplingOps(SamplingOps):
    def __init__(self, routines: Routines, threads: int) -> None:
        self._routines, self._threads = routines, threads

    def warp(self, scores: Tensor, filters: Sequence[Filter]) -> None:
        if not _is_plain(scores, len(filters)):
            return super().warp(scores, filters)
        self._routines.warp(self._threads, pointer(scores), *scores.shape, list(filters))

    def keep_allowed(self, scores: Tensor, rows: Sequence[int], masks: NDArray[np.uint8]) -> None:
        width, words = scores.shape[1], masks.shape[1] // 4
        if not _is_plain(scores, scores.shape[0]) or 32 * words < width or rows[-1] >= len(scores):
            return super().keep_allowed(scores, rows, masks)
        bits = ffi.from_buffer("uint32_t[]", masks)
        self._routines.keep_allowed(
            self._threads, pointer(scores), width, list(rows), len(rows), bits, words
        )

    def argmax(self, scores: Tensor) -> Tensor:
        if not _is_plain(scores, scores.shape[0]):
            return super().argmax(scores)
        return self._pick(scores, ffi.NULL)

    def draw(self, scores: Tensor, uniforms: Sequence[float]) -> Tensor:
        if not _is_plain(scores, len(uniforms)):
            return super().draw(scores, uniforms)
        return self._pick(scores, list(uniforms))

    def _pick(self, scores: Tensor, uniforms: object) -> Tensor:
        tokens = torch.empty(scores.shape[0], dtype=torch.int64, device=CPU)
        self._routines.pick(
            self._threads, pointer(scores), *scores.shape, uniforms, pointer(tokens)
        )
        return tokens


def _is_plain(scores: Tensor, rows: int) -> bool:
    """Whether the library may read these scores as one array."""
    dense = scores.is_cpu and scores.dtype == torch.float32 and scores.is_contiguous()
    return dense and scores.shape[0] == rows
