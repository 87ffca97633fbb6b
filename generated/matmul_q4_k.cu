// The hardware primitives of sm_90a. Kernels reach the GPU through these alone.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define KERNEL(threads, resident) extern "C" __global__ void __launch_bounds__(threads, resident)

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

// Bits and bytes.

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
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

// matmul Q4_K m=1 n=4096 k=4096
// dp4a slices=8 teams=2 depth=2 waves=1 inline=1: 16-row tiles from a ring of registers, times int8 activations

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

  // The sum of SPAN codes from `first` on, each times its signed byte of `x`. Those add up to `x_sum`.
  static DEVICE int product(const Group& g, int first, const u32 (&x)[8], int x_sum, const u32*) {
    // High nibbles stay where they are, and their sum is shifted once.
    int sums[2] = {BIAS * x_sum, 0};
#pragma unroll
    for (int j = first / 4; j < (first + SPAN) / 4; ++j) sums[j % 2] = dp4a(g.w[j / 2] & 0x0F0F0F0Fu << j % 2 * 4, x[j], sums[j % 2]);
    return sums[0] + (sums[1] >> 4);
  }

  static DEVICE float scale(const Group& g, int) {
    int f_sc = bits<8>(g, 128);
    float f_d = from_f16(bits<16>(g, 160));
    return f_d * f_sc;
  }

  static DEVICE float offset(const Group& g, int) {
    int f_m = bits<8>(g, 136);
    float f_dmin = from_f16(bits<16>(g, 176));
    return -(f_dmin * f_m);
  }
};

// Activations in the form that the core multiplies.

constexpr int K = 4096, STEPS = 32, GROUPS = 4 * STEPS;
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
static_assert(sizeof(Staged) == 6144, "the host sized Staged differently");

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

constexpr int THREADS = 512, WARPS = THREADS / 32;
constexpr int ROWS = 32;  // output rows of a block
constexpr int SOURCES = 1;  // matrices that meet in one output
constexpr int SLICES = 8;  // partial sums that a core leaves for each row of each source

using Partials = float[SOURCES][SLICES][COLUMNS][ROWS];

struct Matrix {
  const u8* weights;
  int format, input;
};

template <class Body> DEVICE void with_format(int, Body body) {
  body(Format_Q4_K());
}

// A warp walks 16-row tiles of one matrix, taking every SLICES-th step. TEAMS such sets of warps
// take the block's tiles in turn. A ring of registers keeps several steps in flight, and no barrier
// interrupts it.
struct Core {
  static constexpr int TEAMS = WARPS / (SOURCES * SLICES), OWN_STEPS = (STEPS + SLICES - 1) / SLICES;
  static constexpr int MOST_TILES = (ROWS / 16 + TEAMS - 1) / TEAMS, MOST_ITEMS = MOST_TILES * OWN_STEPS;
  static_assert(ROWS % 16 == 0 && WARPS % (SOURCES * SLICES) == 0, "this core needs whole tiles, and whole teams of warps");
  static constexpr int RING_WORDS = 22;
  template <class F> static constexpr int DEPTH = RING_WORDS / F::PAIR_WORDS < 2 ? 1 : 2;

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

struct alignas(16) Shared {
  Staged staged;
  Partials partials;
  float inverse_rms[8];
};
static_assert(sizeof(Shared) <= 7200, "the host sized Shared differently");

KERNEL(THREADS, 2) matmul_q4_k(
    const u8* weights0, u64 scale0, i64 release, i64 prefetch_mb, const float* x, float* out0) {
  Shared& shared = shared_memory<Shared>();
  int thread = thread_index(), warp = thread / 32;
  if (release == 0) release_successor();
  u32 warm_steps = min(u32(STEPS), u32(prefetch_mb) * 1000000 / 294912u);

  // This block's tokens and rows.
  u32 block = block_index();
  constexpr u64 token = 0;
  constexpr int columns = 1;
  int first = block * ROWS, n = 4096;
  float* out = out0 + token * n;
  Matrix own = {weights0, 0, 0};
  float scale = as_float(scale0);
  auto matrix = [&](int) { return own; };
  int rows = 4096 % ROWS == 0 ? ROWS : min(ROWS, n - first);
  Core core(first, rows);

  // First, all that does not depend on the kernel before.
  core.request(matrix, warm_steps);
  constexpr int HELD = 1;
  Quarter quarters[HELD];
#pragma unroll
  for (int i = 0; i < HELD; ++i) quarters[i].prepare(i * THREADS + thread);

  await_inputs();
  x += token * INPUTS * K;
#pragma unroll
  for (Quarter& quarter : quarters) quarter.fetch(x, columns);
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
  sync_block();
  Operands operands = {shared.staged, nullptr};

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
    float y = sum(0) * scale;
    out[u64(column) * n + first + row] = y;
  });
}
