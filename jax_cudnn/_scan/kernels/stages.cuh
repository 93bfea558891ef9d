// Where the units of a row meet. In each step every thread calls a stage's Put, Send, Receive and Get, in that order.
//
//   Reduction       every block gets every unit's value, or the totals of neighbouring units
//   GatherProduct   every block gets all factors, and multiplies them by the weights of its own results (all-gather)
//   ScatterProduct  each block multiplies its own factors, and sends the terms to the results' owners (reduce-scatter)
//
//          GatherProduct: factors               ScatterProduct: factors
//   results [      block 0      ]        results [ block 0 | block 1 ]      Which block holds which weights
//           [      block 1      ]                [         |         ]
//
// Weights stay on the chip, in registers or else in shared memory; product.cuh draws their bands and chunks. Sums run
// in a fixed order, so every run gives the same bits. stages.py works out the sizes. In every method, n counts steps.
#pragma once

#include "_cuda/kernels/product.cuh"
#include "_scan/kernels/sweep.cuh"

namespace jax_cudnn::scan {

// A stage's workspace. Only WorkItem needs the wave's first team.
__device__ inline Teams Mailboxes(void* counters, void* messages) {
  return {0, static_cast<unsigned*>(counters), static_cast<char*>(messages)};
}

// Gives every block the parts that all blocks have put in their outboxes, one after another. A part has kPartBytes.
template <typename S, int kId, int kPartBytes, int kCapacity>
class AllGather {
  using StageExchange = Exchange<S::kLink, kCapacity, kId>;
  static constexpr int kPieces = kPartBytes / 16, kCopies = Most(kThreads / kPieces, 1);

 public:
  struct Memory {
    uint4 inbox[StageExchange::kInboxBytes / 16];
    uint4 outbox[2][kPieces];  // One warp may fill the next while another still sends the last.
  };

  __device__ AllGather(Memory& memory, const Teams& teams)
      : memory_(memory), exchange_(reinterpret_cast<char*>(memory.inbox), teams, S::kBlocks * kPartBytes, true) {}

  __device__ char* Outbox(int n) const { return reinterpret_cast<char*>(memory_.outbox[n & 1]); }

  __device__ void Send(int n) const {
    __syncthreads();
#pragma unroll
    for (int first = 0; first < kPieces * kCopies; first += kThreads) {
      if (const unsigned job = first + threadIdx.x; job < kPieces * kCopies) {
        const int piece = job % kPieces, to = blockIdx.x * kPartBytes + piece * 16;
        exchange_.template Broadcast<kCopies, S::kBlocks>(n, job / kPieces, to, memory_.outbox[n & 1][piece]);
      }
    }
    exchange_.Publish(n);
  }

  __device__ void Receive(int n) const { exchange_.Receive(n); }
  __device__ const char* Inbox(int n) const { return exchange_.Inbox(n); }

 private:
  Memory& memory_;
  const StageExchange exchange_;
};

// Serves sums and maxima, and moves between units, which are reductions of one term. A part has kWords of 32 bits.
template <typename S, int kId, int kWords>
struct Reduction : AllGather<S, kId, 4 * kWords, 4 * kWords * S::kBlocks> {
  using AllGather<S, kId, 4 * kWords, 4 * kWords * S::kBlocks>::AllGather;

  // Combines each kLanes neighbouring units, and puts the block's totals kStride words apart, from `first_word` on.
  template <typename T, int kLanes, int kStride, typename Combine>
  __device__ void Put(const WorkItem<S>& item, int n, int first_word, T value, Combine combine) const {
#pragma unroll
    for (int gap = 1; gap < kLanes; gap *= 2) value = combine(value, __shfl_xor_sync(~0u, value, gap));
    T* const words = reinterpret_cast<T*>(this->Outbox(n)) + first_word;
    if (item.Exists() && item.in_block % kLanes == 0) words[unsigned(item.in_block) / kLanes * kStride] = value;
  }

