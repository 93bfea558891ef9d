// Runs one launch. Each CUDA thread is a fiber that runs until it must wait, and a seeded scheduler picks the next.
// Any fault ends the process with a message.
#include "runtime.h"

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <utility>
#include <vector>

namespace simulator {
namespace {

constexpr long kStackBytes = 256 * 1024 + 320;  // Not whole pages, or all stacks would compete for a few cache sets.
constexpr long kGuardBytes = 1 << 20, kStaticBytes = 48 * 1024;
constexpr char kNan = '\xff';

// The start of the file that __init__.py writes. Pointers, buffers, parameters and the buffers' bytes follow.
struct {
  long grid[3], block[3], shared_bytes, cluster, cooperative, wave, wave_offset;
  long seed, parameter_bytes, pointers, buffers;
} plan;
struct Pointer {
  long offset, buffer;
};
struct Buffer {
  long bytes, written, zeroed;
};

std::vector<char> packed;
std::mt19937 generator;
bool OneIn(int n) { return generator() % n == 0; }
auto& Shuffled(auto& items) { return std::shuffle(items.begin(), items.end(), generator), items; }

[[noreturn]] void Fail(const std::string& why) {
  fflush(stdout);
  fprintf(stderr, "%s\n", why.c_str());
  _exit(1);
}

std::string Where() {
  auto text = [](uint3 i) { return std::to_string(i.x) + "," + std::to_string(i.y) + "," + std::to_string(i.z); };
  return "thread " + text(threadIdx) + " of block " + text(blockIdx);
}

char* Map(long bytes, int protection) {
  void* start = mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) Fail("the simulator is out of memory");
  return static_cast<char*>(start);
}

// NaN bits that end as near a forbidden page as alignment allows. The rest of their pages must stay as it is.
struct Guarded {
  long bytes, span;
  char *pages, *data;

  Guarded(long bytes, long alignment) : bytes(bytes), span((bytes / getpagesize() + 2) * getpagesize()) {
    pages = Map(span + 2 * kGuardBytes, PROT_NONE) + kGuardBytes;
    mprotect(pages, span, PROT_READ | PROT_WRITE);
    memset(pages, kNan, span);
    data = pages + (span - bytes) / alignment * alignment;
  }
  Guarded(const Guarded&) = delete;
  ~Guarded() { munmap(pages - kGuardBytes, span + 2 * kGuardBytes); }

  static bool IsUntouched(char* from, char* to) { return std::count(from, to, kNan) == to - from; }
  bool IsIntact() const { return IsUntouched(pages, data) && IsUntouched(data + bytes, pages + span); }
};

struct Barrier {
  int members = 0, arrived = 0, phase = 0;

  void Settle() {
    if (arrived == members) arrived = 0, ++phase;
  }
  int Arrive() {
    const int before = phase;
    ++arrived, Settle();
    return before;
  }
  void Leave() { --members, Settle(); }  // Nobody waits for a thread that has exited.
};

struct Mbarrier {
  int bytes;
  short missing;
  short arrivals : 15;
  unsigned short parity : 1;
};

struct Copy {
  char* to;
  const void* from;
  int bytes, bytes_read, group;
  char value[16];
};

struct Block;
struct Thread;

struct Warp {
  struct Meeting {
    Barrier barrier;
    Lanes lanes[2];  // By phase, as a lane may come again while another still reads.
  };
  unsigned live = 0;
  long wakes = 0;  // The scheduler's round.
  std::vector<Thread*> threads;
  std::map<unsigned, Meeting> meetings;  // By mask.
};

struct Thread {
  uint3 index;
  int lane;
  Warp* warp;
  Block* block;
  char* stack;
  bool started = false, exited = false;
  const char* awaited = nullptr;
  std::function<bool()> may_go = [] { return true; };
  int cluster_phase = 0, copy_group = 0, polls = 0;
  const unsigned* polled = nullptr;
  std::vector<Copy> copies;
  jmp_buf context;
};

struct Cluster {
  Barrier barrier;
  std::vector<Block*> blocks;
};

struct Block {
  uint3 index;
  Cluster* cluster;
  unsigned rank;
  Barrier barrier;
  Guarded shared{kStaticBytes + plan.shared_bytes, 128};  // Static, then dynamic.
  long static_bytes = 0;
  std::map<const void*, char*> statics;
  std::deque<Thread> threads;
  std::deque<Warp> warps;
  std::vector<Warp*> order;
};

struct Store {
  Thread* sender;
  unsigned to, mbarrier;
  int bytes;
  char value[16];
};

Thread* self;
jmp_buf scheduler;
std::vector<Store> stores;  // Those on their way.

void Become(Thread* thread) { self = thread, threadIdx = thread->index, blockIdx = thread->block->index; }

void Await(const char* what, std::function<bool()> may_go) {
  self->awaited = what, self->may_go = std::move(may_go), self->polled = nullptr;
  if (!_setjmp(self->context)) _longjmp(scheduler, 1);
}

void AwaitPhase(const char* what, const Barrier& barrier, int phase) {
  Await(what, [&barrier, phase] { return barrier.phase != phase; });
}

void RunThread() {
  RunKernel(packed.data());
  self->exited = true, self->warp->live &= ~(1u << self->lane);
  for (auto& [mask, meeting] : self->warp->meetings) {
    if (mask >> self->lane & 1) meeting.barrier.Leave();
  }
  self->block->barrier.Leave();
  Barrier& cluster = self->block->cluster->barrier;
  if (self->cluster_phase > cluster.phase) --cluster.arrived;  // It has arrived without waiting.
  cluster.Leave();
  _longjmp(scheduler, 1);
}

// Runs a thread until it waits, if it can run. Only its start uses ucontext, which makes a system call at each switch.
bool Resume(Thread* thread) {
  if (thread->exited || !thread->may_go()) return false;
  Become(thread);
  if (_setjmp(scheduler)) return true;
  if (std::exchange(self->started, true)) _longjmp(self->context, 1);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = self->stack, .ss_size = kStackBytes};
  makecontext(&start, RunThread, 0);
  setcontext(&start);
  Fail("a fiber did not start");
}

