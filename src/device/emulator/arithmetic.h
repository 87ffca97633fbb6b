// The primitives of prelude.h that only compute, bit for bit as PTX defines them.

int __float2int_rn(float x) {
  if (x != x) return 0;
  if (x >= 0x1p31f) return 0x7fffffff;
  return x <= -0x1p31f ? -0x7fffffff - 1 : int(__builtin_lrintf(x));
}

u32 prmt(u32 low, u32 high, u32 selector) {
  u64 bytes = u64(high) << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; ++i) {
    u32 nibble = selector >> 4 * i;
    u32 byte = u8(bytes >> 8 * (nibble & 7));
    if (nibble & 8) byte = byte & 0x80 ? 0xff : 0;
    result |= byte << 8 * i;
  }
  return result;
}

int dp4a(u32 unsigned_bytes, u32 signed_bytes, int sum) {
  u32 wrapping = sum;
  for (int i = 0; i < 32; i += 8)
    wrapping += u8(unsigned_bytes >> i) * static_cast<signed char>(signed_bytes >> i);
  return wrapping;
}

float from_f16(u32 bits) {
  u32 sign = (bits & 0x8000) << 16, magnitude = bits & 0x7fff;
  if (magnitude < 0x400) return as_float(sign | as_bits(magnitude * 0x1p-24f));
  u32 rebias = magnitude < 0x7c00 ? 127 - 15 : 255 - 31;
  return as_float(sign | ((magnitude << 13) + (rebias << 23)));
}

// Rounds to nearest, ties to even. Sums and products of f16 values that come near a tie are exact
// in a double, so their one rounding is this.
static u32 to_f16(double value) {
  if (value != value) return 0x7fff;
  u64 bits = __builtin_bit_cast(u64, value);
  u32 sign = bits >> 48 & 0x8000;
  double magnitude = __builtin_fabs(value);
  if (magnitude >= 65520) return sign | 0x7c00;
  int exponent = max(int(bits >> 52 & 0x7ff) - 1023, -14);
  double per_last_place = __builtin_bit_cast(double, u64(1023 + 10 - exponent) << 52);
  // The significand's leading one, and any carry out of it, add to the exponent field.
  return sign | (((exponent + 14) << 10) + __builtin_lrint(magnitude * per_last_place));
}

u32 to_f16x2(float low, float high) { return to_f16(low) | to_f16(high) << 16; }

u32 sub_f16x2(u32 a, u32 b) {
  auto half = [&](int at) { return to_f16(double(from_f16(a >> at)) - from_f16(b >> at)) << at; };
  return half(0) | half(16);
}

u32 fma_f16x2(u32 a, u32 b, u32 c) {
  auto half = [&](int at) {
    return to_f16(double(from_f16(a >> at)) * from_f16(b >> at) + from_f16(c >> at)) << at;
  };
  return half(0) | half(16);
}

u32 from_e4m3x2(u32 bytes) {
  auto half = [](u32 byte) { return (byte & 0x7f) == 0x7f ? 0x7fff : (byte & 0x80) << 8 | (byte & 0x7f) << 7; };
  return half(bytes) | half(bytes >> 8) << 16;
}

u32 to_e4m3x4(u32 low, u32 high) {
  auto byte = [](u32 half) -> u32 {
    float size = fabsf(from_f16(half));
    if (size != size) return 0x7f;
    size = fminf(size, 448);
    int exponent = max(int(as_bits(size) >> 23) - 127, -6);
    return (half >> 8 & 0x80) | (((exponent + 6) << 3) + __builtin_lrintf(size * as_float((127 + 3 - exponent) << 23)));
  };
  return byte(low) | byte(low >> 16) << 8 | byte(high) << 16 | byte(high >> 16) << 24;
}
