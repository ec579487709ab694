#!/usr/bin/env python3
"""Checks ML Program packages against Apple's op definitions, without a Mac.

Needs `pip install coremltools==9.0 safetensors`. A pass means that a package is well formed, and
with values that it means what was expected under Apple's NumPy reference. It does not mean that
Core ML compiles it, or computes the same numbers.

Exit status: 0 passed, 1 failed, 2 bad usage, 3 no fault, but an expected value was not computed.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from mlpackage.check import Run, check


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("packages", nargs="+", type=Path, help="packages, or folders of them")
    add("--inputs", help=".npz by MIL name: inputs, initial states, results that have no evaluator")
    add("--expect", help=".npz by MIL name: outputs, intermediates or final states")
    add("--function", help="the function to evaluate; all are type-checked")
    add("--rtol", type=float, default=1e-4)
    add("--atol", type=float, default=1e-6)
    add("--recorded", action="store_true", help="compare with the values in MILANE_SIM_RECORD")
    add("--allow-defaults", action="store_true", help="let ops omit parameters that have a default")
    args = parser.parse_args()
    if bool(args.inputs) != bool(args.expect) or (args.inputs and args.recorded):
        parser.error("give both --inputs and --expect, or --recorded, or none of them")
    return args


def main() -> int:
    args, run = arguments(), None
    if args.inputs:
        feed, expected = dict(np.load(args.inputs)), dict(np.load(args.expect))
        run = Run(args.function, feed, expected, args.rtol, args.atol)
    packages = [
        each for path in args.packages for each in sorted(path.glob("*.mlpackage")) or [path]
    ]
    counts: Counter[str] = Counter()
    for package in packages:
        try:
            stuck = check(package, run, args.recorded, args.allow_defaults)
        except Exception as error:  # coremltools reports faults with many types of exception
            counts["failed"] += 1
            print(f"FAIL {package}: {'missing key ' if isinstance(error, KeyError) else ''}{error}")
            continue
        counts["form" if stuck is None else "partial" if stuck else "values"] += 1
        if stuck:
            print(f"PARTIAL {package}: well formed, but coremltools cannot compute {stuck}")
        else:
            print(f"ok {package}")
    passed = len(packages) - counts["failed"]
    print(f"{passed} passed, {counts['values']} of them with all values; {counts['failed']} failed")
    return 1 if counts["failed"] else 3 if counts["partial"] else 0


if __name__ == "__main__":
    sys.exit(main())
