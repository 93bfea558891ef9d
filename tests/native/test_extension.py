"""Each way in which native code can be unavailable names its cause and its fix, and the default moves on."""

import dataclasses
import importlib.util
import subprocess
import types
import warnings

import jax
import numpy as np
import pytest

import jax_cudnn as jc
from all_operations.operations import arguments, expected, function, train
from ctc import oracle as ctc_oracle
from jax_cudnn import __main__ as self_check
from jax_cudnn._core import extension
from jax_cudnn._cuda import cache, compiler, gpu, nvrtc
from support import assert_close, kernels_in, lower_for_cuda, stand_in
from support.gpus import GPUS

ARGS = np.ones((1, 2, 1), "f"), [jc.CellWeights(np.ones((4, 1), "f"), np.ones((4, 1), "f"))]


@pytest.fixture(autouse=True)
def uncached(monkeypatch):
    for name in ("obstacle", "cudnn_obstacle", "cudnn_version"):
        monkeypatch.setattr(extension, name, getattr(extension, name).__wrapped__)
    monkeypatch.setattr(nvrtc, "_search", nvrtc._search.__wrapped__)
    monkeypatch.setattr(extension, "_warned", set())
    monkeypatch.setattr(gpu, "present", list)


@pytest.fixture
def machine(monkeypatch):
    """Plays a machine with a GPU and the extension."""

    def play(cuda=13000, capability="9.0", driver=13000, cudnn=91900):
        def load_cudnn(file):
            if cudnn is None:
                raise RuntimeError("libcudnn.so.9: cannot open shared object file")
            return cudnn

        client = types.SimpleNamespace(platform_version=f"PJRT C API\ncuda {cuda}", local_devices=lambda: [device])
        device = types.SimpleNamespace(client=client, compute_capability=capability)
        monkeypatch.setattr(extension, "gpu", lambda: device)
        monkeypatch.setattr(extension, "driver_version", lambda: driver)
        monkeypatch.setattr(extension, "load", lambda: types.SimpleNamespace(load_cudnn=load_cudnn, targets=dict))

    return play


def trace(implementation):
    return jax.eval_shape(lambda: jc.lstm(*ARGS, implementation=implementation))


@pytest.mark.parametrize(
    "setting, message",
    [
        (dict(driver=11080), "supports only CUDA 11; update it to 525"),
        (dict(capability="7.0"), r"is 7.0; native code needs 7.5 \(Turing\)"),
        (dict(cudnn=None), r"cuDNN 9 is missing .*pip install 'jax-cudnn\[cuda13\]'"),
        (dict(cudnn=None, cuda=12090), r"cuDNN 9 is missing .*pip install 'jax-cudnn\[cuda12\]'"),
        (dict(cudnn=91200), r"cuDNN is 9.12, and 9.19 or later is needed; .*\[cuda13\]"),
    ],
)
def test_an_unfit_machine(machine, setting, message):
    machine(**setting)
    with pytest.raises(NotImplementedError, match=message):
        trace("cudnn")


def test_a_t4_with_cuda_12_is_fit(machine):
    machine(cuda=12090, capability="7.5", driver=12020)
    assert extension.obstacle() is None and extension.cudnn_obstacle() is None


@pytest.mark.compiler
def test_our_kernels_need_no_cudnn(machine):
    machine(cudnn=None)
    assert jc.explain(jc.lstm, *ARGS, platform="cuda") == ["lstm: fused"]


@pytest.mark.extension
def test_the_extension_links_none_of_nvidias_libraries():
    linked = subprocess.check_output(["ldd", extension.load().__file__], text=True)
    assert "libc.so" in linked and "libcu" not in linked and "libnv" not in linked


def test_two_mixed_cudnns(machine, monkeypatch):
    machine()
    monkeypatch.setattr(extension, "_mapped_files", lambda: ["/a/libcudnn.so.9", "/a/libcudnn_ops.so.9", "/b/libc.so"])
    assert extension.cudnn_obstacle() is None
    monkeypatch.setattr(extension, "_mapped_files", lambda: ["/a/libcudnn.so.9", "/b/libcudnn_graph.so.9.14.0"])
    with pytest.raises(NotImplementedError, match=r"mixed, from /a and /b; .* LD_LIBRARY_PATH"):
        trace("cudnn")


