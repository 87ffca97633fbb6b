//! Decodes blocks of any format on the CPU.
//!
//! The CPU's reference path does this for every weight of every token. So each stage runs over a batch of
//! blocks that fits on the stack, which spreads the cost of interpreting the spec and leaves plain
//! loops over arrays.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::unpack::{Unpacker, Word, bits_at};
use super::{Code, Field, FieldKind, Format, MAX_BLOCK_VALUES, MIN_SPAN};
use crate::spec::{BinaryOp, Expr};

/// A batch has at most so many weights and spans, and at least one block.
const BATCH_VALUES: usize = 2048;
const BATCH_SPANS: usize = MAX_BLOCK_VALUES / MIN_SPAN;

/// Room for any field of a batch. A scale's field has at most a word a span, and signs a byte a
/// weight.
type Words = [Word; BATCH_VALUES / 8];

/// What decoding works out once, when a format is loaded.
#[derive(Debug)]
pub(super) struct Decoder {
    span: usize,
    batch_blocks: usize,
    /// In the order of [`Format::fields`].
    fields: Vec<FieldDecoder>,
}

#[derive(Debug)]
struct FieldDecoder {
    unpacker: Unpacker,
    /// The position of the element that each span of a batch uses.
    span_positions: Vec<u32>,
}

impl Decoder {
    pub fn new(fields: &[Field], block_values: usize, block_bytes: usize, span: usize) -> Self {
        let batch_blocks = BATCH_VALUES.min(BATCH_SPANS * span) / block_values;
        let prepare = |field: &Field| {
            let unpacker = Unpacker::new(field, block_bytes);
            let position = |weight| {
                unpacker.position(weight / block_values, weight % block_values / field.per)
            };
            let span_positions = (0..batch_blocks * block_values)
                .step_by(span)
                .map(|weight| position(weight) as u32)
                .collect();
            FieldDecoder {
                unpacker,
                span_positions,
            }
        };
        Self {
            span,
            batch_blocks,
            fields: fields.iter().map(prepare).collect(),
        }
    }
}

impl Format {
    /// How many consecutive weights share a scale and an offset: 4, 8, 16 or 32.
    pub fn span(&self) -> usize {
        self.decoder.span
    }

    /// Panics unless `blocks` are whole, and hold exactly the weights that `out` has room for.
    pub fn decode(&self, blocks: &[u8], out: &mut [f32]) {
        self.decode_rotated(blocks, out);
        if let Some(rotation) = self.rotation {
            rotation.apply(out);
        }
    }

    /// As [`Self::decode`], but any rotation is left in: these weights meet rotated inputs.
    pub fn decode_rotated(&self, blocks: &[u8], out: &mut [f32]) {
        assert_eq!(self.row_bytes(out.len()), Some(blocks.len()));
        if let Code::Float { field } = self.code {
            return decode_floats(self.fields[field].kind, blocks, out);
        }
        let mut codes = [0; BATCH_VALUES];
        let (mut scales, mut offsets) = ([0.0; BATCH_SPANS], [0.0; BATCH_SPANS]);
        let batches = blocks.chunks(self.decoder.batch_blocks * self.block_bytes);
        for (blocks, out) in batches.zip(out.chunks_mut(self.batch_values())) {
            let spans = out.len() / self.span();
            let codes = &mut codes[..out.len()];
            let (scales, offsets) = (&mut scales[..spans], &mut offsets[..spans]);
            self.decode_batch(blocks, codes, scales, offsets);
            if self.offset.is_none() {
                // Adding +0 would turn a weight of -0 into +0.
                offsets.fill(-0.0);
            }
            let terms = [&*scales, &*offsets];
            match &self.code {
                Code::Levels { values, .. } => {
                    let level = |code| values[usize::from(code as u8)];
                    combine(self.span(), codes, level, terms, out);
                }
                _ => combine(self.span(), codes, f32::from, terms, out),
            }
        }
    }

