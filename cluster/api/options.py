"""Reads options as they arrive over the wire, where a wrong type is a mistake, not a shorthand."""

from collections.abc import Mapping
from typing import Any

from shoal.cluster.api.limits import check_document, check_option_size
from shoal.cluster.api.settings import Limits
from shoal.engine.errors import InvalidRequest
from shoal.engine.options.foreign import EXECUTION_HINTS, REFUSED, TENSOR_OUTPUTS
from shoal.engine.options.model import Options, having, with_stop_merged
from shoal.engine.options.traits import Document

_NAMES = frozenset({*Options.model_fields, "stop", *REFUSED, *TENSOR_OUTPUTS, *EXECUTION_HINTS})


def is_option(name: str) -> bool:
    """Whether `read_options` knows it, if only to refuse it."""
    return name in _NAMES


def read_options(values: Mapping[str, Any], limits: Limits) -> Options:
    """Takes `Options`' names, and `stop`."""
    given = with_stop_merged({name: value for name, value in values.items() if value is not None})
    for name, _ in having(Document):
        if name in given:
            check_document(given[name], name, limits)
    for name in given.keys() & Options.model_fields.keys():
        check_option_size(given[name], name, limits)
    options = Options.parse(given)
    for name in given.keys() & Options.model_fields.keys():
        sent, read = given[name], getattr(options, name)
        if isinstance(read, bool) and not isinstance(sent, bool):
            raise InvalidRequest(f"{name}: Input should be true or false")
        if type(read) in (int, float) and isinstance(sent, bool | str):
            raise InvalidRequest(f"{name}: Input should be a number")
    return options
