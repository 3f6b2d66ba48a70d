"""The `agent` workload: conversations that grow by tool results, with replies that quote them.

The tool results are Python's own source, since a model does not quote random tokens. A turn's
history holds the quotation that was asked for, and not the reply, so all servers get one text.
"""

import itertools
import secrets
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from shoal.cluster.bench.workloads import BenchRequest

_MODULES = (
    *("argparse", "configparser", "difflib", "doctest", "ftplib", "imaplib", "inspect"),
    *("ipaddress", "mailbox", "pdb", "pydoc", "shutil", "smtplib", "subprocess", "tarfile"),
)
_MODULES_APART = 2  # where two conversations start to read
_FIRST_GUESS = 3.5  # characters in a token, until a server has said
_CUE_LINES = 2  # of a quotation, which the prompt gives


@dataclass(frozen=True, slots=True)
class Conversations:
    requests: int  # conversations, each of `turns` calls
    turns: int
    prompt_tokens: tuple[int, int]  # of the first turn and of the last, roughly
    output_tokens: int
    concurrency: int

    @property
    def calls(self) -> int:
        return self.requests * self.turns

    def jobs(self, token_ids: range) -> list[BenchRequest]:
        """Each opens with words that no cache has."""
        return [
            self._turn(0, f"Session {secrets.token_hex(8)}.\n", _source_lines(index), _FIRST_GUESS)
            for index in range(self.requests)
        ]

    def _turn(
        self, number: int, history: str, lines: Iterator[str], token_chars: float
    ) -> BenchRequest:
        first, last = self.prompt_tokens
        tokens = first + (last - first) * number / max(self.turns - 1, 1)
        result = _take(lines, tokens * token_chars - len(history))
        quoted = _take(iter(result[len(result) // 3 :]), self.output_tokens * token_chars)
        cue, rest = "".join(quoted[:_CUE_LINES]).rstrip(), "".join(quoted[_CUE_LINES:])
        text = (
            f"{history}\nTool read_file returned:\n```python\n{''.join(result)}```\n"
            f"User: Copy the part that matters.\nAssistant: Word for word:\n```python\n{cue}"
        )

        def follow(prompt_tokens: int) -> BenchRequest:
            measured = len(text) / prompt_tokens if prompt_tokens else token_chars
            return self._turn(number + 1, f"{text}\n{rest}```\n", lines, measured)

        later = self.turns - number - 1
        return BenchRequest(
            [], self.output_tokens, text=text, follow=follow if later else None, later_turns=later
        )


def _source_lines(conversation: int) -> Iterator[str]:
    folder = Path(sysconfig.get_path("stdlib"))
    for module in itertools.islice(itertools.cycle(_MODULES), _MODULES_APART * conversation, None):
        text = (folder / f"{module}.py").read_text(encoding="utf-8")
        yield from (line for line in text.splitlines(keepends=True) if line.strip())


def _take(lines: Iterator[str], chars: float) -> list[str]:
    taken = []
    for line in lines:
        taken.append(line)
        if (chars := chars - len(line)) <= 0:
            break
    return taken


# The last turn and its reply fit a context of 8,192 tokens.
AGENT = Conversations(4, turns=7, prompt_tokens=(2000, 7700), output_tokens=96, concurrency=4)