// Gives all items a turn in random order, and again until none can run, or until a chance of one in `patience`.
bool TakeTurns(auto& items, int patience, auto turn) {
  for (bool any = false;; any = true) {
    bool ran = false;
    for (auto* item : Shuffled(items)) ran |= turn(item);
    if (!ran || OneIn(patience)) return any || ran;
  }
}

void LandSomeStores() {
  for (int count = stores.empty() ? 0 : 1 + generator() % stores.size(); count > 0; --count) {
    std::swap(stores[generator() % stores.size()], stores.back());
    const Store& store = stores.back();
    Become(store.sender);
    memcpy(SharedPointer(store.to, store.bytes), store.value, store.bytes);
    UpdateMbarrier(store.mbarrier, 0, -store.bytes);
    stores.pop_back();
  }
}

// A warp tends to keep running, and now and then one sleeps for many rounds. So some get far ahead of others.
void Schedule(std::vector<Block*> blocks) {
  long round = 0, all_awake = 0;
  auto run_warp = [&](Warp* warp) {
    if (round < warp->wakes || !TakeTurns(warp->threads, 64, Resume)) return false;
    if (OneIn(8)) warp->wakes = round + generator() % 32, all_awake = std::max(all_awake, warp->wakes);
    if (OneIn(16)) LandSomeStores();
    return true;
  };
  auto run_block = [&](Block* block) { return TakeTurns(block->order, 8, run_warp); };
  for (; TakeTurns(blocks, 1, run_block) || !stores.empty() || round < all_awake; ++round) LandSomeStores();

  std::map<std::string, std::vector<Thread*>> stuck;
  for (Block* block : blocks) {
    for (Thread& thread : block->threads) {
      if (!thread.exited) stuck[thread.awaited].push_back(&thread);
    }
  }
  std::string report = "deadlock";
  for (const auto& [what, threads] : stuck) {
    Become(threads[0]);
    report += "; " + std::to_string(threads.size()) + " wait for " + what + ", such as " + Where();
  }
  if (!stuck.empty()) Fail(report);
}

uint3 Unravel(unsigned i, uint3 size) { return {i % size.x, i / size.x % size.y, i / size.x / size.y}; }

// Runs `count` consecutive blocks side by side.
void RunBlocks(long first, long count) {
  const long threads = blockDim.x * blockDim.y * blockDim.z;
  static char* const stacks = Map(count * threads * kStackBytes, PROT_READ | PROT_WRITE);  // No later call has more.
  std::deque<Cluster> clusters;
  std::deque<Block> blocks;
  std::vector<Block*> order;
  for (long b = 0; b < count; ++b) {
    const unsigned rank = b % std::max(plan.cluster, 1L);
    Cluster& cluster = rank ? clusters.back() : clusters.emplace_back();
    Block& block = blocks.emplace_back();
    block.index = Unravel(first + b, gridDim), block.cluster = &cluster, block.rank = rank;
    block.barrier.members = threads, cluster.barrier.members += threads;
    cluster.blocks.push_back(&block), order.push_back(&block);
    for (int t = 0; t < threads; ++t) {
      if (t % 32 == 0) block.order.push_back(&block.warps.emplace_back());
      Warp& warp = block.warps.back();
      block.threads.push_back({Unravel(t, blockDim), t % 32, &warp, &block, stacks + (b * threads + t) * kStackBytes});
      warp.threads.push_back(&block.threads.back()), warp.live |= 1u << t % 32;
    }
  }
  Schedule(order);
  for (const Block& block : blocks) {
    char* const start = block.shared.data;
    if (!block.shared.IsIntact() || !Guarded::IsUntouched(start + block.static_bytes, start + kStaticBytes)) {
      Fail("a write out of bounds, beside shared memory");
    }
  }
}

