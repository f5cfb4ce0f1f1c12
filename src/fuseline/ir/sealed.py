"""Weights whose values the compiler can reach only in ways that are noted, so that other weights can take their place.

There are three ways. `derive` makes new weights, and `ask` gives a plain answer: each is a `Step` that can be taken
again on other values. `opened` gives the array itself, and the code then holds for just those values. All three take
ordinary arrays too, and then note nothing.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeGuard, TypeVar

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from fuseline.ir.types import DType

Array: TypeAlias = "NDArray[Any]"
Contents: TypeAlias = "Array | Sealed"
R = TypeVar("R")
Answer = TypeVar("Answer", bound="float | str | DType | None")  # Its `repr` tells it from any other.

_FEW_ELEMENTS = 64
_LARGEST_OPERAND = 1 << 20  # Bytes of an ordinary array that a step may keep alive.


class Sealed:
    """It shows its type, which is the same for every weight that can take its place.

    Python and NumPy would compare and convert any object without complaint, so doing that opens it.
    """

    __slots__ = "_array", "dtype", "nbytes", "number", "recording", "shape", "size"

    def __init__(self, array: Array, recording: Recording) -> None:
        self._array, self.recording, self.number = array, recording, next(recording.numbers)
        self.dtype, self.shape, self.size, self.nbytes = array.dtype, array.shape, array.size, array.nbytes

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(opened(self), dtype) if copy else np.asarray(opened(self), dtype)

    def __bool__(self) -> bool:
        return bool(opened(self))

    def __eq__(self, other: object) -> Any:
        return opened(self) == opened(other)

    def __ne__(self, other: object) -> Any:
        return opened(self) != opened(other)


class Slot(NamedTuple):
    """Stands for the sealed weight of this number."""

    number: int


class Step(NamedTuple):
    """`results` are the numbers of what it derived, or None for a question. `outcome` is their types, or the answer."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    results: tuple[int, ...] | None
    outcome: str

    @property
    def inputs(self) -> list[int]:
        return [operand.number for operand in self.operands if type(operand) is Slot]


class Recording:
    """What one compilation did with sealed weights. It holds none of them, so each is freed as soon as ever."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.steps: list[Step] = []
        self.pinned: set[int] = set()  # No other values will do for these, or for what they were derived from.
        self.spelled: set[int] = set()
        self.placed: dict[Any, int] = {}


def is_array(x: object) -> TypeGuard[Contents]:
    return isinstance(x, (np.ndarray, Sealed))


def opened(x: Any) -> Any:
    """The array of a sealed weight. Anything else is given back as it is."""
    if type(x) is not Sealed:
        return x
    recording = x.recording
    if x.size > _FEW_ELEMENTS:
        recording.pinned.add(x.number)
    elif x.number not in recording.spelled:  # Other weights may well give the same few numbers.
        recording.spelled.add(x.number)
        ask(spelling, x)
    return x._array


def spelling(array: Array) -> str:
    return array.tobytes().hex()


def peeked(x: Any) -> Any:
    """As `opened`, but unnoted. It may only suggest what to `ask`, or choose among ways that hold for any values."""
    return x._array if type(x) is Sealed else x


def placed(x: Any, link: object) -> Any:
    """As `opened`, for a weight that only running kernels will read, through `link`."""
    if type(x) is Sealed:
        x.recording.placed[link] = x.number
    return peeked(x)


def ask(question: Callable[..., Answer], *operands: Any) -> Answer:
    """`question` is a function at the top of a module, which reads nothing but its arguments."""
    recording, answer = _call(question, operands)
    if recording:
        recording.steps.append(Step(question, _slots(operands), None, repr(answer)))
    return answer


def derive(function: Callable[..., Sequence[Array]], *operands: Any) -> Sequence[Contents]:
    """As `ask`. Only the number and the types of the results may decide anything."""
    recording, arrays = _call(function, operands)
    if recording is None:
        return arrays
    results = [Sealed(array, recording) for array in arrays]
    recording.steps.append(Step(function, _slots(operands), tuple([x.number for x in results]), types_of(arrays)))
    return results


def types_of(arrays: Sequence[Array]) -> str:
    return repr([(array.dtype.num, array.shape) for array in arrays])


def _call(function: Callable[..., R], operands: Sequence[Any]) -> tuple[Recording | None, R]:
    recordings = [x.recording for x in operands if type(x) is Sealed]
    if not recordings or any(type(x) is np.ndarray and x.nbytes > _LARGEST_OPERAND for x in operands):
        return None, function(*map(opened, operands))
    try:
        return recordings[0], function(*map(peeked, operands))
    except Exception:  # An error, too, tells something of the values.
        recordings[0].pinned.update(x.number for x in operands if type(x) is Sealed)
        raise


def _slots(operands: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([Slot(x.number) if type(x) is Sealed else x for x in operands])
