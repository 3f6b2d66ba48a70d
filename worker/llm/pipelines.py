"""Makes transformers' `pipeline()` take an `LLM` as it takes a model's name."""

import logging
import sys
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from shoal.worker.llm.stand_in import ModelStandIn

_PIPELINES = "transformers.pipelines"
# A pipeline judges a model by the name of its class, logs this as an error, and carries on.
_FALSE_ALARM = "The model 'LLM' is not supported for text-generation."


@cache
def join_pipelines() -> None:
    """Importing the pipelines takes seconds, so this waits until the program does that."""
    logging.getLogger(f"{_PIPELINES}.base").addFilter(
        lambda record: not str(record.msg).startswith(_FALSE_ALARM)
    )
    if _PIPELINES in sys.modules:
        _adapt(sys.modules[_PIPELINES])
    else:
        sys.meta_path.insert(0, _AdaptOnImport())


def _adapt(pipelines: ModuleType) -> None:
    from shoal.worker.models.stock.internals import let_model_equip_pipeline

    let_model_equip_pipeline(pipelines, ModelStandIn)


class _AdaptOnImport:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _PIPELINES or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader  # made for this one module
        execute = loader.exec_module

        def execute_and_adapt(module: ModuleType) -> None:
            execute(module)
            _adapt(module)

        loader.exec_module = execute_and_adapt
        return spec
