"""Puts a kernel's launch into the program that is being traced. `cpp/launch.cc` reads what this writes."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jax_cudnn._core import extension
from jax_cudnn._cuda import compiler, gpu, parameters
from jax_cudnn._cuda.parameters import WAVE_START, Layout, Output, TensorMap

_MOST_BLOCKS = (2**31 - 1, 65_535, 65_535)  # In one launch, along x, y and z.
_TENSOR_MAP_TYPES = {2: 1, 4: 11}  # By an element's bytes: CU_TENSOR_MAP_DATA_TYPE_UINT16 and _TFLOAT32.
OutputArrays = dict[Any, Any]  # The array of each `Output`. None maps to None, so an absent one needs no special case.


@dataclasses.dataclass(frozen=True)
class Grid:
    """The blocks of a launch.

    Attributes:
      blocks: Along x, or along x, y and z.
      threads: In a block, likewise.
      shared_bytes: A block's dynamic shared memory.
      cluster: How many blocks along x form a cluster; 0 for none.
      cooperative: Whether all blocks of a wave must be resident at once, or the launch fails.
      wave: A longer y is launched in waves of this length, and the kernel then must take `WAVE_START`.
    """

    blocks: int | tuple[int, ...]
    threads: int | tuple[int, ...]
    shared_bytes: int = 0
    cluster: int = 0
    cooperative: bool = False
    wave: int = _MOST_BLOCKS[1]


def launch(header: str, kernel: str, grid: Grid, *arguments: object, source: str = "") -> OutputArrays:
    """Compiles a kernel for the GPU at hand, unless a cache has it, and launches it.

    Args:
      header: The file that defines it, by its path in the package.
      kernel: Its name within the namespace `jax_cudnn`, with any template arguments.
      grid: Its blocks.
      *arguments: One for each of its parameters; see `parameters.py`.
      source: Generated code that follows the header, and may define the kernel in its place.

    Returns:
      The array of each `Output` among the arguments.
    """
    layouts = [parameters.lay_out(argument) for argument in arguments]
    compiled = compiler.build(parameters.checked_source(header, source, kernel, layouts), kernel, gpu.target())

    packed, starts = parameters.pack(layouts)
    operands, outputs = buffers_of(packed)
    numbers = {id(buffer): number for number, buffer in enumerate([*operands, *outputs])}
    call = jax.ffi.ffi_call(
        extension.LAUNCH,
        [jax.ShapeDtypeStruct(output.shape, output.dtype) for output in outputs],
        input_output_aliases={numbers[id(o.over)]: i for i, o in enumerate(outputs) if o.over is not None},
    )
    results = call(
        *operands,
        kernel=kernel,
        digest=hashlib.sha256(compiled.image).hexdigest(),
        image=np.frombuffer(compiled.image, np.uint8),
        entry=compiled.entry,
        geometry=_words(geometry_of(kernel, grid, packed)),
        parameters=bytes_of(packed),
        starts=_words(starts),
        pointers=_words(pointers_of(packed, numbers)),
        tensor_maps=_words(_tensor_maps(packed, numbers)),
        zeroed=_words([numbers[id(output)] for output in outputs if output.zeroed]),
    )
    return {None: None, **dict(zip(outputs, results))}


def buffers_of(packed: Layout) -> tuple[list[Array], list[Output]]:
    """The call's operands and results, each once."""
    values = [leaf.value.array if isinstance(leaf.value, TensorMap) else leaf.value for leaf in packed.leaves]
    outputs = list(dict.fromkeys(value for value in values if isinstance(value, Output)))
    read = [*values, *(output.over for output in outputs)]
    return list({id(value): value for value in read if isinstance(value, Array)}.values()), outputs


def bytes_of(packed: Layout) -> np.ndarray:
    """With zeros where the handler has something to fill in."""
    memory = np.zeros(packed.size, np.uint8)
    for _, offset, value in packed.leaves:
        if isinstance(value, np.generic):
            memory[offset : offset + value.itemsize] = np.frombuffer(value.tobytes(), np.uint8)
    return memory


def pointers_of(packed: Layout, numbers: Mapping[int, int]) -> list[tuple[int, int]]:
    """The handler's `Pointer`s: an offset, and a buffer. `numbers` gives each buffer's by its `id`."""
    return [(leaf.offset, numbers[id(leaf.value)]) for leaf in packed.leaves if id(leaf.value) in numbers]


def geometry_of(kernel: str, grid: Grid, packed: Layout) -> list[int]:
    """The handler's `Geometry`."""
    x, y, z = _padded(grid.blocks, 3)
    wave = min(y, grid.wave)
    wave_offset = next((leaf.offset for leaf in packed.leaves if leaf.value is WAVE_START), -1)
    fits = all(0 < blocks <= most for blocks, most in zip((x, wave, z), _MOST_BLOCKS))
    if not fits or (wave < y and wave_offset < 0) or grid.shared_bytes > gpu.target().shared_bytes_per_block:
        raise NotImplementedError(f"{gpu.target().name} cannot launch {kernel} as {grid}; use implementation='xla'")
    return [x, y, z, *_padded(grid.threads, 3), grid.shared_bytes, grid.cluster, grid.cooperative, wave, wave_offset]


def _tensor_maps(packed: Layout, numbers: Mapping[int, int]) -> list[list[int]]:
    """The handler's `TensorMap`s."""
    records = []
    for _, offset, tensor in packed.leaves:
        if isinstance(tensor, TensorMap):
            buffer, size = numbers[id(tensor.array)], np.dtype(tensor.array.dtype).itemsize
            axes = [*_padded(tensor.shape, 5), *_padded(tensor.box, 5), *_padded(tensor.element_strides, 5)]
            records.append([offset, buffer, _TENSOR_MAP_TYPES[size], size, len(tensor.shape), *axes])
    return records


def _padded(sizes: int | Sequence[int], count: int) -> list[int]:
    given = np.ravel(sizes).tolist()
    return given + [1] * (count - len(given))


def _words(values: Sequence[int] | Sequence[Sequence[int]]) -> np.ndarray:
    return np.array(values, np.int64).ravel()
