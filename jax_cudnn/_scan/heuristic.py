"""When the default leaves a scan that could be fused. `benchmarks/sweep_scan.py` holds it against measurements."""

import math

from jax_cudnn import _cuda as cuda
from jax_cudnn._scan import plan
from jax_cudnn._scan.jaxprs import Atom, Equation
from jax_cudnn._scan.products import Factor
from jax_cudnn._scan.recurrence import Recurrence
from jax_cudnn._scan.schedule import Schedule
from jax_cudnn._scan.step import Loop

# In microseconds on Hopper: the least that a step of `lax.scan` takes, rolled and unrolled; what each product and each
# reduction adds, since XLA gives it a kernel of its own; and our kernel's set-up.
_ROLLED_STEP, _UNROLLED_STEP, _XLA_KERNEL, _SET_UP = 8, 1, 1.5, 25
_OWN_KERNELS = {"dot_general", "reduce_sum", "reduce_max", "reduce_min"}
# What one multiprocessor does in a microsecond, when XLA has enough work for all of them.
_BYTES, _PRODUCT_BYTES = 20_000, 4_000_000  # The second counts a multiplication and an addition as the factor's bytes.
_MARGIN = 1.4  # It also covers the products for all steps at once, which XLA may run poorly where they are narrow.
_SPARE_BYTES, _GROWTH = 2**25, 8  # An array for all steps may be this large, or this many times the scan's own.


def why_slower(loop: Loop, schedule: Schedule) -> str | None:
    recurrences, gpu = [part for part in schedule.parts if isinstance(part, Recurrence)], cuda.target()
    if not recurrences:
        return "its carries need no kernel"
    step, carries = schedule.step, [carry.old for part in recurrences for carry in part.cycle.carries]
    own = sum(map(_bytes, [*step.inputs, *step.outputs, *carries]))
    largest = max(map(_bytes, schedule.hoisted), default=0)
    if loop.length * largest > max(_SPARE_BYTES, _GROWTH * loop.length * own):
        return f"running all steps at once would make an array of {loop.length * largest / 1e6:,.0f} MB"

    fused = plain = 0.0  # In microseconds.
    for part in recurrences:
        sizes = plan.Sizes(*part.rows.counts, loop.length)
        stored = [value for value, output in zip(part.stored, part.problem.program.outputs) if not output.is_total]
        traffic = loop.length * sum(_bytes(value.atom) for value in (*part.streams, *stored))
        serial = plan.best(part.problem.program, sizes, gpu).microseconds(sizes)
        # XLA writes what the kernel reads, and reads what it writes.
        fused += _SET_UP + max(serial, traffic / _BYTES / gpu.multiprocessors) + traffic / _BYTES / gpu.multiprocessors
        products = [eqn for eqn in part.cycle.eqns if eqn.primitive.name == "dot_general"]
        written = [*(carry.old for carry in part.cycle.carries), *(eqn.outvars[0] for eqn in products)]
        state = 2 * sum(map(_bytes, written))
        work = sum(map(_product_bytes, products)) / _PRODUCT_BYTES + (state + traffic / loop.length) / _BYTES
        plain += loop.length * work / gpu.multiprocessors
    kernels = sum(eqn.primitive.name in _OWN_KERNELS and step.varies(eqn.outvars[0]) for eqn in step.eqns)
    plain += loop.length * ((_ROLLED_STEP if loop.unroll == 1 else _UNROLLED_STEP) + _XLA_KERNEL * kernels)
    if _MARGIN * fused > plain:
        return f"it is no faster for {loop.length} steps of {max(math.prod(p.rows.shape) for p in recurrences)} rows"
    return None


def _bytes(atom: Atom) -> int:
    return atom.aval.size * atom.aval.dtype.itemsize


def _product_bytes(eqn: Equation) -> int:
    left = eqn.invars[0].aval
    return eqn.outvars[0].aval.size * math.prod(left.shape[a] for a in Factor.of(eqn, 0).summed) * left.dtype.itemsize
