// The host's version of templates/cuda/prelude.cuh.tera, and of the CUDA built-ins that kernels use.
// Every kernel compiles it, so it includes nothing and leaves all real work to the runtime.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE inline
#define INLINED
#define KERNEL(threads, resident) constexpr u32 emulated_thread_limit = (threads); static void
#define TABLE static const

#define EXPORTED __attribute__((visibility("default")))
// For a function whose result, within one thread, follows from its arguments.
#define STATELESS EXPORTED __attribute__((const))

// CUDA's built-ins.

struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

#define MIN_AND_MAX(Result, A, B)                                                \
  inline Result min(A a, B b) { return Result(a) < Result(b) ? a : b; }          \
  inline Result max(A a, B b) { return Result(a) < Result(b) ? b : a; }
MIN_AND_MAX(int, int, int)
MIN_AND_MAX(u32, u32, u32)
MIN_AND_MAX(u32, int, u32)
MIN_AND_MAX(u32, u32, int)
MIN_AND_MAX(i64, i64, i64)
MIN_AND_MAX(u64, u64, u64)
#undef MIN_AND_MAX

inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
inline float fminf(float a, float b) { return __builtin_fminf(a, b); }
inline float fabsf(float x) { return __builtin_fabsf(x); }
inline float sqrtf(float x) { return __builtin_sqrtf(x); }
inline float logf(float x) { return __builtin_logf(x); }
inline float erff(float x) { return __builtin_erff(x); }
inline float floorf(float x) { return __builtin_floorf(x); }
inline float rintf(float x) { return __builtin_rintf(x); }
inline double rint(double x) { return __builtin_rint(x); }
STATELESS int __float2int_rn(float x);

// What the templates below ask of the runtime. `line` is where a thread waits: the lanes of a warp
// must all wait at the same one.
namespace emulated {
STATELESS void* shared_memory(u64 bytes);
EXPORTED u64 shuffle(u64 value, int lane, int line);
EXPORTED u64 shuffle_xor(u64 value, int mask, int line);
EXPORTED void load(void* to, const void* from, int bytes);
EXPORTED void await_copies(int pending);
EXPORTED void load_matrices(u32 (&to)[4], const void* row, bool transposed, int line);
// A matrix in shared memory, as wgmma's descriptors have it.
struct Panels { const u8* start; int stride; bool transposed; };
EXPORTED void load_panels(u32 (&a)[4], Panels from);
EXPORTED void wgmma(float (*c)[4], const u32 (&a)[4], Panels b, int octets, int line);
EXPORTED void wgmma_fp8(float (*c)[4], const u32 (&a)[4], Panels b, int octets, int line);

template <class T> inline T exchange(u64 (*how)(u64, int, int), T value, int choice, int line) {
  static_assert(sizeof(T) <= 8, "a shuffle moves at most eight bytes");
  u64 bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  bits = how(bits, choice, line);
  __builtin_memcpy(&value, &bits, sizeof(T));
  return value;
}
}  // namespace emulated

// Threads and barriers. Kernels run one after another, and so do blocks.

STATELESS int thread_index();
STATELESS u32 block_index();
EXPORTED void sync_block(int line = __builtin_LINE());
inline void sync_warp(int line = __builtin_LINE()) { emulated::shuffle(0, 0, line); }
EXPORTED void sync_warpgroup(int line = __builtin_LINE());

template <class T> inline T& shared_memory() {
  return *static_cast<T*>(emulated::shared_memory(sizeof(T)));
}

inline void release_successor() {}
inline void await_inputs() {}

EXPORTED u32 arrive(u32* counter);
EXPORTED void add_atomically(u64* to, u64 amount);
inline void raise_atomically(u32* to, u32 least) { *to = max(*to, least); }
inline u32 count_in(u32* counter, u32 amount = 1) { return __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED); }

inline float max_keeping_nan(float a, float b) { return a != a || a > b ? a : b; }

// Exchanges within a warp.

