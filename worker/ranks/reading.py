"""From a checkpoint to one rank's model, with every tensor audited on the way."""

from collections.abc import Collection

from shoal.engine.settings import EngineSettings
from shoal.worker.collectives.interface import Collective
from shoal.worker.kernels.interface import Kernels
from shoal.worker.loading.audit import AuditedWeights
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.loading.head_files import HeadFiles
from shoal.worker.models import as_blueprint_reads, draw_blueprint
from shoal.worker.models.fused import FusedBlueprint, FusedDecoder
from shoal.worker.models.heads.choice import with_head
from shoal.worker.models.interface import Blueprint, Model
from shoal.worker.models.pipeline_stage import StageModel
from shoal.worker.vision.choice import load_tower, with_tower


def blueprint_for(
    checkpoint: Checkpoint, settings: EngineSettings, head: HeadFiles | None = None
) -> Blueprint:
    weights = as_blueprint_reads(checkpoint.weights, checkpoint.config, settings)
    blueprint = with_head(draw_blueprint(checkpoint.config, settings), weights, head)
    return with_tower(blueprint, checkpoint.config, checkpoint.folder, checkpoint.weights)


def read_model(
    blueprint: Blueprint, checkpoint: Checkpoint, kernels: Kernels, collective: Collective
) -> tuple[Model, set[str]]:
    """With the names of the tensors that it has read."""
    weights = AuditedWeights(checkpoint.weights, blueprint.dtype)
    own = as_blueprint_reads(weights, checkpoint.config, blueprint.settings)
    model = blueprint.load(own, kernels, collective)
    if blueprint.settings.pipeline_parallel > 1:
        assert isinstance(model, FusedDecoder)
        assert isinstance(blueprint, FusedBlueprint)
        model = StageModel(model, blueprint, kernels)
    if collective.stage == collective.rank == 0:
        load_tower(blueprint, model, weights, kernels)
    checkpoint.check_unchanged()
    weights.check_values()
    checkpoint.weights.release()
    return model, weights.used


def check_unused(blueprint: Blueprint, checkpoint: Checkpoint, used: Collection[str]) -> str | None:
    """Refuse a model that leaves out part of itself, and return a note on any other leftovers."""
    if checkpoint.folder is None or checkpoint.is_cut_short:
        return None
    weights = AuditedWeights(checkpoint.weights, blueprint.dtype, used)
    note = weights.check_unused(checkpoint.name, checkpoint.config)
    checkpoint.weights.release()
    return note
