"""Two warpers whose versions in transformers wait for the device, to validate a distribution."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import Categorical

from shoal.engine.sampling.ops import BANNED

_TOP_H_CANDIDATES = 100


@dataclass(frozen=True, slots=True)
class TopH:
    """Keeps the best tokens for as long as they hold at most this share of the entropy."""

    share: float

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        best = scores.topk(min(_TOP_H_CANDIDATES, scores.shape[1]))
        among = Categorical(logits=best.values, validate_args=False)
        running = (-among.probs * among.probs.log()).cumsum(1)
        fits = running <= self.share * among.entropy()[:, None]  # type: ignore[no-untyped-call]
        fits[:, 0].fill_(True)
        kept = best.values.masked_fill(~fits, BANNED)
        return torch.full_like(scores, BANNED).scatter_(1, best.indices, kept)


@dataclass(frozen=True, slots=True)
class EtaCutoff:
    """Bans tokens less likely than the cutoff, which falls where the entropy is high."""

    cutoff: float
    num_kept: int  # at least

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        entropy = Categorical(logits=scores, validate_args=False).entropy()  # type: ignore[no-untyped-call]
        least = (self.cutoff**0.5 * (-entropy).exp()).clamp(max=self.cutoff)
        last_safe = scores.topk(min(self.num_kept, scores.shape[1])).values[:, -1:]
        is_unlikely = scores.softmax(1) < least[:, None]
        return scores.masked_fill(is_unlikely & (scores < last_safe), BANNED)
