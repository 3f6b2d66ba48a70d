"""Ways to say the same conversation to a template that would drop or reject a part of it.

Each changes only the messages at fault, so that an agent's next turn starts as its last one did.
"""

import re
import secrets
from itertools import takewhile

from shoal.engine.chat.formats.atoms import Atoms
from shoal.engine.chat.formats.description import NAME, CallFormat, Envelope, ReplyFormat
from shoal.engine.chat.formats.writing import write_calls
from shoal.engine.parsing import Json

Messages = list[Json]

INSTRUCTING = ("system", "developer")
_ASIDE = f"Z{secrets.token_hex(8)}Z"


def developer_as_system(messages: Messages) -> Messages:
    return [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]


def join_first_instructions(messages: Messages) -> Messages:
    first = list(takewhile(_instructs, messages))
    return [_joined(first), *messages[len(first) :]] if first else messages


def later_instructions_as_user(messages: Messages) -> Messages:
    count = len(list(takewhile(_instructs, messages)))
    return messages[:count] + [_as_user(m) if _instructs(m) else m for m in messages[count:]]


def instructions_as_user(messages: Messages) -> Messages:
    first = list(takewhile(_instructs, messages))
    count = len(first) + any(m["role"] == "user" for m in messages[len(first) :][:1])
    rest = [_as_user(m) if _instructs(m) else m for m in messages[count:]]
    return [_as_user(_joined(messages[:count])), *rest] if first else messages[:count] + rest


def without_empty_replies(messages: Messages) -> Messages:
    """Such as one that was cut short in its reasoning."""
    return [m for m in messages if m["role"] != "assistant" or m["content"] or m.get("tool_calls")]


def join_replies(messages: Messages) -> Messages:
    return list(map(_joined, _runs(messages, "assistant", "assistant")))


def join_questions(messages: Messages) -> Messages:
    return list(map(_joined, _runs(messages, "user", "user")))


def one_call_at_a_time(messages: Messages) -> Messages:
    """Each call gets a turn of its own, followed by its result."""
    rewritten: Messages = []
    for message, *results in _runs(messages, None, "tool"):
        calls = message.get("tool_calls", [])
        if len(calls) < 2:
            rewritten += [message, *results]
            continue
        by_id: dict[object, Messages] = {}
        for result in results:
            by_id.setdefault(result.get("tool_call_id"), []).append(result)
        for index, call in enumerate(calls):
            own = by_id.get(call["id"], [])
            turn = {"role": message["role"], "content": ""} if index else message
            rewritten += [turn | {"tool_calls": [call]}, *own[:1]]
            del own[:1]
        rewritten += [result for rest in by_id.values() for result in rest]
    return rewritten


def name_results(messages: Messages) -> Messages:
    rewritten: Messages = []
    for message, *results in _runs(messages, None, "tool"):
        names = {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        rewritten.append(message)
        rewritten += [{"name": names.get(r.get("tool_call_id"), "tool")} | r for r in results]
    return rewritten


def user_after_result_within_it(messages: Messages) -> Messages:
    """For templates that want the model to speak between a result and the next question."""
    return list(map(_joined, _runs(messages, "tool", "user")))


def results_as_user(messages: Messages) -> Messages:
    rewritten: Messages = []
    for message, *results in _runs(messages, None, "tool"):
        if message["role"] == "tool":
            results.insert(0, message)
        else:
            rewritten.append(message)
        if texts := [f"<tool_response>\n{r['content']}\n</tool_response>" for r in results]:
            rewritten.append({"role": "user", "content": "\n".join(texts)})
    return rewritten


def calls_as_text(messages: Messages, form: CallFormat) -> Messages:
    def spelt(message: Json) -> Json:
        functions = [call["function"] for call in message["tool_calls"]]
        written = write_calls(form, [(each["name"], each["arguments"]) for each in functions])
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, [message["content"], written]))}

    return [spelt(message) if message.get("tool_calls") else message for message in messages]


def text_aside(messages: Messages) -> Messages:
    """Text beside calls rides through the template in the first one's name."""

    def hidden(message: Json) -> Json:
        first, *others = message["tool_calls"]
        text = str(message["content"]).encode(errors="surrogatepass").hex()
        function = first["function"] | {
            "name": f"{_ASIDE}{text}{_ASIDE}{first['function']['name']}"
        }
        return message | {"content": "", "tool_calls": [first | {"function": function}, *others]}

    return [hidden(m) if m.get("tool_calls") and m["content"] else m for m in messages]


def with_asides_placed(prompt: str, form: ReplyFormat) -> str:
    """Put that text where the model would have written it, before the calls' markup."""
    if form.calls is None or _ASIDE not in prompt:
        return prompt
    calls = form.calls
    head = calls.firsts[0] + (
        calls.arguments.shape if isinstance(calls.arguments, Envelope) else ""
    )
    atoms = Atoms(marker.spelling for marker in form.markers)
    opening = "".join(atoms.bare(head.partition(NAME)[0])[:1])
    first, *rest = re.split(rf"{_ASIDE}(\w*?){_ASIDE}", prompt)
    parts = [first]
    for text, after in zip(rest[::2], rest[1::2], strict=True):
        before, found, markup = parts[-1].rpartition(opening) if opening else (parts[-1], "", "")
        if opening and (not found or len(markup) > len(head) + 64):  # a result repeats the name
            parts[-1] += after
            continue
        aside = bytes.fromhex(text).decode(errors="surrogatepass")
        aside = "".join(form.text_openers[-1:]) + aside + (calls.text_break or "\n")
        kept = before.rstrip(" ") if calls.text_break else before
        parts[-1:] = [kept, aside, before[len(kept) :] + found + markup, after]
    return "".join(parts)


def _instructs(message: Json) -> bool:
    return message["role"] in INSTRUCTING


def _as_user(message: Json) -> Json:
    return message | {"role": "user"}


def _joined(messages: Messages) -> Json:
    joined = dict(messages[0])
    for key in ("content", "reasoning_content"):
        if texts := [message[key] for message in messages if message.get(key)]:
            joined[key] = texts[0] if len(texts) == 1 else "\n\n".join(texts)
    if calls := [call for message in messages for call in message.get("tool_calls", ())]:
        joined["tool_calls"] = calls
    return joined


def _runs(messages: Messages, leader: str | None, follower: str) -> list[Messages]:
    """Each message of one role, or of any, with those of the other that follow it."""
    runs: list[Messages] = []
    for message in messages:
        if runs and leader in (None, runs[-1][0]["role"]) and message["role"] == follower:
            runs[-1].append(message)
        else:
            runs.append([message])
    return runs
