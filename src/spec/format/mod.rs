//! A validated quant format: where each field's bits sit, and how fields become weights.

mod code;
mod decode;
mod file;
mod placement;
mod redundant;
mod rotation;
mod unpack;
mod vector;

use super::Expr;
use decode::Decoder;
pub use rotation::Rotation;
use vector::Vector;

const MAX_BLOCK_VALUES: usize = 512;

/// The fewest weights that may share a scale: one `dp4a`'s worth.
const MIN_SPAN: usize = 4;

/// A weight is `scale * code + offset`, each step rounded to `f32`.
#[derive(Debug)]
pub struct Format {
    /// ASCII letters, digits and underscores, starting with a letter.
    pub name: String,
    pub summary: String,
    pub ggml_type: Option<u32>,
    /// The `dtype` under which safetensors files hold this format.
    pub safetensors_type: Option<String>,
    /// 1 for a float format, else a multiple of 32.
    pub block_values: usize,
    pub block_bytes: usize,
    pub fields: Vec<Field>,
    pub code: Code,
    /// Over fields with a `per` of at least 4, using `+`, `-` and `*` alone. `None` for floats.
    /// No integer in it passes 2^24. A field serves the code, or the scale and offset, or is redundant.
    pub scale: Option<Expr>,
    /// A zero point `z` is the offset `-(scale * z)`.
    pub offset: Option<Expr>,
    /// Its size divides the block.
    pub rotation: Option<Rotation>,
    /// The spec as written, for files that carry it.
    pub text: String,
    /// See [`Self::expanded`].
    pub is_expanded: bool,
    decoder: Decoder,
    vectors: Vec<Vector>,
}

impl Format {
    /// For `serialize_with`, in keys and names.
    pub fn serialize_name<S: serde::Serializer>(
        format: &std::sync::Arc<Self>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        let layout = if format.is_expanded { " expanded" } else { "" };
        to.collect_str(&format_args!("{}{layout}", format.name))
    }

    /// Whether each weight is a float by itself, with no scale.
    pub fn is_float(&self) -> bool {
        matches!(self.code, Code::Float { .. })
    }

    /// Whether its codes are no `i8`, so that it cannot meet activations in integers.
    pub fn has_float_codes(&self) -> bool {
        matches!(self.code, Code::Float { .. } | Code::Levels { .. })
    }

    /// How many consecutive rows share the element of some field.
    pub fn band_rows(&self) -> usize {
        let rows = self.fields.iter().map(|field| field.sharing.rows);
        rows.max().unwrap_or(1)
    }

    /// Bytes of `k` weights, or `None` when they are not whole blocks.
    pub fn row_bytes(&self, k: usize) -> Option<usize> {
        if !k.is_multiple_of(self.block_values) {
            return None;
        }
        (k / self.block_values).checked_mul(self.block_bytes)
    }

    /// Whether the same fields give the same weights, wherever their bits lie.
    pub fn has_fields_of(&self, other: &Self) -> bool {
        let fields = |it: &Self| {
            Vec::from_iter(
                it.fields
                    .iter()
                    .map(|it| (it.name.clone(), it.kind, it.per)),
            )
        };
        (&self.code, &self.scale, &self.offset) == (&other.code, &other.scale, &other.offset)
            && (self.rotation, fields(self)) == (other.rotation, fields(other))
    }

    /// The same format, but a card holds each code in four bits and so looks none up. That takes a grid
    /// whose codes are the odd numbers from -15 to 15, and changes no result.
    pub fn expanded(&self) -> Option<Self> {
        let Code::Grid {
            field,
            points,
            signs: Some(signs),
        } = &self.code
        else {
            return None;
        };
        let (index, signs) = (&self.fields[*field], &self.fields[*signs]);
        // A group's indices and signs must fit the words that its codes will take.
        let fits = (index.per, signs.per) == (4, 1) && index.kind.width() <= 12;
        let is_odd = points.iter().all(|it| it % 2 == 1 && *it < 16);
        let copy = (fits && is_odd).then(|| Self::parse(&self.name, &self.text).ok())??;
        Some(Self {
            is_expanded: true,
            ..copy
        })
    }

    pub fn field_index(&self, name: &str) -> Option<usize> {
        self.fields.iter().position(|field| field.name == name)
    }
}

#[derive(Debug)]
pub struct Field {
    /// Lower-case ASCII letters, digits and underscores, starting with a letter.
    pub name: String,
    pub kind: FieldKind,
    /// How many consecutive weights share one element: a power of two, or the whole block.
    pub per: usize,
    pub sharing: Sharing,
    /// The pieces of each of a block's `block_values / per` elements, lowest bits first.
    pub elements: Vec<Vec<Piece>>,
    /// What a redundant field repeats. See [`Format::fill_redundant`].
    holds: Option<Expr>,
}

/// The other blocks in which an encoder repeats a field's elements. So each block decodes alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sharing {
    /// All blocks of a row. The field then has one element.
    pub whole_row: bool,
    /// The same blocks of so many consecutive rows: a power of two.
    pub rows: usize,
}

impl Sharing {
    pub const NONE: Self = Self {
        whole_row: false,
        rows: 1,
    };
}

