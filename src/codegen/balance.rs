//! Keeps weights within `f16`'s range, in which the tensor cores take them. After repacking, the floats
//! of each matrix are multiplied by a power of two, and its scale by the inverse.

use std::slice;
use std::sync::Arc;

use serde_json::json;

use super::decoder::{has_small_points, packed_of};
use super::layout::Layout;
use super::term::{element, place};
use super::{Dialect, Generator, Head, Source, Type, context_of};
use crate::error::Result;
use crate::spec::{BinaryOp, Code, Expr, FieldKind, Format};

/// Leaves the matrix's scale a normal number.
const MOST_SHIFT: i32 = 80;

/// That of a balanced matrix's bound. It is the highest which `f16` can round, so a matrix is hardly ever
/// scaled down, which alone could lose bits. Small points take their scales times 512.
fn top_exponent(format: &Format) -> i32 {
    match has_small_points(format) {
        true => 5 + largest_code(format).log2() as i32,
        false => 14,
    }
}

/// A bound on the weights of `format` as they lie on a CUDA device, if it has one.
pub fn largest_weight(format: &Format) -> Option<f32> {
    if balancing_fields(format).is_some() {
        return Some(2f32.powi(top_exponent(format) + 1));
    }
    let term = |term: &Option<Expr>| term.as_ref().map(|it| largest_of(it, format));
    let scaled = term(&format.scale).unwrap_or(1.0) * largest_code(format);
    Some(scaled + term(&format.offset).unwrap_or(0.0)).filter(|it| it.is_finite())
}

/// Fields of which a common factor is one of every weight. A small float has no room for it.
fn balancing_fields(format: &Format) -> Option<Vec<usize>> {
    const MOST_TRIED: usize = 8;
    let terms = Vec::from_iter([&format.scale, &format.offset].into_iter().flatten());
    let is_wide = |&field: &usize| largest_field(format.fields[field].kind).is_infinite();
    if let Code::Float { field } = format.code {
        return is_wide(&field).then(|| vec![field]);
    }
    let names = Vec::from_iter(terms.iter().flat_map(|it| it.names()));
    let used = (0..format.fields.len()).filter(|&it| names.contains(&&*format.fields[it].name));
    let wide = Vec::from_iter(used.filter(is_wide).take(MOST_TRIED));
    let subset = |mask: usize| {
        let chosen = (0..wide.len()).filter(|bit| mask >> bit & 1 == 1);
        Vec::from_iter(chosen.map(|bit| wide[bit]))
    };
    (1..1 << wide.len()).map(subset).find(|fields| {
        let is_chosen = |name: &str| fields.iter().any(|&it| format.fields[it].name == name);
        terms.iter().all(|it| degree(it, &is_chosen) == Some(1))
    })
}

/// How often a factor of the chosen names multiplies `expr`, if that is the same for all of its terms.
fn degree(expr: &Expr, is_chosen: &dyn Fn(&str) -> bool) -> Option<usize> {
    match expr {
        Expr::Int(_) | Expr::Float(_) => Some(0),
        Expr::Name(name) => Some(is_chosen(name).into()),
        Expr::Negate(inner) => degree(inner, is_chosen),
        Expr::Binary(op, left, right) => {
            let (left, right) = (degree(left, is_chosen)?, degree(right, is_chosen)?);
            match op {
                BinaryOp::Multiply => Some(left + right),
                _ => (left == right).then_some(left),
            }
        }
    }
}

fn largest_of(expr: &Expr, format: &Format) -> f32 {
    match expr {
        Expr::Int(value) => value.abs() as f32,
        Expr::Float(value) => value.abs(),
        Expr::Name(name) => (format.field_index(name))
            .map_or(f32::INFINITY, |it| largest_field(format.fields[it].kind)),
        Expr::Negate(inner) => largest_of(inner, format),
        Expr::Binary(BinaryOp::Multiply, a, b) => largest_of(a, format) * largest_of(b, format),
        Expr::Binary(_, a, b) => largest_of(a, format) + largest_of(b, format),
    }
}

/// Infinite for a wide float.
fn largest_field(kind: FieldKind) -> f32 {
    match (kind, kind.range()) {
        (_, Some((least, most))) => most.max(-least) as f32,
        (FieldKind::E4m3 | FieldKind::Ue4m3, _) => 448.0,
        _ => f32::INFINITY,
    }
}

/// At least 1, so that a bound on the weights is also one on their scales.
fn largest_code(format: &Format) -> f32 {
    let of_bytes = |codes: &[i8]| codes.iter().map(|it| it.unsigned_abs()).max().unwrap_or(0);
    let largest = match &format.code {
        &Code::Float { field } => largest_field(format.fields[field].kind),
        &Code::Direct { field, bias } => {
            let (least, most) = format.fields[field].kind.range().unwrap_or_default();
            (most + i64::from(bias)).max(-least - i64::from(bias)) as f32
        }
        Code::Table { values: codes, .. } | Code::Grid { points: codes, .. } => {
            of_bytes(codes).into()
        }
        Code::Levels { values, .. } => values.iter().fold(0.0, |most, it| it.abs().max(most)),
    };
    largest.max(1.0)
}

impl Generator {
    /// The kernel that balances repacked matrices, with the threads of [`Self::repack`]. WGSL multiplies
    /// in `f32`, and so has none.
    pub fn balance(&self, format: &Arc<Format>) -> Result<Option<Source>> {
        let Some(fields) = balancing_fields(format).filter(|_| self.dialect() == Dialect::Cuda)
        else {
            return Ok(None);
        };
        let layout = Layout::new(format);
        let describe = |&field: &usize| {
            let packed = packed_of(&layout, field);
            json!({
                "kind": format.fields[field].kind.to_string(),
                "count": packed.count,
                "at": place(packed, "i"),
                "value": element(format, packed, "i"),
            })
        };
        let (mut context, _) = self.decoders(slice::from_ref(format))?;
        context.extend(context_of(&json!({
            "fields": Vec::from_iter(fields.iter().map(describe)),
            "planes": layout.planes(),
            "largest_code": format!("{:?}f", largest_code(format)),
            "top_exponent": top_exponent(format),
            "most_shift": MOST_SHIFT,
        }))?);
        let signature = (self.signature().write("tiles", Type::cuda("u8")))
            .write("tops", Type::U32)
            .integer("phase", Type::SIGNED)
            .integer("matrices", Type::cuda("i64"))
            .integer("n", Type::SIGNED)
            .integer("k", Type::SIGNED);
        let name = format!("balance_{}", format.name.to_lowercase());
        let head = Head::new(name, 256, signature);
        self.kernel("balance", head, context).map(Some)
    }

    /// All that brings matrices of `format` to the device.
    pub fn loaders(&self, format: &Arc<Format>) -> Result<Vec<Source>> {
        let sources = [self.repack(format)?].into_iter();
        Ok(sources.chain(self.balance(format)?).collect())
    }
}
