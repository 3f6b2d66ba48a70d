"""The trial of sampling. It makes every kind of call, so that none compiles in mid-stream."""

import torch
import torch.nn.functional as F

from shoal.engine.sampling.edits import mask_bytes
from shoal.engine.sampling.ops import USUAL_TOP_K, Filter, SamplingOps, running_mass
from shoal.worker.kernels.trials.judge import Judge, WrongResult, on_host

_FILTERS = (
    Filter(top_p=0.9),
    Filter(0.5, 40, 0.8),
    Filter(top_k=USUAL_TOP_K + 1),
    Filter(min_p=0.1),
)
_POINTS = (0.0, 0.3, 0.77, 0.999)
_EXP_ERROR = 1e-5


def try_sampling(judge: Judge, ops: SamplingOps, width: int) -> None:
    known = judge.reference.sampling_ops
    # With few distinct scores, the last bit of an exponential does not move a cut.
    expected = (3 * judge.normal(len(_FILTERS), width)).round() * 1.2345
    scores = expected.to(judge.device, copy=True)

    masks = judge.integers(256, 2, mask_bytes(width)).to(torch.uint8).numpy()
    masks[:, 0] |= 1
    known.keep_allowed(expected, [0, 2], masks)
    ops.keep_allowed(scores, [0, 2], masks)
    judge.compare_exactly("masked scores", scores, expected)

    known.warp(expected, _FILTERS)
    ops.warp(scores, _FILTERS)
    judge.compare_exactly("filtered scores", scores, expected)

    tokens = on_host(ops.draw(scores, _POINTS)).tolist()
    mass = F.pad(running_mass(expected), (1, 0))
    for row, (token, point) in enumerate(zip(tokens, _POINTS, strict=True)):
        is_allowed = 0 <= token < width and expected[row, token].isfinite()
        if not (
            is_allowed
            and mass[row, token] - _EXP_ERROR <= point < mass[row, token + 1] + _EXP_ERROR
        ):
            raise WrongResult(f"a draw at {point} gave the wrong token")
