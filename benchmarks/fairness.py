"""A light tenant's first token beside floods: `python -m benchmarks.fairness [MODEL]`."""

import argparse
import itertools
import queue
import random
import statistics
import time
from contextlib import closing

from shoal.engine.messages import Request
from shoal.engine.options.model import Options
from shoal.engine.scheduling.share import FairShare
from shoal.engine.settings import EngineSettings
from shoal.worker.startup import start_engine

LIGHT_PROMPT, SAMPLES = 32, 7
# Each has its requests, their prompt's length, and their choices.
LOADS = {
    "a full batch, with no queue": (255, 8, 1),
    "two prompts with n=128": (2, 8, 128),
    "1,000 requests": (1000, 8, 1),
    "500 prompts of 256": (500, 256, 1),
    "16 prompts of 4,000": (16, 4000, 1),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    answered, numbers, dice = queue.SimpleQueue(), itertools.count(), random.Random(0)

    def on_events(events):
        for event in events:
            if event.request_id.startswith("light"):
                answered.put(time.perf_counter())

    with closing(
        start_engine(EngineSettings(model=parser.parse_args().model), on_events)
    ) as engine:
        loop = engine.loop

        def send(tenant, length, **options):
            name, prompt = f"{tenant}-{next(numbers)}", dice.choices(range(1000, 30000), k=length)
            options = Options(do_sample=True, seed=1, ignore_eos=True, **options)
            loop.submit(loop.prepare(Request(name, prompt, options, share=FairShare(tenant))))
            return name

        def first_token_s():
            time.sleep(dice.random())  # so that it arrives anywhere in a step
            began = time.perf_counter()
            send("light", LIGHT_PROMPT, max_new_tokens=1)
            return answered.get() - began

        usual = None
        for title, (count, length, width) in LOADS.items():
            wanted = {"max_new_tokens": 1000, "num_return_sequences": width}
            flood = [send("heavy", length, **wanted) for _ in range(count)]
            steps = loop.stats().steps
            while loop.stats().steps < steps + 8:
                time.sleep(0.05)
            seconds = statistics.mean(first_token_s() for _ in range(SAMPLES))
            usual = usual or seconds
            print(f"{title:30}{seconds:6.2f} s {seconds / usual:5.2f}x", flush=True)
            for name in flood:
                loop.cancel(name)


if __name__ == "__main__":
    main()
