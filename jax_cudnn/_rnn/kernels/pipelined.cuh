// A sweep for large batches on Hopper, built as a warp-specialized GEMM. A producer thread has the tensor memory
// accelerator (TMA) bring the rows' factors through a ring of stages in shared memory, each 64 rows by one *line* of
// 128 bytes. A consumer warpgroup multiplies them (wgmma), and advances its units. sweep.cuh has the words.
//
//                   block 0      block 1       A block keeps its units' weights in shared memory. It has one or two
//   rows 0..63    [ warpgroup ] [ warpgroup ]  consumers, which never wait for each other. So one multiplies while
//   rows 64..127  [ warpgroup ] [ warpgroup ]  the other advances its units, or waits for its message.
//
// Factors go through global memory, where a counter tells each consumer's producer when all are there. Forward, the
// consumer may meanwhile multiply x by w_ih, whose result then never goes to memory. Lane l of a warp has rows l / 4
// and l / 4 + 8 of the warp's 16, and a quarter of the block's units, in vectors of kCount neighbours.
#pragma once

#include "_cuda/kernels/hopper.cuh"
#include "_cuda/kernels/team.cuh"
#include "_cuda/kernels/warp.cuh"
#include "_rnn/kernels/transfer.cuh"

namespace jax_cudnn::rnn {

using hopper::kLineBytes;

// As pipelined.py chose it.
struct Pipeline {
  int units, warpgroups;  // Of a block. The warpgroups are its consumers; one more holds the producers.
  int stages;             // Of a warpgroup's ring.
  int features;           // Of x, or 0 if its share of the gates is given.
};

struct Operands {
  TensorMap factors;  // [the wave's warpgroups * 2 buffers, 64 rows, H * factors]
  TensorMap x;        // [G * B, T, features]
  const void* w_ih;   // [G, D, N, H, features]
  void* outbox;       // The array of `factors`.
  unsigned* counters;
  int first_team;
};

template <typename Units, Pipeline kPipeline>
struct Pipelined {
  using E = typename Units::E;
  static constexpr int kRows = 64, kWarpgroups = kPipeline.warpgroups, kThreads = 128 * (kWarpgroups + 1);
  static constexpr int kUnits = kPipeline.units, kCount = Units::kCount, kVectors = kUnits / 4 / kCount;
  static constexpr int kColumns = kUnits * Units::kSums, kDepth = Units::kHidden * Units::kFactors;
  static constexpr int kLineDepth = kLineBytes / sizeof(E), kStageBytes = kRows * kLineBytes;
  static constexpr int kInputLines = CeilDiv(kPipeline.features, kLineDepth), kLines = CeilDiv(kDepth, kLineDepth);

  struct Memory {
    uint4 weights[kLines + kInputLines][kColumns][kLineBytes / 16];
    uint4 stages[kWarpgroups][kPipeline.stages][kStageBytes / 16];
    uint64_t full[kWarpgroups][kPipeline.stages], empty[kWarpgroups][kPipeline.stages];
  };
  static constexpr Resources kResources = {.threads = kThreads,
                                           .shared_bytes = hopper::kSwizzleBytes + sizeof(Memory),
                                           .factor_bytes = kWarpgroups * kRows * kDepth * sizeof(E)};

  using Ring = hopper::Ring<kPipeline.stages, kStageBytes>;

  // The m-th unit of the lanes with l % 4 == quarter.
  __device__ static int UnitOf(int quarter, int m) {
    return blockIdx.x * kUnits + (m / kCount * 4 + quarter) * kCount + m % kCount;
  }

