"""Beam search through our own kernels, which ask so little that every GPU gets the same."""

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_cudnn import _cuda as cuda
from jax_cudnn._core import structs
from jax_cudnn._core.dispatch import Implementation
from jax_cudnn._core.kernel import Kernel, Results
from jax_cudnn._core.types import Shaped
from jax_cudnn._cuda.frames import strides, swap_if
from jax_cudnn._cuda.softmax import Softmax
from jax_cudnn._decode import xla
from jax_cudnn._decode.ngram import FLOAT_TABLES, NGramModel
from jax_cudnn._decode.problem import Hypotheses, Problem

MAX_BEAM_SIZE = 128
_THREADS = 256  # That search a row.
_MAX_FRAMES = 2**31 - 1  # In one launch.
_FRAME, _NODE = structs.Struct("decode::Frame", 6), structs.Struct("decode::Node", 2)


def _declines(problem: Problem) -> str | None:
    batch, frames, vocabulary = problem.shape
    limits = {
        "prefixes in the beam": (problem.beam_size, MAX_BEAM_SIZE),
        "tokens": (vocabulary, 2**30),
        "prefixes over all frames of a row": (frames * problem.beam_size, 2**30),
        "frames in all": (batch * frames, _MAX_FRAMES),
    }
    return cuda.why_not_float32(problem.dtype) or cuda.why_too_large(limits)


def _takes(problem: Problem, groups: int, rows: int) -> bool:
    _, frames, _ = problem.shape
    return groups * rows * frames <= _MAX_FRAMES


def _shapes(problem: Problem, model: NGramModel | None, rows: tuple[Shaped, Shaped]) -> Results:
    logits, _ = rows
    batch, frames, _ = logits.shape
    best = batch, problem.n_best
    tokens, lengths = ShapeDtypeStruct((*best, frames), np.int32), ShapeDtypeStruct(best, np.int32)
    return Results(rows=Hypotheses._make([tokens, lengths, ShapeDtypeStruct(best, np.float32)]))


def _tables(model: NGramModel | None) -> dict[str, object]:
    """The struct `Models`."""

    def table(name: str) -> dict[str, object]:
        if model is None:
            return {"values": None, "size": 0}
        values = getattr(model, name).astype(np.float32 if name in FLOAT_TABLES else np.int32)
        return {"values": values, "size": values.shape[-1]}

    return {name: table(name) for name in NGramModel._fields}


def _launch(problem: Problem, model: NGramModel | None, rows: tuple[Array, Array]) -> Results:
    logits, lengths = rows
    count, (frames, vocabulary), ctype = lengths.size, logits.shape[-2:], cuda.ctype(logits.dtype)
    logits = logits.reshape(count, frames, vocabulary)
    row_stride, frame_stride = strides(problem.time_major, logits.shape)
    batch = {
        "logits": swap_if(problem.time_major, logits),
        "lengths": lengths,
        "row_stride": row_stride,
        "frame_stride": np.int64(frame_stride),
        "rows": count,
        "max_frames": frames,
        "vocabulary": vocabulary,
        "blank": problem.blank,
    }
    softmax = Softmax.of(vocabulary, logits.dtype)._replace(threads=32)
    summaries = cuda.Output((count, frames, _FRAME.words), cuda.WORD)
    kernel = f"decode::Frames<{ctype}, {softmax.pack}>"
    summarized = cuda.launch("_decode/kernels/frames.cuh", kernel, softmax.grid(count * frames), batch, summaries)

    options = {
        "beam_size": problem.beam_size,
        "n_best": problem.n_best,
        "rows_in_group": lengths.shape[-1],
        "lm_weight": problem.lm_weight,
        "insertion_bonus": problem.insertion_bonus,
    }
    nodes = cuda.Output((count, frames, problem.beam_size, _NODE.words), cuda.WORD)
    best = jax.tree.map(cuda.Output.like, _shapes(problem, model, (logits, lengths)).rows)
    kernel, grid = f"decode::Search<{ctype}, {MAX_BEAM_SIZE}, {_THREADS}>", cuda.Grid(count, _THREADS)
    arguments = batch, _tables(model), options, summarized[summaries], nodes, best
    out = cuda.launch("_decode/kernels/search.cuh", kernel, grid, *arguments, source=structs.assertions(_FRAME, _NODE))
    return Results(rows=Hypotheses(*(out[part].reshape(lengths.shape + part.shape[1:]) for part in best)))


_search = Kernel(
    "ctc_beam_search",
    shapes=_shapes,
    launch=_launch,
    reference=lambda problem, model, rows: Results(rows=xla.search(problem, model, *rows)),
    takes=_takes,
)

SEARCH = Implementation(
    lambda problem, model, *rows: _search(problem, model, rows).rows, _declines, lacks=cuda.obstacle
)
