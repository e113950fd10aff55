"""`rampup scale` on eight prototypes: with a baseline commit, with this checkout, and against Optuna's TPE.

python benchmarks/speed_suite.py [NAME ...] [--sides SIDE,...] [--baseline COMMIT] [--out DIR]

Each prototype has one core, and so the machine takes as many at a time as it has cores. All sides share the
prototype's own runs. Each side is installed into a folder that is named after its code and also holds its searches. So
a repeat resumes, and after a change to rampup the baseline's searches are kept.
"""

import argparse
import hashlib
import json
import math
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from statistics import geometric_mean, median

from measuring import data

ROOT = Path(__file__).resolve().parents[1]
PROTOTYPES = {  # the file, and its data
    "neumf": ("examples/neumf.py", "ml-1m-ncf"),
    "tabular": ("benchmarks/suite/tabular.py", "adult"),
    "images": ("benchmarks/suite/images.py", "cifar10"),
    "language": ("benchmarks/suite/language.py", "tinyshakespeare"),
    "sentiment": ("benchmarks/suite/sentiment.py", "sst2"),
    "forecast": ("benchmarks/suite/forecast.py", "ett"),
    "clicks": ("benchmarks/suite/clicks.py", "clickstream"),
    "molecules": ("benchmarks/suite/molecules.py", "qm7"),
}
SIDES = ("baseline", "checkout", "optuna")
FIRST_SEEDS, POINTS_ON_CURVE = 3, 8  # as `scale` would run the prototype
CLEARLY_SLOWER = 1.25  # than the checkout's winner. Such a recipe of Optuna's loses whatever its verdict would be.


def git(*words):
    done = subprocess.run(["git", *words], cwd=ROOT, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(f"`git {' '.join(words)}` failed. The baseline must be a commit of this repository.")
    return done.stdout


def install(source, side):
    """Installs rampup with its own entry points. Its dependencies are this environment's."""
    if not (side / "site").exists():
        partial = side / "site.partial"
        shutil.rmtree(partial, ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, "--no-deps", "--target", partial, source], check=True)
        partial.rename(side / "site")
    return side


def baseline_side(revision, out):
    commit = git("rev-parse", "--verify", f"{revision}^{{commit}}").decode()[:7]
    source = out / commit / "source"
    source.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-xC", source], input=git("archive", commit), check=True)
    return install(source, out / commit)


def checkout_side(out):
    digest = hashlib.sha256()
    for path in [ROOT / "pyproject.toml", *sorted((ROOT / "src").rglob("*"))]:
        if path.is_file() and "__pycache__" not in path.parts:
            digest.update(bytes(path.relative_to(ROOT)) + path.read_bytes())
    return install(ROOT, out / f"checkout-{digest.hexdigest()[:7]}")


@dataclass
class Lane:
    """One prototype on one core."""

    name: str
    core: int
    out: Path

    @property
    def workload(self):
        file, folder = PROTOTYPES[self.name]
        return [ROOT / file, "--data", data(folder)]

    def python(self, side, *words):
        """Gives the JSON that the program prints. Its progress goes to the prototype's log."""
        command = ["taskset", "--cpu-list", self.core, sys.executable, *words]
        environment = os.environ | {"PYTHONPATH": str(side / "site")}
        with (self.out / f"{self.name}.log").open("a") as log:
            done = subprocess.run(list(map(str, command)), env=environment, stdout=subprocess.PIPE, stderr=log)
        if done.returncode:
            sys.exit(f"{self.name} failed with {side.name}: see {log.name}. A repeat keeps the finished trials.")
        return json.loads(done.stdout)

    def rampup(self, side, verb, *flags):
        return self.python(side, "-m", "rampup", verb, *self.workload, "--json", *flags)

    def run_prototype(self, side):
        folders = [self.out / "references" / self.name / f"seed-{seed}" for seed in range(FIRST_SEEDS)]
        if read(folders[-1] / "result.json"):
            return
        recipe = self.rampup(side, "train", "--dry-run")["recipe"]
        halvings = max(0, math.ceil(math.log2(recipe["eval_every"] * POINTS_ON_CURVE / recipe["epochs"])))
        often = f"eval_every={recipe['eval_every'] / 2**halvings}"
        for seed, folder in enumerate(folders):
            self.rampup(side, "train", "--set", often, "--seed", seed, "--out", folder, "--resume")

    def references(self, but, sides):
        """Gives the flags for the prototype's runs so far: the first three, and those that a verdict needed."""
        by_seed = {}
        for pattern in (f"references/{self.name}/*", f"{sides}/{self.name}*/trials/reference-*"):
            for folder in sorted(self.out.glob(pattern)):
                run = read(folder / "result.json") or {}
                if run.get("status") == "completed" and "curve" in run and but not in folder.parents:
                    by_seed.setdefault(run["seed"], folder)
        return [word for folder in by_seed.values() for word in ("--reference", folder)]

    def scale(self, side, folder, *flags, references_of="*"):
        if not read(folder / "scale.json"):
            self.rampup(side, "scale", *self.references(folder, references_of), *flags, "--out", folder, "--resume")

    def optuna(self, side):
        """Gives TPE the checkout's seconds, and has `scale` judge its recipe unless that is clearly the slower."""
        search, study = side / self.name, side / f"{self.name}-optuna"
        if not read(study / "study.json"):
            self.python(side, ROOT / "benchmarks/optuna_rival.py", search, study)
        best, ours = read(study / "study.json")["seconds"], confirmed_seconds(read(search / "scale.json"))
        if best is not None and best < CLEARLY_SLOWER * ours:
            self.scale(side, side / f"{self.name}-candidate", "--same-code", "--candidate", study / "recipe.yaml")


