"""The file that `rampup bench --init` writes."""

from rampup.launch.gpus import find_gpus
from rampup.world import usable_cores

_TEXT = """\
# `rampup bench {name}` runs this. Without data, the workloads are timed on synthetic rows.
systems:
  this-machine:  # {hardware}
    devices-ids: {ids}
    compute-capabilities: {{FP32: true, TF32: {tf32}, AMP: true}}

benchmarks:
  ncf:
    workload: ncf
    recipe: fast
    seconds: 5
    params:
      batch-size: [4096, 65536]
      devices: {counts}
  mnist:
    workload: mnist
    seconds: 5
    scaling: weak  # The batch is for each device.
    params:
      batch-size: [256]
      devices: {counts}
"""


def starter_file(name: str) -> str:
    gpus = find_gpus()
    count = len(gpus) or min(4, usable_cores())
    return _TEXT.format(
        name=name,
        hardware=f"{count} x {gpus[0].name}" if gpus else "There is no GPU, so the ids are CPU cores.",
        ids=list(range(count)),
        tf32=str(bool(gpus) and gpus[0].generation >= 8).lower(),
        counts=sorted({count, *(2**power for power in range(count.bit_length()))}),
    )
