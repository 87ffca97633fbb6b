// The hardware primitives of sm_90a. Kernels reach the GPU through these alone.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define KERNEL(threads, resident) extern "C" __global__ void __launch_bounds__(threads, resident)
#define TABLE __device__ const

// Threads and barriers. Grids and blocks have one dimension.

DEVICE int thread_index() { return threadIdx.x; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE void sync_block() { __syncthreads(); }

template <class T> DEVICE T& shared_memory() {
  extern __shared__ __align__(1024) u8 bytes[];
  return *reinterpret_cast<T*>(bytes);
}

// Between these two calls a kernel overlaps the one before it: it may read weights, but it may
// write nothing, and read that kernel's results only by polling for them.
DEVICE void release_successor() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void await_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Of two sizes. Unlike fmaxf, it keeps a NaN. Without the instruction, which came with the warp's
// reductions, sizes order as their bits do.
DEVICE float max_keeping_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Exchanges within a warp. All 32 lanes must take part.

template <class T> DEVICE T shuffle_xor(T value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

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
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int N> DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(N) : "memory"); }

// Bits and bytes.

DEVICE u32 as_bits(float value) { return __float_as_uint(value); }

// The low word of `high:low` shifted right by fewer than 32 bits.
DEVICE u32 funnel_right(u32 low, u32 high, int shift) { return __funnelshift_r(low, high, shift); }

// Each of the selector's four low nibbles picks a byte of `high:low`; with its top bit set, that
// byte's sign fills the result's byte.
DEVICE u32 prmt(u32 low, u32 high, u32 selector) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

// `sum` plus the dot product of four unsigned bytes with four signed ones.
DEVICE int dp4a(u32 unsigned_bytes, u32 signed_bytes, int sum) {
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(unsigned_bytes), "r"(signed_bytes));
  return sum;
}

// Approximate functions, good to about 2^-21. Angles lie within [-pi, pi].

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_exp(float x) { return fast_exp2(x * 1.44269504f); }

DEVICE float fast_divide(float x, float y) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
  return x * y;
}

// Small floats. An f16 travels in the low half of a word, and a pair fills one.

DEVICE float from_f16(u32 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
  return value;
}

// moe_gate_up IQ3_S m=1 n=512 k=2048 experts=8/256
// dp4a slices=4 teams=2 depth=4 waves=1 inline=1: 16-row tiles from a ring of registers, times int8 activations

// The layout of weights on the device.
//
// A matrix is a run of 16-row tiles, and a tile a run of 128-value steps. The bits of 32 values
// form a group, which a step stores as planes of 16, 8, 4, 2 and 1 bytes. In each plane, lane
// 4g + t finds group t of rows g and g + 8. What a whole block shares follows the tile's last step.

constexpr int GROUP_WORDS = 5;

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

template <int WIDTH> DEVICE u32 bits(const Group& g, int at) {
  u32 low = g.w[at / 32];
  u32 shifted = at % 32 + WIDTH > 32 ? funnel_right(low, g.w[at / 32 + 1], at % 32) : low >> at % 32;
  return shifted & ~0u >> (32 - WIDTH);
}

