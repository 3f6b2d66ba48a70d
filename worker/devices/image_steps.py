"""Gives a step on the device what its plan says of images. Every rank gets rank 0's features."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from shoal.engine.plan import Ints, StepPlan
from shoal.worker.collectives.interface import Collective
from shoal.worker.kernels.interface import Kernels
from shoal.worker.models.interface import DeviceStep, StepImages, Tower, TowerPlan
from shoal.worker.vision.families.interface import DecoderTraits

_SUBLAYERS_IN_A_LAYER = 2  # of the families that add deeper features


def step_features(
    slots: Tensor, tower: Tower | None, plan: TowerPlan, kernels: Kernels, collective: Collective
) -> Tensor:
    if tower:
        return collective.broadcast(tower.features.index_select(0, slots))
    shape = (len(slots), *plan.feature_shape)
    return collective.broadcast(slots.new_empty(shape, dtype=kernels.activation_dtype))


def with_images(
    step: DeviceStep,
    plan: StepPlan,
    features: Tensor,
    traits: DecoderTraits,
    first_spare_angle: int,
    tensor: Callable[[Ints], Tensor],
) -> DeviceStep:
    rows, fields, places = plan.image_tokens[:, 0].copy(), dict[str, Any](), None
    device_rows = tensor(rows).long()
    if traits.rotary_sections:
        turning = plan.rotary_positions.copy()
        places = tensor(np.column_stack([turning[rows], plan.image_tokens[:, 2:]])).long()
        turning[rows] = first_spare_angle + np.arange(len(rows))
        fields["rotary_positions"] = tensor(turning)
    if len(plan.lookahead):
        last_keys = tensor(plan.positions + plan.lookahead)
        fields |= {"last_keys": last_keys, "only_windows": traits.only_windows}
    if traits.deep_layers:
        deeper = features.new_zeros(traits.deep_layers, len(plan.token_ids), features.shape[2])
        deeper.index_copy_(1, device_rows, features[:, 1:].transpose(0, 1))
        fields |= {"additions": deeper, "addition_period": _SUBLAYERS_IN_A_LAYER}
    return replace(
        step,
        token_ids=step.token_ids.index_fill(0, device_rows, traits.filler_id),
        batches=[replace(batch, **fields) for batch in step.batches],
        images=StepImages(device_rows, features[:, 0], places),
    )
