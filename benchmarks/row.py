"""A row of the speed table: one problem, our implementations of it, and its peers."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import measure
from measure import Contender, TorchCall

import jax_cudnn as jc

PEER_TOLERANCE = 5e-2  # It shows that a peer computes the same function; how precisely is its own affair.


@dataclasses.dataclass
class Ours:
    """Our call, and the other implementations that take it."""

    runs: str  # The implementation that the call gets.
    call: Contender
    xla: list[Contender]  # These count as peers.
    native: list[Contender]  # These are only shown.


def ours(
    make: Callable[[str | None], Callable[..., Any]],
    *args: Any,
    short: bool,
    scans: bool = False,
    native: Sequence[str] = ("fused", "cudnn"),
) -> Ours:
    """The default call `make(None)(*args)`, beside `"xla"`, which `scans` or not, and the `native` ones."""
    runs = jc.explain(make(None), *args)[0].split()[1]
    others = [name for name in native if name != runs and _takes(make(name), *args)]
    xla = [measure.in_jax("xla", make("xla"), *args, short=short and not scans)]
    return Ours(
        runs,
        measure.in_jax("ours", make(None), *args, short=short),
        xla + ([measure.in_jax("xla", make("xla"), *args, unroll=True)] if scans else []),
        [measure.in_jax(name, make(name), *args, short=short) for name in others],
    )


def _takes(fn: Callable[..., Any], *args: Any) -> bool:
    try:
        jc.explain(fn, *args)
    except NotImplementedError:
        return False
    return True


class Cost(NamedTuple):
    """A figure other than a call's time, and the most that it should be."""

    value: float
    limit: float | None = None


def memory_ratio(figures: dict[str, Any], limit: float) -> dict[str, Cost]:
    """Our peak over PyTorch's least, where that is a peer."""
    return {"Memory ratio": Cost(figures["MB"] / figures["PyTorch MB"], limit)} if figures["PyTorch MB"] else {}


@dataclasses.dataclass
class Row:
    """A problem that is ready to be measured.

    Attributes:
      about: The problem, in a few words.
      target: The ratio to reach, if any.
      expected: Computes the right results.
      tolerance: The most that `error` may be for any implementation of ours.
      uncaptured: PyTorch's calls that no CUDA graph can hold. Their kernels' times are shown too.
      floor: Computes the least time that the problem can take, in ms.
      costs: Computes further columns, given the row's other figures.
    """

    about: str
    target: float | None
    ours: Ours
    peers: list[Contender]
    expected: Callable[[], Any]
    tolerance: float
    error: Callable[[Any, Any], float] = measure.relative_error
    uncaptured: Sequence[Callable[[], TorchCall]] = ()
    floor: Callable[[], float] | None = None
    costs: Callable[[dict[str, Any]], dict[str, Cost]] = lambda figures: {}

    def without_peers(self) -> "Row":
        """Our call alone."""
        alone = Ours(self.ours.runs, self.ours.call, [], [])
        return dataclasses.replace(self, ours=alone, peers=[], uncaptured=(), floor=None)

    def prepare(self) -> None:
        measure.prepare([self.ours.call, *self.ours.xla, *self.ours.native, *self.peers])

    def measure(self) -> dict[str, Any]:
        """The row's figures. `wrong` names each contender whose results are not the expected ones."""
        measure.wait_for_compiler()
        expected, wrong = self.expected(), []
        measure.torch.cuda.empty_cache()
        first = self.ours.call()

        def check(done: measure.Measurement, tolerance: float) -> measure.Measurement:
            if done.results is not None and not (error := self.error(done.results, expected)) <= tolerance:
                wrong.append(f"{' and '.join(done.times)}: error {error:.1e}, above {tolerance:.1e}")
            return done._replace(results=None)

        ms = check(first, self.tolerance).times["ours"]
        native = [check(contender(), self.tolerance) for contender in self.ours.native]
        peers = [check(contender(), PEER_TOLERANCE) for contender in self.peers]
        peers += [check(contender(), self.tolerance) for contender in self.ours.xla]
        figures = {"about": self.about, "runs": self.ours.runs, "ms": ms, "MB": first.megabytes, "wrong": wrong}
        if not peers:
            return figures
        fastest = min(peers, key=lambda done: min(done.times.values()))
        figures |= {
            "ratio": min(fastest.times.values()) / ms,
            "target": self.target,
            "peers": _least(peers),
            "shown": _least(native) | ({"floor": self.floor()} if self.floor else {}),
            "peer MB": fastest.megabytes,
            "PyTorch MB": min((d.megabytes for d in peers if "PyTorch eager" in d.times and d.megabytes), default=None),
        }
        return figures | {"costs": self.costs(figures)}


def _least(measurements: list[measure.Measurement]) -> dict[str, float]:
    """Each column's least time, over the types and layouts that were tried."""
    labels = dict.fromkeys(label for done in measurements for label in done.times)
    return {label: min(done.times[label] for done in measurements if label in done.times) for label in labels}