// Grid points, each as a byte with 128 added.
constexpr int GRID_WORDS = 512;
TABLE u32 GRIDS[GRID_WORDS] = {
    0x81818181, 0x81818183, 0x81818185, 0x8181818B, 0x8181818F, 0x81818381, 0x81818383, 0x81818385,
    0x81818389, 0x8181838D, 0x81818581, 0x81818583, 0x8181858B, 0x81818787, 0x81818981, 0x81818985,
    0x8181898B, 0x8181898F, 0x81818B83, 0x81818B87, 0x81818D81, 0x81818D85, 0x81818F83, 0x81818F89,
    0x81818F8F, 0x81838181, 0x81838183, 0x81838185, 0x81838189, 0x81838381, 0x81838383, 0x8183838B,
    0x81838581, 0x81838587, 0x8183858F, 0x81838783, 0x8183878B, 0x81838989, 0x81838D83, 0x81838D8B,
    0x81838F85, 0x81858181, 0x81858183, 0x8185818B, 0x8185818F, 0x81858381, 0x81858387, 0x8185838D,
    0x81858583, 0x8185858B, 0x81858781, 0x81858789, 0x81858985, 0x8185898B, 0x8185898F, 0x81858B83,
    0x81858B87, 0x81858F81, 0x81858F87, 0x81878187, 0x81878383, 0x8187838B, 0x81878581, 0x81878585,
    0x81878783, 0x81878787, 0x8187878D, 0x81878989, 0x81878B81, 0x81878B85, 0x81878D8F, 0x81878F83,
    0x81878F8B, 0x81898181, 0x81898387, 0x8189838F, 0x81898583, 0x81898589, 0x81898785, 0x81898981,
    0x81898987, 0x81898B83, 0x81898F81, 0x818B8185, 0x818B8189, 0x818B8581, 0x818B8585, 0x818B858D,
    0x818B8787, 0x818B8983, 0x818B898B, 0x818B898F, 0x818B8D8D, 0x818B8F87, 0x818D818D, 0x818D8383,
    0x818D8387, 0x818D8783, 0x818D8B85, 0x818D8F83, 0x818F8181, 0x818F8185, 0x818F8189, 0x818F8581,
    0x818F8585, 0x818F858D, 0x818F8787, 0x818F8B81, 0x818F8B89, 0x83818181, 0x83818183, 0x83818185,
    0x83818189, 0x83818381, 0x83818383, 0x83818387, 0x8381838B, 0x8381838F, 0x83818581, 0x83818585,
    0x83818783, 0x83818789, 0x8381878D, 0x83818B89, 0x83818B8D, 0x83818D83, 0x83818F85, 0x83838181,
    0x83838183, 0x83838187, 0x8383818D, 0x83838381, 0x83838389, 0x83838583, 0x83838781, 0x83838787,
    0x83838983, 0x83838B81, 0x83838B85, 0x83838F81, 0x83838F8D, 0x83858181, 0x83858385, 0x8385838B,
    0x8385838F, 0x83858581, 0x83858589, 0x83858785, 0x83858981, 0x83858987, 0x83858B8B, 0x83858D81,
    0x83858F85, 0x83878183, 0x83878189, 0x8387818F, 0x83878381, 0x83878387, 0x83878583, 0x8387858F,
    0x83878781, 0x83878789, 0x83878983, 0x83878D85, 0x83878F81, 0x83898187, 0x8389818B, 0x83898385,
    0x83898389, 0x83898783, 0x83898787, 0x83898985, 0x8389898D, 0x83898B81, 0x83898B89, 0x838B8183,
    0x838B8381, 0x838B8387, 0x838B8583, 0x838B8781, 0x838B8785, 0x838B8B83, 0x838D8581, 0x838D8589,
    0x838D858F, 0x838D8989, 0x838D898D, 0x838F8183, 0x838F8187, 0x838F8381, 0x838F8385, 0x838F8583,
    0x838F878B, 0x838F8983, 0x838F8D85, 0x838F8F81, 0x85818181, 0x85818183, 0x85818187, 0x8581818B,
    0x8581818F, 0x85818381, 0x85818385, 0x85818389, 0x8581838D, 0x85818583, 0x85818587, 0x8581858F,
    0x85818781, 0x85818785, 0x85818983, 0x85818987, 0x8581898B, 0x85818B81, 0x85818B85, 0x85818D8F,
    0x85818F81, 0x85818F87, 0x85818F8B, 0x85838181, 0x85838185, 0x85838381, 0x85838387, 0x8583838F,
    0x85838585, 0x8583858B, 0x85838783, 0x85838789, 0x85838985, 0x85838B83, 0x85858183, 0x85858189,
    0x8585818F, 0x85858583, 0x85858587, 0x85858781, 0x8585878F, 0x85858983, 0x85858B87, 0x85858B8F,
    0x85858F83, 0x85858F89, 0x85878181, 0x85878185, 0x8587818B, 0x85878383, 0x85878585, 0x85878589,
    0x85878783, 0x85878787, 0x85878985, 0x85878B81, 0x85878D8D, 0x85898183, 0x8589818F, 0x85898581,
    0x85898587, 0x85898785, 0x8589878B, 0x85898983, 0x85898F85, 0x85898F8B, 0x858B8189, 0x858B8383,
    0x858B8585, 0x858B878F, 0x858B8981, 0x858B8B87, 0x858B8F81, 0x858D8181, 0x858D8185, 0x858D818F,
    0x858D8583, 0x858D8B8B, 0x858D8D83, 0x858F818B, 0x858F8383, 0x858F858D, 0x858F8781, 0x858F8987,
    0x858F8B81, 0x87818185, 0x87818383, 0x87818387, 0x8781838B, 0x8781838F, 0x87818585, 0x87818783,
    0x87818787, 0x8781878B, 0x87818985, 0x87818989, 0x8781898F, 0x87818B83, 0x87818D87, 0x87818F83,
    0x87838183, 0x87838187, 0x8783818B, 0x87838389, 0x87838583, 0x87838587, 0x87838981, 0x87838D81,
    0x87838F85, 0x87838F8D, 0x87858181, 0x87858385, 0x87858581, 0x87858785, 0x87858789, 0x87858B81,
    0x87878183, 0x87878381, 0x87878389, 0x87878583, 0x87878587, 0x8787858F, 0x87878781, 0x87878983,
    0x87878987, 0x8787898F, 0x87878B8B, 0x87878F87, 0x87898187, 0x87898383, 0x8789838D, 0x87898585,
    0x87898783, 0x87898B85, 0x87898D81, 0x87898D89, 0x878B8183, 0x878B8381, 0x878B8385, 0x878B858B,
    0x878B8785, 0x878B8989, 0x878B8B8D, 0x878B8F87, 0x878D838D, 0x878D8983, 0x878F8183, 0x878F8187,
    0x878F8581, 0x878F8585, 0x878F878B, 0x89818181, 0x89818189, 0x89818385, 0x89818581, 0x89818589,
    0x8981858F, 0x89818785, 0x89818983, 0x89818B81, 0x89818F81, 0x89838185, 0x8983818F, 0x89838383,
    0x89838387, 0x89838585, 0x89838781, 0x8983878B, 0x89838987, 0x89838B83, 0x89838B8B, 0x89858183,
    0x89858187, 0x89858381, 0x8985838B, 0x89858583, 0x89858787, 0x89858981, 0x89858B8F, 0x89858D85,
    0x89858F81, 0x89878189, 0x89878383, 0x89878387, 0x89878581, 0x89878585, 0x89878783, 0x8987878B,
    0x89898181, 0x89898185, 0x89898589, 0x8989878F, 0x89898981, 0x89898F83, 0x898B818B, 0x898B818F,
    0x898B8583, 0x898B8D85, 0x898D8387, 0x898D8789, 0x898D8D81, 0x898F8381, 0x898F838B, 0x898F8781,
    0x898F8987, 0x898F8B83, 0x8B818185, 0x8B818381, 0x8B818389, 0x8B818585, 0x8B818981, 0x8B818989,
    0x8B81898F, 0x8B818B85, 0x8B818D8D, 0x8B818F89, 0x8B838183, 0x8B838187, 0x8B83818B, 0x8B838385,
    0x8B838583, 0x8B838785, 0x8B838F85, 0x8B858181, 0x8B858383, 0x8B858587, 0x8B858781, 0x8B85878D,
    0x8B858B87, 0x8B878185, 0x8B87818F, 0x8B878381, 0x8B87858F, 0x8B878989, 0x8B878B83, 0x8B878D8B,
    0x8B878F87, 0x8B898183, 0x8B898189, 0x8B898581, 0x8B898785, 0x8B89898D, 0x8B8B8385, 0x8B8B858D,
    0x8B8B8B83, 0x8B8B8B87, 0x8B8D8985, 0x8B8F8185, 0x8B8F8189, 0x8B8F8585, 0x8D818383, 0x8D818387,
    0x8D81838B, 0x8D818783, 0x8D818787, 0x8D818D81, 0x8D838181, 0x8D838581, 0x8D83858F, 0x8D838D89,
    0x8D858385, 0x8D858789, 0x8D858985, 0x8D858B8B, 0x8D858D85, 0x8D858F81, 0x8D878181, 0x8D878389,
    0x8D878583, 0x8D878981, 0x8D89858B, 0x8D898987, 0x8D898D85, 0x8D8B8181, 0x8D8B8187, 0x8D8B8789,
    0x8D8B8D81, 0x8D8D818B, 0x8D8D8981, 0x8D8F8383, 0x8D8F8387, 0x8F818181, 0x8F818189, 0x8F81818F,
    0x8F818581, 0x8F818585, 0x8F81878D, 0x8F818981, 0x8F818B89, 0x8F818D85, 0x8F838185, 0x8F838383,
    0x8F838589, 0x8F838987, 0x8F83898B, 0x8F858183, 0x8F858189, 0x8F858381, 0x8F85838D, 0x8F858583,
    0x8F858781, 0x8F858B83, 0x8F878185, 0x8F878785, 0x8F87878B, 0x8F878B87, 0x8F898183, 0x8F89818B,
    0x8F898387, 0x8F898581, 0x8F898B81, 0x8F8B8585, 0x8F8B8985, 0x8F8D8185, 0x8F8D8783, 0x8F8F8181,
};

