// Moves a patch, the part of an array that one tile touches, between global and shared memory. gather/patches.py
// plans it.
//
// A patch is a list of lines, which are contiguous in the array. Each keeps its misalignment in shared memory, so it
// moves in aligned pieces of 16 bytes whatever the array's sizes. What lies outside the array is zero, or is dropped.
//
//   pieces   |................|................|................|
//   line           [0 0 0 x x x x x x x x x x x x x x x 0 0]
//                         ^ begin                      ^ end
#pragma once

#include "_conv/kernels/indexing.cuh"
#include "_cuda/kernels/async_copy.cuh"

namespace jax_cudnn::conv {

constexpr int kOuterAxes = 5;  // An array's innermost axis comes after these, and is measured in bytes.

// Relative to the patch's corner.
struct alignas(16) Line {
  uint32_t offset;       // In the array.
  uint32_t coordinates;  // On the outer axes, in a field of bits for each.
  int along;             // On the innermost axis.
  int shared;
};

struct OuterAxis {
  int64_t stride;
  int size;
  uint16_t field, bits;  // Where its coordinate lies. The bit above is its guard.
};

struct Patch {
  int table;  // Where its lines are listed in shared memory.
  int lines, lines_at_once;
  Divisor pieces_per_line;
  int line_bytes, axis_bytes;
  uint32_t guards;
  int swizzle;     // The bits of an address in shared memory that higher ones flip, as wgmma expects; or none.
  bool is_ragged;  // Whether lines differ in misalignment, or the innermost axis may end within a piece.
  bool has_parts;  // Whether a line may begin or end within a piece.
  int origin[kOuterAxes + 1];  // The first tile's corner.
  OuterAxis axes[kOuterAxes];
};

// Where a patch lies for one tile, and how much of it is within the array.
struct alignas(16) Corner {
  char* address;
  uint32_t low, high;  // Adding coordinates to one, and taking them from the other, leaves all guards set if inside.
  int begin, end;      // On the innermost axis.

  bool operator==(const Corner&) const = default;
  __device__ int Misalignment() const { return reinterpret_cast<uint64_t>(address) % 16; }
  __device__ bool Holds(const Patch& patch, const Line& line) const {
    return (~((low + line.coordinates) & (high - line.coordinates)) & patch.guards) == 0;
  }
  // The line's bytes that are within the array.
  __device__ int Begin(const Line& line) const { return max(begin - line.along, 0); }
  __device__ int End(const Patch& patch, const Line& line) const { return min(end - line.along, patch.line_bytes); }
};

__device__ inline Corner FindCorner(const Patch& patch, char* array, const int (&at)[kOuterAxes + 1]) {
  const int along = at[kOuterAxes];
  Corner corner{array + along, 0, 0, -along, patch.axis_bytes - along};
#pragma unroll
  for (int a = 0; a < kOuterAxes; ++a) {
    const OuterAxis axis = patch.axes[a];
    const int guard = 1 << axis.bits;
    corner.address += at[a] * axis.stride;
    corner.low += uint32_t(guard - min(max(-at[a], 0), guard)) << axis.field;
    corner.high += uint32_t(guard + min(max(axis.size - at[a], 0), guard) - 1) << axis.field;
  }
  return corner;
}

// The block's work on one patch. `shared` is all its shared memory, and the patch starts at `at` in there.
struct Mover {
  const Patch& patch;
  const Corner corner;
  char* shared;
  int at;

  __device__ const char* Start() const { return shared + at + corner.Misalignment(); }

