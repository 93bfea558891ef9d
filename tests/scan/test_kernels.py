"""The generated kernels themselves: on the GPU, or without one in the simulator."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cudnn as jc
import simulator
from jax_cudnn import _cuda as cuda
from jax_cudnn._core import extension
from jax_cudnn._scan import plan, pointwise
from jax_cudnn._scan.stages import Multiplication
from scan import problems
from scan.cells import CELLS
from scan.machines import jit, kernels
from support import assert_close, bits, needs_ampere
from support.gpus import GPUS

ON_GPU = extension.gpu() is not None
pytestmark = pytest.mark.gpu if ON_GPU else simulator.needs_compiler
fused = partial(jc.scan, implementation="fused")

SMALL = dataclasses.replace(GPUS["A100"], name="a small GPU", multiprocessors=3)  # It runs teams in waves.
RECORDS = GPUS["H100"], GPUS["A100"], SMALL
DTYPES = "float32", "bfloat16", "float16"
TOLERANCES = {"float32": 5e-3, "bfloat16": 5e-2, "float16": 1e-2}


@pytest.fixture(autouse=True)
def machine(request):
    assert ON_GPU or not request.config.getoption("--require-gpu"), "no NVIDIA GPU"
    with jax.numpy_rank_promotion("allow"):
        yield


def in_float64(fn, *args):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(fn)(*jax.tree.map(lambda a: np.asarray(a, np.float64), args)))


def cell_sizes():
    """In the simulator, the cells take turns with the dtypes and the GPUs."""
    if ON_GPU:
        return [(name, dtype, width, None) for name in CELLS for dtype in DTYPES for width in (20, 72, 256, 520)]
    return [(name, DTYPES[i // 3], 72, RECORDS[i % 3]) for i, name in enumerate(CELLS)]


@needs_ampere
@pytest.mark.parametrize("name, dtype, width, record", cell_sizes(), ids=lambda value: getattr(value, "name", value))
def test_cells(rng, name, dtype, width, record):
    check_cell(rng, name, dtype, width, record, TOLERANCES[dtype])


@needs_ampere
@pytest.mark.parametrize("name", [name for name in CELLS if name != "diagonal"] if ON_GPU else ["original_gru"])
def test_the_highest_precision(rng, name):
    with jax.default_matmul_precision("highest"):
        check_cell(rng, name, "float32", 72, GPUS["H100"], 2e-5)


@needs_ampere
@pytest.mark.gpu
@pytest.mark.parametrize(
    "name, dtype, width",
    [("concat_lstm", "bfloat16", 2048), ("original_gru", "float16", 1800), ("norm_gru", "float32", 1200)],
)
def test_wide_cells(rng, name, dtype, width):
    if cuda.target().shared_bytes_per_block * cuda.target().multiprocessors < 29_000_000:
        pytest.skip("this GPU does not hold the weights")
    check_cell(rng, name, dtype, width, None, TOLERANCES[dtype])


@needs_ampere
@pytest.mark.parametrize("name", ["concat_lstm", "slstm"])
def test_weights_in_shared_memory(rng, name, monkeypatch):
    monkeypatch.setattr(plan, "_within_registers", lambda found: list(map(with_half_in_registers, found)))
    jax.clear_caches()
    check_cell(rng, name, "float32", 72, GPUS["H100"], TOLERANCES["float32"])
    jax.clear_caches()


def with_half_in_registers(stage):
    return dataclasses.replace(stage, in_registers=0.5) if isinstance(stage, Multiplication) else stage


def check_cell(rng, name, dtype, width, record, tolerance):
    normal = lambda *shape, scale=1: (scale * rng.normal(size=shape)).astype(jnp.dtype(dtype))
    draw = lambda *shape: normal(*shape, scale=shape[0] ** -0.5)
    params, init, step = CELLS[name](draw, 16, width)
    x, done = normal(3, 9, 16), rng.random((3, 9)) < 0.3
    if name == "spiking":  # Far from the threshold, rounding flips no spike.
        x, params["x"] = np.eye(16, dtype=x.dtype)[rng.integers(16, size=(3, 9))], 4 * np.sign(params["x"])
        params |= {"h": params["h"] / 4, "decay": params["decay"] - 4}

    def train(scan, params, x):
        first = jax.tree.map(lambda a: a.astype(x.dtype), init(9))
        out, pullback = jax.vjp(lambda params, x: scan(partial(step, params), first, (x, done))[1], params, x)
        return out, pullback(jnp.cos(out))

    with kernels(record=record):
        run = jit(partial(train, fused))
        actual = run(params, x)
        assert bits(actual) == bits(run(params, x))
    assert_close(actual, in_float64(partial(train, lax.scan), params, x), tolerance)


@needs_ampere
@pytest.mark.parametrize("seed", range(100, 160 if ON_GPU else 106))
def test_random_steps(seed):
    problem = problems.draw_problem(seed, largest=72)
    with kernels(record=RECORDS[seed % 3], seed=seed):
        assert problems.check(problem) == (problem.obstacle is None)


def within_a_kernel(scan, functions, *operands):
    """Each function's result on the operands. A flag that is never set puts them all on the way to the next carry."""

    def step(carry, inputs):
        never, *values = inputs
        results = [fn(*(jnp.where(never, carry.astype(a.dtype), a) for a in values)) for fn in functions]
        return jnp.where(never, sum(r.astype(carry.dtype) for r in results), carry), results

    inputs = [np.zeros(1, bool), *(a[None] for a in operands)]
    return jax.jit(lambda inputs: scan(step, jnp.zeros(operands[0].shape), inputs)[1])(inputs)


