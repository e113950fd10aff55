"""Python numbers from `.item()` that remember their tensor, so that `right.sum().item() / len(y)` can be followed.

Arithmetic on one is repeated on the tensor, where the watch sees it. Anything else gives a plain number.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor


def _repeated(operation: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: "Followed", other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        pair = (other, self) if reflected else (self, other)
        number = operation(*(each.plain if isinstance(each, Followed) else each for each in pair))
        return followed(number, operation(*(each.tensor if isinstance(each, Followed) else each for each in pair)))

    return method


class Followed:
    plain: int | float
    tensor: Tensor

    __add__, __radd__ = _repeated(operator.add), _repeated(operator.add, reflected=True)
    __sub__, __rsub__ = _repeated(operator.sub), _repeated(operator.sub, reflected=True)
    __mul__, __rmul__ = _repeated(operator.mul), _repeated(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _repeated(operator.truediv), _repeated(operator.truediv, reflected=True)

    def __neg__(self) -> Any:
        return followed(-self.plain, -self.tensor)

    def __float__(self) -> float:
        return float(self.tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a checkpoint holds the plain number."""
        return type(self.plain), (self.plain,)


class _Float(Followed, float):
    pass


class _Int(Followed, int):
    pass


def followed(number: int | float, tensor: Tensor) -> Followed:
    result = _Int(number) if isinstance(number, int) else _Float(number)
    result.plain, result.tensor = number, tensor
    return result
