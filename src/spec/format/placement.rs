//! Evaluates fields' placements into pieces, and proves that they can be inverted: every bit of
//! every element has one place, and every bit of the block one owner.

use std::ops::Range;

use serde::Deserialize;
use toml::Spanned;

use super::{Field, FieldKind, Piece, Stored};
use crate::error::Result;
use crate::spec::Expr;
use crate::spec::source::{Formula, Source};

/// 3^5 = 243 values fit in a byte.
const DIGITS_PER_BYTE: i64 = 5;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RawPlace {
    when: Option<Formula>,
    bits: Option<Spanned<String>>,
    byte: Formula,
    bit: Option<Formula>,
    digit: Option<Formula>,
}

/// Where some bits of some of a field's elements lie, as expressions of the element's index.
struct Place {
    when: Expr,
    bits: Range<u32>,
    byte: Expr,
    /// The first bit or, for a trit, the digit.
    within: Expr,
}

impl Place {
    fn new(source: &Source, raw: &Spanned<RawPlace>, kind: FieldKind) -> Result<Self> {
        let place = raw.get_ref();
        let within = match (kind, &place.digit) {
            (FieldKind::Trit, Some(_)) if place.bit.is_none() && place.bits.is_none() => {
                &place.digit
            }
            (FieldKind::Trit, _) => {
                return source.fail(
                    raw,
                    "place a trit by `byte` and `digit`, with no `bit` or `bits`",
                );
            }
            (_, Some(digit)) => return source.fail(digit, "only a trit has a `digit`"),
            (_, None) => &place.bit,
        };
        let width = kind.width();
        let bits = match &place.bits {
            None => 0..width,
            Some(text) => match parse_range(text.get_ref()) {
                Some(bits) if !bits.is_empty() && bits.end <= width => bits,
                _ => return source.fail(text, format!("expected a range within \"0..{width}\"")),
            },
        };
        let or_default = |formula: &Option<Formula>, default| match formula {
            Some(formula) => source.integer_expression(formula, &["i"]),
            None => Ok(Expr::Int(default)),
        };
        Ok(Self {
            when: or_default(&place.when, 1)?,
            bits,
            byte: source.integer_expression(&place.byte, &["i"])?,
            within: or_default(within, 0)?,
        })
    }

    /// What it contributes to one element.
    fn pieces(&self, kind: FieldKind, index: usize, bytes: usize) -> Result<Vec<Piece>, String> {
        let evaluate = |expression: &Expr| expression.evaluate(&|_| index as i64);
        if evaluate(&self.when)? == 0 {
            return Ok(Vec::new());
        }
        let (byte, within) = (evaluate(&self.byte)?, evaluate(&self.within)?);
        if byte < 0 || within < 0 {
            return Err("its position is negative".into());
        }
        let inside = |byte: i64| match usize::try_from(byte) {
            Ok(byte) if byte < bytes => Ok(byte),
            _ => Err(format!("byte {byte} is outside the block of {bytes} bytes")),
        };
        if kind == FieldKind::Trit {
            if within >= DIGITS_PER_BYTE {
                return Err(format!(
                    "there is no digit {within}; a byte holds digits 0 to 4"
                ));
            }
            let (byte, stored) = (inside(byte)?, Stored::Digit(within as u32));
            return Ok(vec![Piece {
                byte,
                stored,
                to: 0,
            }]);
        }
        let mut byte = byte.saturating_add(within / 8);
        let (mut shift, mut to) = ((within % 8) as u32, self.bits.start);
        let mut pieces = Vec::new();
        while to < self.bits.end {
            let width = (self.bits.end - to).min(8 - shift);
            let stored = Stored::Bits { shift, width };
            pieces.push(Piece {
                byte: inside(byte)?,
                stored,
                to,
            });
            (byte, shift, to) = (byte + 1, 0, to + width);
        }
        Ok(pieces)
    }
}

fn parse_range(text: &str) -> Option<Range<u32>> {
    let (start, end) = text.split_once("..")?;
    Some(start.trim().parse().ok()?..end.trim().parse().ok()?)
}

