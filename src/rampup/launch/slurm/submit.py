"""From what the user asks and what the site offers to a Slurm job, and into the queue."""

import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rampup.disk import expanded
from rampup.durations import parse_duration
from rampup.errors import InputError
from rampup.launch.container import Container
from rampup.launch.sites import Site, load_site
from rampup.launch.slurm import queue
from rampup.launch.slurm.sbatch import JobRequest, batch_script
from rampup.runs.files import write_text, writing
from rampup.runs.folder import RunFolder, out_path, require_free
from rampup.runs.spec import RunSpec, split_reference
from rampup.secrets import hidden
from rampup.wording import duration

_USUAL_SECONDS = 3600  # a job's time, unless the user or a limit says otherwise


@dataclass(frozen=True, kw_only=True)
class Submission:
    words: Sequence[str]  # the command, from its verb on
    spec: RunSpec | None = None  # of `train` and `scale`
    script: str | None = None  # of `run`
    resume: bool = False
    out: Path | None = None
    site: str
    nodes: int | None = None
    devices: int | None = None
    gpus: int | None = None
    cores: int | None = None
    time: str | None = None
    account: str | None = None
    partition: str | None = None
    dev: bool = False
    name: str | None = None
    mail: str | None = None
    modules: Sequence[str] = ()
    options: Sequence[str] = ()
    container: str | None = None
    container_runtime: Literal["pyxis", "apptainer"] | None = None
    mounts: Sequence[str] = ()


def plan(asked: Submission, caches: Sequence[Path], say: Callable[[str], None]) -> tuple[JobRequest, str]:
    """Gives the job and its script, once all is checked that can be without Slurm. A container gets the `caches`."""
    site, spec, verb = load_site(asked.site), asked.spec, asked.words[0]
    named_after = spec.workload if spec else asked.script or "cluster"
    folder = RunFolder(out_path(asked.out, named_after, verb, asked.resume).absolute())
    offered = queue.find_partition(partition := _partition(asked, site))
    seconds = _seconds(asked, site, offered)
    tasks, gpus = _devices(asked, site, offered, say)
    nodes = asked.nodes or (spec.nodes if spec else 1)
    if spec:
        _require_agreement(spec, tasks, nodes)
    cores = _cores(asked, site, offered if gpus else None, tasks)
    container = _container(asked, site, folder, caches)
    cache = {"RAMPUP_DATA": str(caches[0])} if container else {}
    job = JobRequest(
        name=asked.name if asked.name is not None else re.sub(r"[^\w.-]+", "-", folder.path.name),
        words=_words(asked, folder, tasks, nodes),
        folder=folder,
        working_folder=str(Path.cwd()),
        python=str(expanded(site.python or sys.executable)),
        nodes=nodes,
        tasks_per_node=tasks,
        seconds=seconds,
        gpus_per_node=gpus,
        cores_per_task=cores,
        account=_account(asked, site),
        partition=partition,
        mail=asked.mail,
        options=[*site.sbatch, *asked.options],
        modules=[*site.modules, *asked.modules],
        environment=cache | {name: hidden(name, str(value)) for name, value in site.environment.items()},
        setup=site.setup,
        container=container,
    )
    script = batch_script(job)
    require_free(folder, spec, asked.resume)
    if asked.script and asked.script.endswith(".py") and container is None and not Path(asked.script).is_file():
        raise InputError(f"The script {asked.script!r} does not exist. Check the path.")
    return job, script


def submit(job: JobRequest, script: str) -> queue.Job:
    folder = job.folder
    if folder.job.exists():
        earlier = queue.Job.read(folder.job)
        if not (state := queue.states([earlier])[0]).ended:
            raise InputError(f"Job {earlier.id} is {state.state} in {folder.path}. Cancel it, or choose another --out.")
    queue.slurm("sbatch", "--test-only", script=script)  # Slurm may queue for ever what no node can meet.
    with writing(folder.slurm):
        folder.slurm.mkdir(parents=True, exist_ok=True)
        (folder.slurm / "exit-status").unlink(missing_ok=True)
    write_text(folder.slurm / "job.sbatch", script)
    number = int(queue.slurm("sbatch", "--parsable", script=script).split()[-1].partition(";")[0])
    queued = queue.Job(id=number, name=job.name, out=str(folder.path), nodes=job.nodes, submitted=time.time())
    queue.remember(queued)
    return queued


def _require_agreement(spec: RunSpec, tasks: int, nodes: int) -> None:
    if spec.settings.get("strategy") == "dp" and tasks * nodes > 1:
        raise InputError("strategy=dp is one process, and a job has one for each device. Run it inside `salloc`.")
    for name, count in {"nodes": nodes, "devices": tasks}.items():
        if (in_command := spec.settings.get(name, count)) != count:
            raise InputError(f"submit has --{name} {count} and its command {in_command}. Keep the first.")


