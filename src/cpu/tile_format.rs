//! How a format's blocks become tiles, worked out from its spec.
//!
//! Codes are stored by the values that they can take, whatever their class: a short range as it
//! is, up to 16 scattered values as indexes, and any others as bytes. A scale or an offset is cut
//! into its factors, each in the narrowest type that holds it exactly. So no value changes.

use std::collections::BTreeSet;

use half::f16;

use super::elements::{element_of, field_named, write_lane};
use super::levels::{levels_of, write_levels};
use super::simd::{Codes, Element, GROUP, LANES, Levels, QuantizedLayout, Term};
use crate::spec::{BinaryOp, Code, Expr, Format};

/// A factor that could take more values than this is not examined, and stays `f32`.
const MOST_VALUES: usize = 1 << 12;

pub enum TileFormat {
    Floats(Element),
    Levels(Levels),
    Quantized {
        layout: QuantizedLayout,
        factors: Vec<Factor>,
    },
}

pub struct Factor {
    /// 0 for the scale, 1 for the offset.
    term: usize,
    is_for_block: bool,
    expression: Expr,
    element: Element,
}

impl TileFormat {
    /// `None` where fewer than eight weights share a scale, which is less than one dot product,
    /// and for float codes with an offset.
    pub fn new(format: &Format) -> Option<Self> {
        if let Some(levels) = levels_of(format) {
            return Some(Self::Levels(levels));
        }
        if let Code::Float { field } = format.code {
            return Some(Self::Floats(element_of(format.fields[field].kind)));
        }
        if format.span() < 8 || format.has_float_codes() {
            return None;
        }
        let mut factors = Vec::new();
        let mut term = |index, expression| factorise(format, index, expression, &mut factors);
        let layout = QuantizedLayout {
            codes: choose_codes(format),
            span: format.span(),
            block_groups: format.block_values / GROUP,
            scale: term(0, format.scale.as_ref()?),
            offset: format.offset.as_ref().map(|offset| term(1, offset)),
        };
        Some(Self::Quantized { layout, factors })
    }

    pub fn tile_bytes(&self, k: usize) -> usize {
        match self {
            Self::Floats(element) => LANES * k * element.bytes(),
            Self::Levels(levels) => levels.tile_bytes(k),
            Self::Quantized { layout, .. } => layout.tile_bytes(k),
        }
    }

    /// `blocks` are rows of `k` weights. Lanes beyond the last row stay as they are.
    pub fn write_tiles(&self, format: &Format, k: usize, blocks: &[u8], tiles: &mut [u8]) {
        let row_bytes = k / format.block_values * format.block_bytes;
        let tiles = (blocks.chunks(LANES * row_bytes)).zip(tiles.chunks_mut(self.tile_bytes(k)));
        match self {
            &Self::Floats(element) => {
                let starts: Vec<_> = (0..k).map(|step| step * LANES * element.bytes()).collect();
                let mut values = vec![0.0; k];
                for (rows, tile) in tiles {
                    for (lane, row) in rows.chunks(row_bytes).enumerate() {
                        format.decode(row, &mut values);
                        write_lane(element, &values, &starts, lane, tile);
                    }
                }
            }
            Self::Levels(levels) => {
                for (rows, tile) in tiles {
                    for (lane, row) in rows.chunks(row_bytes).enumerate() {
                        write_levels(format, levels, row, lane, tile);
                    }
                }
            }
            Self::Quantized { layout, factors } => {
                let mut writer = Writer::new(format, layout, factors, k);
                for (rows, tile) in tiles {
                    writer.write(rows, rows.len() / row_bytes * k, tile);
                }
            }
        }
    }
}

/// Writes quantized tiles of one row length.
struct Writer<'a> {
    format: &'a Format,
    layout: &'a QuantizedLayout,
    k: usize,
    group_starts: Vec<usize>,
    factors: Vec<(&'a Factor, Vec<usize>)>,
    /// For a table, the index of each code.
    indexes: [u8; 256],
    codes: Vec<i8>,
    values: Vec<f32>,
}

impl<'a> Writer<'a> {
    fn new(
        format: &'a Format,
        layout: &'a QuantizedLayout,
        factors: &'a [Factor],
        k: usize,
    ) -> Self {
        let starts = |factor: &Factor| match factor.is_for_block {
            true => layout.block_factor_starts(factor.term, k),
            false => layout.span_factor_starts(factor.term, k),
        };
        let mut indexes = [0; 256];
        if let Codes::Table { values, .. } = layout.codes {
            // Backwards, so that the padding at the table's end does not win.
            for (index, value) in values.into_iter().enumerate().rev() {
                indexes[usize::from(value as u8)] = index as u8;
            }
        }
        Self {
            format,
            layout,
            k,
            group_starts: layout.group_starts(k),
            factors: factors.iter().map(|it| (it, starts(it))).collect(),
            indexes,
            codes: vec![0; LANES * k],
            values: vec![0.0; LANES * k / layout.span],
        }
    }

    fn write(&mut self, rows: &[u8], weights: usize, tile: &mut [u8]) {
        let codes = &mut self.codes[..weights];
        self.format.codes(rows, codes);
        let stored: &mut [u8] = bytemuck::cast_slice_mut(codes);
        match self.layout.codes {
            Codes::Direct { bias: 0, .. } | Codes::Bytes => {}
            Codes::Direct { bias, .. } => {
                (stored.iter_mut()).for_each(|it| *it = it.wrapping_sub(bias as u8));
            }
            Codes::Table { .. } => {
                (stored.iter_mut()).for_each(|it| *it = self.indexes[usize::from(*it)]);
            }
        }
        for (lane, row) in stored.chunks(self.k).enumerate() {
            (self.layout).write_codes(row, &self.group_starts, lane, tile);
        }
        for (factor, starts) in &self.factors {
            let values = &mut self.values[..weights / self.layout.span];
            self.format.evaluate(&factor.expression, rows, values);
            let count = weights / self.k * starts.len();
            if count < values.len() {
                let spans_per_block = values.len() / count;
                (0..count).for_each(|block| values[block] = values[block * spans_per_block]);
            }
            for (lane, row) in values[..count].chunks(starts.len()).enumerate() {
                write_lane(factor.element, row, starts, lane, tile);
            }
        }
    }
}

