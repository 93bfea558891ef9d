"""Writes a plan as CUDA. Every name in it is made here, so none of the user's can get in."""

import functools
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np

from jax_cudnn._cuda import ctype, struct
from jax_cudnn._scan import pointwise
from jax_cudnn._scan.plan import Plan
from jax_cudnn._scan.program import Carried, Constant, Fixed, Load, Node, Operands, Pointwise, Reduce, Store, Stream
from jax_cudnn._scan.stages import GatherProduct, Multiplication, Reduction, Stage
from jax_cudnn._scan.units import Units

HEADER, KERNEL = "_scan/kernels/stages.cuh", "scan::Sweep<scan::Program>"
T = TypeVar("T")


class StageArrays(NamedTuple, Generic[T]):
    counters: T
    messages: T
    weights: Sequence[T]


class Arrays(NamedTuple, Generic[T]):
    """All that a kernel reads and writes. It takes their addresses as one list."""

    inits: Sequence[T]
    fixed: Sequence[T]
    streams: Sequence[T]
    stored: Sequence[T]
    finals: Sequence[T]
    stages: Sequence[StageArrays[T]]

    def leaves(self) -> list[T]:
        return jax.tree.leaves(self, is_leaf=lambda a: a is None)

    def names(self) -> "Arrays[str]":
        """As the kernel spells each."""
        leaves, structure = jax.tree.flatten(self, is_leaf=lambda a: a is None)
        return jax.tree.unflatten(structure, [f"arrays[{number}]" for number in range(len(leaves))])


def write(plan: Plan, arrays: Arrays[str], operands: Operands) -> str:
    """The definition of `scan::Program`. Of the operands, it reads only the size of a row."""
    return _Writer(plan, arrays, operands).text()


def _stored(dtype: np.dtype) -> str:
    """The type of a value in memory."""
    return pointwise.CTYPES[dtype.name]


def _held(dtype: np.dtype) -> str:
    """Its type in a register."""
    return _stored(pointwise.wide(dtype))


def _literal(value: np.ndarray) -> str:
    if value.dtype.kind == "f":
        return f"__uint_as_float({int(value.view(np.uint32)):#x}u)"
    return f"{_stored(value.dtype)}({int(value)}l)"


