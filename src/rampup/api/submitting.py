"""`submit` and `jobs`."""

import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rampup.api.commands import description_of
from rampup.api.runner import Runner
from rampup.disk import expanded
from rampup.durations import parse_duration
from rampup.errors import InputError
from rampup.launch.sites import Site, load_site
from rampup.launch.slurm import queue
from rampup.launch.slurm.sbatch import Container, JobRequest, batch_script
from rampup.readers.cache import cache_folders
from rampup.report.live import Display
from rampup.runs.files import write_text, writing
from rampup.runs.folder import RunFolder, default_path, require_free
from rampup.runs.identity import difference
from rampup.runs.results import Result
from rampup.runs.spec import RunSpec, split_reference
from rampup.secrets import hidden
from rampup.wording import duration

_USUAL_SECONDS = 3600
_POLL_SECONDS = (1, 20)  # at first, and at most
ON_ONE_CPU = {"devices": 1, "nodes": 1, "precision": "fp32", "compile": False, "cuda_graphs": False, "strategy": "ddp"}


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
    load: bool = True


def use_cache_of(site: str) -> None:
    """So that data is fetched and prepared here into the folder in which the job will look for it."""
    if folder := load_site(site).environment.get("RAMPUP_DATA"):
        os.environ["RAMPUP_DATA"] = str(folder)


