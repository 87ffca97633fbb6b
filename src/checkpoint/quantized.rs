//! FP8 and NVFP4 weights in safetensors, where codes and scales are separate tensors.
//!
//! Each becomes what a GGUF holds: blocks under `<stem>.weight`, and a side scale under
//! `<stem>.scale`. Bytes that must change are converted as they are read, so loading streams.

use std::collections::BTreeMap;
use std::sync::Arc;

use half::f16;
use serde_json::Value;

use super::folder::Stored;
use super::tensor::Conversion;
use super::{Tensor, Unreadable};
use crate::spec::{Format, Specs};

const METHODS: [&str; 4] = ["fp8", "fbgemm_fp8", "modelopt", "compressed-tensors"];
/// The values of `format` under compressed-tensors that may hold FP8 or NVFP4.
const PACKINGS: [&str; 5] = [
    "dense",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
];
/// Each changes what a weight means, so a model that has one would be wrong without it.
const REFUSED_SUFFIXES: [&str; 3] = [".weight_zero_point", ".weight_g_idx", ".pre_quant_scale"];
/// Calibration for quantized activations and caches, which kgen scales as it runs.
const CALIBRATION_SUFFIXES: [&str; 4] = [
    ".input_global_scale",
    ".activation_scale",
    ".k_scale",
    ".v_scale",
];

const FP8: &str = "F8_E4M3";
const DEFAULT_FP8_BLOCK: usize = 128;

const NVFP4_GGML_TYPE: u32 = 40;
/// Weights that share an E4M3 scale.
const NVFP4_GROUP: usize = 16;
const NVFP4_GROUPS_IN_BLOCK: usize = 4;

/// What in `config.json` shows that the weights are quantized in a way that kgen cannot read.
pub(super) fn unsupported_method(config: &Value) -> Option<String> {
    let settings = config["quantization_config"].as_object()?;
    let text = |key| settings.get(key).and_then(Value::as_str);
    let is_set = |key| {
        let object = settings.get(key).and_then(Value::as_object);
        object.is_some_and(|object| !object.is_empty())
    };
    // ModelOpt once named only its algorithm.
    let method = text("quant_method").or(text("quant_algo").map(|_| "modelopt"));
    let found = match (method.unwrap_or("no method"), text("format")) {
        (method, _) if !METHODS.contains(&method) => method,
        ("compressed-tensors", Some(packing)) if !PACKINGS.contains(&packing) => packing,
        _ if is_set("transform_config") => "rotated weights",
        _ => return None,
    };
    Some(format!(
        "quantization_config in config.json names {found}; kgen reads FP8 and NVFP4 from \
         safetensors, and other types from GGUF"
    ))
}

/// Joins codes with their scales. Every other tensor comes back as it is.
pub(super) fn assemble(
    mut stored: BTreeMap<String, Stored>,
    config: &Value,
    specs: &Specs,
    unreadable: &mut Unreadable,
) -> Vec<Tensor> {
    stored.retain(|name, _| !CALIBRATION_SUFFIXES.iter().any(|end| name.ends_with(end)));
    let mut assembler = Assembler {
        stored,
        specs,
        block: fp8_block(&config["quantization_config"]),
    };
    let mut tensors = Vec::new();
    // In the order of names, the tensor that `join` starts from comes before the rest of its group.
    while let Some((name, codes)) = assembler.stored.pop_first() {
        match assembler.join(&name, &codes) {
            Ok(joined) => tensors.extend(joined),
            Err(problem) => unreadable.add(problem, name),
        }
    }
    tensors
}

/// The rows and columns that share a scale.
fn fp8_block(settings: &Value) -> [usize; 2] {
    let mut groups = settings["config_groups"].as_object().into_iter().flatten();
    let stated = settings["weight_block_size"]
        .as_array()
        .or_else(|| groups.find_map(|(_, group)| group["weights"]["block_structure"].as_array()));
    [0, 1].map(|axis| {
        let size = stated.and_then(|sizes| sizes.get(axis)?.as_u64());
        size.map_or(DEFAULT_FP8_BLOCK, |size| size.max(1) as usize)
    })
}

struct Assembler<'a> {
    /// The tensors not yet taken.
    stored: BTreeMap<String, Stored>,
    specs: &'a Specs,
    block: [usize; 2],
}

/// The error says what is wrong, in words that fit many tensors.
type Outcome<T> = Result<T, String>;

