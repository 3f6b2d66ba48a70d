"""What Shoal needs of transformers that it does not promise to keep.

`from_pretrained` can only load a whole model, so its steps are taken one by one here. The tests
that load Mixtral's per-expert files and GPT-NeoX's older names fail if any of them moves. Those
of stock models' graphs guard `remove_waits`, and those of pipelines the last two functions.
"""

import copy
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from shoal.engine.errors import SetupError
from shoal.worker.formats.interface import join
from shoal.worker.loading.weights import ANY_SHAPE, Shape, StackedExpert, Weights


class ConvertedWeights(Weights):
    """A checkpoint under the names that the model has today, converted one weight at a time."""

    def __init__(self, stored: Weights, model: PreTrainedModel) -> None:
        self._stored, self._model = stored, model
        self._renamed: dict[str, str] = {}
        self._converters: dict[str, tuple[str, Any, list[tuple[str, str]]]] = {}
        self.shapes: dict[str, Shape] = {}
        wanted, prefix = model.state_dict(), model.base_model_prefix
        transforms = get_model_conversion_mapping(model)
        renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
        converters = [t for t in transforms if isinstance(t, WeightConverter)]
        for key in sorted(stored.shapes, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
            if name not in wanted and key in wanted:
                name, pattern = key, None
            if pattern is None:
                self._renamed[name], self.shapes[name] = key, stored.shapes[key]
                continue
            converter = next(c for c in converters if pattern in c.source_patterns)
            for target in converter.target_patterns:
                if (made := name.replace(converter.target_patterns[0], target)) in wanted:
                    self.shapes[made] = tuple(wanted[made].shape)
                    sources = self._converters.setdefault(made, (name, converter, []))[2]
                    sources.append((key, pattern))

    def packed(
        self,
        name: str,
        shape: Sequence[int],
        outputs: range | None = None,
        inputs: range | None = None,
        expert: StackedExpert | None = None,
    ) -> Any:
        """Of converted weights, only experts that were stored apart stay packed."""
        if name in self._renamed:
            return self._stored.packed(self._renamed[name], shape, outputs, inputs, expert)
        if expert is None or name not in self._converters:
            return None
        _, converter, sources = self._converters[name]
        stacks = [
            [key for key, own in sources if own == each] for each in converter.source_patterns
        ]
        steps = {type(operation).__name__ for operation in converter.operations}
        if steps - {"MergeModulelist", "Concatenate"} or {*map(len, stacks)} != {expert.total}:
            return None
        part = (shape[0] // len(stacks), shape[1])
        matrices = [self._stored.packed(keys[expert.number], part) for keys in stacks]
        return join(matrices) if all(matrices) else None

    def stored_with(self, name: str) -> set[str]:
        """The weights that come from the same stored tensors as this one, itself included."""
        if name not in self._converters:
            return {name}
        first = self._converters[name][0]
        return {other for other, made in self._converters.items() if made[0] == first}

    def as_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The way back, for all the weights of one `stored_with`."""
        name = next(iter(tensors))
        if name not in self._converters:
            return {self._renamed[name]: tensors[name]}
        # The checkpoint may have another prefix than transformers would save, but the same order.
        saved = revert_weight_conversion(self._model, tensors)
        keys = [key for key, _ in self._converters[name][2]]
        return dict(zip(keys, map(saved.get, sorted(saved, key=dot_natural_key)), strict=True))

    def _read(self, name: str, shape: Shape, index: tuple[slice, ...]) -> Tensor:
        if name not in self._converters:
            return self._stored._read(self._renamed[name], shape, index)
        first, converter, sources = self._converters[name]
        converter = copy.deepcopy(converter)
        for key, pattern in sources:
            converter.add_tensor(first, key, pattern, partial(self._whole, key))
        made = converter.convert(first, model=self._model, config=self._model.config)[name]
        tensor: Tensor = made[0] if isinstance(made, list) else made
        if tensor.shape != shape:
            raise SetupError(f"the checkpoint lacks parts of the weight {name!r}")
        return tensor[index]

    def _whole(self, key: str) -> Tensor:
        if (shape := self._stored.shapes[key]) == ANY_SHAPE:
            raise SetupError(f"the weight {key!r} is quantized, and transformers rearranges it")
        return self._stored.read(key, shape)


def set_attention(model: PreTrainedModel, name: str) -> None:
    """The public setter declines for any model whose source it cannot inspect."""
    model.config._attn_implementation = name


def remove_waits(model: PreTrainedModel) -> None:
    """Drop what would read a step's tokens or positions on the host, and would change nothing.

    Frequencies that follow the longest position never change within `context_length`.
    """
    for module in model.modules():
        own = vars(module)
        if isinstance(module, PreTrainedModel):
            own["warn_if_padding_and_no_attention_mask"] = lambda *_, **__: None
        if isinstance(kind := own.get("rope_type"), str):
            own["rope_type"] = _steady(kind)
        elif isinstance(kind, dict):
            own["rope_type"] = {layers: _steady(each) for layers, each in kind.items()}
        if type(module).__name__ == "PhimoeRotaryEmbedding":  # it makes its frequencies every time
            _fix_rotary(module)


def _steady(rope_type: str) -> str:
    """Once a rotary module is built, its type says only whether to update its frequencies."""
    return "default" if rope_type in ("dynamic", "longrope") else rope_type


def _fix_rotary(module: Any) -> None:
    frequencies = module.inv_freq.float().repeat(2)
    first_cosines, _ = module(frequencies, frequencies.new_zeros(1, 1, dtype=torch.int64))
    scale = first_cosines.flatten()[0].item()

    def forward(x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        angles = position_ids[..., None] * frequencies
        return (angles.cos() * scale).to(x.dtype), (angles.sin() * scale).to(x.dtype)

    module.forward = forward


def is_stateful(model: PreTrainedModel) -> bool:
    return bool(getattr(model, "_is_stateful", False))


def tied_names(model: PreTrainedModel) -> Mapping[str, list[str]]:
    """For each tied weight, all of its names, the original first."""
    groups: dict[str, list[str]] = {}
    for target, source in model.all_tied_weights_keys.items():
        groups[target] = groups.setdefault(source, [source])
        groups[target].append(target)
    return groups


def needs_float32(model: PreTrainedModel, dtype: torch.dtype) -> Callable[[str], bool]:
    patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    return lambda name: any(re.search(pattern, name) for pattern in patterns)


def is_experts(module: nn.Module) -> bool:
    """Whether a module declares transformers' standard layout for a mixture's experts."""
    declared = hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")
    return declared and not getattr(module, "has_post_expert_norm", False)


def expert_layout(experts: Any) -> tuple[str, Callable[[Tensor], Tensor]]:
    """The name of the experts' first weight, and the function between it and the second."""
    if getattr(experts, "has_gate", True):
        return "gate_up_proj", experts._apply_gate
    return "up_proj", experts.act_fn


def prepare_generation_config(model: Any, config: Any, arguments: Mapping[str, Any]) -> Any:
    """Before 5.20, a pipeline applies its defaults and its keywords only through this method."""
    return GenerationMixin._prepare_generation_config(model, config, **arguments)


def let_model_equip_pipeline(pipelines: Any, kind: type[Any]) -> None:
    """Have `pipeline()` take its tokenizer and device from a model of this kind, unless told.

    It finds a tokenizer only by a model's name, and would move a model to the first GPU. It asks
    the model nothing before that, so the step that finds the tokenizer looks at its variables.
    """
    resolve = getattr(pipelines, "_resolve_tokenizer", None)
    if resolve is None:  # pipelines still work, given a tokenizer
        return

    def resolve_with_model(*args: Any, **kwargs: Any) -> Any:
        variables = sys._getframe(1).f_locals
        model: Any = variables.get("model")
        if isinstance(model, kind):
            variables.get("kwargs", {}).setdefault("device", model.device)
            if not args and kwargs.get("tokenizer") is None:
                kwargs["tokenizer"] = copy.deepcopy(model.tokenizer)  # a pipeline changes it
        return resolve(*args, **kwargs)

    pipelines._resolve_tokenizer = resolve_with_model