// IQ3_S: A grid point for each 4 weights, a sign for each weight, and a 4-bit scale for each 32
struct Format_IQ3_S : Layout<14, 2, 8> {
  // A weight is scale * (byte + BIAS), with one scale for each SPAN weights.
  static constexpr bool FLOAT = false, OFFSET = false;
  static constexpr int BIAS = -128, SPAN = 32;

  // The bytes of weights 4j to 4j + 3.
  static DEVICE u32 bytes(const Group& g, int j, const u32* grids) {
    u32 points = grids[bits<9>(g, 32 + 9 * j)];
    // Inverting a byte negates its code and takes off 1, which an odd code gets back as its last bit.
    return points ^ prmt(g.w[0] << (7 - j), 0, 0xBA98) | 0x01010101;
  }

  // The same four codes as two f16 pairs.
  // Up to 15, a point's byte is an E4M3 of minus the point over 512. These are that far too small.
  static constexpr bool SMALL_HALVES = true;

  // The sum of SPAN codes from `first` on, each times its signed byte of `x`. Those add up to `x_sum`.
  static DEVICE int product(const Group& g, int first, const u32 (&x)[8], int x_sum, const u32* grids) {
    int sum = BIAS * x_sum;
#pragma unroll
    for (int j = first / 4; j < (first + SPAN) / 4; ++j) sum = dp4a(bytes(g, j, grids), x[j], sum);
    return sum;
  }

