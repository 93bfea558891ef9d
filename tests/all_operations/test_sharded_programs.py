"""Programs for several devices: the persistent cache, several meshes, abstract meshes, and the older partitioner."""

import os
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn as jc
from all_operations.operations import KINDS, OPERATIONS, B, arguments, expected, function, train
from all_operations.test_sharding import ROWS, WITH_WEIGHTS, make_mesh, place, run_in_place
from jax_cudnn._core import extension, kernel
from jax_cudnn._core.kernel import Kernel
from support import assert_close
from support.stand_in import cpu_as_gpu, quick_compiles


@pytest.fixture(scope="module", autouse=True)
def machine():
    with cpu_as_gpu(), quick_compiles():
        yield


def fingerprints(fn, args):
    text = jax.jit(lambda *args: fn(*args)).lower(*place(make_mesh(AxisType.Auto, d=4), args)).as_text()
    calls = [line for line in text.splitlines() if "@CustomSPMDPartitioning" in line]
    return [re.search(r'jax_cudnn_call = "(\w+)"', line)[1] for line in calls]


CACHED = """
import jax, numpy as np, jax_cudnn as jc, sys
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
from support.stand_in import LAUNCHES, cpu_as_gpu
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("/cache_hits")))
with cpu_as_gpu():
    for kind in (AxisType.Explicit, AxisType.Auto):
        jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", kind == AxisType.Auto)
        mesh = Mesh(jax.devices("cpu"), ("d",), axis_types=(kind,))
        x = jax.device_put(np.full((2, 1, 1), 2, "f"), NamedSharding(mesh, PartitionSpec("d")))
        for alpha in map(float, sys.argv[2:]):
            hits.clear()
            y = jax.jit(lambda x: jc.local_response_normalization(x, alpha=alpha, implementation="fused"))(x)
            print(np.asarray(y)[1, 0, 0], sum(hits))
"""


def test_the_persistent_cache_hits_for_the_same_call_only(tmp_path):
    def process(*alphas):
        paths = [str(Path(__file__).parents[1]), str(Path(jc.__file__).parents[1])]
        env = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(paths)}
        command = [sys.executable, "-c", CACHED, tmp_path, *map(str, alphas)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120, env=env)
        assert result.returncode == 0, result.stderr
        return np.array(result.stdout.split(), float).reshape(-1, 2)

    lrn = lambda alpha: 2 / (2 + alpha / 5 * 4) ** 0.75
    np.testing.assert_allclose(process(1e-4), [[lrn(1e-4), 0]] * 2, 1e-5)
    np.testing.assert_allclose(process(1, 1e-4), [[lrn(1), 0], [lrn(1e-4), 1]] * 2, 1e-5)


@pytest.mark.parametrize("name", [name for name, op in OPERATIONS.items() if "fused" in op.implementations])
def test_every_kernel_shows_its_whole_problem_and_no_address(name):
    jax.clear_caches()
    with mock.patch.object(Kernel, "_fingerprint", autospec=True, side_effect=Kernel._fingerprint) as spy:
        found = fingerprints(train(function(name, "fused")), arguments(name))
    assert found and spy.called
    assert len(set(found)) == len(found)
    for _, call in (each.args for each in spy.call_args_list):
        assert " at 0x" not in repr(call)
        assert all(f"{field}=" in repr(call) for field in call.problem.__dataclass_fields__)


def test_the_source_the_gpu_and_the_settings_show(monkeypatch, tmp_path):
    def current():
        jax.clear_caches()
        return fingerprints(function("conv_transpose", "fused"), arguments("conv_transpose"))[0]

    seen = [current()]
    assert current() == seen[0]
    edited = shutil.copytree(kernel._PACKAGE, tmp_path / "jax_cudnn")
    next(edited.rglob("*.cuh")).write_text("")
    monkeypatch.setattr(kernel, "_PACKAGE", edited)
    seen.append(current())
    monkeypatch.setattr(extension, "gpu", lambda: types.SimpleNamespace(device_kind="T4", core_count=40))
    seen.append(current())
    monkeypatch.setenv("JAX_CUDNN_AUTOTUNE", "0" if os.getenv("JAX_CUDNN_AUTOTUNE") != "0" else "1")
    assert len({*seen, current()}) == 4


def on_known_axes(how, name, implementation):
    """A mesh, and a training step in which types tell how the kernels are split."""
    mesh, fn = make_mesh(AxisType.Explicit if how == "explicit" else AxisType.Auto, d=4), function(name, implementation)
    if how == "shard_map":
        return mesh, train(jax.shard_map(fn, mesh=mesh.abstract_mesh, in_specs=ROWS, out_specs=P("d")))
    return mesh, train(fn)


both_ways = pytest.mark.parametrize("how", ["explicit", "shard_map"])
two_kinds = pytest.mark.parametrize(
    "name, implementation", [("rnn", "fused"), ("conv_transpose", None), ("scan", "fused")]
)


@both_ways
@two_kinds
def test_two_meshes_in_one_jit(name, implementation, how):
    mesh, step = on_known_axes(how, name, implementation)
    other = jax.device_put(np.ones((2, 2), "f"), NamedSharding(make_mesh(AxisType.Auto, a=2, b=2), P("a", "b")))

    def both(other, *args):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            trained = step(*args)
        return trained, 2 * other

    actual = jax.jit(both)(other, *place(mesh, arguments(name)))
    assert_close(actual, (expected(name)(*arguments(name)), np.full((2, 2), 2)), 2e-5)


@both_ways
@two_kinds
def test_lowering_and_export_on_an_abstract_mesh(name, implementation, how):
    (mesh, step), args = on_known_axes(how, name, implementation), arguments(name)
    abstract = lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding.update(mesh=mesh.abstract_mesh))
    specs = jax.tree.map(abstract, place(mesh, args))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        exported = jax.export.export(jax.jit(step), platforms=["cpu"])(*specs)
    with jax.set_mesh(mesh):
        assert_close(exported.call(*place(mesh, args)), expected(name)(*args), 2e-5)


@pytest.fixture
def gspmd():
    jax.config.update("jax_use_shardy_partitioner", False)
    yield
    jax.config.update("jax_use_shardy_partitioner", True)


@pytest.mark.parametrize(
    "name, implementation, kind",
    [(*pair, AxisType.Auto) for pair in [WITH_WEIGHTS[2], KINDS[1], KINDS[2]]]
    + [("conv_transpose", None, AxisType.Explicit)],
)
def test_without_shardy(gspmd, name, implementation, kind):
    actual = run_in_place(make_mesh(kind, d=4), train(function(name, implementation)), arguments(name), B // 4)
    assert_close(actual, expected(name)(*arguments(name)), 2e-5)


@pytest.mark.parametrize("name, implementation", [("ctc_loss", "xla"), ("ctc_loss", None), ("ctc_align", "xla")])
def test_explicit_axes_need_no_mesh_to_be_set(name, implementation):
    fn, args = function(name, implementation), arguments(name)
    placed = place(make_mesh(AxisType.Explicit, d=4), args)
    assert_close(jax.jit(train(fn))(*placed), expected(name)(*args), 2e-5)
