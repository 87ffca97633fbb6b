// The hardware primitives of sm_90a. Kernels reach the GPU through these alone.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define INLINED __attribute__((always_inline))  // for a long lambda, which the compiler might else call
#define KERNEL(threads, resident) extern "C" __global__ void __launch_bounds__(threads, resident)

// Threads and barriers. Grids and blocks have one dimension.

DEVICE int thread_index() { return threadIdx.x; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }

template <class T> DEVICE T& shared_memory() {
  extern __shared__ __align__(1024) u8 bytes[];
  return *reinterpret_cast<T*>(bytes);
}

// Between these two calls a kernel overlaps the one before it: it may read weights, but it may
// write nothing, and read that kernel's results only by polling for them.
DEVICE void release_successor() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void await_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Counts this thread in, with no order among other accesses. Returns the count before.
DEVICE u32 count_in(u32* counter, u32 amount = 1) { return atomicAdd(counter, amount); }

// Exchanges within a warp. All 32 lanes must take part.

template <class T> DEVICE T shuffle(T value, int lane) { return __shfl_sync(~0u, value, lane); }

DEVICE u32 warp_max(u32 value) {
  return __reduce_max_sync(~0u, value);
}

// Memory. Addresses are aligned to the size of the access.

// Reads 1, 2, 4, 8 or 16 bytes that no kernel in flight writes, without keeping them in L1.
template <int BYTES, bool REUSED = false> DEVICE void load_streaming(u32* to, const void* from) {
  // Unless other blocks want them too, they are also the first to leave L2, which so keeps
  // activations and what has been prefetched.
  u64 policy;
  if constexpr (REUSED) asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  if constexpr (BYTES == 16)
    asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from), "l"(policy));
  else if constexpr (BYTES == 8)
    asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v2.u32 {%0, %1}, [%2], %3;"
                 : "=r"(to[0]), "=r"(to[1]) : "l"(from), "l"(policy));
  else if constexpr (BYTES == 4)
    asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.u32 %0, [%1], %2;" : "=r"(to[0]) : "l"(from), "l"(policy));
  else if constexpr (BYTES == 2)
    asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.u16 %0, [%1], %2;" : "=r"(to[0]) : "l"(from), "l"(policy));
  else
    asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.u8 %0, [%1], %2;" : "=r"(to[0]) : "l"(from), "l"(policy));
}

// Reads a word or a vector that another block or kernel has just written.
template <class T> DEVICE T load_fresh(const T* from) { return __ldcg(from); }

// With no branch around it, so that what it stores can be worked out beside other stores' values.
DEVICE void store_if(bool condition, float4* to, float4 v) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.f32 [%0], {%1, %2, %3, %4}; }" ::"l"(to), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(u32(condition)));
}

// Asks for whole 16-byte vectors to be brought into L2, and does not wait.
DEVICE void prefetch_l2(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

DEVICE u32 shared_address(const void* at) { return __cvta_generic_to_shared(at); }

// Copies 16 bytes to shared memory. They have arrived, for the thread that asked, once
// `await_copies<N>` has left at most N later batches pending.
DEVICE void copy_async(uint4* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// Bits and bytes.

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float value) { return __float_as_uint(value); }

// Keeps a constant in a register. The compiler would otherwise make it anew for each use.
DEVICE u32 in_register(u32 constant) { return constant + threadIdx.y; }

// Keeps the compiler from moving work on these registers past this point, and from doing it again later.
DEVICE void settle(u32 (&a)[4]) { asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])); }
DEVICE void settle(float (&c)[4]) { asm volatile("" : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])); }

// The low word of `high:low` shifted right by fewer than 32 bits.
DEVICE u32 funnel_right(u32 low, u32 high, int shift) { return __funnelshift_r(low, high, shift); }

// Each of the selector's four low nibbles picks a byte of `high:low`; with its top bit set, that
// byte's sign fills the result's byte.
DEVICE u32 prmt(u32 low, u32 high, u32 selector) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

// Small floats. An f16 travels in the low half of a word, and a pair fills one.

DEVICE float from_f16(u32 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
  return value;
}

DEVICE u32 to_f16x2(float low, float high) {
  u32 pair;
  asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
      : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

// A pair of the same f16. The instruction that takes it does the copying.
DEVICE u32 twice_f16(u32 bits) {
  u32 pair;
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(u16(bits)));
  return pair;
}

DEVICE u32 sub_f16x2(u32 a, u32 b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 fma_f16x2(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// A signal in shared memory. A round of it ends once it has been given `count` times.

struct Signal { u64 state; };

DEVICE void set_up_signal(Signal& signal, u32 count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async;" ::"r"(shared_address(&signal)), "r"(count) : "memory");
}

DEVICE void give_signal(Signal& signal) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&signal)) : "memory");
}

// With no branch around it.
DEVICE void give_signal_if(bool condition, Signal& signal) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(shared_address(&signal)), "r"(u32(condition)) : "memory");
}

// A whole warp waits for the end of `round`, which is the current one or the last.
DEVICE void await_signal(Signal& signal, u32 round) {
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
               ::"r"(shared_address(&signal)), "r"(round % 2) : "memory");
}

// Copies whole 16-byte vectors to shared memory, and then gives the signal.
DEVICE void copy_bulk(void* to, const void* from, u32 bytes, Signal& signal) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%2], [%3], %1, [%0];"
               ::"r"(shared_address(&signal)), "r"(bytes), "r"(shared_address(to)), "l"(from) : "memory");
}

// Gives the signal once this thread's `copy_async`s so far have arrived.
DEVICE void signal_copies(Signal& signal) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&signal)) : "memory");
}

// Products of four warps, which run in the background in batches, each from `begin_wgmma` to `commit_wgmma`.

// nvcc also makes a pass for plain sm_90, which has none of these instructions.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define WGMMA(...) asm volatile(__VA_ARGS__)
#else
#define WGMMA(...) __trap()
#endif