  static DEVICE float scale(const Group& g, int) {
    int f_sc = bits<4>(g, 104);
    float f_d = from_f16(bits<16>(g, 128));
    return f_d * (1 + 2 * f_sc);
  }
};

// Activations in the form that the core multiplies.

constexpr int K = 2048, STEPS = 16, GROUPS = 4 * STEPS;
constexpr int COLUMNS = 1;  // tokens that share one pass over the weights
constexpr int INPUTS = 1;   // rows of input for each token

// 32 activations in int8. It has 48 bytes, so that neighbouring lanes read different banks.
struct Int8Group {
  uint4 codes[2];
  float scale;
  int sums[2];  // of each 16 codes
  float total;  // of all 32
};

// The codes of four values, times `inverse`. Adding 1.5 * 2^23 leaves the rounded integer in the low bits.
DEVICE u32 to_int8x4(float a, float b, float c, float d, float inverse) {
  auto code = [&](float value) { return as_bits(fmaf(value, inverse, 12582912.0f)); };
  return prmt(prmt(code(a), code(b), 0x40), prmt(code(c), code(d), 0x40), 0x5410);
}

// `sum` plus one group of quantized weights times `a`.
template <class F, class Group> DEVICE float dot(const Group& g, const Int8Group& a, const u32* grids, float sum) {
  const u32 codes[8] = {a.codes[0].x, a.codes[0].y, a.codes[0].z, a.codes[0].w,
                        a.codes[1].x, a.codes[1].y, a.codes[1].z, a.codes[1].w};
  float total = 0;
#pragma unroll
  for (int first = 0; first < 32; first += F::SPAN) {
    int code_sum = F::SPAN == 32 ? a.sums[0] + a.sums[1] : F::SPAN == 16 ? a.sums[first / 16] : 0;
#pragma unroll
    for (int j = first / 4; F::SPAN < 16 && j < (first + F::SPAN) / 4; ++j) code_sum = dp4a(0x01010101, codes[j], code_sum);
    total = fmaf(F::scale(g, first), float(F::product(g, first, codes, code_sum, grids)), total);
    if constexpr (F::OFFSET) total = fmaf(F::offset(g, first), F::SPAN == 32 ? a.total : float(code_sum), total);
  }
  return fmaf(a.scale, total, sum);
}

