"""What the estimates of all ways to run a pass share. They count cycles, and are fitted to 169 layers on an H200."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from jax_cudnn import _cuda as cuda
from jax_cudnn._conv.layouts import Pass
from jax_cudnn._conv.problem import Problem

Numbers: TypeAlias = Any  # A number or truth value, or an array of them that stands for many tilings.
Option = TypeVar("Option")
_UNNOTICED_CYCLES = 900  # Half a microsecond.


class Way(NamedTuple):
    """One way to run a pass.

    Attributes:
      name: Of the kernel or library that does the work.
      cycles: Its estimate, less `copying`.
      copy: The copy of `x` that it reads, if any. XLA makes that once, even if both gradients read it.
      copying: The cycles of that copy.
    """

    name: str
    run: Pass
    cycles: float
    copy: str | None = None
    copying: float = 0

    @property
    def total(self) -> float:
        return self.cycles + self.copying


def with_transposes(way: Way, problem: Problem) -> Way:
    """For a way that needs the other layout."""
    others = moving(2 * problem.y_bytes) + moving(2 * problem.kernel_bytes)
    return way._replace(cycles=way.cycles + others, copy="transposed", copying=moving(2 * problem.x_bytes))


def with_own_order(way: Way, problem: Problem) -> Way:
    """For a way that needs channels last, and the kernel's axes in an order of its own."""
    if problem.channels_first:
        return with_transposes(way, problem)
    return way._replace(cycles=way.cycles + moving(2 * problem.kernel_bytes))


def quickest(options: Sequence[Option], cycles: Callable[[Option], float]) -> Option:
    """Or an earlier one that is about as quick. Small problems then share kernels, and a new size compiles less."""
    least = min(map(cycles, options))
    return next(option for option in options if cycles(option) <= least + _UNNOTICED_CYCLES)


def overlapped(*cycles: Numbers, power: int = 2) -> Numbers:
    """The longest of times that overlap, but not perfectly."""
    return sum((each * 1.0) ** power for each in cycles) ** (1 / power)


def moving(size: Numbers) -> Numbers:
    """A kernel of XLA's that reads and writes so many bytes in all."""
    return 3500 + 0.0005 * size


def slowness(gpu: cuda.Gpu) -> float:
    """Of a multiprocessor's tensor cores beside an H100's, going by the data sheets."""
    return {(9, 0): 1, (10, 0): 1, (8, 0): 2}.get(gpu.capability, 4)
