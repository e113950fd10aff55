"""The probe: which settings make steps fast on this machine, and how fast each batch size then is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.optimize import nnls

from rampup.recipe import Recipe
from rampup.runs.results import Description, Measurement, Profile
from rampup.runs.throughput import knee, seconds_for
from rampup.techniques.registry import all_techniques, turned_on
from rampup.techniques.technique import OptimizerTechnique, Settings, Technique
from rampup.tuning.trials import Trials
from rampup.wording import amount, settings_text

# All are guesses.
PROBES_SHARE = 0.25  # of what the reference leaves of the budget
MEASUREMENT_SECONDS = 1
NEAR_PEAK = 0.65  # of the best throughput. Past that knee, a larger batch needs more samples than its speed repays.
_FEWEST_STEPS = 48  # of the prototype's samples, since the winner needs only a part of them
_SMALL_PART = 0.06  # of the prototype's step
_BEYOND_NOISE = 1.08  # Smaller gains are within the noise of a short measurement.
_MOST_HALVINGS, _MOST_DOUBLINGS = 2, 20  # of the prototype's batch
_SMALLEST_BATCH = 8  # unless the prototype's is smaller. Under it a step is mostly overhead.
_SIZES_WHEN_SPREAD = 6  # the largest that fit


@dataclass
class Speeds:
    by_batch: list[Measurement] = field(default_factory=list)  # the fastest at each batch size, smallest batch first
    everything: list[Measurement] = field(default_factory=list)
    # By the technique's title
    gains: dict[str, float] = field(default_factory=dict)  # by which it alone shortens a run
    update_seconds: dict[str, float] = field(default_factory=dict)  # that an optimizer adds to a step
    failures: dict[str, str] = field(default_factory=dict)
    seconds: float = 0  # that the probes took, as far as that was their own doing
    disturbed: bool = False
    cut_short: bool = False  # by the budget


@dataclass
class Prober:
    trials: Trials
    workload: Description
    prototype: Recipe
    profile: Profile | None  # of the prototype's step
    samples: float  # that a run is expected to need
    deadline: float  # on the trials' clock
    seed: int
    techniques: Sequence[Technique] = field(default_factory=all_techniques)
    max_seconds: float | None = None  # for the start-up of one setting
    found: Speeds = field(default_factory=Speeds)

    def probe(self, devices: int, nodes: int) -> Speeds:
        """Times batch sizes, then each technique at the knee, then batch sizes with those that won, then devices."""
        own = self.prototype.batch_size
        smallest = min(own, max(_SMALLEST_BATCH, self.prototype.ranks))
        largest = max(own, min(self.workload.rows["train"], self.samples / _FEWEST_STEPS))
        doubled = (int(own * 2**power) for power in range(-_MOST_HALVINGS, _MOST_DOUBLINGS + 1))
        sizes = [size for size in doubled if smallest <= size <= largest]

        base, ran = self.first_look(sizes[sizes.index(own) :: 2])
        if not ran:
            return self.found
        at_knee = knee(ran, NEAR_PEAK)
        base |= self.winning_settings(at_knee, with_optimizers=True)
        reach = (0.25, 2) if _is_slow_to_start(base) else (1 / 16, 4)
        finer = [size for size in sizes if reach[0] <= size / _batch_size(at_knee) <= reach[1]]
        ran += self.by_size(base, [size for size in finer if size <= 2 * _batch_size(ran[-1])], "batch sizes again")
        ran += self.on_more_devices(base, sizes, max(map(_batch_size, ran)), devices, nodes)

        by_size = [[each for each in ran if _batch_size(each) == size] for size in sizes]
        self.found.by_batch = _smoothed([self._representative(rivals, base) for rivals in by_size if rivals])
        best = knee(self.found.by_batch, NEAR_PEAK)
        speed = amount(best.samples_per_second)
        self.trials.say(f"  Near its best at {settings_text(best.settings)}: {speed} samples/s.")
        return self.found

    def _representative(self, rivals: list[Measurement], base: Settings) -> Measurement:
        """Picks the fastest. Settings that won at the knee are given up only for a gain beyond the noise."""
        handicapped = [
            each
            if base.items() <= each.settings.items() or _ranks(each.settings) > self.prototype.ranks
            else _slowed(each)
            for each in rivals
        ]
        return rivals[handicapped.index(fastest(handicapped, self.samples))]

    def first_look(self, sizes: list[int]) -> tuple[Settings, list[Measurement]]:
        """Times batch sizes with the techniques that are never slower, or without them if they fail."""
        plain: Settings = {"devices": self.prototype.devices}
        free = [
            (each, options[0]) for each in self.techniques if each.never_slower and (options := self._options(each))
        ]
        with_them = plain | {key: value for _, option in free for key, value in option.items()}
        ran = self.by_size(with_them, sizes, "batch sizes")
        if ran or not free:
            return with_them, ran
        message = self.found.everything[-1].message or ""
        self.found.failures |= {technique.title: message for technique, _ in free}
        return plain, self.by_size(plain, sizes, "batch sizes")

    def _options(self, technique: Technique) -> Sequence[Settings]:
        return technique.speed_options(self.workload, self.prototype)

    def winning_settings(self, at_knee: Measurement, with_optimizers: bool = False) -> Settings:
        """Times each option twice. The better turn counts, since a cold start or other work only ever slows one."""
        worth_timing = [each for each in self.techniques if self._has_work(each)]
        options = speed_options(worth_timing, self.workload, self.prototype, seconds_for(at_knee, self.samples))
        rivals = self._rival_optimizers() if with_optimizers else []
        if not options and not rivals:
            return {}
        again = [option for _, option in options if not _is_slow_to_start(option)]
        first = [option for _, option in [*rivals, *options]]
        variants = [at_knee.settings | option for option in [{}, *first, *([{}, *again] if again else [])]]
        tried = self._measure(variants, "settings", ascending=False)
        if not (plain := [each for each in tried if each.settings == at_knee.settings]):
            return {}
        base, timed = fastest(plain, self.samples), []
        for technique, option in [*rivals, *options]:
            if measured := self._turns_of(technique, at_knee.settings | option):
                timed += self._note(technique, base, fastest(measured, self.samples))
        return winners(base, timed, self.samples)

    def _has_work(self, technique: Technique) -> bool:
        parts = self.profile.seconds_by_part if self.profile else {}
        return parts.get(technique.shortens or "", math.inf) > _SMALL_PART * sum(parts.values())

    def _turns_of(self, technique: Technique, settings: Settings) -> list[Measurement]:
        """Gives its completed measurements, and notes the failure if it has only others."""
        turns = [each for each in self.found.everything if each.settings == settings]
        completed = [each for each in turns if each.status == "completed"]
        if turns and not completed and technique.title not in self.found.gains:
            self.found.failures[technique.title] = turns[0].message or ""
        return completed

    def _note(self, technique: Technique, base: Measurement, measured: Measurement) -> list[Measurement]:
        """Notes what a technique costs or gains. Gives the measurement back if it is one of a speed option."""
        found = self.found
        if isinstance(technique, OptimizerTechnique):
            more = _batch_size(base) * (1 / measured.samples_per_second - 1 / base.samples_per_second)
            found.update_seconds[technique.title] = max(0, more)
            return []
        gain = seconds_for(base, self.samples) / seconds_for(measured, self.samples)
        found.gains[technique.title] = max(gain, found.gains.get(technique.title, 0))
        found.failures.pop(technique.title, None)
        return [measured]

    def _rival_optimizers(self) -> list[tuple[Technique, Settings]]:
        """Lists the promising ones. A few steps show what each costs, and whether it runs at all."""
        prototype = self.prototype
        rivals: list[tuple[Technique, Settings]] = []
        for technique in self.techniques:
            if isinstance(technique, OptimizerTechnique) and technique.expected_gain > 1:
                start = technique.start_from(prototype, self.workload)
                if start and prototype.optimizer not in ("own", start.optimizer):
                    rivals.append((technique, {"optimizer": start.optimizer}))
        return rivals

    def on_more_devices(
        self, base: Settings, sizes: list[int], held: int, devices: int, nodes: int
    ) -> list[Measurement]:
        """`held` is the largest batch that has run on the prototype's devices."""
        ran = []
        for spread in _spreads(self.prototype, devices, nodes):
            ranks = _ranks(spread)
            shared = _spread_over(base, max(1, self.workload.machine.cores // spread["devices"]))
            largest = held * ranks // self.prototype.ranks if self.workload.machine.gpus else held  # GPUs bring memory.
            fitting = [size for size in sizes if 2 * ranks <= size <= largest]
            ran += self.by_size(shared | spread, fitting[-_SIZES_WHEN_SPREAD:], f"{ranks} devices")
        return ran

    def by_size(self, settings: Settings, sizes: list[int], label: str) -> list[Measurement]:
        variants = [settings | {"batch_size": size} for size in sizes]
        return self._measure(variants, label, ascending=True) if variants else []

    def _measure(self, variants: list[Settings], label: str, ascending: bool) -> list[Measurement]:
        """Times the variants in one run. Returns those that completed, and names the others."""
        trials, found = self.trials, self.found
        if trials.total_seconds > self.deadline and any(each.status == "completed" for each in found.everything):
            trials.say(f"  The budget leaves no time to probe {label}.")
            found.cut_short = True
            return []
        spread = {key: value for key, value in variants[0].items() if key in ("devices", "nodes")}
        options: dict[str, Any] = {"ascending": ascending, "seed": self.seed, "max_seconds": self.max_seconds}
        probed = trials.probe("probe", self.prototype.replace(**spread), variants, f"Probing {label}", **options)
        found.disturbed |= probed.load.disturbed
        usual_seconds = len(variants) * MEASUREMENT_SECONDS
        found.seconds += min(probed.seconds, usual_seconds) if probed.load.disturbed else probed.seconds
        found.everything += probed.measurements
        failed = {settings_text(each.settings): each for each in probed.measurements if each.status != "completed"}
        for settings, each in failed.items():
            trials.say(f"  {settings}: {each.status.replace('_', ' ')}. {each.message}")
        return [each for each in probed.measurements if each.status == "completed"]


def speed_options(
    techniques: Sequence[Technique], workload: Description, prototype: Recipe, run_seconds: float
) -> list[tuple[Technique, Settings]]:
    """Lists what the techniques offer to be timed. A run under four times as long as a start-up cannot repay it."""
    return [
        (technique, option)
        for technique in techniques
        if not technique.never_slower and run_seconds > 4 * technique.startup_seconds
        for option in technique.speed_options(workload, prototype)
    ]


def _smoothed(by_batch: list[Measurement]) -> list[Measurement]:
    """Moves each speed halfway to a step that takes a fixed time and a time for each row. One alone is noisy."""
    speeds = np.array([each.samples_per_second for each in by_batch])
    seconds_a_row = np.array([[1 / _batch_size(each), 1] for each in by_batch])
    fitted = 1 / (seconds_a_row @ nnls(seconds_a_row * speeds[:, None], np.ones(len(speeds)))[0])
    return [
        each.model_copy(update={"samples_per_second": float(speed)})
        for each, speed in zip(by_batch, np.sqrt(speeds * fitted), strict=True)
    ]


def _slowed(measurement: Measurement) -> Measurement:
    return measurement.model_copy(update={"samples_per_second": measurement.samples_per_second / _BEYOND_NOISE**2})


def winners(plain: Measurement, others: Sequence[Measurement], samples: float) -> Settings:
    """Joins the settings that each shorten a run, start-up included. Of rival values for one key, the fastest wins."""
    chosen: Settings = {}
    for each in sorted(others, key=lambda each: -seconds_for(each, samples)):
        if seconds_for(plain, samples) > _BEYOND_NOISE * seconds_for(each, samples):
            chosen |= {key: value for key, value in each.settings.items() if plain.settings.get(key) != value}
    return chosen


def _is_slow_to_start(settings: Settings) -> bool:
    return any(each.startup_seconds for each in turned_on(settings))


def fastest(rivals: Sequence[Measurement], samples: float) -> Measurement:
    """Picks the shortest run. Each doubling of the devices must gain more than the noise."""
    return min(
        rivals, key=lambda each: seconds_for(each, samples) * _BEYOND_NOISE ** _ranks(each.settings).bit_length()
    )


def _spread_over(settings: Settings, cores: int) -> Settings:
    """Gives what won on one device as it suits several, each with so many cores."""
    for technique in turned_on(settings):
        own = {key: value for key, value in settings.items() if key in technique.keys}
        settings = {key: value for key, value in settings.items() if key not in own} | technique.spread(own, cores)
    return settings


def _spreads(prototype: Recipe, devices: int, nodes: int) -> list[Settings]:
    """Lists more devices on a node, and then more full nodes."""
    spreads = [{"devices": count} for count in _counts(prototype.devices, devices)]
    full = max(devices, prototype.devices)
    return spreads + [{"devices": full, "nodes": count} for count in _counts(prototype.nodes, nodes)]


def _counts(above: int, most: int) -> list[int]:
    """Lists the powers of two up to `most`, and `most` itself."""
    powers = {2**power for power in range(most.bit_length())}
    return sorted(count for count in powers | {most} if count > above)


def _batch_size(measurement: Measurement) -> int:
    return int(measurement.settings["batch_size"])


def _ranks(settings: Settings) -> int:
    return int(settings["devices"] * settings.get("nodes", 1))
