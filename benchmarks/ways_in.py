"""`rampup scale` on scripts as they are, and through the adapters for Lightning and Hugging Face's Trainer.

python benchmarks/ways_in.py [NAME ...] [--out DIR]

Each has one core, and so the machine takes as many at a time as it has cores. A repeat resumes.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

from measuring import data

ROOT = Path(__file__).resolve().parents[1]
PATTERNS = ["--valid", r"valid (?:accuracy|score) (\S+)", "--test", r"test (?:accuracy|score) (\S+)"]


def script(file, marks):
    return [*PATTERNS, "--", sys.executable, ROOT / file, "--data", data("mnist"), *marks.split(), "--seed", "{seed}"]


SEARCHES = {
    "trainer": [ROOT / "examples/hf_trainer.py", "--data", data("tinyshakespeare")],
    "script": script("examples/script.py", "--lr {lr=0.01} --batch-size {batch_size=64} --epochs {epochs=14}"),
    "lightning": [ROOT / "examples/lightning_digits.py", "--data", data("mnist")],
    "tensorflow": script(
        "benchmarks/scripts/in_tensorflow.py", "--lr {lr=0.001} --batch-size {batch_size=32} --epochs {epochs=5}"
    ),
    "gan": [
        *("--lower-is-better", "--margin", "25%"),
        *script("benchmarks/scripts/gan.py", "--lr {lr=0.0002} --batch-size {batch_size=64} --steps {steps=4000}"),
    ],
}


def search(name, out, free_cores):
    core = free_cores.get()
    command = ["taskset", "--cpu-list", core, sys.executable, "-m", "rampup", "scale", "--json", "--resume"]
    with (out / f"{name}.log").open("a") as log:
        words = map(str, [*command, "--out", out / name, *SEARCHES[name]])
        done = subprocess.run(list(words), stdout=subprocess.PIPE, stderr=log)
    free_cores.put(core)
    if done.returncode:
        return f"{name} failed: see {log.name}."
    outcome = json.loads(done.stdout)
    return f"{name}: {outcome['verdict']}. {outcome['summary']} The search took {outcome['search_seconds']:.0f} s."


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(SEARCHES)}; by default all")
    parser.add_argument("--out", type=Path, default=ROOT / "runs/ways-in", metavar="DIR")
    given = parser.parse_args()
    if unknown := given.names - SEARCHES.keys():
        parser.error(f"There is no search {unknown.pop()}. Choose from: {', '.join(SEARCHES)}.")
    given.out.mkdir(parents=True, exist_ok=True)
    free_cores = SimpleQueue()
    for core in sorted(os.sched_getaffinity(0)):
        free_cores.put(core)
    with ThreadPoolExecutor(free_cores.qsize()) as lanes:
        for line in lanes.map(lambda name: search(name, given.out, free_cores), given.names or SEARCHES):
            print(line, flush=True)


if __name__ == "__main__":
    main()
