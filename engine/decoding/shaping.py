"""What shapes and reads a request's output: its grammar, its reader and its thinking budget."""

from dataclasses import dataclass
from typing import Self

from shoal.engine.chat.reading.reader import ReplyReader
from shoal.engine.chat.reading.tokens import TokenReader
from shoal.engine.errors import InvalidRequest
from shoal.engine.messages import Request
from shoal.engine.sampling.documents import OpenDocument
from shoal.engine.sampling.grammar import GrammarCompiler
from shoal.engine.sampling.grammar_mask import GrammarMask
from shoal.engine.sampling.pipeline import Processor
from shoal.engine.sampling.thinking_budget import ThinkingBudget, closing_tokens
from shoal.engine.text.detokenizer import TokenDecoder


@dataclass(frozen=True, slots=True)
class Shaping:
    grammar: OpenDocument | None = None
    reading: TokenReader | None = None
    budget: tuple[int, dict[str, int]] | None = None  # tokens of reasoning, and its closer

    @classmethod
    def of(
        cls, request: Request, before: list[int], decoder: TokenDecoder, grammars: GrammarCompiler
    ) -> Self:
        """`before` are the tokens that the output's text continues."""
        options, plan = request.options, request.reply_plan
        grammar = None
        if request.is_constrained:
            end_ids = [*(options.eos_token_id or []), *(options.stop_token_ids or [])]
            grammar = grammars.compile(options.structured_output, plan, end_ids, request.share.name)
        if plan is None:
            return cls(grammar)
        if grammar and options.token_healing:
            raise InvalidRequest("token_healing cannot be used with a forced or strict tool")
        skips = options.skip_special_tokens is not False
        reader = ReplyReader(plan, is_document=bool(options.structured_output), skips_special=skips)
        reading = TokenReader(reader, decoder, before, skips)
        budget = options.thinking_token_budget if plan.may_think else 0
        if budget is None or plan.format.thinking is None:
            return cls(grammar, reading)
        return cls(grammar, reading, (budget, closing_tokens(plan.format.thinking.closer, decoder)))

    def processors(self, prompt_len: int) -> list[Processor]:
        """For one choice. They come last, so that nothing lifts their bans."""
        made: list[Processor] = []
        if self.reading and self.budget:
            made.append(ThinkingBudget(self.reading, *self.budget, prompt_len))
        if self.grammar:
            made.append(GrammarMask(self.grammar, prompt_len))
        return made
