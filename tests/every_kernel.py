"""Launches every kind of kernel on small, odd problems, for `compute-sanitizer` to watch.

Run it with an operation and a dtype. Each operation yields pairs of a function and its arguments.
Which variant a size takes depends on the GPU.
"""

import dataclasses
import faulthandler
import itertools
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn as jc
from conv import ways as conv_ways
from ctc import problems as ctc_problems
from decode import problems as decode_problems
from jax_cudnn import _cuda as cuda
from jax_cudnn._conv import fused as conv_fused
from jax_cudnn._conv.problem import Axis
from jax_cudnn._conv.problem import Problem as Convolution
from jax_cudnn._core import extension, numerics
from jax_cudnn._rnn import fused
from jax_cudnn._rnn.sweep import Sweep
from norm import problems as norm_problems
from rnn.problems import CELLS, Case, fitting, forcing, problem_of
from rnnt import problems as rnnt_problems
from scan import cells

rng = np.random.default_rng(0)


def scan(dtype):
    """Each cell's two passes. The widths give teams of one block, of a cluster, and of more."""

    def both_passes(init, step, params, x, done):
        first = jax.tree.map(lambda a: a.astype(dtype), init(x.shape[1]))
        run = lambda params: jc.scan(partial(step, params), first, (x, done), implementation="fused")[1]
        with jax.numpy_rank_promotion("allow"):
            y, pullback = jax.vjp(run, params)
            return pullback(y)

    normal = lambda *shape: rng.normal(0, 0.1, shape).astype(jnp.dtype(dtype))
    past_a_cluster = min(600, 32 * cuda.target().multiprocessors - 8)
    widths = 72, 20, 264, 40, 136, 72, past_a_cluster, 20, 1001
    extras = [(cells.slstm, 256)]  # Heads of two blocks.
    extras += [(cells.concat_lstm, 488)] * (dtype == "float32")  # On an H100, weights in shared memory.
    for cell, width in [*zip(cells.CELLS.values(), widths, strict=True), *extras]:
        if cell is cells.diagonal or cuda.target().capability >= (8, 0):
            params, init, step = cell(normal, 5, width)
            yield partial(both_passes, init, step), (params, normal(3, 9, 5), rng.random((3, 9)) < 0.3)
    for width in (200, 5001):
        yield _centred, (normal(3, 2, width),)


def _centred(x):
    """Messages with no product, which a T4 takes too."""
    return jc.scan(lambda h, x: (x + h - h.mean(1, keepdims=True), h), x[0], x, implementation="fused")


def rnn(dtype):
    """Both passes of each kind of plan, with lengths unchecked."""
    sizes = [("stepwise", True, 5, hidden) for hidden in (8, 136, 1040)]
    sizes += [("narrow", True, 5, hidden) for hidden in (8, 40, 64, 88, 120)]
    sizes += [("teams", True, 9, hidden) for hidden in (104, 248, 376, 504, 632, 760)]
    sizes += [("teams", False, batch, hidden) for batch, hidden in ((5, 248), (77, 504), (13, 760), (13, 1000))]
    sizes += [("tiled", True, batch, hidden) for batch, hidden in ((5, 72), (45, 136), (21, 264), (9, 296), (9, 40))]
    sizes += [("pipelined", True, batch, hidden) for batch, hidden in ((5, 8), (70, 72), (135, 136), (1100, 264))]
    sizes += [("streamed", True, batch, hidden) for batch, hidden in ((5, 200), (21, 232), (9, 184), (9, 440))]
    for i, (kind, clusters, batch, hidden) in enumerate(sizes):
        precision = "highest" if i % 3 == 2 and kind != "pipelined" else None
        case = Case(CELLS[i % 4], dtype, batch, 3, 8, hidden, reverses=(i % 2 == 1,), ragged=True, resets=True)
        problem = problem_of(dataclasses.replace(case, precision=precision), clusters)
        if not all(kind in fitting(Sweep(problem, 1, batch, 8, backward)) for backward in (False, True)):
            continue
        normal = lambda *shape, dtype=dtype: rng.normal(0, 0.1, (1, *shape)).astype(jnp.dtype(dtype))
        gates = hidden * problem.cell.gates
        weights = jc.CellWeights(normal(1, gates, 8), normal(1, gates, hidden), normal(1, gates), normal(1, gates))
        state = (normal(batch, 1, hidden, dtype=numerics.accumulator(dtype)),) * problem.cell.states
        inputs = fused.Inputs(normal(batch, 3, 8), state, (normal(batch, 3, 1, gates),) * 2)
        indices = rng.choice([-1, 0, 1, 2, 3, 2**31 - 1], (1, batch)).astype(np.int32), normal(batch, 3, 1) > 0.1
        yield partial(_both_sweeps, problem, forcing(kind, i)), (weights, inputs, indices)


