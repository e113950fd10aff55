"""The probe: which settings make steps fast on this machine, and how fast each batch size then is."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rampup.recipe import Recipe
from rampup.runs.results import Description, Measurement
from rampup.runs.throughput import knee, seconds_for
from rampup.techniques.registry import all_techniques
from rampup.techniques.technique import Settings
from rampup.tuning.trials import Trials
from rampup.wording import amount, settings_text

# All are guesses.
PROBES_SHARE = 0.25  # of what the reference leaves of the budget
NEAR_PEAK = 0.65  # of the best throughput. Past that knee, a larger batch needs more samples than its speed repays.
_FEWEST_STEPS = 32  # A run with fewer is not worth a trial.
_BEYOND_NOISE = 1.05  # Smaller gains are within the noise of a short measurement.
_MOST_DOUBLINGS = 20
_SIZES_WHEN_SPREAD = 6  # the largest that fit


@dataclass
class Speeds:
    by_batch: list[Measurement] = field(default_factory=list)  # the fastest at each batch size, smallest batch first
    everything: list[Measurement] = field(default_factory=list)
    disturbed: bool = False
    cut_short: bool = False  # by the budget


@dataclass
class Prober:
    trials: Trials
    workload: Description
    prototype: Recipe
    samples: float  # that a run is expected to need
    deadline: float  # on the trials' clock
    seed: int
    _found: Speeds = field(default_factory=Speeds)

    def probe(self, devices: int, nodes: int) -> Speeds:
        """Times batch sizes, then each technique at the knee, then batch sizes with those that won, then devices."""
        largest = max(self.prototype.batch_size, min(self.workload.rows["train"], self.samples / _FEWEST_STEPS))
        doubled = (self.prototype.batch_size * 2**power for power in range(_MOST_DOUBLINGS + 1))
        sizes = [size for size in doubled if size <= largest]

        base, ran = self._first_look(sizes[::2])
        if not ran:
            return self._found
        at_knee = knee(ran, NEAR_PEAK)
        base |= self._winning_settings(at_knee)
        finer = [size for size in sizes if size <= 2 * _batch_size(ran[-1])]
        if _is_slow_to_start(base):
            finer = [size for size in finer if 0.25 <= size / _batch_size(at_knee) <= 2]
        ran += self._by_size(base, finer, "batch sizes with those settings")
        ran += self._on_more_devices(base, sizes, max(map(_batch_size, ran)), devices, nodes)

        for size in sizes:
            if rivals := [each for each in ran if _batch_size(each) == size]:
                self._found.by_batch.append(_fastest(rivals, self.samples))
        best = knee(self._found.by_batch, NEAR_PEAK)
        speed = amount(best.samples_per_second)
        self.trials.say(f"  Near its best at {settings_text(best.settings)}: {speed} samples/s.")
        return self._found

    def _first_look(self, sizes: list[int]) -> tuple[Settings, list[Measurement]]:
        """Times batch sizes with the techniques that are never slower, or without them if they fail."""
        plain: Settings = {"devices": self.prototype.devices}
        free: Settings = {}
        for technique in all_techniques():
            if technique.never_slower:
                plain |= {key: getattr(self.prototype, key) for key in technique.keys}
                free |= next(iter(technique.speed_options(self.workload, self.prototype)), {})
        if ran := self._by_size(plain | free, sizes, "batch sizes"):
            return plain | free, ran
        return plain, self._by_size(plain, sizes, "batch sizes")

    def _winning_settings(self, at_knee: Measurement) -> Settings:
        """Times each option twice. The better turn counts, since a cold start or other work only ever slows one."""
        options = speed_options(self.workload, self.prototype, seconds_for(at_knee, self.samples))
        if not options:
            return {}
        again = [option for option in options if not _is_slow_to_start(option)]
        variants = [at_knee.settings | option for option in [{}, *options, {}, *again]]
        tried = self._measure(variants, "settings", ascending=False)
        plain = [each for each in tried if each.settings == at_knee.settings]
        return winners(_fastest(plain, self.samples), tried, self.samples) if plain else {}

    def _on_more_devices(
        self, base: Settings, sizes: list[int], held: int, devices: int, nodes: int
    ) -> list[Measurement]:
        """`held` is the largest batch that has run on the prototype's devices."""
        dropped = {key for technique in all_techniques() if technique.one_device_only for key in technique.keys}
        shared = {key: value for key, value in base.items() if key not in dropped}
        ran = []
        for spread in _spreads(self.prototype, devices, nodes):
            ranks = _ranks(spread)
            largest = held * ranks // self.prototype.ranks if self.workload.machine.gpus else held  # GPUs bring memory.
            fitting = [size for size in sizes if 2 * ranks <= size <= largest]
            ran += self._by_size(shared | spread, fitting[-_SIZES_WHEN_SPREAD:], f"{ranks} devices")
        return ran

    def _by_size(self, settings: Settings, sizes: list[int], label: str) -> list[Measurement]:
        variants = [settings | {"batch_size": size} for size in sizes]
        return self._measure(variants, label, ascending=True) if variants else []

    def _measure(self, variants: list[Settings], label: str, ascending: bool) -> list[Measurement]:
        """Times the variants in one run. Returns those that completed, and names the others."""
        trials, found = self.trials, self._found
        if trials.total_seconds > self.deadline and any(each.status == "completed" for each in found.everything):
            trials.say(f"  The budget leaves no time to probe {label}.")
            found.cut_short = True
            return []
        spread = {key: value for key, value in variants[0].items() if key in ("devices", "nodes")}
        recipe = self.prototype.replace(**spread)
        probed = trials.probe("probe", recipe, variants, f"Probing {label}", ascending=ascending, seed=self.seed)
        found.disturbed |= probed.load.disturbed
        found.everything += probed.measurements
        for each in probed.measurements:
            if each.status != "completed":
                trials.say(f"  {settings_text(each.settings)}: {each.status.replace('_', ' ')}. {each.message}")
        return [each for each in probed.measurements if each.status == "completed"]


def speed_options(workload: Description, prototype: Recipe, run_seconds: float) -> list[Settings]:
    """Lists what the techniques offer to be timed. A run under twice as long as a start-up cannot repay it."""
    return [
        option
        for technique in all_techniques()
        if not technique.never_slower and run_seconds > 2 * technique.startup_seconds
        for option in technique.speed_options(workload, prototype)
    ]


def winners(plain: Measurement, others: Sequence[Measurement], samples: float) -> Settings:
    """Joins the settings that each shorten a run, start-up included. Of rival values for one key, the fastest wins."""
    chosen: Settings = {}
    for each in sorted(others, key=lambda each: -seconds_for(each, samples)):
        if seconds_for(plain, samples) > _BEYOND_NOISE * seconds_for(each, samples):
            chosen |= {key: value for key, value in each.settings.items() if plain.settings.get(key) != value}
    return chosen


def _is_slow_to_start(settings: Settings) -> bool:
    slow_keys = [key for technique in all_techniques() if technique.startup_seconds for key in technique.keys]
    return any(settings.get(key) for key in slow_keys)


def _fastest(rivals: Sequence[Measurement], samples: float) -> Measurement:
    """Picks the shortest run. Each doubling of the devices must gain more than the noise."""
    return min(
        rivals, key=lambda each: seconds_for(each, samples) * _BEYOND_NOISE ** _ranks(each.settings).bit_length()
    )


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
