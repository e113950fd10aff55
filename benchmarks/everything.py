"""Measures every figure in the docs, one benchmark after another, and keeps their output in runs/figures/.

python benchmarks/everything.py [NAME ...]

A benchmark whose output is there is passed over, so a repeat goes on where the last one ended. To start anew, remove
the folder.
"""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
OUT = ROOT / "runs/figures"

ALONE = """startup prototype_overhead ncf_quality large_model loaders streaming loader_growth preparing reader_growth
faults guards sharding session_quality session_month digits jax_step stopwatch standard_models
catalogue_steps catalogue_gains buckets picture busy_machine trainer_overhead"""
BENCHMARKS = {name: [f"benchmarks/{name}.py"] for name in ALONE.split()} | {
    "suite": ["benchmarks/speed_suite.py", "--out", OUT / "suite"],
    "ways-in": ["benchmarks/ways_in.py", "--out", OUT / "ways-in"],
    "speedup-ncf": ["benchmarks/speedup.py", "ncf"],
    "speedup-sessions": ["benchmarks/session_quality.py", "scale", OUT / "sessions"],
    "speedup-mnist-jax": ["benchmarks/digits.py", "scale", OUT / "mnist-jax"],
    "learning": ["-m", "pytest", "-qsm", "slow", "--timeout=3600", "tests/workloads/test_learning.py"],
}

if __name__ == "__main__":
    if unknown := sys.argv[1:] - BENCHMARKS.keys():
        sys.exit(f"There is no benchmark {unknown.pop()}. Choose from: {', '.join(BENCHMARKS)}.")
    OUT.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in sys.argv[1:] or BENCHMARKS:
        print(f"\n== {name}", flush=True)
        if not (kept := OUT / f"{name}.txt").exists():
            done = subprocess.run([sys.executable, *BENCHMARKS[name]], cwd=ROOT, stdout=subprocess.PIPE, text=True)
            if done.returncode:
                failed.append(name)
                print(done.stdout)
                continue
            kept.write_text(done.stdout)
        print(kept.read_text(), end="")
    sys.exit(f"These failed: {', '.join(failed)}." if failed else 0)
