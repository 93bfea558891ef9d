// A thread's work in either pass, apart from the product: kCount neighbouring units of one row.
//
// Both passes have one form. In each step the units give *factors*, the weights turn all units' factors into *sums*,
// and the units advance on their own sums. Forward, a unit gives h and gets its gates. Backward, it gives its gates'
// gradients and gets dh; there one more step, which is nowhere live, collects the initial state's gradient.
#pragma once

#include "_rnn/kernels/cells.cuh"

namespace jax_cudnn::rnn {

// Where some units' step lies in the arrays. One that does not exist lies at another's, so that loads need no branch.
struct Place {
  int64_t step, element;  // In [G, B, T, D] and in [G, B, T, D, H].
  bool exists, is_live;   // Whether it is within the arrays, and within its row's length.
};

// The way of some units through the arrays.
class Track {
 public:
  Track() = default;
  __device__ Track(const Sweep& sweep, int weight_set, int row, int unit)
      : direction_(weight_set % sweep.directions), unit_(unit < sweep.hidden ? unit : 0) {
    row_ = weight_set / sweep.directions * sweep.batch + min(row, sweep.batch - 1);
    exists_ = row < sweep.batch && unit < sweep.hidden;
    length_ = exists_ ? min(max(sweep.lengths[row_], 0), sweep.steps) : 0;
  }

  __device__ bool Exists() const { return exists_; }
  __device__ int Length() const { return length_; }
  __device__ int64_t InState(const Sweep& sweep) const {  // [G, B, D, H]
    return (int64_t{row_} * sweep.directions + direction_) * sweep.hidden + unit_;
  }
  __device__ Place At(const Sweep& sweep, int time) const {
    const int64_t step = int64_t{row_} * sweep.steps * sweep.directions + direction_;
    const unsigned on = min(unsigned(time), sweep.steps - 1u) * sweep.directions;
    return {step + on, step * sweep.hidden + unit_ + int64_t(uint64_t{on} * unsigned(sweep.hidden)),
            exists_ && unsigned(time) < unsigned(sweep.steps), unsigned(time) < unsigned(length_)};
  }

 private:
  int row_, direction_, unit_, length_;
  bool exists_;
};

// The order in which a team runs the first `steps` times.
struct Clock {
  int first, stride;

  __device__ Clock(const Sweep& sweep, int weight_set, int steps, bool backward) {
    stride = (sweep.reverse || weight_set % sweep.directions) != backward ? -1 : 1;
    first = stride < 0 ? steps - 1 : 0;
  }
  __device__ int operator()(int n) const { return first + n * stride; }
};

// The longest of a team's rows. A whole warp calls it.
__device__ inline int LongestRow(const Sweep& sweep, int weight_set, int first_row, int rows) {
  int longest = 0;
  for (int row = threadIdx.x % 32; row < rows; row += 32) {
    longest = max(longest, Track(sweep, weight_set, first_row + row, 0).Length());
  }
  return __reduce_max_sync(~0u, longest);
}

// Elements of an input. A copy moves at least four bytes, so a lone 16-bit element comes with its neighbour.
template <typename T, int kCount>
struct Elements {
  static constexpr bool kIsLone = kCount * sizeof(T) < 4;
  Pack<T, kIsLone ? 2 : kCount> pack;