    /// Gives a code for each weight, and a scale and an offset for each [`Self::span`] of them. A
    /// format without an offset gives zeros, and [`Code::Levels`] give their bits. Panics for a float
    /// format, or if the lengths disagree.
    pub fn decode_codes(
        &self,
        blocks: &[u8],
        codes: &mut [i8],
        scales: &mut [f32],
        offsets: &mut [f32],
    ) {
        assert_eq!(self.row_bytes(codes.len()), Some(blocks.len()));
        assert_eq!(
            [scales.len(), offsets.len()],
            [codes.len() / self.span(); 2]
        );
        let spans = self.batch_values() / self.span();
        let batches = blocks
            .chunks(self.decoder.batch_blocks * self.block_bytes)
            .zip(codes.chunks_mut(self.batch_values()))
            .zip(scales.chunks_mut(spans).zip(offsets.chunks_mut(spans)));
        for ((blocks, codes), (scales, offsets)) in batches {
            self.decode_batch(blocks, codes, scales, offsets);
        }
    }

    /// The codes of [`Self::decode_codes`] alone.
    pub fn codes(&self, blocks: &[u8], codes: &mut [i8]) {
        assert_eq!(self.row_bytes(codes.len()), Some(blocks.len()));
        for (mut batch, codes) in self
            .batches(blocks)
            .zip(codes.chunks_mut(self.batch_values()))
        {
            batch.codes(codes);
        }
    }

    /// For each span, the value of an expression that could be part of the scale or the offset.
    pub fn evaluate(&self, expression: &Expr, blocks: &[u8], out: &mut [f32]) {
        assert_eq!(self.row_bytes(out.len() * self.span()), Some(blocks.len()));
        let spans = out.chunks_mut(self.batch_values() / self.span());
        for (mut batch, out) in self.batches(blocks).zip(spans) {
            batch.evaluate(expression, out);
        }
    }

    fn batches<'a>(&'a self, blocks: &'a [u8]) -> impl Iterator<Item = Batch<'a>> {
        (blocks.chunks(self.decoder.batch_blocks * self.block_bytes)).map(|blocks| Batch {
            format: self,
            blocks,
            words: [[0; 8]; _],
        })
    }

    fn batch_values(&self) -> usize {
        self.decoder.batch_blocks * self.block_values
    }

    fn decode_batch(
        &self,
        blocks: &[u8],
        codes: &mut [i8],
        scales: &mut [f32],
        offsets: &mut [f32],
    ) {
        let mut batch = Batch {
            format: self,
            blocks,
            words: [[0; 8]; _],
        };
        batch.codes(codes);
        for (factor, out) in [(&self.scale, scales), (&self.offset, offsets)] {
            match factor {
                Some(expression) => _ = batch.evaluate(expression, out),
                None => out.fill(0.0),
            }
        }
    }
}

struct Batch<'a> {
    format: &'a Format,
    blocks: &'a [u8],
    /// Scratch for the field at hand.
    words: Words,
}

