// A function for each PTX instruction. Its name is the opcode with underscores, and its parameters are the operands
// in their order, less brackets, braces and the sink `_`. An instruction that is missing here fails to compile.
#pragma once

#include <math.h>

#include <initializer_list>

#include "runtime.h"

namespace ptx {

using namespace simulator;
using u16 = unsigned short;
using u32 = unsigned;

// Conversions.
inline float Float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 Bits(float x) { return __builtin_bit_cast(u32, x); }
inline void cvt_rn_f16_f32(u16& d, float x) { d = __builtin_bit_cast(u16, _Float16(x)); }
inline void cvt_f32_f16(float& d, u16 x) { d = __builtin_bit_cast(_Float16, x); }
inline void cvt_rn_bf16_f32(u16& d, float x) { d = x != x ? 0x7fff : (Bits(x) + 0x7fff + (Bits(x) >> 16 & 1)) >> 16; }
inline void cvt_f32_bf16(float& d, u16 x) { d = Float(u32{x} << 16); }
inline void cvt_rna_tf32_f32(u32& d, float x) { d = (x != x ? 0x7fffffff : Bits(x) + 0x1000) & ~0x1fff; }
inline void cvt_rn_tf32_f32(u32& d, float x) {
  d = (x != x ? 0x7fffffff : Bits(x) + 0xfff + (Bits(x) >> 13 & 1)) & ~0x1fff;
}
inline void mov_b32(float& d, u16 low, u16 high) { d = Float(u32{high} << 16 | low); }

// Approximations, which are exact here.
inline float Flush(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
inline void ex2_approx_ftz_f32(float& d, float x) { d = Flush(exp2f(x)); }
inline void lg2_approx_ftz_f32(float& d, float x) { d = log2f(Flush(x)); }
inline void rcp_approx_ftz_f32(float& d, float x) { d = Flush(1 / Flush(x)); }
inline void div_full_f32(float& d, float a, float b) { d = a / b; }
inline void tanh_approx_f32(float& d, float x) { d = tanhf(x); }

// Matrix products. `unpack` gives the factors in a register.
#define MMA(shape, type, each, unpack)                                                                                \
  inline void mma_sync_aligned_##shape##_row_col_f32_##type##_##type##_f32(                                           \
      float& d0, float& d1, float& d2, float& d3, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1, float c0, float c1, \
      float c2, float c3) {                                                                                           \
    const u32 words[] = {a0, a1, a2, a3, b0, b1};                                                                     \
    float sums[] = {c0, c1, c2, c3}, factors[6][2];                                                                   \
    for (int i = 0; i < 6 * each; ++i) unpack(factors[i / each][i % each], words[i / each] >> i % each * 16);         \
    Mma(sums, factors, each);                                                                                         \
    d0 = sums[0], d1 = sums[1], d2 = sums[2], d3 = sums[3];                                                           \
  }
inline void Truncate(float& d, u32 x) { d = Float(x & ~0x1fff); }
MMA(m16n8k8, tf32, 1, Truncate)
MMA(m16n8k16, f16, 2, cvt_f32_f16)
MMA(m16n8k16, bf16, 2, cvt_f32_bf16)
#undef MMA
// Lane 4 g + t holds row g of a and column g of b at depth t. Its sums are that row of columns 2 t and 2 t + 1.
inline void mma_sync_aligned_m8n8k4_row_col_f64_f64_f64_f64(double& d0, double& d1, double a, double b, double c0,
                                                            double c1) {
  const double own[] = {a, b};
  const Lanes& lanes = Exchange(~0u, own, sizeof own);
  auto of = [&](int group, int depth) { return reinterpret_cast<const double*>(lanes.of[4 * group + depth]); };
  for (int t = 0; t < 4; ++t) {
    c0 += of(Lane() / 4, t)[0] * of(Lane() % 4 * 2, t)[1];
    c1 += of(Lane() / 4, t)[0] * of(Lane() % 4 * 2 + 1, t)[1];
  }
  d0 = c0, d1 = c1;
}
inline void mma_sync_aligned_m16n8k4_row_col_f64_f64_f64_f64(double& d0, double& d1, double& d2, double& d3, double a0,
                                                             double a1, double b, double c0, double c1, double c2,
                                                             double c3) {
  mma_sync_aligned_m8n8k4_row_col_f64_f64_f64_f64(d0, d1, a0, b, c0, c1);
  mma_sync_aligned_m8n8k4_row_col_f64_f64_f64_f64(d2, d3, a1, b, c2, c3);
}

// Lane 8 m + r gives row r of matrix m. Lane 4 g + t gets its elements 2 t and 2 t + 1 of row g, or else of column g.
inline void LoadMatrices(std::initializer_list<u32*> words, u32 row, bool is_transposed) {
  const Lanes& lanes = Exchange(~0u, SharedPointer(row, 16), 16);
  for (int m = 0, g = Lane() / 4, t = Lane() % 4; m < 4; ++m) {
    auto at = [&](int r, int c) -> u32 { return reinterpret_cast<const u16*>(lanes.of[8 * m + r])[c]; };
    *words.begin()[m] = is_transposed ? at(2 * t, g) | at(2 * t + 1, g) << 16 : at(g, 2 * t) | at(g, 2 * t + 1) << 16;
  }
}
inline void ldmatrix_sync_aligned_m8n8_x4_shared_b16(u32& a, u32& b, u32& c, u32& d, u32 row) {
  LoadMatrices({&a, &b, &c, &d}, row, false);
}
inline void ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16(u32& a, u32& b, u32& c, u32& d, u32 row) {
  LoadMatrices({&a, &b, &c, &d}, row, true);
}

// wgmma with its left factor in registers, which ends at once. `right` describes swizzled lines in shared memory.
inline void Wgmma(float** sums, int columns, const u32* left, unsigned long right, int each, auto unpack) {
  const u32 line = 256 >> (right >> 62), eight_lines = (right >> 32 & 0x3fff) * 16, start = (right & 0x3fff) * 16;
  const u32 base = SharedAddress(DynamicShared());
  for (int column = Lane() / 4; column < columns; column += 8, sums += 4) {
    float own[] = {*sums[0], *sums[1], *sums[2], *sums[3]}, factors[6][2];
    for (int i = 0; i < 6; ++i) {
      const u32 at = start + column / 8 * eight_lines + column % 8 * line + i % 2 * 16 + Lane() % 4 * 4;
      const u32 swizzled = base + ((at ^ (at >> 3 & (line - 16))) - base) % 0x40000;
      const u32 word = i < 4 ? left[i] : *reinterpret_cast<u32*>(SharedPointer(swizzled, 4));
      for (int part = 0; part < each; ++part) unpack(factors[i][part], word >> part * 16);
    }
    Mma(own, factors, each);
    for (int i = 0; i < 4; ++i) *sums[i] = own[i];
  }
}
#define WGMMA(n, k, type, each, unpack)                                                                         \
  void wgmma_mma_async_sync_aligned_m64n##n##k##_f32_##type##_##type(auto&&... operands) {                      \
    void* all[] = {&operands...};                                                                               \
    const auto word = [&](int i) { return *static_cast<u32*>(all[n / 2 + i]); };                                \
    const u32 left[] = {word(0), word(1), word(2), word(3)};                                                    \
    Wgmma(reinterpret_cast<float**>(all), n, left, *static_cast<unsigned long*>(all[n / 2 + 4]), each, unpack); \
  }