def _both_sweeps(problem, plans, *arrays):
    with plans:
        outputs, residuals = fused._forward(problem, *arrays, save=True)
        return fused._backward(problem, *arrays, residuals, outputs)


def ctc(dtype):
    """An alphabet; wide loads and a block to a frame; single loads and two strips. Some rows are bad."""
    for frames, vocabulary, count in [(37, 29, 5), (9, 2504, 3), (600, 67, 530)]:
        logits, labels, *lengths = ctc_problems.draw(rng, 4, frames, vocabulary, count, dtype=dtype)
        labels[1], lengths[0][2] = 2**31 - 1, frames + 1
        yield _all_of_ctc, (logits, labels, *lengths)


def _all_of_ctc(logits, labels, frames, counts):
    options = {"logit_lengths": frames, "label_lengths": counts, "implementation": "fused"}
    losses, pullback = jax.vjp(lambda x: jc.ctc_loss(x, labels, **options), logits)
    raw = jc.ctc_loss(logits.swapaxes(0, 1), labels, time_major=True, normalize=False, **options)
    return pullback(losses), jc.ctc_align(logits, labels, **options), raw


def decode(dtype):
    """Single and wide loads; more tokens than threads; the widest beam. One row is bad, and one has no frames."""
    for size, beam_size, has_model in [(7, 3, True), (300, 9, False), (40, 128, True)]:
        lm = decode_problems.load(decode_problems.draw_model(rng, size, 3)) if has_model else None
        logits = rng.normal(size=(4, 9, size)).astype(jnp.dtype(dtype))
        yield partial(_search, beam_size), (logits, np.int32([9, 10, 0, 5]), lm)


def _search(beam_size, logits, lengths, lm):
    options = {"beam_size": beam_size, "n_best": beam_size, "implementation": "fused"}
    return jc.ctc_beam_search(logits, logit_lengths=lengths, lm=lm, **options)


def rnnt(dtype):
    """Part of a warp to a node, a block, and two strips; then the joint loss, in one tile and several. A row is bad."""
    sizes = [
        (37, 5, 28, None),
        (3, 2, 2504, None),
        (5, 530, 67, None),
        (9, 3, 5, 7),
        (40, 30, 13, 1100),
        (3, 1, 2100, 16),
    ]
    for frames, count, vocabulary, width in sizes:
        shape, targets = (
            (4, frames, count + 1, vocabulary),
            rnnt_problems.draw_targets(rng, 4, frames, count, vocabulary),
        )
        if width:
            floats = rnnt_problems.draw_joint(rng, shape, width, *targets[1:], dtype)
        else:
            floats = [rnnt_problems.draw_logits(rng, shape, *targets[1:], dtype)]
        targets[1][2] = frames + 1
        yield _transduce, (floats, *targets)


def _transduce(floats, labels, frames, counts):
    loss = jc.rnnt_loss if len(floats) == 1 else jc.rnnt_joint_loss
    options = {"labels": labels, "logit_lengths": frames, "label_lengths": counts, "implementation": "fused"}
    losses, pullback = jax.vjp(partial(loss, **options), *floats)
    return pullback(losses)


