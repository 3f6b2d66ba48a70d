"""Served throughput against the in-process engine's: `python -m benchmarks.served [MODEL]`.

The server and the engine take turns, so that neither runs beside the other, and each figure is a
median. The client shares the cores.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from collections import defaultdict

from benchmarks.engine import rate, warmed
from shoal.cluster.bench.workloads import PRESETS
from shoal.worker.devices.host import host_cores
from tests.cluster.servers import COMMAND, Server


def served_rates(target):
    report = json.loads(subprocess.check_output([*COMMAND, "bench", target, "--json"]))
    assert not any(result["failed"] or result["cut_short"] for result in report["results"])
    return {result["workload"]: result["output_tokens_per_s"] for result in report["results"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, rates = parser.parse_args(), defaultdict(list)
    threads = {"SHOAL_THREADS": str(host_cores())}  # the tests' servers have one
    with warmed(arguments.model) as llm:
        for _ in range(arguments.rounds):
            with (
                tempfile.TemporaryDirectory() as folder,
                Server(folder, arguments.model, threads, dtype="bfloat16") as server,
            ):
                for front, target in (("HTTP", server.url), ("gRPC", server.grpc_address)):
                    for name, value in served_rates(target).items():
                        rates[name, front].append(value)
            for name, workload in PRESETS.items():
                rates[name, "engine"].append(rate(llm, workload))
    for name in PRESETS:
        engine = statistics.median(rates[name, "engine"])
        shares = (f"{f} {statistics.median(rates[name, f]) / engine:.0%}" for f in ("HTTP", "gRPC"))
        print(f"{name}: {engine:.0f} tokens/s in process; {', '.join(shares)}")


if __name__ == "__main__":
    main()
