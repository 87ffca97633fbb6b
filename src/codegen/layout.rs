//! Where a format's bits sit on the device. `templates/cuda/layout.cuh.tera` draws the tiles; this
//! decides what goes into a group, the words that hold 32 weights.
//!
//! Code bits come first, cut into runs of 8, 4, 2 or 1 bits so that a shift and a mask give four
//! bytes or eight table indexes at once. Other fields follow end to end. Fields that a whole block
//! shares are stored once, and are loaded into words after the group's own. Redundant fields are
//! left out.
//!
//! An [expanded](Format::expanded) grid's signs and indices are gathered in the first four words,
//! where repacking replaces them by the codes.

use crate::spec::{Code, Expr, FieldKind, Format, Piece, Stored};

pub const TILE_ROWS: usize = 16;
pub const GROUP_VALUES: usize = 32;
pub const STEP_VALUES: usize = 128;

/// A block's record and its neighbour's must fit one 16-byte load.
const MOST_BLOCK_BITS: usize = 64;

pub struct Layout {
    pub group_bytes: usize,
    /// 0 where nothing is shared beyond a group.
    pub block_bytes: usize,
    pub groups_per_block: usize,
    pub spreads: Vec<Spread>,
    pub packed: Vec<Packed>,
}

/// `width` bits of a field that has an element for each weight, from its bit `from` up. They take
/// `width` words. Each shift of a word by `width` brings the next weights to the foot of its cells.
#[derive(Clone, Copy)]
pub struct Spread {
    pub field: usize,
    pub from: usize,
    pub width: usize,
    pub cell: usize,
    pub word: usize,
}

/// The `count` elements of a field that a group needs, `stride` bits apart from bit `at`.
#[derive(Clone, Copy)]
pub struct Packed {
    pub field: usize,
    pub at: usize,
    pub stride: usize,
    pub count: usize,
}

/// Bits that go from one byte of the file to bit `to` of a group. They never straddle a word.
#[derive(Clone, Copy)]
pub struct Move {
    pub byte: usize,
    /// For a trit, the digit that replaces the byte before the shift.
    pub digit: Option<u32>,
    pub shift: usize,
    pub width: usize,
    pub to: usize,
}

impl Layout {
    pub fn new(format: &Format) -> Self {
        let mut layout = Self {
            group_bytes: 0,
            block_bytes: 0,
            groups_per_block: format.block_values.div_ceil(GROUP_VALUES),
            spreads: Vec::new(),
            packed: Vec::new(),
        };
        let (mut own, mut code_words) = (Vec::new(), 0);
        match format.code {
            Code::Float { field } => own.push(field),
            Code::Direct { field, .. } => layout.spread(format, field, 8),
            Code::Table { field, .. } => layout.spread(format, field, 4),
            Code::Levels { field, .. } => layout.spread(format, field, level_cell(format, field)),
            Code::Grid { field, signs, .. } => {
                if format.is_expanded {
                    layout.pack(format, vec![field], 32, |bytes| bytes);
                    code_words = 4;
                } else {
                    own.push(field);
                }
                match signs {
                    Some(signs) if format.fields[signs].per == 1 => layout.spread(format, signs, 8),
                    sevens => own.extend(sevens),
                }
            }
        }

        let (mut shared, mut shared_bits) = (Vec::new(), 0);
        for field in term_fields(format) {
            let (per, width) = (format.fields[field].per, width_of(format, field));
            if per == format.block_values
                && per > GROUP_VALUES
                && shared_bits + width <= MOST_BLOCK_BITS
            {
                shared.push(field);
                shared_bits += width;
            } else if !own.contains(&field) {
                own.push(field);
            }
        }
        // No plane is three bytes wide.
        let round = |bytes: usize| bytes + usize::from(bytes % 4 == 3);
        let start = layout.spread_words().max(code_words) * 32;
        layout.group_bytes = start / 8 + layout.pack(format, own, start, round);
        if !shared.is_empty() {
            let start = layout.group_bytes.div_ceil(4) * 32;
            layout.block_bytes = layout.pack(format, shared, start, usize::next_power_of_two);
        }
        layout
    }

    fn spread_words(&self) -> usize {
        self.spreads.iter().map(|spread| spread.width).sum()
    }

    fn spread(&mut self, format: &Format, field: usize, cell: usize) {
        let mut from = 0;
        for width in [8, 4, 2, 1] {
            if width_of(format, field) & width != 0 {
                let word = self.spread_words();
                self.spreads.push(Spread {
                    field,
                    from,
                    width,
                    cell,
                    word,
                });
                from += width;
            }
        }
    }

    /// Places `fields` from bit `at`, and gives the bytes that they take after `round`.
    fn pack(
        &mut self,
        format: &Format,
        mut fields: Vec<usize>,
        mut at: usize,
        round: impl Fn(usize) -> usize,
    ) -> usize {
        fields.sort_by_key(|&field| std::cmp::Reverse(width_of(format, field)));
        let count = |field: usize| GROUP_VALUES.div_ceil(format.fields[field].per);
        let stride = |field, unit| width_of(format, field).next_multiple_of(unit);
        let bytes = |unit| {
            let bits = fields.iter().map(|&it| count(it) * stride(it, unit));
            round(bits.sum::<usize>().div_ceil(8))
        };
        // Whole bytes are cheaper to extract, where they cost no room.
        let unit = if bytes(8) == bytes(1) { 8 } else { 1 };
        for &field in &fields {
            let (stride, count) = (stride(field, unit), count(field));
            self.packed.push(Packed {
                field,
                at,
                stride,
                count,
            });
            at += stride * count;
        }
        bytes(unit)
    }

