"""Rotary position embeddings, and the context over which they depend on the position alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from shoal.engine.errors import SetupError

_CONTEXT_NAMES = (
    "max_position_embeddings",
    "n_positions",
    "max_target_positions",
    "max_seq_len",
    "max_sequence_length",
    "seq_length",
)
_UNSTATED_CONTEXT = 2048


def context_length(config: PreTrainedConfig, asked: int | None, notes: list[str]) -> int:
    """The longest sequence whose KV is the same whatever follows it or shares its batch.

    Dynamic scaling changes the frequencies past `max_position_embeddings`, where this ends anyway.
    LongRoPE changes them past the original context: it ends there, unless more is asked for, and
    then the config is changed to use the long frequencies at every position.
    """
    stated = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    length = next(filter(None, stated), _UNSTATED_CONTEXT)
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in (parameters, *(kind for kind in parameters.values() if isinstance(kind, dict))):
        original = rope.get("original_max_position_embeddings") or length
        if rope.get("rope_type") == "yarn" and rope.get("factor"):
            length = max(length, int(original * rope["factor"]))
        elif rope.get("rope_type") == "longrope" and original < length:
            if asked is not None and asked > original:
                for name in {"short_factor", "short_mscale"} & rope.keys():
                    rope[name] = rope[name.replace("short", "long")]
                notes.append(
                    "LongRoPE's long frequencies apply to every request, so answers within "
                    f"{original} tokens differ from transformers'"
                )
            else:
                length = original
                notes.append(
                    f"the context is {original} tokens, past which LongRoPE changes frequencies; "
                    "a larger --max-model-len uses the long ones throughout"
                )
    return int(length)


@dataclass(frozen=True, slots=True)
class Rotary:
    width: int  # how many of a head's first elements turn
    layer_type: str | None = None  # for a config that has parameters for each

    def table(self, config: PreTrainedConfig, positions: int) -> Tensor:
        """Float32 [positions, width]: cosines, then sines."""
        rope = (
            config.rope_parameters[self.layer_type] if self.layer_type else config.rope_parameters
        )
        if rope["rope_type"] == "default":
            exponents = torch.arange(0, self.width, 2, dtype=torch.float32) / self.width
            frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
        elif compute := ROPE_INIT_FUNCTIONS.get(rope["rope_type"]):
            frequencies, scale = compute(config, torch.device("cpu"), layer_type=self.layer_type)
        else:
            raise SetupError(f"the rotary scaling {rope['rope_type']!r} is not one that is known")
        if 2 * len(frequencies) != self.width:
            raise SetupError(f"a {config.model_type} model must rotate {self.width} of each head")
        angles = torch.arange(positions, dtype=torch.float32)[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], 1).mul_(scale)


class GridTable:
    """A rotary table with spare rows, for the angles of a step's image tokens.

    Their frequencies go in turn by time, height and width, until a section's are used up.
    """

    def __init__(self, table: Tensor, sections: Sequence[int], num_spare: int) -> None:
        self._first_spare, half = len(table), table.shape[1] // 2
        self.table = torch.cat([table, table.new_zeros(num_spare, 2 * half)])
        axes = [index % 3 * (index < 3 * sections[index % 3]) for index in range(half)]
        self._axes = torch.tensor(2 * axes).to(table.device)

    def write(self, places: Tensor) -> None:
        """`places` are those of `StepImages`."""
        angles = self.table.gather(0, places.index_select(1, self._axes))
        self.table[self._first_spare : self._first_spare + len(places)] = angles
