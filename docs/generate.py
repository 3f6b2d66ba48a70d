"""Rewrites the reference tables in this folder from the code. `make generated` runs it.

A page marks where each goes, with `<!-- generated: NAME -->` and `<!-- end -->`.
"""

import re
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from prometheus_client.core import Metric
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from typer.main import get_command

from shoal.cluster import cli
from shoal.cluster.api.quotas import Quotas
from shoal.cluster.api.settings import ApiSettings
from shoal.cluster.api.telemetry import metrics
from shoal.cluster.config.model import Config
from shoal.cluster.config.vllm import table as vllm
from shoal.cluster.config.vllm.names import flags_of
from shoal.cluster.config.vllm.rows import FlagRow
from shoal.cluster.status import ClusterStatus, RouterStatus
from shoal.engine.settings import EngineSettings

DOCS = Path(__file__).parent
MARKED = re.compile(r"(<!-- generated: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"

    return line(head) + "|---" * len(head) + "|\n" + "".join(map(line, rows))


def config_keys(names: Iterable[str]) -> str:
    fields = {name: Config.model_fields[name] for name in names}
    return table(("Key", "Default", "Meaning"), _key_rows(fields))


def _key_rows(fields: dict[str, FieldInfo], prefix: str = "") -> Iterator[Sequence[str]]:
    for name, field in fields.items():
        kinds = (field.annotation, *typing.get_args(field.annotation))
        section = next((k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)), None)
        if section and name != "models":  # whose keys are the top level's own
            yield from _key_rows(section.model_fields, f"{name}.")
            continue
        assert field.description, f"{prefix}{name} has no description"
        meaning = field.description.replace("<think>", "`<think>`")
        if choices := _choices(field.annotation):
            meaning += f" Values: {', '.join(f'`{choice}`' for choice in choices)}."
        yield f"`{prefix}{name}`", _default(field), meaning


def _choices(kind: Any) -> list[str]:
    arguments = typing.get_args(kind)
    if typing.get_origin(kind) is typing.Literal:
        return [*map(str, arguments)]
    each = [_choices(argument) for argument in arguments if argument is not type(None)]
    return [choice for choices in each for choice in choices] if all(each) else []


def _default(field: FieldInfo) -> str:
    value = field.default
    if field.is_required():
        return "required"
    if value is None or value in ([], {}):
        return ""
    return f"`{value:g}`" if isinstance(value, float) else f"`{str(value).lower()}`"


def commands() -> str:
    sections = []
    group: Any = get_command(cli._build_app(cli._COMMANDS))
    for name, command in group.commands.items():
        summary = " ".join(command.help.partition("\n\n")[0].split())
        flags = table(("Argument or flag", "Meaning"), map(_flag_row, command.params))
        sections.append(f"## shoal {name}\n\n{summary}\n\n{flags}")
    return "\n".join(sections)


def _flag_row(parameter: Any) -> Sequence[str]:
    if parameter.param_type_name == "argument":
        usage = parameter.metavar or parameter.name.upper()
    else:
        usage = " ".join(filter(None, (", ".join(parameter.opts), parameter.metavar)))
    meaning = [parameter.help]
    if parameter.default and parameter.show_default:
        meaning.append(f"Default `{parameter.default}`.")
    if parameter.envvar:
        variables = [parameter.envvar] if isinstance(parameter.envvar, str) else parameter.envvar
        meaning.append(f"Also {' or '.join(f'`{variable}`' for variable in variables)}.")
    return f"`{usage}`", " ".join(meaning)


def vllm_flags(rows: Iterable[FlagRow]) -> str:
    def cells(row: FlagRow) -> Sequence[str]:
        names = ", ".join(f"`{name}`" for flag in flags_of(row) for name in flag.names)
        return names, re.sub(r"(?<![`\w])--[\w-]+", r"`\g<0>`", row.meaning)

    return table(("vLLM", "Shoal"), map(cells, rows))


def metric_table(families: Iterable[Metric]) -> str:
    def cells(family: Metric) -> Sequence[str]:
        suffix = "_total" if family.type == "counter" else ""
        return f"`{family.name}{suffix}`", family.type, family.documentation

    return table(("Metric", "Type", "Meaning"), map(cells, families))


def gateway_metrics() -> str:
    return metric_table(metrics.GatewayMetrics("gateway", Quotas({})).snapshot())


def cluster_metrics() -> str:
    one = ClusterStatus(model="", router=RouterStatus(pid=None, policy=""), replicas=[])
    return metric_table(metrics.cluster_metrics(one.model_copy(update={"models": [one]})))


_OF_ENGINE, _OF_FRONTS = EngineSettings.model_fields, ApiSettings.model_fields
_OF_CLUSTER = [name for name in Config.model_fields if name not in _OF_ENGINE | _OF_FRONTS]
WRITERS: dict[str, Callable[[], str]] = {
    "engine keys": partial(config_keys, _OF_ENGINE),
    "cluster keys": partial(config_keys, _OF_CLUSTER),
    "API keys": partial(config_keys, _OF_FRONTS),
    "commands": commands,
    "gateway metrics": gateway_metrics,
    "cluster metrics": cluster_metrics,
    "translated flags": partial(vllm_flags, vllm.TRANSLATED),
    "noted flags": partial(vllm_flags, vllm.NOTED),
    "refused flags": partial(vllm_flags, vllm.REFUSED),
}


def regenerated(page: str) -> str:
    return MARKED.sub(lambda found: f"{found[1]}\n{WRITERS[found[2]]()}\n{found[3]}", page)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        text = path.read_text(encoding="utf-8")
        if (new := regenerated(text)) != text:
            path.write_text(new, encoding="utf-8")
