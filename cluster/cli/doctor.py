"""`shoal doctor`."""

from typing import Annotated

import typer

from shoal.cluster.cli.flags import numeric, setting
from shoal.cluster.terminal import printable
from shoal.engine.errors import SetupError


def doctor(
    device: Annotated[str | None, setting("DEVICE", "auto, cpu or cuda.")] = None,
    tensor_parallel: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Ranks. Default: one for each GPU.")
    ] = None,
    dtype: Annotated[str | None, setting("TYPE", "bfloat16, float16 or float32.")] = None,
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="Try the GPU kernels whose answers repeat.")
    ] = False,
    seconds: Annotated[
        float,
        typer.Option(min=0, max=3600, callback=numeric, help="Of the benchmark. 0 leaves it out."),
    ] = 60,
) -> int:
    """Check this machine and time it, on random weights, and print a report for a bug."""
    from pydantic import ValidationError

    from shoal.engine.options.model import describe
    from shoal.engine.settings import EngineSettings

    flags = {"device": device, "tensor_parallel": tensor_parallel, "dtype": dtype}
    asked = {name: value for name, value in flags.items() if value not in (None, "auto")}
    asked["deterministic"] = deterministic
    try:
        EngineSettings.model_validate({"model": "random"} | asked)
    except ValidationError as error:
        raise SetupError(describe(error)) from None

    from shoal.worker.doctor.examination import Examination  # it imports torch

    examination = Examination(lambda line: print(printable(line), flush=True))
    examination.run(asked, seconds)
    return 1 if examination.failures else 0
