"""A batch that is split over devices stays split, and weight gradients are summed.

Four CPU devices run "xla" and, through the stand-in, the native primitives' rules.
"""

import re
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn as jc
from all_operations.operations import KINDS, OPERATIONS, B, arguments, expected, function, loss, on_cpu, stack, train
from jax_cudnn._rnn import gradients as rnn_gradients
from support import assert_close
from support.stand_in import LAUNCHES, cpu_as_gpu, quick_compiles

ROWS = (P(), P("d"), P("d"))
FAMILIES = ["lstm", "ctc_loss", "ctc_align", "ctc_greedy_decode+ctc_label_spans", "conv_data_grad", "conv_transpose"]
PAIRS = [(name, "xla") for name in (*FAMILIES, "divisive_normalization", "rnnt_loss", "rnnt_joint_loss")] + KINDS
PAIRS += [("rnnt_loss", "fused"), ("ctc_beam_search", "fused")]
# Each has its own way to sum their gradients.
WITH_WEIGHTS = [("gru", "fused"), ("rnn", "cudnn"), ("conv_transpose", "cudnn"), ("scan", "fused")]
both_axis_types = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])


@pytest.fixture(scope="module", autouse=True)
def machine():
    with cpu_as_gpu(), quick_compiles():
        yield


def make_mesh(kind, **sizes):
    devices = np.reshape(jax.devices("cpu"), tuple(sizes.values()))
    return Mesh(devices, tuple(sizes), axis_types=(kind,) * len(sizes))


def place(mesh, args, specs=ROWS):
    return [jax.device_put(a, NamedSharding(mesh, spec)) for a, spec in zip(args, specs)]


def run_in_place(mesh, fn, args, rows, specs=ROWS):
    """Checks that no data moves but in sums, and that each device launches on its own `rows` rows, if any launches."""
    LAUNCHES.clear()
    with jax.set_mesh(mesh):
        args = place(mesh, args, specs)
        compiled = jax.jit(fn).lower(*args).compile()
        out = compiled(*args)
    assert not re.findall("all-gather|all-to-all|collective-permute", compiled.as_text())
    assert {count for _, count in LAUNCHES} == {rows} - {None}, LAUNCHES
    return out


@both_axis_types
@pytest.mark.parametrize("name, implementation", PAIRS)
def test_sharded_jit(name, implementation, kind):
    rows, args = None if implementation == "xla" else B // 4, arguments(name)
    out, gradients = run_in_place(make_mesh(kind, d=4), train(function(name, implementation)), args, rows)
    assert out.sharding.shard_shape(out.shape)[0] == B // 4
    assert_close((out, gradients), expected(name)(*args), 2e-5)