impl Assembler<'_> {
    fn join(&mut self, name: &str, codes: &Stored) -> Outcome<Vec<Tensor>> {
        if let Some(suffix) = REFUSED_SUFFIXES.iter().find(|end| name.ends_with(**end)) {
            return Err(format!("weights with a {}", &suffix[1..]));
        }
        // compressed-tensors has `weight_global_scale`, which divides, and then `weight_packed`.
        if name.ends_with("_global_scale") {
            let packed = name.replace("_global_scale", "_packed");
            if let Some(packed_codes) = self.stored.remove(&packed) {
                let reciprocals = self.floats(name, codes)?.into_iter().map(f32::recip);
                let weight = packed.trim_end_matches("_packed");
                return self.nvfp4(weight, &packed_codes, reciprocals.collect());
            }
        }
        if let Some(scale) = self.take(name, "_scale_2") {
            return self.nvfp4(name, codes, self.floats(name, &scale)?);
        }
        let plain = codes.tensor(name, self.specs)?;
        // `_scale_inv` multiplies too: it is the inverse of what quantized the weights.
        match (self.take(name, "_scale_inv")).or_else(|| self.take(name, "_scale")) {
            Some(scales) if codes.dtype == FP8 => self.fp8(plain, &scales),
            Some(_) => Err(format!("scales on weights of type {}", codes.dtype)),
            None => Ok(vec![plain]),
        }
    }

    fn nvfp4(&mut self, name: &str, codes: &Stored, side: Vec<f32>) -> Outcome<Vec<Tensor>> {
        let misshapen =
            || "4-bit weights that are not NVFP4 in rows of 64 or a multiple".to_owned();
        let scales = self.take(name, "_scale").ok_or_else(misshapen)?;
        let format = self.specs.format_of_ggml_type(NVFP4_GGML_TYPE);
        let format = format.ok_or_else(misshapen)?;
        let ([code_bytes, outer @ ..], [groups, scale_outer @ ..]) =
            (&codes.dims[..], &scales.dims[..])
        else {
            return Err(misshapen());
        };
        let k = code_bytes.saturating_mul(2);
        let dims = [&[k], outer].concat();
        if (&*codes.dtype, &*scales.dtype, outer) != ("U8", FP8, scale_outer)
            || *groups != k / NVFP4_GROUP
        {
            return Err(misshapen());
        }
        let conversion = Nvfp4 {
            codes: codes.clone(),
            scales,
        };
        let weight = Tensor::converted(name, format, dims, conversion).ok_or_else(misshapen)?;
        self.with_side_scale(weight, side)
    }

    fn fp8(&self, codes: Tensor, scales: &Stored) -> Outcome<Vec<Tensor>> {
        let misshapen = || "FP8 scales of an unknown shape".to_owned();
        let values = self.floats(&codes.name, scales)?;
        let &[k @ (1..), n @ (1..), ..] = &codes.dims[..] else {
            return Err(misshapen());
        };
        let matrices = matrices(&codes);
        if values.len() == 1 || values.len() == matrices {
            return self.with_side_scale(codes, values);
        }
        let [columns, rows] = match scales.dims[..] {
            _ if values.len() == matrices * n && scales.dims[0] == n && matrices == 1 => [1, n],
            [columns, rows, ..] if values.len() == matrices * rows * columns => [columns, rows],
            _ => return Err(misshapen()),
        };
        let span = |length: usize, count: usize, block: usize| match count {
            1 => Ok(length),
            _ if count == length => Ok(1),
            _ if count == length.div_ceil(block) => Ok(block),
            _ => Err(misshapen()),
        };
        // A power of two near the largest scale stays outside, which keeps the products in range.
        let largest = values
            .iter()
            .fold(f32::MIN_POSITIVE, |max, x| x.abs().max(max));
        let side = largest.log2().ceil().exp2();
        let mut table = [0.0; 256];
        (codes.format).decode(&Vec::from_iter(0..=u8::MAX), &mut table);
        let (name, dims) = (codes.name.clone(), codes.dims.clone());
        let conversion = ScaledFp8 {
            block_rows: span(n, rows, self.block[0])?,
            block_columns: span(k, columns, self.block[1])?,
            scales: scales.tensor(&name, self.specs)?,
            codes,
            table,
            side,
        };
        let weight = Tensor::converted(&name, self.format("F16")?, dims, conversion);
        self.with_side_scale(weight.ok_or_else(misshapen)?, vec![side])
    }

    /// `scales` has one value for the tensor, or one for each matrix in it.
    fn with_side_scale(&self, weight: Tensor, scales: Vec<f32>) -> Outcome<Vec<Tensor>> {
        let count = matrices(&weight);
        if ![1, count].contains(&scales.len()) || weight.dims.contains(&0) {
            return Err("side scales of an unknown shape".into());
        }
        if !scales.iter().all(|scale| scale.is_finite()) {
            return Err("scales that are not finite".into());
        }
        let each = scales.into_iter().cycle().take(count);
        let bytes: Vec<u8> = each.flat_map(f32::to_le_bytes).collect();
        let name = format!("{}.scale", weight.name.trim_end_matches(".weight"));
        let range = 0..bytes.len();
        let side = Tensor::within(
            name,
            self.format("F32")?,
            vec![count],
            Arc::new(bytes),
            range,
        );
        Ok(vec![weight, side])
    }

    fn take(&mut self, name: &str, suffix: &str) -> Option<Stored> {
        self.stored.remove(&format!("{name}{suffix}"))
    }

    fn floats(&self, name: &str, scales: &Stored) -> Outcome<Vec<f32>> {
        let tensor = scales.tensor(name, self.specs);
        Ok(tensor
            .map_err(|problem| format!("scales of {problem}"))?
            .to_f32())
    }

    fn format(&self, dtype: &str) -> Outcome<Arc<Format>> {
        let format = self.specs.format_of_safetensors_type(dtype);
        format.ok_or_else(|| format!("type {dtype}"))
    }
}