#define TYPES(n) WGMMA(n, k8, tf32, 1, Truncate) WGMMA(n, k16, f16, 2, cvt_f32_f16) WGMMA(n, k16, bf16, 2, cvt_f32_bf16)
TYPES(16);
TYPES(24);
TYPES(32);
TYPES(48);
TYPES(64);
TYPES(72);
TYPES(96);
TYPES(128);
TYPES(192);
TYPES(256);
#undef TYPES
#undef WGMMA
inline void wgmma_fence_sync_aligned() {}
inline void wgmma_commit_group_sync_aligned() {}
inline void wgmma_wait_group_sync_aligned(int) {}
inline void fence_proxy_async_shared_cta() {}

// TMA is only declared, so that its header compiles.
void cp_async_bulk_tensor_5d_shared_cluster_global_mbarrier_complete_tx_bytes(...);
void cp_async_bulk_tensor_3d_shared_cluster_global_mbarrier_complete_tx_bytes(...);
void cp_async_bulk_tensor_3d_shared_cluster_global_mbarrier_complete_tx_bytes_multicast_cluster(...);
void cp_async_bulk_global_shared_cta_bulk_group(...);
void cp_async_bulk_commit_group();
void cp_async_bulk_wait_group_read(int);
void fence_proxy_async_global();

