"""Reads log-probabilities off the device as one small table."""

import torch
from torch import Tensor

from shoal.engine.messages import TokenLogprob
from shoal.engine.sampling.download import Download
from shoal.engine.sampling.ops import log_softmax, to_device

FLOOR = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot carry


def logprob_table(logprobs: Tensor, token_ids: Tensor, num_top: int) -> Tensor:
    """float64 rows: the token's log-probability, then the best ones, then their ids."""
    top = logprobs.topk(min(num_top, logprobs.shape[1]))
    values = torch.cat([logprobs.gather(1, token_ids.unsqueeze(1)), top.values], dim=1)
    finite = values.nan_to_num(FLOOR).clamp(min=FLOOR)
    return torch.cat([finite.double(), top.indices.double()], dim=1)


def read_logprob(row: list[float], token_id: int) -> TokenLogprob:
    width = len(row) // 2
    top = sorted(zip(map(int, row[1 + width :]), row[1 : 1 + width], strict=True), key=_best_first)
    return TokenLogprob(token_id, row[0], top)


class PendingLogprobs:
    """Of one token in each row, on their way from the device."""

    def __init__(self, logits: Tensor, token_ids: list[int], num_top: int) -> None:
        ids = to_device(token_ids, torch.int64, logits.device)
        self._token_ids = token_ids
        self._table = Download(logprob_table(log_softmax(logits), ids, num_top))

    def wait(self) -> list[TokenLogprob]:
        return list(map(read_logprob, self._table.wait(), self._token_ids))

    def read(self) -> list[TokenLogprob]:
        """As `Download.read`."""
        return list(map(read_logprob, self._table.read(), self._token_ids))


def _best_first(entry: tuple[int, float]) -> tuple[float, int]:
    return -entry[1], entry[0]
