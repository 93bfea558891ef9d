// Products whose weights stay in registers for a whole sequence, and whose other factor is a tile of 8 rows.
#pragma once

#include "_cuda/kernels/mma.cuh"

namespace jax_cudnn::team {

constexpr int kTileRows = 8;
constexpr int kChunkBytes = 64;  // The depth of a Fragment.

// A factor of a matrix product.
template <typename E>
__device__ E Factor(float value) {
  return E(kIsSame<E, float> ? __uint_as_float(RoundToTf32(__float_as_uint(value))) : value);
}

// The place of one byte of one row's factors. They lie in columns: if those are a whole chunk wide, lane l reads its
// share of a chunk of a tile at 16 * l, with no bank conflict.
template <int kRows = kTileRows, int kColumnBytes = kChunkBytes, typename Index>
__device__ int FactorOffset(int row, Index byte) {
  return (byte / kColumnBytes * kRows + row) * kColumnBytes + byte % kColumnBytes;
}

// Where a lane finds its weights. Outside the matrix, they count as zeros.
template <typename E>
struct TwoOutputs {
  const E *upper, *lower;
  bool is_inside = true;
};

// The weights of 16 outputs for 64 bytes of depth, in the registers of two matrix instructions. A lane holds
// 16 adjacent bytes of two outputs: the order along the depth is free, as long as both factors agree on it.
template <typename E>
class Fragment {
 public:
  __device__ void Load(TwoOutputs<E> from) {
    const uint4 u = Fetch(from.upper, from.is_inside), l = Fetch(from.lower, from.is_inside);
    first_ = {u.x, l.x, u.y, l.y};
    second_ = {u.z, l.z, u.w, l.w};
  }

  // Adds the product with 8 rows to two sums, whose chains of instructions then overlap.
  __device__ void MultiplyAdd(uint4 rows, float4 (&sums)[2]) const {
    Mma<E>(sums[0], first_, rows.x, rows.y);
    Mma<E>(sums[1], second_, rows.z, rows.w);
  }

 private:
  // Rounding within the condition would need a branch, and each load would then wait for the one before.
  __device__ static uint4 Fetch(const E* source, bool is_inside) {
    return RoundFactors<E>(is_inside ? __ldg(reinterpret_cast<const uint4*>(source)) : uint4{});
  }

  uint4 first_, second_;
};

__device__ inline float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// A warp's part of a matrix: kBands bands of 16 outputs, by kChunks chunks of depth.
template <typename E, int kBands, int kChunks>
class WarpWeights {
 public:
  // `locate(band, depth)` says where this lane's two outputs of that band have their weights, from that depth on.
  template <typename Locate>
  __device__ void Load(Locate locate) {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        fragments_[band][chunk].Load(locate(band, (chunk * 4 + int(threadIdx.x % 4)) * int(16 / sizeof(E))));
      }
    }
  }

  // `corner` is its first element, in a matrix that has `pitch` elements for each output.
  __device__ void Load(const E* corner, int pitch) {
    Load([&](int band, int depth) {
      const E* upper = corner + (band * 16 + threadIdx.x % 32 / 4 * 2) * pitch + depth;
      return TwoOutputs<E>{upper, upper + pitch};
    });
  }

  // Calls `take(band, sums)`. Lane l gets the band's outputs l / 4 * 2 (x, y) and the next (z, w), for the tile's rows
  // l % 4 * 2 (x, z) and the next (y, w). Of the two operands, the smaller is the one that waits in registers.
  template <typename FactorOf, typename Take>
  __device__ void Multiply(FactorOf factor_of, Take take) const {
    if constexpr (kChunks <= 2 * kBands) {
      uint4 factors[kChunks];
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) factors[chunk] = factor_of(chunk);
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        float4 sums[2] = {};
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) fragments_[band][chunk].MultiplyAdd(factors[chunk], sums);
        take(band, sums[0] + sums[1]);
      }
    } else {
      float4 sums[kBands][2] = {};
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const uint4 factor = factor_of(chunk);
#pragma unroll
        for (int band = 0; band < kBands; ++band) fragments_[band][chunk].MultiplyAdd(factor, sums[band]);
      }
#pragma unroll
      for (int band = 0; band < kBands; ++band) take(band, sums[band][0] + sums[band][1]);
    }
  }

 private:
  Fragment<E> fragments_[kBands][kChunks];
};

}  // namespace jax_cudnn::team
