"""`generate_batch`: many prompts, a window of them in the engine at a time."""

import queue
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tqdm.auto import tqdm

from shoal.engine.errors import InvalidRequest
from shoal.worker.llm.handle import Handle, Result

_WINDOW = 2048  # how many of a batch's prompts are in the engine at once
_PROMPT_KEYS = ("prompt", "messages")
# An item that sets one of a pair means to replace the shared options' other one too.
_RIVALS = ({"stop", "stop_strings"}, {"max_new_tokens", "max_length"})

Submit = Callable[[Any, Mapping[str, Any], Callable[[Handle], object]], Handle]


def run_prompts(
    submit: Submit,
    items: Iterable[Any],
    shared: Mapping[str, Any],
    progress_bar: bool,
    return_exceptions: bool,
) -> list[Any]:
    if isinstance(items, str | Mapping):
        raise InvalidRequest("generate_batch takes a list of prompts, not a string or a dict")
    items = list(items)
    results: list[Result | Exception | None] = [None] * len(items)
    finished: queue.SimpleQueue[Handle] = queue.SimpleQueue()
    running: dict[Handle, int] = {}
    upcoming = 0
    with tqdm(total=len(items), unit="prompt", disable=not progress_bar) as bar:
        try:
            while running or upcoming < len(items):
                try:
                    if upcoming < len(items) and len(running) < _WINDOW:
                        index, upcoming = upcoming, upcoming + 1
                        running[submit(*_read_item(items[index], shared), finished.put)] = index
                        continue
                    handle = finished.get()
                    if handle not in running:  # it was refused, and has been counted
                        continue
                    index = running.pop(handle)
                    results[index] = handle.result()
                except Exception as error:
                    if not return_exceptions:
                        error.add_note(f"while generating for prompt {index}")
                        raise
                    results[index] = error
                bar.update()
        finally:
            for handle in running:
                handle.cancel()
    return results


def _read_item(item: Any, shared: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
    """An item's prompt, and its own options over the shared ones."""
    if not isinstance(item, Mapping):
        return item, shared
    # A data set fills the columns that a row lacks with None.
    own = {name: value for name, value in item.items() if value is not None}
    prompts = [own.pop(key) for key in _PROMPT_KEYS if key in own]
    if len(prompts) != 1:
        hint = "; a chat is one item, so put its list in another list" if "role" in own else ""
        raise InvalidRequest(f'a dict in a batch needs either "prompt" or "messages"{hint}')
    replaced = {name for rivals in _RIVALS if rivals & own.keys() for name in rivals}
    return prompts[0], {name: shared[name] for name in shared if name not in replaced} | own
