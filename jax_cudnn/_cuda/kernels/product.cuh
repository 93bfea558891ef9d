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

__device__ inline float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// What is left of four float32 when the tensor cores have read `high`.
__device__ inline uint4 Remainder(uint4 v, uint4 high) {
  auto less = [](uint32_t a, uint32_t b) { return __float_as_uint(__uint_as_float(a) - __uint_as_float(b)); };
  return {less(v.x, high.x), less(v.y, high.y), less(v.z, high.z), less(v.w, high.w)};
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

  // In shared memory, the halves of a block's fragments lie `threads` apart.
  __device__ void Write(uint4* to, int threads) const { to[0] = first_, to[threads] = second_; }
  __device__ void Read(const uint4* from, int threads) { first_ = from[0], second_ = from[threads]; }

  // Adds the product with 8 rows to two sums, whose chains of instructions then overlap. `Total` joins them.
  __device__ void MultiplyAdd(uint4 rows, float4& some, float4& others) const {
    if constexpr (kIsSame<E, Single>) {
      // Three products of TF32 parts are good to about 2^-21. The vote keeps the compiler from splitting the weights
      // before the loop, for which there are no registers.
      const uint32_t kept = __ballot_sync(~0u, true) << 13;
      auto low_of = [&](uint4 w) { return Remainder(w, {w.x & kept, w.y & kept, w.z & kept, w.w & kept}); };
      const uint4 high = RoundFactors<float>(rows), low = Remainder(rows, high);
      Mma<float>(some, first_, high.x, high.y);
      Mma<float>(others, first_, low.x, low.y);
      Mma<float>(others, low_of(first_), high.x, high.y);
      Mma<float>(some, second_, high.z, high.w);
      Mma<float>(others, second_, low.z, low.w);
      Mma<float>(others, low_of(second_), high.z, high.w);
    } else {
      Mma<E>(some, first_, rows.x, rows.y);
      Mma<E>(others, second_, rows.z, rows.w);
    }
  }

 private:
  // Rounding within the condition would need a branch, and each load would then wait for the one before.
  __device__ static uint4 Fetch(const E* source, bool is_inside) {
    return RoundFactors<E>(is_inside ? __ldg(reinterpret_cast<const uint4*>(source)) : uint4{});
  }

  uint4 first_, second_;
};

// The small terms of a split product are NaN where the large one is infinite.
template <typename E>
__device__ float4 Total(float4 some, float4 others) {
  auto add = [](float a, float b) { return kIsSame<E, Single> && fabsf(a) == kInfinity ? a : a + b; };
  return {add(some.x, others.x), add(some.y, others.y), add(some.z, others.z), add(some.w, others.w)};
}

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
        for (int chunk = 0; chunk < kChunks; ++chunk)
          fragments_[band][chunk].MultiplyAdd(factors[chunk], sums[0], sums[1]);
        take(band, Total<E>(sums[0], sums[1]));
      }
    } else {
      float4 sums[kBands][2] = {};
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const uint4 factor = factor_of(chunk);
#pragma unroll
        for (int band = 0; band < kBands; ++band)
          fragments_[band][chunk].MultiplyAdd(factor, sums[band][0], sums[band][1]);
      }
#pragma unroll
      for (int band = 0; band < kBands; ++band) take(band, Total<E>(sums[band][0], sums[band][1]));
    }
  }

 private:
  Fragment<E> fragments_[kBands][kChunks];
};

// The same for many rows, and for more weights than registers hold: all but kHeld chunks are in shared memory. The two
// kinds take turns, so that loads and products overlap.
template <typename E, int kBands, int kChunks, int kHeld, int kThreads = 256>
class BlockWeights {
 public:
  static constexpr int kSharedBytes = (kChunks - kHeld) * kBands * kThreads * sizeof(Fragment<E>);

  __device__ explicit BlockWeights(char* shared) : shared_(reinterpret_cast<uint4*>(shared) + threadIdx.x) {}

  __device__ void Load(const E* corner, int pitch) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        const int depth = (chunk * 4 + threadIdx.x % 4) * (16 / sizeof(E));
        const E* upper = corner + (band * 16 + threadIdx.x % 32 / 4 * 2) * pitch + depth;
        Fragment<E> fragment;
        fragment.Load({upper, upper + pitch});
        IsHeld(chunk) ? void(held_[HeldBefore(chunk)][band] = fragment) : fragment.Write(Place(chunk, band), kThreads);
      }
    }
  }

  // Calls `take(band, tile, sums)`, for factors that lie as FactorOffset<kRows> says.
  template <int kRows>
  __device__ void Multiply(const char* factors, auto take) const {
    constexpr int kTiles = kRows / kTileRows, kChains = kIsSame<E, Single> || kBands * kTiles < 4 ? 2 : 1;
    const uint4* own = reinterpret_cast<const uint4*>(factors) + threadIdx.x % 32;
    float4 sums[kBands][kTiles][kChains] = {};
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Fragment<E> fragments[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        IsHeld(chunk) ? void(fragments[band] = held_[HeldBefore(chunk)][band])
                      : fragments[band].Read(Place(chunk, band), kThreads);
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const uint4 rows = own[(chunk * kTiles + tile) * 32];
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          fragments[band].MultiplyAdd(rows, sums[band][tile][0], sums[band][tile][kChains - 1]);
        }
      }
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        const auto& own = sums[band][tile];
        take(band, tile, kChains == 1 ? own[0] : Total<E>(own[0], own[kChains - 1]));
      }
    }
  }

 private:
  static constexpr int HeldBefore(int chunk) { return (chunk * kHeld + kChunks - 1) / kChunks; }
  static constexpr bool IsHeld(int chunk) { return HeldBefore(chunk + 1) > HeldBefore(chunk); }
  __device__ uint4* Place(int chunk, int band) const {
    return shared_ + ((chunk - HeldBefore(chunk)) * kBands + band) * 2 * kThreads;
  }

  uint4* shared_;
  Fragment<E> held_[kHeld ? kHeld : 1][kBands];
};

}  // namespace jax_cudnn::team
