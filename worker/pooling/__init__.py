"""Models that give each text a vector or a score: encoders, and decoders with another head."""

from transformers import PreTrainedConfig

from shoal.engine.errors import SetupError
from shoal.engine.pooling.recipe import Recipe
from shoal.engine.settings import EngineSettings
from shoal.worker.formats.published.scheme import Scheme
from shoal.worker.models.interface import Blueprint
from shoal.worker.pooling.decoder import decoder_blueprint
from shoal.worker.pooling.encoders import ENCODER_FAMILIES
from shoal.worker.pooling.encoders.model import EncoderBlueprint

_FOR_GENERATING = ("adapters", "assistant_models", "draft_head")
_OWN_CLASSES = {"AutoModel", "AutoModelForCausalLM", "AutoModelForSequenceClassification"}


def pooling_blueprint(
    config: PreTrainedConfig, recipe: Recipe, settings: EngineSettings, scheme: Scheme | None
) -> Blueprint:
    for name in _FOR_GENERATING:
        if getattr(settings, name):
            raise SetupError(f"{name} cannot be used with an embedding or reranking model")
    if recipe.reads_whole and settings.kv_cache_dtype != "auto":
        raise SetupError("kv_cache_dtype has no use here: this model keeps no KV between steps")
    names_code = settings.trust_remote_code and _OWN_CLASSES & {
        *(getattr(config, "auto_map", ()) or ())
    }
    if names_code or not type(config).__module__.startswith("transformers."):
        raise SetupError(
            f"cannot run this {config.model_type} model: an embedder's or a reranker's own code "
            "is not supported, and --trust-remote-code asks for it"
        )
    if describe := ENCODER_FAMILIES.get(config.model_type):
        return EncoderBlueprint(describe(config), recipe, settings, scheme)
    if blueprint := decoder_blueprint(config, recipe, settings, scheme):
        return blueprint
    raise SetupError(
        f"cannot embed or rerank with this {config.model_type} model: it must be one of the "
        f"encoders {', '.join(ENCODER_FAMILIES)}, or a family of the fused decoder"
    )