@pytest.mark.compiler
def test_two_mixed_cudnns_stop_the_gradients_of_a_fused_convolution_that_needs_them(machine, monkeypatch):
    machine()
    monkeypatch.setattr(extension, "cudnn_obstacle", lambda: "two cuDNNs are mixed")
    x, kernel = np.ones((1, 4, 8), "f"), np.ones((2, 3, 8), "f")
    loss = lambda x, name="fused", **more: jc.conv_transpose(x, kernel, strides=2, implementation=name, **more).sum()
    with pytest.warns(RuntimeWarning, match="mixed"):
        assert "@jax_cudnn" not in lower_for_cuda(lambda x: loss(x, None), x)
    assert kernels_in(lower_for_cuda(loss, x))
    assert "@jax_cudnn_conv" not in lower_for_cuda(jax.grad(loss), x)
    with pytest.raises(NotImplementedError, match="mixed"):
        lower_for_cuda(jax.grad(lambda x: loss(x, precision="highest")), x)


@pytest.mark.compiler
def test_mixed_gpus_are_declined(machine, monkeypatch):
    machine()
    monkeypatch.setattr(gpu, "present", lambda: [GPUS["H100"], dataclasses.replace(GPUS["H100"], name="H200")])
    trace("fused")
    monkeypatch.setattr(gpu, "present", lambda: [GPUS["H100"], GPUS["A100"], GPUS["A100"]])
    with pytest.raises(NotImplementedError, match="has NVIDIA H100 and A100; set CUDA_VISIBLE_DEVICES"):
        trace("fused")
    trace("cudnn")


def test_a_driver_that_cannot_describe_the_gpu(machine, monkeypatch):
    def fail(ordinal):
        raise RuntimeError("the NVIDIA driver cannot describe the GPU: PTX JIT compilation was disabled")

    machine()
    monkeypatch.setattr(extension, "load", lambda: types.SimpleNamespace(describe_device=fail))
    monkeypatch.setattr(jax, "local_devices", lambda backend: [types.SimpleNamespace(local_hardware_id=0)])
    monkeypatch.setattr(gpu, "_query", gpu._query.__wrapped__)
    with pytest.raises(NotImplementedError, match=r"cannot describe the GPU.*CUDA_DISABLE_PTX_JIT"):
        trace("fused")


def warnings_of(fn):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = fn()
    return result, [str(warning.message) for warning in caught if warning.category is RuntimeWarning]


def test_a_gpu_user_without_the_extension_is_warned_once(monkeypatch):
    monkeypatch.setattr(extension, "_MODULE", "jax_cudnn._absent")
    monkeypatch.setattr(extension, "load", extension.load.__wrapped__)
    monkeypatch.setattr(extension, "gpu", object)
    results, (warning,) = warnings_of(lambda: [jc.lstm(*ARGS)[0] for _ in range(2)])
    assert "without its CUDA extension" in warning
    np.testing.assert_array_equal(results[1], jc.lstm(*ARGS, implementation="xla")[0])


def test_a_missing_nvrtc(machine, monkeypatch, tmp_path):
    machine(cuda=12090)
    monkeypatch.setenv("JAX_CUDNN_NVRTC", str(tmp_path / "absent.so"))
    with pytest.raises(NotImplementedError, match=r"NVRTC 12.4 or later.* is missing .*absent.so.*jax-cudnn\[cuda12\]"):
        trace("fused")
    logits = np.ones((1, 3, 3), "f")
    lines, (warning,) = warnings_of(
        lambda: [*jc.explain(jc.lstm, *ARGS, platform="cuda"), *jc.explain(jc.ctc_loss, logits, [[1]], platform="cuda")]
    )
    assert "NVRTC" in warning and len(lines) == 2 and all("not fused: NVRTC" in line for line in lines)


@pytest.mark.parametrize("driver, majors", [(12040, {"12"}), (13000, {"12", "13"}), (0, {"12", "13"})])
def test_no_nvrtc_is_newer_than_the_driver(machine, monkeypatch, driver, majors):
    machine(driver=driver)
    monkeypatch.delenv("JAX_CUDNN_NVRTC", raising=False)
    assert {file.rpartition(".")[2] for file in nvrtc._candidates()} == majors