struct alignas(16) Staged {
  Int8Group int8[INPUTS][COLUMNS][GROUPS];
};
static_assert(sizeof(Staged) == 3072, "the host sized Staged differently");

// Four lanes convert a group: lane q takes values 4q to 4q + 3, and the same 16 further.
constexpr int QUARTERS = COLUMNS * INPUTS * GROUPS * 4;

struct Quarter {
  u32 index;
  float4 values[2];

  DEVICE int q() const { return index % 4; }
  DEVICE int group() const { return index / 4 % GROUPS; }
  DEVICE int input() const { return index / (4 * GROUPS) % INPUTS; }
  DEVICE int column() const { return index / (4 * GROUPS * INPUTS); }

  DEVICE void read(float4 (&to)[2], const float* row, bool present) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      to[h] = {};
      if (present && group() < K / 32) to[h] = load_fresh(reinterpret_cast<const float4*>(row) + 8 * group() + 4 * h + q());
    }
  }

  // Needs nothing from the kernel before.
  DEVICE void prepare(u32 which) {
    index = which;
  }

  DEVICE void fetch(const float* x, int columns) { read(values, x + (column() * INPUTS + input()) * K, column() < columns); }

  // A NaN reaches the scale and so every sum.
  template <int LANES> static DEVICE float largest(const float (&v)[8]) {
    float top = 1e-30f;
#pragma unroll
    for (int i = 0; i < 8; ++i) top = max_keeping_nan(top, fabsf(v[i]));
#pragma unroll
    for (int mask = 1; mask < LANES; mask *= 2) top = max_keeping_nan(top, shuffle_xor(top, mask));
    return top;
  }

  DEVICE void store(Staged& staged) const {
    if (index / 32 * 32 >= QUARTERS) return;
    bool present = index < QUARTERS;
    float v[8] = {values[0].x, values[0].y, values[0].z, values[0].w, values[1].x, values[1].y, values[1].z, values[1].w};

    float top = largest<4>(v), inverse = fast_divide(127, top);
    u32 codes[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) codes[h] = to_int8x4(v[4 * h], v[4 * h + 1], v[4 * h + 2], v[4 * h + 3], inverse);
    int sums = dp4a(0x01010101, codes[1], 0) * 65536 + dp4a(0x01010101, codes[0], 0);
    sums += shuffle_xor(sums, 1);
    sums += shuffle_xor(sums, 2);
    if (present) {
      Int8Group& to = staged.int8[input()][column()][group()];
      u32* words = reinterpret_cast<u32*>(to.codes);
      words[q()] = codes[0], words[4 + q()] = codes[1];
      int low = short(sums), high = (sums + 32768) >> 16;
      if (q() == 0) to.scale = top * (1.0f / 127), to.sums[0] = low, to.sums[1] = high, to.total = low + high;
    }
  }
};

// What a core multiplies by, besides the weights.
struct Operands {
  const Staged& staged;
  const u32* grids;
};

// `sum` plus one group of weights times the matching group of one token's input.
template <class F> DEVICE float dot(const Group& g, const Operands& x, int input, int column, int group, float sum) {
  if constexpr (!F::FLOAT) {
    const Int8Group a = x.staged.int8[input][column][group];
    sum = dot<F>(g, a, x.grids, sum);
  }
  return sum;
}

DEVICE float sigmoid(float x) { return fast_divide(1, 1 + fast_exp(-x)); }

