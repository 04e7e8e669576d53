"""Measure speed, memory and latency on recordings that no model was trained on.

The benchmarks need Linux, and the programs that .ci/run installs. Latencies and `cores` use the
wall clock, so they need an idle machine.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tools.benchmarks import archive, console, detection, monitor, speed
from tools.benchmarks.context import BenchmarkContext

BENCHMARKS = {
    name: function
    for module in (speed, detection, monitor, archive, console)
    for name, function in module.BENCHMARKS.items()
}


def parse_arguments() -> argparse.Namespace:
    summaries = (
        f"  {name:<14}{function.__doc__.splitlines()[0]}" for name, function in BENCHMARKS.items()
    )
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(["benchmarks:", *summaries]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="+", choices=BENCHMARKS, metavar="NAME")
    parser.add_argument(
        "--peers",
        type=Path,
        metavar="PYTHON",
        help="also give each speed relative to a reference program, which runs in this "
        "interpreter; ../shared/peers.py describes its environment",
    )
    parser.add_argument("--hours", type=int, default=10, help="the duration of a long input")
    parser.add_argument(
        "--loads",
        nargs="+",
        default=["10", "100"],
        metavar="STREAMS[:WORKERS]",
        help="the loads for `monitor`",
    )
    parser.add_argument(
        "--audio-directory", type=Path, help="keep the generated audio (6 GB) here for later runs"
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        context = BenchmarkContext(
            temporary_directory=Path(temporary_directory),
            audio_directory=Path(arguments.audio_directory or temporary_directory).absolute(),
            hours=arguments.hours,
            loads=tuple(arguments.loads),
            peers_python=arguments.peers,
        )
        for name in arguments.names:
            print(f"# {name}")
            BENCHMARKS[name](context)


if __name__ == "__main__":
    main()
