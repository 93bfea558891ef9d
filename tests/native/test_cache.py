"""The disk cache saves compilations, and no fault in it costs more than one."""

import concurrent.futures
import dataclasses
from unittest import mock

import pytest

from jax_cudnn._cuda import cache, compiler, nvrtc
from support.gpus import GPUS

pytestmark = pytest.mark.compiler

H100 = GPUS["H100"]
build = compiler.build.__wrapped__  # As a new process has it, with nothing in memory.


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_CUDNN_CACHE_DIR", str(tmp_path / "deep" / "cache"))
    return tmp_path / "deep" / "cache"


@pytest.fixture
def compilations():
    with mock.patch.object(nvrtc.Nvrtc, "compile", autospec=True, side_effect=nvrtc.Nvrtc.compile) as spy:
        yield spy


@pytest.fixture
def source(tmp_path):
    (tmp_path / "inner.cuh").write_text("constexpr int kValue = 1;")
    (tmp_path / "outer.cuh").write_text(f'#include "{tmp_path}/inner.cuh"')
    return f'#include "{tmp_path}/outer.cuh"\ntemplate <int k> __global__ void Set(int* x) {{ *x = k + kValue; }}'


def test_a_second_process_compiles_nothing(folder, compilations, source):
    first, second = (build(source, "Set<1>", H100) for _ in range(2))
    assert compilations.call_count == 1 and len(list(folder.iterdir())) == 1
    assert (first.image, first.entry) == (second.image, second.entry) and first.image.startswith(b"\x7fELF")


def test_the_key_covers_all_that_decides_the_image(folder, compilations, source, tmp_path, monkeypatch):
    images = [build(source, "Set<1>", H100), build(source, "Set<2>", H100), build(source, "Set<1>", GPUS["A100"])]
    images += [build(source.replace("k +", "k -"), "Set<1>", H100)]
    images += [build(source, "Set<1>", dataclasses.replace(H100, takes_ptx=True))]
    (tmp_path / "inner.cuh").write_text("constexpr int kValue = 7;")
    images += [build(source, "Set<1>", H100)]
    assert len({compiled.image for compiled in images}) == 6
    monkeypatch.setattr(nvrtc.load(), "identity", "another compiler")
    build(source, "Set<1>", H100)
    assert compilations.call_count == 7


DAMAGE = {
    "empty": lambda own, other: b"",
    "cut short": lambda own, other: own[:-1],
    "one bit": lambda own, other: own[:500] + bytes([own[500] ^ 1]) + own[501:],
    "another kernel's": lambda own, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_compiled_again_and_mended(folder, compilations, source, damage):
    expected = build(source, "Set<1>", H100)
    (own,) = folder.iterdir()
    build(source, "Set<2>", H100)
    (other,) = set(folder.iterdir()) - {own}
    own.write_bytes(DAMAGE[damage](own.read_bytes(), other.read_bytes()))
    assert [build(source, "Set<1>", H100).image for _ in range(2)] == [expected.image] * 2
    assert compilations.call_count == 3


def test_a_folder_that_cannot_be_written(folder, compilations, source):
    folder.parent.write_text("a file where a folder should be")
    assert build(source, "Set<1>", H100).image == build(source, "Set<1>", H100).image
    assert compilations.call_count == 2


def test_an_entry_that_cannot_be_replaced_leaves_no_draft(folder):
    (folder / "key" / "in the way").mkdir(parents=True)
    cache.write("key", b"value")
    assert cache.read("key") is None and [path.name for path in folder.iterdir()] == ["key"]


def test_readers_never_see_half_an_entry(folder):
    value = bytes(range(256)) * 4000
    cache.write("key", value)

    def write_and_read(_):
        cache.write("key", value)
        return cache.read("key")

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_and_read, range(64))) == {value}


def test_the_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("JAX_CUDNN_CACHE_DIR", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.folder() == tmp_path / ".cache" / "jax_cudnn"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    assert cache.folder() == tmp_path / "caches" / "jax_cudnn"


def test_a_gpu_that_is_newer_than_the_compiler_gets_ptx(folder, source):
    future = dataclasses.replace(H100, capability=(99, 0))
    assert b".entry" in build(source, "Set<1>", future).image