DEVICE float silu(float x) { return x * sigmoid(x); }

DEVICE float epilogue(float sum0, float sum1) {
  return silu(sum0) * sum1;
}

constexpr int THREADS = 512, WARPS = THREADS / 32;
constexpr int ROWS = 32;  // output rows of a block
constexpr int SOURCES = 2;  // matrices that meet in one output
constexpr int SLICES = 4;  // partial sums that a core leaves for each row of each source

using Partials = float[SOURCES][SLICES][COLUMNS][ROWS];

struct Matrix {
  const u8* weights;
  int format, input;
};

template <class Body> DEVICE void with_format(int, Body body) {
  body(Format_IQ3_S());
}

// A warp walks 16-row tiles of one matrix, taking every SLICES-th step. TEAMS such sets of warps
// take the block's tiles in turn. A ring of registers keeps several steps in flight, and no barrier
// interrupts it.
struct Core {
  static constexpr int TEAMS = WARPS / (SOURCES * SLICES), OWN_STEPS = (STEPS + SLICES - 1) / SLICES;
  static constexpr int MOST_TILES = (ROWS / 16 + TEAMS - 1) / TEAMS, MOST_ITEMS = MOST_TILES * OWN_STEPS;
  static_assert(ROWS % 16 == 0 && WARPS % (SOURCES * SLICES) == 0, "this core needs whole tiles, and whole teams of warps");
  static constexpr int RING_WORDS = 32;
  template <class F> static constexpr int DEPTH = RING_WORDS / F::PAIR_WORDS < 4 ? 1 : 4;

  u32 first_tile, lane, slice, source, team, tiles;
  Matrix own;
  u32 ring[RING_WORDS];

  DEVICE Core(u32 first, u32 rows) : first_tile(first / 16), lane(u32(thread_index()) % 32) {
    u32 warp = u32(thread_index()) / 32;
    slice = warp % SLICES, source = warp / SLICES % SOURCES, team = TEAMS > 1 ? warp / (SLICES * SOURCES) : 0;
    tiles = (rows + 15) / 16 / TEAMS + (team < (rows + 15) / 16 % TEAMS);
  }

  // One step of one of this warp's tiles. Counting costs a fraction of dividing its number, except by a
  // power of two. There it also leads the assembler to put off loads.
  static constexpr bool COUNTS = MOST_TILES > 1 && (OWN_STEPS & (OWN_STEPS - 1)) != 0;
  struct Item {
    u32 number, tile, turn;

    DEVICE Item(u32 number) : number(number), tile(MOST_TILES > 1 ? number / OWN_STEPS : 0), turn(number - tile * OWN_STEPS) {}

    // Says whether that has ended a tile.
    DEVICE bool advance() {
      bool ends = ++turn == OWN_STEPS;
      if (ends) turn = 0, ++tile;
      ++number;
      return ends;
    }
  };

  DEVICE u32 step_of(Item item) const { return slice + item.turn * SLICES; }
  DEVICE bool exists(Item item) const { return COUNTS ? item.tile < MOST_TILES && item.tile < tiles : item.number < MOST_ITEMS && item.number < tiles * OWN_STEPS; }
  DEVICE bool within_row(Item item) const { return STEPS % SLICES == 0 || step_of(item) < STEPS; }

  template <class F> DEVICE const u8* tile(u32 index) const {
    return own.weights + u64(first_tile + team) * F::tile_bytes(STEPS) + u64(index) * (TEAMS * F::tile_bytes(STEPS));
  }

  template <class F> DEVICE void load(int slot, Item& item) {
    if (exists(item) && within_row(item)) F::load_pair(ring + slot * F::PAIR_WORDS, tile<F>(item.tile), STEPS, step_of(item), lane);
    item.advance();
  }