template <class T> inline T shuffle(T value, int lane, int line = __builtin_LINE()) {
  return emulated::exchange(emulated::shuffle, value, lane, line);
}
template <class T> inline T shuffle_xor(T value, int mask, int line = __builtin_LINE()) {
  return emulated::exchange(emulated::shuffle_xor, value, mask, line);
}
EXPORTED u32 warp_max(u32 value, int line = __builtin_LINE());
inline u32 warp_uniform(u32 value) { return value; }

// Memory.

template <int BYTES, bool REUSED = false> inline void load_streaming(u32* to, const void* from) {
  static_assert(BYTES == 1 || BYTES == 2 || BYTES == 4 || BYTES == 8 || BYTES == 16);
  *to = 0;
  emulated::load(to, from, BYTES);
}

template <class T> inline T load_fresh(const T* from) {
  T value;
  emulated::load(&value, from, sizeof(T));
  return value;
}

inline void store_if(bool condition, float4* to, float4 value) { if (condition) *to = value; }
inline void publish(float4* to, float4 value) { *to = value; }
template <class T> inline T load_published(const T* from) { return load_fresh(from); }

// A prefetch never faults on a card, but one outside its buffer is a mistake all the same.
inline void prefetch_l2(const void* from, u32 bytes) {
  u32 ends[4];
  load_streaming<16>(ends, from);
  load_streaming<16>(ends, static_cast<const u8*>(from) + bytes - 16);
}

inline void prefetch_line(const void* at) { load_fresh(static_cast<const u8*>(at)); }

inline u32 in_register(u32 constant) { return constant; }
template <class T> inline void settle(T (&)[4]) {}

EXPORTED void copy_async(uint4* to, const void* from);
EXPORTED void commit_copies();
template <int N> inline void await_copies() { emulated::await_copies(N); }

template <bool TRANSPOSED> inline void load_matrices(u32 (&to)[4], const void* row, int line = __builtin_LINE()) {
  emulated::load_matrices(to, row, TRANSPOSED, line);
}

// Bits and bytes.

inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
inline u32 funnel_right(u32 low, u32 high, int shift) { return (u64(high) << 32 | low) >> (shift & 31); }
STATELESS u32 prmt(u32 low, u32 high, u32 selector);
STATELESS int dp4a(u32 unsigned_bytes, u32 signed_bytes, int sum);

// Approximate functions, which are exact here.

inline float fast_exp2(float x) { return __builtin_exp2f(x); }
inline float fast_exp(float x) { return __builtin_expf(x); }
inline float fast_divide(float x, float y) { return fabsf(y) > 0x1p126f ? x * (0 / y) : x / y; }
inline float fast_rsqrt(float x) { return 1 / sqrtf(x); }
inline float fast_sin(float angle) { return __builtin_sinf(angle); }
inline float fast_cos(float angle) { return __builtin_cosf(angle); }

// Small floats.

STATELESS float from_f16(u32 bits);
STATELESS u32 to_f16x2(float low, float high);
inline u32 twice_f16(u32 bits) { return (bits & 0xffff) * 0x10001; }
STATELESS u32 sub_f16x2(u32 a, u32 b);
STATELESS u32 fma_f16x2(u32 a, u32 b, u32 c);
STATELESS u32 from_e4m3x2(u32 bytes);
inline uint2 from_e4m3x4(u32 bytes) { return {fma_f16x2(from_e4m3x2(bytes), 0x5C005C00, 0), fma_f16x2(from_e4m3x2(bytes >> 16), 0x5C005C00, 0)}; }
EXPORTED void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1, int line = __builtin_LINE());

EXPORTED void mma_bf16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, int line = __builtin_LINE());
EXPORTED void mma_int8(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, int line = __builtin_LINE());
EXPORTED void mma_uint8(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, int line = __builtin_LINE());
inline void mma_int8(int (&c)[4], u32 a0, u32 a1, u32 b, int line = __builtin_LINE()) { mma_int8(c, {a0, a1, 0, 0}, b, 0, line); }
STATELESS u32 to_e4m3x4(u32 low, u32 high);
EXPORTED void mma_fp8(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, int line = __builtin_LINE());
EXPORTED void mma_fp4(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, u32 a_scales, u32 b_scales, int line = __builtin_LINE());