impl Batch<'_> {
    fn codes(&mut self, codes: &mut [i8]) {
        let Format {
            fields, decoder, ..
        } = self.format;
        let unpacker = |field: usize| &decoder.fields[field].unpacker;
        match self.format.code {
            Code::Float { .. } => panic!("a float format has no codes"),
            Code::Direct { field, bias } => {
                unpacker(field).unpack(self.blocks, bytemuck::cast_slice_mut(codes));
                // Flipping the sign bit and subtracting it extends the sign.
                let sign = match fields[field].kind {
                    FieldKind::Signed(bits) => 1 << (bits - 1),
                    _ => 0,
                };
                if (sign, bias) != (0, 0) {
                    for code in codes {
                        *code = (*code ^ sign as i8).wrapping_add((bias - sign) as i8);
                    }
                }
            }
            Code::Table { field, ref values } => {
                unpacker(field).unpack(self.blocks, bytemuck::cast_slice_mut(codes));
                // At a fixed length, the look-up needs no bounds check.
                let mut table = [0; 16];
                table[..values.len()].copy_from_slice(values);
                for code in codes {
                    *code = table[*code as usize % 16];
                }
            }
            Code::Levels { field, .. } => {
                unpacker(field).unpack(self.blocks, bytemuck::cast_slice_mut(codes));
            }
            Code::Grid {
                field,
                ref points,
                signs,
            } => {
                unpacker(field).unpack(self.blocks, &mut self.words);
                let block_values = self.format.block_values;
                for (block, codes) in codes.chunks_exact_mut(block_values).enumerate() {
                    let mask = (1 << fields[field].kind.width()) - 1;
                    let row = |index| {
                        (bits_at(&self.words, unpacker(field).position(block, index)) & mask)
                            as usize
                    };
                    match fields[field].per {
                        4 => copy_rows::<4>(points, row, codes),
                        _ => copy_rows::<8>(points, row, codes),
                    }
                }
                if let Some(signs) = signs {
                    unpacker(signs).unpack(self.blocks, &mut self.words);
                    if fields[signs].per > 1 {
                        self.spread_signs(unpacker(signs));
                    }
                    for (code, &sign) in codes.iter_mut().zip(self.words.as_flattened()) {
                        *code = if sign == 0 {
                            *code
                        } else {
                            code.wrapping_neg()
                        };
                    }
                }
            }
        }
    }

    /// Turns each unpacked element of seven signs into a word of eight, a byte each.
    fn spread_signs(&mut self, unpacker: &Unpacker) {
        let sevens = self.words;
        let blocks = self.words.chunks_exact_mut(self.format.block_values / 8);
        for (block, words) in blocks.take(self.format.decoder.batch_blocks).enumerate() {
            for (element, word) in words.iter_mut().enumerate() {
                let seven = bits_at(&sevens, unpacker.position(block, element)) & 0x7F;
                let eight = seven | (seven.count_ones() & 1) << 7;
                *word = std::array::from_fn(|bit| eight as u8 & 1 << bit);
            }
        }
    }

    /// Computes a scale or an offset for each span, and tells whether its type is integer.
    /// Integers are small enough to be exact in `f32`.
    fn evaluate(&mut self, expression: &Expr, out: &mut [f32]) -> bool {
        let is_integer = match expression {
            Expr::Int(value) => {
                out.fill(*value as f32);
                return true;
            }
            Expr::Float(value) => {
                out.fill(*value);
                return false;
            }
            Expr::Name(name) => {
                let field = self.format.field_index(name).expect("checked at load");
                self.load(field, out);
                return self.format.fields[field].kind.range().is_some();
            }
            Expr::Negate(operand) => {
                let is_integer = self.evaluate(operand, out);
                out.iter_mut().for_each(|value| *value = -*value);
                is_integer
            }
            Expr::Binary(op, left, right) => {
                let others = &mut [0.0; BATCH_SPANS][..out.len()];
                let is_integer = self.evaluate(left, out) & self.evaluate(right, others);
                let pairs = out.iter_mut().zip(&*others);
                match op {
                    BinaryOp::Add => pairs.for_each(|(left, right)| *left += right),
                    BinaryOp::Subtract => pairs.for_each(|(left, right)| *left -= right),
                    BinaryOp::Multiply => pairs.for_each(|(left, right)| *left *= right),
                    _ => unreachable!("checked at load"),
                }
                is_integer
            }
        };
        if is_integer {
            // An integer has no -0, and this turns it into +0.
            out.iter_mut().for_each(|value| *value += 0.0);
        }
        is_integer
    }

    /// A field's value for each span.
    fn load(&mut self, field: usize, out: &mut [f32]) {
        let FieldDecoder {
            unpacker,
            span_positions,
        } = &self.format.decoder.fields[field];
        unpacker.unpack(self.blocks, &mut self.words);
        let raw = span_positions[..out.len()]
            .iter()
            .map(|&position| bits_at(&self.words, position as usize));
        let kind = self.format.fields[field].kind;
        let spare = 32 - kind.width();
        match kind {
            FieldKind::Unsigned(_) | FieldKind::Trit => {
                fill(
                    out,
                    raw.map(|bits| (bits & (u32::MAX >> spare)) as i32 as f32),
                );
            }
            FieldKind::Signed(_) => fill(
                out,
                raw.map(|bits| ((bits << spare) as i32 >> spare) as f32),
            ),
            FieldKind::F16 => widen_halves(raw.map(|bits| bits as u16), out),
            FieldKind::Bf16 => fill(out, raw.map(|bits| f32::from_bits(bits << 16))),
            FieldKind::F32 => fill(out, raw.map(f32::from_bits)),
            FieldKind::Ue4m3 | FieldKind::E4m3 | FieldKind::E8m0 => {
                fill(out, raw.map(|bits| kind.value(bits & 0xFF)))
            }
        }
    }
}