  __device__ void Fetch(const void* array, int64_t first, auto copy) {
    copy(pack, reinterpret_cast<const decltype(pack)*>(static_cast<const T*>(array) + (kIsLone ? first & ~1 : first)));
  }
  __device__ float Read(int64_t first, int i) const { return kIsLone && first & 1 ? pack.at[kIsLone] : pack.at[i]; }
};

// A `copy` that waits in registers.
constexpr auto kLoad = [](auto& to, auto* from) { to = *from; };

template <typename T, int kCount>
__device__ void StoreElements(void* array, int64_t first, const float (&values)[kCount]) {
  Pack<T, kCount> pack;
#pragma unroll
  for (int i = 0; i < kCount; ++i) pack.at[i] = T(values[i]);
  *reinterpret_cast<Pack<T, kCount>*>(static_cast<T*>(array) + first) = pack;
}

__device__ inline float Part(float4 v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

template <typename Element, Cell kCell, int kCount, bool kClears, bool kSaves>
class ForwardUnits {
 public:
  using E = Element;
  static constexpr bool kBackward = false;
  static constexpr int kGates = IsGated(kCell) ? 4 : 1;
  static constexpr int kFactors = 1, kSums = kGates;  // Of a unit.

  struct Input {
    Elements<E, kCount * kGates> projections;
    int clear;
  };
  struct Output {
    Step<E> steps[kCount];
  };

  __device__ void Begin(const Sweep& sweep, const Track& track, int weight_set, int unit) {
    const int64_t first = int64_t{weight_set} * sweep.hidden + min(unit, sweep.hidden - kCount);
#pragma unroll
    for (int i = 0; i < kCount * kGates; ++i) bias_[i] = __ldg(sweep.bias + first * kGates + i);
#pragma unroll
    for (int u = 0; u < kCount; ++u) {
      h_[u] = track.Exists() ? sweep.h0[track.InState(sweep) + u] : 0;
      c_[u] = track.Exists() && kCell == Cell::kLstm ? sweep.c0[track.InState(sweep) + u] : h_[u];
    }
  }

  __device__ static void Fetch(const Sweep& sweep, Place place, Input& input, auto copy) {
    input.projections.Fetch(sweep.input, place.element * kGates, copy);
    if (kClears) copy(input.clear, sweep.clear + place.step);
  }

  __device__ Output Advance(const Sweep& sweep, Place place, const Input& input, const float (&sums)[kCount * kSums]) {
    const bool clear = kClears && input.clear;
    Output output;
#pragma unroll
    for (int u = 0; u < kCount; ++u) {
      float gates[4] = {};
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) {
        // A GRU's third gate is x's alone and its fourth h's. The other's zero weights make NaN of an infinity.
        const int i = u * kGates + gate;
        gates[gate] = bias_[i];
        if (kCell != Cell::kGru || gate != 3) gates[gate] += input.projections.Read(place.element, i);
        if ((kCell != Cell::kGru || gate != 2) && !clear) gates[gate] += sums[i];
      }
      output.steps[u].Advance(kCell, {gates[0], gates[1], gates[2], gates[3]}, clear ? 0 : c_[u], sweep.clip);
      if (place.is_live) h_[u] = output.steps[u].h, c_[u] = output.steps[u].c;
    }
    return output;
  }

  __device__ float FactorAt(int i) const { return h_[i]; }

  // Past a row's length y is zero, and the residuals are left as they were.
  __device__ static void Store(const Sweep& sweep, Place place, const Output& output) {
    float y[kCount], slopes[kCount * kGates], carries[kCount * 2];
#pragma unroll
    for (int u = 0; u < kCount; ++u) y[u] = place.is_live ? output.steps[u].h : 0;
    if (place.exists) StoreElements<E>(sweep.output, place.element, y);
    if (!kSaves) return;
#pragma unroll
    for (int u = 0; u < kCount; ++u) {
      const Slopes own = output.steps[u].Differentiate(kCell, sweep.clip);
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) slopes[u * kGates + gate] = Part(own.gates, gate);
      carries[2 * u] = own.to_memory, carries[2 * u + 1] = own.forgotten;
    }
#pragma unroll
    for (float& slope : slopes) asm volatile("" : "+f"(slope));  // Or a branch would hold the work as well.
    if (place.is_live) StoreElements<E>(sweep.slopes, place.element * kGates, slopes);
    if (place.is_live && IsGated(kCell)) StoreElements<CarryElement<E>>(sweep.carries, place.element * 2, carries);
  }

  __device__ void End(const Sweep& sweep, const Track& track) const {
    if (track.Exists()) StoreElements<float>(sweep.h1, track.InState(sweep), h_);
    if (track.Exists() && kCell == Cell::kLstm) StoreElements<float>(sweep.c1, track.InState(sweep), c_);
  }

 private:
  float bias_[kCount * kGates], h_[kCount], c_[kCount];
};

