// Runs a grid on the calling thread: block after block, each block's threads as fibers.
//
// The lanes of a warp take turns, each running until it waits or exits. If all then wait at an
// exchange, the warp runs again; otherwise the next warp does. After the last, those that wait for a
// signal look at it again, and if there are none the barrier opens.

#ifdef __APPLE__
#define _XOPEN_SOURCE 600
#define _DARWIN_C_SOURCE
#endif

#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include <vector>

#include "fiber.h"
#include "prelude.h"

#include "arithmetic.h"

// As `Grid` in kernel.rs.
struct Grid {
  void (*enter)(const u64* arguments);
  const u64* arguments;
  u32 blocks, threads;
  u8* shared;
  u64 shared_bytes;
  char fault[256];
};

namespace {

constexpr int LANES = 32, MAX_THREADS = 1024;
// Not a power of two, or the tops of all stacks would compete for the same cache sets.
constexpr size_t STACK_BYTES = (128 << 10) + 320;

enum class State { ready, at_exchange, at_signal, at_barrier, exited };

struct Copy {
  uint4* to;
  uint4 data;
  int batch;
};

struct Thread {
  Context context;
  State state;
  int line;
  int committed_batches;
  std::vector<Copy> copies;
};

// What the lanes of the running warp offer each other.
struct Offers {
  u64 words[LANES];
  float a[16][64], b[256][64];
  u16 rows[LANES][8];
};

// One for each host thread that launches, kept between launches for the sake of its stacks.
struct Worker {
  Grid* grid;
  u32 block;
  int running;
  // Early lanes make their next offers while late ones still read the last, so two sets alternate.
  Offers offers[2];
  int round = 0;
  // Turns of all warps since one last gave a signal or got past it.
  int idle_turns;
  Signal warpgroups[MAX_THREADS / 128];
  Thread threads[MAX_THREADS];
  Context host;
  sigjmp_buf escape;
  char* stacks = static_cast<char*>(mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  ~Worker() { munmap(stacks, MAX_THREADS * STACK_BYTES); }
};

// Null outside a launch. This model of storage is quick, and safe in a signal handler.
__attribute__((tls_model("initial-exec"))) __thread Worker* worker;

Thread& self() { return worker->threads[worker->running]; }
int own_lane() { return worker->running % LANES; }

// Abandons the launch.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...) {
  auto& fault = worker->grid->fault;
  int used = snprintf(fault, sizeof fault, "block %u, thread %d: ", worker->block, worker->running);
  va_list values;
  va_start(values, format);
  vsnprintf(fault + used, sizeof fault - used, format, values);
  va_end(values);
  siglongjmp(worker->escape, 1);
}

// Faults.

struct sigaction earlier_actions[NSIG];

void on_signal(int signal, siginfo_t* info, void*) {
  if (!worker) {
    // Not a kernel's fault: the instruction runs again and meets the handler it would have met.
    sigaction(signal, &earlier_actions[signal], nullptr);
    return;
  }
  if (signal == SIGFPE) fail("an integer division by zero");
  if (signal == SIGILL || signal == SIGTRAP) fail("a misaligned access");
  fail("an access out of bounds, at %p", info->si_addr);
}

__attribute__((constructor)) void catch_signals() {
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  // The handler leaves by a jump, so the signal must not be blocked while it runs.
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
  const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};
  for (int signal : signals) sigaction(signal, &action, &earlier_actions[signal]);
}

enum class Space { global, shared };

void check_access(const void* at, int bytes, Space space) {
  if (u64(at) & (bytes - 1)) fail("a misaligned access of %d bytes, at %p", bytes, at);
  bool is_shared = u64(at) - u64(worker->grid->shared) < worker->grid->shared_bytes;
  if (is_shared && space == Space::global) fail("a global access to shared memory");
  if (!is_shared && space == Space::shared) fail("an access out of bounds of shared memory");
}

// Scheduling.

// Called when no lane of a warp is ready. Returns whether they meet at an exchange, and so go on.
bool meet(int first, int end) {
  Thread* threads = worker->threads;
  int leader = first;
  while (leader < end && threads[leader].state == State::exited) ++leader;
  if (leader == end) return false;

  const State state = threads[leader].state;
  const int line = threads[leader].line;
  int present = 0;
  for (int i = leader; i < end; ++i) {
    if (threads[i].state == State::exited) continue;
    ++present;
    if (threads[i].state != state || threads[i].line != line) {
      worker->running = leader;
      fail("a deadlock: it waits at line %d, and thread %d at line %d", line, i, threads[i].line);
    }
  }
  if (state != State::at_exchange) return false;
  if (present < LANES) {
    worker->running = leader;
    fail("the exchange at line %d lacks %d exited lanes", line, LANES - present);
  }
  for (int i = first; i < end; ++i) threads[i].state = State::ready;
  worker->round ^= 1;
  return true;
}

