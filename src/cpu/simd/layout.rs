//! How quantized weights and activations lie in memory.
//!
//! A tile holds 16 rows, block after block. Every item has an element for each row:
//!
//! ```text
//! block = scale's block factor, offset's block factor, group...
//! group = a vector for each bit of a code, span...
//! span  = scale's span factor, offset's span factor
//! ```
//!
//! A vector has four bytes for each row, which meet four consecutive activations. Codes are cut
//! into parts of 8, 4, 2 and 1 bits, lowest first. A part of `w` bits takes `w` vectors, and each
//! shift by `w` brings the next four weights to the foot of the bytes.

use super::{LANES, Quads};

/// Activations that share a scale.
pub const GROUP: usize = 32;

/// Activations as `scale * code`, in one cache line.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct Group {
    pub codes: [i8; GROUP],
    pub scale: f32,
    /// Of the codes: all 32, then each 16, then each 8.
    pub(super) sums: [f32; 7],
}

/// A number as tiles store it, little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    I8,
    F16,
    Bf16,
    F32,
}

impl Element {
    #[inline(always)]
    pub const fn bytes(self) -> usize {
        match self {
            Self::I8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
        }
    }
}

/// How stored bits become a code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codes {
    /// 2 to 6 bits, plus `bias`.
    Direct { bits: usize, bias: i8 },
    /// 1 to 4 bits, which index `values`.
    Table { bits: usize, values: [i8; 16] },
    /// The code itself.
    Bytes,
}

impl Codes {
    pub fn bits(self) -> usize {
        match self {
            Self::Direct { bits, .. } | Self::Table { bits, .. } => bits,
            Self::Bytes => 8,
        }
    }
}

/// A scale or an offset: a constant, times a factor for each block, times one for each span.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Term {
    pub constant: f32,
    pub block: Option<Element>,
    pub span: Option<Element>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QuantizedLayout {
    pub codes: Codes,
    /// 8, 16 or 32 weights.
    pub span: usize,
    pub block_groups: usize,
    pub scale: Term,
    pub offset: Option<Term>,
}

impl QuantizedLayout {
    /// Of rows of `k` weights, which are whole blocks.
    pub fn tile_bytes(&self, k: usize) -> usize {
        k / GROUP / self.block_groups * self.block_bytes()
    }

    fn block_bytes(&self) -> usize {
        self.factor_bytes(2, |term| term.block) + self.block_groups * self.group_bytes()
    }

    fn group_bytes(&self) -> usize {
        self.code_bytes() + GROUP / self.span * self.factor_bytes(2, |term| term.span)
    }

    fn code_bytes(&self) -> usize {
        self.codes.bits() * size_of::<Quads>()
    }

    /// Of one factor of the first `terms` terms: the scale, and then the offset.
    fn factor_bytes(&self, terms: usize, factor: fn(Term) -> Option<Element>) -> usize {
        let terms = [Some(self.scale), self.offset].into_iter().take(terms);
        LANES * (terms.flatten().filter_map(factor).map(Element::bytes)).sum::<usize>()
    }

    /// Where each group of a row of `k` weights starts in its tile.
    pub fn group_starts(&self, k: usize) -> Vec<usize> {
        let (first, step) = (self.factor_bytes(2, |term| term.block), self.group_bytes());
        let groups = |block: usize| (0..self.block_groups).map(move |it| block + first + it * step);
        let blocks = (0..self.tile_bytes(k)).step_by(self.block_bytes());
        blocks.flat_map(groups).collect()
    }

    /// Where the block factors of the scale (`term` 0) or of the offset (1) start.
    pub fn block_factor_starts(&self, term: usize, k: usize) -> Vec<usize> {
        let first = self.factor_bytes(term, |term| term.block);
        ((first..self.tile_bytes(k)).step_by(self.block_bytes())).collect()
    }

    /// As [`Self::block_factor_starts`], for the span factors.
    pub fn span_factor_starts(&self, term: usize, k: usize) -> Vec<usize> {
        let [first, step] = [term, 2].map(|terms| self.factor_bytes(terms, |term| term.span));
        let first = first + self.code_bytes();
        let spans = |group: usize| (0..GROUP / self.span).map(move |it| group + first + it * step);
        self.group_starts(k).into_iter().flat_map(spans).collect()
    }

    /// Puts one row's stored bits, a byte for each weight, into its lane of the groups at `starts`.
    pub fn write_codes(&self, stored: &[u8], starts: &[usize], lane: usize, tile: &mut [u8]) {
        let write = match self.codes.bits() {
            1 => write_codes::<1>,
            2 => write_codes::<2>,
            3 => write_codes::<3>,
            4 => write_codes::<4>,
            5 => write_codes::<5>,
            6 => write_codes::<6>,
            _ => write_codes::<8>,
        };
        write(stored, starts, lane % LANES, tile);
    }
}

fn write_codes<const BITS: usize>(stored: &[u8], starts: &[usize], lane: usize, tile: &mut [u8]) {
    for (group, &start) in stored.as_chunks::<GROUP>().0.iter().zip(starts) {
        let mut words = [0u32; BITS];
        for (quad, bytes) in group.as_chunks::<4>().0.iter().enumerate() {
            for width in [8, 4, 2, 1] {
                if let Some(part) = Part::of(BITS, width, quad) {
                    let mask = 0x0101_0101 * u32::from(part.mask >> part.from);
                    let bits = u32::from_le_bytes(*bytes) >> part.from & mask;
                    words[part.vector] |= bits << part.at;
                }
            }
        }
        let (vectors, _) = tile[start..][..BITS * size_of::<Quads>()].as_chunks_mut::<64>();
        for (vector, word) in vectors.iter_mut().zip(words) {
            vector.as_chunks_mut().0[lane] = word.to_le_bytes();
        }
    }
}

/// Some bits of four consecutive codes.
pub(super) struct Part {
    pub vector: usize,
    /// The lowest of the bits in the vector's bytes, and in the code.
    pub at: usize,
    pub from: usize,
    /// The bits in the code.
    pub mask: u8,
}

impl Part {
    /// The part of `width` bits, if codes of `bits` have one, for a group's `quad`th four weights.
    #[inline(always)]
    pub const fn of(bits: usize, width: usize, quad: usize) -> Option<Self> {
        if bits & width == 0 {
            return None;
        }
        let from = bits & !(2 * width - 1);
        Some(Self {
            vector: from + quad * width / 8,
            at: quad * width % 8,
            from,
            mask: u8::MAX >> (8 - width) << from,
        })
    }
}
