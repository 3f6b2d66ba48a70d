"""One file for each family that takes images. None needs torch, since gateways read them too."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal.engine.errors import SetupError
from shoal.engine.images.markup import ImageMarkup
from shoal.engine.settings import EngineSettings
from shoal.worker.loading import files
from shoal.worker.vision.families.gemma3 import Gemma3Images
from shoal.worker.vision.families.gemma4 import Gemma4Images
from shoal.worker.vision.families.interface import FamilyMarkup, ImageFamily
from shoal.worker.vision.families.mistral3 import Mistral3Images
from shoal.worker.vision.families.qwen import QwenImages
from shoal.worker.vision.families.smolvlm import SmolVlmImages

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

IMAGE_FAMILIES: dict[str, type[ImageFamily]] = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"), QwenImages),
    **dict.fromkeys(("idefics3", "smolvlm"), SmolVlmImages),
    "gemma3": Gemma3Images,
    "gemma4": Gemma4Images,
    "mistral3": Mistral3Images,
}


def image_family(
    config: "PreTrainedConfig", folder: Path | None, settings: EngineSettings
) -> ImageFamily | str:
    """Or else why the model takes no images."""
    if getattr(config, "vision_config", None) is None:
        return "this model reads only text"
    if config.model_type not in IMAGE_FAMILIES:
        return f"Shoal has no vision tower for {config.model_type} models"
    if settings.images == "off":
        return "the model was started with images off"
    try:
        saved = _saved_processor(folder) if folder else None
    except SetupError as error:
        return str(error)
    if saved is None and not settings.image_processor:
        return f"the checkpoint has no image processor in {' or '.join(files.PROCESSOR_CONFIGS)}"
    return IMAGE_FAMILIES[config.model_type](config, saved or {}, settings.image_processor)


def image_markup(
    config: "PreTrainedConfig", folder: Path | None, settings: EngineSettings, tokenizer: Any
) -> ImageMarkup | str:
    """Or else why the model takes no images in chats."""
    if isinstance(family := image_family(config, folder, settings), str):
        return family
    token = tokenizer and tokenizer.added_tokens_decoder.get(config.image_token_id)
    if not token:
        return f"the tokenizer has no special token {config.image_token_id}, which stands for them"
    return FamilyMarkup(family, tokenizer, config.image_token_id, token.content)


def _saved_processor(folder: Path) -> dict[str, Any] | None:
    whole, alone = (folder / name for name in files.PROCESSOR_CONFIGS)
    if whole.is_file() and isinstance(own := files.read_json(whole).get("image_processor"), dict):
        return own
    return files.read_json(alone) if alone.is_file() else None
