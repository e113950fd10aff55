"""What would make a profiled step faster."""

from collections.abc import Iterator

from rampup.runs.results import StepProfile
from rampup.wording import memory

# Shares of a step, from which a part is worth some work. All are guesses.
_MUCH, _SOME = 0.25, 0.1
_IDLE, _BUSY = 0.15, 0.3  # of the machine's matrix-multiply rate


def matmul_share(found: StepProfile) -> float:
    """Gives the step's matrix products, as a share of what the devices do in one large product."""
    profile = found.measurement.profile
    assert profile is not None
    return profile.flops_per_sample * found.measurement.samples_per_second / profile.matmul_flops_per_second


def advice(found: StepProfile) -> Iterator[str]:
    assert found.measurement.profile is not None
    parts, recipe, timeline = found.measurement.profile.seconds_by_part, found.recipe, found.timeline
    whole = sum(parts.values())
    unused = {key for key in found.tunable if not getattr(recipe, key)}

    if (share := parts["data"] / whole) > _MUCH:
        ways = ["--set resident=true"] if "resident" in unused else []
        if found.decodes_rows:
            ways.append("more workers (--set workers=4)")
        yield f"Reading takes {share:.0%} of a step. Try {' or '.join([*ways, 'doing the work once, ahead'])}."
    if (share := timeline.copies_seconds / whole) > _SOME:
        yield f"Copies take {share:.0%} of a step. Send small types such as uint8, and convert them on the device."
    if (share := max(parts.get("communication", 0), timeline.collectives_seconds) / whole) > _MUCH:
        yield f"The ranks spend {share:.0%} of a step communicating. A larger batch has them do so less often."
    if (share := parts.get("optimizer", 0) / whole) > _SOME:
        ways = [f"--set {key}=true" for key in ("fused", "sparse") if key in unused]
        yield f"The optimizer takes {share:.0%} of a step. Try {' or '.join([*ways, 'a larger batch'])}."
    if "group_by_length" in unused:
        yield "The rows differ in length, so much of a batch is padding. Try --set group_by_length=true."
    if "channels_last" in unused and _operators_share(found, "conv") > _MUCH:
        yield "Convolutions are most of the work. Try --set channels_last=true."
    if "fused" in unused and not found.machine.gpus and _operators_share(found, "embedding", "bernoulli") > _SOME:
        yield "Embedding look-ups or dropout are a good part of the work. Try --set fused=true."
    yield from _on_the_hardware(found, unused)
    yield "`rampup scale` times such settings, and also finds recipes that need fewer steps."


def _on_the_hardware(found: StepProfile, unused: set[str]) -> Iterator[str]:
    used, halves = matmul_share(found), [each for each in ("bf16", "fp16") if each in found.machine.precisions]
    if used < _IDLE:
        keys = ("compile", "cuda_graphs") if found.machine.gpus else ("compile",)
        ways = [f"--set {key}=true" for key in keys if key in unused]
        peak = memory(found.measurement.peak_memory_bytes)
        yield (
            f"A step uses {used:.1%} of the matrix-multiply rate, so small operations set its pace. Try "
            f"{' or '.join(['a larger batch', *ways])}. It needs {peak} now."
        )
    if used > _BUSY and halves and found.recipe.precision in ("fp32", "tf32"):
        yield f"Matrix products set the pace, and this hardware has {halves[0]}. Try --precision {halves[0]}."


def _operators_share(found: StepProfile, *words: str) -> float:
    operators = found.timeline.operators
    chosen = sum(seconds for name, seconds in operators.items() if any(word in name for word in words))
    return chosen / (sum(operators.values()) or 1)