/// A field's name and an element's index.
type Owner<'a> = (&'a str, usize);

/// Who owns each bit, or each digit, of a byte.
#[derive(Clone, Default)]
struct Byte<'a> {
    holds_digits: bool,
    owners: [Option<Owner<'a>>; 8],
}

/// A block as its fields fill it.
pub(super) struct Occupancy<'a> {
    bytes: Vec<Byte<'a>>,
}

impl<'a> Occupancy<'a> {
    pub fn new(block_bytes: usize) -> Self {
        Self {
            bytes: vec![Byte::default(); block_bytes],
        }
    }

    /// The pieces of each of a field's `count` elements, as [`Field::elements`] holds them.
    pub fn place(
        &mut self,
        source: &Source,
        name: &'a str,
        kind: FieldKind,
        count: usize,
        places: &Spanned<Vec<Spanned<RawPlace>>>,
    ) -> Result<Vec<Vec<Piece>>> {
        let mut elements = vec![Vec::new(); count];
        let mut covered = vec![0u64; count];
        for raw in places.get_ref() {
            let place = Place::new(source, raw, kind)?;
            let mask = (1u64 << place.bits.end) - (1 << place.bits.start);
            for (index, (element, covered)) in elements.iter_mut().zip(&mut covered).enumerate() {
                let refuse = |fault| {
                    source
                        .locate(raw)
                        .error(format!("{name}[{index}]: {fault}"))
                };
                let pieces = place
                    .pieces(kind, index, self.bytes.len())
                    .map_err(refuse)?;
                if pieces.is_empty() {
                    continue;
                }
                if *covered & mask != 0 {
                    let bit = (*covered & mask).trailing_zeros();
                    return Err(refuse(format!("its bit {bit} is placed twice")));
                }
                *covered |= mask;
                for piece in pieces {
                    self.claim(piece, (name, index)).map_err(refuse)?;
                    element.push(piece);
                }
            }
        }
        for (index, covered) in covered.iter().enumerate() {
            let bit = covered.trailing_ones();
            if bit < kind.width() {
                return source.fail(
                    places,
                    format!("{name}[{index}]: its bit {bit} has no place"),
                );
            }
            elements[index].sort_by_key(|piece| piece.to);
        }
        Ok(elements)
    }

    fn claim(&mut self, piece: Piece, owner: Owner<'a>) -> Result<(), String> {
        let (is_digit, unit, slots) = match piece.stored {
            Stored::Bits { shift, width } => (false, "bit", shift..shift + width),
            Stored::Digit(digit) => (true, "digit", digit..digit + 1),
        };
        let byte = &mut self.bytes[piece.byte];
        if byte.holds_digits != is_digit && byte.owners.iter().any(Option::is_some) {
            return Err(format!(
                "byte {} would hold both bits and digits",
                piece.byte
            ));
        }
        byte.holds_digits = is_digit;
        for slot in slots {
            if let Some((name, index)) = byte.owners[slot as usize].replace(owner) {
                let byte = piece.byte;
                return Err(format!(
                    "{unit} {slot} of byte {byte} already holds {name}[{index}]"
                ));
            }
        }
        Ok(())
    }

    /// Describes the first place that no field owns. A byte of digits may leave out its last ones.
    pub fn first_gap(&self) -> Option<String> {
        self.bytes.iter().enumerate().find_map(|(index, byte)| {
            let free = byte.owners.iter().position(Option::is_none)?;
            if !byte.holds_digits {
                return Some(format!("bit {free} of byte {index}"));
            }
            let is_skipped = byte.owners[free..].iter().any(Option::is_some);
            is_skipped.then(|| format!("digit {free} of byte {index}"))
        })
    }
}

/// Whether a field of one element is that element's little-endian bytes, from byte 0.
pub(super) fn is_plain(field: &Field) -> bool {
    let in_place = |piece: &Piece| match piece.stored {
        Stored::Bits { shift, .. } => piece.byte as u32 * 8 + shift == piece.to,
        Stored::Digit(_) => false,
    };
    field.elements.iter().flatten().all(in_place)
}