FLOATS = np.array([0, -0.0, 1, -1, 0.5, -2.5, 1.5, 3, 1e-5, 100, -100, 3e9, -3e9, 3e38, np.inf, -np.inf, np.nan], "f")
INTEGERS = np.array([0, 1, -1, 2, 5, -7, 31, 32, 33, 2**31 - 1, -(2**31)], np.int32)
COMMON = ["add", "sub", "mul", "div", "rem", "max", "min", "eq", "ne", "lt", "le", "gt", "ge"]
BITWISE = ["bitwise_and", "bitwise_or", "bitwise_xor", "shift_left", "shift_right_logical", "shift_right_arithmetic"]


def functions_of(dtype):
    on_first = lambda fn: lambda a, b: fn(a)
    unary = {"square": lax.square, "cube": lambda a: a**3, "neg": lax.neg, "sign": lax.sign}
    unary |= {
        name: partial(lax.convert_element_type, new_dtype=name)
        for name in ("float32", "int32", "uint32", "bool", "bfloat16")
    }
    binary = {name: getattr(lax, name) for name in COMMON} | {"clamp": lambda a, b: lax.clamp(b, a, b + 3)}
    if dtype == "float32":
        names = [*pointwise._FROM_C.split(), "logistic", "is_finite", "abs", "round"]
        unary |= {name: getattr(lax, name) for name in names} | {"rint": jnp.rint, "inverse": lambda a: a**-2}
        binary |= {"pow": lax.pow, "atan2": lax.atan2}
    else:
        unary |= {"not": lax.bitwise_not, "abs": jnp.abs}
        binary |= {name: getattr(lax, name) for name in BITWISE}
    return {name: on_first(fn) for name, fn in unary.items()} | binary


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint32"])
def test_pointwise_operations_at_special_values(dtype):
    values, functions = (FLOATS if dtype == "float32" else INTEGERS.astype(dtype)), functions_of(dtype)
    operands = np.meshgrid(values, values)
    with kernels():
        actual = within_a_kernel(fused, functions.values(), *operands)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = within_a_kernel(lax.scan, functions.values(), *operands)
    for name, ours, theirs in zip(functions, actual, expected):
        assert ours.dtype == theirs.dtype, name
        relative = 1e-5 * (ours.dtype == np.float32)
        absolute = 1e-6 if name == "lgamma" else 1e-37  # XLA misses its zeros, and flushes the least numbers.
        np.testing.assert_allclose(ours.astype("f"), theirs.astype("f"), relative, absolute, err_msg=name)
        assert ours.dtype.kind not in "iu" or (np.asarray(ours) == np.asarray(theirs)).all(), name


