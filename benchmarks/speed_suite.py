"""`rampup scale` on eight prototypes, with a baseline commit and with this checkout in turns. It resumes if repeated.

python benchmarks/speed_suite.py [NAME ...] [--baseline COMMIT] [--out DIR] [--dry-run]

Each side is installed into a folder of its own, which is named after its code and also holds its searches. So a change
to rampup is searched anew, while the baseline's searches are kept. To measure those again too, remove the folder.
"""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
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


def scale(side, name, dry_run):
    """The JSON of that side's `rampup scale`, or None if it failed."""
    file, folder = PROTOTYPES[name]
    command = [sys.executable, "-m", "rampup", "scale", ROOT / file, "--data", data(folder)]
    command += ["--out", side / name, "--resume", "--json", *(["--dry-run"] if dry_run else [])]
    print(f"\n== {name} with {side.name}", file=sys.stderr, flush=True)
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(side / "site")}, stdout=subprocess.PIPE)
    outcome = json.loads(done.stdout or "{}")
    # A prototype that does not learn has a verdict, but also an exit status of 1.
    return outcome if "verdict" in outcome or not done.returncode else None


def confirmed_speedup(outcome):
    return outcome["speedup"]["median"] if outcome["verdict"] == "kept" else 1


def prototype_seconds(outcome):
    return median(run["seconds"] for run in outcome["reference"])


def search_in_runs(outcome):
    return outcome["search_seconds"] / prototype_seconds(outcome)


def has_verdict(outcome):
    return outcome is not None and "verdict" in outcome


def cells(outcome):
    if not has_verdict(outcome):
        return ["failed" if outcome is None else "dry run", "", ""]
    search = f"{outcome['search_seconds']:.0f} s / {prototype_seconds(outcome):.0f} s = {search_in_runs(outcome):.1f}"
    return [outcome["verdict"], f"{confirmed_speedup(outcome):.2f}", search]


def mean_cells(outcomes):
    """A mean is given only if it is over all the prototypes."""
    if not all(map(has_verdict, outcomes)):
        return ["", "", ""]
    searches = [search_in_runs(each) for each in outcomes]
    search = f"{geometric_mean(searches):.1f}" if all(searches) else ""
    return ["", f"{geometric_mean(map(confirmed_speedup, outcomes)):.2f}", search]


def table(names, outcomes):
    """Markdown, from each side's list of outcomes."""
    rows = [[title] for title in ["Prototype", *names, "Geometric mean"]]
    for side, found in outcomes.items():
        columns = [[side.name, "Speed-up", "Search / one run"], *map(cells, found), mean_cells(found)]
        rows = [row + more for row, more in zip(rows, columns, strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(PROTOTYPES)}; by default all")
    parser.add_argument("--baseline", default="aa6a30f", metavar="COMMIT", help="by default %(default)s")
    parser.add_argument("--out", type=Path, default=ROOT / "runs/suite", metavar="DIR", help="by default runs/suite")
    parser.add_argument("--dry-run", action="store_true", help="have `scale` load each prototype and search nothing")
    given = parser.parse_args()
    names = list(dict.fromkeys(given.names or PROTOTYPES))
    for name in names:
        if name not in PROTOTYPES:
            parser.error(f"There is no prototype {name}. Choose from: {', '.join(PROTOTYPES)}.")
        if not (folder := data(PROTOTYPES[name][1])).is_dir():
            parser.error(f"{name} needs the folder {folder}. docs/figures.md says what it holds.")

    out = given.out.resolve()
    outcomes = {baseline_side(given.baseline, out): [], checkout_side(out): []}
    for name in names:
        for side, found in outcomes.items():
            found.append(scale(side, name, given.dry_run))
    print(f"\n{table(names, outcomes)}")
    if any(None in found for found in outcomes.values()):
        sys.exit("A search failed: see its error above. A repeat keeps the finished trials.")


if __name__ == "__main__":
    main()