class _Writer:
    """A step runs level by level. While a level's messages travel, it loads, and makes the level before's outputs.

    So the last level's outputs are made in the next step, from values that are kept as `last_*`.
    """

    def __init__(self, plan: Plan, arrays: Arrays[str], operands: Operands) -> None:
        self.plan, self.program, self.arrays, self.operands = plan, plan.program, arrays, operands
        self.units = Units(plan.team.blocks * plan.team.units)
        self.names = {node: f"v{number}" for number, node in enumerate(self.program.nodes)}
        self.stages = {stage: f"stage{number}" for number, stage in enumerate(plan.stages)}
        self.streams = self.program.of_kind(Stream)
        stores, outputs = enumerate(self.program.stores), self.program.outputs
        self.totals = {number: store for number, store in stores if outputs[store.array].is_total}
        self.levels = max(node.level for node in self.program.nodes)

    def text(self) -> str:
        team, plan = self.plan.team, self.plan
        body = [*self._before(), "for (int n = 0; n < sizes.steps; ++n) {", *self._step(), "}", *self._after()]
        lines = [
            '#include "_scan/kernels/pointwise.cuh"',
            "namespace jax_cudnn::scan {",
            *self.units.tables,
            "struct Program {",
            f"using S = Shape<{team.width}, {team.units}, {team.rows}, Link::k{team.link}>;",
            *(f"using Stage{number} = {_type(stage, number)};" for number, stage in enumerate(plan.stages)),
            "struct Memory {",
            *(f"Stage{number}::Memory {name};" for number, name in enumerate(self.stages.values())),
            f"Ring<S, {plan.ahead}, {max(1, len(self.streams))}> ring;",
            "};",
            f"static_assert(sizeof(Memory) == {plan.shared_bytes});",
            f"static constexpr int kArrays = {len(self.arrays.leaves())};",
            "__device__ static void Run(const Sizes& sizes, void* const (&arrays)[kArrays], Memory& memory) {",
            "const WorkItem<S> item(sizes);",
            *self.units.declarations,
            *body,
            "}};}",
        ]
        return "\n".join(lines)

    def _before(self) -> Iterator[str]:
        yield "auto fetch = [&](int n) { if (n < sizes.steps) {"
        for number, node in enumerate(self.streams):
            array, index = self._array(node), self._element(node, "item.Line(n)")
            yield f"memory.ring.Fetch<{_stored(node.dtype)}>(item, n, {number}, {array}, {index});"
        yield "} memory.ring.Commit(); };"
        yield f"for (int n = 0; n < {self.plan.ahead}; ++n) fetch(n);"
        yield from map(self._constant, self.program.of_kind(Constant))
        yield from map(self._load, self.program.of_kind(Carried, Fixed))
        for number, (name, arrays) in enumerate(zip(self.stages.values(), self.arrays.stages, strict=True)):
            arguments = [f"memory.{name}", f"Mailboxes({arrays.counters}, {arrays.messages})"]
            arguments += ["item", *arrays.weights] if arrays.weights else []
            yield f"const Stage{number} {name}({', '.join(arguments)});"
        yield "memory.ring.Await();"
        for node in self._streams_first_read_at(0):
            yield f"{_held(node.dtype)} next_{self.names[node]} = {self._read(node, '0')};"
        yield from (f"{_held(node.dtype)} last_{self.names[node]}{{}};" for node in self._kept)
        yield from (f"float total{number} = 0;" for number in self.totals)

    def _constant(self, node: Constant) -> str:
        return self._define(node, self.units.flag(node.value) if node.value.ndim else _literal(node.value))

    def _load(self, node: Load) -> str:
        load = f"Load<{_stored(node.dtype)}>({self._array(node)}, {self._element(node, 'item.row')})"
        return f"{_held(node.dtype)} {self.names[node]} = {load};"

    def _step(self) -> Iterator[str]:
        yield from (self._define(node, f"next_{self.names[node]}") for node in self._streams_first_read_at(0))
        yield from self._pointwise(0)
        for level in range(1, self.levels + 1):
            stages = [stage for stage in self.stages if stage.level == level]
            for stage in stages:
                yield from self._put(stage)
                yield f"{self.stages[stage]}.Send(n);"
            if level == 1:
                yield from ["if (n > 0) {", *self._last_outputs("n - 1"), "}"]
            yield from (self._define(node, self._read(node, "n")) for node in self._streams_first_read_at(level))
            yield from self._outputs(level - 1, "n")
            yield from self._refill() if level == self.levels else ()
            for stage in stages:
                yield f"{self.stages[stage]}.Receive(n);"
                yield from self._get(stage)
            yield from self._pointwise(level)
        if not self.levels:
            yield from [*self._outputs(0, "n"), *self._refill()]
        yield from (f"last_{self.names[node]} = {self.names[node]};" for node in self._kept)
        for old, new in self.program.updates.items():
            yield f"const {_held(old.dtype)} new_{self.names[old]} = {_stored(old.dtype)}({self.names[new]});"
        yield from (f"{self.names[old]} = new_{self.names[old]};" for old in self.program.updates)

    def _after(self) -> Iterator[str]:
        yield from ["{", *self._last_outputs("sizes.steps - 1"), "}"] if self.levels else ()
        yield "if (item.is_real_row) {"
        yield from (self._output(store, "item.row", f"total{number}") for number, store in self.totals.items())
        for node in self.program.updates:
            array, index = self.arrays.finals[node.array], self._element(node, "item.row")
            yield self._store(node.index, node.dtype, array, index, self.names[node])
        yield "}"

    @functools.cached_property
    def _kept(self) -> list[Node]:
        """The changing values from which the last level's outputs are made."""
        stored = [store.node for store in self.program.stores if store.node.level == self.levels > 0]
        made = [node for node in self.program.for_outputs_only if node.level == self.levels > 0]
        read = [*stored, *(operand for node in made for operand in node.operands)]
        return [node for node in dict.fromkeys(read) if node not in made and not isinstance(node, Constant | Fixed)]

    def _streams_first_read_at(self, level: int) -> list[Stream]:
        return [node for node in self.streams if self._first_reads[node] == level]

    @functools.cached_property
    def _first_reads(self) -> dict[Node, int]:
        """The level by whose end each node is needed. A stage needs its operands earlier, and an output later."""
        first = dict.fromkeys(self.program.nodes, self.levels) | {store.node: 0 for store in self.program.stores}
        for node in self.program.nodes:
            level = node.level + (node in self.program.for_outputs_only) - (not isinstance(node, Pointwise))
            for operand in node.operands:
                first[operand] = min(first[operand], level)
        return first

    def _refill(self) -> Iterator[str]:
        yield f"fetch(n + {self.plan.ahead}); memory.ring.Await();"
        yield from (f"next_{self.names[n]} = {self._read(n, 'n + 1')};" for n in self._streams_first_read_at(0))

    def _pointwise(self, level: int, for_outputs: bool = False) -> Iterator[str]:
        for node in self.program.of_kind(Pointwise):
            if node.level == level and (node in self.program.for_outputs_only) == for_outputs:
                option = _stored(node.option) if isinstance(node.option, np.dtype) else node.option
                operands = (self.names[operand] for operand in node.operands)
                yield self._define(node, pointwise.OPERATIONS[node.name].cuda.format(*operands, option=option))

    def _put(self, stage: Stage) -> Iterator[str]:
        name = self.stages[stage]
        if isinstance(stage, Multiplication):
            pairs = zip(stage.nodes[0].heads, stage.factors)
            factors = [f"{self.units.flag(heads >= 0)} ? {self.names[node]} : 0.f" for heads, node in pairs]
            yield f"{name}.Put(item, n, {{{', '.join(factors)}}});"
            return
        assert isinstance(stage, Reduction)
        for slot in {slot.first: slot for slot in stage.slots.values()}.values():
            word, nothing = _word(slot.operand.dtype), _identity(slot.combine, slot.operand.dtype)
            value = f"{self.units.flag(slot.segments >= 0)} ? {self.names[slot.operand]} : {nothing}"
            combine = f"[]({word} a, {word} b) {{ return {_combined(slot.combine, ['a', 'b'])}; }}"
            yield f"{name}.Put<{word}, {slot.lanes}, {slot.stride}>(item, n, {slot.first}, {value}, {combine});"

    def _get(self, stage: Stage) -> Iterator[str]:
        name = self.stages[stage]
        if isinstance(stage, Reduction):
            for node in stage.nodes:
                yield self._define(node, _combined(node.combine, list(self._terms(stage, node))))
            return
        own_round = self.units.number(stage.round_of_units()) if isinstance(stage, GatherProduct) else 0
        yield f"float {name}_results[{len(stage.nodes)}]; {name}.Get(item, n, {name}_results, {own_round});"
        yield from (self._define(node, f"{name}_results[{number}]") for number, node in enumerate(stage.nodes))

    def _terms(self, stage: Reduction, node: Reduce) -> Iterator[str]:
        slot = stage.slots[node]
        row = f"item.row_in_team * {stage.team.units // slot.lanes * slot.stride}"
        for words in stage.terms(node):
            term = f"{self.stages[stage]}.Get<{_word(node.dtype)}>(n, {row} + {self.units.number(words)})"
            is_everywhere = (words[node.wanted >= 0] >= 0).all()
            nothing = _identity(node.combine, node.dtype)
            yield term if is_everywhere else f"({self.units.flag(words >= 0)} ? {term} : {nothing})"

    def _last_outputs(self, step: str) -> Iterator[str]:
        """Needs a scope of its own, in which the kept values hide the present ones."""
        yield from (self._define(node, f"last_{self.names[node]}") for node in self._kept)
        yield from self._outputs(self.levels, step)

    def _outputs(self, level: int, step: str) -> Iterator[str]:
        yield from self._pointwise(level, for_outputs=True)
        yield "if (item.is_real_row) {"
        for number, store in enumerate(self.program.stores):
            if store.node.level == level:
                value, is_total = self.names[store.node], number in self.totals
                yield f"total{number} += {value};" if is_total else self._output(store, f"item.Line({step})", value)
        yield "}"

    def _output(self, store: Store, row: str, value: str) -> str:
        output = self.program.outputs[store.array]
        index = f"{row} * {output.size} + {self.units.number(store.elements)}"
        return self._store(store.elements, output.dtype, self.arrays.stored[store.array], index, value)

    def _store(self, units: np.ndarray, dtype: np.dtype, array: str, index: str, value: str) -> str:
        return f"if ({self.units.flag(units >= 0)}) Store<{_stored(dtype)}>({array}, {index}, {value});"

    def _read(self, node: Stream, step: str) -> str:
        index = self._element(node, f"item.Line({step})")
        return f"memory.ring.Read<{_stored(node.dtype)}>(item, {step}, {self.streams.index(node)}, {index})"

    def _element(self, node: Load, row: str) -> str:
        return f"{row} * {node.among(*self.operands).shape[-1]} + {self.units.number(node.index)}"

    def _array(self, node: Load) -> str:
        return node.among(self.arrays.inits, self.arrays.fixed, self.arrays.streams)

    def _define(self, node: Node, expression: str) -> str:
        return f"const {_held(node.dtype)} {self.names[node]} = {expression};"


def _type(stage: Stage, number: int) -> str:
    if not isinstance(stage, Multiplication):
        return f"Reduction<S, {number}, {stage.part_bytes // 4}>"
    kind = "Gather" if isinstance(stage, GatherProduct) else "Scatter"
    sizes = struct(f"{kind}Sizes", **stage.sizes)
    return f"{kind}Product<S, {number}, {ctype(stage.dtype, stage.is_split)}, {sizes}>"


def _word(dtype: np.dtype) -> str:
    """The type in which a value travels."""
    return "int" if dtype == np.bool_ else _held(dtype)


def _identity(combine: str, dtype: np.dtype) -> str:
    return _literal(pointwise.identity(combine, pointwise.wide(dtype)))


def _combined(combine: str, terms: Sequence[str]) -> str:
    """As a balanced tree, whose operations overlap."""
    if (half := len(terms) // 2) == 0:
        return terms[0]
    halves = (_combined(combine, part) for part in (terms[:half], terms[half:]))
    return f"({pointwise.OPERATIONS[combine].cuda.format(*halves)})"
