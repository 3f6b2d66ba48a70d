"""The model and the requests, and clients that hold each answer to an undisturbed one."""

import asyncio
import itertools
import time
from contextlib import aclosing, asynccontextmanager
from typing import NamedTuple

from benchmarks.soak.sandbox import SCRATCH
from shoal.engine.errors import ShoalError, Unavailable
from tests.cluster.traffic import KINDS, SAMPLED, summary, until

MODEL, ADAPTER = SCRATCH / "model", SCRATCH / "adapter"
CLIENTS = 10
CANCELLED_SHARE = 0.1

CROWD_FLAG = SCRATCH / "crowd"  # while it exists, the replica that has the crowd crawls

_CROWD = 8
_BRAKE_FLAG = SCRATCH / "brake"


def _braked(flag, seconds):
    """A tiny model's streams would end before a fault came. This slows each step that it is in."""
    arguments = {"flag": str(flag), "seconds": seconds}
    return {"logits_processors": [{"name": "brake", "args": arguments}]}


def save_model():
    """A random hybrid of recurrent layers, attention and experts, and an adapter for it."""
    from transformers.utils import logging

    from tests.worker.families import save_case
    from tests.worker.lora import save_adapter

    logging.disable_progress_bar()
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
    save_adapter(ADAPTER, save_case(MODEL, "qwen3_next", **layers))


class Question(NamedTuple):
    kind: str
    prompt: list[int] | None
    options: dict


def make_questions(dice, count):
    """Their prompts share a few long prefixes, which together outgrow a replica's pool.

    A crowd of long streams follows the `count` others.
    """

    def tokens(length):
        return dice.choices(range(3, 259), k=length)

    prefixes, questions = [tokens(640) for _ in range(6)], []
    for seed, (kind, options) in zip(range(count), itertools.cycle(KINDS.items())):
        prompt = dice.choice(prefixes)[: dice.choice([0, 40, 320, 640])]
        prompt += tokens(dice.randrange(1, 40))
        options = options | {"seed": seed, "max_new_tokens": dice.randrange(16, 64)}
        if seed % 4 == 1:
            options["model"] = "tuned"
        if seed % 5 < 2:
            options |= _braked(_BRAKE_FLAG, 0.01)
        questions.append(Question(kind, None if "messages" in options else prompt, options))
    for seed in range(_CROWD):
        options = SAMPLED | {"seed": seed, "max_new_tokens": 160}
        options |= {} if seed else _braked(CROWD_FLAG, 0.2)
        questions.append(Question("long", tokens(20), options))
    return questions


class Clients:
    def __init__(self, questions, dice, tally):
        self.answered = 0
        self._questions, self._dice, self._tally = questions, dice, tally
        self._expected = []
        self._streaming = 0
        self._may_be_refused = False

    async def learn_answers(self, client):
        """Each has a salt of its own, so that none depends on a cache."""
        slots = asyncio.Semaphore(CLIENTS)

        async def learn(number, question):
            async with slots:
                return await self._ask(client, question, cache_salt=f"first {number}")

        self._expected = await asyncio.gather(*itertools.starmap(learn, enumerate(self._questions)))
        _BRAKE_FLAG.touch()

    @asynccontextmanager
    async def asking(self, client, *, may_be_refused):
        """Enters once streams are open, and leaves once the last has ended.

        While the only gateway is replaced, a call that has had no reply yet `may_be_refused`.
        """
        is_over, self._may_be_refused = False, may_be_refused

        first_long, loop = len(self._questions) - _CROWD, asyncio.get_running_loop()

        def switch_to_crowd():
            nonlocal is_over
            is_over = True
            for number in range(first_long, len(self._questions)):
                group.create_task(self._check(client, number))

        self.switch_to_crowd = lambda: loop.call_soon_threadsafe(switch_to_crowd)

        async def keep_asking():
            while not is_over:
                await self._check(client, self._dice.randrange(first_long))

        async with asyncio.TaskGroup() as group:
            for _ in range(CLIENTS):
                group.create_task(keep_asking())
            await until(lambda: self._streaming >= CLIENTS // 2)
            yield
            is_over = True

    async def _check(self, client, number):
        question = self._questions[number]
        cancels = self._dice.random() < CANCELLED_SHARE
        # Most find their prefix in some cache. For the rest it is new, or is new to all for a time.
        salt = self._dice.choice(["old"] * 4 + [f"{self.answered // 50}", f"{self._dice.random()}"])
        try:
            cancel_after = self._dice.randrange(1, 8) * cancels
            answer = await self._ask(client, question, cancel_after, cache_salt=salt)
            is_same = answer == self._expected[number]
            outcome = "cancelled" if answer is None else "same" if is_same else "changed"
        except ShoalError as error:
            answer, outcome = error, "lost"
            await asyncio.sleep(1)  # or a server that refuses everything would flood the output
        if outcome in ("changed", "lost"):
            print(f"  {outcome}: {question.kind} request {number}: {answer!r:.300}", flush=True)
        self._tally.note_answer(outcome, is_adapted="model" in question.options)
        self.answered += 1

    async def _ask(self, client, question, cancel_after=0, **options):
        replies, heard_at = [], None
        stream = client.stream(question.prompt, **question.options, **options)
        try:
            async with aclosing(stream):
                async for reply in stream:
                    now = time.monotonic()
                    self._tally.note_pause(now - (heard_at or now))
                    self._streaming += not replies
                    heard_at = now
                    replies.append(reply)
                    if len(replies) == cancel_after:
                        return None
        except Unavailable:
            if replies or not self._may_be_refused:
                raise
            self._tally.refusals += 1
            await asyncio.sleep(0.5)
            return await self._ask(client, question, cancel_after, **options)
        finally:
            self._streaming -= bool(replies)
        return summary(replies)
