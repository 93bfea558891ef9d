// The normalization and its gradients (norm.h), each in one pass over memory.
//
// A thread marches down the rows at one place of the cross-section (tiling.h), four rows to a step. In each step it
//
//   1. puts its four values in shared memory as one float4, and starts the next step's loads;
//   2. after the step's only barrier (two buffers alternate), sums over its neighbors in the cross-section, about its
//      own x;
//   3. adds those sums to a queue in registers, and from it finishes the four rows that lie kReach rows back.
//
// Threads in a tile's rim write nothing. Rows outside the array load as zeros and count for nothing. No atomics: every
// run gives the same bits.
#include "norm/formula.cuh"
#include "norm/tiling.h"

namespace jax_cudnn::norm {
namespace {

constexpr int kRows = kRowsPerStep;

struct alignas(16) Rows {
  float at[kRows];
};

// The latest kRows values, after the kOlder ones before them.
template <int kOlder>
struct Queue {
  float at[kOlder + kRows] = {};

  __device__ void Push(const Rows& rows) {
#pragma unroll
    for (int i = 0; i < kOlder + kRows; ++i) at[i] = i < kOlder ? at[i + kRows] : rows.at[i - kOlder];
  }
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
};

// What is the same for all threads, worked out on the host.
struct March {
  int64_t row_stride;
  int first_step, steps, back, ahead;
  int place_bytes, line_bytes;  // From a neighbor to the next one along the width, and along the depth.

  explicit March(const Tiling& t)
      : row_stride(t.row_stride()),
        first_step(t.segments == 1 ? CompiledReach(t.rows.ahead) / kRows : 0),  // Skips rows before the array.
        steps(t.steps()),
        back(t.rows.back),
        ahead(t.rows.ahead),
        place_bytes(t.channels.extent * sizeof(Rows)),
        line_bytes(t.width.extent * place_bytes) {}

  // Calls visit(pointer) for each place of a patch.
  template <typename Visit>
  __device__ void ForEach(const Patch& patch, const Rows* staged, Visit visit) const {
    const char* line = reinterpret_cast<const char*>(staged) + patch.first;
    const char* const last_line = line + patch.last_line;
#pragma unroll 1
    do {
      const char *place = line, *const end = line + patch.width;
#pragma unroll 1
      do {
        visit(reinterpret_cast<const Rows*>(place));
      } while ((place += place_bytes) != end);
    } while ((line += line_bytes) <= last_line);
  }
};

// What one thread marches through. Rows count from kReach before its segment.
template <int kReach>
struct Column {
  int64_t offset;          // Of row 0.
  int begin, end;          // The rows that exist and are needed.
  int results;             // How many rows it writes, from row kReach on.
  Patch window, mirrored;  // The places in its window, and those whose window it is in.
  float count;             // How many places the window has in one row.

  __device__ Column(const Tiling& t, const March& march) {
    int thread = threadIdx.x % t.tile_threads();
    const int in_block = threadIdx.x / t.tile_threads();
    int64_t tile = int64_t{blockIdx.x} * t.tiles_per_block + in_block;
    const Place c(t.channels, tile, thread);
    Place w(t.width, tile, thread), d(t.depth, tile, thread);
    tile = tile * t.width.lines + w.line;
    const int64_t plane = tile / t.segments, top = tile % t.segments * t.segment_rows, left = t.rows.length - top;
    const bool exists =
        in_block < t.tiles_per_block && plane < t.planes && !c.line && !d.line && w.line < t.width.lines;
    offset = (plane * t.rows.length + top - kReach) * march.row_stride +
             (d.index * t.width.length + w.index) * t.channels.length + c.index;
    begin = kReach - min(top, t.rows.ahead);
    end = exists ? kReach + min(left, t.segment_rows + t.rows.ahead) : begin;
    results = exists && w.owned && d.owned ? min(left, int64_t{t.segment_rows}) : 0;

    if (!results) w.before = w.after = d.before = d.after = 0;  // Its neighbors may lie outside the tile.
    const auto patch = [&](int d_before, int d_after, int w_before, int w_after) {
      return Patch{-d_before * march.line_bytes - w_before * march.place_bytes,
                   (w_before + 1 + w_after) * march.place_bytes, (d_before + d_after) * march.line_bytes};
    };
    const int d_back = min(d.before, t.depth.back), w_back = min(w.before, t.width.back);
    window = patch(d_back, d.after, w_back, w.after);
    mirrored = patch(d.before, min(d.after, t.depth.back), w.before, min(w.after, t.width.back));
    count = (d_back + 1 + d.after) * (w_back + 1 + w.after);
  }

