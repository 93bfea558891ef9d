// A thread's work in either pass, apart from the product: kCount neighbouring units of one row.
//
// ForwardUnits and BackwardUnits have one interface, so most kernels are written once for both:
//
//   Begin --> FactorsOf --> the kernel's product --> Advance --> End
//                 ^                                     |
//                 +-------------------------------------+--> ResultsOf
//
// In a product, a unit's factors lie side by side, and so do its sums. Backward, one more step, which is live in no
// row, collects the initial state's gradient.
//
// A step also reads an Input and writes Results, each some parts of the sweep's arrays. transfer.cuh moves those.
#pragma once

#include "_cuda/kernels/product.cuh"
#include "_rnn/kernels/cells.cuh"
#include "_rnn/kernels/indexing.cuh"

namespace jax_cudnn::rnn {

using namespace team;

// The values of `value_of(0)` and on, as T.
template <typename T, int kCount>
__device__ Pack<T, kCount> Packed(auto value_of) {
  Pack<T, kCount> pack;
#pragma unroll
  for (int i = 0; i < kCount; ++i) pack.at[i] = T(value_of(i));
  return pack;
}

// What kCount units read or write in one step.
template <typename E, int kCount, int kParts>
struct StepValues {
  Pack<E, kCount> parts[kParts];
  int clear;  // In an Input: whether the step is entered with a zero state.
};

// Forward h and c, and backward their gradients. Only a GRU needs h between two live steps, so `with_h` may be false
// there for other cells.
template <typename E, Layer kLayer, int kCount>
struct State {
  using Values = Pack<SumOf<E>, kCount>;
  Values h, c;

  __device__ void Load(const Sweep& sweep, const Indexer<kLayer.hidden>& indexer, bool with_h) {
    const int64_t own = indexer.InState(sweep) / kCount;
    h = indexer.Exists() && (with_h || kLayer.cell == Cell::kGru) ? static_cast<const Values*>(sweep.h0)[own]
                                                                  : Values{};
    c = indexer.Exists() && kLayer.cell == Cell::kLstm ? static_cast<const Values*>(sweep.c0)[own] : Values{};
  }

  __device__ void Store(const Sweep& sweep, const Indexer<kLayer.hidden>& indexer, bool with_h) const {
    const int64_t own = indexer.InState(sweep) / kCount;
    if (indexer.Exists() && (with_h || kLayer.cell == Cell::kGru)) static_cast<Values*>(sweep.h1)[own] = h;
    if (indexer.Exists() && kLayer.cell == Cell::kLstm) static_cast<Values*>(sweep.c1)[own] = c;
  }
};

template <typename Element, Layer kLayer, int kUnitCount>
class ForwardUnits {
 public:
  using E = Element;
  using Real = SumOf<E>;
  static constexpr bool kBackward = false, kClears = kLayer.clears;
  static constexpr int kHidden = kLayer.hidden, kGates = kLayer.Gates(), kCount = kUnitCount;
  static constexpr int kFactors = 1, kSums = kLayer.padded_gates;  // Of a unit.
  static constexpr int kInputs = kGates, kResults = 1 + kLayer.saves * (kGates + kLayer.Carries());

  using Input = StepValues<E, kCount, kInputs>;
  using Results = StepValues<E, kCount, kResults>;
  __device__ static Part InputPart(const Sweep& sweep, int i) { return {sweep.input, kGates, i}; }
  __device__ static Part ResultPart(const Sweep& sweep, int i) {
    if (i == 0) return {sweep.output, 1, 0};
    return i <= kGates ? Part{sweep.slopes, kGates, i - 1} : Part{sweep.carries, 2, i - 1 - kGates};
  }

  // What Advance leaves for ResultsOf, which need not be on the critical path.
  struct Output {
    Step<E, kLayer> steps[kCount];
    bool is_live;
  };

  Indexer<kHidden> indexer;

  // 16 bytes of the weights of an even output and of the next, in a matrix [G, D, N, H, kDepth].
  template <int kDepth = kHidden>
  __device__ static TwoOutputs Weights(const void* matrix, int weight_set, unsigned output, unsigned depth) {
    auto fetch = [&](unsigned output) {
      const unsigned unit = output / kSums, gate = output % kSums;
      const E* own = static_cast<const E*>(matrix) + ((int64_t{weight_set} * kGates + gate) * kHidden + unit) * kDepth;
      const bool is_inside = unit < kHidden && gate < kGates && depth < kDepth;
      return is_inside ? __ldg(reinterpret_cast<const uint4*>(own + depth)) : uint4{};
    };
    return {fetch(output), fetch(output + 1)};
  }