def measure(name, sides, baseline, checkout, free_cores):
    lane = Lane(name, free_cores.get(), baseline.parent)
    try:
        lane.run_prototype(baseline)
        if "baseline" in sides:
            lane.scale(baseline, baseline / name, references_of=baseline.name)  # It cannot read later formats.
        if "checkout" in sides or "optuna" in sides:
            lane.scale(checkout, checkout / name, "--same-code")  # The baseline's runs do not record their code.
        if "optuna" in sides:
            lane.optuna(checkout)
    finally:
        free_cores.put(lane.core)


def read(path):
    return json.loads(path.read_text()) if path.exists() else None


def confirmed_speedup(outcome):
    return outcome["speedup"]["median"] if outcome["verdict"] == "kept" else 1


def confirmed_seconds(outcome):
    return outcome["speedup"]["winner_seconds"] if outcome["verdict"] == "kept" else math.inf


def peak_memory(search, stage):
    runs = [read(path) for path in search.glob(f"trials/{stage}-*/result.json")]
    peaks = [run["peak_memory_bytes"] for run in runs if "curve" in run]
    return f"{median(peaks) / 1e9:.2f} GB" if peaks else ""


def scale_cells(search):
    outcome = read(search / "scale.json")
    run_seconds = median(run["seconds"] for run in outcome["reference"])
    gain = f"{confirmed_speedup(outcome):.1f}" if outcome["verdict"] == "kept" else outcome["verdict"]
    return [gain, f"{outcome['search_seconds']:.0f} s / {run_seconds:.0f} s", peak_memory(search, "confirm")]


def scale_columns(side, names):
    mean = geometric_mean(confirmed_speedup(read(side / name / "scale.json")) for name in names)
    cells = [scale_cells(side / name) for name in names]
    return [[side.name, "Search / one run", "Peak memory"], *cells, [f"{mean:.2f}", "", ""]]


def optuna_cells(side, name):
    ours, judged = read(side / name / "scale.json"), read(side / f"{name}-candidate" / "scale.json")
    if judged:
        theirs = f"{confirmed_seconds(judged):.1f} s" if judged["verdict"] == "kept" else judged["verdict"]
    else:
        seconds = read(side / f"{name}-optuna" / "study.json")["seconds"]
        theirs = "none" if seconds is None else f"{seconds:.1f} s, not judged"
    return [f"{confirmed_seconds(ours):.1f} s" if ours["verdict"] == "kept" else "none", theirs]


def table(names, sides, baseline, checkout):
    blocks = [[[title] for title in ["Prototype", *names, "Geometric mean"]]]
    if "baseline" in sides:
        blocks.append(scale_columns(baseline, names))
    if "checkout" in sides:
        blocks.append(scale_columns(checkout, names))
    if "optuna" in sides:
        blocks.append([["Our run", "Optuna's"], *(optuna_cells(checkout, name) for name in names), ["", ""]])
    rows = [[cell for part in parts for cell in part] for parts in zip(*blocks, strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(PROTOTYPES)}; by default all")
    parser.add_argument("--sides", default=",".join(SIDES), help="by default %(default)s")
    parser.add_argument("--baseline", default="aa6a30f", metavar="COMMIT", help="by default %(default)s")
    parser.add_argument("--out", type=Path, default=ROOT / "runs/suite", metavar="DIR", help="by default runs/suite")
    given = parser.parse_args()
    names, sides = list(dict.fromkeys(given.names or PROTOTYPES)), given.sides.split(",")
    if not set(sides) <= set(SIDES):
        parser.error(f"--sides takes any of: {', '.join(SIDES)}.")
    for name in names:
        if name not in PROTOTYPES:
            parser.error(f"There is no prototype {name}. Choose from: {', '.join(PROTOTYPES)}.")
        if not (folder := data(PROTOTYPES[name][1])).is_dir():
            parser.error(f"{name} needs the folder {folder}. docs/figures.md says what it holds.")

    out, free_cores = given.out.resolve(), SimpleQueue()
    baseline, checkout = baseline_side(given.baseline, out), checkout_side(out)
    for core in sorted(os.sched_getaffinity(0)):
        free_cores.put(core)
    print(f"Each prototype's progress is in {out}/NAME.log.", file=sys.stderr)
    with ThreadPoolExecutor(free_cores.qsize()) as lanes:
        measuring = [lanes.submit(measure, name, sides, baseline, checkout, free_cores) for name in names]
    for each in measuring:
        each.result()  # One that failed has not stopped the others.
    print(table(names, sides, baseline, checkout))


if __name__ == "__main__":
    main()
