"""Picks the team that runs a program, and estimates its time."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_cudnn import _cuda as cuda
from jax_cudnn._cuda import ceil_div
from jax_cudnn._cuda.team import BARRIER_BYTES, FRAGMENT_REGISTERS, THREADS, TILE_ROWS, Link
from jax_cudnn._scan import stages
from jax_cudnn._scan.jaxprs import Unfusable
from jax_cudnn._scan.program import Product, Program, Reduce, Stream
from jax_cudnn._scan.stages import Multiplication, Reduction, Stage, Team

MAX_STEPS, MAX_ROWS = 2**24, 2**30
_WEIGHT_REGISTERS = 160  # Of a thread's 255.
_STREAMING_REGISTERS = 32  # Of those, for the weights that are on their way from shared memory.
_MOST_TERMS = 256  # That one unit combines after a message.
# In microseconds. They follow the hand-written recurrent kernels' steps on an H100, and only rank plans.
_LATENCY: dict[Link, float] = {"None": 0, "Block": 0.15, "Cluster": 0.4, "Grid": 2}
_PER_NODE, _PER_REGISTER, _PER_MESSAGE_BYTE, _PER_WAVE = 0.003, 0.001, 1.5e-5, 5
_PER_SHARED_WEIGHT_BYTE, _SPLIT_COST = 4.2e-6, 8


class Sizes(NamedTuple):
    """Of one launch. They pick the team, but are not compiled into the kernel."""

    groups: int
    batch: int  # The rows of each group.
    steps: int


TYPICAL = Sizes(groups=1, batch=8, steps=100)  # Layouts are compared on these alone, so that all sizes share a program.


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """`ahead` is how many steps' inputs are in flight."""

    program: Program
    team: Team
    stages: Sequence[Stage]
    ahead: int
    gpu: cuda.Gpu

    @property
    def ring_bytes(self) -> int:
        return self.ahead * max(1, len(self.program.of_kind(Stream))) * self.team.units * self.team.rows * 4

    @functools.cached_property
    def shared_bytes(self) -> int:
        return self.ring_bytes + sum(stage.shared_bytes for stage in self.stages)

    @property
    def registers(self) -> int:
        return sum(stage.registers for stage in self.stages)

    @property
    def products(self) -> list[Multiplication]:
        return [stage for stage in self.stages if isinstance(stage, Multiplication)]

    @property
    def has_weights_in_shared(self) -> bool:
        return any(stage.held < stage.fragments for stage in self.products)

    def obstacle(self) -> str | None:
        """Why it does not fit the GPU, or None."""
        is_full = self.shared_bytes + BARRIER_BYTES * len(self.stages) > self.gpu.shared_bytes_per_block
        is_heavy = self.registers > _WEIGHT_REGISTERS or (is_full and self.has_weights_in_shared)
        if is_heavy or (self.team.link == "Grid" and not self.resident_teams):
            return f"its weights or its {self.team.width} units do not fit on this GPU's multiprocessors"
        if is_full:
            return f"it needs more than this GPU's {self.gpu.shared_bytes_per_block} bytes of shared memory"
        reductions = [stage for stage in self.stages if isinstance(stage, Reduction)]
        if any(len(stage.terms(node)) > _MOST_TERMS for stage in reductions for node in stage.nodes):
            return f"a unit would gather more than {_MOST_TERMS} terms for one sum or maximum"
        return None

    @property
    def resident_teams(self) -> int:
        """How many the GPU is sure to hold at once."""
        return self.gpu.multiprocessors // self.team.blocks

    def teams(self, sizes: Sizes) -> int:
        return sizes.groups * ceil_div(sizes.batch, self.team.rows)

    def microseconds(self, sizes: Sizes) -> float:
        """Leaves out the time in which memory delivers the inputs."""
        is_serial = self.team.link == "Grid"  # Through global memory, a level's messages do not overlap.
        messages = len(self.stages) if is_serial else len({stage.level for stage in self.stages})
        step = _LATENCY[self.team.link] * messages + _PER_NODE * len(self.program.nodes)
        step += sum(map(_tile_microseconds, self.products)) * self.team.rows / TILE_ROWS
        step += _PER_MESSAGE_BYTE * self.team.blocks * sum(stage.part_bytes for stage in self.stages)
        teams = self.teams(sizes)
        waves = teams * self.team.blocks / self.gpu.multiprocessors
        if self.team.link in ("Cluster", "Grid"):  # Such a team is resident as a whole.
            waves = ceil_div(teams, self.resident_teams)
        return max(waves, 1) * (_PER_WAVE + sizes.steps * step)


def best(program: Program, sizes: Sizes, gpu: cuda.Gpu) -> Plan:
    """Raises `Unfusable` if no team can run the program."""
    plans = [_with_deepest_prefetch(program, team, gpu) for team in _teams(program, gpu)]
    if not (fitting := [plan for plan in plans if not plan.obstacle()]):
        raise Unfusable(min(plans, key=lambda plan: (plan.team.units, plan.team.rows)).obstacle())
    # The fewer blocks, the quicker their messages, unless that puts weights in shared memory.
    widest = max((plan.team.units for plan in fitting if not plan.has_weights_in_shared), default=0)
    return min((plan for plan in fitting if plan.team.units >= widest), key=lambda plan: plan.microseconds(sizes))


def _tile_microseconds(stage: Multiplication) -> float:
    registers = stage.registers + stage.rounds * (stage.fragments - stage.held) * FRAGMENT_REGISTERS
    from_shared = _PER_SHARED_WEIGHT_BYTE * stage.weight_bytes * (stage.held < stage.fragments)
    return _PER_REGISTER * registers * (_SPLIT_COST if stage.is_split else 1) + from_shared


def _teams(program: Program, gpu: cuda.Gpu) -> Iterator[Team]:
    covering = 1 << (program.width - 1).bit_length()
    if program.of_kind(Product):
        sizes = [units for units in (32, 16, 8) if units <= max(covering, 8)]
        shapes = [(units, rows) for units in sizes for rows in (8, 16, 32) if units * rows <= THREADS]
    else:
        shapes = [(min(covering, THREADS), THREADS // min(covering, THREADS))]
    for units, rows in shapes:
        blocks = ceil_div(program.width, units)
        link: Link = "Block" if blocks == 1 else "Cluster" if blocks <= gpu.largest_cluster else "Grid"
        yield Team(program.width, units, rows, link if program.of_kind(Reduce, Product) else "None")


def _with_deepest_prefetch(program: Program, team: Team, gpu: cuda.Gpu) -> Plan:
    """The shorter a step, the more of them it takes to cover the memory's latency."""
    found = _within_registers(stages.of(program, team))
    plans = [Plan(program, team, found, ahead, gpu) for ahead in ((4, 2, 1) if found else (16, 8, 4, 2, 1))]
    room = gpu.shared_bytes_per_block // (1 if found else 4) - BARRIER_BYTES * len(found)
    return next((plan for plan in plans if plan.shared_bytes <= room), plans[-1])


def _within_registers(found: list[Stage]) -> list[Stage]:
    """If the weights are too many, moves the same share of each product's to shared memory."""
    if (wanted := sum(stage.registers for stage in found)) <= _WEIGHT_REGISTERS:
        return found
    share = (_WEIGHT_REGISTERS - _STREAMING_REGISTERS) / wanted
    return [dataclasses.replace(s, in_registers=share) if isinstance(s, Multiplication) else s for s in found]
