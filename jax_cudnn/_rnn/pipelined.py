"""Plans kernels/pipelined.cuh, whose warpgroups serve 64 rows each."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jax_cudnn import _cuda as cuda
from jax_cudnn._cuda import ceil_div, round_up, team
from jax_cudnn._cuda.hopper import LINE_BYTES, SWIZZLE_BYTES, WARPGROUP_THREADS
from jax_cudnn._cuda.team import COUNTER_BYTES
from jax_cudnn._rnn.sweep import ALIGNMENT, BYTES_PER_MICROSECOND, Arrays, Origins, Sweep, Written, resources

_ROWS = 64  # Of one wgmma.
_STAGE_BYTES = _ROWS * LINE_BYTES + 16  # With its two barriers.
_FEWEST_STAGES, _MOST_STAGES = 3, 8
# In microseconds.
_SET_UP, _SHORTEST_STEP, _PER_LINE, _PER_LINE_COLUMN = 15, 2.2, 0.134, 0.0011
_PER_UNIT, _PER_UNIT_BYTE, _PER_ACCESS = 0.022, 0.002, 0.065


class Pipeline(NamedTuple):
    """As in kernels/pipelined.cuh."""

    units: int
    warpgroups: int
    stages: int
    features: int


@dataclasses.dataclass(frozen=True)
class Plan:
    """A sweep's launch."""

    sweep: Sweep
    pipeline: Pipeline
    gpu: cuda.Gpu

    @property
    def blocks(self) -> int:
        return ceil_div(self.sweep.hidden, self.pipeline.units)

    @property
    def teams(self) -> int:
        return self.sweep.weight_sets * ceil_div(self.sweep.batch, _ROWS * self.pipeline.warpgroups)

    @property
    def depth(self) -> int:
        """A row's factors."""
        return self.sweep.hidden * self.sweep.factors(self.sweep.gates)

    @property
    def columns(self) -> int:
        return self.pipeline.units * self.sweep.sums(self.sweep.gates)

    def lines(self, elements: int) -> int:
        return ceil_div(elements * self.sweep.element_bytes, LINE_BYTES)

    @property
    def shared_bytes(self) -> int:
        weights = (self.lines(self.depth) + self.lines(self.pipeline.features)) * self.columns * LINE_BYTES
        return SWIZZLE_BYTES + weights + self.pipeline.warpgroups * self.pipeline.stages * _STAGE_BYTES

    @property
    def grid(self) -> cuda.Grid:
        threads = WARPGROUP_THREADS * (self.pipeline.warpgroups + 1)
        resident = self.gpu.multiprocessors // self.blocks
        return team.grid("Grid", self.blocks, self.teams, resident, self.shared_bytes, threads)

    @property
    def vector(self) -> int:
        """How many neighbouring units a thread moves at once."""
        return math.gcd(self.pipeline.units // 4, 16 // self.sweep.element_bytes)

    @property
    def kernel(self) -> str:
        pipeline = cuda.struct("rnn::Pipeline", **self.pipeline._asdict())
        shape = f"{self.sweep.units_type(self.vector, self.sweep.gates)}, {pipeline}"
        sent = self.pipeline.warpgroups * _ROWS * self.depth * self.sweep.element_bytes
        return f"rnn::PipelinedSweep<rnn::Pipelined<{shape}>, {resources(self.grid, factor_bytes=sent)}>"

    @property
    def microseconds(self) -> float:
        """Less the time of x's product in XLA, if that is spared."""
        sweep, pipeline, steps = self.sweep, self.pipeline, self.sweep.problem.steps
        lines, parts = self.lines(self.depth), sweep.results + sweep.inputs * (not pipeline.features)
        products = _PER_LINE_COLUMN * self.columns * (lines + self.lines(pipeline.features))
        moves = parts * pipeline.units * (_PER_UNIT_BYTE * sweep.element_bytes + _PER_ACCESS / 4 / self.vector)
        step = _PER_LINE * lines + _PER_UNIT * pipeline.units + pipeline.warpgroups * (products + moves)
        rows, shares = sweep.batch * steps, sweep.gates * sweep.hidden
        written = sweep.weight_sets * rows * shares * sweep.element_bytes
        spared = max(
            sweep.xla_microseconds(rows, shares * pipeline.features, self.gpu),
            bool(pipeline.features) * written / BYTES_PER_MICROSECOND / self.gpu.multiprocessors,
        )
        return ceil_div(self.teams, self.grid.wave) * (_SET_UP + steps * max(step, _SHORTEST_STEP)) - spared

    def launch(self, arrays: Arrays, origins: Origins) -> Written:
        sweep, warpgroups, dtype = self.sweep, self.grid.wave * self.pipeline.warpgroups, self.sweep.problem.dtype
        outbox, line = cuda.Output((warpgroups * 2, _ROWS, self.depth), dtype), LINE_BYTES // sweep.element_bytes
        factors = cuda.TensorMap(outbox, outbox.shape[::-1], (line, _ROWS, 1))
        operands: dict[str, object] = {"factors": factors, "x": factors, "w_ih": None, "outbox": outbox}
        if features := self.pipeline.features:
            shape = features, sweep.problem.steps, sweep.groups * sweep.batch
            operands["x"] = cuda.TensorMap(cuda.pad(origins.x, {-1: features}), shape, (line, 1, _ROWS))
            operands["w_ih"] = cuda.pad(origins.weights.w_ih, {-1: features})
            arrays = arrays._replace(input=None)
            if isinstance(arrays.slopes, cuda.Output):  # There is no input whose memory they could take over.
                arrays = arrays._replace(slopes=dataclasses.replace(arrays.slopes, over=None))
        counters = cuda.Output((warpgroups, COUNTER_BYTES), np.uint8, zeroed=True)
        operands |= {"counters": counters, "first_team": cuda.WAVE_START}
        return sweep.launch("pipelined.cuh", self.kernel, self.grid, arrays, operands)


def plans(sweep: Sweep, gpu: cuda.Gpu) -> Iterator[Plan]:
    """All that fit the GPU, each with as long a ring as there is room for."""
    if gpu.capability != (9, 0) or sweep.is_split:
        return
    may_take_x = not sweep.backward and sweep.problem.projection is None
    features = (0, round_up(sweep.features, ALIGNMENT))[: 1 + may_take_x]
    is_crowded = sweep.element_bytes == 4 and sweep.problem.cell.is_gated  # Its inputs take many registers.
    for units, warpgroups, each in itertools.product((16, 24) if is_crowded else (16, 24, 32), (1, 2), features):
        plan = Plan(sweep, Pipeline(units, warpgroups, stages=0, features=each), gpu)
        stages = min(_MOST_STAGES, (gpu.shared_bytes_per_block - plan.shared_bytes) // (warpgroups * _STAGE_BYTES))
        if stages >= _FEWEST_STAGES and plan.blocks <= gpu.multiprocessors:
            yield Plan(sweep, plan.pipeline._replace(stages=stages), gpu)
