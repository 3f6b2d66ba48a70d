"""`Kernels.add_low_rank` in plain torch. It waits for the device."""

import torch
from torch import Tensor

from shoal.worker.kernels.low_rank.sites import AdapterSite, LowRank


def add_changes(
    out: Tensor, x: Tensor, site: AdapterSite, slots: Tensor, experts: Tensor | None
) -> None:
    count, choices = site.origin.experts, len(out) // len(slots)
    keys = slots.long() if experts is None else (slots[:, None].long() * count + experts).flatten()
    sharing = choices if len(x) < len(out) else 1
    for key in keys[keys >= 0].unique().tolist():
        slot, expert = divmod(key, count)
        if (changes := site.changes.get(slot)) and (change := changes[expert]):
            rows = (keys == key).nonzero()[:, 0]
            added = _change(x[rows // sharing], change)[:, : out.shape[1]]
            out[rows] = (out[rows] + added).to(out.dtype)


def _change(x: Tensor, change: LowRank) -> Tensor:
    down = change.down.transpose(0, 1)
    if x.is_floating_point():
        latents = x.float() @ down[: x.shape[1]].flatten(1).float()
    else:
        latents = down[x].flatten(1).float()
    window = torch.arange(change.up.shape[1], device=x.device)
    seen = latents[:, change.starts[:, None] + window]
    return torch.einsum("tgw,gwo->tgo", seen, change.up.float()).flatten(1)
