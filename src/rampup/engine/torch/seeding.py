"""Seeding torch's generators anew for each step, so that a resume needs none of their state."""

from collections.abc import Sequence

import torch

from rampup.loader.randomness import key


class Seeder:
    """Each of a rank's devices gets draws of its own."""

    def __init__(self, devices: Sequence[torch.device], rank: int) -> None:
        self._rank = rank
        # Seeding a GPU's own generator has cuDNN build the dropout state of recurrent layers anew, which is slow.
        # These share its seed and offset, and leave that state alone.
        gpus = [device for device in devices if device.type == "cuda"]
        self._of_gpus = [torch.cuda.default_generators[gpu.index].graphsafe_get_state() for gpu in gpus]
        for gpu in gpus:  # That state is built once, and must differ between the ranks too.
            own = torch.cuda.default_generators[gpu.index]
            own.manual_seed(key(own.initial_seed(), rank, gpu.index))

    def seed(self, *purpose: int | str) -> None:
        seed = key(*purpose, self._rank)
        torch.default_generator.manual_seed(seed)
        for replica, generator in enumerate(self._of_gpus):
            generator.manual_seed(key(seed, replica) if replica else seed)