  // Loads the state and the biases. With a row past the batch, nothing is ever stored.
  __device__ void Begin(const Sweep& sweep, int weight_set, int row, int unit, bool with_h = true) {
    indexer = {sweep, weight_set, row, unit};
    state_.Load(sweep, indexer, with_h);
    clip_ = sweep.clip;
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      const int64_t at = ((int64_t{weight_set} * kGates + gate) * kHidden + indexer.Unit()) / kCount;
      const auto of_x = static_cast<const Pack<E, kCount>*>(sweep.b_ih)[at];
      const auto of_h = static_cast<const Pack<E, kCount>*>(sweep.b_hh)[at];
#pragma unroll
      for (int u = 0; u < kCount; ++u) {
        bias_[u][gate] = KeepsSharesApart(gate) ? Real(of_x.at[u]) : Real(of_x.at[u]) + Real(of_h.at[u]);
        if (KeepsSharesApart(gate)) bias_[u][gate + 1] = of_h.at[u];
      }
    }
  }

  __device__ Output Advance(const Sweep& sweep, int time, const Input& input, const Real (&sums)[kCount * kSums]) {
    const bool is_live = indexer.At(sweep, time).is_live, clear = kLayer.clears && input.clear;
    Output output;
    output.is_live = is_live;
#pragma unroll
    for (int u = 0; u < kCount; ++u) {
      Real gates[4] = {};
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) {
        gates[gate] = bias_[u][gate] + input.parts[gate].at[u];
        if (KeepsSharesApart(gate)) gates[gate + 1] = bias_[u][gate + 1];
        if (!clear) gates[gate + KeepsSharesApart(gate)] += sums[u * kSums + gate];
      }
      Real &h = state_.h.at[u], &c = state_.c.at[u];
      const Real next = output.steps[u].Advance(gates, clear ? 0 : kLayer.cell == Cell::kLstm ? c : h, clip_);
      if (is_live) h = output.steps[u].h, c = next;
    }
    return output;
  }

  __device__ Real FactorAt(int u) const { return state_.h.at[u]; }

  // Past a row's length y is zero, and the residuals mean nothing.
  __device__ static Results ResultsOf(const Output& output) {
    Results results;
#pragma unroll
    for (int u = 0; u < kCount; ++u) {
      const auto saved = output.steps[u].Differentiate();
      results.parts[0].at[u] = E(output.is_live ? output.steps[u].h : 0);
#pragma unroll
      for (int i = 0; i < kResults - 1; ++i) {
        results.parts[1 + i].at[u] =
            i < kGates ? E(saved.slopes[i % 4]) : PackCarry<E>(saved.carries[(i - kGates) & 1]);
      }
    }
    return results;
  }

  __device__ void End(const Sweep& sweep, bool with_h = true) { state_.Store(sweep, indexer, with_h); }

 private:
  // A GRU scales h's share of its last gate before it adds x's.
  static constexpr bool KeepsSharesApart(int gate) { return kLayer.cell == Cell::kGru && gate == 2; }

  State<E, kLayer, kCount> state_;
  Real bias_[kCount][4], clip_;
};

template <typename Element, Layer kLayer, int kUnitCount>
class BackwardUnits {
  static constexpr bool kIsLstm = kLayer.cell == Cell::kLstm, kIsGru = kLayer.cell == Cell::kGru;

 public:
  using E = Element;
  using Real = SumOf<E>;
  static constexpr bool kBackward = true, kClears = kLayer.clears;
  static constexpr int kHidden = kLayer.hidden, kGates = kLayer.Gates(), kCount = kUnitCount;
  static constexpr int kFactors = kLayer.padded_gates, kSums = 1;
  static constexpr int kDy = kGates, kCarries = kDy + 1;  // The slopes come first.
  static constexpr int kInputs = kCarries + kLayer.Carries(), kResults = kIsGru ? 2 * kGates : kGates;