  template <typename T>
  __device__ T Get(int n, int word) const {
    return reinterpret_cast<const T*>(this->Inbox(n))[word];
  }
};

// The rows' factors, in columns of kColumnBytes.
template <typename S, typename E, int kColumnBytes>
struct Factors {
  __device__ static int Offset(int row, unsigned byte) { return FactorOffset<S::kRows, kColumnBytes>(row, byte); }

  // A unit's factors lie side by side.
  template <int kCount>
  __device__ static void Put(char* memory, const WorkItem<S>& item, const float (&values)[kCount]) {
    constexpr int kEach = Gcd(kCount, 16 / sizeof(E));
#pragma unroll
    for (int first = 0; first < kCount; first += kEach) {
      Pack<E, kEach> pack;
#pragma unroll
      for (int i = 0; i < kEach; ++i) pack.at[i] = Factor<E>(values[first + i]);
      const int offset = Offset(item.row_in_team, (item.unit_in_block * kCount + first) * sizeof(E));
      if (item.Exists()) *reinterpret_cast<Pack<E, kEach>*>(memory + offset) = pack;
    }
  }

  // This lane's share of one chunk of one tile of rows.
  __device__ static uint4 Get(const char* memory, int tile, int chunk) {
    const int lane = threadIdx.x % 32, offset = Offset(tile * kTileRows + lane / 4, lane % 4 * 16);
    return *reinterpret_cast<const uint4*>(memory + chunk * kChunkBytes * S::kRows + offset);
  }
};

struct GatherSizes {
  int factors, results;  // That each unit puts and gets.
  int held;              // A warp's fragments that are in registers, in each round.
  int bands;             // Of a block.
  int slices, chunks;    // The depth has so many slices of so many chunks.
  int rounds;
  int capacity;  // The bytes of the inbox that the product may read.
  int pitch;     // The floats from one row's sums to the next row's.
  bool has_heads;
};

// A warp takes some of the block's bands and one slice of the depth, and the slices' sums meet in shared memory.
//
// With heads, a result reads only its own head's factors. A block then makes one round for each of its heads, over a
// list of chunks in which a mask clears the other heads' factors: zero weights would spread an infinity between heads.
template <typename S, int kId, typename E, GatherSizes kSizes>
class GatherProduct {
  static constexpr int kFactors = kSizes.factors, kResults = kSizes.results, kRounds = kSizes.rounds;
  static constexpr int kBands = kSizes.bands, kSlices = kSizes.slices, kChunks = kSizes.chunks;
  static constexpr bool kHasHeads = kSizes.has_heads;
  static constexpr int kRowBytes = S::kUnits * kFactors * sizeof(E), kSliceWarps = kWarps / kSlices;
  static constexpr int kDepth = kSlices * kChunks * kChunkBytes / sizeof(E);
  using Gather = AllGather<S, kId, S::kRows * kRowBytes, kSizes.capacity>;
  using Layout = Factors<S, E, Gcd(kRowBytes, kChunkBytes)>;
  using Weights = WarpWeights<E, kBands / kSliceWarps, kChunks, kSizes.held>;

 public:
  struct Memory {
    typename Gather::Memory gather;
    float sums[kRounds][kSlices][S::kRows][kSizes.pitch];
    uint4 weights[kRounds][Most(Weights::kSharedBytes / 16, 1)];
  };

  // weights [G, blocks, rounds, 16 * kBands, kDepth]; with heads, chunks and masks [blocks, rounds, kDepth's worth].
  __device__ GatherProduct(Memory& memory, const Teams& teams, const WorkItem<S>& item, const void* weights,
                           const void* chunks = nullptr, const void* masks = nullptr)
      : memory_(memory), gather_(memory.gather, teams) {
    const int warp = threadIdx.x / 32;
    slice_ = InRegister(warp / kSliceWarps),
    first_output_ = InRegister(warp % kSliceWarps * (16 * kBands / kSliceWarps));
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int64_t matrix = (int64_t{item.group} * S::kBlocks + blockIdx.x) * kRounds + round;
      const int64_t corner = (matrix * 16 * kBands + first_output_) * kDepth + slice_ * (kDepth / kSlices);
      weights_[round].Load(memory.weights[round], static_cast<const E*>(weights) + corner, kDepth);
#pragma unroll
      for (int chunk = 0; chunk < kChunks && kHasHeads; ++chunk) {
        const int at = ((blockIdx.x * kRounds + round) * kSlices + slice_) * kChunks + chunk;
        chunks_[round][chunk] = Load<int>(chunks, at);
        masks_[round][chunk] = Load<uint4>(masks, at * 4 + threadIdx.x % 4);
      }
    }
  }

