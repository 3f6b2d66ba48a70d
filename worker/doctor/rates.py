"""Times any engine that can complete a batch of prompts."""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from shoal.worker.llm.model import LLM

# Runs prompts side by side, each for so many tokens, and returns the seconds that all of them took.
Timer = Callable[[list[list[int]], int], float]

SHORT_PROMPT = 8  # of the lone stream, so that nearly all of its time is decoding


@dataclass(frozen=True, slots=True)
class TrialLoad:
    prompt: int = 256  # tokens; a crowd's prompts vary by half of this either way
    output: int = 256
    streams: int = 64
    long_prompt: int = 2048
    long_prompts: int = 8

    @property
    def longest(self) -> int:
        return max(2 * self.prompt + self.output, self.long_prompt + 1)


class TokenRates(NamedTuple):
    """Per second."""

    single: float  # output tokens of one stream
    crowd: float  # output tokens of many, from the first arrival to the last end
    prefill: float  # prompt tokens


def timer_of(llm: LLM) -> Timer:
    def seconds(prompts: list[list[int]], tokens: int) -> float:
        start = time.perf_counter()
        for handle in [llm.submit(p, max_new_tokens=tokens, ignore_eos=True) for p in prompts]:
            handle.result()
        return time.perf_counter() - start

    return seconds


def measure_rates(timer: Timer, load: TrialLoad, vocab_size: int, seconds: float) -> TokenRates:
    """Each is a median over fresh prompts, for a third of `seconds`, or of one run if that is more.

    The first of several runs only warms up.
    """
    draw = random.Random(0)

    def rate(lengths: list[int], output: int, counted: int) -> float:
        times: list[float] = []
        while not times or sum(times) + times[-1] < seconds / 3:
            times.append(timer([draw.choices(range(vocab_size), k=n) for n in lengths], output))
        return counted / statistics.median(times[1:] or times)

    spread = [load.prompt // 2 + load.prompt * i // load.streams for i in range(load.streams)]
    return TokenRates(
        single=rate([SHORT_PROMPT], load.output, load.output),
        crowd=rate(spread, load.output, load.streams * load.output),
        prefill=rate(
            [load.long_prompt] * load.long_prompts, 1, load.long_prompts * load.long_prompt
        ),
    )
