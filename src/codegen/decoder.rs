//! A format's spec as the C expressions that `format.cuh.tera` prints.

use std::sync::Arc;

use serde::Serialize;

use super::fp4::block_scale_field;
use super::layout::{Layout, Packed, level_cell, width_of};
use super::term::{Term, element};
use crate::spec::{Code, FieldKind, Format, Rotation};

/// Table and grid values are stored with this added, so that every code is an unsigned byte.
const BYTE_BIAS: i32 = 128;

/// What the formats' grids take of a block's shared memory.
pub fn grid_words(formats: &[Arc<Format>]) -> usize {
    Decoders::new(formats).grid_words
}

/// What `layout.cuh.tera` needs to know of a kernel's formats.
#[derive(Serialize)]
pub struct Decoders {
    formats: Vec<Decoder>,
    pub group_words: usize,
    grids: Vec<String>,
    grid_words: usize,
    has_levels: bool,
    /// All formats of a kernel have the same.
    rotation: Option<Rotation>,
}

#[derive(Serialize)]
struct Decoder {
    name: String,
    summary: String,
    group_bytes: usize,
    block_bytes: usize,
    groups_per_block: usize,
    code: CodeClass,
    bias: i32,
    span: usize,
    offset: bool,
    has_e4m3: bool,
    /// Where the weights suit `mma_fp4`.
    block_scales: Option<String>,
    terms: Vec<Term>,
}

#[derive(Serialize)]
#[serde(tag = "class", rename_all = "snake_case")]
enum CodeClass {
    Float {
        value: String,
        is_f16: bool,
        is_e4m3: bool,
    },
    /// Float codes under a scale. In f16 they are divided by `unit`, and the scale is multiplied by it.
    Levels {
        value: String,
        unit: String,
        is_e4m3: bool,
        nibbles: Option<Nibbles>,
    },
    /// A table of 16 that [`opposed_halves`] accepts, as the sizes of each half.
    Opposed {
        cells: String,
        positive: Vec<String>,
        negative: Vec<String>,
        positive_first: bool,
        tops: Option<Vec<String>>,
    },
    Direct {
        cells: String,
        nibbles: bool,
    },
    /// A nibble is half of its byte.
    Expanded,
    Table {
        cells: String,
        words: Vec<String>,
    },
    Grid {
        point: String,
        /// A byte of 0 or 1 for each weight.
        signs: Option<String>,
        /// In place of `signs`: the seven bits of eight weights.
        seven_signs: Option<String>,
        /// See [`has_small_points`].
        is_small: bool,
        /// Every point is odd, which makes it cheaper to negate.
        is_odd: bool,
    },
}

/// A table of up to 16 floats, as the low and the high bytes of their f16.
#[derive(Serialize)]
struct Nibbles {
    cells: String,
    /// The word of the kernel's grids at which its `f32`s start.
    at: usize,
    bytes: [Vec<String>; 2],
}

impl Decoders {
    pub fn new(formats: &[Arc<Format>]) -> Self {
        let (mut decoders, mut grids, mut group_words) = (Vec::new(), Vec::new(), 0);
        for format in formats {
            let layout = Layout::new(format);
            group_words = group_words.max(layout.words());
            decoders.push(Decoder::new(format, &layout, grids.len()));
            if let (Code::Grid { points, .. }, false) = (&format.code, format.is_expanded) {
                grids.extend(biased_words(points));
            }
            grids.extend(looked_up_levels(format).iter().map(|it| it.to_bits()));
        }
        Self {
            formats: decoders,
            group_words,
            grid_words: grids.len(),
            grids: table_lines(&grids),
            has_levels: formats.iter().any(|it| !looked_up_levels(it).is_empty()),
            rotation: formats.first().and_then(|it| it.rotation),
        }
    }
}