def plan(asked: Submission, display: Display) -> tuple[JobRequest, str]:
    """The job and its script, once everything has been checked that can be without Slurm."""
    site, spec, verb = load_site(asked.site), asked.spec, asked.words[0]
    if asked.resume and asked.out is None:
        raise InputError("--resume needs --out, the folder of the run to continue.")
    out = asked.out or default_path(spec.workload if spec else asked.script or "cluster", verb)
    folder = RunFolder(expanded(out).absolute())
    offered = queue.find_partition(partition := _partition(asked, site))
    seconds, (tasks, gpus) = _seconds(asked, site, offered), _devices(asked, site, offered, display)
    nodes = asked.nodes or (spec.nodes if spec else 1)
    if spec and spec.settings.get("strategy") == "dp" and tasks * nodes > 1:
        raise InputError("strategy=dp is one process, and a job has one for each device. Run it inside `salloc`.")
    for name, count in {"nodes": nodes, "devices": tasks}.items():
        if spec and (asked_for := spec.settings.get(name, count)) != count:
            raise InputError(f"submit has --{name} {count} and its command {asked_for}. Keep the first.")
    cores = asked.cores or (site.cores_per_node and max(1, site.cores_per_node // max(tasks, site.gpus_per_node or 1)))
    if cores and site.cores_per_node and cores * tasks > site.cores_per_node:
        raise InputError(f"{tasks} tasks of {cores} core(s) do not fit a node of {site.cores_per_node}. Ask for fewer.")
    container = _container(asked, site, folder)
    cache = {"RAMPUP_DATA": str(cache_folders()[0])} if container else {}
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
    if spec and asked.load and container is None:
        _load(spec, folder, display)
    return job, script


def _load(spec: RunSpec, folder: RunFolder, display: Display) -> None:
    """Finds before the wait what the job would refuse. It also fetches and prepares the data, for offline nodes."""
    with closing(runner := Runner(spec.workload, display)):
        found = description_of(spec.replace(settings=spec.settings | ON_ONE_CPU, auto_batch=False), runner)
    display.say(f"The workload loads: {found.rows['train']:,} training rows, {found.parameters:,} parameters.")
    earlier = Result.read_if_sound(folder.result)
    if earlier is None or earlier.identity.recipe is None:
        return
    then = earlier.identity.model_copy(update={"recipe": earlier.identity.recipe.replace(**ON_ONE_CPU)})
    stored = RunSpec.read_if_sound(folder.spec)
    is_the_recipe_known = not spec.auto_batch and not (stored and stored.kept)
    if change := difference(then if is_the_recipe_known else then.without_recipe(), found.identity, spec.same_code):
        raise InputError(f"The run in {folder.path} cannot go on, since {change}. Resume it as it was.")


def submit(job: JobRequest, script: str) -> queue.Job:
    folder = job.folder
    if (record := folder.slurm / "job.json").exists():
        earlier = queue.Job.read(record)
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


def follow(job: queue.Job, show: Callable[[str], object], from_start: bool) -> queue.State:
    """Shows the log as it grows, through any requeues, until the job has ended."""
    position = 0 if from_start or not job.log.exists() else job.log.stat().st_size
    pause, ask_at = float(_POLL_SECONDS[0]), 0.0
    while True:
        if time.monotonic() >= ask_at:
            state, pause = queue.states([job])[0], min(1.1 * pause, _POLL_SECONDS[1])
            ask_at = time.monotonic() + pause
        with suppress(OSError), job.log.open("rb") as log:
            log.seek(position)
            show(log.read().decode(errors="replace"))
            position = log.tell()
        if state.ended:
            return state
        time.sleep(0.5)


def find_job(number: int | None) -> queue.Job:
    """The newest, if no number is given."""
    jobs = [job for job in queue.remembered() if number in (None, job.id)]
    if not jobs:
        raise InputError(f"rampup has submitted no job{f' {number}' if number is not None else ''}. See `rampup jobs`.")
    return jobs[-1]


def list_jobs(most: int | None) -> list[dict[str, Any]]:
    jobs = queue.remembered()[-(most or 0) :]
    return [
        job.model_dump(exclude={"format"}) | state.model_dump(exclude={"format"})
        for job, state in zip(jobs, queue.states(jobs), strict=True)
    ]


def cancel(job: queue.Job) -> queue.State:
    """Returns the state that it was in."""
    if not (state := queue.states([job])[0]).ended:
        queue.slurm("scancel", str(job.id))
    return state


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


def _devices(asked: Submission, site: Site, offered: queue.Partition | None, display: Display) -> tuple[int, int]:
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
            display.say(f"The job asks for no GPU, since {reason}. To ask for some, use --gpus N.")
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


def _container(asked: Submission, site: Site, folder: RunFolder) -> Container | None:
    """It sees the working folder, the run, the cache and whatever the command names, at their own paths."""
    if not (image := asked.container or site.container):
        return None
    runtime = asked.container_runtime or site.container_runtime or ("apptainer" if image.endswith(".sif") else "pyxis")
    if image.endswith((".sif", ".sqsh")) and "://" not in image:
        if not (path := expanded(image).absolute()).is_file():
            raise InputError(f"The container image {image!r} does not exist. Check the path.")
        image = str(path)
    spec = asked.spec
    named = [spec.data, spec.init_from, split_reference(spec.workload)[0]] if spec else []
    given = [expanded(mount).absolute() for mount in (*site.mounts, *asked.mounts)]
    for mount in given:
        if not mount.exists():
            raise InputError(f"The folder {mount} to mount does not exist. Check the path.")
    needed = [
        folder.path,
        *filter(Path.exists, cache_folders()),
        *(_nearest_folder(Path(each)) for each in named if each),
    ]
    paths = {Path.cwd(), *given, *needed}
    outermost = [path for path in paths if not any(parent in paths for parent in path.parents)]
    return Container(image, runtime, sorted(map(str, outermost)))


def _nearest_folder(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.is_dir())


def _words(asked: Submission, folder: RunFolder, tasks: int, nodes: int) -> list[str]:
    """A requeued job continues in the same folder. Of a flag that is given twice, the last counts."""
    more = ["--out", str(folder.path), *["--resume"] * (not asked.resume)] if asked.spec else []
    if asked.words[0] == "scale" or (asked.spec and tasks * nodes == 1):
        more += ["--devices", str(tasks), "--nodes", str(nodes)]
    return [*asked.words, *more]
