"""The demo's speed-up on an idle machine, and with every core kept busy for the first minute.

python benchmarks/busy_machine.py [SEARCHES]

Each side is searched SEARCHES times, by default once, and the medians are compared. More than one also shows how much
two idle searches differ. The searches are kept in runs/figures/busy/.
"""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from measuring import rampup

from rampup.world import usable_cores

OUT = Path(__file__).parents[1] / "runs/figures/busy"
BUSY_SECONDS = 60
SPIN = "import sys, time\nend = time.monotonic() + float(sys.argv[1])\nwhile time.monotonic() < end: pass"


def speedup(name, spinners):
    started = time.monotonic()
    others = [subprocess.Popen([sys.executable, "-c", SPIN, str(BUSY_SECONDS)]) for _ in range(spinners)]
    try:
        outcome = rampup("scale", "ncf", "--margin", "2%", out=OUT / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    finally:
        for process in others:
            process.kill()
            process.wait()
    print(f"{name}, in {time.monotonic() - started:.0f} s: {outcome['verdict']}. {outcome['summary']}")
    if not outcome["speedup"]:
        sys.exit("There is no speed-up to compare.")
    print("  winner:", *(f"{key}={outcome['winner'][key]}" for key in ("batch_size", "lr", "epochs", "precision")))
    for warning in outcome["warnings"]:
        print(f"  Warning: {warning}")
    return outcome["speedup"]["median"]


def main(searches):
    pairs = [(speedup("idle", 0), speedup("busy", usable_cores())) for _ in range(searches)]
    idle, busy = (median(side) for side in zip(*pairs, strict=True))
    print(f"speed-up: idle {idle:.1f}, busy {busy:.1f}, ratio {busy / idle:.2f} (the target is 0.80 to 1.20)")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1)
