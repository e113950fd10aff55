"""`torch.compile`; CUDA graphs, which replay a step's kernels without Python; and JAX's programs, kept on disk."""

from rampup.recipe import Recipe
from rampup.runs.results import Description
from rampup.techniques.technique import Settings, Technique


def _compile_options(workload: Description, prototype: Recipe) -> list[Settings]:
    return [{"compile": True}] if "compile" in workload.tunable else []


def _graph_options(workload: Description, prototype: Recipe) -> list[Settings]:
    return [{"cuda_graphs": True}] if "cuda_graphs" in workload.tunable and workload.machine.gpus else []


def _cache_options(workload: Description, prototype: Recipe) -> list[Settings]:
    return [{"compile_cache": True}] if "compile_cache" in workload.tunable else []


compile_cache = Technique(
    title="Compiled programs kept on disk",
    keys=("compile_cache",),
    keeps_mathematics=True,
    order=85,
    speed_options=_cache_options,
    never_slower=True,
    compiles_each_shape=True,
)
# The start-up times are guesses, which hold until a probe has measured them.
torch_compile = Technique(
    title="Compilation",
    keys=("compile",),
    keeps_mathematics=True,
    order=80,
    speed_options=_compile_options,
    startup_seconds=30,
    compiles_each_shape=True,
)
cuda_graphs = Technique(
    title="CUDA graphs",
    keys=("cuda_graphs",),
    keeps_mathematics=True,
    order=90,
    speed_options=_graph_options,
    startup_seconds=5,
    compiles_each_shape=True,
)
