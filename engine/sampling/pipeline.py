"""What happens to one choice's logits before a token is drawn, in the order that it happens."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from shoal.engine.sampling.ops import Filter, to_device
from shoal.engine.sampling.penalties import Penalties

# transformers' signature: (input_ids [rows, length], scores [rows, vocabulary]) -> scores
Processor = Callable[[Tensor, Tensor], Tensor]


class History:
    """A choice's `input_ids`. The tensor is only made for requests whose processors read it."""

    def __init__(self, token_ids: list[int]) -> None:
        self.token_ids = token_ids[:]
        self._tensor: Tensor | None = None

    def tensor(self, device: torch.device) -> Tensor:
        known = 0 if self._tensor is None else self._tensor.shape[1]
        if self._tensor is None or known < len(self.token_ids):
            new = to_device([self.token_ids[known:]], torch.int64, device)
            self._tensor = new if self._tensor is None else torch.cat([self._tensor, new], dim=1)
        return self._tensor


@dataclass(slots=True)
class Pipeline:
    """The common stages are data, which the sampler applies to all requests at once.
    The rare ones are processors, which run between them one request at a time."""

    history: History
    early: list[Processor] = field(default_factory=list)
    penalties: Penalties | None = None
    middle: list[Processor] = field(default_factory=list)
    filter: Filter | None = None
    late: list[Processor] = field(default_factory=list)

    logprobs: int | None = None  # how many alternatives to report
    processed_logprobs: bool = False
    keeps_scores: bool = False

    @property
    def can_look_ahead(self) -> bool:
        """Processors and recordings may keep state, so they must never see a wrong guess."""
        return not (self.early or self.middle or self.late or self.keeps_scores)

    def along(self, guesses: list[int]) -> list["Pipeline"]:
        """Itself, and then itself as it would be after each guess. It must `can_look_ahead`."""
        if (penalties := self.penalties) is None:
            return [self] * (len(guesses) + 1)
        pipelines = [self]
        for guess in guesses:
            penalties = penalties.fork()
            penalties.observe(guess)
            pipelines.append(replace(self, penalties=penalties))
        return pipelines

    def observe(self, token_id: int) -> None:
        self.history.token_ids.append(token_id)
        if self.penalties is not None:
            self.penalties.observe(token_id)
