// The ways in which the blocks of a team (team.cuh) trade a message in each step. All have the same methods.
//
//                     goes through                      and is awaited with
//   BlockExchange     shared memory                     __syncthreads
//   ClusterExchange   distributed shared memory         an mbarrier that counts bytes
//   GridExchange      global memory, in the L2 cache    a counter that counts blocks
//   PolledExchange    the same                          the words themselves (polling.cuh)
//
// Message n has `bytes` bytes, at most kCapacity, written in pieces of 16 by all blocks. Each block calls Send (to one
// block) or Broadcast (to all) for its pieces, then Publish; after Receive, Inbox holds the whole message.
//
// Two buffers are enough, since no block can send message n + 2 before every block has sent n + 1, and so has read n.
// The inbox beyond `bytes` stays zero.
#pragma once

#include "_cuda/kernels/async_copy.cuh"
#include "_cuda/kernels/cluster.cuh"
#include "_cuda/kernels/polling.cuh"

namespace jax_cudnn::team {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kCounterBytes = 128;  // A cache line for each team.
constexpr int kBarrierBytes = 16;   // The static shared memory of a ClusterExchange.

// The teams of one wave, and their workspace in global memory, which is null unless they trade through it.
struct Teams {
  int first;  // The team at blockIdx.y = 0.
  unsigned* counters;
  char* messages;
};

// Keeps a value in a register. Otherwise the compiler works it out anew in every step, on the critical path.
__device__ inline int InRegister(int value) { return __shfl_sync(~0u, value, threadIdx.x % 32); }

__device__ inline void ZeroShared(char* memory, int bytes) {
  for (int at = threadIdx.x * 16; at < bytes; at += blockDim.x * 16) *reinterpret_cast<uint4*>(memory + at) = {};
}

// A team is a thread block cluster, which the hardware schedules as a whole. Pieces go straight into the receiver's
// shared memory with st.async, where an mbarrier counts their bytes. Exchanges of one kernel differ in kId, so that
// each has its own mbarriers.
template <int kCapacity, int kId = 0>
class ClusterExchange {
 public:
  static constexpr int kInboxBytes = 2 * kCapacity;

  __device__ ClusterExchange(char* inbox, const Teams&, int bytes, bool)
      : inbox_(inbox), inbox_address_(InRegister(__cvta_generic_to_shared(inbox))), bytes_(bytes) {
    __shared__ uint64_t barriers[2];
    static_assert(sizeof barriers == kBarrierBytes);
    const Barrier own{SharedAddress(barriers)};
    barriers_.address = InRegister(own.address);
    ZeroShared(inbox, kInboxBytes);
    if (threadIdx.x == 0) own[0].Init(1), own[1].Init(1);
    SyncCluster();
  }
  // No block may leave while another can still write to it.
  __device__ ~ClusterExchange() { SyncCluster(); }

  __device__ void Send(int n, int block, int offset, uint4 v) const {
    if (block >= gridDim.x) return;
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1,%2,%3,%4}, [%5];"
                 :
                 : "r"(InBlock(block, inbox_address_ + Place(n) + offset)), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w),
                   "r"(InBlock(block, barriers_[n & 1].address))
                 : "memory");
  }

  // kCopies threads hold the same piece and share the sending; this one is number `copy`.
  template <int kCopies, int kMaxBlocks>
  __device__ void Broadcast(int n, int copy, int offset, uint4 v) const {
#pragma unroll
    for (int first = 0; first < kMaxBlocks; first += kCopies) Send(n, first + copy, offset, v);
  }

  __device__ void Publish(int n) const {
    if (threadIdx.x == 0) barriers_[n & 1].ArriveExpecting(bytes_);
  }

  __device__ void Receive(int n) const { barriers_[n & 1].Wait((n >> 1) & 1); }

  __device__ const char* Inbox(int n) const { return inbox_ + Place(n); }

 private:
  __device__ static int Place(int n) { return (n & 1) * kCapacity; }

  char* inbox_;
  uint32_t inbox_address_, bytes_;
  Barrier barriers_;
};

// Counts in global memory who has published, from zero. It may wrap around.
struct Counter {
  unsigned* word;

  // Also releases the writes of all that have met this thread at a barrier.
  __device__ void Add() const { asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(word) : "memory"); }
  __device__ void Await(unsigned count) const {
    unsigned seen;
    do {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(word) : "memory");
    } while (int(seen - count) < 0);
  }
};

// A team is a row of a cooperative grid, whose blocks the driver makes resident all at once or not at all, so waiting
// for them cannot hang. Pieces go through the L2 cache, and a counter says how many blocks have published.
template <int kCapacity>
class GridExchange {
 public:
  static constexpr int kInboxBytes = kCapacity;