void RunWave(unsigned rows) {
  gridDim = {unsigned(plan.grid[0]), rows, unsigned(plan.grid[2])};
  blockDim = {unsigned(plan.block[0]), unsigned(plan.block[1]), unsigned(plan.block[2])};
  const long blocks = plan.grid[0] * rows * plan.grid[2];
  const long together = plan.cooperative ? blocks : std::max(plan.cluster, 1L);
  std::vector<long> firsts;
  for (long first = 0; first < blocks; first += together) firsts.push_back(first);
  for (const long first : Shuffled(firsts)) RunBlocks(first, together);
}

Mbarrier& MbarrierAt(unsigned address) {
  Mbarrier& barrier = *reinterpret_cast<Mbarrier*>(SharedPointer(address, sizeof(Mbarrier)));
  if (barrier.arrivals <= 0) Fail(Where() + " uses an mbarrier that is not initialized");
  return barrier;
}

}  // namespace

void Yield() {
  Await("its turn", [] { return true; });
}
void SyncBlock() { AwaitPhase("__syncthreads", self->block->barrier, self->block->barrier.Arrive()); }
void ArriveInCluster() { self->cluster_phase = self->block->cluster->barrier.Arrive() + 1; }
void WaitForCluster() { AwaitPhase("barrier.cluster", self->block->cluster->barrier, self->cluster_phase - 1); }

// A thread that does nothing but load one value is spinning, and sleeps until the value changes.
unsigned Poll(const unsigned* address) {
  const unsigned before = *address;
  const int polls = self->polled == address ? self->polls + 1 : 0;
  polls < 100 ? Yield() : Await("a change in global memory", [=] { return *address != before; });
  self->polled = address, self->polls = *address == before ? polls : 0;
  return *address;
}

int Lane() { return self->lane; }

const Lanes& Exchange(unsigned mask, const void* value, int bytes) {
  if (!(mask >> self->lane & 1)) Fail(Where() + " is not in the mask that it gives");
  const auto [found, is_new] = self->warp->meetings.try_emplace(mask);
  Barrier& barrier = found->second.barrier;
  if (is_new) barrier.members = std::popcount(mask & self->warp->live);
  Lanes& lanes = found->second.lanes[barrier.phase % 2];
  if (barrier.arrived == 0) memset(&lanes, kNan, sizeof lanes);
  memcpy(lanes.of[self->lane], value, bytes);
  AwaitPhase("other lanes", barrier, barrier.Arrive());
  return lanes;
}

// Lane 4 g + t holds rows g and g + 8 of a, and column g of b, at words t and t + 4 of the depth. Its sums are those
// rows of columns 2 t and 2 t + 1.
void Mma(float (&d)[4], const float (&factors)[6][2], int each) {
  const auto* lanes = reinterpret_cast<const float (*)[6][2]>(&Exchange(~0u, factors, sizeof factors));
  for (int i = 0; i < 4; ++i) {
    const auto *a = lanes + self->lane / 4 * 4, *b = lanes + (self->lane % 4 * 2 + i % 2) * 4;
    double sum = d[i];
    for (int t = 0; t < 4; ++t) {
      for (int k = 0; k < each; ++k)
        sum += double{a[t][i / 2][k]} * b[t][4][k] + double{a[t][i / 2 + 2][k]} * b[t][5][k];
    }
    d[i] = sum;
  }
}

char* DynamicShared() { return self->block->shared.data + kStaticBytes; }

char* StaticShared(const void* key, int bytes, int alignment) {
  Block& block = *self->block;
  const long start = (block.static_bytes + alignment - 1) / alignment * alignment;
  const auto [found, is_new] = block.statics.try_emplace(key, block.shared.data + start);
  if (is_new && (block.static_bytes = start + bytes) > kStaticBytes) Fail("more than 48 KB of static shared memory");
  return found->second;
}

unsigned SharedAddress(const void* pointer) {
  return (self->block->rank << kRankShift) + (static_cast<const char*>(pointer) - self->block->shared.data);
}

