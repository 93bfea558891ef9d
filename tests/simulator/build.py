"""Compiles a kernel for the host. It is preprocessed first, so that each `asm` statement shows its whole text."""

import functools
import hashlib
import itertools
import os
import re
import subprocess
import tempfile
from pathlib import Path

import jax_cudnn
from jax_cudnn._cuda import parameters

_HERE, _PACKAGE = Path(__file__).parent, Path(jax_cudnn.__file__).parent
_FLAGS = ["-std=c++20", "-O1", "-w", "-fno-strict-aliasing", "-fno-exceptions", "-U_FORTIFY_SOURCE", f"-I{_HERE}"]
_CHECKS = ["-fsanitize=alignment,bounds", "-fno-sanitize-recover=all"]

_STRING = r'"(?:[^"\\]|\\.)*"'
_ASM = re.compile(rf"\basm\s*(?:volatile\s*)?\(((?:\s*{_STRING})+)((?:{_STRING}|[^;])*)\)\s*;")
_RETRY = re.compile(r"\{\s*\.reg \.pred (\w+);\s*(\w+):\s*(\S+) \1,(.*);\s*@!\1 bra \2;\s*\}")
_SHARED = re.compile(r"(extern\s+)?\b__shared__\b([^;]*);")
_OFFSET = re.compile(r"__INTADDR__\(&\(\((.*?)\*\)0\)->")  # NVRTC's offsetof, in parameters.cuh.


def program(header, source, kernel, layouts, gpu):
    """The path of a program that runs one launch of `kernel`."""
    _, starts = parameters.pack(layouts)
    arguments = ", ".join(f"*(decltype(PARAMETER({i}))*)(packed + {start})" for i, start in enumerate(starts))
    entry = f"void simulator::RunKernel(char* packed) {{ {kernel}({arguments}); }}"
    return _program(parameters.checked_source(header, source, kernel, layouts) + entry, gpu.capability)


@functools.cache
def _program(source, capability):
    architecture = "-D__CUDA_ARCH__={}{}0".format(*capability)
    text = _gxx("-std=c++20", "-E", f"-I{_PACKAGE}", architecture, "-xc++", "-", source=source)
    text = _SHARED.sub(_shared, _ASM.sub(_asm, _OFFSET.sub(r"__builtin_offsetof(\1, ", text)))
    runtime = _built('#include "runtime.cc"', ".o", "-O2", "-c")
    precompiled = _built('#include "cuda.h"', ".gch", *_CHECKS, "-xc++-header")
    return _built(text, "", *_CHECKS, "-include", precompiled.with_suffix(""), runtime)


def _asm(match):
    """Turns `asm("a.b::c %0, [%1], 4;" : "=r"(x) : "l"(y));` into `ptx::a_b_c(x, y, 4);`."""
    text = re.sub(r"\\[nt]", " ", "".join(piece[1:-1] for piece in re.findall(_STRING, match[1])))
    text = _RETRY.sub(r"\3\4;", text)  # The function for a try_wait returns only once it succeeds.
    statements = [f"auto&& operand{i} = {operand};" for i, operand in enumerate(_operands(match[2]))]
    for opcode, operands in re.findall(r"([^\s;]+)([^;]*);", text):
        operands = re.sub(r"[\[\]{}]|\b_,", "", operands).replace("%", "operand")
        statements.append(f"ptx::{re.sub(r'[.:]+', '_', opcode)}({operands});")
    return "do { " + " ".join(statements) + " } while (0);" + "\n" * match[0].count("\n")


def _operands(text):
    """The expression in parentheses after each constraint."""
    for constraint in re.finditer(r'"[=+&]*\w"\s*(?=\()', text):
        rest = text[constraint.end() :].replace("\n", " ")
        depths = itertools.accumulate((letter == "(") - (letter == ")") for letter in rest)
        yield rest[: list(depths).index(0) + 1]


def _shared(match):
    """Makes the declared names refer to the block's memory. The last statement compiles only within a function."""
    is_dynamic, declaration = match.groups()
    names = ", ".join(re.findall(r"(\w+)\s*(?:,|$)", re.sub(r"<.*>", " ", re.sub(r"\[.*?\]", "", declaration))))
    struct = f"Shared{match.start()}"
    if is_dynamic:
        bind = f"auto* const {names} = (({struct}*)simulator::DynamicShared())->{names};"
        return f"struct {struct} {{ {declaration.replace('[]', '[1]')}; }}; {bind} (void)0;"
    return f"struct {struct} {{ {declaration}; }}; auto& [{names}] = simulator::Static<{struct}>(); (void)0;"


def _built(source, suffix, *options):
    """The file that g++ makes of `source`. Processes share it, so it appears all at once."""
    folder = Path(tempfile.gettempdir(), f"jax_cudnn_simulator_{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    assert folder.stat().st_uid == os.getuid(), f"{folder} belongs to another user"
    path = folder / (hashlib.sha256(repr((_identity(), source, _FLAGS, options)).encode()).hexdigest() + suffix)
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            Path(scratch, "main.cc").write_text(source)
            _gxx(*_FLAGS, *options, f"{scratch}/main.cc", "-o", f"{scratch}/output")
            os.replace(f"{scratch}/output", path)
    return path


@functools.cache
def _identity():
    return _gxx("--version"), [path.read_text() for path in sorted([*_HERE.glob("*.h"), *_HERE.glob("*.cc")])]


def _gxx(*options, source=""):
    ended = subprocess.run(["g++", *options], input=source, capture_output=True, text=True)
    if ended.returncode:  # Not a CompileError, after which the default would run plain JAX.
        raise RuntimeError(f"g++ could not compile for the simulator:\n{ended.stderr}")
    return ended.stdout
