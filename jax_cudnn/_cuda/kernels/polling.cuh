// Messages through the L2 cache whose every word shows whether it has arrived. A reader spins on the words themselves,
// which spares the two further trips to memory that a counter takes.
//
// A Code says how a word shows that. The buffers start as zeros, and message n lies in buffer n % kBuffers. No block
// may send message n before all have read n - 2. That holds wherever each message depends on all of the one before.
#pragma once

#include "_cuda/kernels/types.cuh"

namespace jax_cudnn::team {

constexpr int kFactorBuffers = 8;
constexpr int kTermBuffers = 2;

template <int kCount>
using Words = Pack<uint32_t, kCount>;

// Both bypass the L1 cache. Each word is atomic, but their order is not fixed.
template <int kCount>
__device__ Words<kCount> LoadRelaxed(const char* from) {
  Words<kCount> v;
  if constexpr (kCount == 2) {
    asm volatile("ld.relaxed.gpu.global.v2.b32 {%0,%1}, [%2];" : "=r"(v.at[0]), "=r"(v.at[1]) : "l"(from) : "memory");
  } else {
    static_assert(kCount == 4);
    asm volatile("ld.relaxed.gpu.global.v4.b32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.at[0]), "=r"(v.at[1]), "=r"(v.at[2]), "=r"(v.at[3])
                 : "l"(from)
                 : "memory");
  }
  return v;
}

template <int kCount>
__device__ void StoreRelaxed(char* to, Words<kCount> v) {
  if constexpr (kCount == 1) {
    asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(v.at[0]) : "memory");
  } else if constexpr (kCount == 2) {
    asm volatile("st.relaxed.gpu.global.v2.b32 [%0], {%1,%2};" ::"l"(to), "r"(v.at[0]), "r"(v.at[1]) : "memory");
  } else {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(to + 4 * i), "r"(v.at[i]),
                   "r"(v.at[i + 1]), "r"(v.at[i + 2]), "r"(v.at[i + 3])
                   : "memory");
    }
  }
}

// Factors of any type. A word that is not zero has arrived, so +0 travels as -0, which changes no product. With
// message n, senders wipe the words of n - 2. Before those are polled again, the sender must pass a fence, and then the
// reader one. A fence is slow, so there are enough buffers for one in every third step.
struct FactorCode {
  static constexpr int kBuffers = kFactorBuffers, kStepsPerFence = 3;
  static constexpr bool kWipes = true;
  static_assert(2 * kStepsPerFence <= kBuffers - 2);
  __device__ static uint32_t Encode(int, uint32_t word) { return word ? word : 0x80000000; }
  __device__ static uint32_t Decode(uint32_t word) { return word; }
  __device__ static bool HasArrived(int, uint32_t word) { return word; }
};

// Terms of a float32 sum. Their last bit tells a message from the one before it in its buffer.
struct TermCode {
  static constexpr int kBuffers = kTermBuffers;
  static constexpr bool kWipes = false;
  __device__ static uint32_t Encode(int n, uint32_t word) { return Decode(word) | Mark(n); }
  __device__ static uint32_t Decode(uint32_t word) { return word & ~1u; }
  __device__ static bool HasArrived(int n, uint32_t word) { return (word & 1) == Mark(n); }
  __device__ static uint32_t Mark(int n) { return ~n >> 1 & 1; }
};

// A team's buffers for one kind of message. Each word has the same sender and the same readers in every step.
template <typename Code>
struct Mailbox {
  char* buffers;
  int bytes;  // Of each.

  template <typename T>
  __device__ void Send(int n, int offset, const T& value) const {
    Words<sizeof(T) / 4> words;  // NVRTC 12.4 casts only to a type that it has already laid out.
    words = __builtin_bit_cast(decltype(words), value);
#pragma unroll
    for (uint32_t& word : words.at) word = Code::Encode(n, word);
    StoreRelaxed(Buffer(n) + offset, words);
    if constexpr (Code::kWipes) StoreRelaxed(Buffer(n + Code::kBuffers - 2) + offset, decltype(words){});
  }

  // Every thread calls it after its last Send of message n.
  __device__ static void Publish(int n) {
    if constexpr (Code::kWipes) {
      if (unsigned(n) % Code::kStepsPerFence == 0) asm volatile("fence.acq_rel.gpu;" ::: "memory");
    }
  }

  // Waits for the pieces at `offset_of(i)`, all at once. A piece whose offset is negative is left undefined.
  template <int kPieces, int kCount>
  __device__ void Receive(int n, Words<kCount> (&pieces)[kPieces], auto offset_of) const {
    const char* buffer = Buffer(n);
    bool is_missing[kPieces], is_any_missing;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) is_missing[i] = offset_of(i) >= 0, pieces[i] = {};
    do {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        if (is_missing[i]) pieces[i] = LoadRelaxed<kCount>(buffer + offset_of(i));
      }
      is_any_missing = false;
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        bool is_whole = true;
#pragma unroll
        for (const uint32_t word : pieces[i].at) is_whole &= Code::HasArrived(n, word);
        is_any_missing |= is_missing[i] &= !is_whole;
      }
    } while (is_any_missing);
#pragma unroll
    for (Words<kCount>& piece : pieces) {
#pragma unroll
      for (uint32_t& word : piece.at) word = Code::Decode(word);
    }
  }

  // A block of kThreads brings `count` bytes from `first` on to its shared memory. They are at most kCapacity.
  template <int kThreads, int kCapacity>
  __device__ void ReceiveInto(char* to, int n, int first, int count) const {
    constexpr int kStride = 16 * kThreads, kAll = (kCapacity + kStride - 1) / kStride;
    constexpr int kRounds = (kAll + 9) / 10, kPieces = (kAll + kRounds - 1) / kRounds;  // Ten fit the registers.
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      auto place = [&](int i) { return (round * kPieces + i) * kStride + 16 * int(threadIdx.x % kThreads); };
      Words<4> pieces[kPieces];
      Receive(n, pieces, [&](int i) { return place(i) < count ? first + place(i) : -1; });
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        if (place(i) < count) *reinterpret_cast<Words<4>*>(to + place(i)) = pieces[i];
      }
    }
  }

 private:
  __device__ char* Buffer(int n) const { return buffers + unsigned(n) % Code::kBuffers * bytes; }
};

}  // namespace jax_cudnn::team
