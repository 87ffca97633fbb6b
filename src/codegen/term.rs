//! A format's fields, and the scale and offset that they give, as C expressions.

use serde::Serialize;

use super::layout::{GROUP_VALUES, Layout, Packed, width_of};
use crate::spec::{BinaryOp, Expr, FieldKind, Format};

/// The function for the scale or the offset of weight `i`.
#[derive(Serialize)]
pub struct Term {
    name: &'static str,
    /// Whether it varies within a group.
    indexed: bool,
    fields: Vec<String>,
    value: String,
    product: Option<SmallProduct>,
}

/// An `f16` times a byte, as most K-quants' scales are. Kernels that want it in `f16` need no `f32`.
#[derive(Serialize)]
struct SmallProduct {
    /// Bits within the group.
    half_at: String,
    byte_at: String,
    negated: bool,
}

impl SmallProduct {
    fn of(expr: &Expr, format: &Format, layout: &Layout) -> Option<Self> {
        let (expr, negated) = match expr {
            Expr::Negate(inner) => (&**inner, true),
            _ => (expr, false),
        };
        let Expr::Binary(BinaryOp::Multiply, left, right) = expr else {
            return None;
        };
        let factor = |expr: &Expr| {
            let is_named = |it: &&Packed| matches!(expr, Expr::Name(name) if *name == format.fields[it.field].name);
            let packed = layout.packed.iter().find(is_named)?;
            Some((packed, format.fields[packed.field].kind))
        };
        let ((half, FieldKind::F16), (byte, FieldKind::Unsigned(_))) =
            (factor(left)?, factor(right)?)
        else {
            return None;
        };
        let fits = byte.stride == 8 && byte.at.is_multiple_of(8) && !format.has_float_codes();
        fits.then(|| Self {
            half_at: place(half, &index_of_weight(half)),
            byte_at: place(byte, &index_of_weight(byte)),
            negated,
        })
    }
}

impl Term {
    pub fn new(name: &'static str, expr: &Expr, format: &Format, layout: &Layout) -> Self {
        let names = expr.names();
        let used = (layout.packed.iter())
            .filter(|packed| names.contains(&format.fields[packed.field].name.as_str()));
        let declare = |packed: &Packed| {
            let field = &format.fields[packed.field];
            let kind = match field.kind.range() {
                Some(_) => "int",
                None => "float",
            };
            format!(
                "{kind} {} = {}",
                local(&field.name),
                element(format, packed, &index_of_weight(packed))
            )
        };
        Self {
            name,
            indexed: used.clone().any(|packed| packed.count > 1),
            fields: used.map(declare).collect(),
            value: arithmetic(expr, 0),
            product: SmallProduct::of(expr, format, layout),
        }
    }
}

/// A field's name in C, where it cannot be a keyword or hide another name.
pub fn local(name: &str) -> String {
    format!("f_{name}")
}

/// The element that weight `i` takes.
fn index_of_weight(packed: &Packed) -> String {
    format!("(i / {})", GROUP_VALUES / packed.count)
}

/// The first bit of an element in its group.
pub fn place(packed: &Packed, index: &str) -> String {
    match (packed.count, packed.at) {
        (1, at) => at.to_string(),
        (_, 0) => format!("{} * {index}", packed.stride),
        (_, at) => format!("{at} + {} * {index}", packed.stride),
    }
}

/// The value of one of a packed field's elements in the group `g`.
pub fn element(format: &Format, packed: &Packed, index: &str) -> String {
    let at = place(packed, index);
    // Padding is zero, and a whole byte takes one instruction to extract.
    let width = match format.fields[packed.field].kind {
        FieldKind::Unsigned(_) => packed.stride,
        _ => width_of(format, packed.field),
    };
    let bits = format!("bits<{width}>(g, {at})");
    match format.fields[packed.field].kind {
        FieldKind::Unsigned(_) | FieldKind::Trit => bits,
        FieldKind::Signed(_) => format!("signed_{bits}"),
        FieldKind::F16 => format!("from_f16({bits})"),
        FieldKind::Bf16 => format!("as_float({bits} << 16)"),
        FieldKind::F32 => format!("as_float({bits})"),
        // Its bits, at the foot of an f32's exponent, are 2^120 too small; subnormals included.
        FieldKind::Ue4m3 => format!("as_float({bits} << 20) * 0x1p120f"),
        FieldKind::E4m3 => format!("from_e4m3(signed_{bits})"),
        FieldKind::E8m0 => format!("as_float(max({bits} << 23, 1u << 22))"),
    }
}

/// `expr` in C, within an operator of the given precedence. C's rules for mixing `int` and `float`
/// are the spec language's.
pub fn arithmetic(expr: &Expr, outer: u8) -> String {
    let (text, own) = match expr {
        Expr::Int(value) => (value.to_string(), 3),
        Expr::Float(value) => (format!("{value:?}f"), 3),
        Expr::Name(name) => (local(name), 4),
        Expr::Negate(inner) => (format!("-{}", arithmetic(inner, 4)), 3),
        Expr::Binary(op, left, right) => {
            let (symbol, own) = match op {
                BinaryOp::Add => ('+', 1),
                BinaryOp::Subtract => ('-', 1),
                BinaryOp::Multiply => ('*', 2),
                _ => unreachable!("a scale or offset uses +, - and * alone"),
            };
            let (left, right) = (arithmetic(left, own), arithmetic(right, own + 1));
            (format!("{left} {symbol} {right}"), own)
        }
    };
    if own < outer {
        format!("({text})")
    } else {
        text
    }
}
