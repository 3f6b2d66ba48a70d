"""Finds the rewrites that a template needs, and checks of each conversation that nothing is lost.

The check renders a skeleton: the same turns, with a short mark in the place of each text.
"""

import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from shoal.engine.chat.formats.description import ReplyFormat
from shoal.engine.chat.formats.known import HERMES
from shoal.engine.chat.formats.probes import KEYS, NAMES, call_id
from shoal.engine.chat.prompting import rewrites
from shoal.engine.chat.prompting.renderer import PROBE_TOOLS, Renderer, reply_of
from shoal.engine.chat.prompting.rewrites import Messages
from shoal.engine.chat.prompting.showing_tools import ShowTools, ways_to_show
from shoal.engine.errors import InvalidRequest
from shoal.engine.parsing import Json
from shoal.engine.text.chat_prompt import ChatInput

Rewrite = Callable[[Messages], Messages]

_SECRET = f"Z{secrets.token_hex(6)}x"
_MARK = re.compile(rf"{_SECRET}(\d+)x(\d*)x")
_TOOL_MARK = "Zqtoolmark"
_MARKED_TOOLS = [
    PROBE_TOOLS[0] | {"function": PROBE_TOOLS[0]["function"] | {"name": _TOOL_MARK}},
]


class Fitting(NamedTuple):
    """One way to render conversations."""

    renderer: Renderer
    form: ReplyFormat
    show_tools: ShowTools
    rewrites: Sequence[Rewrite]

    def render(self, given: ChatInput, *, opens_turn: bool) -> str:
        given = self.show_tools(given) if given.tools else given
        messages = given.messages
        for rewrite in self.rewrites:
            messages = rewrite(messages)
        prompt = self.renderer.render(given._replace(messages=messages), opens_turn=opens_turn)
        return rewrites.with_asides_placed(prompt, self.form)

    def check(self, given: ChatInput, *, opens_turn: bool, in_order: bool = False) -> None:
        """Raises whatever the template does, or names what it would drop."""
        messages = [_skeleton(message, index) for index, message in enumerate(given.messages)]
        tools = _MARKED_TOOLS if given.tools else []
        prompt = self.render(ChatInput(messages, tools, given.variables), opens_turn=opens_turn)
        wanted, shown = _MARK.findall(str(messages)), dict.fromkeys(_MARK.findall(prompt))
        if tools and _TOOL_MARK not in prompt:
            raise InvalidRequest("tools: this model's chat template would leave them out")
        for index, call in wanted:
            if (index, call) not in shown:
                part = f"messages.{index}" + f".tool_calls.{call}" * bool(call)
                raise InvalidRequest(f"{part}: this model's chat template would leave it out")
        if in_order and wanted != list(shown):
            raise InvalidRequest("messages: this model's chat template would reorder them")


class Fittings:
    """All the ways that are worth trying with one template, the most faithful first."""

    def __init__(self, renderer: Renderer, form: ReplyFormat) -> None:
        calls = form.calls or HERMES
        as_text = partial(rewrites.calls_as_text, form=calls)
        ways = ways_to_show(calls)
        probed = _probed_rewrites(as_text)
        self._usual = Fitting(renderer, form, ways[0], [])
        renders_calls = self._passes(self._usual, "user calls")
        for rewrite, probes in reversed(probed):  # each is judged with the help of later ones
            wider = self._usual._replace(rewrites=[rewrite, *self._usual.rewrites])
            if any(not self._passes(self._usual, p) and self._passes(wider, p) for p in probes):
                self._usual = wider
        self._ways = [
            way
            for way in ways
            if self._passes(self._usual._replace(show_tools=way), "user", PROBE_TOOLS)
        ] or ways[-1:]
        self.shows_tools = self._ways[0] is not ways[-1]
        self.knows_tools = self.shows_tools or renders_calls
        usual = set(self._usual.rewrites)
        if not re.search("""['"]developer['"]""", renderer.source):
            usual.add(rewrites.developer_as_system)
        if not self.knows_tools:  # then the model has never seen a tool's turn
            usual = (usual | {rewrites.results_as_user}) - {rewrites.name_results}
        joined = usual | {rewrites.join_replies, rewrites.join_questions}
        spelt = (joined | {rewrites.results_as_user, as_text}) - {rewrites.text_aside}
        folded: set[Rewrite] = {rewrites.instructions_as_user}
        self._rewrites = [
            [rewrite for rewrite, _ in probed if rewrite in chosen]
            for chosen in (usual, joined, usual | folded, spelt, spelt | folded)
        ]

    def candidates(self, *, has_tools: bool) -> Iterator[Fitting]:
        ways = self._ways if has_tools else self._ways[:1]
        for chosen in self._rewrites:
            for way in ways:
                yield self._usual._replace(show_tools=way, rewrites=chosen)

    @staticmethod
    def _passes(fitting: Fitting, probe: str, tools: Sequence[Json] = ()) -> bool:
        given = ChatInput(_conversation(probe), list(tools), fitting.renderer.variables)
        try:
            fitting.check(given, opens_turn=not probe.endswith("calls"), in_order="later" in probe)
        except Exception:  # a template can raise anything
            return False
        return True


def _probed_rewrites(calls_as_text: Rewrite) -> list[tuple[Rewrite, list[str]]]:
    """In the order in which they apply, each with conversations that show the need for it."""
    later = "system user assistant later-{} user"
    return [
        (rewrites.developer_as_system, ["developer user"]),
        (rewrites.join_first_instructions, ["system developer user", "system system user"]),
        (rewrites.later_instructions_as_user, [later.format("system"), later.format("developer")]),
        (rewrites.instructions_as_user, ["system user"]),
        (rewrites.without_empty_replies, ["user empty-assistant user"]),
        (rewrites.join_replies, ["user assistant assistant user", "user assistant calls tool"]),
        (rewrites.name_results, ["user calls tool"]),
        (rewrites.one_call_at_a_time, ["user calls-2 tool tool"]),
        (rewrites.text_aside, ["user calls-with-text tool assistant user"]),
        (rewrites.results_as_user, ["user calls tool"]),
        (calls_as_text, ["user calls"]),
        (rewrites.user_after_result_within_it, ["user calls tool user"]),
        (rewrites.join_questions, ["user user"]),
    ]


def _conversation(probe: str) -> Messages:
    """Each word is a turn: a role, or `calls` for an assistant's. Hyphens add details."""
    messages: Messages = []
    for word in probe.split():
        if word.startswith("calls"):
            calls: list[tuple[str, Json]] = [(name, {}) for name in NAMES[: 1 + ("2" in word)]]
            text = "x" if "text" in word else ""
            messages.append(reply_of(text, text, calls))
            continue
        content = "" if word.startswith("empty") else "x"
        messages.append({"role": word.rpartition("-")[2], "content": content})
        if word == "tool":
            messages[-1]["tool_call_id"] = call_id(messages[-2]["role"] == "tool")
    return messages


def _skeleton(message: Json, index: int) -> Json:
    """Only what a template could go by: roles, names, ids, and which texts are empty."""
    bare = {key: value for key, value in message.items() if key in ("role", "name", "tool_call_id")}
    bare["content"] = f"{_SECRET}{index}xx" if message["content"] else ""
    if message.get("reasoning_content"):
        bare["reasoning_content"] = "x"
    if calls := message.get("tool_calls"):
        bare["tool_calls"] = [
            call
            | {"function": call["function"] | {"arguments": {KEYS[0]: f"{_SECRET}{index}x{i}x"}}}
            for i, call in enumerate(calls)
        ]
    return bare
