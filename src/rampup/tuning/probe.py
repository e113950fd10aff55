"""The probe: which settings make steps fast on this machine, and how fast each batch size then is."""

from dataclasses import dataclass
from typing import Any

from rampup.recipe import Recipe
from rampup.runs.results import Description, Measurement
from rampup.tuning.trials import Trials
from rampup.wording import amount, settings_text

PROBES_SHARE = 0.25  # of what the reference leaves of the budget
_MIN_STEPS = 32  # A run with fewer is not worth a trial.
_NEAR_PEAK = 0.65
_WORTHWHILE = 1.05  # Smaller gains are within the noise of a short measurement.
# What start-up is taken to cost before it has been measured. Runs under twice as long cannot repay it.
_STARTUP_SECONDS = {"compile": 30, "cuda_graphs": 5}


@dataclass(frozen=True)
class Speeds:
    by_batch: list[Measurement]  # the fastest settings at each batch size that ran, smallest batch first
    everything: list[Measurement]
    disturbed: bool
    cut_short: bool  # by the budget


def seconds_for(measurement: Measurement, samples: float) -> float:
    return measurement.startup_seconds + samples / measurement.samples_per_second


def knee(by_batch: list[Measurement]) -> Measurement:
    """The smallest batch that comes close to the best throughput."""
    peak = max(each.samples_per_second for each in by_batch)
    return next(each for each in by_batch if each.samples_per_second >= _NEAR_PEAK * peak)


def probe_speeds(
    trials: Trials,
    workload: Description,
    prototype: Recipe,
    samples: float,
    devices: int,
    nodes: int,
    most_seconds: float,
    seed: int,
) -> Speeds:
    """Batch sizes first, then each setting alone at the knee, then the batch sizes again with the settings that won."""
    everything: list[Measurement] = []
    disturbed: list[bool] = []
    skipped: list[str] = []
    deadline = trials.total_seconds + most_seconds

    def measure(variants: list[dict[str, Any]], label: str, ascending: bool) -> list[Measurement]:
        if any(each.status == "completed" for each in everything) and trials.total_seconds > deadline:
            trials.say(f"  The budget leaves no time to probe {label}.")
            skipped.append(label)
            return []
        recipe = prototype.replace(**{key: variants[0][key] for key in ("devices", "nodes") if key in variants[0]})
        probed = trials.probe("probe", recipe, variants, f"Probing {label}", ascending=ascending, seed=seed)
        measurements = probed.measurements
        disturbed.append(probed.load.disturbed)
        everything.extend(measurements)
        for each in measurements:
            if each.status != "completed":
                trials.say(f"  {settings_text(each.settings)}: {each.status.replace('_', ' ')}. {each.message}")
        return [each for each in measurements if each.status == "completed"]

    def by_size(settings: dict[str, Any], sizes: list[int], label: str) -> list[Measurement]:
        return measure([settings | {"batch_size": size} for size in sizes], label, ascending=True) if sizes else []

    largest = max(prototype.batch_size, min(workload.rows["train"], samples / _MIN_STEPS))
    sizes = [size for power in range(21) if (size := prototype.batch_size * 2**power) <= largest]
    base: dict[str, Any] = {"devices": prototype.devices, "fused": prototype.fused or "fused" in workload.tunable}
    ran = by_size(base, sizes[::2], "batch sizes")
    if not ran:
        base["fused"] = prototype.fused
        if not (ran := by_size(base, sizes[::2], "batch sizes")):
            return Speeds([], everything, any(disturbed), bool(skipped))

    at_knee = knee(ran)
    options = _options(workload, prototype, seconds_for(at_knee, samples))
    if options:  # Twice round, and the better turn counts: a cold start or a busy machine only ever slows one down.
        again = [option for option in options if not option.keys() & _STARTUP_SECONDS.keys()]
        tried = measure([at_knee.settings | option for option in [{}, *options, {}, *again]], "settings", False)
        plain = [each for each in tried if each.settings == at_knee.settings]
        base |= _winners(_fastest(plain, samples), tried, samples) if plain else {}
    finer = [size for size in sizes if size <= 2 * ran[-1].settings["batch_size"]]
    if base.get("compile") or base.get("cuda_graphs"):  # Each size would be compiled anew.
        finer = [size for size in finer if 0.25 <= size / at_knee.settings["batch_size"] <= 2]
    ran += by_size(base, finer, "batch sizes with those settings")

    held = max(each.settings["batch_size"] for each in ran)
    for spread in _spreads(prototype, devices, nodes):
        shared, count = {key: value for key, value in base.items() if key != "threads"} | spread, _ranks(spread)
        fitting = held * count // prototype.ranks if workload.machine.gpus else held  # Each GPU brings memory.
        ran += by_size(shared, [size for size in sizes if 2 * count <= size <= fitting][-6:], f"{count} devices")
    rivals = ([each for each in ran if each.settings["batch_size"] == size] for size in sizes)
    by_batch = [_fastest(measured, samples) for measured in rivals if measured]
    best = knee(by_batch)
    trials.say(f"  Near its best at {settings_text(best.settings)}: {amount(best.samples_per_second)} samples/s.")
    return Speeds(by_batch, everything, any(disturbed), bool(skipped))


def _options(workload: Description, prototype: Recipe, run_seconds: float) -> list[dict[str, Any]]:
    machine = workload.machine
    options: list[dict[str, Any]] = [
        {"precision": precision}
        for precision in machine.precisions
        if precision != prototype.precision and not (precision == "fp16" and "bf16" in machine.precisions)
    ]
    if not machine.gpus:
        options += [{"threads": threads} for threads in sorted({machine.cores // 2, machine.cores // 4} - {0})]
    if not prototype.sparse:
        options.append({"sparse": True})
    if workload.decodes_rows:
        options += [{"workers": workers} for workers in sorted({min(4, machine.cores // 2), machine.cores // 2} - {0})]
    for key, startup_seconds in _STARTUP_SECONDS.items():
        if run_seconds > 2 * startup_seconds and (machine.gpus or key == "compile"):
            options.append({key: True})
    return [option for option in options if option.keys() <= {*workload.tunable, "precision", "workers"}]


def _winners(plain: Measurement, others: list[Measurement], samples: float) -> dict[str, Any]:
    """The settings that each shorten a run, start-up included. Of rival values for one key, the fastest wins."""
    chosen: dict[str, Any] = {}
    for each in sorted(others, key=lambda each: -seconds_for(each, samples)):
        if seconds_for(plain, samples) > _WORTHWHILE * seconds_for(each, samples):
            chosen |= {key: value for key, value in each.settings.items() if plain.settings.get(key) != value}
    return chosen


def _fastest(rivals: list[Measurement], samples: float) -> Measurement:
    """More devices must earn their place."""
    return min(rivals, key=lambda each: seconds_for(each, samples) * _WORTHWHILE ** _ranks(each.settings).bit_length())


def _spreads(prototype: Recipe, devices: int, nodes: int) -> list[dict[str, int]]:
    """More devices on a node, and then more full nodes."""
    spreads = [{"devices": count} for count in _counts(prototype.devices, devices)]
    full = max(devices, prototype.devices)
    return spreads + [{"devices": full, "nodes": count} for count in _counts(prototype.nodes, nodes)]


def _ranks(settings: dict[str, Any]) -> int:
    return int(settings["devices"] * settings.get("nodes", 1))


def _counts(fewest: int, most: int) -> list[int]:
    return sorted(count for count in {*(2**power for power in range(most.bit_length())), most} if count > fewest)