  template <class Matrices> DEVICE void request(Matrices matrix, u32 warm_steps) {
    own = matrix(source);
    with_format(own.format, [&](auto format) {
      using F = decltype(format);
      Item next(0);
#pragma unroll
      for (int i = 0; i < DEPTH<F>; ++i) load<F>(i, next);
      // Memory would idle while this kernel waits and starts. The end of every tile comes into L2
      // meanwhile, so that afterwards L2 and memory deliver side by side.
      if (MOST_ITEMS <= DEPTH<F> || warm_steps == 0) return;
      u32 cold_bytes = (STEPS - warm_steps) * F::STEP_BYTES;
#pragma unroll 1
      for (u32 i = slice; i < tiles; i += SLICES)
        if (lane == 0) prefetch_l2(tile<F>(i) + cold_bytes, F::tile_bytes(STEPS) - cold_bytes);
    });
  }

  // Feeds each step to `add`, and each finished tile's first row to `finish`, unless there is only one.
  template <class F, class Add, class Finish> DEVICE void walk_tiles(Add add, Finish finish) {
    Item item(0), next(DEPTH<F>);
    // In a loop, the compiler would unpack in advance the slots that are never refilled, and spill them.
#pragma unroll(MOST_ITEMS < 2 * DEPTH<F> ? 2 : 1)
    for (u32 base = 0; base < MOST_ITEMS; base += DEPTH<F>) {
#pragma unroll
      for (int i = 0; i < DEPTH<F>; ++i) {
        if constexpr (!COUNTS) item = Item(base + i), next = Item(base + i + DEPTH<F>);
        if (!exists(item)) return;
        const u32* pair = ring + i * F::PAIR_WORDS;
        if (within_row(item)) add(F::split(pair, 0), F::split(pair, 1), step_of(item));
        load<F>(i, next);
        if (u32 own_tile = item.tile; item.advance() && MOST_TILES > 1) finish((team + own_tile * TEAMS) * 16);
      }
    }
  }

  template <class F, class Add, class Finish> DEVICE void walk(Add add, Finish finish) {
    walk_tiles<F>(add, finish);
    if (MOST_TILES == 1 && tiles > 0) finish(team * 16);
  }

  template <class F> DEVICE void multiply_in_lanes(const Operands& x, Partials& partials) {
    float sums[COLUMNS][2] = {};
    walk<F>(
        [&](const Group& low, const Group& high, int step) {
#pragma unroll
          for (int c = 0; c < COLUMNS; ++c) {
            sums[c][0] = dot<F>(low, x, own.input, c, 4 * step + lane % 4, sums[c][0]);
            sums[c][1] = dot<F>(high, x, own.input, c, 4 * step + lane % 4, sums[c][1]);
          }
        },
        [&](int row) {
          // Even lanes collect the low row and odd lanes the high one, which halves the shuffles.
          bool odd = lane % 2;
          float totals[COLUMNS];
#pragma unroll
          for (int c = 0; c < COLUMNS; ++c) {
            totals[c] = (odd ? sums[c][1] : sums[c][0]) + shuffle_xor(odd ? sums[c][0] : sums[c][1], 1);
            totals[c] += shuffle_xor(totals[c], 2);
            sums[c][0] = sums[c][1] = 0;
          }
          // With a branch between two shuffles, the compiler would split the warp across them.
          if (lane % 4 >= 2) return;
#pragma unroll
          for (int c = 0; c < COLUMNS; ++c) partials[source][slice][c][row + 8 * odd + lane / 4] = totals[c];
        });
  }

  template <class Matrices> DEVICE void multiply(Matrices, const Operands& x, Partials& partials) {
    with_format(own.format, [&](auto format) {
      using F = decltype(format);
      multiply_in_lanes<F>(x, partials);
    });
  }
};

constexpr int EXPERTS = 256, USED = 8, TABLES = 2;
constexpr int SLOTS = USED;

struct alignas(16) Expert {
  const u8* weights;
  float scale;
};

// The tables are copied in before the ids are known, which takes a load off the path from id to weights.
struct Routing {
  Expert experts[TABLES][EXPERTS + 1];
  u32 ids[32];
  float shares[32];
};

DEVICE void copy_table(Expert* to, const Expert* from) {
#pragma unroll
  for (int i = 0; i < EXPERTS; i += THREADS)
    if (int id = i + thread_index(); id < EXPERTS) copy_async(reinterpret_cast<uint4*>(to + id), from + id);
}

