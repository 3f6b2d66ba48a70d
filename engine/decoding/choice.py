"""One choice's output: its text, the reason that it ends, and the deltas that carry both."""

import copy

from shoal.engine.chat.reading.reader import Piece, Thought
from shoal.engine.decoding.generation import Generation, Prompt
from shoal.engine.decoding.tasks import Job
from shoal.engine.messages import (
    ChoiceProgress,
    Delta,
    FinishReason,
    TokenLogprob,
    ToolCallDelta,
    joined_calls,
)
from shoal.engine.text.detokenizer import Detokenizer
from shoal.engine.text.stopping import StopMatcher

PromptLogprobs = list[TokenLogprob | None] | None


class ChoiceText:
    """Reads tokens as text and notices the tokens and the text that stop a choice."""

    def __init__(self, generation: Generation, prompt: Prompt) -> None:
        options = generation.options
        self.stopped = False
        self.stop_reason: str | int | None = None
        self.token_start = 0  # where the last token begins in the text
        self._num_chars = 0
        self._generation = generation
        self._healed_chars = generation.healed_chars
        self._detokenizer = None
        include = bool(options.include_stop_str_in_output)
        stops, pattern = options.stop_strings or [], generation.stop_pattern
        # Where stops name special tokens, one matcher sees those, and the next sees what is left.
        count = bool(stops or pattern) + bool(generation.named_in_stops)
        self._matchers = [StopMatcher(stops, pattern, include) for _ in range(count)]
        self.reading = generation.reading and generation.reading.fork()
        self.marked: tuple[Thought | ToolCallDelta, ...] = ()  # read, and not yet taken
        # Whether its text is only passed on, and not even counted.
        self._is_bare = not (count or self._healed_chars) and options.logprobs is None
        if not self.reading and generation.vocabulary and (generation.hooks.wants_text or count):
            skip_special = options.skip_special_tokens is not False
            before = [] if generation.opens_text else prompt.token_ids
            self._detokenizer = Detokenizer(generation.vocabulary, before, skip_special)

    def fork(self) -> "ChoiceText":
        twin = copy.copy(self)
        twin._detokenizer = copy.copy(self._detokenizer)
        twin.reading, twin.marked = self.reading and self.reading.fork(), ()
        twin._matchers = [copy.copy(matcher) for matcher in self._matchers]
        return twin

    def push(self, token_id: int) -> str:
        """Return the text that this token makes safe to send."""
        generation = self._generation
        if self._is_bare and self._detokenizer and token_id not in generation.stop_ids:
            return self._detokenizer.push(token_id)
        self.token_start = self._num_chars
        if token_id in generation.stop_ids:
            self.stopped = True
            if token_id in generation.eos_ids:
                return ""
            self.stop_reason = token_id
            if not generation.options.include_stop_str_in_output:
                return ""
        if token_id in generation.named_in_stops and self._is_in_answer(token_id):
            return self._match(generation.named_in_stops[token_id], hidden=True)
        if self.reading:
            text = self._sort(self.reading.push(token_id))
            self.stopped |= self.reading.reader.is_over
            return text
        if not self._detokenizer:
            return ""
        text = self._detokenizer.push(token_id)
        self.token_start += self._detokenizer.num_late_chars
        return self._release(text)

    def flush(self, ending: FinishReason) -> str:
        """Return what was held back."""
        text = ""
        if self.reading and not isinstance(self.stop_reason, str):
            text = self._sort(self.reading.finish(ending))
        if isinstance(self.stop_reason, str):
            return text
        held = self._detokenizer.flush() if self._detokenizer else ""
        return text + self._release(held, is_last=True)

    def _is_in_answer(self, token_id: int) -> bool:
        if self.reading is None:
            return True
        reader = self.reading.reader
        return not (
            reader.is_thinking or reader.is_in_call or token_id in reader.alphabet.sign_of_id
        )

    def _sort(self, pieces: list[Piece]) -> str:
        """Stops see only the answer's text."""
        text = ""
        for piece in pieces:
            if isinstance(piece, Thought | ToolCallDelta):
                text += self._release("", is_last=True)
                self.marked += (piece,)
            else:
                text += self._release(piece)
            if isinstance(self.stop_reason, str):
                break
        return text

    def _release(self, text: str, is_last: bool = False) -> str:
        if self._healed_chars:
            skipped = min(self._healed_chars, len(text))
            text, self._healed_chars = text[skipped:], self._healed_chars - skipped
        self._num_chars += len(text)
        return self._match(text, is_last=is_last) if self._matchers else text

    def _match(self, text: str, hidden: bool = False, is_last: bool = False) -> str:
        for matcher in self._matchers:
            text, hidden = matcher.push(text, hidden=hidden) if text else "", False
            if matcher.matched is not None:
                self.stopped, self.stop_reason, is_last = True, matcher.matched, True
            elif is_last:
                text += matcher.flush()
        return text


