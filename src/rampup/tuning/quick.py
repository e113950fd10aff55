"""`scale --quick`: only settings that keep the mathematics, checked step for step, and no run of the prototype."""

from typing import Any

from rampup.errors import RunError
from rampup.recipe import Recipe
from rampup.recipe.schedule import in_epochs
from rampup.runs.folder import RunFolder
from rampup.runs.results import Measurement
from rampup.runs.throughput import seconds_for
from rampup.techniques.registry import all_techniques
from rampup.techniques.technique import Settings
from rampup.tuning import summary
from rampup.tuning.advice import advice
from rampup.tuning.check import STEPS, Difference, differences_between
from rampup.tuning.contributions import probed_contributions
from rampup.tuning.opening import open_search
from rampup.tuning.outcome import Outcome, Verdict
from rampup.tuning.probe import Prober, fastest
from rampup.tuning.speedup import Speedup, speedup_of
from rampup.tuning.trainable import Request
from rampup.tuning.trial_folders import Stage
from rampup.tuning.trials import Runner, start
from rampup.wording import duration, settings_text

# Guesses, which together keep it within four minutes unless loading the workload or one step takes long.
_PROBING_SECONDS, _COMPILING_SECONDS = 100, 60
_CHECKING_SECONDS = 10  # for the steps of one side, of which there are at least two
_TURNS, _TIMING_SECONDS = (3, 6), 170  # More turns are taken if the gain is in doubt before that time.


def quick(request: Request, folder: RunFolder, runner: Runner) -> Outcome:
    return _Quick(request, folder, runner).run()


class _Quick:
    def __init__(self, request: Request, folder: RunFolder, runner: Runner) -> None:
        self._request, self._folder, self._runner, self._say = request, folder, runner, runner.say
        Outcome.read_if_sound(folder.outcome)  # One of a newer format must not be replaced.
        self._workload, self._trials = open_search(request.trainable, folder, runner, untrained=0)
        self._prototype = prototype = self._workload.recipe
        rows = self._workload.rows["train"]
        self._samples = min(in_epochs(prototype, rows).epochs * rows, self._workload.steps * prototype.batch_size)
        self._profile = self._measured("reference", prototype, "Timing the prototype", profile=True)
        self._profiles = {"prototype": self._profile}
        exact = [each for each in all_techniques() if each.keeps_mathematics]
        deadline = min(_PROBING_SECONDS, request.budget_seconds / 2)
        seed = request.trainable.seed
        self._prober = Prober(
            self._trials,
            self._workload,
            prototype,
            self._profile.profile,
            self._samples,
            deadline,
            seed,
            exact,
            _COMPILING_SECONDS,
        )
        self._traced: dict[Recipe, RunFolder] = {}

    def run(self) -> Outcome:
        self._say(summary.introduction(self._workload, self._prototype))
        self._say(f"A run takes about {duration(seconds_for(self._profile, self._samples))}.\n\nProbe")
        winner = self._exact(self._prototype.replace(**self._fastest_settings()))
        if winner == self._prototype:
            return self._outcome("no_gain", summary.NOTHING_QUICK)
        speedup = self._speedup(winner)
        differences = self._differences(winner)
        sentence = summary.of_quick(speedup, self._steps)
        verdict: Verdict = "same_result" if speedup.is_shown else "no_gain"
        self._profiles["winner"] = self._measured("confirm", winner, "Timing the winner", profile=True)
        return self._outcome(verdict, sentence, winner=winner, speedup=speedup, differences=differences)

    def _fastest_settings(self) -> Settings:
        prober, request, size = self._prober, self._request, self._prototype.batch_size
        base, ran = prober.first_look([size])
        if not ran:
            raise RunError("The prototype runs, but every probe failed. The messages above say how.")
        if won := prober.winning_settings(ran[0]):
            base, ran = base | won, prober.by_size(base | won, [size], "those settings together") or ran
        ran += prober.on_more_devices(
            base, [size], size, request.devices or max(1, self._workload.machine.gpus), request.nodes
        )
        return fastest(ran, self._samples).settings

    def _exact(self, recipe: Recipe) -> Recipe:
        """Gives the recipe without each setting that changes the first steps by more than rounding."""
        if recipe == self._prototype:
            return recipe
        self._say(f"\nChecking {settings_text(recipe.changes_from(self._prototype))}")
        if self._is_exact(recipe):
            return recipe
        exact = self._prototype
        for key, value in recipe.changes_from(self._prototype).items():
            if self._is_exact(exact.replace(**{key: value})):
                exact = exact.replace(**{key: value})
                continue
            self._say(f"  {settings_text({key: value})} changes the steps by more than rounding, so it is left out.")
            titles = [each.title for each in all_techniques() if key in each.keys]
            self._prober.found.failures |= dict.fromkeys(titles, "It changes the steps by more than rounding.")
        return exact

    def _is_exact(self, recipe: Recipe) -> bool:
        return all(each.is_rounding for each in self._differences(recipe))

    @property
    def _steps(self) -> int:
        affordable = _CHECKING_SECONDS * self._profile.samples_per_second / self._prototype.batch_size
        return min(self._workload.steps, STEPS, max(2, int(affordable)))

    def _differences(self, recipe: Recipe) -> list[Difference]:
        return differences_between(self._trace(self._prototype), self._trace(recipe), self._prototype.precision)

    def _trace(self, recipe: Recipe) -> RunFolder:
        if recipe not in self._traced:
            self._traced[recipe] = folder = RunFolder(self._folder.path / "trials" / f"check-{len(self._traced)}")
            spec = self._request.trainable.tracing(recipe.replace(max_steps=self._steps))
            with self._trials.charged("confirm", folder):
                start(folder, spec, f"{self._steps} steps with random draws off", self._runner)
        return self._traced[recipe]

    def _speedup(self, winner: Recipe) -> Speedup:
        """Times a few steps of each side in turns."""
        theirs: list[float] = []
        ours: list[float] = []
        for turns in _TURNS:
            for turn in range(len(ours), turns):
                for recipe, label, times in ((winner, "winner", ours), (self._prototype, "prototype", theirs)):
                    measured = self._measured("timing", recipe, f"Timing the {label}", seed=turn)
                    times.append(seconds_for(measured, self._samples))
            speedup = speedup_of(theirs, self._prototype.ranks, ours, winner.ranks)
            if speedup.is_shown or not speedup.is_worthwhile or self._trials.total_seconds > _TIMING_SECONDS:
                break
        return speedup.model_copy(update={"estimate": True})

    def _measured(self, stage: Stage, recipe: Recipe, label: str, **options: Any) -> Measurement:
        (measured,) = self._trials.probe(stage, recipe, [{}], label, insist=False, **options).measurements
        if measured.status != "completed":
            raise RunError(f"{label} failed. {measured.message}")
        return measured

    def _outcome(self, verdict: Verdict, sentence: str, **found: Any) -> Outcome:
        seconds, speeds = self._trials.seconds, self._prober.found
        outcome = Outcome(
            verdict=verdict,
            summary=sentence,
            warnings=[summary.PROBES_DISTURBED] if speeds.disturbed else [],
            search_seconds=seconds.get("probe", 0),
            seconds=seconds,
            prototype=self._prototype,
            probes=speeds.everything,
            contributions=list(probed_contributions(speeds, self._prototype, found.get("winner"))),
            profiles=self._profiles,
            name=self._request.trainable.name,
            workload=self._workload,
            command=self._request.command,
            **found,
        )
        return outcome.model_copy(update={"advice": advice(outcome, out_of_time=False)})
