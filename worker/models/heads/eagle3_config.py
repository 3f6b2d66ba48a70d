"""Reads the config of an EAGLE-3 head, as SafeAILab, SpecForge or `speculators` wrote it."""

import math
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from shoal.engine.errors import SetupError
from shoal.worker.loading.config import explained

_LAYER_TYPES = ("llama", "qwen3")
_TAPPED_LAYERS = "eagle_aux_hidden_state_layer_ids"


class UnsuitableHead(SetupError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"the draft_head {name!r} cannot draft for this model: {reason}")


@dataclass(frozen=True, slots=True)
class Eagle3Config:
    layer: PreTrainedConfig
    draft_vocab_size: int
    tapped_layers: list[int]  # it reads the states that enter these layers of the model
    norm_before_residual: bool
    norm_before_fc: bool  # one norm over all the tapped states
    fc_norm: bool  # a norm for each
    norm_output: bool
    # Whether any embeddings in its files are known to be a copy of the model's.
    copies_embeddings: bool

    @classmethod
    def read(cls, name: str, stored: dict[str, Any], model: PreTrainedConfig) -> "Eagle3Config":
        """Raises `SetupError` unless it is an EAGLE-3 head whose sizes are the model's."""
        is_speculators = "speculators_model_type" in stored
        with explained(f"the config of the draft_head {name!r}"):
            nested = dict(stored.get("eagle_config") or {})
            values = nested | stored
            fault = _foreign_kind(values)
            fields = dict(stored.get("transformer_layer_config") or stored)
            layer_type = fields.pop("model_type", "llama")
            if layer_type not in _LAYER_TYPES:
                fault = fault or f"its layer is of the type {layer_type!r}, not llama or qwen3"
            if not fault:
                layer, count = AutoConfig.for_model(layer_type, **fields), model.num_hidden_layers
                # SpecForge lists the layers that the states leave, and nests the list.
                tapped = stored.get(_TAPPED_LAYERS) or [
                    index + 1 for index in nested.get(_TAPPED_LAYERS) or ()
                ]
                config = cls(
                    layer,
                    draft_vocab_size=int(values.get("draft_vocab_size") or layer.vocab_size),
                    tapped_layers=sorted(map(int, tapped or (2, count // 2, count - 3))),
                    norm_before_residual=bool(values.get("norm_before_residual", is_speculators)),
                    norm_before_fc=bool(values.get("norm_before_fc")),
                    fc_norm=bool(values.get("fc_norm")),
                    norm_output=bool(values.get("norm_output")),
                    copies_embeddings=is_speculators and not values.get("embed_requires_grad"),
                )
                fault = config._mismatch(model, values.get("target_hidden_size"))
        if fault:
            raise UnsuitableHead(name, fault)
        return config

    def _mismatch(self, model: PreTrainedConfig, target_hidden: int | None) -> str | None:
        layer, count = self.layer, model.num_hidden_layers
        if layer.num_hidden_layers != 1:
            return f"it has {layer.num_hidden_layers} layers, and Shoal runs heads of one"
        if (hidden := target_hidden or layer.hidden_size) != model.hidden_size:
            return f"it reads states of size {hidden}, and the model's are {model.hidden_size}"
        if layer.vocab_size != model.vocab_size:
            return f"it is for {layer.vocab_size} tokens, and the model has {model.vocab_size}"
        if not 0 < self.draft_vocab_size <= model.vocab_size:
            return f"its draft_vocab_size is {self.draft_vocab_size}"
        theta = layer.rope_parameters.get("rope_theta")
        if not (isinstance(theta, int | float) and 0 < theta < math.inf):
            return f"its rope_theta is {theta!r:.40}, not a positive number"
        if not all(0 <= index <= count for index in self.tapped_layers):
            return f"it reads the layers {self.tapped_layers}, and the model has {count}"
        return None


def _foreign_kind(values: dict[str, Any]) -> str | None:
    kind = values.get("speculators_model_type") or str(values.get("architectures"))
    if "speculators_model_type" in values and kind != "eagle3":
        return f"it is a head of the kind {kind!r:.64}, not eagle3"
    # SafeAILab's heads call themselves Llama, and only this key tells them from EAGLE-1 and 2.
    is_third = "eagle3" in kind.lower() or "draft_vocab_size" in values
    if not is_third or not values.get("use_aux_hidden_state", True):
        return "it is not an EAGLE-3 head; a whole model that drafts belongs in assistant_models"
    if values.get("quantization_config"):
        return "it is quantized; use the original weights"
    return None
