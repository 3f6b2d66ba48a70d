"""The modules that follow the transformer in a sentence-transformers folder, as stages."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

from shoal.engine.errors import SetupError
from shoal.engine.pooling.recipe import (
    ContrastStage,
    DenseStage,
    LayerNormStage,
    Nonlinearity,
    NormalizeStage,
    VectorStage,
)
from shoal.worker.loading import files

Values = Mapping[str, Any]

_LIBRARY = "sentence_transformers."
_OLD_FLAGS = {  # in the order that their results are joined
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "Sigmoid", "ReLU", "GELU", "SiLU")
_VECTOR = "sentence_embedding"


def nonlinearity(class_path: str) -> Nonlinearity:
    name = class_path.rpartition(".")[2]
    if not class_path.startswith("torch.") or name not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise SetupError(f"the activation {class_path!r:.120} is not one of torch's {known}")
    return cast(Nonlinearity, name.lower())


class ModuleChain:
    """Each module must read what the one before it wrote."""

    def __init__(self, hidden: int, transformer_task: str) -> None:
        self.modes: list[str] = []
        self.stages: list[VectorStage] = []
        self.width, self.pools_prompt = hidden, True
        is_generative = transformer_task == "text-generation"
        self._holds = "causal_logits" if is_generative else "token_embeddings"

    def end_with(self, head: VectorStage) -> None:
        self.modes, self.width, self._holds = ["lasttoken"], 1, "scores"
        self.stages.append(head)

    def read(self, folder: Path) -> None:
        readers: dict[str, Callable[[str, Values], None]] = {
            "Pooling": self._pooling,
            "Dense": self._dense,
            "LayerNorm": self._layer_norm,
            "Normalize": self._normalize,
            "LogitScore": self._logit_score,
            "Dropout": lambda path, values: None,
        }
        for index, (class_path, path) in enumerate(files.modules_in(folder)):
            name = class_path.rpartition(".")[2] if class_path.startswith(_LIBRARY) else ""
            if name not in (readers if index else ["Transformer"]):
                raise SetupError(
                    f"the module {class_path!r:.120} is not supported; Shoal runs a Transformer "
                    f"and then any of {', '.join(readers)}"
                )
            if index:
                may_be_bare = name in ("Normalize", "Dropout")
                own = folder / path / files.CONFIG
                is_bare = may_be_bare and not (path and own.is_file())
                readers[name](path, {} if is_bare else files.read_json(own))
        if not self.modes:
            raise SetupError(f"{files.MODULES} has no module that makes one vector of a text")

    def _step(self, module: str, reads: str, writes: str | None = None) -> None:
        if reads != self._holds:
            raise SetupError(f"the {module} module reads {reads!r:.60}, and follows {self._holds}")
        self._holds = writes or reads

    def _vector_step(self, module: str, values: Values) -> None:
        if not self.modes:
            raise SetupError(f"a {module} module for each token is not supported")
        self._step(
            module, values.get("module_input_name", _VECTOR), values.get("module_output_name")
        )

    def _pooling(self, path: str, values: Values) -> None:
        self._step("Pooling", "token_embeddings", _VECTOR)
        flagged = [mode for flag, mode in _OLD_FLAGS.items() if values.get(flag)]
        modes = values.get("pooling_mode") or flagged or "mean"
        self.modes = [modes] if isinstance(modes, str) else list(modes)
        self.width *= len(self.modes)
        self.pools_prompt = values.get("include_prompt", True)

    def _dense(self, path: str, values: Values) -> None:
        self._vector_step("Dense", values)
        inputs, outputs = values["in_features"], values["out_features"]
        if inputs != self.width:
            raise SetupError(
                f"the module in {path} takes {inputs!r} numbers, and gets {self.width}"
            )
        then = nonlinearity(values.get("activation_function", "torch.nn.Tanh"))
        bias, adds_input = values.get("bias", True), values.get("use_residual", False)
        shortcut = f"{path}.residual" if adds_input and inputs != outputs else None
        self.stages.append(
            DenseStage(f"{path}.linear", inputs, outputs, bias, then, adds_input, shortcut)
        )
        self.width = outputs

    def _layer_norm(self, path: str, values: Values) -> None:
        self._vector_step("LayerNorm", values)
        self.stages.append(LayerNormStage(f"{path}.norm", self.width))

    def _normalize(self, path: str, values: Values) -> None:
        self._vector_step("Normalize", values)
        self.stages.append(NormalizeStage())

    def _logit_score(self, path: str, values: Values) -> None:
        self._step("LogitScore", values.get("module_input_name", "causal_logits"))
        true, false = values["true_token_id"], values.get("false_token_id")
        self.end_with(ContrastStage((true,) if false is None else (true, false)))
