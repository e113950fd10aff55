"""How a trainer's accumulated batches make up a step."""

import math
from dataclasses import dataclass

from rampup.workload import Moment


@dataclass(frozen=True)
class Accumulation:
    loaders_batch: int
    parts: int  # of a full step
    rows: int  # of an epoch

    def parts_at(self, moment: Moment) -> int:
        """An epoch's last step may have fewer. At another batch size than the prototype's, all count as full."""
        size = moment.recipe.batch_size
        if size != self.loaders_batch * self.parts:
            return self.parts
        return math.ceil(min(size, self.rows - moment.batch * size) / self.loaders_batch)
