// What NVRTC knows without a header.
#pragma once

#include <math.h>
#include <stdio.h>

#include "ptx.h"
#include "runtime.h"

#define __device__
#define __global__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
// Shared memory ends at a guard page, so only its 32-bit addresses are aligned to more than 128 bytes.
#define __align__(bytes) __attribute__((aligned((bytes) < 128 ? (bytes) : 128)))

#define VECTORS(name, T)                                     \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };         \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };   \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float)
VECTORS(int, int)
VECTORS(uint, unsigned)
#undef VECTORS

// Numbers.
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline double __hiloint2double(unsigned high, unsigned low) {
  return __builtin_bit_cast(double, 1ul * high << 32 | low);
}
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ul * a * b >> 32; }
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned by) {
  return (1ul * high << 32 | low) << (by < 32 ? by : 32) >> 32;
}
inline int __float2int_rn(float x) { return x != x ? 0 : fmin(fmax(rintf(x), -0x1p31), 0x1p31 - 1); }
inline int __float2int_rz(float x) { return __float2int_rn(truncf(x)); }
inline unsigned __float2uint_rz(float x) { return x != x ? 0 : fmin(fmax(truncf(x), 0.), 0x1p32 - 1); }
inline float __fmul_rz(float a, float b) { return fabsf(a * b) > fabs(1.0 * a * b) ? nextafterf(a * b, 0) : a * b; }
#define __builtin_assume(fact) ((fact) ? void() : __builtin_trap())
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned word = 0;
  for (int i = 0; i < 4; ++i) word |= ((1ul * high << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return word;
}
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
auto min(auto a, auto b) { return b < a || a != a ? b : a; }  // Both pass over NaN, as fminf does.
auto max(auto a, auto b) { return b > a || a != a ? b : a; }

// Memory.
inline size_t __cvta_generic_to_shared(const void* pointer) { return simulator::SharedAddress(pointer); }
inline void* __cvta_shared_to_generic(size_t address) { return simulator::SharedPointer(address, 1); }
inline bool __isGlobal(const void*) { return true; }
auto __ldg(const auto* from) { return *from; }
auto __ldcg(const auto* from) { return *from; }
void __stcg(auto* to, auto value) { *to = value; }
auto atomicAdd(auto* to, auto value) {
  const auto before = *to;
  *to += value;
  simulator::Yield();
  return before;
}

// Blocks and warps.
inline void __syncthreads() { simulator::SyncBlock(); }
inline void __barrier_sync(int id) { id ? __builtin_trap() : __syncthreads(); }  // There is only barrier 0.
inline void __syncwarp(unsigned mask = ~0u) { simulator::Exchange(mask, &mask, 0); }

template <typename T>
T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
  const int from = (simulator::Lane() & -width) + (lane & (width - 1));
  return *reinterpret_cast<const T*>(simulator::Exchange(mask, &value, sizeof value).of[from]);
}
auto __shfl_xor_sync(unsigned mask, auto value, int bits, int width = 32) {
  const int lane = simulator::Lane(), from = (lane ^ bits) % 32;
  return __shfl_sync(mask, value, from / width > lane / width ? lane : from);
}
auto __shfl_up_sync(unsigned mask, auto value, int by, int width = 32) {
  const int lane = simulator::Lane();
  return __shfl_sync(mask, value, lane % width < by ? lane : lane - by);
}
auto __shfl_down_sync(unsigned mask, auto value, int by, int width = 32) {
  const int lane = simulator::Lane();
  return __shfl_sync(mask, value, lane % width + by < width ? lane + by : lane);
}

namespace simulator {
template <typename T>
T Reduce(unsigned mask, T value, auto combine) {
  const struct {
    T value;
    int absent;
  } own{value, 0};
  const Lanes& lanes = Exchange(mask, &own, sizeof own);
  for (int lane = 0; lane < 32; ++lane) {
    const auto* other = reinterpret_cast<decltype(&own)>(lanes.of[lane]);
    if (lane != Lane() && !other->absent) value = combine(value, other->value);
  }
  return value;
}
}  // namespace simulator

auto __reduce_max_sync(unsigned mask, auto value) {
  return simulator::Reduce(mask, value, [](auto a, auto b) { return max(a, b); });
}
auto __reduce_add_sync(unsigned mask, auto value) {
  return simulator::Reduce(mask, value, [](auto a, auto b) { return a + b; });
}
inline int __syncthreads_or(int vote) {
  struct Votes {
    int any;
  };
  int& any = simulator::Static<Votes>().any;
  __syncthreads(), any = 0, __syncthreads();
  if (vote) any = 1;
  __syncthreads();
  return any;
}
inline unsigned __ballot_sync(unsigned mask, bool vote) {
  return __reduce_add_sync(mask, unsigned{vote} << simulator::Lane());
}
