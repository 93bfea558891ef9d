"""A compiler from the step of any `lax.scan` to kernels. `docs/architecture.md` lists its files in order.

| Word  | Means                                                                                    |
| ----- | ---------------------------------------------------------------------------------------- |
| Cycle | Carries that depend on each other, with the work between them. It gets one kernel.       |
| Row   | A part of a cycle's carries that no other part affects, such as one sequence of a batch  |
| Group | Rows that share their weights                                                            |
| Unit  | One thread's share of a row: usually one hidden feature, with its gates                  |
| Piece | One element of a variable for each unit. An LSTM's gates are four pieces.                |
| Team  | The blocks that serve some rows for the whole sequence                                   |
| Stage | One message in each step among a team's blocks, for products, reductions or moves        |
| Level | How many messages a value must wait for, one after another                               |
| Move  | An operation that only rearranges elements, such as a slice                              |
| Head  | One block of a block-diagonal product                                                    |
"""

from jax_cudnn._scan.api import fuse_scans as fuse_scans
from jax_cudnn._scan.api import scan as scan
