// The primitives of prelude.h in which a warp's lanes share matrices. PTX leaves the order and rounding
// of a product's sum open; here it is rounded once.

namespace {

// Puts a pair of f16 where `mma` has this lane's word `index` of a.
void offer_pair(float (*matrix)[64], int index, u32 pair, float (*value)(u32) = from_f16) {
  float* to = &matrix[own_lane() / 4 + index % 2 * 8][own_lane() % 4 * 2 + index / 2 * 8];
  to[0] = value(pair), to[1] = value(pair >> 16);
}

// Adds this lane's four results, given its two columns of b.
template <int K> void accumulate(float (&c)[4], const Offers& offers, const float (*columns)[64]) {
  for (int i = 0; i < 4; ++i) {
    const float *row = offers.a[own_lane() / 4 + i / 2 * 8], *column = columns[i % 2];
    double sum = c[i];
    for (int j = 0; j < K; ++j) sum += row[j] * column[j];
    c[i] = sum;
  }
}

u16 element(emulated::Panels matrix, int row, int value) {
  u8* shared = worker->grid->shared;
  u64 at = matrix.start - shared + row / 8 * matrix.stride + value / 64 * 1024 + row % 8 * 128 + value % 64 * 2;
  const u8* swizzled = shared + (at ^ (at >> 3 & 0x70));
  check_access(swizzled, 2, Space::shared);
  return *reinterpret_cast<const u16*>(swizzled);
}

float from_e4m3(u32 byte) { return from_f16(from_e4m3x2(byte & 0xff)) * 256; }
float from_int8(u32 byte) { return static_cast<signed char>(byte); }
float from_uint8(u32 byte) { return byte & 0xff; }

// As `offer_pair`, for four bytes.
void offer_bytes(float (*matrix)[64], int index, u32 bytes, float (*value)(u32)) {
  float* to = &matrix[own_lane() / 4 + index % 2 * 8][own_lane() % 4 * 4 + index / 2 * 16];
  for (int i = 0; i < 4; ++i) to[i] = value(bytes >> 8 * i);
}

void multiply_bytes(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, float (*of_a)(u32), float (*of_b)(u32), int line) {
  Offers& offers = worker->offers[worker->round];
  for (int i = 0; i < 4; ++i) offer_bytes(offers.a, i, a[i], of_a);
  offer_bytes(offers.b, 0, b0, of_b), offer_bytes(offers.b, 2, b1, of_b);
  suspend(State::at_exchange, line);
  accumulate<32>(c, offers, offers.b + own_lane() % 4 * 2);
}

// A float holds a sum of 32 such products exactly.
void multiply_integers(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, float (*of_a)(u32), int line) {
  float sums[4] = {};
  multiply_bytes(sums, a, b0, b1, of_a, from_int8, line);
  for (int i = 0; i < 4; ++i) c[i] = u32(c[i]) + u32(int(sums[i]));
}

float from_ue4m3(u32 bits) { return (bits & 0xff) >= 0x7f ? __builtin_nanf("") : as_float((bits & 0x7f) << 20) * 0x1p120f; }

}  // namespace

void emulated::load_matrices(u32 (&to)[4], const void* row, bool transposed, int line) {
  check_access(row, 16, Space::shared);
  // Each lane reads its row now, before an early lane can go on to overwrite it.
  Offers& offers = worker->offers[worker->round];
  memcpy(offers.rows[own_lane()], row, 16);
  suspend(State::at_exchange, line);
  const int g = own_lane() / 4, k = own_lane() % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    auto value = [&](int k) -> u32 { return transposed ? offers.rows[8 * i + k][g] : offers.rows[8 * i + g][k]; };
    to[i] = value(k) | value(k + 1) << 16;
  }
}

void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1, int line) {
  Offers& offers = worker->offers[worker->round];
  offer_pair(offers.a, 0, a0), offer_pair(offers.a, 1, a1), offer_pair(offers.a, 2, a2), offer_pair(offers.a, 3, a3);
  offer_pair(offers.b, 0, b0), offer_pair(offers.b, 2, b1);
  suspend(State::at_exchange, line);
  accumulate<16>(c, offers, offers.b + own_lane() % 4 * 2);
}

