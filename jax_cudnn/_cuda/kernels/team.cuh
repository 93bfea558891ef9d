// How a recurrence is divided, whether it is built in or generated. _cuda/team.py plans the same.
//
// A team of blocks serves a few rows that share their weights, for the whole sequence. Each block owns some of the
// units and keeps their weights in registers (product.cuh). In each step the blocks trade messages (exchange.cuh).
//
//                    block 0       block 1
//                  units 0..31   units 32..63
//   rows 0..7     [           ] [            ]   team 0      A team's blocks lie along the grid's x,
//   rows 8..15    [           ] [            ]   team 1      and the teams along its y.
//
// A row is one sequence of the batch, and a unit one hidden feature. One unit of one row is a work item. Teams that
// trade through global memory must be resident as a whole, so they are launched in waves that fit the GPU.
#pragma once

#include "_cuda/kernels/exchange.cuh"

namespace jax_cudnn::team {

enum class Link { kNone, kBlock, kCluster, kGrid };  // How a team's blocks trade messages.

template <Link kLink, int kCapacity, int kId = 0>
using Exchange =
    Conditional<kLink == Link::kBlock, BlockExchange<kCapacity>,
                Conditional<kLink == Link::kCluster, ClusterExchange<kCapacity, kId>, GridExchange<kCapacity>>>;

// The rows of this block's team. Each set of weights serves `batch` rows.
template <int kRows>
struct TeamRows {
  int weight_set, first;

  __device__ TeamRows(int first_team_of_wave, int batch) {
    const int team = first_team_of_wave + blockIdx.y, per_set = (batch + kRows - 1) / kRows;
    weight_set = team / per_set, first = team % per_set * kRows;
  }

  // The place in the batch of the team's row. One that the team does not have lies past any batch.
  __device__ int Row(int row) const { return row < kRows ? first + row : 0x7fffffff; }
};

}  // namespace jax_cudnn::team
