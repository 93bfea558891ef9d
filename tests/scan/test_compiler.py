"""The scan compiler, through its interpreter: what it fuses agrees with `lax.scan`, and the rest is named."""

import dataclasses
from contextlib import nullcontext
from functools import partial, reduce

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import jax_cudnn as jc
from jax_cudnn._scan import recurrence
from scan import problems
from scan.cells import CELLS
from scan.machines import interpreter
from support import assert_close
from support.gpus import GPUS, planning_for
from support.stand_in import LAUNCHES

T, B, H = 4, 3, 6
fused = partial(jc.scan, implementation="fused")


@pytest.fixture(scope="module", autouse=True)
def machine():
    with interpreter(), jax.numpy_rank_promotion("allow"):
        yield


def assert_agrees(run, *args, tolerance=1e-10):
    """`run(scan, *args)` gives the same values and gradients with `lax.scan`. Returns the number of kernels."""

    def train(scan, *args):
        as_floats = lambda a: a.astype(float) if a.dtype == bool or jnp.issubdtype(a.dtype, jnp.integer) else a
        out, pullback = jax.vjp(lambda *args: jax.tree.map(as_floats, run(scan, *args)), *args)
        return out, pullback(jax.tree.map(jnp.cos, out))

    LAUNCHES.clear()
    assert_close(jax.jit(partial(train, fused))(*args), jax.jit(partial(train, lax.scan))(*args), tolerance)
    return len(LAUNCHES)


@pytest.mark.parametrize("seed", range(16))
def test_random_steps(seed):
    problem = problems.draw_problem(seed, "float64", largest=24)
    assert problems.check(problem) == (problem.obstacle is None)


@pytest.mark.parametrize("obstacle", [*problems.UNFUSABLE, "mixes rows"])
def test_the_default_runs_a_random_step_that_cannot_be_fused(obstacle):
    problem = problems.draw_problem(1, "float64")
    problem = dataclasses.replace(problem, units=4, widths=(4, 4), rows=((3, 0),), obstacle=obstacle)
    assert not problems.check(problem)
    assert problems.check(problem, None)


@pytest.mark.parametrize("name", CELLS)
def test_a_cell_takes_one_kernel_for_each_pass(x64, rng, name):
    params, init, step = CELLS[name](lambda *shape: rng.normal(size=shape) * shape[0] ** -0.5, 5, 8)
    done = rng.random((T, B)) < 0.3
    run = lambda scan, params, x: scan(partial(step, params), init(B), (x, done))
    tolerance = 1e-5 if "norm" in name else 1e-10  # Those normalize in float32.
    assert assert_agrees(run, params, rng.normal(size=(T, B, 5)), tolerance=tolerance) == 2


def programs(monkeypatch, name, width):
    """Those of a cell's two passes."""
    found, of = [], recurrence.Recurrence.of
    monkeypatch.setattr(recurrence.Recurrence, "of", lambda *args: found.append(part := of(*args)) or part)
    params, init, step = CELLS[name](lambda *shape: np.zeros(shape, "f"), width, width)
    loss = lambda params, x: fused(partial(step, params), init(B), (x, x[..., 0] > 0))[1].sum()
    jax.jit(jax.grad(loss, (0, 1))).lower(params, np.zeros((T, B, width), "f"))
    return [part.problem.program for part in found[-2:]]


@pytest.mark.parametrize("name, expected", [("norm_gru", 2), ("norm_lstm", 3)])
def test_the_gradient_of_a_normalization_takes_one_message(monkeypatch, name, expected):
    _, backward = programs(monkeypatch, name, 40)
    assert max(node.level for node in backward.nodes) == expected  # The product takes another.


@pytest.mark.parametrize("name, gates", [("concat_lstm", 4), ("norm_gru", 3), ("slstm", 4), ("rate_network", 1)])
def test_a_backward_kernel_stores_only_the_gradient_of_its_product(monkeypatch, name, gates):
    _, backward = programs(monkeypatch, name, 40)
    assert [output.size for output in backward.outputs if not output.is_total] == [gates * 40]


