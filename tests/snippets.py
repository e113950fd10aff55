"""The fenced blocks of the README and the manual, and how their commands are made small."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

_SMALLER = {
    r"--devices 4|-n 8|--nproc-per-node 4": lambda found: found[0][:-1] + "2",
    "--ntasks-per-node 4": "--ntasks-per-node 1",
    r" --set size=(ml-20m|rees46|tiny)| --set max_steps=\d+": "",
    r"train (resnet50|bert)": r"\g<0> --set size=tiny --set workers=0",
    r"\btrain .*": r"\g<0> --set max_steps=2",
    r"(\bscale .*--out search)": r"\1-anew",  # The tests bring a finished search, for the commands that follow.
    r"\bscale .*?(?= -- |$)": r"\g<0> --dry-run",  # It checks the workload and flags. test_scale.py runs one.
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    for line in "".join(blocks(page, "sh")).splitlines():
        line = line.partition(" #")[0].strip()
        for pattern, smaller in _SMALLER.items():
            line = re.sub(pattern, smaller, line)
        yield shlex.split(line)


def needs_a_cluster(words):
    return words[0] in ("srun", "mpirun", "torchrun") or words[1] in ("submit", "jobs")
