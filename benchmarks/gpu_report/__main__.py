"""Tries rampup on this machine's GPU within 8 minutes, and writes one file to attach to a bug report.

    python benchmarks/gpu_report [PART ...] [--out FILE]

It needs no network: all rows are synthetic. The file is rewritten after each part, so an early end loses nothing.
"""

import argparse
import sys
import time
from pathlib import Path

from parts import PARTS, Trial, machine

from rampup.secrets import redacted

_SECONDS = 460  # of the 480, with room for this process's own start and end


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; the default is all")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU at toy sizes, to try this program")
    asked = parser.parse_args()
    if unknown := set(asked.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}. Choose from {', '.join(PARTS)}.")
    if asked.out.exists() and not asked.out.read_bytes().startswith(b"# rampup on"):
        parser.error(f"{asked.out} holds something else. Choose another --out.")

    deadline = time.monotonic() + _SECONDS
    title = "# rampup on a CPU: a rehearsal, whose figures mean nothing" if asked.rehearse else "# rampup on a GPU"
    sections = [title]

    def run(name, part, seconds):
        print(f"{name} ...", flush=True)
        started = time.monotonic()
        finding = part(Trial(started + seconds, asked.rehearse))
        heading = f"## {name}: {'passed' if finding.passed else 'FAILED'} ({time.monotonic() - started:.0f} s)"
        sections.append(redacted(f"{heading}\n\n{finding.text.strip()}"))
        asked.out.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
        print(sections[-1], end="\n\n", flush=True)
        return finding.passed

    passed = [run("machine", machine, 60)]
    waiting = [name for name in PARTS if name in (asked.parts or PARTS)] if passed[0] else []
    for place, name in enumerate(waiting):  # Each gets its share of the time that is left.
        share = PARTS[name].weight / sum(PARTS[later].weight for later in waiting[place:])
        passed.append(run(name, PARTS[name].run, share * (deadline - time.monotonic())))
    print(f"The report is {asked.out}.")
    return 0 if all(passed) else 1


sys.exit(main())
