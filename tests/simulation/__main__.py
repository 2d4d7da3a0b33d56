"""Run the scenario on many seeds: `python -m tests.simulation [COUNT | FIRST-LAST]`."""

import argparse
import gc
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.seeds import failure_of


def seed_range(text):
    first, dash, last = text.partition("-")
    seeds = range(int(first), int(last) + 1) if dash else range(int(first))
    if not seeds:
        raise argparse.ArgumentTypeError(f"{text} holds no seed")
    return seeds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="?", type=seed_range, default=range(10_000))
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options, began = parser.parse_args(), time.monotonic()
    gc.freeze()  # or every full collection would walk all that has been imported
    gc.set_threshold(20_000)
    with ProcessPoolExecutor(options.processes) as pool:
        results = zip(options.seeds, pool.map(failure_of, options.seeds, chunksize=50), strict=True)
        failures = {seed: failure for seed, failure in results if failure}
    if failures:
        print(next(iter(failures.values())).report)
    for seed, failure in list(failures.items())[:20]:
        print(f"seed {seed}: {failure.summary}")
    seconds = time.monotonic() - began
    print(f"{len(failures)} of {len(options.seeds)} seeds failed, in {seconds:.1f} s")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
