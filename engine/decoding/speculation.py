"""Drafters: cheap guesses at the next tokens, which the model then checks in one step."""

from typing import Protocol

from shoal.engine.decoding.assistant import Proposal
from shoal.engine.decoding.branch import Branch
from shoal.engine.decoding.choice import ChoiceWriter
from shoal.engine.decoding.drafting.copying import CopyDrafter, IndexedPrompt
from shoal.engine.decoding.drafting.governed import AutomaticDrafter, Governed
from shoal.engine.decoding.drafting.head import HeadDrafter
from shoal.engine.decoding.generation import Generation, Proposer
from shoal.engine.decoding.tasks import Propose, Steps
from shoal.engine.sampling.pipeline import MAX_GUESSES


class Drafter(Protocol):
    @property
    def is_awake(self) -> bool:
        """While it is not, it is asked nothing."""

    def needs_next_token(self, branch: Branch) -> bool:
        """Whether to wait for the token being drawn. A step that is planned ahead has no draft."""

    def propose(self, branch: Branch, choice: ChoiceWriter, room: int) -> Steps[list[int]]:
        """At most `room` tokens that may come next."""

    def report(self, num_guessed: int, num_kept: int) -> None: ...


def choice_drafters(generation: Generation) -> list[Drafter | None]:
    """One for each choice: what the request asks for, or else the engine's own."""
    asked = [_asked_for(generation) for _ in range(generation.options.num_choices)]
    governor = generation.governor
    if governor is None or any(asked):
        return asked
    prompt = IndexedPrompt(generation.prompts[0].inputs)

    def automatic() -> list[AutomaticDrafter]:
        copying, head = CopyDrafter(governor, prompt, generation.max_new_tokens), generation.head
        return [copying, HeadDrafter(governor, head, generation)] if head else [copying]

    return [Governed(governor, automatic()) for _ in asked]


def _asked_for(generation: Generation) -> Drafter | None:
    options = generation.options
    drafters: list[PromptLookup | AssistantDrafter] = []
    if count := options.prompt_lookup_num_tokens:
        drafters.append(PromptLookup(count, options.max_matching_ngram_size or 4))
    if generation.assistant is not None:
        drafters.append(AssistantDrafter(generation.assistant, generation))
    return FirstToGuess(drafters) if drafters else None


class FirstToGuess:
    """Asks the cheapest drafter first."""

    is_awake = True

    def __init__(self, drafters: "list[PromptLookup | AssistantDrafter]") -> None:
        self._drafters = drafters
        self._last = drafters[0]

    def needs_next_token(self, branch: Branch) -> bool:
        return True

    def propose(self, branch: Branch, choice: ChoiceWriter, room: int) -> Steps[list[int]]:
        for drafter in self._drafters:
            self._last = drafter
            if guesses := (yield from drafter.propose(branch, choice, room)):
                return guesses
        return []

    def report(self, num_guessed: int, num_kept: int) -> None:
        self._last.report(num_guessed, num_kept)


class PromptLookup:
    """Guesses that what followed the last few tokens before will follow them again."""

    def __init__(self, num_tokens: int, max_ngram: int) -> None:
        self._most = self._count = min(num_tokens, MAX_GUESSES)
        self._max_ngram = max_ngram
        self._text = ""  # one character per token, so that the search runs in C

    def propose(self, branch: Branch, choice: ChoiceWriter, room: int) -> Steps[list[int]]:
        yield from ()
        token_ids = branch.sequences[0].token_ids
        self._text += "".join(map(chr, token_ids[len(self._text) :]))
        text, count = self._text, min(self._count, room)
        for size in range(min(self._max_ngram, len(text) - 1), 0, -1):
            if (found := text.rfind(text[-size:], 0, -1)) >= 0:
                following = token_ids[found + size : found + size + count]
                return (following * count)[:count]  # a match near the end is a loop
        return []

    def report(self, num_guessed: int, num_kept: int) -> None:
        # Checking a guess is not free, so guess less while guesses fail.
        if num_guessed:
            self._count = self._most if num_kept else max(1, self._count // 2)


class AssistantDrafter:
    def __init__(self, assistant: Proposer, generation: Generation) -> None:
        self._assistant = assistant
        self._has_failed = False
        self._generation = generation
        self._count = min(generation.options.num_assistant_tokens or 20, MAX_GUESSES)

    def propose(self, branch: Branch, choice: ChoiceWriter, room: int) -> Steps[list[int]]:
        if self._has_failed:
            return []
        sequence, count = branch.sequences[0], min(self._count, room)
        proposal = Proposal(self._generation, sequence, choice.index, choice.num_tokens, count)
        answer: list[int] | str = yield Propose(self._assistant.propose, proposal)
        if isinstance(answer, str):
            self._has_failed = True
            self._assistant.report(branch.job, answer)
            return []
        return answer

    def report(self, num_guessed: int, num_kept: int) -> None:
        if self._generation.options.num_assistant_tokens_schedule not in (None, "constant"):
            change = 2 if num_kept == num_guessed else -1
            self._count = min(max(1, self._count + change), MAX_GUESSES)
