"""The batch script, as a pure function. Users' text is quoted for the shell, and for sbatch quoted or refused."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rampup.errors import InputError
from rampup.launch.container import Container
from rampup.launch.slurm.steps import PYTHON_VARIABLE
from rampup.runs.folder import RunFolder
from rampup.secrets import hidden_in_shell, hidden_words, shell_line, shell_word

MOST_REQUEUES = 100

_OWN_OPTIONS = ("job-name", "array", "output")
_NAME = r"\w[\w.,+@-]*"
_OPTION = r"--[a-z][a-z-]*(=.+)?"


@dataclass(frozen=True, kw_only=True)
class JobRequest:
    name: str
    words: Sequence[str]  # after `rampup`
    folder: RunFolder
    working_folder: str
    python: str
    nodes: int
    tasks_per_node: int
    seconds: int
    gpus_per_node: int = 0
    cores_per_task: int | None = None
    account: str | None = None
    partition: str | None = None
    mail: str | None = None
    options: Sequence[str] = ()  # more for sbatch, each as `--name` or `--name=value`
    modules: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    setup: Sequence[str] = ()  # lines of shell from the site
    container: Container | None = None

    @property
    def resumable(self) -> bool:
        return self.words[0] in ("train", "scale")


def batch_script(job: JobRequest) -> str:
    lines = ["#!/bin/bash", *(f"#SBATCH {option}" for option in _directives(job)), "", *_preamble(job), ""]
    status = shlex.quote(str(job.folder.slurm / "exit-status"))
    if not job.resumable:
        return "\n".join([*lines, _srun(job), "status=$?", "", f'echo "$status" > {status}', 'exit "$status"', ""])
    marker = shlex.quote(str(job.folder.requeue))
    lines += [
        f"rm -f {marker}",
        *(_planner(job) if job.words[0] == "scale" else [_srun(job), "status=$?"]),
        "",
        "# A run that was told that its time is up has saved, and left this file. A crash or a cancel leaves none.",
        f'if [ -e {marker} ] && [ "${{SLURM_RESTART_COUNT:-0}}" -lt {MOST_REQUEUES} ] &&',
        '  [ "$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)" = RUNNING ]; then',
        '  scontrol requeue "$SLURM_JOB_ID"',
        "else",
        f'  echo "$status" > {status}',
        "fi",
    ]
    return "\n".join([*lines, 'exit "$status"', ""])


def _directives(job: JobRequest) -> list[str]:
    minutes, notice = -(-job.seconds // 60), min(300, max(30, job.seconds // 10))  # It can come 20 s late.
    log = str(job.folder.slurm / "output.log").replace("%", "%%")
    options = {
        "job-name": _quoted(job.name, "job name"),
        "account": job.account and _matching(_NAME, job.account, "an account"),
        "partition": job.partition and _matching(_NAME, job.partition, "a partition"),
        "nodes": job.nodes,
        "ntasks-per-node": job.tasks_per_node,
        "cpus-per-task": job.cores_per_task,
        "gres": job.gpus_per_node and f"gpu:{job.gpus_per_node}",
        "time": f"{minutes // 60:02}:{minutes % 60:02}:00",
        "output": _quoted(log, "run folder"),
        "open-mode": "append",
        "mail-user": job.mail and _matching(r"\w[\w.+%-]*(@[\w.-]+)?", job.mail, "a mail address"),
        "mail-type": job.mail and "END,FAIL",
        "signal": job.resumable and (f"B:USR1@{notice}" if job.words[0] == "scale" else f"USR1@{notice}"),
    }
    extra = [_matching(_OPTION, option, "of the form --name=value").partition("=") for option in job.options]
    for name, _, _ in extra:
        if any(own.startswith(name.removeprefix("--")) for own in _OWN_OPTIONS):
            raise InputError(f"rampup follows a job by its name and its one output, so {name} cannot be passed on.")
    return [
        *(f"--{name}={value}" for name, value in options.items() if value),
        "--requeue" if job.resumable else "--no-requeue",
        *(name + equals + (value and _quoted(value, name)) for name, equals, value in extra),
    ]


def _matching(pattern: str, text: str, what: str) -> str:
    if not re.fullmatch(pattern, text, re.ASCII):
        raise InputError(f"{text!r} is not {what}. Correct it.")
    return text


def _quoted(text: str, what: str) -> str:
    """sbatch reads these lines itself. It expands nothing, and knows double quotes but no safe way to escape one."""
    if not text or not text.isprintable() or re.search(r'["\\]', text):
        raise InputError(f"sbatch cannot take the {what} {text!r}. Use one with no double quote, backslash or newline.")
    return text if re.fullmatch(r"[\w./:,+@=-]+", text) else f'"{text}"'


def _preamble(job: JobRequest) -> list[str]:
    modules = [_matching(r"\w[\w./+@:-]*", module, "the name of a module") for module in job.modules]
    cores = {"SRUN_CPUS_PER_TASK": str(job.cores_per_task)} if job.cores_per_task else {}
    return [
        '# A job that is submitted from inside another must not inherit its CPU binding.\nunset "${!SLURM_CPU_BIND@}"',
        *([f"module load {' '.join(modules)} || exit 2"] if modules else []),
        *(f"export {name}={shell_word(value)}" for name, value in {**job.environment, **cores}.items()),
        *map(hidden_in_shell, job.setup),
        f"cd {shlex.quote(job.working_folder)} || exit 2",
    ]


def _srun(job: JobRequest) -> str:
    cores = [f"--cpus-per-task={job.cores_per_task}"] if job.cores_per_task else []
    start = shell_line(["srun", "--kill-on-bad-exit=1", *cores, *_python(job), "-P", "-m", "rampup"])
    return f"{start} \\\n  {shell_line(job.words)}"


def _planner(job: JobRequest) -> list[str]:
    return [
        "# scale starts its own steps. It runs in the background so that the shell can pass the time notice on.",
        *([f"export {PYTHON_VARIABLE}={shell_word(shlex.join(hidden_words(_python(job))))}"] if job.container else []),
        f"{shlex.join([job.python, '-P', '-m', 'rampup'])} \\\n  {shell_line(job.words)} &",
        "trap 'kill -USR1 $!' USR1",
        "while wait $!; status=$?; kill -0 $! 2>/dev/null; do :; done",
    ]


def _python(job: JobRequest) -> list[str]:
    """What follows srun's own options."""
    if job.container is None:
        return [job.python]
    return [*job.container.words(job.working_folder, range(job.gpus_per_node)), "python"]
