// How the blocks of a thread block cluster wait for each other. Addresses of type uint32_t are in shared memory.
#pragma once

#include "_cuda/kernels/types.cuh"

namespace jax_cudnn {

__device__ inline void SyncCluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same place in another block of the cluster.
__device__ inline uint32_t InBlock(int block, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}

// Points to an mbarrier, which counts arrivals and bytes. When it has all of both, its parity flips and it restarts.
struct Barrier {
  uint32_t address;

  __device__ Barrier operator[](int i) const { return {address + i * uint32_t{sizeof(uint64_t)}}; }

  // Other blocks may use it after the next SyncCluster. The compiler must see that the address is the same in all
  // lanes. Otherwise racecheck has the idle lanes write too, wherever their registers point.
  __device__ void Init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(address),
                 "r"(arrivals)
                 : "memory");
  }
  __device__ void ArriveExpecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  __device__ void Arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
  __device__ void ArriveIn(int block) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(InBlock(block, address)) : "memory");
  }
  // Other blocks release their writes at the cluster's scope, so that is where they are acquired. A relaxed wait and a
  // sync_restrict fence look cheaper in SASS, but make a recurrent step a third longer on an H100.
  __device__ void Wait(int parity) const {
    asm volatile("{.reg .pred p; W: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], %1; @!p bra W;}"
                 :
                 : "r"(address), "r"(parity)
                 : "memory");
  }
  // Acquires at the block's scope, which spares invalidating L1. That is enough where only TMA writes what is awaited.
  __device__ void WaitInBlock(int parity) const {
    asm volatile("{.reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra W;}" ::"r"(address),
                 "r"(parity)
                 : "memory");
  }
};

}  // namespace jax_cudnn
