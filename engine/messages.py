"""What goes into an engine and what comes out. Plain data, with no torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import msgspec

from shoal.engine.chat.reply_plan import ReplyPlan
from shoal.engine.images.placed import PlacedImage
from shoal.engine.inputs import Adapter
from shoal.engine.options.model import Options
from shoal.engine.options.traits import Compiled
from shoal.engine.pooling.marks import TextMarks
from shoal.engine.scheduling.share import ONE_SHARE, FairShare

# "stop": EOS, a stop token, string or pattern, or a criterion. "time": `max_time`.
# "tool_calls": the same as "stop", after a call.
FinishReason = Literal["stop", "length", "time", "tool_calls"]


class ChoiceProgress(msgspec.Struct, frozen=True):
    """How much of one choice its reader already has."""

    token_ids: list[int]
    text_offset: int = 0  # code points of text
    finished: bool = False


@dataclass(frozen=True, slots=True)
class Request:
    """One prompt and all of its choices. An encoder-decoder model encodes `prompt_ids`."""

    id: str
    prompt_ids: list[int]
    options: Options  # with defaults merged in; a request that can be resumed carries its seed
    # One entry per choice. Deltas carry on from there, and finished choices send none.
    # Beams start again, and send only what is missing.
    resume: list[ChoiceProgress] | None = None
    elapsed_s: float = 0.0  # spent before this attempt; counts against `max_time`
    opens_text: bool = False  # the output is a new chat turn, and not more of the prompt's text
    share: FairShare = ONE_SHARE
    reply_plan: ReplyPlan | None = None  # for a chat whose reply has markup
    adapter: Adapter | None = None
    images: tuple[PlacedImage, ...] = ()
    pooling: TextMarks | None = None  # if set, the answer is the prompt's vector, and no tokens
    shares_place: bool = False  # with another text of its call

    @property
    def must_be_whole(self) -> bool:
        """Whether all of its answer is a document or a call, which nothing may cut."""
        plan = self.reply_plan
        return self.options.structured_output is not None or bool(plan and plan.must_call)

    @property
    def num_places(self) -> int:
        """What it takes of a queue or a quota. Texts are brief, so they share places."""
        return self.options.num_sequences * (not self.shares_place)

    @property
    def is_slow_to_prepare(self) -> bool:
        return self.is_constrained or bool(self.options.in_use(Compiled))

    @property
    def is_constrained(self) -> bool:
        plan = self.reply_plan
        return self.must_be_whole or bool(plan and any(tool.strict for tool in plan.tools))


class TokenLogprob(msgspec.Struct, array_like=True, frozen=True):
    """A token's log-probability and the likeliest alternatives, best first. Always finite."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]] = []


class ToolCallDelta(msgspec.Struct):
    """A piece of a call. The first has the id and the name."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


class Delta(msgspec.Struct, array_like=True, tag=0):
    """New output of one choice. The last delta of each choice has a `finish_reason`."""

    request_id: str
    choice: int
    position: int  # how many tokens of this choice came before these
    token_ids: list[int]
    text: str  # may lag behind the tokens: partial characters and possible stops are held back
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the stop string or stop token that matched
    logprobs: list[TokenLogprob] | None = None  # one for each of `token_ids`
    # With position 0 only: one for each prompt token, the first None.
    prompt_logprobs: list[TokenLogprob | None] | None = None
    cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    queued_s: float | None = None  # on an attempt's first delta: the wait for its first step
    score: float | None = None  # a finished beam's score
    # With `logprobs`: where each token starts in the choice's text, had no stop string cut it.
    text_starts: list[int] | None = None
    # Of a chat. Reasoning comes before `text`, and calls come after it.
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = []
    reasoning_tokens: int = 0  # of this choice so far
    vector: bytes | None = None  # of a pooled prompt: little-endian float32


def joined_calls(pieces: Iterable[ToolCallDelta]) -> list[ToolCallDelta]:
    """One piece for each call."""
    by_call: dict[int, list[ToolCallDelta]] = {}
    for piece in pieces:
        by_call.setdefault(piece.index, []).append(piece)
    return [
        msgspec.structs.replace(own[0], arguments="".join(piece.arguments for piece in own))
        for own in by_call.values()
    ]


class Failure(msgspec.Struct, array_like=True, tag=1):
    """Ends a request and all of its choices. `errors.error_for` makes it an exception."""

    request_id: str
    code: str
    message: str


Event = Delta | Failure


class EngineStats(msgspec.Struct, frozen=True):
    """A snapshot taken between two steps."""

    total_blocks: int
    free_blocks: int  # cached blocks that no request uses count as free
    running: int  # requests that hold blocks
    waiting: int  # requests that hold none
    queued_blocks: int = 0  # still needed by prompts that are waiting or part-way through prefill
    longest_wait_s: float = 0.0  # of the requests that have not had a step yet
    state_blocks: int = 0  # the recurrent state of each running sequence
    adapters: tuple[str, ...] = ()  # the digests of those that are resident
    keeps_kv: bool = True  # False for an encoder, whose blocks are scratch for one step
    host_blocks: int = 0  # that the host tier has room for
    used_host_blocks: int = 0
    disk_bytes: int = 0  # of all the engines that share the disk tier's folder
    prompt_token_s: float = 0.0  # that a prompt token has lately taken to compute; 0 until known
    # Counters since the engine started
    served: int = 0
    steps: int = 0
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    failed_drafts: int = 0
    encoded_images: int = 0
    host_tokens: int = 0  # restored from there
    disk_tokens: int = 0
    damaged_pages: int = 0
    # KV that has moved between replicas, which the engine leaves to its replica to count
    fetched_tokens: int = 0
    fetched_bytes: int = 0
    fetch_seconds: float = 0.0  # spent on `fetched_bytes`
    failed_fetches: int = 0
    sent_bytes: int = 0
    warmed_bytes: int = 0  # fetched as it started, before any request asked
    handovers: int = 0  # streams whose KV it fetched while they still ran elsewhere
