// Cooperative matrices of 8 x 8 in plain WGSL, for adapters that have none. Each eight threads are a
// subgroup, and each of them has one line of the weights and its sums for the eight columns.

struct Activations { at: u32, stride: u32 }
alias Weights = array<vec4<f32>, 2>;
alias Sums = array<f32, 8>;

fn line_at(at: u32) -> Weights { return array(vec4<f32>(shared_lines[at]), vec4<f32>(shared_lines[at + 1u])); }

fn weights_at(at: u32, stride: u32) -> Weights { return line_at(at + thread % 8u * stride); }

fn coopMultiplyAdd(x: Activations, w: Weights, earlier: Sums) -> Sums {
  var sums = earlier;
  for (var i = 0u; i < 8u; i++) {
    let line = line_at(x.at + i * x.stride);
    sums[i] += dot(line[0], w[0]) + dot(line[1], w[1]);
  }
  return sums;
}

fn coopStoreT(sums: Sums, at: u32, stride: u32) {
  var own = sums;
  for (var i = 0u; i < 8u; i++) { strip[at + i * stride + thread % 8u / 4u][thread % 4u] = own[i]; }
}