def test_weights_made_within_the_step_have_no_gradient_for_each_step():
    params, init, step = CELLS["rate_network"](lambda *shape: np.zeros(shape, "f"), 8, 1024)
    loss = lambda params, x: jc.scan(partial(step, params), init(16), (x,))[1].sum()
    lines = jc.explain(jax.grad(loss), params, np.zeros((200, 16, 8), "f"))
    assert lines == ["scan: fused"]


def delta_rule(w, h, x):
    """Fast weights: the carry is a matrix for each row."""
    memory, key = h.reshape(B, 2, 3), jnp.tanh(x @ w)[:, :3]
    error = x[:, :2] - jnp.einsum("bvk,bk->bv", memory, key)
    return (memory + jnp.einsum("bv,bk->bvk", error, key)).reshape(B, H)


def attention(w, h, x):
    """Reads a memory that is fixed over time, and differs from row to row."""
    memory = jnp.tanh(jnp.arange(B, dtype=w.dtype)[:, None, None] + w[:4])
    scores = nn.softmax(jnp.einsum("bmh,bh->bm", memory, h @ w))
    return jnp.tanh(x + jnp.einsum("bm,bmh->bh", scores, memory))


def stacked_states(w, h, x):
    h = h.reshape(B, 2, 3)
    h = h.at[:, 0].set(jnp.tanh(h[:, 0] @ w[:3, :3] + x[:, :3]))
    return h.at[:, (x[0, 0] * 2).astype(int)].add(jnp.sin(h[:, 0])).reshape(B, H)  # The index may lie outside.


def index_of(x):
    """It may be negative, or lie outside."""
    return (x[0, 0] * 5).astype(int)


def ring_buffer(w, h, x):
    return lax.dynamic_update_index_in_dim(h, jnp.tanh(x + h @ w)[:, 0], index_of(x), 1)


def shared_product(w, h, x):
    """The whole of a product is needed, besides its parts."""
    both = h @ jnp.hstack([w, w.T])
    return jnp.tanh(jnp.split(both, 2, 1)[0] + x * both.mean(1, keepdims=True))