class ChoiceWriter:
    """Sends one choice, leaving out whatever its reader already has from an earlier attempt."""

    def __init__(
        self,
        job: Job,
        generation: Generation,
        prompt: Prompt,
        index: int,
        prompt_logprobs: PromptLogprobs = None,
    ) -> None:
        self.index = index
        self.num_tokens = 0
        self.progress = generation.resume[index] if generation.resume else ChoiceProgress([])
        self.finished = self.progress.finished
        self._job = job
        self._generation = generation
        self._transcript = ChoiceText(generation, prompt)
        self._prompt_logprobs = prompt_logprobs
        self._chars_to_skip = self.progress.text_offset
        self._has_called = False
        self._unsent_text = ""
        self._announced = False
        self._routine_until = self._cached_tokens = 0  # no limit can end the tokens before that

    def accept(
        self, token_id: int, logprob: TokenLogprob | None = None, stop: bool = False
    ) -> None:
        """Add a token, and finish if it, `stop` or a limit says so."""
        transcript, position = self._transcript, self.num_tokens
        text = transcript.push(token_id)
        is_eventful = logprob or stop or transcript.stopped or transcript.marked
        if position < self._routine_until and not is_eventful:  # as most tokens are not
            self.num_tokens, job = position + 1, self._job
            delta = Delta(job.id, self.index, position, [token_id], text)
            delta.cached_tokens = self._cached_tokens
            if transcript.reading:
                delta.reasoning_tokens = transcript.reading.num_thought
            job.emit(delta)
            return
        limit = self._generation.limit_reached(position + 1)
        if limit == "time" and position + 1 < len(self.progress.token_ids):
            limit = None  # these tokens were sent in time
        self._add(token_id, text, logprob, "stop" if stop else limit, None)

    def add(
        self,
        token_id: int,
        logprob: TokenLogprob | None,
        reason: FinishReason | None,
        score: float | None = None,
    ) -> None:
        self._add(token_id, self._transcript.push(token_id), logprob, reason, score)

    def _add(
        self,
        token_id: int,
        text: str,
        logprob: TokenLogprob | None,
        reason: FinishReason | None,
        score: float | None,
    ) -> None:
        self.num_tokens += 1
        self._unsent_text += text
        if self._transcript.stopped:
            reason = "stop"
        if self.num_tokens > len(self.progress.token_ids):
            self._send([token_id], None if logprob is None else [logprob], reason, score)
            return
        self._take_marked()  # they went out with this token, the first time
        if reason:
            self._send([], None, reason, score)

    def finish_empty(self) -> None:
        self._send([], None, "length", None)

    def _take_marked(self) -> tuple[str, list[ToolCallDelta]]:
        marked, self._transcript.marked = self._transcript.marked, ()
        if not marked:
            return "", []
        if len(marked) == 1 and isinstance(marked[0], Thought):
            return str(marked[0]), []
        calls = joined_calls(piece for piece in marked if isinstance(piece, ToolCallDelta))
        self._has_called |= bool(calls)
        return "".join(piece for piece in marked if isinstance(piece, Thought)), calls

    def _send(
        self,
        token_ids: list[int],
        logprobs: list[TokenLogprob] | None,
        reason: FinishReason | None,
        score: float | None,
    ) -> None:
        job, transcript = self._job, self._transcript
        text, self._unsent_text = self._unsent_text, ""
        if reason:
            text += transcript.flush(reason)
            self.finished = True
        if self._chars_to_skip:
            skipped = min(self._chars_to_skip, len(text))
            text, self._chars_to_skip = text[skipped:], self._chars_to_skip - skipped
        reasoning, calls = self._take_marked()
        reason = "stop" if transcript.stopped else reason
        position = max(self.num_tokens - len(token_ids), len(self.progress.token_ids))
        self._cached_tokens = job.ticket.cached_tokens or 0
        job.emit(
            Delta(
                job.id,
                self.index,
                position,
                token_ids,
                text,
                "tool_calls" if reason == "stop" and self._has_called else reason,
                transcript.stop_reason,
                logprobs,
                None if position else self._prompt_logprobs,
                self._cached_tokens,
                None if self._announced else job.queued_s,
                score,
                None if logprobs is None else [transcript.token_start],
                reasoning,
                calls,
                transcript.reading.num_thought if transcript.reading else 0,
            )
        )
        self._announced = True
        if not self._chars_to_skip and self._generation.deadline is None:
            self._routine_until = self._generation.max_new_tokens - 1
