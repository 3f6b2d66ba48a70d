"""How a checkpoint turns a text into a vector or a score. Plain data, with no torch."""

from typing import Any, Literal

import msgspec

from shoal.engine.settings import EngineSettings

PoolingTask = Literal["embed", "rerank"]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Nonlinearity = Literal["identity", "tanh", "sigmoid", "relu", "gelu", "gelu_tanh", "silu"]

CONFIG_FIELD = "shoal_recipe"  # where transformers' config carries it, as plain values
_PUBLISHED_NAMES = {
    "modes": "pooling_mode",
    "stages": "modules",
    "usual_length": "max_seq_length",
    "pools_prompt": "include_prompt",
    "lowers_case": "do_lower_case",
}


class _Stage(msgspec.Struct, frozen=True, tag=True):
    """One thing that is done to a text's pooled vector. Names are those of tensors' modules."""


class DenseStage(_Stage, frozen=True):
    name: str
    inputs: int
    outputs: int
    bias: bool = True
    then: Nonlinearity = "identity"
    adds_input: bool = False
    shortcut: str | None = None  # the projection of an added input that has another width


class LayerNormStage(_Stage, frozen=True):
    name: str
    width: int
    eps: float = 1e-5
    bias: bool = True


class ElementwiseStage(_Stage, frozen=True):
    function: Nonlinearity


class NormalizeStage(_Stage, frozen=True):
    """To a length of 1."""


class CutStage(_Stage, frozen=True):
    width: int


class ClassifierStage(_Stage, frozen=True):
    """The checkpoint's own head of one label. Its family knows what that pools and is made of."""


class ContrastStage(_Stage, frozen=True):
    """The logit of the first token, less that of the second if there is one. Ids, or spellings."""

    tokens: tuple[int | str, ...]


VectorStage = (
    DenseStage
    | LayerNormStage
    | ElementwiseStage
    | NormalizeStage
    | CutStage
    | ClassifierStage
    | ContrastStage
)


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    task: PoolingTask
    modes: tuple[PoolingMode, ...]  # their results lie side by side
    stages: tuple[VectorStage, ...] = ()
    width: int  # of the result
    is_causal: bool = False
    radius: int | None = None  # of the windows of a decoder that attends both ways
    usual_length: int | None = None  # the most tokens that its makers give it
    pools_prompt: bool = True
    lowers_case: bool = False
    padding_id: int | None = None  # a decoder's classifier reads the last token that is not this
    prompts: dict[str, str] = {}
    default_prompt: str = ""
    # Whether texts go through the chat template, and as which kind of content.
    messages: Literal["flat", "structured", "auto", None] = None
    template_variables: dict[str, Any] = {}

    @property
    def reads_whole(self) -> bool:
        """Otherwise only its last token counts, so a text is chunked and cached as a prompt is."""
        return not self.is_causal or self.modes != ("lasttoken",)

    def longest_text(self, settings: EngineSettings, model_len: int | None = None) -> int | None:
        """`model_len` is what the model has positions for. A setting may not go past that."""
        usual = min(filter(None, (self.usual_length, model_len)), default=None)
        length = settings.max_model_len or usual
        if length and self.reads_whole and settings.max_batch_tokens:
            return min(length, max(settings.max_batch_tokens - 1, 1))
        return length


def recipe_of(config: Any) -> Recipe | None:
    """`config` is transformers'. None for a model that generates."""
    values = getattr(config, CONFIG_FIELD, None)
    return None if values is None else msgspec.convert(values, Recipe)


def recipe_change(old: Recipe | None, new: Recipe | None) -> str | None:
    """What a new checkpoint does to a text that the old one does not, in words."""
    ours, theirs = _effects(old), _effects(new)
    for name, own in ours.items():
        if own != theirs[name]:
            return f"its {name} would be {theirs[name]!r:.200}, and the model has {own!r:.200}"
    return None


def _effects(recipe: Recipe | None) -> dict[str, Any]:
    if recipe is None:
        return {"task": "generate"}
    values = msgspec.structs.asdict(recipe)
    # sentence-transformers adds empty prompts to whatever it saves.
    values["prompts"] = {name: text for name, text in recipe.prompts.items() if text}
    return {_PUBLISHED_NAMES.get(name, name): value for name, value in values.items()}
