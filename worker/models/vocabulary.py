"""The embedding and the output projection, each split among the ranks by token."""

import torch
from torch import Tensor

from shoal.worker.collectives.interface import Collective
from shoal.worker.kernels.interface import Kernels
from shoal.worker.kernels.operands import Linear
from shoal.worker.models.sharding import split_width


class VocabularySlice:
    def __init__(self, size: int, kernels: Kernels, collective: Collective) -> None:
        parts = split_width(size, collective.size)
        self.tokens = parts[collective.rank]
        self._widths = [len(part) for part in parts]
        self.size, self._kernels, self._collective = size, kernels, collective

    def embed(self, token_ids: Tensor, table: Linear) -> Tensor:
        if self._collective.size == 1:
            return self._look_up(table, token_ids)
        wanted = token_ids - self.tokens.start
        rows = wanted.clamp(0, len(self.tokens) - 1)
        embeddings = self._look_up(table, rows)
        return self._collective.all_reduce(embeddings.masked_fill_((rows != wanted)[:, None], 0))

    def _look_up(self, table: Linear, rows: Tensor) -> Tensor:
        return self._kernels.adapted(self._kernels.weight_rows(table, rows), rows, table)

    def logits(self, states: Tensor, head: Linear) -> Tensor | None:
        if not len(states):
            return torch.empty(0, self.size, dtype=torch.float32, device=states.device)
        own = self._kernels.adapted(self._kernels.logits(states, head), states, head)
        if self._collective.exact:
            return self._collective.gather_columns(own, self._widths)
        # Half the bytes. cuBLAS has already rounded them to this dtype, as it does in transformers.
        logits = self._collective.gather_columns(own.to(self._kernels.dtype), self._widths)
        return None if logits is None else logits.float()
