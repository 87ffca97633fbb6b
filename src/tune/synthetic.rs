//! Random weights and activations on which a wrong kernel cannot hide behind rounding.

use std::ops::Range;

use fastrand::Rng;
use half::{bf16, f16};

use crate::spec::{FieldKind, Format};

/// Blocks for `values` weights: any bits in the integer fields, and moderate numbers in the floats.
pub fn random_blocks(format: &Format, values: usize, rng: &mut Rng) -> Vec<u8> {
    random_blocks_near(format, values, usual_size(format), rng)
}

/// Of the floats in [`random_blocks`].
pub fn usual_size(format: &Format) -> f32 {
    if format.is_float() { 1.0 } else { 1.0 / 256.0 }
}

/// With floats near `size`, but for those of one byte, which cannot reach every size.
pub fn random_blocks_near(format: &Format, values: usize, size: f32, rng: &mut Rng) -> Vec<u8> {
    let mut blocks = vec![0; values / format.block_values * format.block_bytes];
    rng.fill(&mut blocks);
    for block in blocks.chunks_exact_mut(format.block_bytes) {
        for field in format
            .fields
            .iter()
            .filter(|field| field.kind.range().is_none())
        {
            for element in 0..field.elements.len() {
                field.write(block, element, moderate_bits(field.kind, size, rng));
            }
        }
    }
    blocks
}

/// Clears the exponent of every `f16` in `blocks`.
pub fn make_subnormal(format: &Format, blocks: &mut [u8]) {
    for block in blocks.chunks_exact_mut(format.block_bytes) {
        for field in format.fields.iter().filter(|it| it.kind == FieldKind::F16) {
            for element in 0..field.elements.len() {
                field.write(block, element, field.read(block, element) & !0x7C00);
            }
        }
    }
}

fn moderate_bits(kind: FieldKind, size: f32, rng: &mut Rng) -> u32 {
    let value = size * (0.5 + rng.f32()) * if rng.bool() { 1.0 } else { -1.0 };
    match kind {
        FieldKind::F16 => f16::from_f32(value).to_bits().into(),
        FieldKind::Bf16 => bf16::from_f32(value).to_bits().into(),
        FieldKind::F32 => value.to_bits(),
        // Now and then any byte below 2, or the one that means zero.
        FieldKind::Ue4m3 => match rng.u8(..32) {
            0 => 0x7F,
            1 => rng.u32(..0x40) | rng.u32(..2) << 7,
            _ => rng.u32(0x30..0x40),
        },
        // Likewise, with either sign.
        FieldKind::E4m3 => {
            let least = if rng.u8(..32) == 0 { 0 } else { 0x30 };
            rng.u32(least..0x40) | rng.u32(..2) << 7
        }
        FieldKind::E8m0 => (size.to_bits() >> 23) + rng.u32(..3) - 1,
        FieldKind::Unsigned(_) | FieldKind::Signed(_) | FieldKind::Trit => rng.u32(..),
    }
}

/// Activations, and what rounding them to int8 must give.
///
/// Each value lies well clear of a rounding boundary, so the rounded form is known exactly and a
/// kernel that takes int8 can be held to the precision of `f32`.
pub struct Activations {
    pub exact: Vec<f32>,
    pub rounded: Vec<f32>,
}

impl Activations {
    /// The largest value of each 32 is near 1, and in one group of eight near `peak`.
    pub fn new(count: usize, peak: f32, rng: &mut Rng) -> Self {
        let (mut exact, mut rounded) = (Vec::with_capacity(count), Vec::with_capacity(count));
        for _ in 0..count / 32 {
            let size = if rng.u8(..8) == 0 { peak } else { 1.0 };
            let (unit, largest) = (size * (0.5 + 2.0 * rng.f32()) / 127.0, rng.usize(..32));
            for index in 0..32 {
                let (code, noise) = match index == largest {
                    true => (if rng.bool() { 127 } else { -127 }, 0.0),
                    false => (rng.i8(-126..=126), 0.8 * rng.f32() - 0.4),
                };
                exact.push((f32::from(code) + noise) * unit);
                rounded.push(f32::from(code) * unit);
            }
        }
        Self { exact, rounded }
    }
}

/// Evenly drawn from `range`.
pub fn random_values(count: usize, range: Range<f32>, rng: &mut Rng) -> Vec<f32> {
    let value = |_| range.start + (range.end - range.start) * rng.f32();
    (0..count).map(value).collect()
}

/// A row's weights with any rotation left in, and the size of each before its scaled code and its offset cancel.
pub fn weights_and_sizes(format: &Format, row: &[u8], k: usize) -> (Vec<f32>, Vec<f32>) {
    let mut weights = vec![0.0; k];
    format.decode_rotated(row, &mut weights);
    let mut offsets = vec![0.0; k / format.span()];
    if !format.is_float() {
        format.decode_codes(row, &mut vec![0; k], &mut offsets.clone(), &mut offsets);
    }
    let size = |(index, weight): (usize, &f32)| {
        let offset = offsets[index / format.span()];
        (weight - offset).abs() + offset.abs()
    };
    let sizes = weights.iter().enumerate().map(size).collect();
    (weights, sizes)
}
