//! The same weights, laid out in other ways, give the same logits.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;
use tempfile::TempDir;

use super::checkpoint::{SPECS, assert_error, open};
use super::plans::{backend, largest_gap, logits, plan_of, tokens};
use super::support::{self, Folder, Kind};
use crate::backend::cpu::Activations;
use crate::model;
use crate::ops::Graph;

fn logits_of(graph: Graph) -> Vec<f32> {
    logits(&mut backend(graph, Activations::F32), &tokens(8))
}

fn logits_at(path: impl AsRef<Path>) -> Vec<f32> {
    logits_of(model::graph(&open(path).unwrap(), &SPECS).unwrap())
}

#[test]
fn shards_open_through_any_of_them() {
    let folder = tempfile::tempdir().unwrap();
    let mut gguf = support::qwen3_moe();
    // Only the first shard states it, so the others keep the default.
    gguf.set("general.alignment", 256u32);
    let shards = gguf.write_shards(folder.path().join("tiny-1.5"), 3);
    let expected = logits_of(plan_of(&gguf).unwrap());
    for shard in &shards {
        assert_eq!(open(shard).unwrap().name(), "tiny-1.5");
        assert!(logits_at(shard) == expected);
    }
}

#[test]
fn a_missing_or_foreign_shard_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let shards = support::llama().write_shards(folder.path().join("tiny"), 3);
    let foreign = support::qwen3_moe().write_shards(folder.path().join("other"), 3);
    fs::copy(&shards[1], &shards[2]).unwrap();
    assert_error(open(&shards[1]), "do not belong together");
    fs::copy(&foreign[2], &shards[2]).unwrap();
    assert_error(open(&shards[1]), "do not belong together");
    fs::remove_file(&shards[2]).unwrap();
    assert_error(open(&shards[1]), "lacks tiny-00003-of-00003.gguf;");
    fs::remove_file(&shards[0]).unwrap();
    assert_error(
        open(&shards[1]),
        "lacks tiny-00001-of-00003.gguf, tiny-00003",
    );
}

#[test]
fn alignment_extension_and_vision_tensors_change_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("sha256-0123");
    let expected = logits_of(plan_of(&support::granite_moe()).unwrap());
    for alignment in [1u32, 64, 4096] {
        support::granite_moe()
            .set("general.alignment", alignment)
            .add("a.odd", Kind::F16, &[3], vec![1.0; 3])
            .add("v.patch_embd.weight", Kind::F16, &[3; 4], vec![1.0; 81])
            .write(&path);
        assert!(logits_at(&path) == expected);
    }
}

#[test]
fn each_tensor_may_have_a_type_of_its_own() {
    let expected = logits_of(plan_of(&support::qwen3_moe()).unwrap());
    let mut gguf = support::qwen3_moe();
    let kinds = [Kind::F16, Kind::Q8_0, Kind::F32, Kind::Q4_0].into_iter();
    let matrices = gguf.tensors.values_mut().filter(|it| it.dims.len() > 1);
    for (tensor, kind) in matrices.zip(kinds.cycle()) {
        tensor.kind = kind;
    }
    assert!(logits_of(plan_of(&gguf).unwrap()) == expected);
}

/// Safetensors of any type. Dims have the row length first.
#[derive(Default)]
struct Raw(BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>);

impl Raw {
    fn add(&mut self, name: &str, dtype: Dtype, dims: &[usize], bytes: Vec<u8>) -> &mut Self {
        self.0.insert(name.into(), (dtype, dims.to_vec(), bytes));
        self
    }

    fn floats(&mut self, name: &str, dims: &[usize], values: &[f32]) -> &mut Self {
        self.add(name, Dtype::F32, dims, bytemuck::cast_slice(values).into())
    }

    fn write(&self, config: &serde_json::Value) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        let views = self.0.iter().map(|(name, (dtype, dims, bytes))| {
            let shape = dims.iter().rev().copied().collect();
            (name, TensorView::new(*dtype, shape, bytes).unwrap())
        });
        let file = safetensors::serialize(views, None).unwrap();
        fs::write(folder.path().join("model.safetensors"), file).unwrap();
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        folder
    }
}

