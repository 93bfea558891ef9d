// How the tiled kernels (tiled.cuh) divide an array, and where that puts each thread. tiling.py chooses the division.
#pragma once

#include "_norm/kernels/formula.cuh"
#include "_norm/kernels/rows.cuh"

namespace jax_cudnn::norm {

// What a kernel is compiled for, besides its type.
struct Variant {
  int reach;                          // The window reaches at most so many rows each way.
  int threads;                        // In a block, at most.
  int row_taps, cross_taps;           // The room in `Weights`.
  bool weighs, renormalizes, learns;  // Whether it has unequal weights, edge corrections, learned constants.
};

// The window's weights along the rows, and over the cross-section, whose lines lie end to end. Both have the window's
// own place in their middle.
template <Variant kVariant>
struct Weights {
  float rows[kVariant.row_taps], cross[kVariant.cross_taps];

  __device__ float OfRow(int step) const { return rows[kVariant.row_taps / 2 + step]; }
  __device__ float OfTap(int tap) const { return cross[kVariant.cross_taps / 2 + tap]; }
};

// An axis of the cross-section, cut into `count` pieces of `extent` threads. Neighbors overlap by 2 * ahead.
struct Cut {
  int64_t length, count;
  int back, ahead, extent;
  int64_t lines;  // This many lines of `length` places lie end to end, and are cut as one.
};

// Each plane's rows are cut into segments, and the cross-section into patches. A tile takes one of each.
struct Tiling {
  int64_t planes;
  Axis rows;
  int64_t segments;
  int segment_rows;
  Cut depth, width, channels;
  int tiles_per_block;

  __device__ int tile_threads() const { return depth.extent * width.extent * channels.extent; }
};

// A thread's place on one axis of the cross-section.
struct Place {
  int64_t line, index;
  int before, after;  // Neighbors within reach that are inside the array.
  bool owned;         // Whether this tile writes the results here.

  // Takes this axis's digit off the tile's and the thread's number.
  __device__ Place(const Cut& cut, int64_t& tile, int& thread) {
    const int64_t piece = tile % cut.count;
    const int local = thread % cut.extent;
    tile /= cut.count, thread /= cut.extent;
    const int64_t along = piece * (cut.extent - 2 * cut.ahead) + local;
    line = along / cut.length, index = along % cut.length;
    before = min(index, int64_t{cut.ahead});
    after = min(cut.length - 1 - index, int64_t{cut.ahead});
    owned = (piece == 0 || local >= cut.ahead) && (piece == cut.count - 1 || local < cut.extent - cut.ahead);
  }
};

// A rectangle of a thread's neighbors, in bytes of shared memory.
struct Patch {
  int first, width, last_line;
  int first_tap;  // Its first place's index in `Weights::cross`, less the thread's own.
};

// The bounds and strides that are the same for all threads.
struct Loops {
  int64_t row_stride;
  int first_step, steps, back, ahead;
  int place_bytes, line_bytes;  // From a neighbor to the next one along the width, and along the depth.
  int line_taps;                // The latter in `Weights::cross`.
  int64_t correction_stride;    // From one row's to the next one's.

  // Calls visit(pointer, tap) for each place of a patch. It counts in shared memory's 32-bit addresses, as NVRTC would
  // do a pointer's arithmetic in 64 bits.
  template <typename Visit>
  __device__ void ForEach(const Patch& patch, const Rows* staged, Visit visit) const {
    uint32_t line = uint32_t(__cvta_generic_to_shared(staged)) + patch.first;
    const uint32_t last_line = line + patch.last_line;
    int line_tap = patch.first_tap;
#pragma unroll 1
    do {
      uint32_t place = line;
      const uint32_t end = line + patch.width;
      int tap = line_tap;
      line_tap += line_taps;
#pragma unroll 1
      do {
        visit(static_cast<const Rows*>(__cvta_shared_to_generic(place)), tap++);
      } while ((place += place_bytes) != end);
    } while ((line += line_bytes) <= last_line);
  }
};

// What one thread streams through. Rows count from kReach before its segment.
template <Variant kVariant>
struct Column {
  static constexpr int kReach = kVariant.reach;

  int64_t offset;          // Of row 0.
  int64_t term;            // Its index in [planes, segments, depth, width, channels].
  int begin, end;          // The rows that exist and are needed.
  int results;             // How many rows it writes, from row kReach on.
  Patch window, mirrored;  // The places in its window, and those whose window it is in.
  float count;             // The weight of the window's places in one row.
  Formula<float> formula;
  int64_t correction_offset;  // Of row 0.

  __device__ Column(const Tiling& t, const Loops& loops, const Weights<kVariant>& weights, const Formula<float>& common,
                    const Varying<float>& varying) {
    int thread = threadIdx.x % t.tile_threads();
    const int in_block = threadIdx.x / t.tile_threads();
    int64_t tile = int64_t{blockIdx.x} * t.tiles_per_block + in_block;
    const Place c(t.channels, tile, thread);
    Place w(t.width, tile, thread), d(t.depth, tile, thread);
    tile = tile * t.width.lines + w.line;
    const int64_t plane = tile / t.segments, top = tile % t.segments * t.segment_rows, left = t.rows.length - top;
    const bool exists =
        in_block < t.tiles_per_block && plane < t.planes && !c.line && !d.line && w.line < t.width.lines;
    const int64_t across = (d.index * t.width.length + w.index) * t.channels.length + c.index;
    offset = (plane * t.rows.length + top - kReach) * loops.row_stride + across;
    term = tile * loops.row_stride + across;
    begin = kReach - min(top, t.rows.ahead);
    end = exists ? kReach + min(left, t.segment_rows + t.rows.ahead) : begin;
    results = exists && w.owned && d.owned ? min(left, int64_t{t.segment_rows}) : 0;

    if (!results) w.before = w.after = d.before = d.after = 0;  // Its neighbors may lie outside the tile.
    const auto patch = [&](int d_before, int d_after, int w_before, int w_after) {
      return Patch{-d_before * loops.line_bytes - w_before * loops.place_bytes,
                   (w_before + 1 + w_after) * loops.place_bytes, (d_before + d_after) * loops.line_bytes,
                   -d_before * loops.line_taps - w_before};
    };
    const int d_back = min(d.before, t.depth.back), w_back = min(w.before, t.width.back);
    window = patch(d_back, d.after, w_back, w.after);
    mirrored = patch(d.before, min(d.after, t.depth.back), w.before, min(w.after, t.width.back));
    count = (d_back + 1 + d.after) * (w_back + 1 + w.after);
    if constexpr (kVariant.weighs) {
      count = 0;
      for (int line = -d_back; line <= d.after; ++line) {
        for (int place = -w_back; place <= w.after; ++place) count += weights.OfTap(line * loops.line_taps + place);
      }
    }
    // All its rows have the constants of the first, as tiling.py has seen to.
    const int64_t first = offset + kReach * loops.row_stride;
    formula = kVariant.learns ? varying.FormulaAt(first, common) : common;
    correction_offset = varying.place(first) - kReach * loops.correction_stride;
  }

  // Bit i tells whether row `row + i` is read, or written.
  __device__ unsigned Reads(int row) const { return Below(end - row) & ~Below(begin - row); }
  __device__ unsigned Writes(int row) const { return Below(kReach + results - row) & ~Below(kReach - row); }

 private:
  __device__ static unsigned Below(int bit) { return __funnelshift_lc(~0u, 0, max(bit, 0)); }
};

}  // namespace jax_cudnn::norm
