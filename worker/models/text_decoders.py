"""A checkpoint that also takes images or sound, seen as the text model that it contains."""

from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from shoal.worker.loading.weights import Shape, Weights

# Each gives its decoder's own logits on plain text. Others change the mask, or add layers.
_WRAPPERS = """
aria aya_vision deepseek_vl exaone4_5 glm46v glm4v glm4v_moe glmasr hyperclovax_vision_v2
idefics2 idefics3 internvl janus lighton_ocr llava llava_next llava_next_video llava_onevision
mistral3 qwen2_5_vl qwen2_audio qwen2_vl qwen3_asr qwen3_vl smolvlm video_llama_3 video_llava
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
}
_DECODER_PREFIXES = (
    "language_model.model.",
    "model.language_model.model.",
    "model.language_model.",
    "model.text_model.",
    "language_model.",
    "model.",
)
_HEAD_PREFIXES = ("language_model.lm_head.", "model.language_model.lm_head.", "lm_head.")


def text_config_of(config: PreTrainedConfig) -> PreTrainedConfig:
    text = config.get_text_config(decoder=True)
    if twin := _PLAIN_TWINS.get(text.model_type):
        fields = {name: value for name, value in text.to_dict().items() if name != "model_type"}
        rope = fields["rope_parameters"]
        fields["rope_parameters"] = {k: v for k, v in rope.items() if "mrope" not in f"{k}{v}"}
        text = AutoConfig.for_model(twin, **fields)
    is_tied = (getattr(part, "tie_word_embeddings", False) for part in (config, text))
    text.tie_word_embeddings = any(is_tied)
    return text


class TextWeights(Weights):
    """The decoder's tensors, under the names that a text model gives them."""

    def __init__(self, stored: Weights) -> None:
        self._stored, self.has_saved_names = stored, stored.has_saved_names
        decoder = next((p for p in _DECODER_PREFIXES if f"{p}embed_tokens.weight" in stored), "")
        head = next((p for p in _HEAD_PREFIXES if f"{p}weight" in stored), "lm_head.")
        self._names = {
            new + name.removeprefix(old): name
            for old, new in ((decoder or "model.", "model."), (head, "lm_head."), ("mtp.",) * 2)
            for name in stored.shapes
            if name.startswith(old)
        }
        self.shapes = {name: stored.shapes[original] for name, original in self._names.items()}

    def _read(self, name: str, shape: Shape, index: tuple[slice, ...]) -> Tensor:
        return self._stored._read(self._names[name], shape, index)
