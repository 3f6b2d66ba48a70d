"""A generative reranker's score. It needs only two rows of the output projection."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from shoal.engine.errors import SetupError
from shoal.engine.pooling.recipe import ContrastStage
from shoal.worker.formats.floats import Floats
from shoal.worker.formats.interface import join
from shoal.worker.loading.tokenizer import load_tokenizer
from shoal.worker.models.slices import Slices
from shoal.worker.models.sublayers.interface import Architecture
from shoal.worker.pooling.stages import Function, project


def load_contrast(stage: ContrastStage, model: Architecture, slices: Slices) -> Function:
    kernels, weights = slices.kernels, slices.weights
    shape = [model.config.vocab_size, slices.hidden]
    name = f"{dict(model.layouts)[slices.prefix]}.weight"
    if model.tied and name not in weights:
        name = f"{slices.prefix}{model.embedding}.weight"
    rows = [range(token_id, token_id + 1) for token_id in _token_ids(stage.tokens, model)]
    linear = kernels.pack(join([Floats(kernels.dtype).read(weights, name, shape, r) for r in rows]))

    def score(states: Tensor) -> Tensor:
        logits = project(kernels, linear, states) * model.logit_scale
        if model.logit_cap:
            logits = kernels.soft_cap(logits, model.logit_cap)
        return logits[:, :1] - logits[:, 1:] if len(rows) > 1 else logits

    return score


def _token_ids(tokens: Sequence[int | str], model: Architecture) -> list[int]:
    config, known = model.config, {}
    if any(isinstance(token, str) for token in tokens):
        folder = str(config.name_or_path)
        tokenizer = load_tokenizer(folder, Path(folder), config, trust_remote_code=False)
        known = tokenizer.get_vocab() if tokenizer else {}
    ids = [known.get(token, -1) if isinstance(token, str) else token for token in tokens]
    for token, token_id in zip(tokens, ids, strict=True):
        if not 0 <= token_id < config.vocab_size:
            raise SetupError(
                f"the reranker scores by {token!r:.60}, which is not one of its tokens"
            )
    return ids