@both_axis_types
def test_the_factors_of_a_wide_layer_are_turned_on_each_device(kind):
    with mock.patch.multiple(rnn_gradients, _LEAST_GATES=0, _LEAST_WEIGHTS=0):
        jax.clear_caches()
        test_sharded_jit("gru", "fused", kind)
    jax.clear_caches()
    assert ("jax_cudnn_by_column", B // 4) in LAUNCHES


@pytest.mark.parametrize(
    "name, implementation, check_vma", [(*pair, True) for pair in PAIRS] + [(*pair, False) for pair in WITH_WEIGHTS]
)
def test_shard_map(name, implementation, check_vma):
    mapped = jax.shard_map(function(name, implementation), in_specs=ROWS, out_specs=P("d"), check_vma=check_vma)
    rows, args = None if implementation == "xla" else B // 4, arguments(name)
    assert_close(run_in_place(make_mesh(AxisType.Auto, d=4), train(mapped), args, rows), expected(name)(*args), 2e-5)


@both_axis_types
@pytest.mark.parametrize("name, implementation", WITH_WEIGHTS)
def test_an_ensemble_on_one_mesh_axis_and_the_batch_on_another(name, implementation, kind):
    _, *data = arguments(name)
    members = [arguments(name, seed)[0] for seed in range(2)]
    fn, specs = jax.vmap(train(function(name, implementation)), (0, None, None)), (P("e"), *ROWS[1:])
    actual = run_in_place(make_mesh(kind, e=2, d=2), fn, (stack(members), *data), B // 2, specs)
    assert_close(actual, stack([expected(name)(weights, *data) for weights in members]), 2e-5)


@both_axis_types
@pytest.mark.parametrize("name, implementation", WITH_WEIGHTS)
def test_grad_of_vmap_over_a_sharded_axis(name, implementation, kind):
    weights, batches = arguments(name)[0], [arguments(name, seed)[1:] for seed in range(4)]
    fn = train(jax.vmap(function(name, implementation), (None, 0, 0)))
    out, (d_weights, d_inputs) = stack([expected(name)(weights, *batch) for batch in batches])
    actual = run_in_place(make_mesh(kind, d=4), fn, (weights, *stack(batches)), B)
    assert_close(actual, (out, (jax.tree.map(lambda g: g.sum(0), d_weights), d_inputs)), 2e-5)


@pytest.mark.parametrize("how", ["explicit", "shard_map"])
@pytest.mark.parametrize("name, implementation", [("rnn", "fused"), ("conv_transpose", "cudnn"), ("scan", "fused")])
def test_second_derivatives(name, implementation, how):
    def second(fn):
        penalty = lambda *args: sum((g**2).sum() for g in jax.tree.leaves(jax.grad(loss(fn), (0, 1))(*args)))
        return jax.grad(penalty, (0, 1))

    fn, args = function(name, implementation), arguments(name)
    fn = jax.shard_map(fn, in_specs=ROWS, out_specs=P("d")) if how == "shard_map" else fn
    actual = run_in_place(make_mesh(AxisType.Explicit, d=4), second(fn), args, B // 4)
    assert_close(actual, on_cpu(second(function(name, "xla")))(*args), 2e-5)


@both_axis_types
def test_other_axes_are_gathered(kind):
    mesh, args = make_mesh(kind, d=2, e=2), arguments("conv_transpose")
    with jax.set_mesh(mesh):
        placed = place(mesh, args, (P(None, None, None, "e"), P("d", "e"), P()))
        actual = jax.jit(train(function("conv_transpose", "cudnn")))(*placed)
    assert_close(actual, expected("conv_transpose")(*args), 2e-5)


@both_axis_types
def test_shard_map_over_some_axes(kind):
    mapped = jax.shard_map(function("rnn", "cudnn"), in_specs=ROWS, out_specs=P("d"), axis_names={"d"})
    actual = run_in_place(make_mesh(kind, d=2, e=2), train(mapped), arguments("rnn"), B // 2)
    assert_close(actual, expected("rnn")(*arguments("rnn")), 2e-5)


def test_sharding_that_starts_inside_jit_with_no_mesh_context():
    by_row, fn = NamedSharding(make_mesh(AxisType.Auto, d=4), P("d")), function("rnn", "cudnn")
    constrained = lambda weights, inputs, lengths: fn(weights, lax.with_sharding_constraint(inputs, by_row), lengths)
    LAUNCHES.clear()
    assert_close(jax.jit(train(constrained))(*arguments("rnn")), expected("rnn")(*arguments("rnn")), 2e-5)
    assert ("jax_cudnn_rnn_cudnn_bwd", B // 4) in LAUNCHES


@both_axis_types
def test_eager_call_on_sharded_arrays(kind):
    weights, (x, h), lengths = args = arguments("gru")
    call = partial(OPERATIONS["gru"].call, implementation=None)
    actual = call(weights, (*place(make_mesh(kind, d=4), [x], [P("d")]), h), lengths)
    assert actual[0].sharding.shard_shape(actual[0].shape)[0] == B // 4
    assert_close(actual, call(*args), 2e-5)


def test_export_needs_shard_map():
    mesh, fn, args = make_mesh(AxisType.Auto, d=4), function("rnn", "cudnn"), arguments("rnn")
    export = lambda fn: jax.export.export(jax.jit(fn), platforms=["cpu"], disabled_checks=jc.export_checks())
    with pytest.raises(NotImplementedError, match=r"inside jax\.shard_map"):
        export(fn)(*place(mesh, args))
    exported = export(train(jax.shard_map(fn, mesh=mesh, in_specs=ROWS, out_specs=P("d"))))(*place(mesh, args))
    actual = jax.export.deserialize(exported.serialize()).call(*place(mesh, args))
    assert_close(actual, expected("rnn")(*args), 2e-5)
