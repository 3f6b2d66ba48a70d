"""A request after validation: all that a strategy needs to know about it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from shoal.engine.chat.reading.tokens import TokenReader
from shoal.engine.decoding.drafting.governor import Governor
from shoal.engine.decoding.drafting.head_passes import HeadPasses
from shoal.engine.inputs import Adapter, Inputs
from shoal.engine.messages import ChoiceProgress, FinishReason
from shoal.engine.options.model import Options
from shoal.engine.sampling.ops import SamplingOps
from shoal.engine.sampling.pipeline import Processor
from shoal.engine.sampling.randomness import Randomness
from shoal.engine.text.detokenizer import TokenDecoder
from shoal.engine.text.stop_pattern import StopPattern

# transformers' signature: (input_ids, the scores of every step so far or None) -> one flag per row
Criterion = Callable[[Tensor, Any], Any]


class Proposer(Protocol):
    """A second model that drafts, such as an `Assistant`."""

    def propose(self, proposals: list[Any]) -> list[list[int] | str]: ...

    def report(self, job: Any, fault: str) -> None: ...


@dataclass(frozen=True, slots=True)
class Prompt:
    """One row of input. Processors see padding, as they do in transformers; the model does not."""

    inputs: Inputs
    shown_ids: list[int]  # its tokens, padded
    input_ids: list[int]  # the caller's row, which the encoder penalties read
    negative_ids: list[int] | None = None  # for guidance

    @property
    def token_ids(self) -> list[int]:
        return self.inputs.token_ids


@dataclass(slots=True)
class Recording:
    """The tensors of each step, for transformers' output classes."""

    scores: list[Tensor] | None = None
    logits: list[Tensor] | None = None
    beam_tokens: list[list[int]] = field(default_factory=list)  # what each row was fed next
    beam_parents: list[list[int]] = field(default_factory=list)  # and which row it continued
    beam_indices: dict[int, list[int]] = field(default_factory=dict)  # by choice

    def add(self, scores: Tensor | None, logits: Tensor) -> None:
        if self.scores is not None and scores is not None:
            self.scores.append(scores)
        if self.logits is not None:
            self.logits.append(logits)


@dataclass(frozen=True, slots=True)
class Hooks:
    """What only a caller in the same process can add to a request."""

    processors: list[Processor] = field(default_factory=list)
    criteria: list[Criterion] = field(default_factory=list)
    allowed_tokens: Callable[[int, Tensor], list[int]] | None = None
    assistant: Proposer | None = None
    adapter: Adapter | None = None  # for the `Request` that these go with
    recording: Recording | None = None
    first_choice: int = 0  # where a batch is split into jobs, each keeps its rows' random numbers
    wants_text: bool = True

    @property
    def sees_batch(self) -> bool:
        """Whether the caller would notice if the rows of a batch did not move in step."""
        return bool(self.processors or self.criteria or self.allowed_tokens or self.recording)


@dataclass(frozen=True, slots=True)
class Generation:
    prompts: list[Prompt]  # of one shown length; several only for a batch in lock step
    options: Options
    hooks: Hooks
    seed: int
    max_new_tokens: int
    eos_ids: list[int]
    stop_ids: frozenset[int]  # the tokens that end a choice
    stop_pattern: StopPattern | None
    named_in_stops: dict[int, str]  # special tokens that the text leaves out, and a stop spells
    opens_text: bool  # whether the output is decoded with no prompt before it
    reading: TokenReader | None  # for a chat whose reply has markup; each choice forks it
    is_constrained: bool  # by a grammar
    deadline: float | None  # of `max_time`
    resume: list[ChoiceProgress] | None
    healed_chars: int  # the start of the output that token healing took from the prompt
    # Each call makes fresh objects, as they may keep state.
    own_processors: Callable[[], list[Processor]]
    own_criteria: Callable[[], list[Criterion]]
    assistant: Proposer | None
    governor: Governor | None  # if the engine drafts for requests that do not ask it to
    head: HeadPasses | None  # if it has a draft head for that
    vocabulary: TokenDecoder | None
    vocab_size: int
    device: torch.device
    asynchronous: bool  # whether the device works on while the host plans
    ops: SamplingOps

    @property
    def prompt_len(self) -> int:
        return len(self.prompts[0].shown_ids)

    @property
    def num_beams(self) -> int:
        return self.options.num_beams or 1

    @property
    def width(self) -> int:
        """Rows per prompt."""
        return max(self.num_beams, self.options.num_choices)

    def randomness(self, choice: int) -> Randomness:
        return Randomness(self.seed, self.hooks.first_choice + choice)

    def uniform(self, choice: int, position: int) -> float | None:
        return self.randomness(choice).uniform(position) if self.options.samples else None

    def limit_reached(self, num_tokens: int) -> FinishReason | None:
        if num_tokens >= self.max_new_tokens:
            return "length"
        if self.deadline is not None and time.monotonic() > self.deadline:
            return "time"
        return None

    def criteria_met(self, criteria: list[Criterion], input_ids: Tensor) -> list[bool]:
        recording = self.hooks.recording
        scores = tuple(recording.scores) if recording and recording.scores is not None else None
        met = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
        for criterion in criteria:
            met = met | criterion(input_ids, scores)
        return [bool(flag) for flag in met.tolist()]
