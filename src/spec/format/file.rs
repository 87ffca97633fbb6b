//! Reads a format's spec, and checks everything that [`Format`] promises.

use serde::Deserialize;
use toml::{Spanned, Value};

use super::code::{RawCode, read_code};
use super::decode::Decoder;
use super::placement::{Occupancy, RawPlace};
use super::redundant::SUM;
use super::vector::{RawVector, Vector};
use super::{Code, Field, FieldKind, Format, MAX_BLOCK_VALUES, MIN_SPAN, Rotation, Sharing};
use crate::error::Result;
use crate::spec::source::{Entries, Formula, Source, in_file_order};
use crate::spec::{BinaryOp, Expr};

const MAX_BLOCK_BYTES: usize = 4096;
const MAX_SHARING_ROWS: usize = 256;
/// Up to here `f32` holds every integer, so a scale's integers may be computed in either type.
const MAX_SCALE_INTEGER: u64 = 1 << 24;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawFormat {
    name: Spanned<String>,
    summary: Spanned<String>,
    ggml_type: Option<u32>,
    safetensors_type: Option<Spanned<String>>,
    block: Spanned<RawBlock>,
    scale: Option<Formula>,
    offset: Option<Formula>,
    zero: Option<Formula>,
    hadamard: Option<Spanned<usize>>,
    code: RawCode,
    fields: Entries<RawField>,
    #[serde(default)]
    vector: Vec<RawVector>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
struct RawBlock {
    values: usize,
    bytes: usize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawField {
    #[serde(rename = "type")]
    kind: Spanned<String>,
    per: Spanned<Value>,
    rows: Option<Spanned<usize>>,
    place: Spanned<Vec<Spanned<RawPlace>>>,
    holds: Option<Formula>,
}

impl Format {
    /// `file` is for messages.
    pub fn parse(file: &str, text: &str) -> Result<Self> {
        let source = &Source::new(file, text);
        let raw: RawFormat = source.read()?;
        let name = source.name(&raw.name)?;
        let summary = source.one_line(&raw.summary)?;
        let safetensors_type = raw
            .safetensors_type
            .as_ref()
            .map(|dtype| source.name(dtype));
        let mut fields = read_fields(source, &raw)?;
        let RawBlock { values, bytes } = *raw.block.get_ref();
        let code = read_code(source, &raw.code, &fields, values == 1)?;
        check_class(source, &raw, &code)?;

        let code_fields = match code {
            Code::Float { field }
            | Code::Direct { field, .. }
            | Code::Table { field, .. }
            | Code::Levels { field, .. } => [Some(field), None],
            Code::Grid { field, signs, .. } => [Some(field), signs],
        };
        let holds = Vec::from_iter(in_file_order(&raw.fields).iter().map(|(_, it)| &it.holds));
        if let Some(formula) = (code_fields.iter().flatten()).find_map(|&it| holds[it].as_ref()) {
            return source.fail(
                formula,
                "the code uses this field, so it cannot have `holds`",
            );
        }
        for (index, (key, _)) in in_file_order(&raw.fields).into_iter().enumerate() {
            let is_own = code_fields.contains(&Some(index)) || holds[index].is_some();
            if is_own && fields[index].sharing != Sharing::NONE {
                return source.fail(
                    key,
                    "blocks can share only the fields of a scale or an offset",
                );
            }
        }
        let others: Vec<&Field> = (0..fields.len())
            .filter(|&index| !code_fields.contains(&Some(index)) && holds[index].is_none())
            .map(|index| &fields[index])
            .collect();
        let read = |formula| read_factor(source, formula, &others);
        let scale = raw.scale.as_ref().map(read).transpose()?;
        let offset = match (&raw.offset, &raw.zero, &scale) {
            (None, Some(zero), Some(scale)) => Some(read_zero(source, zero, scale, &others)?),
            (Some(_), Some(zero), _) => {
                return source.fail(zero, "give `zero` or `offset`, not both");
            }
            (offset, ..) => offset.as_ref().map(read).transpose()?,
        };
        let used: Vec<&str> = scale.iter().chain(&offset).flat_map(Expr::names).collect();
        for key in raw.fields.keys() {
            let name = key.get_ref().as_str();
            if others.iter().any(|field| field.name == name) && !used.contains(&name) {
                return source.fail(key, format!("no code, scale or offset uses `{name}`"));
            }
        }

        if let (Code::Levels { .. }, Some(formula)) =
            (&code, holds.iter().copied().flatten().next())
        {
            return source.fail(
                formula,
                "float codes have no `sum`, and so no redundant fields",
            );
        }
        let span = others.iter().map(|field| field.per).fold(32, usize::min);
        let holds = fields.iter().zip(holds).map(|(field, formula)| {
            let read = |formula| read_holds(source, formula, field, &others);
            formula.as_ref().map(read).transpose()
        });
        let holds: Vec<_> = holds.collect::<Result<_>>()?;
        for (field, holds) in fields.iter_mut().zip(holds) {
            field.holds = holds;
        }
        let vectors = (raw.vector.iter()).map(|raw| Vector::new(source, raw, values, bytes));
        Ok(Self {
            name,
            summary,
            ggml_type: raw.ggml_type,
            safetensors_type: safetensors_type.transpose()?,
            block_values: values,
            block_bytes: bytes,
            text: text.to_owned(),
            is_expanded: false,
            decoder: Decoder::new(&fields, values, bytes, span),
            vectors: vectors.collect::<Result<_>>()?,
            fields,
            code,
            scale,
            offset,
            rotation: read_rotation(source, &raw)?,
        })
    }
}

fn read_fields(source: &Source, raw: &RawFormat) -> Result<Vec<Field>> {
    let RawBlock { values, bytes } = *raw.block.get_ref();
    if values != 1 && !(values.is_multiple_of(32) && (32..=MAX_BLOCK_VALUES).contains(&values)) {
        let message = format!("a block has 1 value, or a multiple of 32 up to {MAX_BLOCK_VALUES}");
        return source.fail(&raw.block, message);
    }
    if !(1..=MAX_BLOCK_BYTES).contains(&bytes) {
        return source.fail(
            &raw.block,
            format!("a block has 1 to {MAX_BLOCK_BYTES} bytes"),
        );
    }
    let mut occupancy = Occupancy::new(bytes);
    let mut fields = Vec::new();
    for (key, field) in in_file_order(&raw.fields) {
        let name = source.lower_case_name(key)?;
        let Some(kind) = FieldKind::parse(field.kind.get_ref()) else {
            let message = "expected a type: u1 to u16, i2 to i16, trit, f16, bf16, f32, e4m3, ue4m3 \
                           or e8m0";
            return source.fail(&field.kind, message);
        };
        let sharing = read_sharing(source, field)?;
        let per = match field.per.get_ref().as_integer() {
            Some(per) => usize::try_from(per).unwrap_or(0),
            None if sharing.whole_row => values,
            None => 0,
        };
        if per != values && !(per.is_power_of_two() && values.is_multiple_of(per)) {
            let message =
                format!("`per` must be {values}, a power of two that divides it, or \"row\"");
            return source.fail(&field.per, message);
        }
        let elements = occupancy.place(source, key.get_ref(), kind, values / per, &field.place)?;
        fields.push(Field {
            name,
            kind,
            per,
            sharing,
            elements,
            holds: None,
        });
    }
    match occupancy.first_gap() {
        Some(gap) => source.fail(&raw.block, format!("{gap} belongs to no field")),
        None => Ok(fields),
    }
}

fn read_sharing(source: &Source, field: &RawField) -> Result<Sharing> {
    let is_wrong = |rows: usize| !rows.is_power_of_two() || rows > MAX_SHARING_ROWS;
    match &field.rows {
        Some(rows) if is_wrong(*rows.get_ref()) => source.fail(
            rows,
            format!("expected a power of two up to {MAX_SHARING_ROWS}"),
        ),
        rows => Ok(Sharing {
            whole_row: field.per.get_ref().as_str() == Some("row"),
            rows: rows.as_ref().map_or(1, |rows| *rows.get_ref()),
        }),
    }
}

fn read_rotation(source: &Source, raw: &RawFormat) -> Result<Option<Rotation>> {
    let Some(hadamard) = &raw.hadamard else {
        return Ok(None);
    };
    let size = *hadamard.get_ref();
    if !Rotation::SIZES.contains(&size) || !raw.block.get_ref().values.is_multiple_of(size) {
        return source.fail(
            hadamard,
            "a rotation has 32, 64 or 128 values, and divides the block",
        );
    }
    Ok(Some(Rotation::new(size)))
}

/// Floats, and floats alone, come one to a block and have no scale.
fn check_class(source: &Source, raw: &RawFormat, code: &Code) -> Result<()> {
    let is_float = matches!(code, Code::Float { .. });
    if is_float != (raw.block.get_ref().values == 1) {
        let message = "a float format has 1 value a block, and any other a multiple of 32";
        return source.fail(&raw.block, message);
    }
    match [&raw.scale, &raw.offset, &raw.zero]
        .into_iter()
        .flatten()
        .next()
    {
        Some(formula) if is_float => source.fail(formula, "a float format has no scale or offset"),
        _ if !is_float && raw.scale.is_none() => {
            source.fail(&raw.code.field, "a code in a block needs a `scale`")
        }
        _ => Ok(()),
    }
}

/// A scale or an offset, over the `fields` that the code leaves.
fn read_factor(source: &Source, formula: &Formula, fields: &[&Field]) -> Result<Expr> {
    let names: Vec<&str> = fields.iter().map(|field| field.name.as_str()).collect();
    let expression = source.expression(formula, &names)?;
    integer_bound(&expression, fields).or_else(|fault| source.fail(formula, fault))?;
    Ok(expression)
}

/// The offset that a zero point amounts to.
fn read_zero(source: &Source, formula: &Formula, scale: &Expr, fields: &[&Field]) -> Result<Expr> {
    let zero = read_factor(source, formula, fields)?;
    let product = Expr::Binary(BinaryOp::Multiply, scale.clone().into(), zero.into());
    integer_bound(&product, fields).or_else(|fault| source.fail(formula, fault))?;
    Ok(Expr::Negate(product.into()))
}

/// What a redundant `field` repeats, over the sum of its codes and the scale's and offset's fields.
fn read_holds(source: &Source, formula: &Formula, field: &Field, terms: &[&Field]) -> Result<Expr> {
    let sum = Field {
        name: SUM.into(),
        // The narrowest kind that has room for the sum of so many `i8`.
        kind: FieldKind::Signed(8 + field.per.next_power_of_two().ilog2()),
        per: MAX_BLOCK_VALUES,
        sharing: Sharing::NONE,
        elements: Vec::new(),
        holds: None,
    };
    let mut known = vec![&sum];
    known.extend(terms.iter().filter(|it| it.per.is_multiple_of(field.per)));
    let expression = read_factor(source, formula, &known)?;
    let fits = match (field.kind, integer_bound(&expression, &known)) {
        (FieldKind::Signed(bits), Ok(Some(bound))) => bound < 1 << (bits - 1),
        (kind, _) => kind.is_wide_float(),
    };
    if !fits {
        let message = "this needs a field of type f16, bf16 or f32, or a signed integer that has \
                       room for any result";
        return source.fail(formula, message);
    }
    Ok(expression)
}

/// Checks a scale or an offset. Gives a bound on its magnitude, or `None` where it is a float.
fn integer_bound(expression: &Expr, fields: &[&Field]) -> Result<Option<u64>, String> {
    let bound = match expression {
        Expr::Int(value) => Some(value.unsigned_abs()),
        Expr::Float(_) => None,
        Expr::Name(name) => {
            let field = fields.iter().find(|field| field.name == *name);
            let field = field.expect("names are checked as the expression is read");
            if field.per < MIN_SPAN {
                return Err(format!(
                    "`{name}` needs a `per` of at least {MIN_SPAN} to be used here"
                ));
            }
            let range = field.kind.range();
            range.map(|(least, greatest)| greatest.max(-least).unsigned_abs())
        }
        Expr::Negate(operand) => integer_bound(operand, fields)?,
        Expr::Binary(op, left, right) => {
            let both = integer_bound(left, fields)?.zip(integer_bound(right, fields)?);
            match op {
                BinaryOp::Add | BinaryOp::Subtract => both.map(|(left, right)| left + right),
                BinaryOp::Multiply => both.map(|(left, right)| left * right),
                _ => return Err("this may use only `+`, `-` and `*`".into()),
            }
        }
    };
    if bound > Some(MAX_SCALE_INTEGER) {
        return Err("an integer here could pass 2^24; write one factor as a float".into());
    }
    Ok(bound)
}
