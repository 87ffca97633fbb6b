//! Quantized safetensors: each packing against weights that are worked out here, bit by bit.

mod floats;
mod integers;

use std::collections::BTreeMap;
use std::fs;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::checkpoint::{assert_error, open};
use super::spec_format::assert_refused;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::report::Silent;
use crate::spec::Specs;
use crate::spec::packing::Packing;

/// Safetensors of any type. Dims have the row length first.
#[derive(Clone, Default)]
struct Raw(BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>);

impl Raw {
    fn add(&mut self, name: &str, dtype: Dtype, dims: &[usize], bytes: Vec<u8>) -> &mut Self {
        self.0.insert(name.into(), (dtype, dims.to_vec(), bytes));
        self
    }

    fn floats(&mut self, name: &str, dims: &[usize], values: &[f32]) -> &mut Self {
        self.add(name, Dtype::F32, dims, bytemuck::cast_slice(values).into())
    }

    /// Words are filled from their lowest bits.
    fn words(
        &mut self,
        name: &str,
        dims: &[usize],
        bits: usize,
        codes: impl Iterator<Item = u8>,
    ) -> &mut Self {
        let mut bytes = vec![0; 4 * dims.iter().product::<usize>()];
        for (index, code) in codes.enumerate() {
            for (bit, at) in (index * bits..).take(bits).enumerate() {
                bytes[at / 8] |= (code >> bit & 1) << (at % 8);
            }
        }
        self.add(name, Dtype::I32, dims, bytes)
    }

    fn open(&self, settings: &Value) -> Result<Checkpoint> {
        open(self.write(&json!({"quantization_config": settings})))
    }

    fn write(&self, config: &Value) -> TempDir {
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

fn noise(seed: usize, count: usize) -> Vec<u8> {
    let rng = &mut fastrand::Rng::with_seed(seed as u64);
    (0..count).map(|_| rng.u8(..)).collect()
}

/// The matrix `a`, with any side scale multiplied in.
fn weights_of(checkpoint: &Checkpoint) -> Vec<f32> {
    let side = checkpoint
        .tensor("a.scale")
        .map_or(1.0, |it| it.to_f32()[0]);
    let weights = checkpoint.tensor("a.weight").unwrap().to_f32();
    weights.into_iter().map(|it| it * side).collect()
}

/// The matrix `a` has exactly these weights in little more room, and each of `scales` is missed by
/// name if it is absent or half its size.
#[track_caller]
fn check(raw: &Raw, settings: &Value, weights: &[f32], scales: &[&str]) {
    let checkpoint = raw.open(settings).unwrap();
    assert!(weights_of(&checkpoint) == weights, "{settings}");
    let stored: usize = raw.0.values().map(|it| it.2.len()).sum();
    let held = checkpoint.tensor("a.weight").unwrap().byte_count();
    assert!(
        held as f64 <= 1.1 * stored as f64,
        "{settings}: {held} for {stored}"
    );
    for name in scales {
        let mut raw = raw.clone();
        let (dtype, mut dims, bytes) = raw.0.remove(*name).unwrap();
        assert_error(raw.open(settings), name);
        *dims.iter_mut().find(|it| **it > 1).unwrap() /= 2;
        raw.add(name, dtype, &dims, bytes[..bytes.len() / 2].into());
        assert_error(raw.open(settings), &format!("({name})"));
    }
}

#[test]
fn other_quantizations_are_refused_by_name() {
    for (settings, expected) in [
        (json!({"quant_method": "hqq"}), "the quant_method \"hqq\""),
        (
            json!({"quant_method": "awq", "bits": 4, "version": "gemv"}),
            "the version \"gemv\"",
        ),
        (
            json!({"quant_method": "compressed-tensors", "format": "marlin-24"}),
            "marlin-24",
        ),
        (
            json!({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}),
            "a transform_config",
        ),
        (
            json!({"bits": 4, "group_size": 32, "mode": "mxfp4"}),
            "mxfp4",
        ),
    ] {
        for expected in [expected, "docs/packings.md"] {
            assert_error(Raw::default().open(&settings), expected);
        }
    }
    let mut raw = Raw::default();
    raw.add("a.weight", Dtype::F8_E4M3, &[32, 4], vec![0; 128])
        .floats("a.weight_scale", &[1, 3], &[1.0; 3])
        .add("b.weight", Dtype::I8, &[32, 4], vec![0; 128])
        .add("c.weight", Dtype::F8_E4M3, &[32, 4], vec![0; 128])
        .floats("c.weight_scale", &[], &[f32::NAN]);
    for expected in [
        "fp8_rows needs [4, 1]",
        "(a.weight_scale)",
        "I8 (b.weight)",
        "not finite (c.weight)",
    ] {
        assert_error(raw.open(&Value::Null), expected);
    }
}

const OWN: &str = r#"version = 1
name = "own"
summary = "Bytes with a row for each input"
scale = "d"
when = { quant_method = "own" }
tensors.q = { suffix = "_t", dtype = "I8", shape = ["k", "n"], at = "i * n + r" }
tensors.d = { suffix = "_d", dtype = "F32", shape = ["n"], at = "r" }
"#;

#[test]
fn a_users_packing_loads_and_cannot_read_beyond_a_tensor() {
    let mut raw = Raw::default();
    (raw.add("a.weight_t", Dtype::I8, &[2, 32], (0..64).collect())).floats(
        "a.weight_d",
        &[2],
        &[1.0, -2.0],
    );
    let model = raw.write(&json!({"quantization_config": {"quant_method": "own"}}));
    let open = |text: &str| {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("packings")).unwrap();
        fs::write(folder.path().join("packings/own.toml"), text).unwrap();
        let specs = Specs::load(Some(folder.path())).unwrap();
        crate::model::open(model.path().to_str().unwrap(), &specs, true, &Silent)
    };
    let weight = |at: usize| [1.0, -2.0][at / 32] * (at % 32 * 2 + at / 32) as f32;
    assert_eq!(
        weights_of(&open(OWN).unwrap()),
        Vec::from_iter((0..64).map(weight))
    );
    let unscaled = OWN.replace("scale = \"d\"", "");
    assert_eq!(weights_of(&open(&unscaled).unwrap())[..3], [0.0, 2.0, 4.0]);
    for (at, expected) in [
        ("r + 1", "beyond its end in `tensors.d.at`"),
        ("r * i", "both `r` and `i`"),
        ("r - 1", "negative"),
    ] {
        assert_error(
            open(&OWN.replace("at = \"r\"", &format!("at = '{at}'"))),
            expected,
        );
    }
}

#[test]
fn bad_packings_are_refused() {
    let edits = [
        ["\"d\"", "'e'", "", "unknown name `e`"],
        ["[\"k\", \"n\"]", "['m', 'n']", "name =", "`n` and `k`"],
        [", at = \"i * n + r\"", "", "", "holds the codes"],
        ["tensors.d", "tensors.r", "", "has a meaning"],
        ["at = \"r\"", "indexed_by = 'd'", "", "an earlier tensor"],
        ["scale =", "lift = 'x'\nscale =", "", "no tensor"],
    ];
    assert_refused(Packing::parse, OWN, &edits);
}
