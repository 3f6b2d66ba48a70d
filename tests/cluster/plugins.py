"""Logits processors with which a test slows a replica down or breaks it."""

import os
import time

REGISTERED = {name: f"{__name__}:{name}" for name in ("brake", "crash")}


def brake(flag, seconds=0.01):
    """Change nothing, but sleep at each token while the file `flag` exists."""

    def process(input_ids, scores):
        if os.path.exists(flag):
            time.sleep(seconds)
        return scores

    return process


def crash(length):
    """End the process once the sequence is this long, as a fault in native code would."""

    def process(input_ids, scores):
        if input_ids.shape[-1] >= length:
            os._exit(70)
        return scores

    return process


def say(token_ids):
    """Wants these tokens in turn. A grammar can still overrule it."""
    start = []

    def process(input_ids, scores):
        start[:] = start or [input_ids.shape[1]]
        scores[:, token_ids[min(input_ids.shape[1] - start[0], len(token_ids) - 1)]] += 1000
        return scores

    return process
