"""Write the Python stubs of generation.proto: `python -m shoal.protos.generate [--check]`."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent


def compile_stubs() -> dict[str, str]:
    """The text of each stub, by file name. Needs grpcio-tools and mypy-protobuf."""
    plugins = Path(sys.executable).parent
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "grpc_tools.protoc", f"-Ishoal/protos={HERE}"]
        command += [f"--{kind}_out={out}" for kind in ("python", "grpc_python")]
        for plugin in ("mypy", "mypy_grpc"):
            command += [f"--plugin=protoc-gen-{plugin}={plugins / f'protoc-gen-{plugin}'}"]
            command += [f"--{plugin}_out=quiet:{out}"]
        subprocess.run([*command, "shoal/protos/generation.proto"], check=True)
        return {path.name: path.read_text() for path in Path(out, "shoal/protos").iterdir()}


def stale_stubs() -> dict[str, str]:
    """The stubs whose files differ from what the contract gives."""
    return {
        name: text
        for name, text in compile_stubs().items()
        if not (HERE / name).exists() or (HERE / name).read_text() != text
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a stub is out of date")
    check = parser.parse_args().check
    stale = stale_stubs()
    if check and stale:
        sys.exit(f"out of date: {', '.join(sorted(stale))}; run python -m shoal.protos.generate")
    for name, text in stale.items():
        (HERE / name).write_text(text)


if __name__ == "__main__":
    main()