@needs_ampere
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nan_and_infinity_go_where_they_do_in_lax_scan(rng, dtype):
    """They reach their own row's maximum and their own head's product, and nothing else."""
    w, x = (rng.normal(size=shape).astype(jnp.dtype(dtype)) for shape in [(3, 12, 12), (2, 9, 3, 12)])
    x[0, 1, 0, 5], x[0, 4, 2, 11], x[0, 8, 1, 0] = np.nan, np.inf, -np.inf

    def step(h, x):
        return x + jnp.einsum("bhk,hkn->bhn", h, w), jnp.maximum(h, 0).max(2)

    def with_a_maximum(h, x):
        return x + h.max(2, keepdims=True) + jnp.minimum(h, 0), None

    run = lambda scan: [scan(f, jnp.zeros_like(x[0]), x) for f in (step, with_a_maximum)]
    kind = lambda a: np.where(np.isfinite(a), 0, a).astype("f")
    with kernels():
        actual = jax.device_get(jit(partial(run, fused))())
    np.testing.assert_equal(jax.tree.map(kind, actual), jax.tree.map(kind, jax.device_get(run(lax.scan))))
    assert np.isfinite(actual[0][0][1, 1:]).all() and np.isnan(actual[0][0][1, 0]).all()


@needs_ampere
@pytest.mark.parametrize("heads, size, record", [(3, 32, RECORDS[1]), (2, 64, RECORDS[0])], ids=["A100", "H100"])
def test_heads_that_fill_whole_blocks_stay_apart(rng, heads, size, record):
    w, x = (rng.normal(size=shape).astype("f") / 8 for shape in [(heads, size, size), (3, 9, heads, size)])
    step = lambda w, h, x: (x + jnp.einsum("bhk,hkn->bhn", h.reshape(x.shape), w)).reshape(h.shape)
    run = lambda scan, w, x: scan(lambda h, x: (step(w, h, x), None), jnp.ones((9, heads * size), x.dtype), x)[0]
    x[0, 4, 0, 7] = np.inf
    with kernels(record=record):
        actual = np.array(jit(partial(run, fused))(w, x))
    expected = in_float64(partial(run, lax.scan), w, x)
    np.testing.assert_equal(np.isfinite(actual), is_finite := np.isfinite(expected))
    assert is_finite.sum() == is_finite.size - size
    assert_close(actual[is_finite], expected[is_finite], TOLERANCES["float32"])


def test_a_sum_that_an_infinite_sum_scales_is_as_in_lax_scan(rng):
    """Its rows have terms of one sign, of the other, of both, and with a zero."""
    h, x = rng.normal(size=(2, 5, 40)).astype("f")
    x[0], x[1], x[3], h[:4, 0] = abs(x[0]), -abs(x[1]), np.arange(40), np.inf
    step = lambda h, x: (x + (h.sum(1, keepdims=True) * x).sum(1, keepdims=True), None)
    with kernels():
        actual = jit(partial(fused, step))(h, x[None])[0]
    np.testing.assert_equal(np.asarray(actual[:4, 0]), [np.inf, -np.inf, np.nan, np.nan])
    np.testing.assert_allclose(actual, lax.scan(step, h, x[None])[0], rtol=1e-4)


@pytest.mark.parametrize(
    "step, dtype",
    [
        (lambda h, x: (jnp.tanh(x + h - h.mean(1, keepdims=True)), h), "float32"),
        (lambda h, x: (x, h), "float32"),
        (lambda h, x: (h + jnp.inf, None), "float32"),
        (lambda h, x: (h + 1, h), "int32"),
    ],
    ids=["a kernel", "a delay", "a total", "a counter"],
)
def test_a_scan_of_no_steps_gives_its_first_carry(step, dtype):
    h = np.ones((2, 40), dtype)
    with kernels():
        last, ys = jit(partial(fused, step))(h, h[None][:0])
    np.testing.assert_array_equal(last, h)
    assert ys is None or ys.shape == (0, *h.shape)


@pytest.mark.parametrize("record", [GPUS["H100"], GPUS["T4"]], ids=["H100", "T4"])
@pytest.mark.parametrize("has_sum", [False, True])
def test_a_wide_step_with_no_product(rng, record, has_sum):
    def run(scan, x):
        step = lambda h, x: (jnp.tanh(x + h - h.mean(1, keepdims=True) if has_sum else x + h), h)
        return scan(step, jnp.zeros_like(x[0]), x, reverse=True)

    x = rng.normal(1, 1, (19, 2, 5001)).astype("f")
    with kernels(record=record):
        actual = jit(partial(run, fused))(x)
    assert_close(actual, in_float64(partial(run, lax.scan), x), 1e-5)
