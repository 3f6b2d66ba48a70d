"""From a checkpoint to one rank's model, with every tensor audited on the way."""

from shoal.engine.settings import EngineSettings
from shoal.worker.collectives.interface import Collective
from shoal.worker.kernels.interface import Kernels
from shoal.worker.loading.audit import AuditedWeights
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.loading.head_files import HeadFiles
from shoal.worker.models import as_blueprint_reads, draw_blueprint
from shoal.worker.models.heads.choice import with_head
from shoal.worker.models.interface import Blueprint, Model
from shoal.worker.vision.choice import load_tower, with_tower


def blueprint_for(
    checkpoint: Checkpoint, settings: EngineSettings, head: HeadFiles | None = None
) -> Blueprint:
    weights = as_blueprint_reads(checkpoint.weights, checkpoint.config, settings)
    blueprint = with_head(draw_blueprint(checkpoint.config, settings), weights, head)
    return with_tower(blueprint, checkpoint.config, checkpoint.folder, checkpoint.weights)


def read_model(
    blueprint: Blueprint, checkpoint: Checkpoint, kernels: Kernels, collective: Collective
) -> tuple[Model, str | None]:
    """Rank 0 also gets a note on the tensors that the model leaves alone, if there are any."""
    weights, note = AuditedWeights(checkpoint.weights, blueprint.dtype), None
    own = as_blueprint_reads(weights, checkpoint.config, blueprint.settings)
    model = blueprint.load(own, kernels, collective)
    if collective.rank == 0:
        load_tower(blueprint, model, weights, kernels)
    checkpoint.check_unchanged()
    weights.check_values()
    is_whole = checkpoint.folder is not None and not checkpoint.is_cut_short
    if collective.rank == 0 and is_whole:
        note = weights.check_unused(checkpoint.name, checkpoint.config)
    checkpoint.weights.release()
    return model, note