fn choose_codes(format: &Format) -> Codes {
    let possible: BTreeSet<i8> = match &format.code {
        Code::Float { .. } | Code::Levels { .. } => unreachable!("floats have other tile_formats"),
        Code::Direct { field, bias } => {
            let (least, most) = (format.fields[*field].kind.range()).expect("checked at load");
            ((least..=most).map(|code| (code + i64::from(*bias)) as i8)).collect()
        }
        Code::Table { values, .. } => values.iter().copied().collect(),
        Code::Grid { points, signs, .. } => {
            let negated = points.iter().filter(|_| signs.is_some()).map(|it| -it);
            points.iter().copied().chain(negated).collect()
        }
    };
    let possible = Vec::from_iter(possible);
    let bits_for = |largest: usize| largest.max(1).ilog2() as usize + 1;
    let (bias, last) = (possible[0], possible.len() - 1);
    let (range_bits, index_bits) = (
        bits_for(bias.abs_diff(possible[last]).into()),
        bits_for(last),
    );
    match (range_bits, index_bits) {
        (bits @ 2..=6, _) if bits == index_bits || index_bits > 4 => Codes::Direct { bits, bias },
        (_, bits @ ..=4) => Codes::Table {
            bits,
            values: std::array::from_fn(|index| possible[index.min(last)]),
        },
        _ => Codes::Bytes,
    }
}

/// Sorts the factors of `expression` by how often they change, and adds those to be stored.
fn factorise(format: &Format, term: usize, expression: &Expr, stored: &mut Vec<Factor>) -> Term {
    let (mut constant, mut products) = (1.0, [None, None]);
    let mut waiting = vec![expression];
    while let Some(expression) = waiting.pop() {
        match expression {
            Expr::Int(value) => constant *= *value as f32,
            Expr::Float(value) => constant *= value,
            Expr::Negate(operand) => {
                constant = -constant;
                waiting.push(operand);
            }
            Expr::Binary(BinaryOp::Multiply, left, right) => waiting.extend([&**right, left]),
            factor => {
                let is_for_block = format.block_values > format.span()
                    && (factor.names().iter())
                        .all(|name| field_named(format, name).per == format.block_values);
                let product = &mut products[usize::from(!is_for_block)];
                *product = Some(match product.take() {
                    Some(earlier) => multiply(earlier, factor.clone()),
                    None => factor.clone(),
                });
            }
        }
    }
    let mut store = |product: Option<Expr>, is_for_block| {
        let mut expression = product?;
        let (element, gain) = narrowest(format, &expression);
        if gain != 1.0 {
            expression = multiply(expression, Expr::Float(gain));
            constant /= gain;
        }
        stored.push(Factor {
            term,
            is_for_block,
            expression,
            element,
        });
        Some(element)
    };
    let [block, span] = products;
    let (block, span) = (store(block, true), store(span, false));
    Term {
        constant,
        block,
        span,
    }
}

fn multiply(left: Expr, right: Expr) -> Expr {
    Expr::Binary(BinaryOp::Multiply, Box::new(left), Box::new(right))
}

/// The element that holds every value of `expression`, once multiplied by the given power of two.
fn narrowest(format: &Format, expression: &Expr) -> (Element, f32) {
    let values = possible_values(format, expression);
    let holds = |round: &dyn Fn(f32) -> f32| {
        let is_kept = |&it: &f32| round(it) == it || (round(it).is_nan() && it.is_nan());
        (values.as_ref()).is_some_and(|values| values.iter().all(is_kept))
    };
    let mut gains = [1.0, 2.0, 4.0, 8.0, 16.0].into_iter();
    if let Some(gain) = gains.find(|gain| holds(&|it| f32::from((it * gain) as i8) / gain)) {
        return (Element::I8, gain);
    }
    let element = match expression {
        Expr::Name(name) => element_of(field_named(format, name).kind),
        _ if holds(&|it| f16::from_f32(it).to_f32()) => Element::F16,
        _ => Element::F32,
    };
    (element, 1.0)
}

/// With repeats. `None` if they are too many to list.
fn possible_values(format: &Format, expression: &Expr) -> Option<Vec<f32>> {
    Some(match expression {
        Expr::Int(value) => vec![*value as f32],
        Expr::Float(value) => vec![*value],
        Expr::Name(name) => {
            let kind = field_named(format, name).kind;
            let patterns = (kind.width() <= MOST_VALUES.ilog2()).then(|| 1 << kind.width())?;
            (0..patterns).map(|bits| kind.value(bits)).collect()
        }
        Expr::Negate(operand) => (possible_values(format, operand)?.iter().map(|it| -it)).collect(),
        Expr::Binary(op, left, right) => {
            let (left, right) = (
                possible_values(format, left)?,
                possible_values(format, right)?,
            );
            if left.len() * right.len() > MOST_VALUES {
                return None;
            }
            let apply = |a: f32, b: f32| match op {
                BinaryOp::Add => a + b,
                BinaryOp::Subtract => a - b,
                BinaryOp::Multiply => a * b,
                _ => unreachable!("checked at load"),
            };
            let pairs = |&a: &f32| right.iter().map(move |&b| apply(a, b));
            left.iter().flat_map(pairs).collect()
        }
    })
}