  // A swizzled patch is never ragged.
  template <bool kSwizzled = false>
  __device__ void StartLoading() const {
    if (!kSwizzled && patch.is_ragged) {
      ForEachPiece<true>([&](const Line& line, int start) {
        const bool is_inside = corner.Holds(patch, line) && corner.Begin(line) < start + 16;
        const int bytes = is_inside ? min(max(corner.End(patch, line) - start, 0), 16) : 0;
        StartPartialCopy(Shared(line, start), Global(line, start), bytes);
      });
    } else {
      ForEachPiece<false>([&](const Line& line, int start) {
        const bool is_inside =
            corner.Holds(patch, line) && IsInside(start - corner.begin + line.along, patch.axis_bytes);
        const int to = Offset(line, start);
        StartPartialCopy(shared + (kSwizzled ? to ^ (to >> 3 & patch.swizzle) : to), Global(line, start),
                         is_inside ? 16 : 0);
      });
    }
  }

  // A copy can put zeros only after its data. This puts those before it, once all copies have ended.
  template <typename T>
  __device__ void FinishLoading() const {
    if (!patch.is_ragged || corner.begin <= 0) return;
#pragma unroll 1
    for (int i = threadIdx.x; i < patch.lines; i += blockDim.x) {
      const Line line = LineAt(i);
      const int end = min(corner.Begin(line), patch.line_bytes);
#pragma unroll 1
      for (int byte = max(end - 16, 0); byte < end; byte += sizeof(T)) *reinterpret_cast<T*>(Shared(line, byte)) = T{};
    }
    __syncthreads();
  }

  // Stores the whole pieces, and then the elements at both ends of each line.
  template <typename T>
  __device__ void Store() const {
    ForEachPiece<true>([&](const Line& line, int start) {
      const bool is_whole = corner.Begin(line) <= start && start + 16 <= corner.End(patch, line);
      if (corner.Holds(patch, line) && is_whole) Copy<uint4>(line, start);
    });
    constexpr int kElements = 16 / sizeof(T);
#pragma unroll 2
    for (uint32_t i = threadIdx.x; i < patch.has_parts * patch.lines * kElements; i += blockDim.x) {
      const Line line = LineAt(i / kElements);
      const int begin = corner.Begin(line), end = corner.Holds(patch, line) ? corner.End(patch, line) : 0;
      const int misalignment = corner.Misalignment() + line.offset, byte = i % kElements * sizeof(T);
      const int first_whole = begin + (-(misalignment + begin) & 15), last_whole = end - ((misalignment + end) & 15);
      if (begin + byte < min(first_whole, end)) Copy<T>(line, begin + byte);
      if (last_whole >= first_whole && last_whole + byte < end) Copy<T>(line, last_whole + byte);
    }
  }

 private:
  __device__ Line LineAt(int i) const { return reinterpret_cast<const Line*>(shared + patch.table)[i]; }
  __device__ int Offset(const Line& line, int byte) const { return at + corner.Misalignment() + byte + line.shared; }
  __device__ char* Shared(const Line& line, int byte) const { return shared + Offset(line, byte); }
  __device__ char* Global(const Line& line, int byte) const { return corner.address + byte + line.offset; }

  template <typename T>
  __device__ void Copy(const Line& line, int byte) const {
    char* const to = Global(line, byte);
    __builtin_assume(__isGlobal(to));
    *reinterpret_cast<T*>(to) = *reinterpret_cast<const T*>(Shared(line, byte));
  }

  // Visits a line and the byte of it where a piece starts. A thread takes the same piece of several lines.
  template <bool kRagged>
  __device__ void ForEachPiece(auto visit) const {
#pragma unroll 1
    for (int slot = threadIdx.x; slot < patch.lines_at_once * patch.pieces_per_line.value; slot += blockDim.x) {
      int i = slot;
      const int within = 16 * patch.pieces_per_line.Split(i);
      Line next = LineAt(min(i, patch.lines - 1));
#pragma unroll 2
      while (i < patch.lines) {
        const Line line = next;
        i += patch.lines_at_once;
        next = LineAt(min(i, patch.lines - 1));
        visit(line, within - ((corner.Misalignment() + (kRagged ? line.offset : 0)) & 15));
      }
    }
  }
};

}  // namespace jax_cudnn::conv
