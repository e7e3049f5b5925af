"""Time the service and the CLI on real studies, interleaved with their baselines, and print medians and ratios."""

import argparse
import statistics
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from benchmarks.parts import DEFAULT_PARTS, PARTS, Comparison, Workspace
from model_core.system.memory import configure_allocator


def measure_medians(comparison: Comparison, round_count: int) -> dict[str, float]:
    """Return each timer's median over interleaved rounds, so that changes in machine load affect all timers equally."""
    times = defaultdict(list)
    for _ in range(round_count):
        for name, timer in comparison.timers.items():
            seconds = timer()
            for stage, stage_seconds in (seconds if isinstance(seconds, dict) else {"": seconds}).items():
                times[f"{name}: {stage}" if stage else name].append(stage_seconds)
    return {name: statistics.median(samples) for name, samples in times.items()}


def print_comparison(comparison: Comparison, seconds: dict[str, float]) -> None:
    for name, median in seconds.items():
        print(f"  {name:60}{median:8.3f} s")
    for numerator, denominator, target in comparison.ratios:
        print(f"  {numerator} / {denominator} = {seconds[numerator] / seconds[denominator]:.2f}  {target}".rstrip())
    print(f"  {comparison.format_remark()}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path, help="lung-petct.zip, with lung-baseline.zip in the same directory")
    parser.add_argument("parts", nargs="*", choices=PARTS, help=f"default: {' '.join(DEFAULT_PARTS)}")
    parser.add_argument("--other", type=Path, metavar="VENV", help="also time the MCIF in this virtual environment")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    configure_allocator()
    with tempfile.TemporaryDirectory() as directory, ExitStack() as services:
        workspace = Workspace(arguments.study, Path(directory), arguments.other, services)
        for name in arguments.parts or DEFAULT_PARTS:
            print(f"{name}, medians of {arguments.rounds}:", flush=True)
            comparison = PARTS[name](workspace)
            print_comparison(comparison, measure_medians(comparison, arguments.rounds))


if __name__ == "__main__":
    main()
