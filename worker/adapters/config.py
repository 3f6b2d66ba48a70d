"""PEFT's adapter_config.json. Each key is honoured, has no say in an answer, or is refused."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from shoal.engine.errors import SetupError
from shoal.engine.options.model import describe
from shoal.worker.adapters.names import plain_name
from shoal.worker.loading.files import read_json

CONFIG = "adapter_config.json"

# They describe training, or only matter beside a key that is refused.
_WITHOUT_EFFECT = """
auto_mapping peft_version inference_mode lora_dropout fan_in_fan_out runtime_config layers_pattern
megatron_config megatron_core eva_config qalora_group_size merge_weights ensure_weight_tying
loftq_config corda_config astra_config lora_ga_config
"""
_CHANGES_THE_BASE = "it changes the model's own weights"
_VARIANT = "Shoal runs only plain LoRA and rsLoRA"
_REFUSED = {
    "modules_to_save": "it replaces whole modules",
    "trainable_token_indices": "it replaces rows of the embedding",
    "layer_replication": "it adds layers",
    "lora_bias": "it adds biases",
    "alora_invocation_tokens": "it applies to part of a sequence",
    **dict.fromkeys(("use_dora", "use_qalora", "use_bdlora", "arrow_config"), _VARIANT),
    **dict.fromkeys(("velora_config", "monteclora_config", "kasa_config"), _VARIANT),
}
# The others subtract the adapter's first value from the model.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_LAYER = re.compile(r"(?:^|\.)(\d+)\.")


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from None
    return pattern


_Pattern = Annotated[str, AfterValidator(_compiles)]
_Ending = Annotated[str, AfterValidator(lambda key: _compiles(rf"(.*\.)?({key})$"))]
_Rank = Annotated[int, Field(gt=0)]


class AdapterConfig(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False, frozen=True)

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM"] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool | None = False
    rank_pattern: dict[_Ending, _Rank] | None = None
    alpha_pattern: dict[_Ending, float] | None = None
    target_modules: list[str] | _Pattern | None = None
    exclude_modules: list[str] | _Pattern | None = None
    target_parameters: list[str] | None = None
    layers_to_transform: list[int] | int | None = None

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        """`name` is a module's or a parameter's, as PEFT knows it."""
        rank = _first_match(self.rank_pattern, name, self.r)
        alpha = _first_match(self.alpha_pattern, name, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def parameters_of(self, module: str) -> list[str]:
        """Those that it targets, in the order in which PEFT wraps them."""
        targets = self.target_parameters or []
        names = {target.rpartition(".")[2] for target in targets}
        if not module.endswith("experts"):  # a bare down_proj would match within any module
            names &= {"weight"}
        own = [name for name in names if _is_among(f"{module}.{name}", targets)]
        return sorted(own, key=lambda name: (name.startswith("down"), name))

    def key_that_leaves_out(self, module: str) -> str | None:
        """PEFT would pass over the tensors of such a module."""
        targets, layers = self.target_modules, self.layers_to_transform
        if self.exclude_modules and _is_among(module, self.exclude_modules):
            return "exclude_modules"
        # transformers may have saved the tensors under an older name than the targets have.
        is_renamed = isinstance(targets, list) and plain_name(module) in map(plain_name, targets)
        if targets not in (None, "all-linear") and not (
            is_renamed or _is_among(module, targets or [])
        ):
            return "target_modules"
        layer, layers = _LAYER.search(module), [layers] if isinstance(layers, int) else layers
        if layers and module not in (targets or ()) and not (layer and int(layer[1]) in layers):
            return "layers_to_transform"
        return None


def read_adapter_config(folder: Path) -> AdapterConfig:
    values = read_json(folder / CONFIG)
    if (kind := values.get("peft_type")) != "LORA":
        raise SetupError(f"peft_type is {kind!r:.40}, and Shoal serves only LORA")
    try:
        config = AdapterConfig.model_validate(values)
    except ValidationError as error:
        raise SetupError(f"{CONFIG}: {describe(error)}") from None
    for key, value in (config.model_extra or {}).items():
        if reason := _objection(key, value):
            raise SetupError(
                f"{key[:64]!r} is {value!r:.60} in {CONFIG}, which is not supported: {reason}; "
                "an adapter that PEFT's merge_and_unload() has merged can be served as a model"
            )
    return config


def _objection(key: str, value: Any) -> str | None:
    if key == "init_lora_weights":
        return None if str(value).lower() in _PLAIN_STARTS else _CHANGES_THE_BASE
    if key == "bias":
        return None if value in (None, "none") else _CHANGES_THE_BASE
    if key in _WITHOUT_EFFECT.split() or not value:
        return None
    return _REFUSED.get(key, "Shoal does not know this key, so remove it if it has no effect")


def _first_match(patterns: dict[str, Any] | None, name: str, default: Any) -> Any:
    matches = (v for key, v in (patterns or {}).items() if re.match(key, name))
    return next(matches, default)


def _is_among(name: str, targets: list[str] | str) -> bool:
    if isinstance(targets, str):
        return re.fullmatch(targets, name) is not None
    return any(f".{name}".endswith(f".{target}") for target in targets)