DEVICE void begin_wgmma() { WGMMA("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_wgmma() { WGMMA("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all batches but the last PENDING.
template <int PENDING> DEVICE void await_wgmma() { WGMMA("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// A read of these registers that the assembler cannot remove. It is for a condition that never holds.
DEVICE void pretend_to_read(const u32 (&a)[4]) { asm volatile("st.shared.v4.u32 [%0], {%0, %1, %2, %3};" ::"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])); }

// A warpgroup goes down to so many registers a thread, or waits until it can go up to them.
template <int COUNT> DEVICE void release_registers() { WGMMA("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void claim_registers() { WGMMA("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// A matrix in shared memory is made of panels: eight swizzled rows of 64 values. The next 64 values
// lie 1,024 bytes further, and the next eight rows STRIDE.
template <int STRIDE> DEVICE u64 describe(const void* matrix, u32 offset) {
  return ((shared_address(matrix) & 0x3FFFF) >> 4 | 1024 >> 4 << 16) + (offset >> 4) | u64(STRIDE >> 4) << 32 | 1ull << 62;
}

// An instruction names each of its sums, and numbers its other operands after them.
#define OCTET(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define SUMS_8 OCTET(0)
#define NAMES_8 "%0,%1,%2,%3"
#define SUMS_16 OCTET(0), OCTET(1)
#define NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define SUMS_32 SUMS_16, OCTET(2), OCTET(3)
#define NAMES_32 NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define SUMS_48 SUMS_32, OCTET(4), OCTET(5)
#define NAMES_48 NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define SUMS_64 SUMS_48, OCTET(6), OCTET(7)
#define NAMES_64 NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define SUMS_80 SUMS_64, OCTET(8), OCTET(9)
#define NAMES_80 NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define SUMS_96 SUMS_80, OCTET(10), OCTET(11)
#define NAMES_96 NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define SUMS_112 SUMS_96, OCTET(12), OCTET(13)
#define NAMES_112 NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define SUMS_128 SUMS_112, OCTET(14), OCTET(15)
#define NAMES_128 NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define SUMS_144 SUMS_128, OCTET(16), OCTET(17)
#define NAMES_144 NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define SUMS_160 SUMS_144, OCTET(18), OCTET(19)
#define NAMES_160 NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define SUMS_176 SUMS_160, OCTET(20), OCTET(21)
#define NAMES_176 NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define SUMS_192 SUMS_176, OCTET(22), OCTET(23)
#define NAMES_192 NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define SUMS_208 SUMS_192, OCTET(24), OCTET(25)
#define NAMES_208 NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define SUMS_224 SUMS_208, OCTET(26), OCTET(27)
#define NAMES_224 NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define SUMS_240 SUMS_224, OCTET(28), OCTET(29)
#define NAMES_240 NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define SUMS_256 SUMS_240, OCTET(30), OCTET(31)
#define NAMES_256 NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define OF_REGISTERS(n, form, operands) \
  WGMMA("wgmma.mma_async.sync.aligned.m64n" #n form " {" NAMES_##n "}, " operands ";" \
        : SUMS_##n : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(matrix), "n"(int(ADDS)))

// An `mma`, or an `mma_fp8`, for each octet of N columns. They are rows of `b` from `offset` on.
// Unless it ADDS, it overwrites.
template <int N, bool FP8 = false, bool ADDS = true> DEVICE void wgmma(float (*c)[4], const u32 (&a)[4], const void* b, u32 offset) {
  static_assert(N == 8 || N % 16 == 0 && N <= 256);
  u64 matrix = describe<FP8 ? 1024 : 2048>(b, offset);
#define OF_WIDTH(n, operands) \
  if constexpr (N == n && FP8) OF_REGISTERS(n, "k32.f32.e4m3.e4m3", operands ", 1, 1"); \
  if constexpr (N == n && !FP8) OF_REGISTERS(n, "k16.f32.f16.f16", operands ", 1, 1, 0")
  OF_WIDTH(8, "{%4, %5, %6, %7}, %8, %9");
  OF_WIDTH(16, "{%8, %9, %10, %11}, %12, %13");
  OF_WIDTH(32, "{%16, %17, %18, %19}, %20, %21");
  OF_WIDTH(48, "{%24, %25, %26, %27}, %28, %29");
  OF_WIDTH(64, "{%32, %33, %34, %35}, %36, %37");
  OF_WIDTH(80, "{%40, %41, %42, %43}, %44, %45");
  OF_WIDTH(96, "{%48, %49, %50, %51}, %52, %53");
  OF_WIDTH(112, "{%56, %57, %58, %59}, %60, %61");
  OF_WIDTH(128, "{%64, %65, %66, %67}, %68, %69");
  OF_WIDTH(144, "{%72, %73, %74, %75}, %76, %77");
  OF_WIDTH(160, "{%80, %81, %82, %83}, %84, %85");
  OF_WIDTH(176, "{%88, %89, %90, %91}, %92, %93");
  OF_WIDTH(192, "{%96, %97, %98, %99}, %100, %101");
  OF_WIDTH(208, "{%104, %105, %106, %107}, %108, %109");
  OF_WIDTH(224, "{%112, %113, %114, %115}, %116, %117");
  OF_WIDTH(240, "{%120, %121, %122, %123}, %124, %125");
  OF_WIDTH(256, "{%128, %129, %130, %131}, %132, %133");
}

namespace arrange_pass {
// Turns rows of activations into columns of the image. A block takes one row.

// What the kernels of one matrix product hand to each other.
//
// A column is a token, or one slot of a token where there are experts. Columns come in octets, and
// each expert's start a new one.

constexpr int K = 4096, STEPS = 32;
constexpr int COLUMNS = 208;  // of a block
constexpr int SLOTS = 1;

// The steps of a row take turns: the image has them in that order, and a block takes a run of turns.
DEVICE u32 turn_of(u32 step) { return step; }
DEVICE u32 step_at(u32 turn) { return turn; }

constexpr int PANELS = 2;  // of 128 bytes for each column

// One step of eight columns in f16, as shared memory will hold it. Word t of chunk c has values
// 32t + 2c and 32t + 2c + 1, to match the weights of lane t. The swizzle is the one that wgmma knows,
// and it spreads a chunk's columns over all banks.
struct Octet {
  uint4 chunks[PANELS][8][8];

  static DEVICE int place(int column, int c) { return c / 8 * 64 + column * 8 + (c % 8 ^ column); }
  DEVICE uint4& chunk(int column, int c) { return (&chunks[0][0][0])[place(column, c)]; }
};

struct alignas(8) Column {
  float scale;  // of its sums: what brought it into range, and RMSNorm's divisor
  u32 entry;    // token * SLOTS + slot
};

// The columns of one block, from the start of an octet.
struct alignas(16) Job { u32 octet, columns, expert; };

// Two products that hand on an image agree on the places of all up to that.
struct Scratch {
  u32 octets, image_octets;
  Column* columns;
  u32* queue;  // tasks that blocks have taken beyond their first
  Octet* image;  // [turn][octet]

  DEVICE Scratch(u8* next, u32 tokens)
      : octets((tokens * SLOTS + 7) / 8), image_octets(octets) {
    auto take = [&](auto*& part, u64 count) {
      part = reinterpret_cast<decltype(+part)>(next);
      next += (count * sizeof *part + 127) / 128 * 128;
    };
    take(columns, 8 * octets);
    take(queue, 1);
    take(image, u64(image_octets) * STEPS);
  }
};

// Sizes order as their bits do. Unlike fmaxf, that keeps a NaN.
DEVICE float larger_size(float a, float b) { return as_float(max(as_bits(a) & 0x7FFFFFFF, as_bits(b) & 0x7FFFFFFF)); }
DEVICE float largest_size(float4 v) { return larger_size(larger_size(v.x, v.y), larger_size(v.z, v.w)); }

constexpr int THREADS = 256, WARPS = THREADS / 32;
constexpr int COPIES = SLOTS / 1;  // columns that take the same row

// A thread holds pieces of 16 values, eight to a step.
constexpr int PIECES = 8 * STEPS, HELD = (PIECES + THREADS - 1) / THREADS;
DEVICE int quad_of(int piece, int i) { return piece / 8 * 32 + 8 * i + piece % 8; }

struct Shared { float tops[WARPS], squares[WARPS]; };

KERNEL(THREADS, 1) arrange(
    i64 tokens, u8* staged, const float* x) {
  [[maybe_unused]] Shared& shared = shared_memory<Shared>();
  Scratch scratch(staged, tokens);
  u32 thread = thread_index(), row = block_index();
  auto each_quad = [&](auto body) {
#pragma unroll
    for (int h = 0; h < HELD; ++h)
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (int quad = quad_of(h * THREADS + thread, i); quad < K / 4) body(h, i, quad);
  };
  release_successor();

  await_inputs();
  float4 values[HELD][4] = {};
  each_quad([&](int h, int i, int quad) { values[h][i] = load_fresh(reinterpret_cast<const float4*>(x + u64(row) * K) + quad); });

  float top = 1e-30f;
  each_quad([&](int h, int i, int) {
    float4& v = values[h][i];
    top = larger_size(top, largest_size(v));
  });
  top = as_float(warp_max(as_bits(top)));
  if (thread % 32 == 0) shared.tops[thread / 32] = top;
  sync_block();
#pragma unroll
  for (int i = 0; i < WARPS; ++i) top = larger_size(top, shared.tops[i]);

  // A power of two brings the row's largest value just under 2^15, with 28 binades of normal f16 below it.
  constexpr float TOP = 16384;
  top = as_float(as_bits(top) & 0x7F800000);
  float inverse = TOP / top, scale = top / TOP;
  u32 places[COPIES];
#pragma unroll
  for (int i = 0; i < COPIES; ++i) places[i] = row;
#pragma unroll
  for (int i = 0; i < COPIES; ++i)
    if (thread == 0) scratch.columns[places[i]] = {scale, row * COPIES + i};
  if (row == 0 && thread == 0) *scratch.queue = 0;
#pragma unroll
  for (int h = 0; h < HELD; ++h) {
    u32 piece = h * THREADS + thread, u = piece % 8;
    const float4* v = values[h];
    if (piece >= PIECES) continue;
    auto low = [&](int t) { return to_f16x2(v[t].x * inverse, v[t].y * inverse); };
    auto high = [&](int t) { return to_f16x2(v[t].z * inverse, v[t].w * inverse); };
    uint4 chunks[2] = { {low(0), low(1), low(2), low(3)}, {high(0), high(1), high(2), high(3)} };
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      Octet& octet = scratch.image[u64(turn_of(piece / 8)) * scratch.image_octets + places[i] / 8];
      u32 column = places[i] % 8;
      octet.chunk(column, 2 * u) = chunks[0], octet.chunk(column, 2 * u + 1) = chunks[1];
    }
  }
}

}

// matmul Q4_K m=4096 n=4096 k=4096
// persistent columns=208 groups=2 tiles=1: as wgmma, in blocks that stay and overlap one task with the next

// The layout of weights on the device.
//
// A matrix is a run of 16-row tiles, and a tile a run of 128-value steps. The bits of 32 values
// form a group, which a step stores as planes of 16, 8, 4, 2 and 1 bytes. In each plane, lane
// 4g + t finds group t of rows g and g + 8. What a whole block shares follows the tile's last step.

constexpr int GROUP_WORDS = 6;

struct Group { u32 w[GROUP_WORDS]; };

// One group's entry in a plane: its word in a Group and in a pair of them, and its offset in the tile.
template <int N> struct Entry {
  static constexpr int BYTES = N;
  int plane, word, pair_word;
  i64 offset;
};

template <int GROUP_BYTES, int BLOCK_BYTES, int GROUPS_PER_BLOCK> struct Layout {
  static constexpr int STEP_BYTES = 64 * GROUP_BYTES;
  static constexpr int RECORD_BYTES = 16 * BLOCK_BYTES;  // what the blocks of a tile's rows share
  static constexpr int RECORDS = BLOCK_BYTES == 0 ? 0 : GROUPS_PER_BLOCK % 4 == 0 ? 1 : GROUPS_PER_BLOCK == 2 ? 2 : -1;  // of a step, unless blocks straddle steps
  static constexpr bool SMALL_HALVES = false;

  // The groups of two rows are kept as they were loaded: splitting them would wait for the loads.
  static constexpr int PAIR_WORDS = (GROUP_BYTES + 1) / 2 + (BLOCK_BYTES + 1) / 2;

  static DEVICE constexpr u32 tile_bytes(int steps) {
    return steps * STEP_BYTES + (steps * 4 + GROUPS_PER_BLOCK - 1) / GROUPS_PER_BLOCK * 16 * BLOCK_BYTES;
  }

  static DEVICE u32 block_of(u32 step, u32 t) { return GROUPS_PER_BLOCK % 4 == 0 ? step / ((GROUPS_PER_BLOCK + 3) / 4) : (step * 4 + t) / GROUPS_PER_BLOCK; }

  template <class Visit> static DEVICE void each_entry(int steps, u32 row, u32 step, u32 t, Visit visit) {
    u32 lane = row % 8 * 4 + t, half = row / 8;
    int plane = 0, word = 0, pair_word = 0;
    i64 at = i64(step) * STEP_BYTES;
    auto next = [&](auto e, i64 offset) {
      constexpr int BYTES = decltype(e)::BYTES;
      visit(Entry<BYTES>{plane, word, pair_word, offset});
      plane += 1, word += (BYTES + 3) / 4, pair_word += (BYTES + 1) / 2, at += 64 * BYTES;
    };
#pragma unroll
    for (int i = 0; i < GROUP_BYTES / 16; ++i) next(Entry<16>(), at + (half * 32 + lane) * 16);
    // Narrow planes keep the two rows side by side, so that one load brings both.
    u32 slot = 2 * lane + half;
    if constexpr (GROUP_BYTES & 8) next(Entry<8>(), at + slot * 8);
    if constexpr (GROUP_BYTES & 4) next(Entry<4>(), at + slot * 4);
    if constexpr (GROUP_BYTES & 3) next(Entry<GROUP_BYTES & 3>(), at + slot * (GROUP_BYTES & 3));
    if constexpr (BLOCK_BYTES > 0) {
      next(Entry<BLOCK_BYTES>(), i64(steps) * STEP_BYTES + (block_of(step, t) * 16 + row % 8 * 2 + half) * BLOCK_BYTES);
    }
  }

  template <bool REUSED = false> static DEVICE void load_pair(u32* pair, const u8* tile, int steps, u32 step, u32 lane) {
    each_entry(steps, lane / 4, step, lane % 4, [&](auto e) {
      constexpr int BYTES = decltype(e)::BYTES;
      load_streaming<BYTES == 16 ? 16 : 2 * BYTES, REUSED>(pair + e.pair_word, tile + e.offset);
      if constexpr (BYTES == 16) load_streaming<16, REUSED>(pair + e.pair_word + 4, tile + e.offset + 512);
    });
  }

  static DEVICE Group split(const u32* pair, int half) {
    Group g;
    each_entry(0, 0, 0, 0, [&](auto e) {
      constexpr int BYTES = decltype(e)::BYTES;
      if constexpr (BYTES < 4) g.w[e.word] = pair[e.pair_word] >> half * 8 * BYTES;
#pragma unroll
      for (int i = 0; i < BYTES / 4; ++i) g.w[e.word + i] = pair[e.pair_word + half * BYTES / 4 + i];
    });
    return g;
  }
};

// Word j of a run of WIDTH-bit values, spread one to each CELL bits. They start at `word`.
template <int WIDTH, int CELL> DEVICE u32 cells(const Group& g, int word, int j) {
  constexpr u32 MASK = ((1u << WIDTH) - 1) * (CELL == 8 ? 0x01010101u : 0x11111111u);
  return g.w[word + j / (CELL / WIDTH)] >> j % (CELL / WIDTH) * WIDTH & MASK;
}

template <int WIDTH> DEVICE u32 bits(const Group& g, int at) {
  u32 low = g.w[at / 32];
  u32 shifted = at % 32 + WIDTH > 32 ? funnel_right(low, g.w[at / 32 + 1], at % 32) : low >> at % 32;
  return shifted & ~0u >> (32 - WIDTH);
}

// Q4_K: 4-bit codes in sub-blocks of 32, each with a 6-bit scale and minimum
struct Format_Q4_K : Layout<18, 4, 8> {
  // A weight is scale * (byte + BIAS) + offset, with one scale for each SPAN weights.
  static constexpr bool FLOAT = false, OFFSET = true;
  static constexpr int BIAS = 0, SPAN = 32;

  // The bytes of weights 4j to 4j + 3.
  static DEVICE u32 bytes(const Group& g, int j, const u32*) { return cells<4, 8>(g, 0, j); }

  // The same four codes as two f16 pairs.
  static DEVICE uint2 halves(const Group& g, int j, const u32*) {
    // A byte under 0x64 is the f16 1024 + byte. With -BIAS for its low nibble, it gives both of its codes.
    u32 whole = g.w[j / 2], high = whole & 0xF0F0F0F0;
    auto pair = [&](u32 selector) {
      constexpr u32 SIXTEENTH = 0x2C002C00, LESS = (0xD400 - 17 * BIAS) * 0x00010001u;  // -64, in steps of 1 / 16
      u32 base = prmt(high, 0x64, selector);
      return j % 2 ? fma_f16x2(base, SIXTEENTH, LESS) : sub_f16x2(prmt(whole, 0x64, selector), base);
    };
    return {pair(0x4140), pair(0x4342)};
  }

  static DEVICE float scale(const Group& g, int) {
    int f_sc = bits<8>(g, 128);
    float f_d = from_f16(bits<16>(g, 160));
    return f_d * f_sc;
  }

  // The same in f16, twice. A byte under 0x64 is 1024 + byte, and the product is rounded once.
  static DEVICE u32 scale_pair(const Group& g, int) {
    int at = 128;
    u32 byte = prmt(g.w[at / 32], 0x64, 0x4040 + at % 32 / 8 * 0x101);
    return fma_f16x2(twice_f16(bits<16>(g, 160)), sub_f16x2(byte, 0x64006400), 0);
  }

  static DEVICE float offset(const Group& g, int) {
    int f_m = bits<8>(g, 136);
    float f_dmin = from_f16(bits<16>(g, 176));
    return -(f_dmin * f_m);
  }

  // The same in f16, twice. A byte under 0x64 is 1024 + byte, and the product is rounded once.
  static DEVICE u32 offset_pair(const Group& g, int) {
    int at = 136;
    u32 byte = prmt(g.w[at / 32], 0x64, 0x4040 + at % 32 / 8 * 0x101);
    return fma_f16x2(twice_f16(bits<16>(g, 176)), sub_f16x2(0x64006400, byte), 0);
  }
};

// What the kernels of one matrix product hand to each other.
//
// A column is a token, or one slot of a token where there are experts. Columns come in octets, and
// each expert's start a new one.

constexpr int K = 4096, STEPS = 32;
constexpr int COLUMNS = 208;  // of a block
constexpr int SLOTS = 1;

// The steps of a row take turns: the image has them in that order, and a block takes a run of turns.
DEVICE u32 turn_of(u32 step) { return step; }
DEVICE u32 step_at(u32 turn) { return turn; }

constexpr int PANELS = 2;  // of 128 bytes for each column

// One step of eight columns in f16, as shared memory will hold it. Word t of chunk c has values
// 32t + 2c and 32t + 2c + 1, to match the weights of lane t. The swizzle is the one that wgmma knows,
// and it spreads a chunk's columns over all banks.
struct Octet {
  uint4 chunks[PANELS][8][8];

  static DEVICE int place(int column, int c) { return c / 8 * 64 + column * 8 + (c % 8 ^ column); }
  DEVICE uint4& chunk(int column, int c) { return (&chunks[0][0][0])[place(column, c)]; }
};

struct alignas(8) Column {
  float scale;  // of its sums: what brought it into range, and RMSNorm's divisor
  u32 entry;    // token * SLOTS + slot
};

// The columns of one block, from the start of an octet.
struct alignas(16) Job { u32 octet, columns, expert; };

// Two products that hand on an image agree on the places of all up to that.
struct Scratch {
  u32 octets, image_octets;
  Column* columns;
  u32* queue;  // tasks that blocks have taken beyond their first
  Octet* image;  // [turn][octet]

  DEVICE Scratch(u8* next, u32 tokens)
      : octets((tokens * SLOTS + 7) / 8), image_octets(octets) {
    auto take = [&](auto*& part, u64 count) {
      part = reinterpret_cast<decltype(+part)>(next);
      next += (count * sizeof *part + 127) / 128 * 128;
    };
    take(columns, 8 * octets);
    take(queue, 1);
    take(image, u64(image_octets) * STEPS);
  }
};

// Sizes order as their bits do. Unlike fmaxf, that keeps a NaN.
DEVICE float larger_size(float a, float b) { return as_float(max(as_bits(a) & 0x7FFFFFFF, as_bits(b) & 0x7FFFFFFF)); }
DEVICE float largest_size(float4 v) { return larger_size(larger_size(v.x, v.y), larger_size(v.z, v.w)); }

// Weights 4j to 4j + 3 as two f16 pairs.
template <class F> DEVICE uint2 to_halves(const Group& g, int j, const u32* grids) {
  if constexpr (F::FLOAT) {
    return {F::pair(g, 4 * j, grids), F::pair(g, 4 * j + 2, grids)};
  } else {
    u32 scale = F::scale_pair(g, 4 * j), offset = 0;
    if constexpr (F::OFFSET) offset = F::offset_pair(g, 4 * j);
    if constexpr (F::SMALL_HALVES) scale = fma_f16x2(scale, to_f16x2(512, 512), 0);
    uint2 codes = F::halves(g, j, grids);
    return {fma_f16x2(codes.x, scale, offset), fma_f16x2(codes.y, scale, offset)};
  }
}

constexpr int THREADS = 256, WARPS = THREADS / 32;
constexpr int N = 4096, ROWS = 128, ROW_BLOCKS = 32;
constexpr int FACTORS = 1;  // matrices that meet in one output
constexpr int TILES = ROWS * FACTORS / (16 * WARPS);  // of a warp
constexpr int SLICES = 1;  // blocks that share a row

// Of a warp's tiles and the block's octets, each laid out as mma's result.
using Sums = float[TILES][COLUMNS / 8][4];

// An octet of each warp's results, on their way out.
using Staging = float[WARPS][8][ROWS / WARPS + 4];

// A block's share of the work.
struct Task {
  Job job;
  u32 row_block, slice;
};

DEVICE Task task_at(u32 index, [[maybe_unused]] const Scratch& scratch, [[maybe_unused]] u32 tokens) {
  // Tasks go through all rows for a band of columns, which stays in L2 meanwhile.
  constexpr u32 BAND = (1024 + COLUMNS - 1) / COLUMNS;
  u32 band = index / (SLICES * ROW_BLOCKS * BAND), within = index / SLICES % (ROW_BLOCKS * BAND);
  u32 width = min(BAND, (tokens + COLUMNS - 1) / COLUMNS - band * BAND), token = (band * BAND + within % width) * COLUMNS;
  return { {token / 8, min(u32(COLUMNS), tokens - token)}, within / width, index % SLICES};
}

// Of one of a warp's tiles, in a block whose rows start at `first`.
DEVICE u32 first_row(u32 first, u32 warp, [[maybe_unused]] int tile) {
  return first + 16 * (warp * (TILES / FACTORS) + tile / FACTORS);
}

// Goes through the steps of a row in their turns.
struct Turn {
  u32 turn;

  DEVICE Turn(u32 turn) : turn(turn) {}
  DEVICE u32 step() const { return step_at(turn); }
  DEVICE void advance() { ++turn; }
};

constexpr int SLOT_BYTES = 1408;  // of a stage, for each tile

template <class F> constexpr bool FITS_A_SLOT = F::RECORDS >= 0 && F::STEP_BYTES + F::RECORDS * F::RECORD_BYTES <= SLOT_BYTES;

// As load_streaming, but from shared memory or through L1.
template <int BYTES> DEVICE void read_words(u32* to, const u8* from) {
  if constexpr (BYTES == 16) {
    uint4 four = *reinterpret_cast<const uint4*>(from);
    to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
  } else if constexpr (BYTES == 8) {
    uint2 two = *reinterpret_cast<const uint2*>(from);
    to[0] = two.x, to[1] = two.y;
  } else {
    to[0] = BYTES == 4 ? *reinterpret_cast<const u32*>(from) : BYTES == 2 ? *reinterpret_cast<const u16*>(from) : *from;
  }
}

// A warp's weights. The second format is that of its second tile. Each step of them is copied to shared
// memory, as a tile of that one step. A format too wide for that is read when it is needed.
template <class First, class Second> struct Weights {
  static constexpr int WORDS = First::PAIR_WORDS + (TILES - 1) * Second::PAIR_WORDS, DEPTH = 1;
  static constexpr bool AHEAD = false, COPIED = FITS_A_SLOT<First> && FITS_A_SLOT<Second>;

  u32 first_step, steps, lane = u32(thread_index()) % 32;
  const u32* grids;
  const u8* tiles[TILES];  // one beyond the last row repeats the first
  u32 ring[DEPTH][WORDS] = {};
  Turn now = first_step, refill = first_step + DEPTH;

  DEVICE Weights(u32 first_step, u32 steps, const u32* grids) : first_step(first_step), steps(steps), grids(grids) {}

  template <class Body> DEVICE void with_tile(int slot, int tile, Body body) {
    if (tile == 0) body(First(), ring[slot]);
    else body(Second(), ring[slot] + (TILES - 1) * (WORDS - Second::PAIR_WORDS));
  }

  DEVICE void load(int slot, int tile, u32 step) {
    with_tile(slot, tile, [&](auto format, u32* pair) {
      using F = decltype(format);
      if constexpr (COPIED) {
        return F::each_entry(1, lane / 4, 0, lane % 4, [&](auto e) {
          constexpr int BYTES = decltype(e)::BYTES;
          read_words<BYTES == 16 ? 16 : 2 * BYTES>(pair + e.pair_word, tiles[tile] + int(e.offset));
          if constexpr (BYTES == 16) read_words<16>(pair + e.pair_word + 4, tiles[tile] + int(e.offset) + 512);
        });
      }
      F::template load_pair<true>(pair, tiles[tile], STEPS, step, lane);
    });
  }

  DEVICE void begin(int tile, const u8* matrix, u32 row, u32 n) {
    with_tile(0, tile, [&](auto format, u32*) { tiles[tile] = matrix + u64(row < n ? row / 16 : 0) * format.tile_bytes(STEPS); });
#pragma unroll
    for (u32 slot = 0; AHEAD && slot < DEPTH; ++slot)
      if (slot < steps) load(slot, tile, step_at(first_step + slot));
  }

  // One step. A core opens each tile, reads it, and closes it as early as it can.
  struct Held {
    Weights& weights;
    int slot;
    u32 step;

    DEVICE void open(int tile) const { if (!AHEAD) weights.load(slot, tile, weights.now.step()); }

    // The same for operands `first` to `first + count`. Of F32 each is a plane, and they would not all fit.
    DEVICE void open(int tile, int first, int count) const {
      weights.with_tile(slot, tile, [&](auto format, u32* pair) {
        if constexpr (AHEAD || COPIED || decltype(format)::STEP_BYTES != 16 * 128 * 4 || decltype(format)::SPAN != 32) {
          if (first == 0) open(tile);
        } else {
          const u8* own = weights.tiles[tile] + weights.now.step() * format.STEP_BYTES + weights.lane * 16;
#pragma unroll
          for (int i = 2 * first; i < 2 * (first + count); ++i) load_streaming<16, true>(pair + 4 * i, own + 512 * i);
        }
      });
    }

    DEVICE void close(int tile) const {
      if (AHEAD && step + DEPTH < weights.steps) weights.load(slot, tile, weights.refill.step());
    }

    // Gives `body` the format, and this lane's groups of rows g and g + 8.
    template <class Body> DEVICE void read(int tile, Body body) const {
      weights.with_tile(slot, tile, [&](auto format, u32* pair) { body(format, format.split(pair, 0), format.split(pair, 1)); });
    }

    // The tensor cores' operand for chunks 2u and 2u + 1.
    DEVICE void operand(int tile, int u, u32 (&a)[4]) const {
      read(tile, [&](auto format, const Group& low, const Group& high) {
        using F = decltype(format);
        uint2 top = to_halves<F>(low, u, weights.grids), bottom = to_halves<F>(high, u, weights.grids);
        a[0] = top.x, a[1] = bottom.x, a[2] = top.y, a[3] = bottom.y;
      });
    }

    DEVICE void halves(int tile, int u, u32 (&a)[4]) const { operand(tile, u, a); }
  };

  template <class Body> DEVICE void walk(Body body) {
#pragma unroll 1
    for (u32 base = 0; base < steps; base += DEPTH) {
#pragma unroll
      for (int slot = 0; slot < DEPTH; ++slot) {
        if (base + slot >= steps) return;
        body(base + slot, Held{*this, slot, base + slot});
        now.advance(), refill.advance();
      }
    }
  }
};

// A block stays on its multiprocessor, and takes one task after another. One warpgroup finds the tasks
// and copies their operands, so the next task's are there when the others have written their results.
constexpr int STAGES = 3;
constexpr int PLANS = 2;  // tasks that a block knows at a time
constexpr int FEEDERS = 1;  // warps

struct Plan {
  Task task;  // without columns after the last
  Column columns[COLUMNS];
};

struct Shared {
  Octet ring[STAGES][COLUMNS / 8];
  uint4 slots[STAGES][WARPS][TILES][SLOT_BYTES / 16];
  alignas(16) Staging staging;
  Plan plans[PLANS];
  // Every thread gives a signal for its own reads and writes.
  Signal full[STAGES], empty[STAGES], found[PLANS], listed[PLANS], done[PLANS];
};
static_assert(sizeof(Shared) <= 202144, "the host sized Shared differently");

// A place in a ring of that SIZE.
template <int SIZE> struct Cursor {
  u32 index = 0, round = 0;

  DEVICE void advance() {
    if (++index == SIZE) index = 0, ++round;
  }
};

template <int BYTES> DEVICE void copy_in_eight_lanes(uint4* to, const u8* from) {
  u32 own = u32(thread_index()) % 8;
#pragma unroll
  for (int i = 0; i < BYTES / 16; i += 8)
    if (i + 8 <= BYTES / 16 || i + own < BYTES / 16) copy_async(to + own + i, from + 16 * own + 16 * i);
}

template <class F> DEVICE void copy_step(uint4* slot, const u8* tile, u32 step) {
  copy_in_eight_lanes<F::STEP_BYTES>(slot, tile + step * F::STEP_BYTES);
  copy_in_eight_lanes<F::RECORDS * F::RECORD_BYTES>(slot + F::STEP_BYTES / 16, tile + STEPS * F::STEP_BYTES + F::block_of(step, 0) * F::RECORD_BYTES);
}

// A warpgroup's view of the ring.
struct Feed {
  Shared& shared;
  u32 warp, columns;
  Cursor<STAGES> next;
  u32 current, last;

  // Waits for the next step, and gives its octets.
  template <class Weights> DEVICE const Octet* take(Weights& weights) {
    await_signal(shared.full[next.index], next.round);
    last = current, current = next.index;
    next.advance();
#pragma unroll
    for (int tile = 0; Weights::COPIED && tile < TILES; ++tile) weights.tiles[tile] = reinterpret_cast<const u8*>(shared.slots[current][warp][tile]);
    return shared.ring[current];
  }

  // Each gives back a step that has been taken.
  DEVICE void free_last(bool exists) { give_signal_if(exists, shared.empty[last]); }
  DEVICE void free_current() { give_signal(shared.empty[current]); }
};

// A warpgroup's products with the first WIDTH columns, in instructions of PIECE columns. It unpacks
// each batch of them while the one before runs.
template <int WIDTH, int PIECE> struct Warpgroup {
  // Two sets of registers take turns, so a step has an even number of batches.
  static constexpr int BATCH = PANELS * TILES > 1 ? 4 : 2, BATCHES = 4 * PANELS / BATCH;

  // The operands that are still in use when a step begins. Unless the loop is seen to carry them, the
  // assembler keeps their registers free in the whole kernel.
  u32 last[BATCH][4] = {};
  bool never = shuffle(in_register(0), 0) != 0;

  // `take` waits for the step's octets, and `free_last` is called once nothing reads those of the step before.
  template <class Held, class Take, class Free> DEVICE void step(Held held, Sums& sums, Take take, Free free_last) {
    const Octet* octets;
#pragma unroll
    for (int turn = 0; turn < TILES * BATCHES; ++turn) {
      int tile = turn / BATCHES, first = turn % BATCHES * BATCH;
      u32 a[BATCH][4];
      held.open(tile, first, BATCH);
#pragma unroll
      for (int u = 0; u < BATCH; ++u) held.operand(tile, first + u, a[u]), settle(a[u]);
      if (first + BATCH == 4 * PANELS) held.close(tile);
      if (turn == 0) octets = take();
      begin_wgmma();
#pragma unroll
      for (int u = 0; u < BATCH; ++u)
#pragma unroll
        for (int octet = 0; octet < WIDTH / 8; octet += PIECE / 8)
          wgmma<PIECE>(sums[tile] + octet, a[u], octets, octet * sizeof(Octet) + 16 * Octet::place(0, 2 * (first + u)));
      commit_wgmma();
      await_wgmma<1>();
      if (turn == 0) free_last();
      if (turn == 0 && never) {
#pragma unroll
        for (int u = 0; u < BATCH; ++u) pretend_to_read(last[u]);
      }
#pragma unroll
      for (int i = 0; i < 4 * BATCH; ++i) last[i / 4][i % 4] = a[i / 4][i % 4];
    }
  }

  DEVICE void finish(Sums& sums) {
    await_wgmma<0>();
#pragma unroll
    for (int i = 0; i < TILES * WIDTH / 8; ++i) settle(sums[i / (WIDTH / 8)][i % (WIDTH / 8)]);
  }
};

struct Core {
  // The compiler lets wgmmas overlap only where no branch chooses them, so each width has its own loop.
  // An expert's tokens usually come close to the widest, and under 64 columns wgmma gets no faster.
  template <bool RAGGED, int WIDTH = COLUMNS, class Weights> static DEVICE void multiply(Weights& weights, Sums& sums, Feed& feed) {
    constexpr int NEXT = WIDTH > COLUMNS - 32 ? WIDTH - 16 : (WIDTH - 1) / 32 * 32;
    if constexpr (RAGGED && NEXT >= (COLUMNS > 64 ? 64 : 16))
      if (feed.columns <= NEXT) return multiply<RAGGED, NEXT>(weights, sums, feed);
    Warpgroup<WIDTH, WIDTH> group;
    weights.walk([&](u32 step, auto held) INLINED {
      const Octet* octets = feed.take(weights);
      group.step(held, sums, [&] { return octets; }, [&] { feed.free_last(step > 0); });
    });
    group.finish(sums);
    feed.free_current();
  }
};

template <bool B> struct Flag { static constexpr bool IS_SET = B; };

KERNEL(THREADS + 128, 1) matmul_q4_k(
    i64 tokens, u8* staged, const u8* weights0, u64 scale0, float* out0) {
  Shared& shared = shared_memory<Shared>();
  u32 thread = thread_index(), warp = shuffle(thread / 32, 0), lane = thread % 32;
  release_successor();
  if (thread < STAGES) set_up_signal(shared.full[thread], 32 + 1), set_up_signal(shared.empty[thread], THREADS);
  if (u32 i = thread - 32; i < PLANS) set_up_signal(shared.found[i], 32), set_up_signal(shared.listed[i], 32), set_up_signal(shared.done[i], THREADS + 32 * FEEDERS);
  sync_block();
  await_inputs();

  auto each_task = [&](auto body) INLINED {
#pragma unroll 1
    for (Cursor<PLANS> at;; at.advance()) {
      await_signal(shared.found[at.index], at.round);
      const Plan& plan = shared.plans[at.index];
      if (plan.task.job.columns == 0) return;
      body(plan, [&] { await_signal(shared.listed[at.index], at.round); });
      give_signal(shared.done[at.index]);
    }
  };
  // Calls `body` with the formats of a warp's tiles, and with whether their tokens differ in number.
  auto with_formats = [&]([[maybe_unused]] const Job& job, [[maybe_unused]] u32 part, auto body) INLINED {
    body(Format_Q4_K(), Format_Q4_K(), Flag<false>());
  };

  if (warp >= WARPS) {
    release_registers<40>();
    Scratch scratch(staged, tokens);
    Cursor<STAGES> to;
    auto await_room = [&] {
      if (to.round > 0) await_signal(shared.empty[to.index], to.round - 1);
    };
    if (warp == WARPS) {
      u32 tasks = ROW_BLOCKS * ((u32(tokens) + COLUMNS - 1) / COLUMNS), index = block_index();
#pragma unroll 1
      for (Cursor<PLANS> at;; at.advance()) {
        if (at.round > 0) await_signal(shared.done[at.index], at.round - 1);
        if (at.round > 0 || at.index > 0) index = 132 + shuffle(lane == 0 ? count_in(scratch.queue) : 0, 0);
        Plan& plan = shared.plans[at.index];
        const Task task = index < tasks ? task_at(index, scratch, tokens) : Task{};
        if (lane == 0) plan.task = task;
        give_signal(shared.found[at.index]);
        if (task.job.columns == 0) break;
        // Spare columns repeat the last, so that reads for them need no branch.
#pragma unroll
        for (u32 first = 0; first < COLUMNS; first += 32) {
          u32 i = first + lane;
          uint2 words = load_fresh(reinterpret_cast<const uint2*>(scratch.columns + 8 * task.job.octet + min(i, task.job.columns - 1)));
          if (i < COLUMNS) plan.columns[i] = {as_float(words.x), words.y};
        }
        give_signal(shared.listed[at.index]);
      }
    } else if (warp == WARPS + 1) {
      each_task([&](const Plan& plan, [[maybe_unused]] auto await_columns) INLINED {
        const Job job = plan.task.job;
        u32 row_block = plan.task.row_block;
  // Its rows start at `first`, in an output of `n` rows that `before` others precede.
  [[maybe_unused]] u32 part = 0, first = row_block * ROWS, n = 4096;
  [[maybe_unused]] float* out = out0;

  [[maybe_unused]] const u8* matrices[FACTORS];
  [[maybe_unused]] float scales[FACTORS];
  matrices[0] = weights0, scales[0] = as_float(scale0);
        // Eight lanes take a tile. One beyond the last row repeats the first.
        auto each_tile = [&](auto format, auto second_format, auto body) INLINED {
#pragma unroll 1
          for (u32 owner = lane / 8; owner < WARPS; owner += 4) {
            auto start = [&](auto format, int tile) {
              u32 row = first_row(first, owner, tile);
              return matrices[tile % FACTORS] + u64(row < n ? row / 16 : 0) * format.tile_bytes(STEPS);
            };
            body(format, start(format, 0), shared.slots[to.index][owner][0]);
            if (TILES > 1) body(second_format, start(second_format, 1), shared.slots[to.index][owner][TILES - 1]);
          }
        };
        with_formats(job, part, [&](auto format, auto second_format, auto) INLINED {
          constexpr bool COPIED = Weights<decltype(format), decltype(second_format)>::COPIED;
          if constexpr (!COPIED)
            each_tile(format, second_format, [&](auto format, const u8* tile, uint4*) {
              if (lane % 8 == 0) prefetch_l2(tile, format.tile_bytes(STEPS));
            });
#pragma unroll 1
          for (u32 step = 0; step < STEPS; ++step, to.advance()) {
            await_room();
            const Octet* octets = scratch.image + u64(step) * scratch.octets + job.octet;
            if (lane == 0) copy_bulk(shared.ring[to.index], octets, (job.columns + 7) / 8 * sizeof(Octet), shared.full[to.index]);
            if constexpr (COPIED) each_tile(format, second_format, [&](auto format, const u8* tile, uint4* slot) { copy_step<decltype(format)>(slot, tile, step); });
            signal_copies(shared.full[to.index]);
          }
        });
      });
    }
  } else {
    claim_registers<232>();
    Feed feed = {shared, warp};
    each_task([&](const Plan& plan, auto await_columns) INLINED {
      Sums sums = {};
      {
        const Job job = plan.task.job;
        u32 row_block = plan.task.row_block;
  // Its rows start at `first`, in an output of `n` rows that `before` others precede.
  [[maybe_unused]] u32 part = 0, first = row_block * ROWS, n = 4096;
  [[maybe_unused]] float* out = out0;

  [[maybe_unused]] const u8* matrices[FACTORS];
  [[maybe_unused]] float scales[FACTORS];
  matrices[0] = weights0, scales[0] = as_float(scale0);
        feed.columns = shuffle(job.columns, 0);
        with_formats(job, part, [&](auto format, auto second_format, auto ragged) INLINED {
          Weights<decltype(format), decltype(second_format)> weights(0, STEPS, nullptr);
#pragma unroll
          for (int tile = 0; tile < TILES; ++tile) weights.begin(tile, matrices[tile % FACTORS], first_row(first, warp, tile), n);
          Core::multiply<decltype(ragged)::IS_SET>(weights, sums, feed);
        });
      }

      // The task is read again, so that none of it takes registers meanwhile.
      await_columns();
      [[maybe_unused]] Scratch scratch(staged, tokens);
      const Job job = plan.task.job;
      const Column* columns = plan.columns;
      u32 row_block = plan.task.row_block;
  // Its rows start at `first`, in an output of `n` rows that `before` others precede.
  [[maybe_unused]] u32 part = 0, first = row_block * ROWS, n = 4096;
  [[maybe_unused]] float* out = out0;

  [[maybe_unused]] const u8* matrices[FACTORS];
  [[maybe_unused]] float scales[FACTORS];
  matrices[0] = weights0, scales[0] = as_float(scale0);
  // One output, from the scaled sums of its factors.
  auto result = [&](float y, [[maybe_unused]] u64 entry, [[maybe_unused]] u32 row) {
    return y;
  };
  // Octets go out in runs. A run's sums first take their scales and their expert's biases: a write to shared memory between them would hold up the next read.
  constexpr int OCTETS = COLUMNS / 8, RUN = 4;
  auto scale_octet = [&](int octet) INLINED {
#pragma unroll
    for (int i = 0; i < 4 * TILES; ++i) {
      int tile = i % TILES, place = i / TILES;
      Column column = columns[8 * octet + lane % 4 * 2 + place % 2];
      [[maybe_unused]] u32 row = first_row(first, warp, tile) + place / 2 * 8 + lane / 4;
      float& sum = sums[tile][octet][place];
      sum = sum * column.scale * scales[tile % FACTORS];
    }
  };

  // Through shared memory, each lane gets four neighbouring rows of OWN of an octet's columns.
  constexpr int OWN = TILES / FACTORS;
  auto& waiting = shared.staging[warp];
  u32 own_row = first_row(first, warp, 0) + lane % (4 * OWN) * 4;
  auto column_of = [&](int part) { return 4 * part + lane / (4 * OWN); };
  float* rows = out;
  u32 stride = n;
  bool is_whole = stride % 4 == 0 && reinterpret_cast<u64>(rows) % 16 == 0;

#pragma unroll
  for (int start = 0; start < OCTETS; start += RUN) {
#pragma unroll
    for (int octet = start; octet < start + RUN && octet < OCTETS; ++octet) scale_octet(octet);
    float4 values[RUN][OWN];
#pragma unroll
    for (int octet = start; octet < start + RUN && octet < OCTETS; ++octet) {
#pragma unroll
      for (int i = 0; i < 4 * OWN; ++i) waiting[lane % 4 * 2 + i % 2][i / 2 * 8 + lane / 4] = sums[i / 4][octet][i % 4];
      sync_warp();
#pragma unroll
      for (int part = 0; part < OWN; ++part) values[octet - start][part] = reinterpret_cast<const float4*>(waiting[column_of(part)])[lane % (4 * OWN)];
      sync_warp();
    }
#pragma unroll
    for (int octet = start; octet < start + RUN && octet < OCTETS; ++octet) {
#pragma unroll
      for (int part = 0; part < OWN; ++part) {
        u32 column = 8 * octet + column_of(part), entry = columns[column].entry;
        float4 v = values[octet - start][part];
        v = {result(v.x, entry, min(own_row + 0, n - 1)),
             result(v.y, entry, min(own_row + 1, n - 1)),
             result(v.z, entry, min(own_row + 2, n - 1)),
             result(v.w, entry, min(own_row + 3, n - 1))};
        float* to = rows + u64(entry) * stride + own_row;
        store_if(column < job.columns && own_row < n && is_whole, reinterpret_cast<float4*>(to), v);
        if (!is_whole && column < job.columns) {
          if (own_row < n) to[0] = v.x;
          if (own_row + 1 < n) to[1] = v.y;
          if (own_row + 2 < n) to[2] = v.z;
          if (own_row + 3 < n) to[3] = v.w;
        }
      }
    }
  }
    });
  }
}
