"""Whether a model runs with its vision tower. One that cannot is still served, for text."""

from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedConfig

from shoal.engine.errors import SetupError
from shoal.worker.formats.published.weights import QuantizedWeights
from shoal.worker.kernels.interface import Kernels
from shoal.worker.loading.weights import Weights
from shoal.worker.models.fused import FusedBlueprint
from shoal.worker.models.interface import Blueprint, Model
from shoal.worker.vision.families import image_family
from shoal.worker.vision.families.interface import DecoderTraits, ImageFamily


def with_tower(
    blueprint: Blueprint, config: PreTrainedConfig, folder: Path | None, weights: Weights | None
) -> Blueprint:
    """Without `weights`, the config is believed."""
    family = image_family(config, folder, blueprint.settings)
    reason = family if isinstance(family, str) else _add_tower(blueprint, family, weights)
    if reason and blueprint.settings.image_processor and blueprint.settings.images != "off":
        raise SetupError(f"image_processor: it is set, but {reason}")
    if reason and getattr(config, "vision_config", None) is not None:
        blueprint.notes.append(f"images are refused: {reason}")
    return blueprint


def load_tower(blueprint: Blueprint, model: Model, weights: Weights, kernels: Kernels) -> None:
    """On rank 0."""
    if blueprint.tower:
        model.tower = blueprint.tower.load(_unpacking(weights, blueprint), kernels)


def _add_tower(blueprint: Blueprint, family: ImageFamily, weights: Weights | None) -> str | None:
    """Or say why not."""
    if not blueprint.generates:
        return "the model is served for its vectors"
    if not isinstance(blueprint, FusedBlueprint) and family.traits != DecoderTraits():
        return f"they need the fused decoder, and the model runs as {blueprint.name}"
    from shoal.worker.vision.planning import VisionPlan  # modeling code takes seconds to import

    try:
        known = {*family.processor.valid_kwargs.__annotations__}
        if unknown := family.overrides.keys() - known:
            return f"the image processor has no setting {min(unknown)!r}"
        family.try_processor()
        plan = VisionPlan(family, blueprint)
    except Exception as error:  # transformers reports a bad config in many ways
        return f"the vision tower or its image processor is broken ({error!r:.200})"
    if weights and (name := plan.lacking(_unpacking(weights, blueprint))):
        return f"the checkpoint lacks the vision tower's weight {name!r}"
    blueprint.tower, blueprint.context = plan, replace(blueprint.context, images=plan.shape)
    blueprint.notes.append(f"it takes images, of up to {plan.shape.max_tokens} tokens each")
    return None


def _unpacking(weights: Weights, blueprint: Blueprint) -> Weights:
    return QuantizedWeights(weights, blueprint.scheme) if blueprint.scheme else weights