// One warp reads the caller's choice. An id beyond the table is reported, and never leads outside it.
DEVICE void route(Routing& routing, const u32* ids, u32* fault) {
  int lane = thread_index() % 32;
  if (lane >= USED) return;
  u32 id = load_fresh(ids + lane);
  if (id >= EXPERTS) *fault = 1;
  routing.ids[lane] = min(id, u32(EXPERTS - 1));
}

struct alignas(16) Shared {
  Staged staged;
  Routing routing;
  u32 grids[GRID_WORDS];
  Partials partials;
  float inverse_rms[8];
};
static_assert(sizeof(Shared) <= 14656, "the host sized Shared differently");

KERNEL(THREADS, 2) moe_gate_up_iq3_s(
    const Expert* table0, const Expert* table1, const u32* ids, u32* fault, i64 release, i64 prefetch_mb,
    const float* x, float* out0) {
  Shared& shared = shared_memory<Shared>();
  int thread = thread_index(), warp = thread / 32;
  if (release == 0) release_successor();
  u32 warm_steps = min(u32(STEPS), u32(prefetch_mb) * 1000000 / 450560u);

  // This block's tokens and rows.
  u32 block = block_index();
  constexpr u64 token = 0;
  constexpr int columns = 1;
  int slot = block / 16, first = block % 16 * ROWS, n = 512;
  float* out = out0 + (token * SLOTS + slot) * n;
  auto expert = [&](int up) { return shared.routing.experts[up][shared.routing.ids[slot]]; };
  auto matrix = [&](int up) {
    return Matrix{expert(up).weights, 0, 0};
  };
  int rows = 512 % ROWS == 0 ? ROWS : min(ROWS, n - first);
  Core core(first, rows);

  // First, all that does not depend on the kernel before.
  copy_table(shared.routing.experts[0], table0);
  copy_table(shared.routing.experts[1], table1);
  commit_copies();
  constexpr int HELD = 1;
  Quarter quarters[HELD];
#pragma unroll
  for (int i = 0; i < HELD; ++i) quarters[i].prepare(i * THREADS + thread);
#pragma unroll
  for (int i = 0; i < GRID_WORDS; i += THREADS)
    if (i + thread < GRID_WORDS) shared.grids[i + thread] = GRIDS[i + thread];

  await_inputs();
  x += token * INPUTS * K;
#pragma unroll
  for (Quarter& quarter : quarters) quarter.fetch(x, columns);
  if (warp == WARPS - 1) route(shared.routing, ids + token * USED, fault);
  constexpr int OUTPUTS = (COLUMNS * ROWS + THREADS - 1) / THREADS;
  auto each_output = [&](auto body) {
#pragma unroll
    for (int i = 0; i < OUTPUTS; ++i) {
      int column = (i * THREADS + thread) / ROWS, row = (i * THREADS + thread) % ROWS;
      if (column < columns && row < rows) body(i, column, row);
    }
  };
#pragma unroll
  for (const Quarter& quarter : quarters) quarter.store(shared.staged);
#pragma unroll 1
  for (int done = HELD * THREADS; done < QUARTERS; done += HELD * THREADS) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) quarters[i].prepare(done + i * THREADS + thread), quarters[i].fetch(x, columns);
#pragma unroll
    for (int i = 0; i < HELD; ++i) quarters[i].store(shared.staged);
  }
  // Loads queue up, so a barrier after them would keep the first warp from working until the last had asked.
  await_copies<0>();
  sync_block();
  core.request(matrix, warm_steps);
  Operands operands = {shared.staged, shared.grids};

  if (release == 1) release_successor();
  core.multiply(matrix, operands, shared.partials);
  if (release == 2) release_successor();
  sync_block();

  each_output([&](int, int column, int row) {
    auto sum = [&](int source) {
      float total = shared.partials[source][0][column][row];
#pragma unroll
      for (int slice = 1; slice < SLICES; ++slice) total += shared.partials[source][slice][column][row];
      return total;
    };
    float y = sum(0) * expert(0).scale;
    float up = sum(1) * expert(1).scale;
    out[u64(column) * n + first + row] = epilogue(y, up);
  });
}
