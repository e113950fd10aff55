"""The loss scale of fp16."""

import math
from dataclasses import dataclass

_GROWTH_INTERVAL = 2000  # as in torch's GradScaler
_HOPELESS_OVERFLOWS = 32  # which take the first scale from 2**16 to 2**-16


@dataclass
class LossScale:
    """Keeps fp16 gradients in range: halves after an overflow, and doubles after a long time without one."""

    value: float = 2.0**16
    good_steps: int = 0
    overflows_in_a_row: int = 0

    def accepts(self, norm: float) -> bool:
        """Whether the gradients are finite. They are already summed, so all ranks reach the same answer."""
        if math.isfinite(norm):
            self.good_steps, self.overflows_in_a_row = self.good_steps + 1, 0
            if self.good_steps % _GROWTH_INTERVAL == 0:
                self.value *= 2
            return True
        self.value, self.good_steps, self.overflows_in_a_row = self.value / 2, 0, self.overflows_in_a_row + 1
        return False

    @property
    def hopeless(self) -> bool:
        return self.overflows_in_a_row >= _HOPELESS_OVERFLOWS
