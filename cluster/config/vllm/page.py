"""Writes the tables of flags into docs/from-vllm.md. Run it in the project's root."""

import re
from collections.abc import Iterable
from pathlib import Path

from shoal.cluster.config.vllm import table
from shoal.cluster.config.vllm.names import flags_of
from shoal.cluster.config.vllm.rows import FlagRow

_SECTIONS = {
    "Translated": table.TRANSLATED,
    "Accepted with a note": table.NOTED,
    "Refused": table.REFUSED,
}


def with_tables(page: str) -> str:
    """Replaces the table under each heading."""
    for heading, rows in _SECTIONS.items():
        before, title, after = page.partition(f"\n### {heading}\n\n")
        page = before + title + _table(rows) + re.sub(r"\A(\|.*\n)*", "", after)
    return page


def _table(rows: Iterable[FlagRow]) -> str:
    lines = ["| vLLM | Shoal |", "|---|---|"]
    for row in rows:
        names = ", ".join(f"`{name}`" for flag in flags_of(row) for name in flag.names)
        meaning = re.sub(r"(?<![`\w])--[\w-]+", r"`\g<0>`", row.meaning)
        lines.append(f"| {names} | {meaning} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    path = Path("docs/from-vllm.md")
    path.write_text(with_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
