"""`rampup scale` on MovieLens-1M, for the built-in `ncf` or, if named, the plain example. It resumes if repeated.

python benchmarks/speedup.py [ncf|neumf ...]
"""

import sys
from pathlib import Path
from statistics import median

from measuring import data, rampup

ROOT = Path(__file__).parents[1]
WORKLOADS = {"ncf": "ncf", "neumf": ROOT / "examples/neumf.py"}


def main(names):
    for name in names:
        outcome = rampup("scale", WORKLOADS[name], "--data", data("ml-1m-ncf"), out=ROOT / f"runs/figures/{name}")
        print(f"{name}: {outcome['verdict']}. {outcome['summary']}")
        if speedup := outcome["speedup"]:
            winner = outcome["profiles"]["winner"]
            rate = winner["samples_per_second"] * winner["profile"]["flops_per_sample"]
            peak = winner["profile"]["matmul_flops_per_second"]
            print(f"  speed-up {speedup['median']:.1f} ({speedup['low']:.1f} to {speedup['high']:.1f})")
            prototype = median(run["seconds"] for run in outcome["reference"])
            print(f"  search {outcome['search_seconds']:.0f} s, the median prototype run {prototype:.0f} s")
            print(f"  the step reaches {rate / 1e9:.1f} of {peak / 1e9:.0f} GFLOP/s, or {rate / peak:.1%}")


if __name__ == "__main__":
    main(sys.argv[1:] or ["ncf"])