@pytest.mark.compiler
@pytest.mark.parametrize("name", ["lstm", "ctc_loss", "ctc_align", "divisive_normalization"])
def test_the_default_outlives_a_compiler_that_fails(monkeypatch, name):
    """The real launches are traced, for a CPU, with one bad option for NVRTC."""
    monkeypatch.setattr(compiler, "build", compiler.build.__wrapped__)
    monkeypatch.setattr(compiler, "options_for", lambda gpu: ["--no-such-option"])
    monkeypatch.setattr(extension, "PLATFORM", "cpu")
    for kernel in stand_in.native_kernels():
        monkeypatch.setattr(kernel, "failures", {})
    jax.clear_caches()
    with stand_in.all_installed(), jax.default_device(jax.devices("cpu")[0]):
        with pytest.raises(NotImplementedError, match=r"(?s)could not compile .*Reinstall.*no-such-option"):
            jax.jit(function(name, "fused"))(*arguments(name))
        actual, (warning,) = warnings_of(lambda: jax.jit(train(function(name, None)))(*arguments(name)))
        assert "could not compile" in warning
        assert_close(actual, expected(name)(*arguments(name)), 2e-5)
    jax.clear_caches()


def fail_to_compile(*_):
    raise extension.CompileError("it could not compile")


@pytest.mark.parametrize("name, broken", [("lstm", "lstm_fwd"), ("lstm", "lstm_bwd"), ("conv_transpose", "data_grad")])
def test_the_default_outlives_one_kernel_that_fails(monkeypatch, name, broken):
    """A backward kernel must not read residuals that were never made."""
    with stand_in.cpu_as_gpu(), monkeypatch.context() as patch:
        for kernel in stand_in.native_kernels():
            patch.setattr(kernel, "failures", {})
            if kernel.primitive.name.endswith(broken):
                patch.setattr(kernel, "launch", fail_to_compile)
        actual, (warning,) = warnings_of(lambda: jax.jit(train(function(name, None)))(*arguments(name)))
        assert "could not compile" in warning
        assert_close(actual, expected(name)(*arguments(name)), 2e-5)


@pytest.mark.parametrize("implementation, frames", [("fused", 3), (None, 4)], ids=["named", "another problem"])
def test_a_failure_to_compile_spares_other_calls(monkeypatch, implementation, frames):
    logits = np.zeros((1, frames, 3), "f")

    def gradient(implementation, logits):
        return jax.jit(jax.grad(lambda x: jc.ctc_loss(x, [[1]], implementation=implementation).sum()))(logits)

    with stand_in.cpu_as_gpu():
        with monkeypatch.context() as broken:
            for kernel in stand_in.native_kernels():
                monkeypatch.setattr(kernel, "failures", {})
                broken.setattr(kernel, "launch", fail_to_compile)
            assert warnings_of(lambda: gradient(None, logits[:, :3]))[1]
        stand_in.LAUNCHES.clear()
        assert_close(gradient(implementation, logits), ctc_oracle.loss(logits, [[1]])[1], 1e-5)
    assert [name[-3:] for name, _ in stand_in.LAUNCHES] == ["fwd", "bwd"]


def test_no_gpu(machine, monkeypatch):
    machine(driver=0)
    assert "no NVIDIA driver" in extension.why_no_gpu()
    machine(driver=12040)
    monkeypatch.setattr(extension, "gpu", lambda: None)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "JAX was installed without CUDA; run pip install 'jax-cudnn[cuda12]'" in extension.why_no_gpu()


def test_the_self_check_passes_and_can_fail(monkeypatch, capsys):
    monkeypatch.undo()
    assert self_check.main() == 0
    report = capsys.readouterr().out
    assert report.count("xla ok") == 4 and f"kernel cache: {cache.folder()}\n" in report
    call, x, value, gradient = self_check._CHECKS["lstm"]
    monkeypatch.setattr(self_check, "_CHECKS", {"lstm": (call, x, value, gradient * 1.01)})
    assert self_check.main() == 1