    /// Words of a loaded group, its block's included.
    pub fn words(&self) -> usize {
        self.group_bytes.div_ceil(4) + self.block_bytes.div_ceil(4)
    }

    /// Registers that hold the groups of two rows.
    pub fn pair_words(&self) -> usize {
        self.group_bytes.div_ceil(2) + self.block_bytes.div_ceil(2)
    }

    /// Loads for one group.
    pub fn planes(&self) -> usize {
        let narrow = (self.group_bytes % 16).count_ones() as usize;
        self.group_bytes / 16 + narrow + usize::from(self.block_bytes > 0)
    }

    pub fn tile_bytes(&self, k: usize) -> usize {
        let groups = k.next_multiple_of(STEP_VALUES) / GROUP_VALUES;
        let blocks = groups.div_ceil(self.groups_per_block);
        TILE_ROWS * (groups * self.group_bytes + blocks * self.block_bytes)
    }

    pub fn matrix_bytes(&self, n: usize, k: usize) -> usize {
        n.div_ceil(TILE_ROWS) * self.tile_bytes(k)
    }

    /// How the `group`th group of a block is put together. For floats, bytes count from the first
    /// of 32 one-value blocks.
    pub fn moves(&self, format: &Format, group: usize) -> Vec<Move> {
        let mut moves = Vec::new();
        let mut take = |field: usize, weight: usize, bits: std::ops::Range<usize>, to: usize| {
            let (field, weight) = (&format.fields[field], group * GROUP_VALUES + weight);
            let block_start = weight / format.block_values * format.block_bytes;
            for piece in &field.elements[weight % format.block_values / field.per] {
                moves.extend(overlap(piece, block_start, &bits, to));
            }
        };
        for spread in &self.spreads {
            let Spread {
                field,
                from,
                width,
                cell,
                word,
            } = *spread;
            let (cells, shifts) = (32 / cell, cell / width);
            for weight in 0..GROUP_VALUES {
                let j = weight / cells;
                let to = 32 * (word + j / shifts) + weight % cells * cell + j % shifts * width;
                take(field, weight, from..from + width, to);
            }
        }
        for &Packed {
            field,
            at,
            stride,
            count,
        } in &self.packed
        {
            for element in 0..count {
                let weight = element * GROUP_VALUES / count;
                take(
                    field,
                    weight,
                    0..width_of(format, field),
                    at + element * stride,
                );
            }
        }
        moves
    }

    /// For each word, the bits that repacking flips: the sign bits of direct codes, which makes
    /// every code an unsigned byte plus a bias.
    pub fn flips(&self, format: &Format) -> Vec<(usize, u32)> {
        let Code::Direct { field, .. } = format.code else {
            return Vec::new();
        };
        match (format.fields[field].kind, self.spreads.last()) {
            (FieldKind::Signed(_), Some(top)) => {
                let mask = (u32::MAX / ((1 << top.width) - 1)) << (top.width - 1);
                (top.word..top.word + top.width)
                    .map(|word| (word, mask))
                    .collect()
            }
            _ => Vec::new(),
        }
    }
}

pub fn width_of(format: &Format, field: usize) -> usize {
    format.fields[field].kind.width() as usize
}

/// The bits of the cell that a float code takes once its runs are joined.
pub fn level_cell(format: &Format, field: usize) -> usize {
    width_of(format, field).next_multiple_of(4)
}

/// The fields that the scale and the offset use, each once.
fn term_fields(format: &Format) -> Vec<usize> {
    let terms = [&format.scale, &format.offset].into_iter().flatten();
    let names: Vec<&str> = terms.flat_map(Expr::names).collect();
    (0..format.fields.len())
        .filter(|&field| names.contains(&format.fields[field].name.as_str()))
        .collect()
}

/// The moves for that part of a piece which lies within `bits` of its element, where the first of
/// those bits goes to `to`.
fn overlap(
    piece: &Piece,
    block_start: usize,
    bits: &std::ops::Range<usize>,
    to: usize,
) -> Vec<Move> {
    let (digit, shift, width) = match piece.stored {
        Stored::Bits { shift, width } => (None, shift as usize, width as usize),
        Stored::Digit(digit) => (Some(digit), 0, 2),
    };
    let first = piece.to as usize;
    let (mut bit, end) = (first.max(bits.start), (first + width).min(bits.end));
    let mut moves = Vec::new();
    while bit < end {
        let to = to + bit - bits.start;
        let width = (end - bit).min(32 - to % 32);
        moves.push(Move {
            byte: block_start + piece.byte,
            digit,
            shift: shift + bit - first,
            width,
            to,
        });
        bit += width;
    }
    moves
}