# Each gives the next `h [B, H]` from `w [H, H]`, `h` and `x [B, H]`.
STEPS = {
    "low rank": lambda w, h, x: jnp.tanh(x + h @ w[:, :2] @ w[:2]),
    "tied weights": lambda w, h, x: jnp.tanh(jnp.tanh(x + h @ w) @ w.T),
    "signed weights": lambda w, h, x: jnp.tanh(x + h @ (jnp.abs(w) * jnp.sign(w[0])) / jnp.exp(w[1])),
    "masked weights": lambda w, h, x: jnp.tanh(x + h @ jnp.where(jnp.tri(H, dtype=bool), w / 2, 1 - w.T)),
    "joins within joins": lambda w, h, x: jnp.tanh(jnp.hstack([jnp.hstack([x, h]), h * x]) @ jnp.vstack([w, w.T, -w])),
    "a join on the right": lambda w, h, x: jnp.tanh(jnp.hstack([w, w.T]) @ jnp.vstack([h.T, x.T])).T,
    "half a product": lambda w, h, x: jnp.tanh(jnp.split(h @ jnp.hstack([w, w.T]), 2, 1)[1] + x),
    "a shared product": shared_product,
    "a sum scaled by a sum": lambda w, h, x: jnp.tanh(h + x + (h.sum(1, keepdims=True) * x).sum(1, keepdims=True)),
    "a sum scaled by unit": lambda w, h, x: jnp.tanh(h + x + ((h - h.mean(1)[:, None]) * x).sum(1, keepdims=True)),
    "rows last": lambda w, h, x: jnp.tanh(w @ h.T + x.T).T,
    "a split carry": lambda w, h, x: jnp.hstack([h[:, 3:] * nn.sigmoid(x[:, :3]), jnp.tanh(h @ w)[:, :3]]),
    "a delay line": lambda w, h, x: jnp.hstack([jnp.tanh(x + h @ w)[:, :1], h[:, :-1]]),
    "a stencil": lambda w, h, x: jnp.tanh(jnp.roll(h, 1, 1) - h * w[0] + jnp.roll(h, -1, 1) + x),
    "rows that shift": lambda w, h, x: jnp.tanh(jnp.roll(h, 1, 0) * w[0] + x),
    "weights that mix rows": lambda w, h, x: jnp.tanh(w[:B, :B] @ h + x),
    "a total over everything": lambda w, h, x: jnp.tanh(h * w[0] + x - h.mean()),
    "a forward algorithm": lambda w, h, x: nn.logsumexp(h[:, :, None] + w, 1) + x,
    "Viterbi": lambda w, h, x: (h[:, :, None] + w).max(1) + x,
    "maxout": lambda w, h, x: (h @ jnp.hstack([w, w.T])).reshape(B, H, 2).max(-1) / 2 + x,
    "glu": lambda w, h, x: nn.glu(jnp.hstack([h @ w, x])),
    "a unit norm": lambda w, h, x: (h @ w + x) / jnp.linalg.norm(h @ w + x, axis=1, keepdims=True),
    "a switch": lambda w, h, x: lax.switch((x[0, 0] * 3).astype(int), [jnp.tanh, jnp.sin, jnp.abs], h @ w + x),
    "an inner loop": lambda w, h, x: lax.fori_loop(0, 3, lambda i, h: h + jnp.tanh(x + h @ w) / (1 + i), h),
    "an inner scan": lambda w, h, x: lax.scan(lambda a, b: (jnp.sin(a + b), a), x[:, 0], h.T, reverse=True)[1].T,
    "sampling": lambda w, h, x: nn.one_hot(jax.random.categorical(jax.random.key(0), h @ w + x), H) + jnp.sin(h),
    "cumulative gates": lambda w, h, x: h * jnp.cumsum(nn.softmax(h @ w), 1) + lax.cummax(h + x, 1, reverse=True) / 3,
    "stacked states": stacked_states,
    "an index from the input": lambda w, h, x: jnp.tanh(x + h @ w + h[:, index_of(x)][:, None]),
    "an index into an axis of one": lambda w, h, x: jnp.tanh(x + h[:, None][:, index_of(x)] @ w),
    "an index from an inner loop": lambda w, h, x: lax.fori_loop(0, 3, lambda i, h: x * h[:, i][:, None], h),
    "an index under vmap": lambda w, h, x: jax.vmap(lambda h: jnp.tanh(h @ w + h[index_of(x)]))(h),
    "a ring buffer under vmap": lambda w, h, x: jax.vmap(
        lambda h: lax.dynamic_update_index_in_dim(h, jnp.sin(h @ w[0]), index_of(x), 0)
    )(h),
    "a ring buffer": ring_buffer,
    "a sort outside the cycle": lambda w, h, x: jnp.tanh(jnp.sort(x) + h @ jnp.linalg.inv(w + 3 * jnp.eye(H))),
    "a gather outside the cycle": lambda w, h, x: jnp.tanh(w[x.argmax(1)] + h @ w),
    "a straight-through estimate": lambda w, h, x: h @ w + x + lax.stop_gradient(jnp.round(h) - h),
    "fast weights": delta_rule,
    "attention": attention,
    "additive attention": lambda w, h, x: x + nn.softmax(jnp.tanh(w + (h @ w)[:, None]) @ w[0]),
}


def scanned(step):
    return lambda scan, w, h, x: scan(lambda h, x: (step(w, h, x),) * 2, h, x)


def arrays(rng):
    return rng.normal(size=(H, H)) / 2, rng.normal(size=(B, H)), rng.normal(size=(T, B, H))


@pytest.mark.parametrize("name", STEPS)
def test_steps(x64, rng, name):
    assert assert_agrees(scanned(STEPS[name]), *arrays(rng)) == 2


@pytest.mark.parametrize("width", [64, 256])
def test_a_running_sum_does_not_repeat_the_product_before_it(x64, rng, width):
    """As in the gates of an ordered-neuron LSTM."""
    step = lambda w, h, x: jnp.tanh(x + h * jnp.cumsum(nn.softmax(h @ w), 1))
    arguments = rng.normal(size=(width, width)) / 8, rng.normal(size=(B, width)), rng.normal(size=(T, B, width))
    assert assert_agrees(scanned(step), *arguments) == 2


def test_a_product_with_a_fixed_vector_needs_no_matrix_instruction(rng):
    step = lambda w, h, x: jnp.tanh(x + jnp.dot(h, w[0], precision="highest")[:, None])
    assert assert_agrees(scanned(step), *(a.astype("f") for a in arrays(rng)), tolerance=1e-5) == 2


