"""Each way in which native code can be unavailable names its cause and its fix."""

import ctypes
import importlib
import importlib.util
import types
import warnings

import jax
import numpy as np
import pytest
from support import lower_for_cuda

import jax_cudnn as jc
from jax_cudnn import __main__ as self_check
from jax_cudnn._core import dispatch, extension

ARGS = np.ones((1, 2, 1), "f"), [jc.CellWeights(np.ones((4, 1), "f"), np.ones((4, 1), "f"))]


@pytest.fixture(autouse=True)
def uncached(monkeypatch):
    for name in ("load", "obstacle", "cudnn_obstacle"):
        monkeypatch.setattr(extension, name, getattr(extension, name).__wrapped__)
    dispatch._warn_once.cache_clear()


@pytest.fixture
def machine(monkeypatch):
    """Plays a machine with a GPU and the extension."""

    def play(cuda="13000", capability="9.0", driver=13000):
        client = types.SimpleNamespace(platform_version=f"PJRT C API\ncuda {cuda}")
        gpu = types.SimpleNamespace(client=client, compute_capability=capability, core_count=132)
        native = types.SimpleNamespace(driver_version=lambda: driver, cudnn_version=lambda: 91900)
        monkeypatch.setattr(extension, "gpu", lambda: gpu)
        monkeypatch.setattr(extension, "load", lambda: native)

    return play


@pytest.mark.parametrize(
    "setting, message",
    [
        (dict(driver=12040), "supports only CUDA 12; update it to 580"),
        (dict(cuda="12090"), "built for CUDA 12; uninstall jax-cuda12-plugin"),
        (dict(capability="7.5"), "Ampere"),
    ],
)
def test_an_unfit_machine(machine, setting, message):
    machine(**setting)
    with pytest.raises(NotImplementedError, match=message):
        jc.lstm(*ARGS, implementation="cudnn")


def test_two_mixed_cudnns(machine, monkeypatch):
    machine()
    monkeypatch.setattr(extension, "_mapped_files", lambda: ["/a/libcudnn.so.9", "/a/libcudnn_ops.so.9", "/b/libc.so"])
    assert extension.cudnn_obstacle() is None
    monkeypatch.setattr(extension, "_mapped_files", lambda: ["/a/libcudnn.so.9", "/b/libcudnn_graph.so.9.14.0"])
    with pytest.raises(NotImplementedError, match=r"mixed, from /a and /b; .* LD_LIBRARY_PATH"):
        jc.lstm(*ARGS, implementation="cudnn")


@pytest.mark.extension
def test_two_mixed_cudnns_stop_a_fused_convolutions_gradients(monkeypatch):
    extension.load()
    monkeypatch.setattr(extension, "gpu", lambda: types.SimpleNamespace(compute_capability="9.0", core_count=132))
    monkeypatch.setattr(extension, "obstacle", lambda: None)
    monkeypatch.setattr(extension, "cudnn_obstacle", lambda: "two cuDNNs are mixed")
    x, kernel = np.ones((1, 4, 8), "f"), np.ones((2, 3, 8), "f")
    loss = lambda x, name="fused": jc.conv_transpose(x, kernel, strides=2, implementation=name).sum()
    with pytest.warns(RuntimeWarning, match="mixed"):
        assert "@jax_cudnn" not in lower_for_cuda(lambda x: loss(x, None), x)
    assert "@jax_cudnn_conv_fused" in lower_for_cuda(loss, x)
    with pytest.raises(NotImplementedError, match="mixed"):
        lower_for_cuda(jax.grad(loss), x)


def test_a_missing_cudnn(monkeypatch):
    def fail():
        raise OSError("libcudnn.so.9: cannot open shared object file")

    monkeypatch.setattr(extension, "_MODULE", "json")
    monkeypatch.setattr(extension, "_preload_cudnn", fail)
    with pytest.raises(NotImplementedError, match=r"cuDNN 9 is missing .*pip install 'jax-cudnn\[cuda13\]'"):
        jc.lstm(*ARGS, implementation="fused")


def test_a_gpu_user_without_the_extension_is_warned_once(monkeypatch):
    monkeypatch.setattr(extension, "_MODULE", "jax_cudnn._absent")
    monkeypatch.setattr(extension, "gpu", lambda: types.SimpleNamespace(compute_capability="9.0", core_count=132))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [jc.lstm(*ARGS)[0] for _ in range(2)]
    assert ["without its CUDA extension" in str(warning.message) for warning in caught] == [True]
    np.testing.assert_array_equal(results[1], jc.lstm(*ARGS, implementation="xla")[0])


def test_no_gpu(machine, monkeypatch):
    def no_driver(name):
        raise OSError(name)

    machine()
    monkeypatch.setattr(ctypes, "CDLL", no_driver)
    assert "no NVIDIA driver" in extension.why_no_gpu()
    monkeypatch.setattr(ctypes, "CDLL", str)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "JAX was installed without CUDA" in extension.why_no_gpu()


def test_the_self_check_passes_and_can_fail(monkeypatch, capsys):
    monkeypatch.undo()
    assert self_check.main() == 0
    assert capsys.readouterr().out.count("xla ok") == 4
    call, x, value, gradient = self_check._CHECKS["lstm"]
    monkeypatch.setattr(self_check, "_CHECKS", {"lstm": (call, x, value, gradient * 1.01)})
    assert self_check.main() == 1