def _cores(asked: Submission, site: Site, offered: queue.Partition | None, tasks: int) -> int | None:
    """Gives each task's cores. By default those are one GPU's share of the node."""
    if not site.cores_per_node:
        is_given = any(option.startswith("--cpus-per") for option in (*site.sbatch, *asked.options))
        return asked.cores or (offered.cores_per_gpu if offered and not is_given else None)
    cores = asked.cores or max(1, site.cores_per_node // max(tasks, site.gpus_per_node or 1))
    if cores * tasks > site.cores_per_node:
        raise InputError(f"{tasks} tasks of {cores} core(s) do not fit a node of {site.cores_per_node}. Ask for fewer.")
    return cores


def _partition(asked: Submission, site: Site) -> str | None:
    if asked.dev and (asked.partition or not site.dev_partition):
        raise InputError("--dev picks the site's development partition. Use --partition alone, or a site that has one.")
    return site.dev_partition if asked.dev else asked.partition or site.partition or os.environ.get("SBATCH_PARTITION")


def _seconds(asked: Submission, site: Site, offered: queue.Partition | None) -> int:
    """Slurm takes a job that is over its partition's limit, and never starts it. A QOS may lift that limit."""
    limit_text = site.dev_max_time if asked.dev else None if asked.partition else site.max_time
    if offered and offered.max_time:
        limit_text = offered.max_time
    if any(option.startswith(("--qos", "--reservation")) for option in (*site.sbatch, *asked.options)):
        limit_text = None
    limit = _parse_time(limit_text) if limit_text else None
    if asked.time is None:
        return min(limit or _USUAL_SECONDS, _USUAL_SECONDS)
    if (seconds := _parse_time(asked.time)) > (limit or seconds):
        raise InputError(
            f"--time {asked.time} is over the limit of {duration(limit or 0)} at {asked.site}. Ask for less: train and "
            "scale save and requeue when their time is up."
        )
    return seconds


def _parse_time(text: str) -> int:
    """As in 90m or 2h, or in one of Slurm's forms, in which a bare number is minutes."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", text.strip())):
        return round(parse_duration(text, "time"))
    days, *clock = match.groups()
    units = (3600, 60, 1) if days or clock[2] else (60, 1, 0)
    seconds = 86_400 * int(days or 0) + sum(int(part or 0) * unit for part, unit in zip(clock, units, strict=True))
    return seconds or round(parse_duration(0, "time"))


def _devices(
    asked: Submission, site: Site, offered: queue.Partition | None, say: Callable[[str], None]
) -> tuple[int, int]:
    """The tasks and the GPUs of each node."""
    in_recipe = asked.spec.devices if asked.spec and asked.spec.devices > 1 else None
    tasks = asked.devices or in_recipe or asked.gpus or site.gpus_per_node or 1
    if asked.gpus is not None:
        gpus = asked.gpus
    elif site.gpus_per_node is not None:
        gpus = tasks if site.gpus_per_node else 0
    else:
        gpus = tasks if offered and offered.has_gpus else 0
        if not gpus:
            reason = "the partition has none" if offered else "Slurm cannot be asked from here"
            say(f"The job asks for no GPU, since {reason}. To ask for some, use --gpus N.")
    if site.gpus_per_node and max(gpus, tasks if gpus else 0) > site.gpus_per_node:
        raise InputError(
            f"A node at {asked.site} has {site.gpus_per_node} GPU(s). Ask for fewer devices and more --nodes."
        )
    if 0 < gpus < tasks:
        raise InputError(
            f"{tasks} devices on each node need as many GPUs, and --gpus is {gpus}. Leave one of the two out."
        )
    return tasks, gpus


def _account(asked: Submission, site: Site) -> str | None:
    account = asked.account or site.account or os.environ.get("SBATCH_ACCOUNT")
    if site.needs_account and not (account := account or os.environ.get("BUDGET_ACCOUNTS")):
        raise InputError(
            f"Jobs at {asked.site} need an account. Give --account, or at Jülich run `jutil env activate`."
        )
    return account


def _container(asked: Submission, site: Site, folder: RunFolder, caches: Sequence[Path]) -> Container | None:
    """It sees the working folder, the run, the cache and whatever the command names, at their own paths."""
    if not (image := asked.container or site.container):
        return None
    runtime = asked.container_runtime or site.container_runtime or ("apptainer" if image.endswith(".sif") else "pyxis")
    if image.endswith((".sif", ".sqsh")) and "://" not in image:
        if not (path := expanded(image).absolute()).is_file():
            raise InputError(f"The container image {image!r} does not exist. Check the path.")
        image = str(path)
    mounts = {str(path): str(path) for path in _mounts(asked, site, [folder.path, *filter(Path.exists, caches)])}
    return Container(engine=runtime, image=image, mounts=dict(sorted(mounts.items())))


def _mounts(asked: Submission, site: Site, needed: list[Path]) -> list[Path]:
    """Leaves out a folder that lies in another."""
    given = [expanded(mount).absolute() for mount in (*site.mounts, *asked.mounts)]
    for mount in given:
        if not mount.exists():
            raise InputError(f"The folder {mount} to mount does not exist. Check the path.")
    spec, paths = asked.spec, {Path.cwd(), *given, *needed}
    named = [spec.data, spec.init_from, split_reference(spec.workload)[0]] if spec else []
    for path in map(Path, filter(None, named)):
        paths.add(next(each for each in (path, *path.parents) if each.is_dir()))
    return [path for path in paths if paths.isdisjoint(path.parents)]


def _words(asked: Submission, folder: RunFolder, tasks: int, nodes: int) -> list[str]:
    """A requeued job continues in the same folder. Of a flag that is given twice, the last counts."""
    more = []
    if asked.spec:
        more += ["--out", str(folder.path)]
    if asked.spec and not asked.resume:
        more += ["--resume"]
    if asked.spec and asked.spec.command:  # The words after its `--` are the script's.
        return [asked.words[0], *more, *asked.words[1:]]
    if asked.words[0] == "scale" or (asked.spec and tasks * nodes == 1):
        more += ["--devices", str(tasks), "--nodes", str(nodes)]
    return [*asked.words, *more]