def test_a_sum_of_many_elements_that_share_a_unit(x64, rng):
    """It makes a chain of operations that is longer than Python's stack is deep."""
    copies = lambda a: jnp.tile(a, 250).reshape(B, 250, H).sum(1)
    step = lambda w, h, x: jnp.tanh(x + copies(copies(copies(copies(copies(h))))).sum(1, keepdims=True) / 250**5)
    assert assert_agrees(scanned(step), *arrays(rng)) == 2


ACTIVATIONS = [
    "celu",
    "elu",
    "gelu",
    "hard_sigmoid",
    "hard_silu",
    "hard_tanh",
    "identity",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "mish",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "soft_sign",
    "softmax",
    "softplus",
    "sparse_plus",
    "sparse_sigmoid",
    "squareplus",
    "standardize",
    "tanh",
]


def test_every_activation(x64, rng):
    step = lambda w, h, x: jnp.tanh(sum(getattr(nn, name)(3 * h + x) for name in ACTIVATIONS) / 24 @ w)
    assert assert_agrees(scanned(step), *arrays(rng)) == 2


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_counters_keys_and_totals_among_the_carries(x64, rng, make_key, reverse):
    def run(scan, w, h, x):
        def step(carry, x):
            key, noise = jax.random.split(carry["key"])
            h = jnp.tanh(carry["h"] @ w + x * carry["t"] + jax.random.normal(noise, (B, H)) + carry["before"])
            new = {"h": h, "key": key, "t": carry["t"] + 2, "total": carry["total"] + h.sum(), "before": x}
            return new | {"same": carry["same"]}, (h, None, carry["t"], 1.5)

        init = {"h": h, "key": make_key(0), "t": 0, "total": 0.0, "before": h, "same": w}
        last, ys = scan(step, init, x, reverse=reverse)
        return last | {"key": jax.random.key_data(last["key"])}, ys

    assert assert_agrees(run, *arrays(rng)) == 3  # The keys have their own.