  // Bit i tells whether row `row + i` is read, or written.
  __device__ unsigned Reads(int row) const { return Below(end - row) & ~Below(begin - row); }
  __device__ unsigned Writes(int row) const { return Below(kReach + results - row) & ~Below(kReach - row); }

 private:
  __device__ static unsigned Below(int bit) { return __funnelshift_lc(~0u, 0, max(bit, 0)); }
};

// Sums over some places, taken about one value. Add moves another's sums to this one's value.
struct Gaps {
  float about, weight, sum;  // The sums of w and of w * (v - about).

  __device__ void Add(const Gaps& other) {
    weight += other.weight, sum += other.sum + other.weight * (other.about - about);
  }
};

struct Squares {
  float about, count, twice, sum;  // The sums of 1, of 2 * (v - about) and of (v - about)^2.

  __device__ void Add(const Squares& other) {
    const float gap = other.about - about, mixed = other.twice + other.count * gap;
    count += other.count, twice += mixed + other.count * gap, sum += other.sum + gap * mixed;
  }
};

// A queue's value in a row that exists and lies in the windows of all four rows to finish, if kReach is 4 or more.
template <int kReach>
__device__ float Middle(const Queue<2 * kReach>& queue, unsigned queued) {
  return queued >> (kReach + 1) & 1 ? queue.at[kReach + 1] : queue.at[kReach];
}

// The sums over the windows of the four rows to finish, each about its own value. row(i) gives the sums of queue
// index i. In long windows, the rows that all four share are added only once, about `middle`.
template <int kReach, typename Row>
__device__ Rows SumWindows(const Rows& about, float middle, int back, int ahead, Row row) {
  using Sums = decltype(row(0));
  Sums own[kRows] = {{about.at[0]}, {about.at[1]}, {about.at[2]}, {about.at[3]}}, shared{middle};
  const auto add = [&](Sums& sums, int first, int last) {  // The rows count from the first to finish.
#pragma unroll
    for (int i = first; i <= last; ++i) sums.Add(row(kReach + i));
  };
  if constexpr (kReach < kRows) {
#pragma unroll
    for (int step = -kReach; step <= kReach; ++step) {
      if ((step < 0 && step < -back) || (step > 0 && step > ahead)) continue;
#pragma unroll
      for (int r = 0; r < kRows; ++r) add(own[r], r + step, r + step);
    }
  } else {
#pragma unroll
    for (int reach = kReach - 2; reach <= kReach; ++reach) {  // A shorter window would run a smaller kernel.
      if (reach == back) {
        add(shared, kRows - 1 - reach, 1);
#pragma unroll
        for (int r = 0; r < kRows; ++r) add(own[r], r - reach, kRows - 2 - reach);
      }
      if (reach == ahead) {
        add(shared, 2, reach);
#pragma unroll
        for (int r = 0; r < kRows; ++r) add(own[r], reach + 1, reach + r);
      }
    }
#pragma unroll
    for (Sums& sums : own) sums.Add(shared);
  }
  return {own[0].sum, own[1].sum, own[2].sum, own[3].sum};
}

// Reads four rows, those without their bit in `mask` as `blank`. They stay unconverted, so nothing waits for them yet.
template <typename T>
__device__ void Load(T (&rows)[kRows], const T* array, int64_t at, int64_t stride, unsigned mask, T blank = T{}) {
  array += at;
#pragma unroll
  for (int r = 0; r < kRows; ++r, array += stride) rows[r] = mask >> r & 1 ? __ldg(array) : blank;
}

template <typename T>
__device__ void Store(const Rows& rows, T* array, int64_t at, int64_t stride, unsigned mask) {
  array += at;
#pragma unroll
  for (int r = 0; r < kRows; ++r, array += stride) {
    if (mask >> r & 1) *array = rows.at[r];
  }
}

// The step's barrier, which half of each scheduler's warps pass before they load, and half after. The halves then read
// shared memory at different times, so one computes while the other waits. __syncthreads may not stand in a branch.
template <typename StartLoads>
__device__ void SyncAndLoad(StartLoads start_loads) {
  const bool syncs_first = threadIdx.x & 128;
  if (syncs_first) __barrier_sync(0);
  start_loads();
  if (!syncs_first) __barrier_sync(0);
}

// Returns {value(0), ..., value(3)}.
template <typename Value>
__device__ Rows MakeRows(Value value) {
  static_assert(kRows == 4);
  return {value(0), value(1), value(2), value(3)};
}

template <typename T>
__device__ Rows Widen(const T (&rows)[kRows]) {
  return MakeRows([&](int r) { return static_cast<float>(rows[r]); });
}

template <typename T, int kReach>
__global__ void __launch_bounds__(MaxThreads(kReach), kReach <= 2 ? 2 : 1)
    ForwardKernel(const Tiling tiling, const March march, const Formula<float> formula, const Forward<T, float> io) {
  __shared__ Rows shared[2][MaxThreads(kReach)];
  const Column<kReach> column(tiling, march);
  const int64_t stride = march.row_stride, lag = kReach * stride;
  const unsigned has_means = io.means ? ~0u : 0;

  T next_x[kRows], next_means[kRows];
  const auto load = [&](int row, int64_t at) {
    Load(next_x, io.x, at, stride, column.Reads(row));
    Load(next_means, io.means, at - lag, stride, column.Writes(row - kReach) & has_means);
  };
  int row = march.first_step * kRows;
  int64_t at = column.offset + row * stride;
  load(row, at);

  Queue<2 * kReach> xs, sums, squares;  // Each row's sums of 2 * (x[q] - x) and of (x[q] - x)^2.
  for (int step = march.first_step; step < march.steps; ++step, row += kRows, at += kRows * stride) {
    Rows* const staged = &shared[step & 1][threadIdx.x];
    const Rows x = Widen(next_x), means = Widen(next_means);
    *staged = x;
    SyncAndLoad([&] { load(row + kRows, at + kRows * stride); });

    Rows sum = {}, square = {};
    march.ForEach(column.window, staged, [&](const Rows* q) {
      const Rows neighbor = *q;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float gap = neighbor.at[r] - x.at[r];
        sum.at[r] += 2 * gap, square.at[r] += gap * gap;
      }
    });
    xs.Push(x), sums.Push(sum), squares.Push(square);

    const unsigned queued = column.Reads(row - 2 * kReach), writes = column.Writes(row - kReach);
    // About one row's mean, since about an outlier the shared squares would cancel.
    const float middle = Middle<kReach>(xs, queued) + Middle<kReach>(sums, queued) * (Reciprocal(column.count) / 2);
    const Rows total = SumWindows<kReach>(means, middle, march.back, march.ahead, [&](int i) {
      return Squares{xs.at[i], queued >> i & 1 ? column.count : 0, sums.at[i], squares.at[i]};
    });
    const Rows base = MakeRows([&](int r) { return formula.Base(total.at[r]); });
    const Rows y = MakeRows([&](int r) { return xs.at[kReach + r] * formula.Gain(base.at[r]); });
    Store(y, io.y, at - lag, stride, writes);
    if (io.base) Store(base, io.base, at - lag, stride, writes);
  }
}

template <typename T, int kReach>
__global__ void __launch_bounds__(MaxThreads(kReach))
    BackwardKernel(const Tiling tiling, const March march, const Formula<float> formula, const Backward<T, float> io) {
  constexpr int kMeans = MaxThreads(kReach), kPull = 2 * kMeans;  // Where these follow x in a buffer.
  __shared__ Rows shared[2][3 * MaxThreads(kReach)];
  const Column<kReach> column(tiling, march);
  const int64_t stride = march.row_stride, lag = kReach * stride;
  const unsigned has_means = io.means ? ~0u : 0;

  T next_x[kRows], next_means[kRows], next_dy[kRows];
  float next_base[kRows];
  const auto load = [&](int row, int64_t at) {
    const unsigned reads = column.Reads(row);
    Load(next_base, io.base, at, stride, reads, 1.0f);
    Load(next_dy, io.dy, at, stride, reads);
    Load(next_x, io.x, at, stride, reads);
    Load(next_means, io.means, at, stride, reads & has_means);
  };
  int row = march.first_step * kRows;
  int64_t at = column.offset + row * stride;
  load(row, at);

  // Each row's sums of x[q] - x, of pull[p], and of pull[p] * (means[p] - x).
  Queue<2 * kReach> xs, sums, weights, moments;
  Queue<kReach> own_means, own_pulls, directs;
  for (int step = march.first_step; step < march.steps; ++step, row += kRows, at += kRows * stride) {
    Rows* const staged = &shared[step & 1][threadIdx.x];
    const Rows x = Widen(next_x), means = Widen(next_means), dy = Widen(next_dy);
    const Rows direct = MakeRows([&](int r) { return dy.at[r] * formula.Gain(next_base[r]); });
    const Rows pull = MakeRows([&](int r) { return formula.Pull(x.at[r], next_base[r], direct.at[r]); });
    staged[0] = x, staged[kMeans] = means, staged[kPull] = pull;
    SyncAndLoad([&] { load(row + kRows, at + kRows * stride); });
    const unsigned queued = column.Reads(row - 2 * kReach), writes = column.Writes(row - kReach);

    Rows weight = {}, moment = {};
    march.ForEach(column.mirrored, staged, [&](const Rows* p) {
      const Rows its_means = p[kMeans], its_pull = p[kPull];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        weight.at[r] += its_pull.at[r], moment.at[r] += its_pull.at[r] * (its_means.at[r] - x.at[r]);
      }
    });
    xs.Push(x), weights.Push(weight), moments.Push(moment), directs.Push(direct);
    const float middle = Middle<kReach>(xs, queued);
    const Rows own_x = MakeRows([&](int r) { return xs.at[kReach + r]; });
    const Rows pulled = SumWindows<kReach>(own_x, middle, march.ahead, march.back,
                                           [&](int i) { return Gaps{xs.at[i], weights.at[i], moments.at[i]}; });
    Store(MakeRows([&](int r) { return directs.at[r] + pulled.at[r]; }), io.dx, at - lag, stride, writes);
    if (!has_means) continue;

    Rows sum = {};
    march.ForEach(column.window, staged, [&](const Rows* q) {
      const Rows neighbor = *q;
#pragma unroll
      for (int r = 0; r < kRows; ++r) sum.at[r] += neighbor.at[r] - x.at[r];
    });
    sums.Push(sum), own_means.Push(means), own_pulls.Push(pull);
    const Rows centers = MakeRows([&](int r) { return own_means.at[r]; });
    const Rows total = SumWindows<kReach>(centers, middle, march.back, march.ahead, [&](int i) {
      return Gaps{xs.at[i], queued >> i & 1 ? column.count : 0, sums.at[i]};
    });
    Store(MakeRows([&](int r) { return own_pulls.at[r] * total.at[r]; }), io.dmeans, at - lag, stride, writes);
  }
}