// Only differences between two of these mean anything.
inline u32 shared_address(const void* at) { return reinterpret_cast<u64>(at); }

// Signals, bulk copies and wgmma. Copies and products end at once.

struct alignas(8) Signal { u16 count, missing; u32 round; };

inline void set_up_signal(Signal& signal, u32 count) { signal = {u16(count), u16(count), 0}; }
EXPORTED void give_signal(Signal& signal);
inline void give_signal_if(bool condition, Signal& signal) { if (condition) give_signal(signal); }
EXPORTED void await_signal(Signal& signal, u32 round, int line = __builtin_LINE());
EXPORTED void copy_bulk(void* to, const void* from, u32 bytes, Signal& signal);
inline void signal_copies(Signal& signal) { commit_copies(), await_copies<0>(), give_signal(signal); }

template <int COUNT> inline void release_registers() {}
template <int COUNT> inline void claim_registers() {}

inline void begin_wgmma() {}
inline void commit_wgmma() {}
template <int PENDING> inline void await_wgmma() {}
inline void pretend_to_read(const u32 (&)[4]) {}
template <int N, bool FP8 = false, bool ADDS = true>
inline void wgmma(float (*c)[4], const u32 (&a)[4], const void* b, u32 offset, int line = __builtin_LINE()) {
  static_assert(N == 8 || N % 16 == 0 && N <= 256);
  for (int i = 0; !ADDS && i < N / 2; ++i) c[i / 4][i % 4] = 0;
  (FP8 ? emulated::wgmma_fp8 : emulated::wgmma)(c, a, {static_cast<const u8*>(b) + offset, FP8 ? 1024 : 2048, false}, N / 8, line);
}

template <int N, int STRIDE>
inline void wgmma_of_rows(float (*c)[4], const void* a, const void* b, u32 offset, bool adds, int line = __builtin_LINE()) {
  static_assert(N == 32 || N == 64 || N == 80 || N == 128);
  u32 own[4];
  emulated::load_panels(own, {static_cast<const u8*>(a) + offset, STRIDE, false});
  if (!adds) __builtin_memset(c, 0, N / 8 * sizeof *c);
  emulated::wgmma(c, own, {static_cast<const u8*>(b) + offset, STRIDE, false}, N / 8, line);
}

template <int N, int STRIDE>
inline void wgmma_of_columns(float (*c)[4], const u32 (&a)[4], const void* b, u32 offset, int line = __builtin_LINE()) {
  static_assert(N == 64 || N == 128 || N == 256);
  emulated::wgmma(c, a, {static_cast<const u8*>(b) + offset, STRIDE, true}, N / 8, line);
}

// The way in. `EXPORT_KERNEL(name)` follows each body.
namespace emulated {
struct Kernel {
  void (*enter)(const u64* arguments);
  u32 parameters;
  u32 thread_limit;
};

template <class P> inline P take(const u64*& arguments) {
  static_assert(sizeof(P) == 8, "a kernel's parameters are eight bytes wide");
  return __builtin_bit_cast(P, *arguments++);
}

// Braces evaluate from left to right, which a call's parentheses need not.
struct Call {
  template <class... P> Call(void (*kernel)(P...), P... values) { kernel(values...); }
};
template <class... P> inline void call(void (*kernel)(P...), const u64* arguments) {
  Call{kernel, take<P>(arguments)...};
}
template <class... P> constexpr u32 count_parameters(void (*)(P...)) { return sizeof...(P); }
}  // namespace emulated

#define EXPORT_KERNEL(name)                                            \
  extern "C" EXPORTED const emulated::Kernel emulated_kernel = {       \
      [](const u64* arguments) { emulated::call(name, arguments); },   \
      emulated::count_parameters(name), emulated_thread_limit};
