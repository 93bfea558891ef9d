// How the tiled kernels divide an array, seen as [planes, rows, depth, width, channels].
//
// A thread marches down a segment of rows at one place of the cross-section [depth, width, channels]. A tile is the
// threads of one patch of the cross-section, which trade values through shared memory; a block holds one or more.
// Where the width would not divide into full blocks, the lines of all planes and segments are joined before the cut.
#pragma once

#include <optional>

#include "norm/norm.h"

namespace jax_cudnn::norm {

constexpr int kRowsPerStep = 4;
constexpr int kMaxRowReach = 8;      // The rows of a window are kept in registers.
constexpr int kMaxCrossWindow = 49;  // Its places in the cross-section; rounding errors grow with this.

// The reach along rows that a kernel is compiled for, and the largest block that its registers allow.
constexpr int CompiledReach(int64_t reach) { return (reach + 1) / 2 * 2; }
constexpr int MaxThreads(int compiled_reach) { return compiled_reach <= 4 ? 512 : 384; }

// An axis of the cross-section, cut into `count` pieces of `extent` threads. Neighbors overlap by 2 * ahead.
struct Cut {
  int64_t length, count;
  int back, ahead, extent;
  int64_t lines = 1;  // This many lines of `length` places lie end to end, and are cut as one.
};

struct Tiling {
  int64_t planes;
  Axis rows;
  int64_t segments;
  int segment_rows;
  Cut depth, width, channels;
  int tiles_per_block;

  constexpr int64_t row_stride() const { return depth.length * width.length * channels.length; }
  constexpr int tile_threads() const { return depth.extent * width.extent * channels.extent; }
  constexpr int block_threads() const { return (tiles_per_block * tile_threads() + 31) / 32 * 32; }
  constexpr int64_t tiles() const {
    return planes * segments / width.lines * depth.count * width.count * channels.count;
  }
  constexpr int64_t blocks() const { return (tiles() + tiles_per_block - 1) / tiles_per_block; }
  constexpr int steps() const {
    return (segment_rows + 2 * CompiledReach(rows.ahead) + kRowsPerStep - 1) / kRowsPerStep;
  }
};

// The tiling with the least estimated time, or none for float64 or a window beyond the limits above.
std::optional<Tiling> PlanTiles(const Problem& problem, int multiprocessors);

}  // namespace jax_cudnn::norm
