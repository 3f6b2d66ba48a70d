"""What becomes of each transformers option that is not a field of `Options`."""

from collections.abc import Mapping
from typing import Any

from shoal.engine.errors import InvalidRequest

_MOVED_OUT = "transformers has moved {} out of the library"
_OWN_CACHE = "a caller's own {} would bypass the paged cache"

REFUSED: Mapping[str, str] = {
    "penalty_alpha": _MOVED_OUT.format("contrastive search"),
    "low_memory": _MOVED_OUT.format("contrastive search and sequential beams"),
    "dola_layers": _MOVED_OUT.format("DoLa decoding"),
    "num_beam_groups": _MOVED_OUT.format("group beam search"),
    "diversity_penalty": _MOVED_OUT.format("group beam search"),
    "constraints": _MOVED_OUT.format("constrained beam search"),
    "force_words_ids": _MOVED_OUT.format("constrained beam search"),
    "speculation_type": "no supported model is a DFlash drafter",
    "assistant_ensemble_weight": "it is lossy, and in Shoal speculation never changes the output",
    "assistant_tokenizer": "an assistant must share the model's tokenizer",
    "custom_generate": _OWN_CACHE.format("decoding loop"),
    "cache": _OWN_CACHE.format("cache"),
    "past_key_values": _OWN_CACHE.format("cache"),
    "inputs_embeds": _OWN_CACHE.format("embeddings"),
    "decoder_inputs_embeds": _OWN_CACHE.format("embeddings"),
    "encoder_outputs": _OWN_CACHE.format("encoder states"),
}

# Saved configs spell "off" out; these values ask for nothing.
_NEUTRAL: Mapping[str, object] = {
    "penalty_alpha": 0,
    "low_memory": False,
    "num_beam_groups": 1,
    "diversity_penalty": 0,
}

# They tell transformers how to compute, not what. Shoal makes these choices itself.
EXECUTION_HINTS = frozenset(
    {
        "use_cache",
        "cache_implementation",
        "cache_config",
        "max_cache_len",
        "compile_config",
        "disable_compile",
        "prefill_chunk_size",
        "continuous_batching_config",
        "synced_gpus",
        "trust_remote_code",
        "is_assistant",
        "assistant_lookbehind",
        "target_lookbehind",
        "use_mtp",
    }
)

# They return tensors, so `LLM.generate` takes them before options are parsed.
TENSOR_OUTPUTS = frozenset(
    {
        "return_dict_in_generate",
        "output_scores",
        "output_logits",
        "output_attentions",
        "output_hidden_states",
    }
)


def screen_foreign_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drop hints and switched-off options, and refuse by name what cannot be honoured."""
    kept = {}
    for name, value in values.items():
        if name in REFUSED:
            is_off = value == _NEUTRAL[name] if name in _NEUTRAL else _is_empty_list(value)
            if not is_off:
                raise InvalidRequest(f"{name} is not supported: {REFUSED[name]}")
        elif name in TENSOR_OUTPUTS:
            if value:
                raise InvalidRequest(
                    f"{name} returns tensors, which only LLM.generate() does; ask for logprobs"
                )
        elif name not in EXECUTION_HINTS:
            kept[name] = value
    return kept


def _is_empty_list(value: object) -> bool:
    return isinstance(value, list) and not value


def saved_defaults(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a saved `GenerationConfig` that can be a default for served requests."""
    bookkeeping = {"transformers_version", *TENSOR_OUTPUTS}
    return {
        name: value
        for name, value in saved.items()
        if name not in bookkeeping and not name.startswith("_")
    }


def without_unreachable_ids(saved: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    """transformers allows special ids that can never occur, and -1 is a common way to say none."""
    values = {
        name: value
        for name, value in saved.items()
        if name == "eos_token_id"
        or not (name.endswith("_token_id") and isinstance(value, int) and value < 0)
    }
    if (eos := values.get("eos_token_id")) is not None:
        listed = eos if isinstance(eos, list) else [eos]
        values["eos_token_id"] = [
            i for i in listed if not isinstance(i, int) or 0 <= i < vocab_size
        ]
    return values