#[derive(Clone, Copy, Debug)]
enum Scheme {
    Fp8Tensor,
    Fp8Rows,
    Fp8Blocks,
    ModelOpt,
    CompressedTensors,
}

/// Neither divides every matrix.
const FP8_BLOCK: [usize; 2] = [40, 48];
const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

fn e4m3(byte: u8) -> f32 {
    let (exponent, mantissa) = (i32::from(byte >> 3 & 15), f32::from(byte & 7));
    let magnitude = match exponent {
        0 => mantissa / 512.0,
        _ => (1.0 + mantissa / 8.0) * 2f32.powi(exponent - 7),
    };
    if byte > 127 { -magnitude } else { magnitude }
}

fn noise(seed: usize, count: usize) -> Vec<u8> {
    let byte =
        |index: usize| ((index + seed * 977).pow(2) as u32).wrapping_mul(2_654_435_761) >> 24;
    (0..count).map(|index| byte(index) as u8).collect()
}

impl Scheme {
    const ALL: [Self; 5] = [
        Self::Fp8Tensor,
        Self::Fp8Rows,
        Self::Fp8Blocks,
        Self::ModelOpt,
        Self::CompressedTensors,
    ];

    fn config(self) -> serde_json::Value {
        match self {
            Self::Fp8Tensor | Self::ModelOpt => json!({"quant_method": "modelopt"}),
            Self::Fp8Blocks => json!({"quant_method": "fp8", "weight_block_size": FP8_BLOCK}),
            Self::Fp8Rows | Self::CompressedTensors => {
                json!({"quant_method": "compressed-tensors", "format": "mixed-precision"})
            }
        }
    }

    /// Adds random weights, and gives their values. The matrices of a stack differ in scale.
    fn add(self, raw: &mut Raw, name: &str, dims: &[usize]) -> Vec<f32> {
        let (k, n, stack) = (dims[0], dims[1], &dims[2..]);
        let (count, seed) = (dims.iter().product::<usize>(), raw.0.len());
        let scale = |index: usize| [0.5, 2.0, 3.0][(index + seed) % 3] / 64.0;
        let scales = |count| Vec::from_iter((0..count).map(scale));
        let shaped = |inner: &[usize]| [inner, stack].concat();
        let (suffix, [rows, columns]) = match self {
            Self::Fp8Tensor => ("_scale", [n, k]),
            Self::Fp8Rows => ("_scale", [1, k]),
            Self::Fp8Blocks => ("_scale_inv", FP8_BLOCK),
            Self::ModelOpt | Self::CompressedTensors => {
                let codes = noise(seed, count / 2);
                let groups =
                    Vec::from_iter(noise(seed + 1, count / 16).iter().map(|x| 44 + x % 16));
                let value = |index: usize| {
                    let code = usize::from(codes[index / 2] >> (index % 2 * 4) & 15);
                    let sign = if code > 7 { -1.0 } else { 1.0 };
                    sign * E2M1[code & 7] * e4m3(groups[index / 16]) * scale(index / (k * n))
                };
                let values = (0..count).map(value).collect();
                let mut side = scales(count / (k * n));
                let [packed, global] = match self {
                    Self::ModelOpt => ["", "_scale_2"],
                    _ => {
                        side.iter_mut().for_each(|scale| *scale = scale.recip());
                        ["_packed", "_global_scale"]
                    }
                };
                raw.add(
                    &format!("{name}{packed}"),
                    Dtype::U8,
                    &shaped(&[k / 2, n]),
                    codes,
                )
                .add(
                    &format!("{name}_scale"),
                    Dtype::F8_E4M3,
                    &shaped(&[k / 16, n]),
                    groups,
                )
                .floats(&format!("{name}{global}"), stack, &side);
                return values;
            }
        };
        let (across, down) = (k.div_ceil(columns), n.div_ceil(rows));
        let codes = Vec::from_iter(noise(seed, count).iter().map(|x| (x & 0x80) | (x % 80)));
        let value = |index: usize| {
            let (matrix, row, column) = (index / (k * n), index / k % n, index % k);
            e4m3(codes[index]) * scale((matrix * down + row / rows) * across + column / columns)
        };
        let values = (0..count).map(value).collect();
        let scales = scales(count / (k * n) * down * across);
        raw.add(name, Dtype::F8_E4M3, dims, codes).floats(
            &format!("{name}{suffix}"),
            &shaped(&[across, down]),
            &scales,
        );
        values
    }
}

