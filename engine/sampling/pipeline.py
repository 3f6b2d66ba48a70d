"""What happens to one choice's logits before a token is drawn, in the order that it happens."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import Tensor

from shoal.engine.sampling.grammar_mask import GrammarMask
from shoal.engine.sampling.history import History
from shoal.engine.sampling.ops import Filter
from shoal.engine.sampling.penalties import Penalties
from shoal.engine.sampling.rules import Rule

MAX_GUESSES = 64  # in one draft

# transformers' signature: (input_ids [rows, length], scores [rows, vocabulary]) -> scores
Processor = Callable[[Tensor, Tensor], Tensor]


@dataclass(slots=True)
class Pipeline:
    """The common stages are data, which the sampler applies to all requests at once.
    The rare ones are processors, which run between them one request at a time."""

    history: History
    early: list[Processor] = field(default_factory=list)
    penalties: Penalties | None = None
    middle: list[Processor] = field(default_factory=list)
    rules: list[Rule] = field(default_factory=list)
    warpers: list[Processor] = field(default_factory=list)
    filter: Filter | None = None
    late: list[Processor] = field(default_factory=list)

    grammar: GrammarMask | None = None  # one of the above
    logprobs: int | None = None  # how many alternatives to report
    processed_logprobs: bool = False
    keeps_scores: bool = False
    can_look_ahead: bool = False  # whether it may be shown guesses, which can be wrong
    is_bare: bool = field(init=False)  # whether the sampler need only see to its filter and rules

    def __post_init__(self) -> None:
        stages = (self.early, self.penalties, self.middle, self.warpers, self.late)
        self.is_bare = not (any(stages) or self.keeps_scores) and self.logprobs is None

    def along(self, guesses: list[int]) -> list["Pipeline"]:
        """Itself, and then itself as it would be after each guess."""
        pipelines, penalties = [self], self.penalties
        for count, guess in enumerate(guesses, 1):
            if penalties is not None:
                penalties = penalties.fork()
                penalties.observe(guess)
            history = self.history.followed_by(guesses[:count])
            pipelines.append(replace(self, history=history, penalties=penalties))
        return pipelines

    def observe(self, token_id: int) -> None:
        self.history.token_ids.append(token_id)
        if self.penalties is not None:
            self.penalties.observe(token_id)
