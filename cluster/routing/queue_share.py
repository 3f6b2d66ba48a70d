"""Who is let past a full queue. The gateway and the simulator both ask."""

from collections import Counter

from shoal.engine.scheduling.share import FairShare


def is_light(share: FairShare, width: int, open_sequences: Counter[FairShare]) -> bool:
    """Whether, with `width` more, a tenant would have at most half its share of what is open.

    One that has nothing open need only ask for at most half of what another has.
    """
    if share not in open_sequences and 2 * width <= max(open_sequences.values(), default=0):
        return True
    weights = sum(each.weight for each in open_sequences.keys() | {share})
    fair = (open_sequences.total() + width) * share.weight / weights
    return open_sequences[share] + width <= fair / 2
