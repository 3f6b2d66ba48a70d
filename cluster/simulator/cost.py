"""What stands in for the ranks: a step's duration as a sum over the work in it."""

from pydantic import BaseModel, ConfigDict, Field

from shoal.engine.scheduling.step_costs import Work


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
