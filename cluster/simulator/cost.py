"""What stands in for the ranks: a step's duration as a sum over the work in it."""

from collections.abc import Iterable
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field


class Work(NamedTuple):
    """The size of one step, or of several added up."""

    steps: int = 0
    sequences: int = 0
    tokens: int = 0
    context_tokens: int = 0  # whose KV is read
    token_pairs: int = 0  # of a query and a key

    @classmethod
    def of_step(cls, spans: Iterable[tuple[int, int]]) -> "Work":
        """For a step that computes these (start, end) positions, one pair per sequence."""
        sequences = tokens = context_tokens = twice_the_pairs = 0
        for start, end in spans:
            sequences += 1
            tokens += end - start
            context_tokens += end
            twice_the_pairs += (end - start) * (start + end + 1)
        return cls(1, sequences, tokens, context_tokens, twice_the_pairs // 2)

    @classmethod
    def of_decoding(cls, steps: int, sequences: int, context_tokens: int) -> "Work":
        """For `steps` steps of one token each, starting from `context_tokens` in all."""
        read = steps * context_tokens + sequences * steps * (steps + 1) // 2
        return cls(steps, steps * sequences, steps * sequences, read, read)


class CostModel(BaseModel):
    """Seconds for each unit of `Work`.

    The defaults are arithmetic and not a measurement: an 8B model in bfloat16 on a device that
    sustains 2.3 TB/s and 500 TFLOP/s.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    step_s: float = Field(default=7e-3, gt=0, description="Reading the weights, but for experts.")
    experts_s: float = Field(default=0, ge=0, description="Reading every expert once.")
    expert_share: float = Field(
        default=1, ge=0, le=1, description="The share of the experts that one token uses."
    )
    sequence_s: float = Field(default=1e-5, ge=0, description="Scheduling, sampling and streaming.")
    token_s: float = Field(default=3.2e-5, ge=0, description="Matrix products.")
    context_token_s: float = Field(default=5.7e-8, ge=0, description="Reading a token's KV.")
    token_pair_s: float = Field(default=1e-9, ge=0, description="Attention's arithmetic.")
    host_token_s: float = Field(default=5.2e-6, ge=0, description="Its KV, from host memory.")
    disk_token_s: float = Field(default=2.6e-5, ge=0, description="Its KV, from a disk.")
    peer_token_s: float = Field(default=1.3e-5, ge=0, description="Its KV, from another replica.")
    fetch_s: float = Field(default=0.02, ge=0, description="Starting to read a disk or a peer.")
    request_s: float = Field(
        default=5e-3, ge=0, description="From the client to the replica and back."
    )
    startup_s: float = Field(
        default=60, ge=0, description="From wanting a replica to its being ready."
    )

    def seconds(self, work: Work) -> float:
        # A step reads the experts that any of its tokens chose, each as if at random.
        experts_read = 1 - (1 - self.expert_share) ** (work.tokens / max(work.steps, 1))
        return float(
            (self.step_s + self.experts_s * experts_read) * work.steps
            + self.sequence_s * work.sequences
            + self.token_s * work.tokens
            + self.context_token_s * work.context_tokens
            + self.token_pair_s * work.token_pairs
        )
