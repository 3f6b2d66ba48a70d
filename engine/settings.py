"""How one engine is set up. The server's config extends this, and `LLM` takes the same names."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PlainValidator,
    PositiveFloat,
    model_validator,
)

OWN_HEAD = "mtp"  # as a `draft_head`
PASSAGE_BYTES = 64 << 20  # of host memory, for KV on its way to a disk or another replica

_LONGEST_GAP_S = 10  # more is probably meant as milliseconds
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(value: object) -> object:
    """Read `8GiB`, `8 GB` or `8Gi` as bytes."""
    if not isinstance(value, str):
        return value
    match = _SIZE.fullmatch(value)
    if not match:
        raise ValueError(f"{value!r} is not a size; write it like 8GiB or 500 MB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def _power_of_two(value: int) -> int:
    if value not in (4, 8, 16, 32, 64, 128, 256):
        raise ValueError("must be a power of two from 4 to 256")
    return value


def _off_as_written(value: object) -> object:
    """YAML reads a bare `off` as false."""
    return "off" if value is False else value


def _split_at_commas(value: object) -> object:
    return value.split(",") if isinstance(value, str) else value


def _gap(value: object) -> object:
    if (value := _off_as_written(value)) in ("auto", "off"):
        return value
    with suppress(ValueError):
        if 0 < (seconds := float(str(value))) <= _LONGEST_GAP_S:
            return seconds
    raise ValueError(f"write auto, off, or up to {_LONGEST_GAP_S} seconds, such as 0.1")


def check_adapter_name(name: str) -> str:
    if not (0 < len(name) <= 512 and name.isprintable() and name == name.strip()):
        raise ValueError(
            f"an adapter's name has 1 to 512 printable characters, which {name[:140]!r} has not"
        )
    return name


Size = Annotated[int, BeforeValidator(parse_size), Field(gt=0)]
SizeOrZero = Annotated[int, BeforeValidator(parse_size), Field(ge=0)]
LayerCounts = Annotated[list[Annotated[int, Field(ge=1)]], BeforeValidator(_split_at_commas)]


class KvOffload(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    memory: SizeOrZero | None = Field(
        default=None,
        description="Host memory for each rank, or 0. Unset, GPUs get some and CPUs none.",
    )
    disk: SizeOrZero | None = Field(
        default=None, description="The most that the files in path may take."
    )
    path: str | None = Field(
        default=None,
        min_length=1,
        description="The disk tier's folder. Unset, it is ~/.cache/shoal.",
    )

    @model_validator(mode="after")
    def _has_a_bound(self) -> Self:
        if self.path and self.disk is None:
            raise ValueError("path needs disk, the most that its files may take, such as 100GiB")
        return self

    @property
    def least_memory(self) -> int:
        return max(self.memory or 0, PASSAGE_BYTES if self.disk else 0)

    def folder(self) -> Path:
        """One of its own, which can be private whatever `path` is."""
        return Path(self.path or "~/.cache/shoal").expanduser() / f"kv-{os.geteuid()}"


class EngineSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    model: str = Field(min_length=1, description="A Hub name, or a checkpoint's folder.")
    revision: str | None = Field(None, description="The branch, tag or commit on the Hub.")
    trust_remote_code: bool = Field(False, description="Run code that ships with the checkpoint.")
    hf_overrides: dict[str, JsonValue] = Field(
        {}, description="Values merged into the checkpoint's config.json, nested ones too."
    )
    tokenizer: str | None = Field(
        None,
        min_length=1,
        description="Another tokenizer, with its chat template: a folder or HUB_NAME[@REVISION].",
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto",
        description="The type of weights and KV. auto follows the checkpoint, but on GPUs takes "
        "bfloat16 for float32.",
    )
    quantization: Literal["int8", "int4", "fp8"] | None = Field(
        None, description="Round weights at load. A checkpoint that is quantized needs none."
    )
    kv_cache_dtype: Literal["auto", "fp8", "int8"] = Field(
        "auto", description="Round KV to 8 bits, for nearly twice the tokens. auto keeps dtype."
    )
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto prefers GPUs.")
    deterministic: bool = Field(
        False, description="On GPUs, trade speed for answers that repeat bit for bit."
    )
    tensor_parallel: int = Field(1, ge=1, description="Ranks that share each layer.")
    pipeline_parallel: int = Field(
        1, ge=1, description="Stages that the layers are divided into, each with ranks of its own."
    )
    pipeline_layers: LayerCounts | None = Field(
        None, description="The layers of each stage, such as 12,18. Unset, the work is evened out."
    )
    threads: int | None = Field(
        None, ge=1, description="CPU threads per rank. Unset, the ranks on a host share its cores."
    )

    block_size: Annotated[int, AfterValidator(_power_of_two)] = Field(
        16, description="Tokens per KV block: a power of two from 4 to 256."
    )
    num_blocks: int | None = Field(None, ge=1, description="KV blocks. Unset, memory decides.")
    max_batch_tokens: int | None = Field(
        None, ge=1, description="Tokens computed per step. Unset, memory and the device decide."
    )
    max_model_len: int | None = Field(
        None, ge=2, description="The longest prompt plus output. Unset, the model decides."
    )
    memory_fraction: float | None = Field(
        None, gt=0, le=1, description="The share of available memory that Shoal may use."
    )
    memory_limit: Size | None = Field(
        None, description="The most that one replica may use of each host or GPU, such as 6GiB."
    )
    kv_memory: Size | None = Field(None, description="The KV pool of each rank, such as 8GiB.")
    kv_offload: KvOffload = Field(
        KvOffload(), description="Tiers under the pool, which keep the blocks that it evicts."
    )

    scheduler: Literal["fifo", "prefill-first", "priority"] = Field(
        "fifo", description="Which requests get a step's tokens first."
    )
    target_gap_s: Annotated[
        float | Literal["auto", "off"],
        PlainValidator(_gap, json_schema_input_type=PositiveFloat | Literal["auto", "off", False]),
    ] = Field(
        "auto",
        description="The longest gap between tokens that others' prompts should cause, in seconds. "
        "auto allows twice the usual gap, and off lets prompts fill each step.",
    )
    max_running: int = Field(256, ge=1, description="Sequences that one replica runs at once.")
    admission_margin: float = Field(
        0.01, ge=0, lt=1, description="The share of blocks that a new request must leave free."
    )
    prefix_caching: bool = Field(True, description="Reuse the KV of prompts seen before.")
    speculation: Annotated[Literal["auto", "off"], BeforeValidator(_off_as_written)] = Field(
        "auto", description="auto drafts tokens where that is faster and cannot change an answer."
    )

    images: Annotated[Literal["auto", "off"], BeforeValidator(_off_as_written)] = Field(
        "auto", description="off leaves a checkpoint's vision tower out, and refuses images."
    )
    image_processor: dict[str, JsonValue] = Field(
        {}, description="Values that replace those of the checkpoint's image processor."
    )

    logits_processors: dict[str, str] = Field(
        {}, description="Processors that requests may name, as name: module:factory."
    )
    stopping_criteria: dict[str, str] = Field(
        {}, description="Stopping criteria that requests may name, as name: module:factory."
    )
    assistant_models: dict[str, str] = Field(
        {}, description="Assistants that requests may name, as name: folder or HUB_NAME[@REVISION]."
    )
    adapters: dict[Annotated[str, AfterValidator(check_adapter_name)], str] = Field(
        {}, description="LoRA adapters to serve, as name: folder or HUB_NAME[@REVISION]."
    )
    max_adapters: int = Field(
        32, ge=0, le=1024, description="Adapters that a replica holds at once. 0 refuses them all."
    )
    adapter_memory: Size | None = Field(
        None,
        description="What those may take of each rank, such as 2GiB. Unset, the model decides.",
    )
    draft_head: str | None = Field(
        None,
        min_length=1,
        description="The head that drafts: an EAGLE-3 one, as a folder or HUB_NAME[@REVISION], or "
        "mtp for the checkpoint's own. Unset, that is used if it cannot change an answer.",
    )

    @property
    def num_ranks(self) -> int:
        """Of one replica."""
        return self.tensor_parallel * self.pipeline_parallel

    def on_one_rank(self) -> Self:
        whole = {"tensor_parallel": 1, "pipeline_parallel": 1, "pipeline_layers": None}
        return self.model_copy(update=whole)

    @property
    def wanted_gap_s(self) -> float | Literal["auto", "off"]:
        """`prefill-first` asks for early first tokens, at the price of longer gaps."""
        is_hasty = self.target_gap_s == "auto" and self.scheduler == "prefill-first"
        return "off" if is_hasty else self.target_gap_s

    @property
    def separate_head(self) -> str | None:
        """The `draft_head`, if it has files of its own and the engine would draft with it."""
        is_used = self.speculation != "off" and self.draft_head != OWN_HEAD
        return self.draft_head if is_used else None


def registered(key: str, configured: Mapping[str, str]) -> dict[str, str]:
    """Where each plug-in's factory is, by name: in a config key, or in the entry points for it."""
    installed = {point.name: point.value for point in entry_points(group=f"shoal.{key}")}
    return {**installed, **configured}
