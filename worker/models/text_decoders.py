"""A checkpoint that also takes images or sound, seen as the text model that it contains."""

import re

from transformers import AutoConfig, PreTrainedConfig

from shoal.worker.loading.renaming import RenamedWeights
from shoal.worker.loading.weights import Weights

# Each gives its decoder's own logits on plain text. Others change the mask, or add layers.
_WRAPPERS = """
aria aya_vision cohere2_vision deepseek_vl deepseek_vl_hybrid exaone4_5 fast_vlm fun_asr_nano
gemma4_unified glm46v glm4v glm4v_moe glm_ocr glmasr glmga granite_docling granite_speech
granite_speech_plus hyperclovax_vision_v2 idefics2 idefics3 internvl janus kimi_k25 lighton_ocr
llava llava_next llava_next_video llava_onevision llava_onevision1_5 mistral3 omniasr ovis2
ovis2_5 paddleocr_vl pp_chart2table qianfan_ocr qwen2_5_omni qwen2_5_vl qwen2_audio qwen2_vl
qwen3_asr qwen3_omni_moe qwen3_vl qwen3_vl_moe smolvlm vibevoice_asr video_llama_3 video_llava
vipllava voxtral
lfm2_vl qwen3_5 qwen3_5_moe
"""
WRAPPERS = frozenset(_WRAPPERS.split())
# On text, their rotation by time, height and width is the ordinary one.
_PLAIN_TWINS = {
    "qwen2_vl_text": "qwen2",
    "qwen2_5_vl_text": "qwen2",
    "qwen3_vl_text": "qwen3",
    "glm4v_text": "glm4",
    "glm4v_moe_text": "glm4_moe",
    "glm_ocr_text": "glm4",
    "qwen3_vl_moe_text": "qwen3_moe",
    "qwen2_5_omni_text": "qwen2",
    "qwen3_omni_moe_text": "qwen3_moe",
    "paddleocr_vl_text": "llama",
    # These add nothing on text.
    "granite_docling_text": "granite",
    "gemma4_unified_text": "gemma4_text",
}
# What these models do whatever their configs say.
_FIXED: dict[str, dict[str, object]] = {
    "cohere2_vision": {"logit_scale": 1.0},
    "gemma4_unified": {"hidden_size_per_layer_input": 0},
    "glm_ocr": {"attention_bias": False},
    "qwen3_vl_moe": {"norm_topk_prob": True},
}
_DECODER_PREFIXES = (
    "language_model.model.",
    "model.language_model.model.",
    "model.language_model.",
    "model.text_model.",
    "model.model.",
    "language_model.",
    "llm.model.",
    "thinker.model.",
    "model.",
)
_HEAD_PREFIXES = (
    "language_model.lm_head.",
    "model.language_model.lm_head.",
    "llm.lm_head.",
    "thinker.lm_head.",
    "lm_head.",
)
# When it saves some models, transformers gives the decoder's layers the name of the vision tower's.
_MISNAMED_LAYERS = re.compile(r"^(blocks|encoder\.layers)\.")


def text_config_of(config: PreTrainedConfig) -> PreTrainedConfig:
    text = config.get_text_config(decoder=True)
    if twin := _PLAIN_TWINS.get(text.model_type):
        fields = {name: value for name, value in text.to_dict().items() if name != "model_type"}
        rope = fields["rope_parameters"]
        fields["rope_parameters"] = {k: v for k, v in rope.items() if "mrope" not in f"{k}{v}"}
        text = AutoConfig.for_model(twin, **fields)
    text.update(_FIXED.get(config.model_type, {}))
    is_tied = (getattr(part, "tie_word_embeddings", False) for part in (config, text))
    text.tie_word_embeddings = any(is_tied)
    return text


class TextWeights(RenamedWeights):
    """The decoder's tensors, under the names that a text model gives them."""

    def __init__(self, stored: Weights) -> None:
        decoder = next((p for p in _DECODER_PREFIXES if f"{p}embed_tokens.weight" in stored), "")
        head = next((p for p in _HEAD_PREFIXES if f"{p}weight" in stored), "lm_head.")
        names = {
            new + _MISNAMED_LAYERS.sub("layers.", name.removeprefix(old)): name
            for old, new in ((decoder or "model.", "model."), (head, "lm_head."), ("mtp.",) * 2)
            for name in stored.shapes
            if name.startswith(old)
        }
        super().__init__(stored, names)