impl Field {
    /// The raw bits of one element: the plain reading that fast paths must match.
    pub fn read(&self, block: &[u8], element: usize) -> u32 {
        let read = |piece: &Piece| u32::from(piece.stored.read(block[piece.byte])) << piece.to;
        self.elements[element].iter().map(read).sum()
    }

    /// Replaces one element of any kind but a trit with the low bits of `bits`.
    pub fn write(&self, block: &mut [u8], element: usize, bits: u32) {
        for piece in &self.elements[element] {
            if let Stored::Bits { shift, width } = piece.stored {
                let mask = ((1 << width) - 1) << shift;
                let kept = u32::from(block[piece.byte]) & !mask;
                block[piece.byte] = (kept | (bits >> piece.to << shift) & mask) as u8;
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FieldKind {
    /// Of 1 to 16 bits.
    Unsigned(u32),
    /// Two's complement, of 2 to 16 bits.
    Signed(u32),
    /// A base-3 digit, two bits wide once unpacked.
    Trit,
    F16,
    Bf16,
    F32,
    /// Unsigned E4M3 in a byte whose top bit is ignored; the byte 0x7F is zero.
    Ue4m3,
    /// E4M3 with a sign and no infinities; 0x7F and 0xFF are NaN.
    E4m3,
    /// The power of two `2^(byte - 127)`, which for 0xFF is infinite in `f32`.
    E8m0,
}

/// As a spec writes it.
impl std::fmt::Display for FieldKind {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Unsigned(bits) => write!(formatter, "u{bits}"),
            Self::Signed(bits) => write!(formatter, "i{bits}"),
            named => formatter.write_str(&format!("{named:?}").to_lowercase()),
        }
    }
}

impl FieldKind {
    /// The inverse of its `Display`.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let bits = |prefix, least| {
            let bits = text.strip_prefix(prefix)?.parse().ok()?;
            (least..=16).contains(&bits).then_some(bits)
        };
        match text {
            "trit" => Some(Self::Trit),
            "f16" => Some(Self::F16),
            "bf16" => Some(Self::Bf16),
            "f32" => Some(Self::F32),
            "e4m3" => Some(Self::E4m3),
            "e8m0" => Some(Self::E8m0),
            "ue4m3" => Some(Self::Ue4m3),
            _ => (bits('u', 1).map(Self::Unsigned)).or(bits('i', 2).map(Self::Signed)),
        }
    }

    /// Bits of an unpacked element.
    pub fn width(self) -> u32 {
        match self {
            Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::Trit => 2,
            Self::Ue4m3 | Self::E4m3 | Self::E8m0 => 8,
            Self::F16 | Self::Bf16 => 16,
            Self::F32 => 32,
        }
    }

    /// The least and the greatest value of an integer kind.
    pub fn range(self) -> Option<(i64, i64)> {
        match self {
            Self::Unsigned(bits) => Some((0, (1 << bits) - 1)),
            Self::Signed(bits) => Some((-(1 << (bits - 1)), (1 << (bits - 1)) - 1)),
            Self::Trit => Some((0, 2)),
            Self::F16 | Self::Bf16 | Self::F32 | Self::Ue4m3 | Self::E4m3 | Self::E8m0 => None,
        }
    }

    /// A float of 16 or 32 bits.
    fn is_wide_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32)
    }
}

/// Part of an element, held in one byte of the block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub byte: usize,
    pub stored: Stored,
    /// The element's bit at which this piece starts.
    pub to: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stored {
    Bits {
        shift: u32,
        width: u32,
    },
    /// The digit `(byte * 3^n % 256) * 3 / 256`.
    Digit(u32),
}

impl Stored {
    pub fn read(self, byte: u8) -> u8 {
        let byte = u32::from(byte);
        match self {
            Self::Bits { shift, width } => ((byte >> shift) & ((1 << width) - 1)) as u8,
            Self::Digit(digit) => (byte * 3u32.pow(digit) % 256 * 3 / 256) as u8,
        }
    }
}

/// How bits become the code. `field` and `signs` index [`Format::fields`].
#[derive(Debug, PartialEq)]
pub enum Code {
    /// The field is the weight: an `e4m3`, or a little-endian `f16`, `bf16` or `f32`, that fills the block.
    Float { field: usize },
    /// An integer of at most 8 bits for each weight, plus `bias`. The sum fits an `i8`.
    Direct { field: usize, bias: i32 },
    /// An unsigned field of at most 4 bits for each weight, which indexes `values`.
    Table { field: usize, values: Vec<i8> },
    /// A field of at most 8 bits for each weight, whose bits index `values`: those of a table, which
    /// are finite and not all zero, or of an `e4m3`.
    Levels { field: usize, values: Vec<f32> },
    /// An unsigned field for each 4 or 8 weights (its `per`), which picks a row of `points`.
    /// A set bit in `signs` negates. That is a `u1` for each weight, or a `u7` for each 8 whose
    /// parity is the eighth sign. No point is -128.
    Grid {
        field: usize,
        points: Vec<i8>,
        signs: Option<usize>,
    },
}