// The next thread to run, or -1 if all have exited.
int choose_next() {
  Thread* threads = worker->threads;
  const int count = worker->grid->threads;
  for (int next = worker->running + 1;; ++next) {
    if (next % LANES == 0 || next == count) {
      int first = (next - 1) / LANES * LANES;
      if (meet(first, next)) return first;
    }
    if (next == count) break;
    if (threads[next].state == State::ready) return next;
  }
  auto wake = [&](State state) {
    int lowest = -1;
    for (int i = count - 1; i >= 0; --i)
      if (threads[i].state == state) threads[i].state = State::ready, lowest = i;
    return lowest;
  };
  int lowest = wake(State::at_signal);
  if (lowest < 0) return wake(State::at_barrier);
  if (++worker->idle_turns > 2) {
    worker->running = lowest;
    fail("a deadlock: nobody gives the signal that it awaits at line %d", threads[lowest].line);
  }
  return lowest;
}

void suspend(State state, int line) {
  Thread& thread = self();
  thread.state = state;
  thread.line = line;
  int next = choose_next();
  if (next == worker->running) return;
  if (next < 0) return switch_to(thread.context, worker->host);
  worker->running = next;
  switch_to(thread.context, worker->threads[next].context);
}

void run_thread() {
  worker->grid->enter(worker->grid->arguments);
  suspend(State::exited, 0);
}

void run_block() {
  const Grid& grid = *worker->grid;
  memset(grid.shared, 0xff, grid.shared_bytes);
  for (u32 i = 0; i < grid.threads; ++i) {
    Thread& thread = worker->threads[i];
    thread.state = State::ready;
    thread.committed_batches = 0;
    thread.copies.clear();
    prepare(thread.context, worker->stacks + i * STACK_BYTES, STACK_BYTES, run_thread);
  }
  for (Signal& signal : worker->warpgroups) set_up_signal(signal, 4);
  worker->running = worker->idle_turns = 0;
  switch_to(worker->host, worker->threads[0].context);
}

// Gives every lane's word, once all have offered theirs.
const u64* exchange_words(u64 word, int line) {
  u64* words = worker->offers[worker->round].words;
  words[own_lane()] = word;
  suspend(State::at_exchange, line);
  return words;
}

}  // namespace

// Leaves `grid.fault` empty unless the kernel fails.
extern "C" EXPORTED void run_grid(Grid& grid) {
  static thread_local std::vector<Worker> own(1);
  worker = own.data();
  worker->grid = &grid;
  if (!sigsetjmp(worker->escape, 0)) {
    if (worker->stacks == MAP_FAILED) fail("no memory for stacks");
    for (worker->block = 0; worker->block < grid.blocks; ++worker->block) run_block();
  }
  worker = nullptr;
}

// The primitives of prelude.h that involve other threads or memory.

int thread_index() { return worker->running; }
u32 block_index() { return worker->block; }
void sync_block(int line) { suspend(State::at_barrier, line); }

void* emulated::shared_memory(u64 bytes) {
  if (bytes > worker->grid->shared_bytes)
    fail("it uses %llu bytes of shared memory and was given %llu", bytes, worker->grid->shared_bytes);
  return worker->grid->shared;
}

u32 arrive(u32* counter) {
  check_access(counter, 4, Space::global);
  return (*counter)++;
}

void add_atomically(u64* to, u64 amount) {
  *to += amount;
}

u64 emulated::shuffle(u64 value, int lane, int line) { return exchange_words(value, line)[lane & 31]; }
u64 emulated::shuffle_xor(u64 value, int mask, int line) { return shuffle(value, own_lane() ^ mask, line); }

u32 warp_max(u32 value, int line) {
  const u64* words = exchange_words(value, line);
  for (int lane = 0; lane < LANES; ++lane) value = max(value, u32(words[lane]));
  return value;
}

void emulated::load(void* to, const void* from, int bytes) {
  check_access(from, bytes, Space::global);
  memcpy(to, from, bytes);
}

// Until the copy is awaited, its destination holds neither the old bytes nor the new.
void copy_async(uint4* to, const void* from) {
  check_access(to, 16, Space::shared);
  check_access(from, 16, Space::global);
  Copy copy = {to, *static_cast<const uint4*>(from), self().committed_batches};
  self().copies.push_back(copy);
  memset(to, 0xff, 16);
}

void commit_copies() { ++self().committed_batches; }

void emulated::await_copies(int pending) {
  std::vector<Copy>& copies = self().copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->batch < self().committed_batches - pending; ++copy)
    *copy->to = copy->data;
  copies.erase(copies.begin(), copy);
}

void give_signal(Signal& signal) {
  worker->idle_turns = 0;
  if (--signal.missing == 0) signal.missing = signal.count, ++signal.round;
}

void await_signal(Signal& signal, u32 round, int line) {
  // The first lane decides for all, since an early lane might change what a late one sees.
  while (shuffle(signal.round % 2 == round % 2, 0, line)) suspend(State::at_signal, line);
  worker->idle_turns = 0;
}

void sync_warpgroup(int line) {
  Signal& signal = worker->warpgroups[worker->running / 128];
  u32 round = shuffle(signal.round, 0, line);
  if (own_lane() == 0) give_signal(signal);
  await_signal(signal, round, line);
}

void copy_bulk(void* to, const void* from, u32 bytes, Signal& signal) {
  check_access(to, 16, Space::shared);
  check_access(static_cast<u8*>(to) + bytes - 16, 16, Space::shared);
  check_access(from, 16, Space::global);
  memcpy(to, from, bytes);
  give_signal(signal);
}

#include "tensor_cores.h"