fn matrices(tensor: &Tensor) -> usize {
    tensor.dims.iter().skip(2).product()
}

/// Codes come in pairs of neighbours, the first in the low nibble. GGUF pairs each of a group's
/// first eight codes with the one eight further on, and puts four groups' scales before them.
struct Nvfp4 {
    codes: Stored,
    scales: Stored,
}

impl Conversion for Nvfp4 {
    fn release(&self) {
        self.codes.release();
        self.scales.release();
    }

    fn write_row(&self, row: usize, blocks: &mut [u8]) {
        const GROUP_BYTES: usize = NVFP4_GROUP / 2;
        const CODE_BYTES: usize = NVFP4_GROUPS_IN_BLOCK * GROUP_BYTES;
        let codes = self.codes.byte_row(row).chunks(CODE_BYTES);
        let scales = self.scales.byte_row(row).chunks(NVFP4_GROUPS_IN_BLOCK);
        let blocks = blocks.chunks_mut(NVFP4_GROUPS_IN_BLOCK + CODE_BYTES);
        for ((block, codes), scales) in blocks.zip(codes).zip(scales) {
            let (head, body) = block.split_at_mut(NVFP4_GROUPS_IN_BLOCK);
            head.copy_from_slice(scales);
            let groups = body.as_chunks_mut::<GROUP_BYTES>().0.iter_mut();
            for (to, from) in groups.zip(codes.as_chunks::<GROUP_BYTES>().0) {
                let code = |index: usize| (from[index / 2] >> (index % 2 * 4)) & 0xF;
                *to = std::array::from_fn(|index| code(index) | code(index + GROUP_BYTES) << 4);
            }
        }
    }
}

/// No format has float codes under scales, so the products are held as `f16`. Its 11 bits round
/// 128 times more finely than the 4 of the codes.
struct ScaledFp8 {
    codes: Tensor,
    /// Row by row, one for each block.
    scales: Tensor,
    block_rows: usize,
    block_columns: usize,
    /// The value of each code.
    table: [f32; 256],
    /// Divides every scale, and multiplies the finished sums.
    side: f32,
}

impl Conversion for ScaledFp8 {
    fn release(&self) {
        self.codes.release();
    }

    fn write_row(&self, row: usize, blocks: &mut [u8]) {
        let (k, n) = (self.codes.dims[0], self.codes.dims[1]);
        let scale_row = row / n * n.div_ceil(self.block_rows) + row % n / self.block_rows;
        let mut scales = vec![0.0; k.div_ceil(self.block_columns)];
        let length = scales.len() * self.scales.format.block_bytes;
        let stored = &self.scales.bytes()[scale_row * length..][..length];
        self.scales.format.decode(stored, &mut scales);

        let codes = self.codes.row(row);
        let spans = blocks.as_chunks_mut().0.chunks_mut(self.block_columns);
        for ((span, codes), scale) in spans.zip(codes.chunks(self.block_columns)).zip(scales) {
            let scale = scale / self.side;
            for (weight, &code) in span.iter_mut().zip(codes) {
                *weight = f16::from_f32(self.table[usize::from(code)] * scale).to_le_bytes();
            }
        }
    }
}
