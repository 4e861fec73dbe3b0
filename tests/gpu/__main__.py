"""Runs every check of `checks.py` with two ranks on one GPU, and then the benchmark of its wait.

It needs only torch and the package's own dependencies.
"""

import argparse
import sys
import time
import traceback
from unittest import SkipTest

import torch

from benchmarks import gpu_wait
from tests.gpu.checks import CHECKS
from tests.gpu.pair import Pair


def run_checks(device, names):
    """Returns those that failed."""
    failed, pair = [], None
    try:
        for name in names:
            pair, began, verdict = pair or Pair(device), time.monotonic(), "ok"
            try:
                CHECKS[name](pair)
            except SkipTest as why:
                verdict = f"skipped: {why}"
            except Exception:
                verdict = f"FAILED\n{traceback.format_exc()}"
                failed.append(name)
                pair = pair.close()  # its ranks may be in the middle of a run
            print(f"{name} ({time.monotonic() - began:.1f} s): {verdict}", flush=True)
    finally:
        if pair:
            pair.close()
    return failed


def main():
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu: a stand-in")
    parser.add_argument("words", nargs="*", help="run only the checks with one in their name")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU. Try --device cpu.")
    if not (names := [n for n in CHECKS if any(word in n for word in options.words or [""])]):
        parser.error(f"no check has any of {options.words} in its name.")
    failed = run_checks(options.device, names)
    print(f"{len(failed)} of {len(names)} checks failed.", *failed)
    is_missed = not options.words and gpu_wait.measure(options.device)
    return int(bool(failed or is_missed))


if __name__ == "__main__":
    sys.exit(main())