#[test]
fn quantized_safetensors_equal_their_values() {
    // The first has a tensor for each expert, and the second has fused stacks.
    for gguf in [support::qwen3_moe(), support::granite_moe()] {
        for scheme in Scheme::ALL {
            let (mut plain, mut raw) = (Folder::of(&gguf), Raw::default());
            for (name, tensor) in &mut plain.tensors {
                let is_projection = name.contains("_proj") || name.contains("_linear");
                if is_projection && tensor.dims[0].is_multiple_of(64) {
                    tensor.values = scheme.add(&mut raw, name, &tensor.dims);
                    let calibration = name.replace("weight", "input_global_scale");
                    raw.floats(&calibration, &[], &[9.0]);
                } else {
                    raw.floats(name, &tensor.dims, &tensor.values);
                }
            }
            let folder = tempfile::tempdir().unwrap();
            plain.write(&folder);
            plain.config["quantization_config"] = scheme.config();
            let gap = largest_gap(&logits_at(raw.write(&plain.config)), &logits_at(&folder));
            assert!(gap < 3e-3, "{scheme:?}: {gap}");
        }
    }
}

#[test]
fn nvfp4_becomes_the_blocks_of_a_gguf() {
    // Each group of 16 counts up, two codes to a byte.
    let codes = (0..64).map(|pair| (pair % 8 * 2) | (pair % 8 * 2 + 1) << 4);
    let mut raw = Raw::default();
    raw.add("a.weight", Dtype::U8, &[32, 2], codes.collect())
        .add("a.weight_scale", Dtype::F8_E4M3, &[4, 2], (1..9).collect())
        .floats("a.weight_scale_2", &[], &[3.0]);
    let checkpoint = open(raw.write(&json!({}))).unwrap();
    let weight = checkpoint.tensor("a.weight").unwrap();
    let group = [0x80, 0x91, 0xA2, 0xB3, 0xC4, 0xD5, 0xE6, 0xF7];
    let block = [&[5, 6, 7, 8], &group.repeat(4)[..]].concat();
    assert_eq!(
        (&*weight.dims, weight.format.ggml_type),
        (&[64, 2][..], Some(40))
    );
    assert_eq!(
        (&*weight.row(1), &*weight.slice_rows(1..2).bytes()),
        (&*block, &*block)
    );
    assert_eq!(checkpoint.tensor("a.scale").unwrap().to_f32(), [3.0]);
}

#[test]
fn other_quantizations_are_refused_by_name() {
    for (settings, expected) in [
        (json!({"quant_method": "gptq"}), "names gptq"),
        (
            json!({"quant_method": "compressed-tensors", "format": "pack-quantized"}),
            "names pack-",
        ),
        (
            json!({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}),
            "rotated",
        ),
    ] {
        let folder = Raw::default().write(&json!({"quantization_config": settings}));
        assert_error(open(folder), expected);
    }
    let mut raw = Raw::default();
    raw.add("a.weight", Dtype::F8_E4M3, &[32, 4], vec![0; 128])
        .floats("a.weight_scale", &[1, 3], &[1.0; 3])
        .add("b.weight", Dtype::I8, &[32, 4], vec![0; 128])
        .add("c.weight", Dtype::U8, &[16, 1], vec![0; 16])
        .add("c.weight_scale", Dtype::F8_E4M3, &[2, 1], vec![0; 2])
        .floats("c.weight_scale_2", &[], &[1.0])
        .floats("d.pre_quant_scale", &[1], &[1.0]);
    let folder = raw.write(&json!({}));
    for expected in [
        "shape (a.weight)",
        "I8 (b.weight)",
        "(c.weight)",
        "(d.pre_quant_scale)",
    ] {
        assert_error(open(&folder), expected);
    }
}
