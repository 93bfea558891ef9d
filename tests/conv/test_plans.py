"""The fused convolution's launch plans, for every kind of GPU. None is needed."""

import dataclasses
import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from jax_cudnn._conv import boxes, direct, phases
from jax_cudnn._conv.plan import divisor
from jax_cudnn._conv.problem import Axis, Problem
from support import kernels_in, lower_for_cuda
from support.gpus import GPUS, H100, planning_for


def draw(rng):
    pick = lambda *values: values[rng.integers(len(values))]
    axes = []
    for _ in range(pick(1, 2, 3)):
        out, window, stride, dilation = pick(1, 7, 32), pick(1, 3, 4, 16), pick(1, 2, 3, 16), pick(1, 1, 2, 6)
        axes.append(Axis(out * stride + pick(0, 5), out, window, stride, dilation, pick(-3, 0, 1, 7)))
    groups, dtype = pick(1, 1, 3, 8), jnp.dtype(pick("bfloat16", "float16", "float32", "float64"))
    channels, features = groups * pick(1, 3, 21, 40, 264), groups * pick(1, 8, 21, 72, 512)
    return Problem(tuple(axes), pick(1, 5, 64), channels, features, groups, False, False, dtype, None)


def plan_of(problem, gpu):
    """For the most specialized of the three kernels that takes it."""
    return next((kernel for kernel in (boxes, phases) if kernel.suits(problem, gpu)), direct).plan(problem, gpu)


def name_of(kernel):
    return re.match(r"conv::(\w+)Kernel", kernel)[1]


def check_direct(plan):
    problem, (_, vector, is_depthwise, _, rows) = plan.problem, plan.kernel[:-1].split(", ")
    results = int(vector) if is_depthwise == "true" else 1
    assert plan.layout["threads_per_row"] * results == math.prod(problem.size) * problem.channels
    assert plan.grid.blocks * plan.grid.threads >= plan.layout["threads"]
    assert plan.layout["threads"] // plan.layout["threads_per_row"] * int(rows) >= problem.batch


def check_phases(plan):
    problem, layout, strips = plan.problem, plan.layout, plan.problem.batch
    for axis, periods, length in zip(problem.axes, layout["axes"], (None, 1, 8)):
        extent, step = int(periods.extent.value), int(periods.step.value)
        assert extent * (length * step if length else 1) * axis.stride >= periods.crop + axis.size
        strips *= extent * (step if length else 1)
    panels, columns = int(layout["panels"].value), 16 * int(plan.kernel.split(", ")[1]) * layout["warps_across"]
    assert panels * columns >= problem.columns
    assert plan.grid.blocks * layout["strips"] >= strips * panels * problem.groups


def check_boxes(plan):
    problem, layout = plan.problem, plan.layout
    count = math.ceil(problem.batch / layout["rows"])
    for axis, along in zip(problem.axes, layout["axes"]):
        assert int(along["boxes"].value) * int(along["extent"].value) * axis.stride >= axis.size
        count *= int(along["boxes"].value)
        joins = {  # Each tap, and the place of dx that it joins to the first place of dy.
            (taps["w"] + i * along["tap_step"], (i * along["out_step"] - taps["offset"]) * axis.stride + phase)
            for phase, taps in enumerate(along["taps"])
            for i in range(taps["count"])
        }
        assert joins == {(w, w * axis.dilation - axis.low) for w in range(axis.window)}
    assert 2 * layout["pairs"] >= count * problem.phases * problem.groups * int(layout["panels"].value)
    for shape, box, _ in plan.views.values():  # What TMA asks for.
        assert max(box) <= 256 and box[0] * problem.dtype.itemsize == 128 and shape[0] % problem.vector == 0


CHECKS = {"Direct": check_direct, "Phases": check_phases, "Boxes": check_boxes}


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
def test_plans_fit_the_gpu_and_cover_the_result(rng, gpu):
    seen = set()
    for problem in (draw(rng) for _ in range(100)):
        plan = plan_of(problem, gpu)
        seen.add(name := name_of(plan.kernel))
        assert plan.grid.shared_bytes + 1024 * (name == "Boxes") <= gpu.shared_bytes_per_block
        assert plan.grid.cluster <= gpu.largest_cluster
        CHECKS[name](plan)
    runs = {"Direct": True, "Phases": gpu.capability >= (8, 0), "Boxes": gpu.capability == (9, 0)}
    assert seen == {name for name in runs if runs[name]}


def test_other_batches_and_lengths_need_few_kernels(rng):
    """Only the boxes kernel fits its tile to the size, and it has five."""
    for problem in (draw(rng) for _ in range(40)):
        first, *others = problem.axes
        longer = (first._replace(size=first.size + 900 * first.stride, out=first.out + 900), *others)
        changes = [{"batch": batch} for batch in (1, 2, 9, 100, 1000)] + [{"axes": longer}]
        kernels = {plan_of(dataclasses.replace(problem, **change), H100).kernel for change in changes}
        assert len(kernels) <= (5 if any(name_of(kernel) == "Boxes" for kernel in kernels) else 1)


@pytest.mark.parametrize("value", [1, 2, 3, 7, 641, 2**16, 2**30 + 1, 2**31 - 1])
def test_divisors_are_exact(rng, value):
    _, multiplier, shift = map(np.uint64, divisor(value))
    n = np.array([0, value - 1, value, 2**31 - 1, *rng.integers(2**31, size=100)], np.uint64)
    np.testing.assert_array_equal(((n * multiplier >> 32) + n) % 2**32 >> shift, n // value)


@pytest.mark.extension
def test_a_t4_gets_the_direct_kernel_and_cudnn_in_float32():
    args = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(2, 9, 64), (4, 3, 64)]]
    loss = lambda *args, **options: (jc.conv_transpose(*args, strides=2, **options) ** 2).sum()
    with planning_for(GPUS["T4"]):
        assert "slower below compute capability 8.0" in jc.explain(loss, *args, platform="cuda")[0]
        text = lower_for_cuda(jax.grad(partial(loss, implementation="fused"), (0, 1)), *args)
    assert list(map(name_of, kernels_in(text))) == ["Direct"]
    assert re.findall(r"@jax_cudnn_conv_.*x(\w*f\d+)>, tensor<\d+xui8>\)$", text, re.MULTILINE) == ["f32"] * 2
