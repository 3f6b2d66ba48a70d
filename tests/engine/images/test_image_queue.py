"""The real scheduler, with no model: every token gets its own features, and nothing starves."""

import random

import numpy as np
import pytest

from shoal.engine.images.placed import PlacedImage
from shoal.engine.inputs import Inputs
from shoal.engine.plan import Capacity
from shoal.engine.scheduling.scheduler import Scheduler
from shoal.engine.scheduling.sequence import Ticket
from shoal.engine.scheduling.share import FairShare

IMAGE_TOKEN = 9


class Encoding:
    """Writes each feature as the image's number and the token's, over a few slices."""

    def __init__(self, stored, image, slots):
        self._stored, self._image, self._slots, self._slices = stored, image, slots, 3

    def advance(self, wait_s):
        self._slices -= 1
        self._stored[self._slots] = -1 if self._slices else self._features()
        return not self._slices

    def abandon(self):
        self._stored[self._slots] = -1

    def _features(self):
        return 100 * self._image.digest[0] + np.arange(len(self._slots))


def random_inputs(draw):
    token_ids, images = [], []
    for number in draw.choices(range(1, 9), k=draw.randrange(4)):
        token_ids += [1] * draw.choice([0, 1, 5])
        runs = ((len(token_ids), len(token_ids) + number),)
        images.append(PlacedImage(b"", bytes([number]), runs, is_bidirectional=number % 2 == 0))
        token_ids += [IMAGE_TOKEN] * number
    return Inputs(token_ids + [2] * draw.randrange(not images, 4), images=tuple(images))


def check(step, stored):
    plan, expected = step.plan(), []
    for chunk in step.chunks:
        for image in chunk.sequence.inputs.images:
            own = range(max(image.start, chunk.start), min(image.stop, chunk.end))
            expected += [100 * image.digest[0] + position - image.start for position in own]
            assert not (own and image.is_bidirectional and chunk.end < image.stop)
    rows, slots = plan.image_tokens.reshape(-1, 4).T[:2]
    assert rows.tolist() == np.flatnonzero(plan.token_ids == IMAGE_TOKEN).tolist()
    assert stored[slots].tolist() == expected


@pytest.mark.parametrize("seed", range(40))
def test_random_traffic_in_a_small_pool_with_few_slots(seed):
    draw = random.Random(seed)
    slots, stored = draw.choice([8, 12, 40]), np.full(40, -1)
    capacity = Capacity(draw.choice([14, 30]), 4, 56, 8, 8, max_image_tokens=8, feature_slots=slots)
    scheduler = Scheduler(
        capacity, prefix_caching=seed % 3 > 0, image_encoder=lambda *work: Encoding(stored, *work)
    )
    to_come, left = 30, {}
    for _ in range(5000):
        if to_come and draw.random() < 0.3:
            inputs, share = random_inputs(draw), FairShare(f"tenant {draw.randrange(1 + seed % 2)}")
            left[scheduler.add(Ticket(len(inputs.token_ids), 6, share=share), inputs)] = 6
            to_come -= 1
        if left and draw.random() < 0.01:
            scheduler.remove(left.popitem()[0])
        assert not scheduler.images.encode_some()
        if (step := scheduler.schedule()).chunks:
            check(step, stored)
            scheduler.advance(step)
        for sequence in [chunk.sequence for chunk in step.chunks if chunk.num_scored]:
            sequence.append(3)
            left[sequence] -= 1
            if not left[sequence]:
                scheduler.remove(sequence)
                del left[sequence]
        if not (to_come or left):
            break
    assert not left
    assert scheduler.images.num_encoded
    assert not scheduler.images.is_encoding
    assert not scheduler.images.sequences
