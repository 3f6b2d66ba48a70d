"""How far two ways to compute the same logits are apart."""

from torch import Tensor


def row_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Each row's error over its spread. Rounding stays far below 1; a wrong position is near it."""
    usable = expected.isfinite().all(0)  # a model may ban tokens itself
    actual, expected = actual[:, usable], expected[:, usable]
    return (actual - expected).std(1) / expected.std(1).clamp(min=1e-20)
