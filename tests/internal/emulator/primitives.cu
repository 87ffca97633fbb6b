// Calls every primitive of the prelude, so that a card can be compared with the emulator bit for bit.
// Each of 128 threads reads four random words and writes 60.

TABLE u32 SELECTORS[] = {0x3210, 0x7531, 0xB98F, 0x04C6};

struct Shared {
  uint4 copies[128];
  u64 total;
  u32 count, largest;
};

KERNEL(128, 1) primitives(const uint4* input, u32* output, u32* counter) {
  const int t = thread_index() + 128 * block_index();
  Shared& shared = shared_memory<Shared>();
  release_successor();
  u32 sizes[4] = {in_register(16)};
  settle(sizes);
  prefetch_l2(input, sizes[0]);
  prefetch_line(input + t);
  await_inputs();
  output += 60 * t;
  float4* last = reinterpret_cast<float4*>(output + 56);
  auto put = [&](u32 word) { *output++ = word; };

  u32 w[4], part[2];
  load_streaming<16>(w, input + t);
  load_streaming<8>(part, &input[t].z), put(part[1]);
  load_streaming<4>(part, &input[t].y), put(part[0]);
  load_streaming<2>(part, (const u8*)(input + t) + 6), put(part[0]);
  load_streaming<1>(part, (const u8*)(input + t) + 3), put(part[0]);
  put(load_fresh(input + t).w);

  copy_async(shared.copies + t, input + t);
  commit_copies();
  await_copies<0>();
  if (t == 0) shared.total = shared.count = shared.largest = 0;
  sync_block();
  add_atomically(&shared.total, w[0]);
  count_in(&shared.count);
  raise_atomically(&shared.largest, w[1]);
  sync_warpgroup();
  put(shared.copies[127 - t].y);
  put(shared.total >> 8);
  if (t == 0) put(arrive(counter));

  put(shuffle(w[0], w[1] % 32));
  put(shuffle_xor(w[0], 5));
  put(warp_uniform(warp_max(w[1])));
  put(funnel_right(w[0], w[1], t % 32));
  put(prmt(w[0], w[1], t < 4 ? SELECTORS[t] : w[2]));
  put(dp4a(w[0], w[1], w[2]));
  put(min(w[0], w[1]) ^ max(int(w[2]), int(w[3])));

  // Without one exponent bit, a half is finite.
  const u32 a = w[0] & 0xfbfffbff, b = w[1] & 0xfbfffbff, c = w[2] & 0xfbfffbff;
  const float x = from_f16(a), y = from_f16(b >> 16);
  put(as_bits(x));
  put(to_f16x2(x * y, fmaf(x, y, 0.1f)));
  put(sub_f16x2(a, twice_f16(b >> 16)));
  // Adding 0 makes the zeros alike. The second thread has a NaN.
  put(fma_f16x2(a, b, c) ^ fma_f16x2(from_e4m3x2(t == 1 ? 0xFF01 : w[3]), 0x3C003C00, 0));
  put(__float2int_rn(x * y));
  const float size = max_keeping_nan(fabsf(x), fabsf(y)), kept = max_keeping_nan(size, as_float(0x7FC00000));
  put(as_bits(sqrtf(fabsf(fminf(x, y))) + fmaxf(x, y) + float(rint(double(y))) + (kept != kept ? size : -1)));

  // Each identity holds within the approximations' error.
  const float small = as_float(0x3f800000 | w[3] >> 9);
  auto put_near = [&](float value, float exact) { put(fabsf(value - exact) < 1e-5f); };
  put_near(logf(fast_exp(small)), small);
  put_near(fast_divide(1, fast_rsqrt(small)), sqrtf(small));
  put_near(fast_sin(small), 2 * fast_sin(small / 2) * fast_cos(small / 2));

  // Sums of small integers are exact in any order.
  auto integers = [&](int i) { return to_f16x2(int(w[2] >> 4 * i & 15) - 8, int(w[3] >> 4 * i & 15) - 8); };
  float sums[4] = {1, 2, 3, 4};
  mma(sums, integers(0), integers(1), integers(2), integers(3), integers(4), integers(5));
  for (float sum : sums) put(__float2int_rn(sum));

  put(shared.count);
  put(shared_address(shared.copies + t) - shared_address(&shared));
  put_near(fast_exp2(small + 1), 2 * fast_exp2(small));
  sync_warp();
  load_matrices<false>(w, shared.copies + t);
  for (u32 word : w) put(word);
  load_matrices<true>(w, shared.copies + t);
  for (u32 word : w) put(word);

  int totals[4] = {1, 2, 3, 4};
  mma_int8(totals, w, a, b);
  mma_int8(totals, b, c, a);
  mma_uint8(totals, w, c, b);
  for (int total : totals) put(total);
  put(shared.largest);

  store_if(t % 2, last - 1, {4, 3, 2, float(t)});
  if (t > 0) publish(last, {1, 2, 3, float(t)}), last->x = load_published(last).w;
}