impl Decoder {
    /// Its grid, if it has one, starts at word `grid_at` of the kernel's grids.
    fn new(format: &Format, layout: &Layout, grid_at: usize) -> Self {
        let packed = |field| packed_of(layout, field);
        let (code, bias) = match &format.code {
            &Code::Float { field } => {
                let value = element(format, packed(field), "i");
                let is_f16 = format.fields[field].kind == FieldKind::F16;
                let is_e4m3 = format.fields[field].kind == FieldKind::E4m3;
                (
                    CodeClass::Float {
                        value,
                        is_f16,
                        is_e4m3,
                    },
                    0,
                )
            }
            Code::Levels { field, values } => (levels(format, layout, *field, values, grid_at), 0),
            &Code::Direct { field, bias } => {
                let flipped = match format.fields[field].kind {
                    FieldKind::Signed(bits) => 1 << (bits - 1),
                    _ => 0,
                };
                let cells = cells(layout, "j");
                let nibbles = width_of(format, field) == 4;
                (CodeClass::Direct { cells, nibbles }, bias - flipped)
            }
            Code::Table { values, .. } if opposed_halves(values).is_some() => {
                let positive_first = opposed_halves(values) == Some(true);
                let half = |first: bool| {
                    let sizes = values[if first { 0..8 } else { 8..16 }]
                        .as_chunks::<4>()
                        .0
                        .iter();
                    sizes
                        .map(|word| hex(u32::from_le_bytes(word.map(i8::unsigned_abs))))
                        .collect()
                };
                let code = CodeClass::Opposed {
                    cells: cells(layout, "j / 2"),
                    positive: half(positive_first),
                    negative: half(!positive_first),
                    positive_first,
                    tops: top_bytes(values, positive_first),
                };
                (code, -BYTE_BIAS)
            }
            Code::Table { values, .. } => {
                let mut values = values.clone();
                values.resize(values.len().next_multiple_of(8), 0);
                let words = biased_words(&values).map(hex).collect();
                let cells = cells(layout, "j / 2");
                (CodeClass::Table { cells, words }, -BYTE_BIAS)
            }
            Code::Grid { .. } if format.is_expanded => (CodeClass::Expanded, -15),
            &Code::Grid {
                field,
                signs,
                ref points,
            } => {
                let point = match format.fields[field].per {
                    4 => element(format, packed(field), "j"),
                    _ => format!("2 * {} + j % 2", element(format, packed(field), "(j / 2)")),
                };
                let point = match grid_at {
                    0 => point,
                    _ => format!("{grid_at} + {point}"),
                };
                let (signs, seven_signs) = match signs {
                    Some(signs) if format.fields[signs].per > 1 => {
                        (None, Some(element(format, packed(signs), "(j / 2)")))
                    }
                    signs => (signs.map(|_| cells(layout, "j")), None),
                };
                (
                    CodeClass::Grid {
                        point,
                        signs,
                        seven_signs,
                        is_small: has_small_points(format),
                        is_odd: points.iter().all(|it| it % 2 != 0),
                    },
                    -BYTE_BIAS,
                )
            }
        };
        let terms = [("scale", &format.scale), ("offset", &format.offset)];
        Self {
            name: format.name.clone(),
            summary: format.summary.clone(),
            group_bytes: layout.group_bytes,
            block_bytes: layout.block_bytes,
            groups_per_block: layout.groups_per_block,
            code,
            bias,
            span: format.span(),
            offset: format.offset.is_some(),
            has_e4m3: format.fields.iter().any(|it| it.kind == FieldKind::E4m3),
            block_scales: block_scale_field(format)
                .map(|field| format!("bits<16>(g, {})", packed(field).at)),
            terms: (terms.into_iter())
                .filter_map(|(name, expr)| Some(Term::new(name, expr.as_ref()?, format, layout)))
                .collect(),
        }
    }
}

/// Whether its codes are a grid's points of 0 to 15 with a sign each, which one instruction turns into `f16`.
pub fn has_small_points(format: &Format) -> bool {
    matches!(&format.code, Code::Grid { points, signs: Some(signs), .. }
        if format.fields[*signs].per == 1 && points.iter().all(|it| (0..16).contains(it)))
}

/// The table of floats that a format's kernels hold, if it has one.
pub fn looked_up_levels(format: &Format) -> &[f32] {
    match &format.code {
        Code::Levels { field, values } if format.fields[*field].kind != FieldKind::E4m3 => values,
        _ => &[],
    }
}

