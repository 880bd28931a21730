"""Times PyTorch RPC and tensor_rpc in turn, and prints a Markdown table.

Other options go to measure.py. It fails if a target is missed.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean, median

SIDES = "pytorch", "tensor_rpc"
# The least ratios: for the case "scalar", for any other, and for their geometric mean.
TARGETS = {
    ("calls", "shm"): (10, 2.5, 8),
    ("calls", "tcp"): (10, 1, 5),
    ("shapes", "shm"): (2.5, 2.5, 2.5),
    ("shapes", "tcp"): (1, 1, 1),
    ("training", "shm"): (2, 2, 2),
    ("training", "tcp"): (2, 2, 2),
}


def measure(side: str, options: list[str]) -> dict[str, float]:
    command = [sys.executable, str(Path(__file__).with_name("measure.py")), side, *options]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return dict(json.loads(printed.splitlines()[-1]))


def compare(suite: str, link: str, rounds: int, options: list[str]) -> bool:
    """Whether every target is met."""
    options = ["--suite", suite, "--link", link, *options]
    runs = [[measure(side, options) for side in SIDES] for _ in range(rounds)]
    for_scalar, for_any, for_mean = TARGETS[suite, link]
    print(f"\n| {suite}, {link} | PyTorch, µs | tensor_rpc, µs | ratio | target |")
    print("| --- | ---: | ---: | ---: | --- |")
    ratios = []

    def row(name: str, times: str, ratio: float, target: float) -> bool:
        verdict = "" if ratio >= target else ", missed"
        print(f"| {name} | {times} | {ratio:.1f}x | {target}x{verdict} |")
        return ratio >= target

    verdicts = []
    for case in runs[0][0]:
        theirs, ours = (median(run[side][case] for run in runs) for side in range(2))
        ratios.append(theirs / ours)
        target = for_scalar if case == "scalar" else for_any
        verdicts.append(row(case, f"{theirs:,.1f} | {ours:,.1f}", ratios[-1], target))
    return row("geometric mean", "|", geometric_mean(ratios), for_mean) and all(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=["calls", "shapes", "training"], help="default: all")
    parser.add_argument("--link", choices=["shm", "tcp"], help="default: both")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    options, others = parser.parse_known_args()
    verdicts = [
        compare(suite, link, options.rounds, others)
        for suite, link in TARGETS
        if options.suite in (None, suite) and options.link in (None, link)
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