void mma_bf16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, int line) {
  auto value = [](u32 bits) { return as_float(bits << 16); };
  Offers& offers = worker->offers[worker->round];
  for (int i = 0; i < 4; ++i) offer_pair(offers.a, i, a[i], value);
  offer_pair(offers.b, 0, b0, value), offer_pair(offers.b, 2, b1, value);
  suspend(State::at_exchange, line);
  accumulate<16>(c, offers, offers.b + own_lane() % 4 * 2);
}

void emulated::load_panels(u32 (&a)[4], Panels from) {
  check_access(from.start, 16, Space::shared);
  for (int i = 0; i < 4; ++i) {
    int row = worker->running / LANES % 4 * 16 + own_lane() / 4 + i % 2 * 8, k = own_lane() % 4 * 2 + i / 2 * 8;
    a[i] = element(from, row, k) | element(from, row, k + 1) << 16;
  }
}

void emulated::wgmma(float (*c)[4], const u32 (&a)[4], Panels b, int octets, int line) {
  check_access(b.start, 16, Space::shared);
  Offers& offers = worker->offers[worker->round];
  for (int i = 0; i < 4; ++i) offer_pair(offers.a, i, a[i]);
  for (int column = own_lane(); column < 8 * octets; column += LANES)
    for (int k = 0; k < 16; ++k) offers.b[column][k] = from_f16(b.transposed ? element(b, k, column) : element(b, column, k));
  suspend(State::at_exchange, line);
  for (int octet = 0; octet < octets; ++octet) accumulate<16>(c[octet], offers, offers.b + 8 * octet + own_lane() % 4 * 2);
}

void emulated::wgmma_fp8(float (*c)[4], const u32 (&a)[4], Panels b, int octets, int line) {
  check_access(b.start, 16, Space::shared);
  Offers& offers = worker->offers[worker->round];
  for (int i = 0; i < 4; ++i) offer_bytes(offers.a, i, a[i], from_e4m3);
  for (int column = own_lane(); column < 8 * octets; column += LANES)
    for (int k = 0; k < 32; ++k) offers.b[column][k] = from_e4m3(element(b, column, k / 2) >> k % 2 * 8);
  suspend(State::at_exchange, line);
  for (int octet = 0; octet < octets; ++octet) accumulate<32>(c[octet], offers, offers.b + 8 * octet + own_lane() % 4 * 2);
}

void mma_fp8(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, int line) { multiply_bytes(c, a, b0, b1, from_e4m3, from_e4m3, line); }

void mma_int8(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, int line) { multiply_integers(c, a, b0, b1, from_int8, line); }
void mma_uint8(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, int line) { multiply_integers(c, a, b0, b1, from_uint8, line); }

void mma_fp4(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, u32 a_scales, u32 b_scales, int line) {
  const int g = own_lane() / 4, t = own_lane() % 4;
  const u32 scales[] = {shuffle(a_scales, 4 * g, line), shuffle(a_scales, 4 * g + 1, line), shuffle(b_scales, 4 * g, line)};
  Offers& offers = worker->offers[worker->round];
  auto offer = [&](float* row, int k, u32 codes, u32 scales) {
    const float sizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6}, scale = from_ue4m3(scales >> k / 16 * 8);
    for (int i = 0; i < 8; ++i, codes >>= 4) row[k + i] = (codes & 8 ? -scale : scale) * sizes[codes & 7];
  };
  for (int i = 0; i < 4; ++i) offer(offers.a[g + i % 2 * 8], 8 * t + i / 2 * 32, a[i], scales[i % 2]);
  offer(offers.b[g], 8 * t, b0, scales[2]), offer(offers.b[g], 8 * t + 32, b1, scales[2]);
  suspend(State::at_exchange, line);
  accumulate<64>(c, offers, offers.b + 2 * t);
}
