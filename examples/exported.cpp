// Runs an exported indexed MoE product, and checks it against a plain reference.
//
//   kgen export --op moe_matmul --format Q4_0 --shape 5,200,512 --out kernels
//   nvcc -std=c++17 -arch=sm_90a --fmad=false -Ikernels examples/exported.cpp kernels/*.cu -o exported

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "kgen_moe_matmul_q4_0_m5_n200_k512_8of256.h"

#define FUNCTION(name) kgen_moe_matmul_q4_0_m5_n200_k512_8of256_##name
#define CONSTANT(name) KGEN_MOE_MATMUL_Q4_0_M5_N200_K512_8OF256_##name

constexpr int N = CONSTANT(N), K = CONSTANT(K), EXPERTS = CONSTANT(EXPERTS), USED = CONSTANT(USED), TOKENS = 5;

// Of the root of a sum's squared terms. Activations in int8 cost about 0.004 of it.
constexpr double TOLERANCE = 0.03;

// Q4_0: an f16 scale and 32 codes, of which the low nibbles are the first 16.
struct Block {
  uint16_t scale;
  uint8_t codes[16];

  // The scales here are all positive and normal.
  double value(int i) const {
    return std::ldexp(1024 + scale % 1024, scale / 1024 - 25) * ((codes[i % 16] >> i / 16 * 4 & 15) - 8);
  }
};

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::fprintf(stderr, "CUDA failed: %s\n", cudaGetErrorString(status));
  std::exit(1);
}

template <class T> T* allocate(size_t count) {
  void* memory = nullptr;
  if (count > 0) check(cudaMalloc(&memory, count * sizeof(T)));
  return static_cast<T*>(memory);
}

template <class T> T* to_device(const std::vector<T>& values, cudaStream_t stream) {
  T* memory = allocate<T>(values.size());
  check(cudaMemcpyAsync(memory, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice, stream));
  check(cudaStreamSynchronize(stream));
  return memory;
}

template <class T> std::vector<T> from_device(const T* memory, size_t count, cudaStream_t stream) {
  std::vector<T> values(count);
  check(cudaMemcpyAsync(values.data(), memory, count * sizeof(T), cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  return values;
}

int main() {
  std::mt19937 random(1);
  std::vector<Block> blocks(EXPERTS * FUNCTION(block_bytes)() / sizeof(Block));
  for (Block& block : blocks) {
    block.scale = 0x2000 + random() % 0x800;
    for (uint8_t& code : block.codes) code = random();
  }
  std::vector<float> x(TOKENS * K);
  for (float& value : x) value = std::uniform_real_distribution<float>(-1, 1)(random);
  std::vector<uint32_t> ids(TOKENS * USED);
  for (uint32_t& id : ids) id = random() % EXPERTS;

  // Set-up: repack, balance, and make the table of experts.
  cudaStream_t stream;
  check(cudaStreamCreate(&stream));
  Block* device_blocks = to_device(blocks, stream);
  char* weights = allocate<char>(EXPERTS * FUNCTION(weight_bytes)());
  check(FUNCTION(repack)(device_blocks, weights, EXPERTS, stream));
  int32_t* device_exponents = allocate<int32_t>(EXPERTS);
  check(FUNCTION(balance)(weights, EXPERTS, device_exponents, stream));
  std::vector<int32_t> exponents = from_device(device_exponents, EXPERTS, stream);
  std::vector<kgen_expert> entries;
  for (int id = 0; id < EXPERTS; ++id) entries.push_back({weights + id * FUNCTION(weight_bytes)(), std::ldexp(1.0f, -exponents[id]), 0});
  kgen_expert* table = to_device(entries, stream);
  check(cudaFree(device_blocks));
  uint32_t* fault = to_device(std::vector<uint32_t>{0}, stream);
  char* scratch = allocate<char>(FUNCTION(scratch_bytes)(TOKENS));
  float* out = allocate<float>(TOKENS * USED * N);

  check(FUNCTION(run)(table, to_device(ids, stream), fault, to_device(x, stream), out, TOKENS, scratch, stream));

  if (from_device(fault, 1, stream)[0]) {
    std::fprintf(stderr, "an id was out of range\n");
    return 1;
  }
  std::vector<float> got = from_device(out, TOKENS * USED * N, stream);
  double worst = 0;
  for (int index = 0; index < TOKENS * USED * N; ++index) {
    int slot = index / N;
    const Block* row = &blocks[(size_t(ids[slot]) * N + index % N) * (K / 32)];
    double expected = 0, squares = 0;
    for (int i = 0; i < K; ++i) {
      double term = row[i / 32].value(i % 32) * x[slot / USED * K + i];
      expected += term, squares += term * term;
    }
    double error = std::fabs(got[index] - expected) / std::sqrt(squares);
    if (!(error <= TOLERANCE)) {
      std::fprintf(stderr, "element %d is %g, not %g\n", index, got[index], expected);
      return 1;
    }
    worst = std::fmax(worst, error);
  }
  std::printf("the exported kernel matches the reference; the largest error is %.4f\n", worst);
}
