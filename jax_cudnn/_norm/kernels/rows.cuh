// The four rows that a thread of the tiled kernels (tiled.cuh) takes in one step: in registers, and to and from memory.
#pragma once

#include "_cuda/kernels/types.cuh"

namespace jax_cudnn::norm {

constexpr int kRows = 4;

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

// Loads through the read-only cache. __ldg does not know the 16-bit floats.
template <typename T>
__device__ T LoadReadOnly(const T* from) {
  if constexpr (kIsSame<T, float>) {
    return __ldg(from);
  } else {
    T value;
    asm("ld.global.nc.b16 %0, [%1];" : "=h"(value.bits) : "l"(from));
    return value;
  }
}

// Reads four rows, those without their bit in `mask` as `blank`. They stay unconverted, so nothing waits for them yet.
template <typename T>
__device__ void Load(T (&rows)[kRows], const T* array, int64_t at, int64_t stride, unsigned mask, T blank = T{}) {
  array += at;
#pragma unroll
  for (int r = 0; r < kRows; ++r, array += stride) rows[r] = mask >> r & 1 ? LoadReadOnly(array) : blank;
}

template <typename T>
__device__ void Store(const Rows& rows, T* array, int64_t at, int64_t stride, unsigned mask) {
  array += at;
#pragma unroll
  for (int r = 0; r < kRows; ++r, array += stride) {
    if (mask >> r & 1) *array = rows.at[r];
  }
}

}  // namespace jax_cudnn::norm