  __device__ void Put(const WorkItem<S>& item, int n, const float (&factors)[kFactors]) const {
    Layout::Put(gather_.Outbox(n), item, factors);
  }

  __device__ void Send(int n) const { gather_.Send(n); }

  __device__ void Receive(int n) const {
    gather_.Receive(n);
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
#pragma unroll
      for (int tile = 0; tile < S::kRows / kTileRows; ++tile) {
        auto factor_of = [&](int chunk) {
          if constexpr (!kHasHeads) return Layout::Get(gather_.Inbox(n), tile, slice_ * kChunks + chunk);
          const uint4 v = Layout::Get(gather_.Inbox(n), tile, chunks_[round][chunk]), mask = masks_[round][chunk];
          return uint4{v.x & mask.x, v.y & mask.y, v.z & mask.z, v.w & mask.w};
        };
        weights_[round].Multiply(factor_of, [&](int band, float4 sums) {
          const int row = tile * kTileRows + lane % 4 * 2, output = first_output_ + band * 16 + lane / 4 * 2;
          *reinterpret_cast<float2*>(&memory_.sums[round][slice_][row][output]) = {sums.x, sums.z};
          *reinterpret_cast<float2*>(&memory_.sums[round][slice_][row + 1][output]) = {sums.y, sums.w};
        });
      }
    }
    __syncthreads();
  }

  // `round` is the one that served this unit's head.
  __device__ void Get(const WorkItem<S>& item, int, float (&results)[kResults], int round) const {
    using Some = Pack<float, Gcd(kResults, 4)>;
    constexpr int kEach = sizeof(Some) / sizeof(float);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const float* own = &memory_.sums[round][slice][item.row_in_team][item.unit_in_block * kResults];
#pragma unroll
      for (int first = 0; first < kResults; first += kEach) {
        const Some some = *reinterpret_cast<const Some*>(own + first);
#pragma unroll
        for (int i = 0; i < kEach; ++i) results[first + i] = slice ? results[first + i] + some.at[i] : some.at[i];
      }
    }
  }

 private:
  Memory& memory_;
  const Gather gather_;
  Weights weights_[kRounds];
  int slice_, first_output_, chunks_[kRounds][kChunks];
  uint4 masks_[kRounds][kChunks];
};

struct ScatterSizes {
  int factors, results;  // That each unit puts and gets.
  int held;              // A warp's fragments that are in registers.
  int bands, chunks;     // Of a warp.
  int span;              // The blocks of one head.
};

// The same product, which moves fewer bytes where factors outnumber results, as in a gated cell's gradient. Each head
// must fill a run of kSpan blocks, which then trade only with each other.
template <typename S, int kId, typename E, ScatterSizes kSizes>
class ScatterProduct {
  static constexpr int kFactors = kSizes.factors, kResults = kSizes.results, kSpan = kSizes.span;
  static constexpr int kBands = kSizes.bands, kChunks = kSizes.chunks, kDepth = kChunks * kChunkBytes / sizeof(E);
  static constexpr int kOutputs = S::kUnits * kResults;  // Of a block.
  static constexpr int kPartBytes = kOutputs * S::kRows * sizeof(float);
  using StageExchange = Exchange<S::kLink, kSpan * kPartBytes, kId>;
  using Layout = Factors<S, E, kChunkBytes>;
  using Weights = WarpWeights<E, kBands, kChunks, kSizes.held>;