DIFFERENCES = {
    "of inputs": lambda a, b, eye: a - b,
    "from a product": lambda a, b, eye: a @ eye - b,
    "after a product": lambda a, b, eye: jnp.abs(a @ eye) - b,
    "as a sum": lambda a, b, eye: a @ eye + -b,
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_total_of_differences_does_not_cancel(rng, name):
    a, b = (1e4 + rng.normal(size=(2, 300, B, H))).astype("f")
    inputs = a, b, np.broadcast_to(np.eye(H, dtype="f"), (300, H, H))
    step = lambda carry, x: ((jnp.tanh(carry[0] + x[0]), carry[1] + DIFFERENCES[name](*x).sum(1)), None)
    (_, total), _ = jax.jit(partial(fused, step))((np.zeros((B, H), "f"), np.zeros(B, "f")), inputs)
    assert_close(total, (a.astype("d") - b).sum((0, 2)), 1e-5)


@pytest.mark.parametrize("weights_of", [jnp.sqrt, lambda w: jnp.exp(jnp.log(w) / 2)], ids=["sqrt", "log"])
def test_an_infinite_slope_gives_a_weight_the_gradient_that_lax_scan_does(rng, weights_of):
    w, x = rng.uniform(0.01, 0.1, (H, H)).astype("f"), rng.normal(size=(30, B, H)).astype("f")
    w[1, 2] = 0
    loss = lambda scan, w: scan(lambda h, x: (jnp.tanh(h @ weights_of(w) + x),) * 2, x[0], x)[1].sum()
    actual, expected = (jax.jit(jax.grad(partial(loss, scan)))(w) for scan in (fused, lax.scan))
    assert np.isnan(expected).sum() == 1
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_stacked_layers_in_one_step_run_one_after_another(x64, rng):
    def run(scan, w, h, x):
        def step(carry, x):
            lower = jnp.tanh(x + carry[0] @ w)
            return (lower, jnp.tanh(lower @ w[:, :2] + carry[1] @ w[:2, :2])), None

        return scan(step, (h, h[:, :2]), x)

    assert assert_agrees(run, *arrays(rng)) == 4


@pytest.mark.parametrize("steps, rows, width", [(0, B, H), (1, B, H), (T, 0, H), (T, B, 0), (T, 1, 1)])
@pytest.mark.parametrize("has_inputs", [False, True])
def test_empty_and_single_axes(x64, rng, steps, rows, width, has_inputs):
    def run(scan, w, h, x):
        step = lambda h, x: (jnp.tanh(h @ w + (1 if x is None else x)), h)
        return scan(step, h, x if has_inputs else None, steps)

    assert_agrees(run, *(rng.normal(size=shape) for shape in [(width, width), (rows, width), (steps, rows, width)]))


def test_a_weak_carry_takes_the_steps_type():
    x = np.ones((T, B), jnp.bfloat16)
    run = lambda scan: scan(lambda h, x: (jnp.tanh(h + x.sum()), h > 0.5), 0.0, x)
    assert jax.tree.map(jax.typeof, run(fused)) == jax.tree.map(jax.typeof, run(lax.scan))


def inner_loop(w, h, x):
    return lax.while_loop(lambda h: h.sum() > 1, lambda h: h / 2, h + x)


def printing(w, h, x):
    jax.debug.callback(lambda _: None, x)
    return jnp.tanh(h + x)


REFUSED = {
    "reduce_sum .* mixes rows": lambda w, h, x: jnp.tanh((h - h.mean(0)) @ w + x),
    "sort .* is not an operation that a kernel can do": lambda w, h, x: jnp.sort(h + x),
    "gather .* is not an operation": lambda w, h, x: x + jnp.take(w, h.argmax(1), 0),
    "dynamic_slice .* is not an operation": lambda w, h, x: x + h[:, index_of(h)][:, None],
    "while .* is not an operation": inner_loop,
    "dot_general .* has weights that change from step to step": lambda w, h, x: h @ (w + x[0]),
    "debug_callback .* has side effects": printing,
    "pure_callback .* cannot run for all steps at once": lambda w, h, x: h * jax.pure_callback(np.sin, x, x),
    "convert_element_type .* works on int8": lambda w, h, x: x + h.astype("int8").astype(x.dtype),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_names_the_operation_and_the_line(rng, reason):
    run, args = scanned(REFUSED[reason]), [a.astype("f") for a in arrays(rng)]
    pattern = reason.replace(" .* ", r" at \S*test_compiler.py:\d+.* ", 1)
    with pytest.raises(NotImplementedError, match=f"scan: implementation='fused' cannot run this call: {pattern}"):
        run(fused, *args)
    (line,) = jc.explain(partial(run, jc.scan), *args, platform="cpu")
    assert line.startswith("scan: xla (not fused: ") and "test_compiler.py:" in line
    assert_close(run(jc.scan, *args), run(lax.scan, *args), 0)


def test_a_gradient_that_cannot_be_fused_gets_its_own_line(rng):
    """JAX saves the weights of a branch at every step."""
    run = scanned(lambda w, h, x: lax.cond(x[0, 0] > 0, lambda: jnp.tanh(h @ w), lambda: h))
    w, h, _ = (a.astype("f") for a in arrays(rng))
    gradient = lambda scan: jax.grad(lambda w: run(scan, w, h, np.ones((100, B, H), "f"))[1].sum())
    forward, backward = jc.explain(gradient(jc.scan), w, platform="cpu")
    assert forward == "scan: fused" and backward.startswith("gradient of scan: xla (not fused: dot_general at")
    assert_close(gradient(jc.scan)(w), gradient(lax.scan)(w), 1e-4)
    with pytest.raises(NotImplementedError, match="weights that change from step to step"):
        gradient(fused)(w)


def test_a_refusal_within_a_library_names_the_line_that_called_it():
    cell = flax.linen.ConvLSTMCell(H, (3,))
    state = (jnp.zeros((B, 5, H)),) * 2
    params = cell.init(jax.random.key(0), state, state[0])
    with pytest.raises(NotImplementedError, match=r"conv_general_dilated at \S*test_compiler\.py:\d+"):
        fused(lambda state, x: cell.apply(params, state, x), state, jnp.zeros((T, B, 5, H)))


@pytest.mark.parametrize("check_vma", [False, True])
def test_a_scan_is_read_outside_its_shard_map(rng, check_vma):
    def loss(scan, w, x):
        run = lambda w, x: scanned(STEPS["low rank"])(scan, w, x[0], x)[1]
        mesh, by_row = jax.sharding.Mesh(jax.devices("cpu"), "d"), jax.P(None, "d")
        mapped = jax.shard_map(run, mesh=mesh, in_specs=(jax.P(), by_row), out_specs=by_row, check_vma=check_vma)
        return mapped(w, x).sum()

    args = rng.normal(0, 0.3, (H, H)).astype("f"), rng.normal(size=(64, 8, H)).astype("f")
    assert jc.explain(jax.grad(partial(loss, jc.scan)), *args, platform="cpu") == ["scan: fused"]
    plain = jax.grad(partial(loss, lax.scan))
    assert_close(jax.jit(jc.fuse_scans(plain, implementation="fused"))(*args), jax.jit(plain)(*args), 1e-4)


def long_chain(h):
    return reduce(lambda a, _: jnp.sin(a), range(201), h)


@pytest.mark.parametrize(
    "step, width, length, gpu, reason",
    [
        (jnp.tanh, 10**6, 2**24, "T4", None),
        (jnp.tanh, H, 2**24 + 1, "H100", "it takes at most 16777216 steps"),
        (lambda h: jnp.roll(h, 1), 200_000, T, "H100", "too large: it needs more than .* shared memory"),
        (lambda h: h @ jnp.eye(4096), 4096, T, "H100", "too large: its weights .* do not fit"),
        (lambda h: h @ jnp.eye(H), H, T, "T4", "needs compute capability 8.0"),
        (long_chain, H, T, "H100", "ends a chain of more than 200 operations"),
    ],
)
def test_limits(step, width, length, gpu, reason):
    run = lambda h: fused(lambda h, _: (step(h), None), h, length=length)
    with planning_for(GPUS[gpu]), pytest.raises(NotImplementedError, match=reason) if reason else nullcontext():
        jax.eval_shape(run, jax.ShapeDtypeStruct((1, width), "f"))


@pytest.mark.parametrize("is_carried", [False, True])
def test_a_step_with_a_token_is_left_to_lax_scan(rng, is_carried):
    def run(scan, h):
        step = lambda carry, _: ((jnp.tanh(carry[0]), carry[1]), None)
        own_token = lambda h, _: (jax.jit(lambda h: (jnp.tanh(h), lax.create_token()))(h)[0], None)
        return scan(step, (h, lax.create_token()), length=T)[0][0] if is_carried else scan(own_token, h, length=T)[0]

    h = rng.normal(size=(B, H)).astype("f")
    assert_close(jax.jit(partial(run, jc.scan))(h), jax.jit(partial(run, lax.scan))(h), 0)
    with pytest.raises(NotImplementedError, match="is not an array"):
        jax.eval_shape(partial(run, fused), h)


def test_keys_of_another_generator_are_refused():
    step = lambda h, key: (jnp.tanh(h + jax.random.normal(key, (B, H))), None)
    with pytest.raises(NotImplementedError, match="use threefry keys"):
        fused(step, jnp.zeros((B, H)), jax.random.split(jax.random.key(0, impl="rbg"), T))


@pytest.mark.parametrize(
    "arguments",
    [
        (lambda h, x: (h[:1], None), np.zeros(2), np.zeros(3)),
        (lambda h, x: h, 0.0, np.zeros(3)),
        (lambda h, x: (h, x), 0.0, (np.zeros(3), np.zeros(4))),
        (lambda h, x: (h, x), 0.0, np.zeros(3), 4),
        (lambda h, x: (h, x), 0.0, None),
        (lambda h, x: (h, x), 0.0, np.zeros(3), None, False, -1),
    ],
)
def test_errors_are_those_of_lax_scan(arguments):
    with pytest.raises((TypeError, ValueError)) as theirs:
        lax.scan(*arguments)
    with pytest.raises(theirs.type) as ours:
        jc.scan(*arguments)
    assert str(ours.value) == str(theirs.value)


def test_bad_implementations():
    call = partial(jc.scan, lambda h, x: (h, x), 0.0, np.zeros(3))
    with pytest.raises(NotImplementedError, match="cuDNN has no scan"):
        call(implementation="cudnn")
    with pytest.raises(ValueError, match="scan: implementation is 'cuda'"):
        call(implementation="cuda")