char* SharedPointer(unsigned address, int bytes) {
  const auto& blocks = self->block->cluster->blocks;
  const unsigned rank = address >> kRankShift, offset = address % (1 << kRankShift);
  if (rank >= blocks.size() || offset + bytes > blocks[rank]->shared.bytes) {
    Fail(Where() + " gives a shared address that is out of bounds");
  }
  if (offset % bytes) Fail(Where() + " gives a misaligned shared address");
  if (blocks[rank]->barrier.members == 0) Fail(Where() + " reaches into a block that has exited");
  return blocks[rank]->shared.data + offset;
}

// Until a wait covers a copy, its target holds NaN. Its source is read either at the start or then.
void StartCopy(unsigned to, const void* from, int bytes, int bytes_read) {
  if (reinterpret_cast<long>(from) % bytes) Fail(Where() + " copies from a misaligned address");
  Copy copy{SharedPointer(to, bytes), from, bytes, bytes_read, self->copy_group};
  if (OneIn(2)) memcpy(copy.value, from, std::exchange(copy.bytes_read, 0));
  memset(copy.to, kNan, bytes);
  self->copies.push_back(copy);
}

void CommitCopies() { ++self->copy_group; }

void AwaitCopies(int pending) {
  std::erase_if(self->copies, [=](Copy copy) {
    if (copy.group >= self->copy_group - pending) return false;
    memcpy(copy.value, copy.from, copy.bytes_read);
    memcpy(copy.to, copy.value, copy.bytes);
    return true;
  });
}

void InitMbarrier(unsigned address, int arrivals) {
  *reinterpret_cast<Mbarrier*>(SharedPointer(address, sizeof(Mbarrier))) = {0, short(arrivals), short(arrivals), 0};
}

void UpdateMbarrier(unsigned address, int arrivals, int expected_bytes) {
  Mbarrier& barrier = MbarrierAt(address);
  barrier.bytes += expected_bytes, barrier.missing -= arrivals;
  if (barrier.missing < 0) Fail(Where() + " is one arrival too many at an mbarrier");
  if (barrier.missing == 0 && barrier.bytes == 0) barrier.missing = barrier.arrivals, barrier.parity ^= 1;
}

void AwaitMbarrier(unsigned address, int parity) {
  Await("an mbarrier", [&barrier = MbarrierAt(address), parity] { return barrier.parity != parity; });
}

void StartStore(unsigned to, const void* value, int bytes, unsigned mbarrier) {
  if (to >> kRankShift != mbarrier >> kRankShift) Fail(Where() + " stores to one block and signals another");
  MbarrierAt(mbarrier);
  stores.push_back({self, to, mbarrier, bytes});
  memcpy(stores.back().value, value, bytes);
}

}  // namespace simulator

int main(int, char** arguments) {
  using namespace simulator;
  struct sigaction on_fault = {};
  on_fault.sa_handler = [](int) { Fail(Where() + " reads or writes out of bounds, or writes to an operand"); };
  sigaction(SIGSEGV, &on_fault, nullptr);

  FILE* file = fopen(arguments[1], "r+b");
  auto read = [&](void* to, size_t bytes) {
    if (fread(to, 1, bytes, file) != bytes) Fail("the launch's file is too short");
  };
  read(&plan, sizeof plan);
  generator.seed(plan.seed);
  std::vector<Pointer> pointers(plan.pointers);
  std::vector<Buffer> buffers(plan.buffers);
  packed.resize(plan.parameter_bytes);
  read(pointers.data(), pointers.size() * sizeof(Pointer));
  read(buffers.data(), buffers.size() * sizeof(Buffer));
  read(packed.data(), packed.size());
  const long contents = ftell(file);
  std::deque<Guarded> memory;
  for (const Buffer& buffer : buffers) {
    read(memory.emplace_back(buffer.bytes, 16).data, buffer.bytes);
    if (!buffer.written) mprotect(memory.back().pages, memory.back().span, PROT_READ);
  }
  for (const Pointer& pointer : pointers) memcpy(&packed[pointer.offset], &memory[pointer.buffer].data, sizeof(char*));

  for (int first = 0; first < plan.grid[1]; first += plan.wave) {
    if (plan.wave_offset >= 0) memcpy(&packed[plan.wave_offset], &first, sizeof first);
    for (int i = 0; i < plan.buffers; ++i) {
      if (buffers[i].zeroed) memset(memory[i].data, 0, memory[i].bytes);
    }
    RunWave(std::min(plan.wave, plan.grid[1] - first));
  }

  fseek(file, contents, SEEK_SET);
  for (const Guarded& array : memory) {
    if (!array.IsIntact()) Fail("a write out of bounds, beside an array of " + std::to_string(array.bytes) + " bytes");
    fwrite(array.data, 1, array.bytes, file);
  }
  return fclose(file);
}