  // A team's global memory is [2 buffers][receivers][bytes], with one receiver if all get the same message.
  __device__ GridExchange(char* inbox, const Teams& teams, int bytes, bool same_for_all)
      : inbox_(inbox), bytes_(bytes), buffer_bytes_(bytes * (same_for_all ? 1 : gridDim.x)) {
    own_ = same_for_all ? 0 : blockIdx.x;
    messages_ = teams.messages + size_t{2} * buffer_bytes_ * blockIdx.y;
    counter_ = {teams.counters + blockIdx.y * (kCounterBytes / sizeof(unsigned))};
    ZeroShared(inbox, kInboxBytes);
  }

  __device__ void Send(int n, int block, int offset, uint4 v) const {
    if (block < gridDim.x) __stcg(reinterpret_cast<uint4*>(Place(n, block) + offset), v);
  }

  template <int kCopies, int kMaxBlocks>
  __device__ void Broadcast(int n, int copy, int offset, uint4 v) const {
    if (copy == 0) Send(n, 0, offset, v);
  }

  __device__ void Publish(int) const {
    __syncthreads();
    if (threadIdx.x == 0) counter_.Add();
  }

  __device__ void Receive(int n) const {
    if (threadIdx.x == kThreads - 1) counter_.Await((n + 1u) * gridDim.x);
    __syncthreads();
    const char* source = Place(n, own_);
#pragma unroll
    for (int first = 0; first < kCapacity; first += kThreads * 16) {
      if (const int at = first + threadIdx.x * 16; at < bytes_) {
        StartCopy(*reinterpret_cast<uint4*>(inbox_ + at), reinterpret_cast<const uint4*>(source + at));
      }
    }
    CommitCopies();
    AwaitCopies<0>();
    __syncthreads();
  }

  __device__ const char* Inbox(int) const { return inbox_; }

 private:
  __device__ char* Place(int n, int block) const { return messages_ + ((n & 1) * buffer_bytes_ + block * bytes_); }

  char *inbox_, *messages_;
  Counter counter_;
  int bytes_, buffer_bytes_, own_;
};

// The same with no counter. `Code` says what the message holds (polling.cuh).
template <typename Code, int kCapacity>
class PolledExchange {
 public:
  static constexpr int kInboxBytes = kCapacity;

  __device__ PolledExchange(char* inbox, const Teams& teams, int bytes, bool same_for_all)
      : inbox_(inbox), bytes_(bytes), own_(same_for_all ? 0 : blockIdx.x * bytes) {
    const int buffer_bytes = bytes * (same_for_all ? 1 : gridDim.x);
    mailbox_ = {teams.messages + size_t{Code::kBuffers} * buffer_bytes * blockIdx.y, buffer_bytes};
    ZeroShared(inbox, kInboxBytes);
  }

  __device__ void Send(int n, int block, int offset, uint4 v) const {
    if (block < gridDim.x) mailbox_.Send(n, block * bytes_ + offset, v);
  }

  template <int kCopies, int kMaxBlocks>
  __device__ void Broadcast(int n, int copy, int offset, uint4 v) const {
    if (copy == 0) Send(n, 0, offset, v);
  }

  __device__ void Publish(int n) const { mailbox_.Publish(n); }

  // As in BlockExchange, threads must meet at a barrier between reading one message and sending the next.
  __device__ void Receive(int n) const {
    mailbox_.template ReceiveInto<kThreads, kCapacity>(inbox_, n, own_, bytes_);
    __syncthreads();
  }

  __device__ const char* Inbox(int) const { return inbox_; }

 private:
  Mailbox<Code> mailbox_;
  char* inbox_;
  int bytes_, own_;
};

// A team is one block. Its threads must meet at a barrier between reading one message and sending the next.
template <int kCapacity>
class BlockExchange {
 public:
  static constexpr int kInboxBytes = kCapacity;

  __device__ BlockExchange(char* inbox, const Teams&, int, bool) : inbox_(inbox) { ZeroShared(inbox, kInboxBytes); }

  __device__ void Send(int, int block, int offset, uint4 v) const {
    if (block == 0) *reinterpret_cast<uint4*>(inbox_ + offset) = v;
  }

  template <int kCopies, int kMaxBlocks>
  __device__ void Broadcast(int n, int copy, int offset, uint4 v) const {
    Send(n, copy, offset, v);
  }

  __device__ void Publish(int) const {}
  __device__ void Receive(int) const { __syncthreads(); }
  __device__ const char* Inbox(int) const { return inbox_; }

 private:
  char* inbox_;
};

}  // namespace jax_cudnn::team