impl FieldKind {
    /// What an element stands for, given its bits and no others.
    pub fn value(self, bits: u32) -> f32 {
        let spare = 32 - self.width();
        match self {
            Self::Unsigned(_) | Self::Trit => bits as f32,
            Self::Signed(_) => ((bits << spare) as i32 >> spare) as f32,
            Self::F16 => f16::from_bits(bits as u16).to_f32(),
            Self::Bf16 | Self::F32 => f32::from_bits(bits << spare),
            Self::Ue4m3 => widen_ue4m3(bits as u8),
            Self::E4m3 => widen_e4m3(bits as u8),
            Self::E8m0 => f32::from_bits((bits << 23).max(1 << 22)),
        }
    }
}

fn fill<T>(out: &mut [T], values: impl Iterator<Item = T>) {
    for (slot, value) in out.iter_mut().zip(values) {
        *slot = value;
    }
}

fn copy_rows<const PER: usize>(points: &[i8], row: impl Fn(usize) -> usize, codes: &mut [i8]) {
    let (rows, _) = points.as_chunks::<PER>();
    for (index, codes) in codes.as_chunks_mut().0.iter_mut().enumerate() {
        *codes = rows[row(index)];
    }
}

/// `span` is no constant on purpose: with one, the compiler unrolls the inner loop and vectorises
/// the outer, at less than half the speed.
fn combine(
    span: usize,
    codes: &[i8],
    value_of: impl Fn(i8) -> f32,
    [scales, offsets]: [&[f32]; 2],
    out: &mut [f32],
) {
    let spans = out.chunks_exact_mut(span).zip(codes.chunks_exact(span));
    for ((out, codes), (scale, offset)) in spans.zip(scales.iter().zip(offsets)) {
        for (weight, &code) in out.iter_mut().zip(codes) {
            *weight = scale * value_of(code) + offset;
        }
    }
}

fn decode_floats(kind: FieldKind, bytes: &[u8], out: &mut [f32]) {
    let halves = bytes.as_chunks().0;
    match kind {
        FieldKind::F16 => {
            for (halves, out) in halves.chunks(BATCH_SPANS).zip(out.chunks_mut(BATCH_SPANS)) {
                widen_halves(halves.iter().copied().map(u16::from_le_bytes), out);
            }
        }
        FieldKind::Bf16 => {
            let widen = |&half| f32::from_bits(u32::from(u16::from_le_bytes(half)) << 16);
            fill(out, halves.iter().map(widen));
        }
        FieldKind::E4m3 => fill(out, bytes.iter().copied().map(widen_e4m3)),
        _ => fill(
            out,
            bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes),
        ),
    }
}

/// Converts at most [`BATCH_SPANS`] values. As a slice they get the processor's own instruction.
fn widen_halves(bits: impl Iterator<Item = u16>, out: &mut [f32]) {
    let halves = &mut [f16::ZERO; BATCH_SPANS][..out.len()];
    fill(halves, bits.map(f16::from_bits));
    halves.convert_to_f32_slice(out);
}

fn widen_e4m3(byte: u8) -> f32 {
    match byte & 0x7F {
        0x7F => f32::NAN,
        size => f32::from_bits(widen_ue4m3(size).to_bits() | u32::from(byte >> 7) << 31),
    }
}

fn widen_ue4m3(byte: u8) -> f32 {
    let (exponent, mantissa) = ((byte >> 3) & 15, u32::from(byte & 7));
    // In units of the least subnormal, 2^-9.
    let units = match exponent {
        _ if byte == 0x7F => 0,
        0 => mantissa,
        _ => (8 + mantissa) << (exponent - 1),
    };
    units as f32 / 512.0
}