  // A column is one sum of one unit. They are ordered so that wgmma leaves each lane its own units' sums.
  __device__ static void LoadWeights(const Sweep& sweep, const Operands& operands, int weight_set, Memory& memory) {
#pragma unroll 4
    for (int i = threadIdx.x; i < sizeof memory.weights / 16; i += kThreads) {
      const int piece = i % 8, column = i / 8 % kColumns, line = i / 8 / kColumns, within = column % kUnits;
      const int output = UnitOf(within % 8 / 2, within / 8 * 2 + within % 2) * Units::kSums + column / kUnits;
      const uint4 v = OneOutput(output, [&](unsigned pair) {
        const unsigned depth = line * kLineDepth + piece * (16 / sizeof(E));
        if constexpr (kInputLines > 0) {
          const unsigned feature = depth - kLines * kLineDepth;
          if (line >= kLines)
            return Units::template Weights<kPipeline.features>(operands.w_ih, weight_set, pair, feature);
        }
        return Units::Weights(sweep.w_hh, weight_set, pair, depth);
      });
      memory.weights[line][column][piece ^ column % 8] = RoundFactors<E>(v);
    }
    hopper::PublishShared();
  }

  __device__ static void Run(const Sweep& sweep, const Operands& operands, Memory& memory) {
    const int warp = WarpIndex();
    const bool is_producer = warp >= 4 * kWarpgroups;
    const int warpgroup = is_producer ? warp % kWarpgroups : warp / 4, in_wave = blockIdx.y * kWarpgroups + warpgroup;
    const TeamRows<kWarpgroups * kRows> team(operands.first_team, sweep.batch);
    const int first_row = team.first + warpgroup * kRows;
    const StepOrder order(sweep, team.weight_set, Units::kBackward,
                          LongestRow(sweep, team.weight_set, first_row, kRows));
    const Counter counter{operands.counters + in_wave * (kCounterBytes / sizeof(unsigned))};
    if (threadIdx.x == 0) {
      const Barrier full{SharedAddress(memory.full)}, empty{SharedAddress(memory.empty)};
      for (int i = 0; i < kWarpgroups * kPipeline.stages; ++i) full[i].Init(1), empty[i].Init(4);
    }
    LoadWeights(sweep, operands, team.weight_set, memory);
    __syncthreads();

    Ring ring{{SharedAddress(memory.full[warpgroup])},
              {SharedAddress(memory.empty[warpgroup])},
              SharedAddress(memory.stages[warpgroup])};
    if (is_producer) {
      if constexpr (kWarpgroups > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
      const int row = team.weight_set / sweep.directions * sweep.batch + first_row;
      if (warp < 5 * kWarpgroups && threadIdx.x % 32 == 0) Produce(operands, order, counter, row, in_wave, ring);
    } else {
      if constexpr (kWarpgroups > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
      const int row = warp % 4 * 16 + threadIdx.x % 32 / 4;
      Consume(sweep, operands, order, counter, team.weight_set, first_row + row, 2 * in_wave * kRows + row, ring,
              memory);
    }
  }

  __device__ static void Produce(const Operands& operands, const StepOrder& order, Counter counter, int row,
                                 int in_wave, Ring& ring) {
    auto load = [&](const TensorMap& map, int lines, int second, int third) {
#pragma unroll 1
      for (int line = 0; line < lines; ++line, ring.Advance()) {
        hopper::Load(ring.Stage(), map, ring.StartFilling(), line * kLineDepth, second, third);
      }
    };
    for (int n = 0; n < order.steps + Units::kBackward; ++n) {
      load(operands.x, kInputLines, order.Time(n), row);
      counter.Await((n + 1u) * 4 * gridDim.x);
      hopper::PublishGlobal();
      load(operands.factors, kLines, 0, 2 * in_wave + n % 2);
    }
  }

  // `row` is the first of this thread's two.
  __device__ static void Consume(const Sweep& sweep, const Operands& operands, const StepOrder& order, Counter counter,
                                 int weight_set, int row, int row_in_outbox, Ring& ring, const Memory& memory) {
    const int quarter = threadIdx.x % 4;
    Units units[2][kVectors];
    auto for_each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 2 * kVectors; ++i) visit(i / kVectors, i % kVectors);
    };
    auto send = [&](int n, int half, int vector) {
      const int unit = UnitOf(quarter, vector * kCount), in_outbox = row_in_outbox + (n & 1) * kRows;
      E* const to = static_cast<E*>(operands.outbox) + (in_outbox + 8 * half) * kDepth + unit * Units::kFactors;
      const auto factors = FactorsOf(units[half][vector]);
      if (unit < Units::kHidden) *reinterpret_cast<Pack<E, kCount * Units::kFactors>*>(to) = factors;
    };
    auto publish = [&] {
      __syncwarp();
      if (threadIdx.x % 32 == 0) counter.Add();
    };

    float sums[1][kColumns / 2];
    auto multiply = [&](int first_line, int lines) {
#pragma unroll
      for (float& sum : sums[0]) sum = 0;
      auto release = [&](int slot) {
        if (threadIdx.x % 32 == 0) ring.empty[slot].Arrive();
      };
      int before = -1;  // The stage that the products of the line before still read.
      hopper::FenceSums(sums);
#pragma unroll 1
      for (int line = first_line; line < first_line + lines; ++line, ring.Advance()) {
        ring.AwaitFull();
        hopper::StartProducts<1>([&] {
#pragma unroll
          for (int byte = 0; byte < kLineBytes; byte += 32) {
            hopper::StartProduct<E>(sums[0], ring.Stage() + byte, SharedAddress(memory.weights[line]) + byte);
          }
        });
        if (before >= 0) release(before);
        before = ring.slot;
      }
      hopper::AwaitProducts();
      hopper::FenceSums(sums);
      release(before);
    };
    auto sum_of = [&](int half, int m, int sum) { return sums[0][(sum * kUnits / 8 + m / 2) * 4 + half * 2 + m % 2]; };

    for_each([&](int half, int vector) {
      units[half][vector].Begin(sweep, weight_set, row + 8 * half, UnitOf(quarter, vector * kCount));
      send(0, half, vector);
    });
    publish();
    for (int n = 0; n < order.steps + Units::kBackward; ++n) {
      typename Units::Input inputs[2][kVectors];  // They arrive during the product.
      for_each([&](int half, int vector) { inputs[half][vector] = Fetch(sweep, units[half][vector], order.Time(n)); });
      if constexpr (kInputLines > 0) {
        multiply(kLines, kInputLines);
        for_each([&](int half, int vector) {  // The compiler drops the loads of these.
#pragma unroll
          for (int gate = 0; gate < Units::kGates; ++gate) {
            inputs[half][vector].parts[gate] =
                Packed<E, kCount>([&](int u) { return sum_of(half, vector * kCount + u, gate); });
          }
        });
      }
      multiply(0, kLines);
      typename Units::Results results[2][kVectors];
      for_each([&](int half, int vector) {
        const auto own = Packed<float, kCount * Units::kSums>(
            [&](int i) { return sum_of(half, vector * kCount + i / Units::kSums, i % Units::kSums); });
        const auto output = units[half][vector].Advance(sweep, order.Time(n), inputs[half][vector], own.at);
        send(n + 1, half, vector);
        results[half][vector] = Units::ResultsOf(output);
      });
      publish();  // It waits for all earlier stores, so the results follow.
      for_each([&](int half, int vector) { Store(sweep, units[half][vector], order.Time(n), results[half][vector]); });
    }
    for_each([&](int half, int vector) { Finish(sweep, order, units[half][vector]); });
  }
};

template <typename Kernel, Resources kGiven>
__global__ __launch_bounds__(Kernel::kThreads, 1) void PipelinedSweep(const __grid_constant__ Sweep sweep,
                                                                      const __grid_constant__ Operands operands) {
  static_assert(Kernel::kResources == kGiven);
  extern __shared__ uint4 shared[];
  const int gap = -SharedAddress(shared) % hopper::kSwizzleBytes;
  Kernel::Run(sweep, operands, *reinterpret_cast<typename Kernel::Memory*>(shared + gap / 16));
}

}  // namespace jax_cudnn::rnn
