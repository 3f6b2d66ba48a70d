"""Requests of every kind that a move could disturb, and a way to catch them part-way."""

import asyncio
from contextlib import asynccontextmanager

import httpx

LONG = {"max_new_tokens": 96, "ignore_eos": True}
SAMPLED = LONG | {"do_sample": True, "seed": 7}
SCHEMA = {
    "type": "object",
    "properties": {"ids": {"type": "array", "items": {"enum": [10, 200, 3000]}, "minItems": 20}},
    "required": ["ids"],
    "additionalProperties": False,
}
KINDS = {
    "greedy": LONG,
    "sampled": SAMPLED | {"top_p": 0.9, "logprobs": 2, "prompt_logprobs": 1},
    "penalties": SAMPLED | {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
    "choices": SAMPLED | {"num_return_sequences": 3},
    "beams": LONG | {"num_beams": 2, "num_return_sequences": 2},
    "guidance": SAMPLED | {"guidance_scale": 1.5, "negative_prompt_ids": [5, 6]},
    # Every letter could begin a stop string, so text is held back at whichever token it moves.
    "held text": SAMPLED
    | {
        "stop_strings": [f"{letter}\x00\x00" for letter in "abcdefghijklmnopqrstuvwxyz"],
        "logit_bias": dict.fromkeys(range(67, 93), 6.0),
    },
    "json": {
        "do_sample": True,
        "seed": 3,
        "max_new_tokens": 1500,
        "structured_output": {"json_schema": SCHEMA},
    },
    "thought, then a call": {
        "messages": [
            {"role": "user", "content": "Go."},
            {"role": "assistant", "content": "<think>"},
        ],
        "continue_final_message": True,
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
        "tool_choice": "required",
        "thinking_token_budget": 8,
        "stop": ["1"],
        "do_sample": True,
        "seed": 5,
        "max_new_tokens": 1500,
    },
}


def summary(deltas):
    """All that a client can tell from the replies of one stream, but for cache hits."""
    choices = {}
    for reply in deltas:
        for delta in reply.choices:
            choice = choices.setdefault(delta.index, {"text": "", "ids": [], "logprobs": []})
            choice["text"] += delta.text
            choice["reasoning"] = choice.get("reasoning", "") + delta.reasoning
            choice["calls"] = choice.get("calls", "") + "".join(
                c.name + c.arguments for c in delta.tool_calls
            )
            choice["ids"] += delta.token_ids
            choice["logprobs"] += [e.logprob for e in (*delta.prompt_logprobs, *delta.logprobs)]
            choice["finish_reason"] = delta.finish_reason
    return choices, deltas[-1].usage.prompt_tokens, deltas[-1].usage.completion_tokens


class Traffic:
    """Streams that crawl while a file exists, and so are surely open when a fault comes."""

    def __init__(self, client, folder, seconds_per_token=0.01):
        self._client = client
        self._flag = folder / "brake"
        args = {"flag": str(self._flag), "seconds": seconds_per_token}
        self.brake = {"logits_processors": [{"name": "brake", "args": args}]}

    async def read(self, prompt, options, deltas):
        prompt = None if "messages" in options else prompt
        async for reply in self._client.stream(prompt, **options, **self.brake):
            deltas.append(reply)
        return summary(deltas)

    @asynccontextmanager
    async def slowed(self):
        self._flag.touch()
        try:
            yield
        finally:
            self._flag.unlink()

    async def run(self, kinds, fault=None):
        """Run one stream of each kind, call `fault` while all are open, and return the answers."""
        seen = {name: [] for name in kinds}
        async with asyncio.TaskGroup() as group, self.slowed():
            tasks = {
                name: group.create_task(self.read(f"A prompt for {name}", options, seen[name]))
                for name, options in kinds.items()
            }
            if fault is not None:
                streaming = [seen[name] for name in kinds if "num_beams" not in kinds[name]]
                await until(lambda: all(len(deltas) >= 4 for deltas in streaming))
                assert not any(task.done() for task in tasks.values())
                await asyncio.to_thread(fault)
        return {name: task.result() for name, task in tasks.items()}


async def until(condition, timeout_s=180):
    async with asyncio.timeout(timeout_s):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def async_http(server):
    return httpx.AsyncClient(base_url=server.url, timeout=180, trust_env=False)