// Asynchronous copies.
inline void cp_async_ca_shared_global(u32 to, const void* from, int bytes, int read = -1) {
  StartCopy(to, from, bytes, read < 0 ? bytes : read);
}
inline void cp_async_cg_shared_global(u32 to, const void* from, int bytes, int read = 16) {
  StartCopy(to, from, bytes, read);
}
inline void cp_async_cg_shared_global_L2_128B(u32 to, const void* from, int bytes, int read) {
  StartCopy(to, from, bytes, read);
}
inline void cp_async_commit_group() { CommitCopies(); }
inline void cp_async_wait_group(int pending) { AwaitCopies(pending); }

// Clusters. Others may run right after a signal, so that one given too early shows.
inline void barrier_cluster_arrive() { ArriveInCluster(), Yield(); }
inline void barrier_cluster_wait() { WaitForCluster(); }
inline void mapa_shared_cluster_u32(u32& d, u32 address, u32 rank) {
  d = rank << kRankShift | address % (1 << kRankShift);
}
inline void mbarrier_init_shared_cta_b64(u32 at, int arrivals) { InitMbarrier(at, arrivals); }
inline void fence_mbarrier_init_release_cluster() {}
inline void mbarrier_arrive_expect_tx_shared_cta_b64(u32 at, int bytes) { UpdateMbarrier(at, 1, bytes), Yield(); }
inline void mbarrier_arrive_shared_cta_b64(u32 at) { UpdateMbarrier(at, 1, 0), Yield(); }
inline void mbarrier_arrive_shared_cluster_b64(u32 at) { UpdateMbarrier(at, 1, 0), Yield(); }
inline void mbarrier_try_wait_parity_shared_cta_b64(u32 at, int parity) { AwaitMbarrier(at, parity); }
inline void mbarrier_try_wait_parity_acquire_cluster_shared_cta_b64(u32 at, int parity) { AwaitMbarrier(at, parity); }
void st_async_weak_shared_cluster_mbarrier_complete_tx_bytes_b32(u32 to, auto x, u32 mbarrier) {
  static_assert(sizeof x == 4);
  StartStore(to, &x, sizeof x, mbarrier);
}
template <typename T>
void st_async_weak_shared_cluster_mbarrier_complete_tx_bytes_v4_b32(u32 to, T x, T y, T z, T w, u32 mbarrier) {
  static_assert(sizeof x == 4);
  const T words[] = {x, y, z, w};
  StartStore(to, words, sizeof words, mbarrier);
}

// Global memory.
void mad_wide_u32(auto*& d, u32 a, u32 b, auto* c) { d = decltype(c)((char*)c + 1ul * a * b); }
inline void prefetch_global_L2(const void* at) { (void)*(const volatile char*)at; }
inline void ld_global_nc_b16(u16& d, const void* at) { d = *static_cast<const u16*>(at); }
inline void red_release_gpu_global_add_u32(u32* at, u32 x) { *at += x, Yield(); }
inline void ld_acquire_gpu_global_u32(u32& d, const u32* at) { d = Poll(at); }
inline void fence_acq_rel_gpu() {}
inline void StoreWord(char* at, u32 x) { *reinterpret_cast<u32*>(at) = x, Yield(); }  // Each arrives by itself.
inline void LoadWord(u32& d, const char* at) { Yield(), d = *reinterpret_cast<const u32*>(at); }
inline void st_relaxed_gpu_global_b32(char* at, u32 x) { StoreWord(at, x); }
inline void st_relaxed_gpu_global_v2_b32(char* at, u32 x, u32 y) { StoreWord(at + 4, y), StoreWord(at, x); }
inline void st_relaxed_gpu_global_v4_b32(char* at, u32 x, u32 y, u32 z, u32 w) {
  st_relaxed_gpu_global_v2_b32(at, x, y), st_relaxed_gpu_global_v2_b32(at + 8, z, w);
}
inline void ld_relaxed_gpu_global_v2_b32(u32& x, u32& y, const char* at) { LoadWord(x, at), LoadWord(y, at + 4); }
inline void ld_relaxed_gpu_global_v4_b32(u32& x, u32& y, u32& z, u32& w, const char* at) {
  ld_relaxed_gpu_global_v2_b32(x, y, at), ld_relaxed_gpu_global_v2_b32(z, w, at + 8);
}

}  // namespace ptx