def conv(dtype):
    # The size of y, the window, the stride, the channels, the features and the groups.
    layers = [
        ((9, 11), 5, 2, 3, 20, 1),
        ((9, 11), 7, 3, 6, 40, 1),
        ((3, 4, 5), 3, 2, 24, 24, 24),
        ((17,), 3, 2, 3, 1, 1),
        ((17,), 3, 2, 3, 16, 1),
        ((9, 11), 3, 2, 80, 72, 2),
        ((30, 31), 3, 2, 248, 72, 1),
        ((30, 31), 3, 2, 264, 72, 1),
        ((40, 41), 3, 2, 128, 72, 1),
    ]
    for layer in layers:
        problem = _convolution(dtype, *layer, precision="highest" if layer[4] == 16 else "default")
        yield partial(_in_ways, ["boxes", "phases", "direct"], 0, problem), _operands(problem)[1:]
    if dtype == "float64" or cuda.target().capability < (8, 0):
        return
    # All three passes. In both layouts, lines are aligned and not, and random tilings take each kind of fragment.
    layers = [((8, 16), 4, 2, 16, 32, 1), ((7, 9), 5, 2, 3, 21, 1), ((136,), 4, 2, 40, 64, 1)]
    for seed, (channels_first, layer) in enumerate(itertools.product((False, True), layers)):
        problem = dataclasses.replace(_convolution(dtype, *layer), channels_first=channels_first)
        x, *others = _operands(problem)
        yield partial(_in_ways, ["boxes"] * (seed == 2) + ["gather"], seed, problem), (*others, x)


def _convolution(dtype, out, window, stride, channels, features, groups, precision="default"):
    axes = tuple(Axis((n - 1) * stride + window - 2, n, window, stride, 1, 1) for n in out)
    return Convolution(
        axes, 3, channels, features, groups, False, False, jnp.dtype(dtype), jax.lax.Precision(precision)
    )


def _operands(problem):
    shapes = problem.x_shape(problem.batch), problem.kernel_shape, problem.y_shape(problem.batch)
    return [rng.normal(size=shape).astype(problem.dtype) for shape in shapes]


def _in_ways(names, seed, problem, kernel, y, x=None):
    with conv_ways.forcing(*names, seed=seed):
        gradients = (
            () if x is None else (conv_fused._forward(problem, x, kernel), conv_fused._filter_grad(problem, x, y))
        )
        return conv_fused._data_grad(problem, kernel, y), *gradients


def norm(dtype):
    windows = [((2, 37, 41, 3), size) for size in (4, 6, 9, 13, 17, 19)]
    for shape, size in [*windows, ((24, 200, 200, 1), 4), ((2, 301, 3), 6), ((1, 9, 11, 13, 5), 3)]:
        run = partial(norm_problems.value_and_gradients, size=size, implementation="fused")
        yield run, norm_problems.draw(rng, shape, dtype)
    for shape, size in [*windows[::2], windows[-1], ((2, 301, 3), 6), ((1, 9, 11, 13, 3), 3)]:
        yield partial(_with_all_options, rng.uniform(0.5, 1, size)), norm_problems.draw(rng, shape, dtype)


def _with_all_options(window, x, means, dy):
    options = {"window": window, "renormalize": True, "implementation": "fused"}
    run = lambda x, means, k: jc.divisive_normalization(x, means, k=k, **options)
    y, pullback = jax.vjp(run, x, means, jnp.ones(x.shape[-1], x.dtype))
    return y, pullback(dy)


OPERATIONS = {operation.__name__: operation for operation in (scan, rnn, ctc, decode, rnnt, conv, norm)}
JOBS = [
    *itertools.product(OPERATIONS, ("float16", "bfloat16", "float32")),
    *itertools.product(("rnn", "conv", "norm"), ("float64",)),
]


def run(operation, dtype):
    extension.load()
    with jax.enable_x64(dtype == "float64"):
        return len([jax.block_until_ready(jax.jit(fn)(*args)) for fn, args in OPERATIONS[operation](dtype)])


def written():
    """The names of the package's kernels, as `operation::Kernel`, without their template arguments."""
    names = set()
    for path in Path(jc.__file__).parent.rglob("*.cuh"):
        unbounded = re.sub(r"__launch_bounds__\((?:[^()]|\([^()]*\))*\)", "", path.read_text())
        for declaration in re.findall(r"__global__\s[^{;]*", unbounded):
            names.add(path.parent.parent.name.lstrip("_") + "::" + re.search(r"(\w+)\s*\(", declaration)[1])
    return names


def launched():
    """The names of our kernels that the profiler sees in all jobs."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for job in JOBS:
                run(*job)
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    lines = (line for plane in profile.planes if "GPU" in plane.name for line in plane.lines)
    names = (re.search(r"jax_cudnn::(\w+::\w+)", event.name) for line in lines for event in line.events)
    return {name[1] for name in names if name}


if __name__ == "__main__":
    faulthandler.dump_traceback_later(300, exit=True)  # A hang becomes a failure that shows where it was.
    print(run(*sys.argv[1:]), "calls")
