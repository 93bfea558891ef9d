"""What the persistent kernels need of a GPU. The sizes mirror `Shape`, in cpp/rnn/team.cuh."""

from jax_cudnn._core import extension
from jax_cudnn._rnn.problem import Problem

MAX_HIDDEN = 1024
MAX_STEPS = 2**24
MAX_ROWS = 2**29
_TILE_ROWS, _MAX_TILES, _COUNTER_BYTES = 8, 4, 128


def _units(problem: Problem) -> int:
    return -(-problem.hidden // 32) * 32


def blocks(problem: Problem) -> int:
    """A team's size. Each block holds at most 128 KB of `w_hh` in its registers."""
    row_bytes = problem.hidden * problem.dtype.itemsize
    return _units(problem) // (32 if row_bytes <= 1024 else 16 if row_bytes <= 2048 else 8)


def load(problem: Problem) -> float:
    """How many times over one direction's rows fill the GPU."""
    return problem.batch * blocks(problem) / (_TILE_ROWS * _MAX_TILES * extension.gpu_traits()[1])


def is_clustered(problem: Problem) -> bool:
    """Whether a team is a thread block cluster. Otherwise it trades its state through global memory."""
    major = extension.gpu_traits()[0]
    largest = 0 if major < 9 else 16 if major in (9, 10) else 8
    return problem.allow_clusters and blocks(problem) <= largest and problem.hidden * problem.dtype.itemsize <= 1024


def obstacle(problem: Problem) -> str | None:
    """Why no team can run this problem here, or None."""
    multiprocessors = extension.gpu_traits()[1]
    if problem.hidden > MAX_HIDDEN:
        return f"it takes H up to {MAX_HIDDEN}, not {problem.hidden}"
    if problem.steps > MAX_STEPS:
        return f"it takes at most {MAX_STEPS} steps, not {problem.steps}"
    if problem.batch > MAX_ROWS:
        return f"it takes at most {MAX_ROWS} rows, not {problem.batch}"
    if blocks(problem) > multiprocessors:
        return f"H = {problem.hidden} needs {blocks(problem)} multiprocessors, and this GPU has {multiprocessors}"
    return None


def workspace_bytes(problem: Problem, groups: int, batch: int, backward: bool) -> int:
    """Room for two messages of each tile of rows that can be in flight at once."""
    if is_clustered(problem):
        return 0
    sweeps = groups * len(problem.reverses)
    tiles = (
        min(sweeps * -(-batch // (_TILE_ROWS * _MAX_TILES)), extension.gpu_traits()[1] // blocks(problem)) * _MAX_TILES
    )
    value_bytes = 4 * blocks(problem) if backward else problem.dtype.itemsize
    return tiles * (2 * _TILE_ROWS * _units(problem) * value_bytes + _COUNTER_BYTES)
