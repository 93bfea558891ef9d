// The tensor memory accelerator's copies (TMA) and the warpgroup's matrix product (wgmma), which need capability 9.0
// exactly. Addresses of type uint32_t are in shared memory.
#pragma once

#include "_cuda/kernels/cluster.cuh"

namespace jax_cudnn::hopper {

constexpr int kLineBytes = 128;  // Of a factor's rows in shared memory, which are swizzled in groups of 8.
constexpr int kSwizzleBytes = 8 * kLineBytes;

// A thread's place in a pipeline: a ring of stages in shared memory, each with two mbarriers.
//
//   producer:  waits for empty -> starts TMA loads, which count down full
//   consumers: wait for full   -> wgmma -> arrive at empty
template <int kStages, int kStageBytes>
struct Ring {
  Barrier full, empty;  // The first stage's.
  uint32_t stages;
  int slot = 0, parity = 0;

  __device__ uint32_t Stage() const { return stages + slot * kStageBytes; }
  __device__ void AwaitFull() const { full[slot].WaitInBlock(parity); }
  // Waits until the stage has been read. Gives the barrier for the loads that fill it.
  __device__ Barrier StartFilling() const {
    empty[slot].WaitInBlock(parity ^ 1);
    full[slot].ArriveExpecting(kStageBytes);
    return full[slot];
  }
  __device__ void Advance() {
    if (++slot == kStages) slot = 0, parity ^= 1;
  }
};

// Starts to load a box of a tensor of five axes, innermost first. What lies outside the tensor is zero.
__device__ inline void Load(uint32_t to, const TensorMap& map, Barrier done, int a, int b, int c, int d, int e) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to),
      "l"(&map), "r"(done.address), "r"(a), "r"(b), "r"(c), "r"(d), "r"(e)
      : "memory");
}

// The same for three axes.
__device__ inline void Load(uint32_t to, const TensorMap& map, Barrier done, int a, int b, int c) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];"
      :
      : "r"(to), "l"(&map), "r"(done.address), "r"(a), "r"(b), "r"(c)
      : "memory");
}

// Likewise, multicast into both blocks of a cluster of two.
__device__ inline void LoadForBoth(uint32_t to, const TensorMap& map, Barrier done, int a, int b, int c) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(to),
      "l"(&map), "r"(done.address), "r"(a), "r"(b), "r"(c), "h"(uint16_t{0b11})
      : "memory");
}

// Shows this warp's writes to shared memory to the copies that it starts next.
__device__ inline void PublishShared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncwarp();
}

// Shows the writes to global memory that this thread has acquired to the copies that it starts next.
__device__ inline void PublishGlobal() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Starts a bulk copy from shared to global memory.
__device__ inline void StartStore(void* to, uint32_t from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes)
               : "memory");
}

// Waits until this warp's stores have read their sources.
__device__ inline void AwaitStores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
}

// wgmma names every accumulator register in its text, so these macros write out the lists of operands for each N.
#define SUMS4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS8(i) SUMS4(i), SUMS4(i + 4)
#define SUMS16(i) SUMS8(i), SUMS8(i + 8)
#define SUMS32(i) SUMS16(i), SUMS16(i + 16)
#define TEN(n) ",%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9"
#define UP_TO_9 "%2,%3,%4,%5,%6,%7,%8,%9"
#define UP_TO_29 UP_TO_9 TEN(1) TEN(2)
#define UP_TO_59 UP_TO_29 TEN(3) TEN(4) TEN(5)
#define WGMMA(shape, type, names, left, options, ...)                                                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64" shape ".f32." type "." type " {" names "}, " left ", %1, " options \
               ";"                                                                                                   \
               : "+l"(a), "+l"(b), __VA_ARGS__                                                                       \
               : "r"(fragment.x), "r"(fragment.y), "r"(fragment.z), "r"(fragment.w))
#define BY_TYPE(n, names, left, transposes, ...)                              \
  if constexpr (kIsSame<T, float>) {                                          \
    WGMMA(n "k8", "tf32", names, left, "1, 1, 1", __VA_ARGS__);               \
  } else if constexpr (kIsSame<T, Half>) {                                    \
    WGMMA(n "k16", "f16", names, left, "1, 1, 1, " transposes, __VA_ARGS__);  \
  } else {                                                                    \
    WGMMA(n "k16", "bf16", names, left, "1, 1, 1, " transposes, __VA_ARGS__); \
  }
