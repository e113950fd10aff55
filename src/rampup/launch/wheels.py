"""Which of PyTorch's builds runs on this machine's driver and GPUs."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import NamedTuple

from rampup.launch.gpus import Gpu, driver_cuda, find_gpus


class Wheel(NamedTuple):
    cuda: tuple[int, int]
    least_driver: int  # as nvidia-smi numbers it. Any driver for the same major version of CUDA will do.
    oldest: tuple[int, int]  # of the compute capabilities that it has kernels for
    newest: tuple[int, int]

    @property
    def tag(self) -> str:
        return f"cu{self.cuda[0]}{self.cuda[1]}"

    def has_kernels_for(self, gpus: Sequence[Gpu]) -> bool:
        return all(self.oldest <= gpu.capability <= self.newest for gpu in gpus)


# From the table of releases in torch.cuda, as of torch 2.14. The first is what PyPI has.
_WHEELS = (Wheel((13, 0), 580, (7, 5), (12, 9)), Wheel((12, 6), 525, (5, 0), (9, 9)))


def wheel_advice(torch_cuda: str | None) -> str | None:
    """Says what to install, if torch's build for the CUDA version `torch_cuda` does not fit the GPUs."""
    gpus, driver = find_gpus(), driver_cuda()
    if not gpus or driver is None:
        return None
    major = int(torch_cuda.partition(".")[0]) if torch_cuda else None
    same = next((wheel for wheel in _WHEELS if ".".join(map(str, wheel.cuda)) == torch_cuda), None)
    oldest = min(gpus, key=lambda gpu: gpu.capability)
    card = f"{oldest.name} (compute capability {oldest.capability[0]}.{oldest.capability[1]})"
    if major is None:
        cause = f"This torch is a build for CPUs only, so it cannot use the {oldest.name}."
    elif major > driver[0]:
        cause = f"This torch is built for CUDA {torch_cuda}, and the driver supports up to {driver[0]}.{driver[1]}."
    elif same and not same.has_kernels_for(gpus):
        cause = f"This torch, built for CUDA {torch_cuda}, has no kernels for the {card}."
    else:
        return None
    return f"{cause} {_remedy(gpus, driver)}"


def _remedy(gpus: Sequence[Gpu], driver: tuple[int, int]) -> str:
    suited = [wheel for wheel in _WHEELS if wheel.has_kernels_for(gpus)]
    if not suited:
        return "No build of this release of torch has kernels for all of these GPUs."
    if wheel := next((wheel for wheel in suited if wheel.cuda[0] <= driver[0]), None):
        return f"Install the {wheel.tag} wheel: {_install(wheel)}"
    return f"Update the driver to {suited[-1].least_driver} or later, and then run: {_install(suited[-1])}"


def _install(wheel: Wheel) -> str:
    release = version("torch").partition("+")[0]
    return f"pip install torch=={release}+{wheel.tag} --index-url https://download.pytorch.org/whl/{wheel.tag}"
