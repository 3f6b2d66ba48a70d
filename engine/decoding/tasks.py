"""The language between decoding strategies and the engine.

A strategy is a generator. It yields what it needs next (an `Effect`, such as `Score` or `Draw`),
the engine serves that for all requests at once, and the strategy carries on with the answer.
"""

from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from msgspec import Struct
from torch import Tensor

from shoal.engine.inputs import Adapter, Inputs
from shoal.engine.messages import Event, TokenLogprob
from shoal.engine.scheduling.scheduler import Scheduler
from shoal.engine.scheduling.sequence import Sequence, Ticket

if TYPE_CHECKING:
    from shoal.engine.sampling.pipeline import Pipeline

T = TypeVar("T")


# What is made for every token is a `Struct`, which takes a fifth of a named tuple's time.


class Rows(Struct, gc=False):
    """Consecutive rows of a step's logits. They are valid until the strategy's next `Score`."""

    logits: Tensor
    first: int
    length: int = 1

    def tensor(self) -> Tensor:
        return self.logits[self.first : self.first + self.length]

    def row(self, offset: int) -> "Rows":
        return Rows(self.logits, self.first + offset)


class Score(NamedTuple):
    """Compute these sequences to their ends. Answered with one `Rows` for each."""

    sequences: list[Sequence]


class Hold(Enum):
    """Whether the next step waits for a draw, where the device could be given it sooner."""

    NEVER = auto()
    IF_CHEAP = auto()  # among many others, the task sits that step out instead
    ALWAYS = auto()


# Or else the sequences that are certain to take the token and be scored next. Their next step is
# planned before the token is known.
Sequel = Hold | list[Sequence]


class Draw(Struct, gc=False):
    """Choose a token from one row. Answered with a `Pick`."""

    scores: Rows
    pipeline: "Pipeline"
    uniform: float | None  # None takes the best token
    own_logits: Rows  # the model's own, where guidance has replaced `scores`
    sequel: Sequel = Hold.ALWAYS


class Decode(Struct, gc=False):
    """`Score` a sequence's last token and `Draw` from its row, in one effect."""

    sequence: Sequence
    pipeline: "Pipeline"
    uniform: float | None
    sequel: Sequel


class DrawEach(NamedTuple):
    """Make several draws in one batch. Answered with a `Pick`, or the error, of each."""

    draws: list[Draw]
    sequel: Hold


class Pick(Struct, gc=False):
    token_id: int
    logprob: TokenLogprob | None = None
    scores: Tensor | None = None  # processed, [1, vocabulary], if the pipeline keeps them


class Propose(NamedTuple):
    """Ask for likely next tokens. `serve` is called once with all the proposals that name it."""

    serve: Callable[[list[Any]], list[Any]]
    proposal: Any


class Bid(NamedTuple):
    """Ask for the next step's spare room. Answered with how many guesses are worth checking."""

    chances: list[float]  # that each guess is kept, and so that all before it are
    sequences: list[Sequence]  # that would each take the guesses
    runs_model: bool  # to make the guesses, which a lookup does not


class Await(NamedTuple):
    """Sit out the steps until another thread has done some work. Its error ends the request.

    The task's sequences must have nothing left to score, so append their next tokens after this.
    """

    work: Future[None]


Effect = Score | Draw | Decode | DrawEach | Propose | Bid | Await
Steps = Generator[Effect, Any, T]


@dataclass(eq=False, slots=True)
class Job:
    """A request inside an engine: its tasks and the sequences that they own."""

    id: str
    ticket: Ticket
    strategy: Callable[["Job"], Steps[None]]
    created_at: float = 0.0  # on `time.monotonic`'s clock
    adapter: Adapter | None = None
    error: Exception | None = None  # why it failed, for a caller in this process

    # The engine fills in the rest.
    scheduler: Scheduler = field(init=False)
    emit: Callable[[Event], None] = field(init=False)
    spawn: Callable[[Steps[None]], None] = field(init=False)  # runs another task beside this one
    queued_s: float | None = None
    sequences: set[Sequence] = field(default_factory=set)
    num_tasks: int = 0
    num_drafted: int = 0
    num_accepted: int = 0
    num_failed_drafts: int = 0
    closed: bool = False

    def add(self, inputs: Inputs) -> Sequence:
        sequence = self.scheduler.add(self.ticket, inputs)
        self.sequences.add(sequence)
        return sequence

    def fork(self, parent: Sequence) -> Sequence:
        child = self.scheduler.fork(parent)
        self.sequences.add(child)
        return child

    def remove(self, sequence: Sequence) -> None:
        self.sequences.remove(sequence)
        self.scheduler.remove(sequence)


@dataclass(eq=False, slots=True)
class Task:
    """One running generator of a job."""

    job: Job
    steps: Steps[None]
    awaited: dict[Sequence, list[Rows]] = field(default_factory=dict)  # what has come so far
    num_missing: int = 0