template <typename Element, Cell kCell, int kCount, bool kClears>
class BackwardUnits {
 public:
  using E = Element;
  static constexpr bool kBackward = true;
  static constexpr int kGates = IsGated(kCell) ? 4 : 1;
  static constexpr int kFactors = kGates, kSums = 1;

  struct Input {
    Elements<E, kCount * kGates> slopes;
    Elements<CarryElement<E>, kCount * 2> carries;
    Elements<E, kCount> dy;
    int clear;
  };
  struct Output {
    float gates[kCount * kGates];
  };

  __device__ void Begin(const Sweep& sweep, const Track& track, int, int) {
#pragma unroll
    for (int u = 0; u < kCount; ++u) {
      dh_[u] = track.Exists() ? sweep.h0[track.InState(sweep) + u] : 0;
      dc_[u] = track.Exists() && kCell == Cell::kLstm ? sweep.c0[track.InState(sweep) + u] : 0;
    }
  }

  __device__ static void Fetch(const Sweep& sweep, Place place, Input& input, auto copy) {
    input.dy.Fetch(sweep.input, place.element, copy);
    input.slopes.Fetch(sweep.slopes, place.element * kGates, copy);
    if (IsGated(kCell)) input.carries.Fetch(sweep.carries, place.element * 2, copy);
    if (kClears) copy(input.clear, sweep.clear + place.step);
  }

  __device__ Output Advance(const Sweep& sweep, Place place, const Input& input, const float (&sums)[kCount * kSums]) {
    const bool live = place.is_live, clear = kClears && input.clear;
    Output output;
#pragma unroll
    for (int u = 0; u < kCount; ++u) {
      const float to_memory = IsGated(kCell) ? input.carries.Read(0, 2 * u) : 1;
      const float forgotten = IsGated(kCell) ? input.carries.Read(0, 2 * u + 1) : 1;
      const float to_h = dh_[u] + (live ? input.dy.Read(place.element, u) : 0) + sums[u];
      const float to_c = fmaf(to_h, to_memory, dc_[u]);
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) {
        const int i = u * kGates + gate;
        const float gradient = (kCell == Cell::kLstm && gate == 3 ? to_h : to_c) * input.slopes.Read(place.element, i);
        output.gates[i] = live ? gradient : 0;
        factors_[i] = live && !clear ? gradient : 0;
      }
      dh_[u] = live ? 0 : to_h;
      if (live) dc_[u] = clear ? 0 : fmaf(-to_c, forgotten, to_c);
    }
    return output;
  }

  __device__ float FactorAt(int i) const { return factors_[i]; }

  __device__ static void Store(const Sweep& sweep, Place place, const Output& output) {
    if (place.exists) StoreElements<E>(sweep.output, place.element * kGates, output.gates);
  }

  __device__ void End(const Sweep& sweep, const Track& track) const {
    float dh[kCount];
#pragma unroll
    for (int u = 0; u < kCount; ++u) dh[u] = kCell == Cell::kLstm ? dh_[u] : dh_[u] + dc_[u];
    if (track.Exists()) StoreElements<float>(sweep.h1, track.InState(sweep), dh);
    if (track.Exists() && kCell == Cell::kLstm) StoreElements<float>(sweep.c1, track.InState(sweep), dc_);
  }

 private:
  float factors_[kCount * kGates] = {}, dh_[kCount], dc_[kCount];
};

template <int kCount, typename Units>
__device__ auto FactorsOf(const Units& units) {
  Pack<typename Units::E, kCount * Units::kFactors> pack;
#pragma unroll
  for (int i = 0; i < kCount * Units::kFactors; ++i) pack.at[i] = Factor<typename Units::E>(units.FactorAt(i));
  return pack;
}

// Writes the zeros past a team's longest row, and the last state.
template <typename Units>
__device__ void Finish(const Sweep& sweep, const Track& track, const Units& units, int steps) {
#pragma unroll 1
  for (int time = steps; time < sweep.steps; ++time) Units::Store(sweep, track.At(sweep, time), {});
  units.End(sweep, track);
}

}  // namespace jax_cudnn::rnn