template <int kReach, typename T>
void Start(const Problem& problem, const Tiling& t, const Forward<T, float>& io, cudaStream_t stream) {
  ForwardKernel<T, kReach><<<t.blocks(), t.block_threads(), 0, stream>>>(t, March(t), Formula<float>(problem), io);
}

template <int kReach, typename T>
void Start(const Problem& problem, const Tiling& t, const Backward<T, float>& io, cudaStream_t stream) {
  BackwardKernel<T, kReach><<<t.blocks(), t.block_threads(), 0, stream>>>(t, March(t), Formula<float>(problem), io);
}

template <typename Arrays>
cudaError_t Launch(const Problem& problem, const Tiling& tiling, const Arrays& arrays, cudaStream_t stream) {
  return WithNarrowType(problem.type, [&]<typename T>(T) {
    const auto io = arrays.template As<T, float>();
    const int reach = CompiledReach(tiling.rows.ahead);
    if (reach == 0) Start<0>(problem, tiling, io, stream);
    if (reach == 2) Start<2>(problem, tiling, io, stream);
    if (reach == 4) Start<4>(problem, tiling, io, stream);
    if (reach == 6) Start<6>(problem, tiling, io, stream);
    if (reach == kMaxRowReach) Start<kMaxRowReach>(problem, tiling, io, stream);
    return cudaGetLastError();
  });
}

}  // namespace

cudaError_t LaunchTiled(const Problem& problem, const Tiling& tiling, const Forward<>& io, cudaStream_t stream) {
  return Launch(problem, tiling, io, stream);
}

cudaError_t LaunchTiled(const Problem& problem, const Tiling& tiling, const Backward<>& io, cudaStream_t stream) {
  return Launch(problem, tiling, io, stream);
}

}  // namespace jax_cudnn::norm