#define PRODUCT(n, names, fragment, ...)                  \
  if constexpr (kFromRegisters) {                         \
    BY_TYPE(n, names, "{" fragment "}", "0", __VA_ARGS__) \
  } else {                                                \
    BY_TYPE(n, names, "%0", "0, 0", __VA_ARGS__)          \
  }

// One wgmma of M = 64 and N = 2 * kSums. `a` and `b` are matrix descriptors. With kFromRegisters, the left factor is
// `fragment` instead, held as for mma.sync.
template <typename T, bool kFromRegisters, int kSums>
__device__ void Wgmma(float (&sums)[kSums], uint64_t a, uint4 fragment, uint64_t b) {
  if constexpr (kSums == 8) {
    PRODUCT("n16", UP_TO_9, "%10,%11,%12,%13", SUMS8(0))
  } else if constexpr (kSums == 12) {
    PRODUCT("n24", UP_TO_9 ",%10,%11,%12,%13", "%14,%15,%16,%17", SUMS8(0), SUMS4(8))
  } else if constexpr (kSums == 16) {
    PRODUCT("n32", UP_TO_9 ",%10,%11,%12,%13,%14,%15,%16,%17", "%18,%19,%20,%21", SUMS16(0))
  } else if constexpr (kSums == 24) {
    PRODUCT("n48", UP_TO_9 TEN(1) ",%20,%21,%22,%23,%24,%25", "%26,%27,%28,%29", SUMS16(0), SUMS8(16))
  } else if constexpr (kSums == 32) {
    PRODUCT("n64", UP_TO_29 ",%30,%31,%32,%33", "%34,%35,%36,%37", SUMS32(0))
  } else if constexpr (kSums == 36) {
    PRODUCT("n72", UP_TO_29 ",%30,%31,%32,%33,%34,%35,%36,%37", "%38,%39,%40,%41", SUMS32(0), SUMS4(32))
  } else if constexpr (kSums == 48) {
    PRODUCT("n96", UP_TO_29 TEN(3) TEN(4), "%50,%51,%52,%53", SUMS32(0), SUMS16(32))
  } else if constexpr (kSums == 64) {
    PRODUCT("n128", UP_TO_59 ",%60,%61,%62,%63,%64,%65", "%66,%67,%68,%69", SUMS32(0), SUMS32(32))
  } else if constexpr (kSums == 96) {
    PRODUCT("n192", UP_TO_59 TEN(6) TEN(7) TEN(8) ",%90,%91,%92,%93,%94,%95,%96,%97", "%98,%99,%100,%101", SUMS32(0),
            SUMS32(32), SUMS32(64))
  } else {
    static_assert(kSums == 128);
    PRODUCT("n256", UP_TO_59 TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) TEN(12), "%130,%131,%132,%133", SUMS32(0),
            SUMS32(32), SUMS32(64), SUMS32(96))
  }
}

// wgmma's matrix descriptor for swizzled lines of 32, 64 or 128 bytes.
__device__ inline uint64_t Describe(uint32_t lines, uint32_t line_bytes = kLineBytes) {
  const uint64_t swizzle = 3 - line_bytes / 64;
  return swizzle << 62 | uint64_t{line_bytes / 2} << 32 | 1 << 16 | (lines & 0x3ffff) / 16;
}

// A warpgroup starts to add the product of 64 lines at `left` and 2 * kSums lines at `right`, over 32 bytes of each.
template <typename T, int kSums>
__device__ void StartProduct(float (&sums)[kSums], uint32_t left, uint32_t right) {
  Wgmma<T, false>(sums, Describe(left), {}, Describe(right));
}

// Keeps the compiler from moving work on the sums past this point. It emits no instruction.
template <int kBands, int kSums>
__device__ void FenceSums(float (&sums)[kBands][kSums]) {
#pragma unroll
  for (int i = 0; i < kBands * kSums; ++i) asm volatile("" : "+f"(sums[i / kSums][i % kSums])::"memory");
}

// Starts a group of products with `start`, and waits until at most the latest kPending groups are left.
template <int kPending>
__device__ void StartProducts(auto start) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  start();
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

__device__ inline void AwaitProducts() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Runs the products that `start` starts, which add to `sums`.
template <int kBands, int kSums>
__device__ void Multiply(float (&sums)[kBands][kSums], auto start) {
  FenceSums(sums);
  StartProducts<0>(start);
  FenceSums(sums);
}

}  // namespace jax_cudnn::hopper
