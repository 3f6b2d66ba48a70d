"""The part of a step's plan that comes from its sequences' images."""

import numpy as np

from shoal.engine.cache.feature_slots import FeatureSlots
from shoal.engine.images.placed import PlacedImage
from shoal.engine.plan import Ints
from shoal.engine.scheduling.image_queue import feature_key
from shoal.engine.scheduling.step import Chunk


def image_arrays(chunks: list[Chunk], features: FeatureSlots) -> dict[str, Ints]:
    """Fields of the `StepPlan`, by name. Those that would change nothing are left out."""
    total = sum(chunk.end - chunk.start for chunk in chunks)
    shifts, lookahead = np.zeros(total, np.int32), np.zeros(total, np.int32)
    tokens: list[Ints] = []
    end_row = 0
    for chunk in chunks:
        first_row, end_row, shift = end_row, end_row + chunk.end - chunk.start, 0
        met = []
        for image in chunk.sequence.inputs.images:
            if image.stop <= chunk.start:
                shift += image.rotary_shift
            elif image.start < chunk.end:
                met.append(image)
        if shift:
            shifts[first_row:end_row] = shift
        for image in met:
            positions, run_ends = _positions(image)
            (own,) = np.nonzero((chunk.start <= positions) & (positions < chunk.end))
            rows, corner = first_row + positions[own] - chunk.start, image.start + shift
            slots = features.use(feature_key(chunk.sequence, image))[own]
            down, across = np.divmod(own, image.grid[1] if image.grid else len(positions))
            tokens.append(np.stack([rows, slots, corner + down, corner + across], 1))
            if image.grid:
                shift += image.rotary_shift
                shifts[rows] = corner - positions[own]
                shifts[first_row + image.stop - chunk.start : end_row] = shift
            if image.is_bidirectional:
                lookahead[rows] = run_ends[own] - 1 - positions[own]
    arrays = {"rotary_shifts": shifts, "lookahead": lookahead}
    arrays = {name: array for name, array in arrays.items() if array.any()}
    return arrays | {"image_tokens": np.concatenate(tokens, dtype=np.int32)} if tokens else arrays


def _positions(image: PlacedImage) -> tuple[Ints, Ints]:
    """Of each of its tokens, and of the end of that token's run."""
    starts, stops = np.array(image.runs, np.int32).T
    return np.concatenate([*map(np.arange, starts, stops)]), stops.repeat(stops - starts)