fn levels(format: &Format, layout: &Layout, field: usize, values: &[f32], at: usize) -> CodeClass {
    // The largest code comes to lie between 1 and 2, so a scale leaves f16's normal numbers only
    // where all of its weights do.
    let largest = values.iter().fold(0.0, |most, it| it.abs().max(most));
    let unit = f32::from_bits(largest.to_bits() >> 23 << 23);
    let (cell, is_e4m3) = (
        level_cell(format, field),
        looked_up_levels(format).is_empty(),
    );
    let word = cells(layout, &format!("i / {}", 32 / cell));
    let index = format!(
        "({word}) >> i % {} * {cell} & {}",
        32 / cell,
        (1 << cell) - 1
    );
    let bytes = |shift: u32| {
        let half = |index| half::f16::from_f32(values.get(index).map_or(0.0, |it: &f32| it / unit));
        let word =
            |first: usize| [0, 1, 2, 3].map(|it| (half(first + it).to_bits() >> shift) as u8);
        Vec::from_iter([0, 4, 8, 12].map(|first| hex(u32::from_le_bytes(word(first)))))
    };
    CodeClass::Levels {
        value: match at {
            _ if is_e4m3 => "from_e4m3(signed_bits<8>(g, 8 * i))".into(),
            0 => format!("as_float(grids[{index}])"),
            _ => format!("as_float(grids[{at} + ({index})])"),
        },
        unit: format!("{unit:?}f"),
        is_e4m3,
        nibbles: (cell == 4).then(|| Nibbles {
            cells: word,
            at,
            bytes: [0, 8].map(bytes),
        }),
    }
}

/// Whether the first half of a table is the positive one, if its halves lie on opposite sides of zero.
fn opposed_halves(values: &[i8]) -> Option<bool> {
    let (first, second) = values.split_at_checked(8).filter(|_| values.len() == 16)?;
    let opposed = |positive: &[i8], negative: &[i8]| {
        positive.iter().all(|&it| it >= 0) && negative.iter().all(|it| (-127..=0).contains(it))
    };
    (opposed(first, second) || opposed(second, first)).then(|| opposed(first, second))
}

/// An opposed table as the top bytes of its values in f16, with the negative half's last and halved,
/// if that loses nothing.
fn top_bytes(values: &[i8], positive_first: bool) -> Option<Vec<String>> {
    let (first, second) = values.split_at(8);
    let halves = match positive_first {
        true => [(first, 8), (second, 9)],
        false => [(second, 8), (first, 9)],
    };
    let top = |value: i8, shift: u32| {
        let bits = half::f16::from(value).to_bits();
        (bits.trailing_zeros() >= shift).then_some((bits >> shift) as u8)
    };
    let tops = halves.map(|(half, shift)| half.iter().map(move |&it| top(it, shift)));
    let tops: Vec<u8> = tops.into_iter().flatten().collect::<Option<_>>()?;
    let words = tops.as_chunks::<4>().0.iter();
    Some(words.map(|&it| hex(u32::from_le_bytes(it))).collect())
}

pub fn packed_of(layout: &Layout, field: usize) -> &Packed {
    let packed = layout.packed.iter().find(|packed| packed.field == field);
    packed.expect("a layout packs every code field that it does not spread")
}

/// The spread field's elements, one to a cell, for word `index`.
fn cells(layout: &Layout, index: &str) -> String {
    let runs = layout.spreads.iter().map(|spread| {
        let run = format!(
            "cells<{}, {}>(g, {}, {index})",
            spread.width, spread.cell, spread.word
        );
        match spread.from {
            0 => run,
            from => format!("{run} << {from}"),
        }
    });
    runs.collect::<Vec<_>>().join(" | ")
}

pub fn biased_words(values: &[i8]) -> impl Iterator<Item = u32> {
    let (words, _) = values.as_chunks::<4>();
    let biased = |value: i8| (i32::from(value) + BYTE_BIAS) as u8;
    words
        .iter()
        .map(move |word| u32::from_le_bytes(word.map(biased)))
}

pub fn hex(word: u32) -> String {
    format!("0x{word:08X}")
}

/// The lines of an array's initialiser.
pub fn table_lines(words: &[u32]) -> Vec<String> {
    let line = |words: &[u32]| {
        words
            .iter()
            .map(|&word| hex(word) + ",")
            .collect::<Vec<_>>()
            .join(" ")
    };
    words.chunks(8).map(line).collect()
}
