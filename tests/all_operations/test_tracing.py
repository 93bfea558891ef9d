"""What is traced, lowered and imported, and how often."""

import gc
import re
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_cudnn as jc
import jax_cudnn.linen
from all_operations.operations import KINDS, OPERATIONS, PAIRS, arguments, expected, function, loss, stack, train
from jax_cudnn._core import extension
from support import assert_close, implementations, kernels_in, lower_for_cuda


def targets(text):
    """Our kernels and cuDNN's handlers, in a lowered program."""
    return sorted(kernels_in(text) + re.findall(r"custom_call @(jax_cudnn_(?!launch)\w+)", text))


def run_python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.extension
def test_the_extension_has_exactly_the_targets_that_are_called():
    calls = [(name, implementation) for name, implementation in PAIRS if implementation == "cudnn"] + [
        ("lstm", "fused")
    ]
    programs = [lower_for_cuda(train(function(*call)), *arguments(call[0])) for call in calls]
    assert set(re.findall(r"custom_call @(jax_cudnn_\w+)", "".join(programs))) == set(extension.load().targets())


def test_import_loads_no_framework_and_no_backend():
    output = run_python("""
import sys, jax, jax_cudnn, jax_cudnn.interop
assert not {"flax", "torch", "keras", "optax", "jax_cudnn._native"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # Raises once any backend has started.
sys.modules["flax"] = None
for name in ("jax_cudnn.nnx", "jax_cudnn.linen"):
    try:
        __import__(name)
    except ImportError as error:
        print(error)
""")
    assert output.count("pip install 'jax-cudnn[flax]'") == 2


@pytest.mark.extension
@pytest.mark.parametrize("name, implementation", PAIRS)
def test_x64_mixes_no_dtypes(x64, name, implementation):
    """It makes int64 of a bare `arange`, which strict promotion then refuses beside int32."""
    lower_for_cuda(train(function(name, implementation)), *arguments(name))


@pytest.mark.parametrize("name", [name for name, implementation in PAIRS if implementation == "fused"])
def test_vmap_is_one_launch(installed, name):
    """Over data and over an ensemble of weights, in both orders with `grad`."""
    fn, args = function(name, "fused"), arguments(name)
    mapped = jax.vmap(train(jax.vmap(fn, (None, 0, 0))), (0, None, None), axis_size=3)
    plain, text = lower_for_cuda(train(fn), *args), lower_for_cuda(mapped, stack([args[0]] * 3), *stack([args[1:]] * 2))
    if "conv" in name:  # A pass may be a matrix product in one program, and two passes may share a kernel.
        assert 0 < len(targets(text)) <= 3
        return
    assert 0 < len(targets(text)) <= len(targets(plain))
    repeats = len(targets(text)) - len(set(targets(text)))
    # The joint loss makes its activations in both passes, and a scan's kernels all have one name.
    assert repeats == (name == "rnnt_joint_loss") or name == "scan"
    assert "stablehlo.while" not in text


@pytest.mark.parametrize("name", ["rnn", "ctc_loss", "conv_transpose", "local_response_normalization"])
def test_a_second_eager_call_neither_traces_nor_compiles(name):
    call = lambda *args: OPERATIONS[name].call(*args, None)
    gradient = jax.grad(lambda *args: jax.tree.leaves(call(*args))[0].sum(), 1)
    events, counts = [], []
    listener = lambda event, *_, **__: events.append(event)
    jax.monitoring.register_event_duration_secs_listener(listener)
    jax.clear_caches()
    for seed in range(2):
        call(*arguments(name, seed)), gradient(*arguments(name, seed))
        counts.append(len(events))
    jax.monitoring.unregister_event_duration_listener(listener)
    assert 0 < counts[0] == counts[1], events[counts[0] :]


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_tracing_and_lowering_take_at_most_twice_as_long_as_flaxs(installed, platform):
    class Flax(nn.Module):
        @nn.compact
        def __call__(self, x, lengths):
            for _ in range(3):
                _, x = nn.RNN(nn.OptimizedLSTMCell(256))(x, seq_lengths=lengths, return_carry=True)
            return x, None

    def seconds(model, x=jax.ShapeDtypeStruct((32, 100, 80), np.float32), lengths=np.full(32, 50)):  # noqa: B008
        variables = jax.eval_shape(model.init, jax.random.key(0), x, lengths=lengths)
        gradient = jax.grad(lambda variables, x, lengths: model.apply(variables, x, lengths=lengths)[0].sum())
        jax.clear_caches()
        gc.collect()  # Late in the suite, one full collection takes as long as the tracing.
        start = time.process_time()
        jax.jit(gradient).trace(variables, x, lengths).lower(lowering_platforms=(platform,))
        return time.process_time() - start

    ours, flax = np.min([[seconds(jax_cudnn.linen.LSTM(256, 3)), seconds(Flax())] for _ in range(3)], 0)
    print(f"{platform}: jax_cudnn {ours:.3f} s, Flax {flax:.3f} s")
    assert ours <= 2 * flax


def model(weights, inputs, lengths):
    y = function("lstm", None)(weights, inputs, lengths)
    return jc.local_response_normalization(y[:, None], implementation="xla")


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        lambda f: jax.jit(jax.jit(f)),
        lambda f: jax.grad(loss(f)),
        lambda f: jax.grad(loss(jax.jit(f))),
        lambda f: jax.grad(loss(jax.checkpoint(f))),
        lambda f: jax.grad(lambda *a: jax.grad(loss(f))(*a)[0].w_hh.sum()),
        lambda f: lambda w, *rest: jax.jvp(lambda w: f(w, *rest), (w,), (w,)),
        lambda f: lambda *a: jax.vmap(jax.grad(loss(f)))(*jax.tree.map(lambda v: v[None], a)),
        lambda f: jax.grad(lambda *a: lax.scan(lambda s, _: (s + loss(f)(*a), None), 0.0, length=2)[0]),
        lambda f: jax.grad(lambda *a: lax.cond(a[2][0] > 0, loss(f), lambda *_: 0.0, *a)),
    ],
    ids=["plain", "jit", "grad", "grad-jit", "checkpoint", "grad-grad", "jvp", "vmap", "scan", "cond"],
)
def test_explain_lists_each_operation_once(installed, transform):
    lines = jc.explain(transform(model), *arguments("lstm"), platform="cuda")
    assert sorted(lines) == ["local_response_normalization: xla (as asked)", "lstm: fused"]