  using Input = StepValues<E, kCount, kInputs>;
  using Results = StepValues<E, kCount, kResults>;
  __device__ static Part InputPart(const Sweep& sweep, int i) {
    if (i == kDy) return {sweep.input, 1, 0};
    return i < kDy ? Part{sweep.slopes, kGates, i} : Part{sweep.carries, 2, i - kCarries};
  }
  __device__ static Part ResultPart(const Sweep& sweep, int i) {
    return i < kGates ? Part{sweep.output, kGates, i} : Part{sweep.h_share, kGates, i - kGates};
  }

  using Output = Results;

  Indexer<kHidden> indexer;

  // 16 bytes of the weights of an even unit and of the next, which are two neighbouring columns of w_hh.
  __device__ static TwoOutputs Weights(const void* w_hh, int weight_set, unsigned output, unsigned depth) {
    constexpr int kEach = 16 / sizeof(E);
    using Two = Conditional<sizeof(E) == 2, uint32_t, Conditional<sizeof(E) == 4, uint64_t, uint4>>;
    const Two* const matrix = static_cast<const Two*>(w_hh) + int64_t{weight_set} * kGates * kHidden * kHidden / 2;
    Pack<E, kEach> upper, lower;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const unsigned unit = (depth + i) / kFactors, gate = (depth + i) % kFactors;
      const bool is_inside = output < kHidden && unit < kHidden && gate < kGates;
      const Two bits = is_inside ? __ldg(matrix + ((gate * kHidden + unit) * kHidden + output) / 2) : Two{};
      Pack<E, 2> both;
      both = __builtin_bit_cast(decltype(both), bits);
      upper.at[i] = both.at[0], lower.at[i] = both.at[1];
    }
    return {__builtin_bit_cast(uint4, upper), __builtin_bit_cast(uint4, lower)};
  }

  __device__ void Begin(const Sweep& sweep, int weight_set, int row, int unit, bool with_h = true) {
    indexer = {sweep, weight_set, row, unit};
    state_.Load(sweep, indexer, with_h);
  }

  __device__ Output Advance(const Sweep& sweep, int time, const Input& input, const Real (&sums)[kCount * kSums]) {
    const bool is_live = indexer.At(sweep, time).is_live, clear = kLayer.clears && input.clear;
    Output output;
#pragma unroll
    for (int u = 0; u < kCount; ++u) {
      auto carry = [&](Carry which) { return UnpackCarry(input.parts[(kCarries + which) % kInputs].at[u]); };
      Real &dh = state_.h.at[u], &dc = state_.c.at[u];
      const Real to_h = dh + (is_live ? Real(input.parts[kDy].at[u]) : 0) + sums[u];
      const Real to_c = kIsLstm ? to_h * carry(kHToC) + dc : kIsGru ? to_h + dc : to_h;
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) {
        const Real of_x = (gate == 3 ? to_h : to_c) * input.parts[gate].at[u];
        const Real of_h = kIsGru && gate == 2 ? of_x * carry(kReset) : of_x;
        output.parts[gate].at[u] = E(is_live ? of_x : 0);
        if constexpr (kIsGru) output.parts[kGates + gate].at[u] = E(is_live ? of_h : 0);
        factors_[u * kFactors + gate] = is_live && !clear ? of_h : 0;
      }
      dh = is_live ? 0 : to_h;
      if (is_live && kLayer.Carries()) dc = clear ? 0 : to_c - to_c * carry(kForgotten);
    }
    return output;
  }

  __device__ Real FactorAt(int i) const { return factors_[i]; }
  __device__ static Results ResultsOf(const Output& output) { return output; }

  __device__ void End(const Sweep& sweep, bool with_h = true) {
#pragma unroll
    for (int u = 0; u < kCount && kIsGru; ++u) state_.h.at[u] += state_.c.at[u];
    state_.Store(sweep, indexer, with_h);
  }

 private:
  State<E, kLayer, kCount> state_;
  Real factors_[kCount * kFactors] = {};
};

// 16 bytes of any one output's weights, given those of the pair that it is in.
__device__ inline uint4 OneOutput(unsigned output, auto weights_of_pair) {
  const TwoOutputs pair = weights_of_pair(output & ~1u);
  return output & 1 ? pair.lower : pair.upper;
}

template <typename Units>
__device__ auto FactorsOf(const Units& units) {
  using E = typename Units::E;
  return Packed<E, Units::kCount * Units::kFactors>([&](int i) { return Factor<E>(units.FactorAt(i)); });
}

}  // namespace jax_cudnn::rnn
