// Tensor-core products (mma.sync) whose weights stay on the chip for a whole sequence. The weights are the A operand,
// and the other factor, which changes in every step, is B. So outputs run along M, the depth along K, and rows along N.
//
//             chunk 0    chunk 1                tile 0                A band is 16 outputs, a chunk 64 bytes of depth,
//   band 0  [ fragment ][ fragment ]   chunk 0 [      ]     band 0    and a tile 8 rows. A fragment of weights takes
//   band 1  [ fragment ][ fragment ] x chunk 1 [      ]  =  band 1    8 registers of each lane, and two instructions.
//              a warp's weights                 factors     sums
//
// E is the factors' type: Half, BFloat16, float (as TF32), Single (as three TF32 products) or double.
#pragma once

#include "_cuda/kernels/mma.cuh"

namespace jax_cudnn::team {

constexpr int kTileRows = 8;
constexpr int kChunkBytes = 64;

// Rounds a value as the tensor cores need it.
template <typename E>
__device__ E Factor(SumOf<E> value) {
  return E(kIsSame<E, float> ? __uint_as_float(RoundToTf32(__float_as_uint(value))) : value);
}

// The place of one byte of one row's factors. They lie in columns: if those are a whole chunk wide, lane l reads its
// share of a chunk of a tile at 16 * l, with no bank conflict.
template <int kRows = kTileRows, int kColumnBytes = kChunkBytes, typename Index>
__device__ int FactorOffset(int row, Index byte) {
  return (byte / kColumnBytes * kRows + row) * kColumnBytes + byte % kColumnBytes;
}

// A lane's share of the sums of one band and one tile.
template <typename E>
using Sums = Conditional<kIsSame<E, double>, FourDoubles, float4>;

template <typename Four>
  requires kIsSame<Four, float4> || kIsSame<Four, FourDoubles>
__device__ Four operator+(Four a, Four b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// What is left of four float32 when the tensor cores have read `high`.
__device__ inline uint4 Remainder(uint4 v, uint4 high) {
  auto less = [](uint32_t a, uint32_t b) { return __float_as_uint(__uint_as_float(a) - __uint_as_float(b)); };
  return {less(v.x, high.x), less(v.y, high.y), less(v.z, high.z), less(v.w, high.w)};
}

// 16 bytes of the weights of each of two outputs.
struct TwoOutputs {
  uint4 upper, lower;
};

// The weights of one band and one chunk. A lane holds 16 adjacent bytes of two outputs: the order along the depth is
// free, as long as both factors agree on it.
template <typename E>
class Fragment {
 public:
  __device__ void Load(TwoOutputs from) {
    const uint4 u = RoundFactors<E>(from.upper), l = RoundFactors<E>(from.lower);
    if constexpr (kIsSame<E, double>) {
      first_ = {u.x, u.y, l.x, l.y}, second_ = {u.z, u.w, l.z, l.w};
    } else {
      first_ = {u.x, l.x, u.y, l.y}, second_ = {u.z, l.z, u.w, l.w};
    }
  }

  // In memory, the halves of a block's fragments lie `threads` apart.
  __device__ void Write(uint4* to, int threads) const { to[0] = first_, to[threads] = second_; }
  __device__ void Read(const uint4* from, int threads) { first_ = from[0], second_ = from[threads]; }
  __device__ void Stream(const uint4* from, int threads) { first_ = __ldcg(from), second_ = __ldcg(from + threads); }

  // Adds the product with 8 rows to two sums, whose chains of instructions then overlap. `Total` joins them.
  __device__ void MultiplyAdd(uint4 rows, Sums<E>& some, Sums<E>& others) const {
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
  uint4 first_, second_;
};

// The small terms of a split product are NaN where the large one is infinite.
template <typename E>
__device__ Sums<E> Total(Sums<E> some, Sums<E> others) {
  auto add = [](auto a, auto b) { return kIsSame<E, Single> && fabsf(a) == kInfinity ? a : a + b; };
  return {add(some.x, others.x), add(some.y, others.y), add(some.z, others.z), add(some.w, others.w)};
}

// Picks kSome of kAll things, evenly spread. `Before(i)` counts those picked before thing i.
template <int kSome, int kAll>
struct Spread {
  static constexpr int Before(int i) { return CeilDiv(i * kSome, Most(kAll, 1)); }
  static constexpr bool Has(int i) { return Before(i + 1) > Before(i); }
  static constexpr int Nth(int n) { return n * kAll / kSome; }
};

constexpr int kFragmentsInFlight = 4;

// A warp's part of a matrix: kBands bands of 16 outputs, by kChunks chunks of depth. Of those fragments, kHeld are in
// registers. kStreamed come from global memory in every product, which must then be MultiplyTiles. The rest are in the
// shared memory of a block of kThreads. The kinds take turns, so that loads and products overlap.
template <typename E, int kBands, int kChunks, int kHeld = kBands * kChunks, int kThreads = 256, int kStreamed = 0>
class WarpWeights {
  static constexpr int kFragments = kBands * kChunks, kOnChip = kFragments - kStreamed;
  using Streamed = Spread<kStreamed, kFragments>;
  using Held = Spread<kHeld, kOnChip>;
  static_assert(kStreamed % kFragmentsInFlight == 0);

 public:
  static constexpr int kSharedBytes = (kOnChip - kHeld) * kThreads * sizeof(Fragment<E>);
  static constexpr int kGlobalBytes = kStreamed * kThreads * sizeof(Fragment<E>);

  // `fetch(band, depth)` gives this lane's TwoOutputs of that band, from that depth on.
  __device__ void Load(void* shared, auto fetch, void* global = nullptr) {
    shared_ = static_cast<uint4*>(shared) + threadIdx.x;
    auto load = [&](int i) {
      Fragment<E> fragment;
      fragment.Load(fetch(i % kBands, (i / kBands * 4 + threadIdx.x % 4) * unsigned(16 / sizeof(E))));
      return fragment;
    };
    if constexpr (kStreamed > 0) {
      global_ = static_cast<uint4*>(global) + threadIdx.x;
#pragma unroll 4
      for (int n = 0; n < kStreamed; ++n) load(Streamed::Nth(n)).Write(global_ + n * 2 * kThreads, kThreads);
#pragma unroll
      for (int n = 0; n < kFragmentsInFlight; ++n) StartStreaming(n);
    }
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      if (Streamed::Has(i)) continue;
      const int j = i - Streamed::Before(i);
      Held::Has(j) ? void(held_[Held::Before(j)] = load(i)) : load(i).Write(InShared(j), kThreads);
    }
  }

  // `corner` is its first element, in a matrix that has `pitch` elements for each output.
  __device__ void Load(void* shared, const E* corner, int pitch) {
    Load(shared, [&](int band, int depth) {
      const E* upper = corner + (band * 16 + threadIdx.x % 32 / 4 * 2) * pitch + depth;
      return TwoOutputs{__ldg(reinterpret_cast<const uint4*>(upper)),
                        __ldg(reinterpret_cast<const uint4*>(upper + pitch))};
    });
  }

  // Multiplies one tile, of which `factor_of(chunk)` gives this lane's 16 bytes, and calls `take(band, sums)`. Lane l
  // gets the band's outputs l / 4 * 2 (x, y) and the next (z, w), for the tile's rows l % 4 * 2 (x, z) and the next
  // (y, w). Either all factors or all sums wait in registers, whichever take fewer.
  __device__ void Multiply(auto factor_of, auto take) const {
    if constexpr (kBands > 1 && kChunks <= 2 * kBands) {
      uint4 factors[kChunks];
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) factors[chunk] = factor_of(chunk);
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        Sums<E> sums[2] = {};
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) At(band, chunk).MultiplyAdd(factors[chunk], sums[0], sums[1]);
        take(band, Total<E>(sums[0], sums[1]));
      }
    } else {
      constexpr int kWays = kBands == 1 && kChunks >= 4 ? 2 : 1;  // Four chains of products keep a tensor core busy.
      Sums<E> sums[kBands][kWays][2] = {};
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const uint4 factor = factor_of(chunk);
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          auto& own = sums[band][chunk % kWays];
          At(band, chunk).MultiplyAdd(factor, own[0], own[1]);
        }
      }
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        const auto& own = sums[band];
        auto total = [&](int chain) { return kWays == 1 ? own[0][chain] : own[0][chain] + own[kWays - 1][chain]; };
        take(band, Total<E>(total(0), total(1)));
      }
    }
  }

  // Calls `take(band, tile, sums)`, for factors that lie as FactorOffset<kRows> says.
  template <int kRows>
  __device__ void MultiplyTiles(const char* factors, auto take) const {
    constexpr int kTiles = kRows / kTileRows, kChains = kIsSame<E, Single> || kBands * kTiles < 4 ? 2 : 1;
    const uint4* own = reinterpret_cast<const uint4*>(factors) + threadIdx.x % 32;
    Sums<E> sums[kBands][kTiles][kChains] = {};
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Fragment<E> fragments[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band) fragments[band] = At(band, chunk);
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
  __device__ uint4* InShared(int on_chip) const { return shared_ + (on_chip - Held::Before(on_chip)) * 2 * kThreads; }
  __device__ void StartStreaming(int n) const {
    in_flight_[n % kFragmentsInFlight].Stream(global_ + n % Most(kStreamed, 1) * 2 * kThreads, kThreads);
  }
  __device__ Fragment<E> At(int band, int chunk) const {
    const int i = chunk * kBands + band, n = Streamed::Before(i);
    Fragment<E> fragment;
    if (Streamed::Has(i)) {
      fragment = in_flight_[n % kFragmentsInFlight];
      StartStreaming(n + kFragmentsInFlight);
    } else if (Held::Has(i - n)) {
      fragment = held_[Held::Before(i - n)];
    } else {
      fragment.Read(InShared(i - n), kThreads);
    }
    return fragment;
  }

  uint4 *shared_, *global_;
  Fragment<E> held_[Most(kHeld, 1)];
  mutable Fragment<E> in_flight_[kFragmentsInFlight];
};

}  // namespace jax_cudnn::team