def test_explain_gives_reasons(installed):
    weights, (x, *_), _ = arguments("lstm")
    fn = lambda x: jc.lstm(x[:, :1], weights, resets=x[:, :1, 0] > 0)
    assert re.fullmatch(
        r"lstm: xla \(not fused: .*single step; not cudnn: .*resets\)", str(jc.explain(fn, x, platform="cuda"))
    )
    on_cpu = jax.device_put(x, jax.devices("cpu")[0])
    assert "this call is for cpu" in str(jc.explain(fn, on_cpu))
    with jax.default_device(jax.devices("cpu")[0]):
        assert "this call is for cpu" in str(jc.explain(fn, x))
    assert jc.explain(jnp.sin, x) == []
    with pytest.raises(ValueError, match="platform is 'nvidia'"):
        jc.explain(fn, x, platform="nvidia")


@pytest.mark.parametrize("platform", ["cpu", "rocm", "tpu"])
def test_the_lowering_platform_decides(installed, platform):
    lower = lambda implementation: (
        jax.jit(train(function("rnn", implementation))).trace(*arguments("rnn")).lower(lowering_platforms=(platform,))
    )
    assert not targets(lower(None).as_text())
    with pytest.raises(NotImplementedError, match=f"need an NVIDIA GPU, and this call is for {platform}"):
        lower("fused")


@implementations("xla", "fused")
def test_disable_jit(implementation):
    name = "local_response_normalization"
    with jax.disable_jit():
        actual = train(function(name, implementation))(*arguments(name))
    assert_close(actual, expected(name)(*arguments(name)), 1e-4)


def export(fn, args, **options):
    exported = jax.export.export(jax.jit(fn), disabled_checks=jc.export_checks(), **options)(*args)
    return jax.export.deserialize(exported.serialize())


@pytest.mark.extension
@pytest.mark.parametrize("name", ["lstm", "ctc_loss"])
def test_export_for_several_platforms(name):
    exported = export(train(function(name, None)), arguments(name), platforms=("cpu", "cuda", "tpu"))
    assert targets(exported.mlir_module())
    for device in {jax.devices("cpu")[0], jax.devices()[0]}:
        assert_close(exported.call(*jax.device_put(arguments(name), device)), expected(name)(*arguments(name)), 5e-3)


@pytest.mark.parametrize("name", [name for name, _ in KINDS])
def test_export_with_a_symbolic_batch(installed, name):
    args, call = arguments(name), OPERATIONS[name].call
    specs = jax.export.symbolic_args_specs(args, ("...", "b, ...", "b, ..."))
    fn = lambda implementation: jax.jit(lambda *args: call(*args, implementation))
    exported = jax.export.export(fn(None), platforms=("cpu", "cuda"))(*specs)
    assert_close(exported.call(*args), fn("xla")(*args), 5e-3)
    with pytest.raises(NotImplementedError, match="static shapes"):
        jax.export.export(fn("fused"), platforms=("cuda",))(*specs)


def test_export_of_vmap_over_a_symbolic_axis(installed):
    args = stack([arguments("rnn")] * 2)
    specs = jax.export.symbolic_args_specs(args, "n, ...")
    fn = jax.jit(jax.vmap(lambda *args: OPERATIONS["rnn"].call(*args, None)))
    assert jax.export.export(fn, platforms=("cpu",))(*specs).out_avals[0].shape[0] == specs[2].shape[0]
    with pytest.raises(NotImplementedError, match="vmap maps an axis of symbolic size"):
        jax.export.export(fn, platforms=("cuda",))(*specs)


@pytest.mark.gpu
def test_an_export_runs_in_a_new_process(tmp_path):
    x = np.arange(4, dtype=np.float32).reshape(1, 1, 4)
    fn = lambda x: jc.local_response_normalization(x, alpha=1.0, implementation="fused").sum()
    (tmp_path / "program").write_bytes(export(fn, [x]).serialize())
    output = run_python(f"""
import pathlib, jax, jax_cudnn, numpy
jax_cudnn.register_targets()
program = jax.export.deserialize(bytearray(pathlib.Path({str(tmp_path / "program")!r}).read_bytes()))
print(program.call(numpy.array({x.tolist()}, "float32")))
""")
    assert float(output) == pytest.approx(float(fn(x)), rel=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("name, implementation", KINDS)
def test_real_kernels_on_explicit_axes_and_in_shard_map(name, implementation):
    """On every GPU there is, up to four."""
    devices = jax.devices()[: max(n for n in (1, 2, 4) if n <= jax.device_count())]
    fn, specs = function(name, implementation), (P(), P("d"), P("d"))
    both = jax.jit(lambda *args: [train(f)(*args) for f in (fn, jax.shard_map(fn, in_specs=specs, out_specs=P("d")))])
    with jax.set_mesh(jax.sharding.Mesh(devices, ("d",), axis_types=(AxisType.Explicit,))):
        actual = both(*map(jax.device_put, arguments(name), specs))
    assert_close(actual, [expected(name)(*arguments(name))] * 2, 5e-3)