  // In a part, 16 bytes hold two outputs of two rows, and a warp's pieces lie together.
  __device__ static int Offset(unsigned output, unsigned row) {
    constexpr int kRun = Gcd(kOutputs, 16);
    const int piece = (output / kRun * (S::kRows / 2) + row / 2) * (kRun / 2) + output % kRun / 2;
    return piece * 16 + (output % 2 * 2 + row % 2) * sizeof(float);
  }

 public:
  struct Memory {
    uint4 inbox[StageExchange::kInboxBytes / 16];
    uint4 factors[2][kChunks * kChunkBytes * S::kRows / 16];  // One warp may fill the next while another multiplies.
    uint4 weights[Most(Weights::kSharedBytes / 16, 1)];
  };

  // weights [G, blocks, 16 * kBands * kWarps, kDepth]
  __device__ ScatterProduct(Memory& memory, const Teams& teams, const WorkItem<S>& item, const void* weights)
      : memory_(memory), exchange_(reinterpret_cast<char*>(memory.inbox), teams, kSpan * kPartBytes, false) {
    // The remainder changes nothing, but shows the compiler the range.
    first_output_ = unsigned(InRegister(threadIdx.x / 32)) % kWarps * 16 * kBands;
    const int64_t matrix = int64_t{item.group} * S::kBlocks + blockIdx.x;
    weights_.Load(memory.weights,
                  static_cast<const E*>(weights) + (matrix * 16 * kBands * kWarps + first_output_) * kDepth, kDepth);
    ZeroShared(reinterpret_cast<char*>(memory.factors), sizeof memory.factors);
    __syncthreads();
  }

  __device__ void Put(const WorkItem<S>& item, int n, const float (&factors)[kFactors]) const {
    Layout::Put(reinterpret_cast<char*>(memory_.factors[n & 1]), item, factors);
  }

  __device__ void Send(int n) const {
    __syncthreads();
    const char* const factors = reinterpret_cast<const char*>(memory_.factors[n & 1]);
    const int lane = threadIdx.x % 32, head_start = kSpan == S::kBlocks ? 0 : blockIdx.x / kSpan * kSpan;
#pragma unroll
    for (int tile = 0; tile < S::kRows / kTileRows; ++tile) {
      auto factor_of = [&](int chunk) { return Layout::Get(factors, tile, chunk); };
      weights_.Multiply(factor_of, [&](int band, float4 terms) {
        const unsigned output = first_output_ + band * 16 + lane / 4 * 2;
        const int to =
            (blockIdx.x - head_start) * kPartBytes + Offset(output % kOutputs, tile * kTileRows + lane % 4 * 2);
        if (kSpan == S::kBlocks || output < kSpan * kOutputs) {
          exchange_.Send(n, head_start + output / kOutputs, to, reinterpret_cast<const uint4&>(terms));
        }
      });
    }
    exchange_.Publish(n);
  }

  __device__ void Receive(int n) const { exchange_.Receive(n); }

  __device__ void Get(const WorkItem<S>& item, int n, float (&results)[kResults], int) const {
    constexpr int kChains = Least(kSpan, 4);
#pragma unroll
    for (int i = 0; i < kResults; ++i) {
      const char* const own = exchange_.Inbox(n) + Offset(item.unit_in_block * kResults + i, item.row_in_team);
      float sums[kChains];
#pragma unroll
      for (int block = 0; block < kSpan; ++block) {
        const float term = *reinterpret_cast<const float*>(own + block * kPartBytes);
        sums[block % kChains] = block < kChains ? term : sums[block % kChains] + term;
      }
      results[i] = sums[0];
#pragma unroll
      for (int chain = 1; chain < kChains; ++chain) results[i] += sums[chain];
    }
  }

 private:
  Memory& memory_;
  const StageExchange exchange_;
  Weights weights_;
  int first_output_;
};

}  // namespace jax_cudnn::scan
