"""A chat template with a tokenizer to match, and no weights. Tests write its replies."""

import json
import re
from functools import cached_property
from itertools import takewhile

import numpy as np

from shoal.engine.chat.conversation import Chat
from shoal.engine.chat.planning import plan_reply
from shoal.engine.chat.reading.reader import ReplyReader, Thought
from shoal.engine.chat.reading.tokens import TokenReader
from shoal.engine.chat.template import ChatTemplate
from shoal.engine.chat.wire import Message, Tool
from shoal.engine.messages import ToolCallDelta, joined_calls
from shoal.engine.sampling.grammar import GrammarCompiler
from shoal.engine.text.detokenizer import TokenDecoder
from tests.models import byte_tokenizer

ASK = [{"role": "user", "content": "Please do."}]
_MARKS = re.compile(
    r"<[|\uff5c][^\s<>']+[|\uff5c]>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]|\[e~\[|\]<\]minimax\[>\["
    r"|</?(?:think|tool_call|arg_key|arg_value|end_of_\w+|SPECIAL_\d+|seed:eos|sep)>|</assistant>"
)
_ENDS = re.compile(
    r"im_end|eo[st]\b|eo[tm]_id|end.of.(?:turn|sentence|text|msg)|<\|(?:return|call|calls)\|>"
    r"|<turn\||<\|tool_response>|\[e~|SPECIAL_12|role_end|end_sampling|endoftext|</assistant>|<sep>",
    re.IGNORECASE,
)


def tool(name, properties, strict=False, **more):
    schema = {"type": "object", "properties": properties, "required": list(properties)} | more
    function = {"name": name, "description": "Does it.", "parameters": schema}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def calling(*calls, content="", **more):
    written = [
        {"id": f"abcdefgh{i}", "type": "function", "function": {"name": name, "arguments": given}}
        for i, (name, given) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, **more} | (
        {"tool_calls": written} if calls else {}
    )


def tokenizer_for(source, *, has_marks=True):
    """With `has_marks`, what looks like a token is one. Otherwise only the ends of turns are."""
    tokenizer = byte_tokenizer()
    marks = sorted(set(_MARKS.findall(source)))
    marks = [mark for mark in marks if has_marks or _ENDS.search(mark)]
    tokenizer.add_special_tokens({"additional_special_tokens": marks})
    tokenizer.chat_template = source
    ends = [tokenizer.eos_token, *filter(_ENDS.search, marks)]
    return tokenizer, tokenizer.convert_tokens_to_ids(ends)


class ChatModel:
    def __init__(self, source, *, has_marks=True, response_template=None, **settings):
        self.tokenizer, self.end_ids = tokenizer_for(source, has_marks=has_marks)
        self.tokenizer.response_template = response_template
        self.template = ChatTemplate(self.tokenizer, self.end_ids, **settings)
        self.format = self.template.chosen.format

    def chat(self, messages=ASK, tools=(), **more):
        messages = [Message.model_validate(message) for message in messages]
        return Chat(messages, [Tool.model_validate(each) for each in tools], **more)

    def prompt(self, *args, **more):
        return self.tokenizer.decode(self.template.encode(self.chat(*args, **more)))

    def plan(self, *args, **more):
        chat = self.chat(*args, **more)
        return plan_reply(chat, self.template.encode(chat), self.template)

    def rendered_reply(self, message, tools, **variables):
        """What transformers says that the model writes, and the prompt that it then had."""
        given = {"tools": tools, "tokenize": False, **variables}
        prompt = self.tokenizer.apply_chat_template(ASK, add_generation_prompt=True, **given)
        whole = self.tokenizer.apply_chat_template([*ASK, message], **given)
        shared = sum(takewhile(bool, map(str.__eq__, prompt, whole)))
        return whole[shared:], prompt[shared:]

    def ids(self, reply):
        """Up to the end of the turn."""
        ids = self.tokenizer.encode(reply, add_special_tokens=False)
        return ids[: next((i for i, token in enumerate(ids) if token in self.end_ids), None)]

    def read(self, reply, plan, ending="stop", is_document=False):
        """The reasoning, the text, and each call's name and arguments as text."""
        reader = ReplyReader(plan, is_document=is_document)
        reading = TokenReader(reader, self._decoder, [], skips_special=True)
        ids = self.ids(reply) if isinstance(reply, str) else reply
        pieces = [piece for token in ids for piece in reading.push(token)] + reading.finish(ending)
        calls = joined_calls(piece for piece in pieces if isinstance(piece, ToolCallDelta))
        return (
            "".join(piece for piece in pieces if type(piece) is Thought),
            "".join(piece for piece in pieces if type(piece) is str),
            [(call.name, call.arguments) for call in calls],
        )

    def read_calls(self, reply, plan):
        reasoning, text, calls = self.read(reply, plan)
        return reasoning, text, [(name, json.loads(arguments)) for name, arguments in calls]

    def grammar(self, plan, shape=None):
        return self._compiler.compile(shape, plan, self.end_ids, "")

    def allows(self, grammar, reply):
        matcher = written(grammar.fork(), self.ids(reply)).caught_up()
        return not matcher.is_error() and matcher.is_accepting()

    def wander(self, grammar, rng, most=1500):
        """Random tokens that the grammar allows, until it may end. None if that takes too long."""
        document, ids = grammar.fork(), []
        while len(ids) < most:
            bits = np.unpackbits(np.asarray(document.allowed()), bitorder="little")
            allowed = bits.nonzero()[0].tolist()
            assert allowed, self.tokenizer.decode(ids)
            closing = [token for token in allowed if token in self._closing_ids]
            if len(allowed) > 100 and rng.random() < 0.5:  # free text, which chance seldom ends
                ids += (ending := self._way_out(document, rng))
                written(document, ending)
                continue
            token = rng.choice(closing if closing and rng.random() < 0.5 else allowed)
            if token in self.end_ids:
                return ids
            ids.append(token)
            document.push(token)
        return None

    def _way_out(self, document, rng):
        atoms = [atom for markup in self.format.markup() for atom in re.split("«.*?»", markup)]
        ids = self.ids(rng.choice([*atoms, '"']))
        trial = written(document.fork(), ids)
        return [] if trial.has_ended or trial.caught_up().is_error() else ids

    @cached_property
    def _closing_ids(self):
        return {*self.ids('"]})'), *self.tokenizer.all_special_ids}

    @cached_property
    def _decoder(self):
        return TokenDecoder(self.tokenizer)

    @cached_property
    def _compiler(self):
        return GrammarCompiler(self.tokenizer, len(self.tokenizer))


def written(document, token_ids):
    for token_id in token_ids:
        document.push(token_id)
    return document
