"""Reads log-probabilities off the device as one small table."""

import torch
from torch import Tensor

from shoal.engine.messages import TokenLogprob
from shoal.engine.sampling.ops import log_softmax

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


def token_logprobs(logits: Tensor, token_ids: list[int], num_top: int) -> list[TokenLogprob]:
    """One for each row. It waits for the device."""
    ids = torch.tensor(token_ids, device=logits.device)
    table = logprob_table(log_softmax(logits), ids, num_top).tolist()
    return [read_logprob(row, i) for row, i in zip(table, token_ids, strict=True)]


def _best_first(entry: tuple[int, float]) -> tuple[float, int]:
    return -entry[1], entry[0]
