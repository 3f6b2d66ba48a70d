"""Watches a rank read its weights, to name the tensors that are broken or that nothing uses."""

import re
from collections.abc import Collection

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from shoal.engine.errors import SetupError
from shoal.engine.pooling.recipe import recipe_of
from shoal.worker.loading.files import GENERATING_CLASS, not_generative
from shoal.worker.loading.weights import Shape, Weights

_NAMES_SHOWN = 4
_LAYER = re.compile(r"(.*?)\.(\d+)\.")
_CLASSIFIER = re.compile(r"(score|classifier|classification_head|qa_outputs)\.")
# Heads that an embedder's or a reranker's checkpoint has kept from its training.
_OF_TRAINING = re.compile(r"(\w+\.)?(pooler|cls|lm_head|head|decoder|vocab_\w+|score|classifier)\.")
_OUTPUT_BIAS = re.compile(r"(head|logits|predictions|embed_out).*bias$")
# Layers for multi-token prediction follow the model's own, and transformers leaves them too.
_PREDICTS_AHEAD = re.compile(r"nextn|mtp")
_LAYER_AHEAD = re.compile(r"(.*\.\d+\.)eh_proj\.weight")
# Tables that older versions of transformers saved, and that every version computes.
_COMPUTED = re.compile(r"(inv_freq|masked_bias|position_ids|causal_mask|(attn|attention)\.bias)$")
# Activations are rounded token by token, if at all, so a checkpoint's scales for them are not used.
# Those for KV are read only with `kv_cache_dtype: fp8`.
_OF_ROUNDING = re.compile(
    r"[._](weight_shape|(input|activation|output|[qkv]|kv|prob)_(global_)?(scale|zero_point))$"
)


class AuditedWeights(Weights):
    def __init__(self, stored: Weights, dtype: torch.dtype, used: Collection[str] = ()) -> None:
        self.shapes, self.has_saved_names = stored.shapes, stored.has_saved_names
        self._stored, self._dtype = stored, dtype
        self.used = set(used)
        self._broken: dict[str, None] = {}
        self._too_large: dict[str, None] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def check_values(self) -> None:
        if self._broken:
            raise SetupError(f"the checkpoint has NaN or infinity in {_listed(self._broken)}")
        if self._too_large:
            raise SetupError(
                f"the checkpoint has values too large for {self._dtype} in "
                f"{_listed(self._too_large)}; use --dtype bfloat16 or float32"
            )

    def unused(self) -> list[str]:
        names = sorted(self.shapes.keys() - self.used)
        return [name for name in names if not (_COMPUTED.search(name) or _OF_ROUNDING.search(name))]

    def check_unused(self, model: str, config: PreTrainedConfig) -> str | None:
        """Refuse a model that leaves out part of itself, and return a note on any other leftovers.

        Only the first rank of a stage reads some of each of that stage's tensors.
        """
        unused = self.unused()
        if adapters := [name for name in unused if "lora_" in name]:
            raise SetupError(
                f"the checkpoint holds an adapter that is not merged, in {_listed(adapters)}; "
                "merge it with PEFT's merge_and_unload()"
            )
        if recipe_of(config):
            unused = [name for name in unused if not _OF_TRAINING.match(name)]
        heads = [name for name in unused if _CLASSIFIER.match(name)]
        if heads and not GENERATING_CLASS.search(str(config.architectures)):
            raise not_generative(model, f"a classification model (it has {heads[0]})")
        ahead = tuple(found[1] for name in unused if (found := _LAYER_AHEAD.fullmatch(name)))
        unused = [name for name in unused if not name.startswith(ahead)]
        if lost := self._later_layers(unused, config) + self._dropped_biases(unused):
            raise SetupError(
                f"the model that config.json describes has no place for {_listed(lost)}; "
                "correct the config, or save the checkpoint without them"
            )
        return f"the model does not use {_listed(unused)}" if unused else None

    def _read(self, name: str, shape: Shape, index: tuple[slice, ...]) -> Tensor:
        tensor = self._stored._read(name, shape, index)
        self.used.add(name)
        if tensor.is_floating_point() and tensor.numel() and tensor.element_size() > 1:
            # Other tensors, such as a bound, may be infinite.
            is_weight = name.endswith(("weight", "bias")) or len(shape) > 1
            extremes = torch.stack(
                tensor.aminmax() if tensor.is_contiguous() else (tensor.amin(), tensor.amax())
            )
            if _OUTPUT_BIAS.search(name):
                extremes = extremes.clamp(min=0)  # it may ban a token with minus infinity
            if extremes.isnan().any() or (is_weight and extremes.isinf().any()):
                self._broken[name] = None
            elif is_weight and extremes.to(self._dtype).isinf().any():
                self._too_large[name] = None
        return tensor

    def _later_layers(self, unused: list[str], config: PreTrainedConfig) -> list[str]:
        settings = vars(config) | vars(config.get_text_config(decoder=True))
        counts = [value for name, value in settings.items() if _PREDICTS_AHEAD.search(name)]
        ahead = max((count for count in counts if isinstance(count, int)), default=0)
        last: dict[str, int] = {}  # of each stack of layers
        for layer in filter(None, map(_LAYER.match, self.used)):
            last[layer[1]] = max(last.get(layer[1], 0), int(layer[2]))
        return [
            name
            for name in unused
            if (found := _LAYER.match(name))
            and int(found[2]) > last.get(found[1], int(found[2])) + ahead
        ]

    def _dropped_biases(self, unused: list[str]) -> list[str]:
        return [
            name
            for name in unused
            if name.endswith(".bias")
            and f"{name.removesuffix('bias')}weight" in self.used
            and self._stored.read(name, self.shapes[name]).any()
        ]


def _listed(names: Collection[str]) -> str:
    shown = ", ".join(repr(name[:120]) for name in list(names)[:_NAMES_SHOWN])
    more = len(names) - _NAMES_SHOWN
    return f"{shown} and {more} more tensors" if more > 0 else shown
