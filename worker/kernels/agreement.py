"""All ranks go without a part that failed its check on any, so that rank 0 can speak for them."""

import torch

from shoal.worker.collectives.interface import Collective
from shoal.worker.kernels.interface import Kernels


def agree_on_parts(kernels: Kernels, collective: Collective) -> bool:
    """Every rank calls this at once. Returns whether any of them has changed its kernels."""
    if not kernels.parts or collective.size == 1:
        return False
    own = [name in kernels.replaced for name in kernels.parts]
    counts = collective.all_reduce(
        torch.tensor(own, dtype=torch.int64, device=kernels.device)
    ).tolist()
    kernels.do_without([name for name, count in zip(kernels.parts, counts, strict=True) if count])
    return any(0 < count < collective.size for count in counts)
