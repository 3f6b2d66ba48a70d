"""Which draft head a model runs with, if any."""

from contextlib import suppress

from shoal.worker.loading.head_files import HeadFiles
from shoal.worker.loading.weights import Weights
from shoal.worker.models.families import family_of
from shoal.worker.models.fused import FusedBlueprint
from shoal.worker.models.heads.eagle3 import Eagle3Plan
from shoal.worker.models.heads.eagle3_config import UnsuitableHead
from shoal.worker.models.heads.headed import HeadedBlueprint
from shoal.worker.models.heads.mtp import MtpLayout, MtpPlan
from shoal.worker.models.interface import Blueprint
from shoal.worker.models.sublayers.interface import Architecture, NotCovered


def with_head(blueprint: Blueprint, weights: Weights | None, named: HeadFiles | None) -> Blueprint:
    """The `named` head, or else the model's own. Without `weights`, the config is believed."""
    settings, asked = blueprint.settings, blueprint.settings.draft_head
    # The engine drafts unasked only where that cannot change the rounding.
    may_repeat = settings.device == "cpu" or settings.deterministic
    if settings.speculation == "off" or not (asked or may_repeat):
        return blueprint
    if settings.pipeline_parallel > 1:
        reason = "heads run between two steps, and with pipeline_parallel steps overlap"
    elif isinstance(blueprint, FusedBlueprint):
        model = blueprint.architecture
        if named:
            return HeadedBlueprint(blueprint, Eagle3Plan(named, model))
        own = _own_head(model)
        if own and (own.is_declared if weights is None else own.is_in(weights, model)):
            return HeadedBlueprint(blueprint, MtpPlan(own, model))
        reason = "the checkpoint has no multi-token-prediction head that Shoal runs"
    else:
        reason = f"heads need the fused decoder, and the model runs as {blueprint.name}"
    if asked:
        raise UnsuitableHead(named.name if named else asked, reason)
    return blueprint


def _own_head(model: Architecture) -> MtpLayout | None:
    if describe := getattr(family_of(model.config), "describe_head", None):
        with suppress(NotCovered):
            layout: MtpLayout = describe(model.config)
            return layout
    return None
