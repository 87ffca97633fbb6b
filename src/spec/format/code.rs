//! Reads the `code` of a format's spec.

use serde::Deserialize;
use toml::Spanned;

use super::placement::is_plain;
use super::{Code, Field, FieldKind};
use crate::error::Result;
use crate::spec::source::Source;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RawCode {
    pub field: Spanned<String>,
    bias: Option<Spanned<i32>>,
    table: Option<Spanned<Vec<f32>>>,
    grid: Option<Spanned<Vec<Spanned<Vec<i8>>>>>,
    signs: Option<Spanned<String>>,
}

fn find_field(source: &Source, name: &Spanned<String>, fields: &[Field]) -> Result<usize> {
    match fields
        .iter()
        .position(|field| field.name == *name.get_ref())
    {
        Some(index) => Ok(index),
        None => source.fail(name, format!("there is no field {:?}", name.get_ref())),
    }
}

/// `is_alone` if a block has one value.
pub(super) fn read_code(
    source: &Source,
    raw: &RawCode,
    fields: &[Field],
    is_alone: bool,
) -> Result<Code> {
    let field = find_field(source, &raw.field, fields)?;
    let Field { kind, per, .. } = fields[field];
    let refuse = |message: &str| source.fail(&raw.field, message);
    if let (Some(signs), None) = (&raw.signs, &raw.grid) {
        return source.fail(signs, "only a grid has `signs`");
    }
    match (&raw.bias, &raw.table, &raw.grid) {
        (None, None, Some(rows)) => read_grid(source, raw, rows, fields, field),
        (_, _, None) if per != 1 => refuse("without a grid, the code's field needs `per = 1`"),
        (None, Some(table), None) => match kind {
            FieldKind::Unsigned(bits @ ..=8) => read_table(source, table, field, bits),
            _ => refuse("a table is indexed by a field of type u1 to u8"),
        },
        (None, None, None) if kind == FieldKind::E4m3 && !is_alone => {
            let values = (0..1 << kind.width())
                .map(|bits| kind.value(bits))
                .collect();
            Ok(Code::Levels { field, values })
        }
        (None, None, None) if kind.is_wide_float() || kind == FieldKind::E4m3 => {
            if fields.len() > 1 || !is_plain(&fields[field]) {
                return refuse("a float format is one little-endian field, and nothing else");
            }
            Ok(Code::Float { field })
        }
        (bias, None, None) => {
            let Some((least, greatest)) = kind.range() else {
                return refuse("a code is an integer, or an e4m3, f16, bf16 or f32 with no bias");
            };
            let bias = bias.as_ref().map_or(0, |bias| *bias.get_ref());
            let (least, greatest) = (least + i64::from(bias), greatest + i64::from(bias));
            if least < i8::MIN.into() || greatest > i8::MAX.into() {
                return refuse(&format!("codes of {least} to {greatest} do not fit an i8"));
            }
            Ok(Code::Direct { field, bias })
        }
        _ => refuse("give only one of `bias`, `table` and `grid`"),
    }
}

fn read_table(source: &Source, table: &Spanned<Vec<f32>>, field: usize, bits: u32) -> Result<Code> {
    let values = table.get_ref().clone();
    if values.len() != 1 << bits {
        let message = format!("a u{bits} needs a table of {} values", 1 << bits);
        return source.fail(table, message);
    }
    if bits <= 4 && values.iter().all(|&it| f32::from(it as i8) == it) {
        let values = values.into_iter().map(|it| it as i8).collect();
        return Ok(Code::Table { field, values });
    }
    if !values.iter().all(|it| it.is_finite()) || !values.iter().any(|it| it.is_normal()) {
        return source.fail(table, "expected finite values, and not all of them zero");
    }
    Ok(Code::Levels { field, values })
}

fn read_grid(
    source: &Source,
    raw: &RawCode,
    rows: &Spanned<Vec<Spanned<Vec<i8>>>>,
    fields: &[Field],
    field: usize,
) -> Result<Code> {
    let (FieldKind::Unsigned(bits), per @ (4 | 8)) = (fields[field].kind, fields[field].per) else {
        let message = "a grid is indexed by an unsigned field with `per = 4` or `per = 8`";
        return source.fail(&raw.field, message);
    };
    if rows.get_ref().len() != 1 << bits {
        return source.fail(
            rows,
            format!("a u{bits} needs a grid of {} rows", 1 << bits),
        );
    }
    let mut points = Vec::new();
    for row in rows.get_ref() {
        if row.get_ref().len() != per || row.get_ref().contains(&i8::MIN) {
            return source.fail(
                row,
                format!("expected a row of {per} values from -127 to 127"),
            );
        }
        points.extend(row.get_ref());
    }
    let read_signs = |name| {
        let signs = find_field(source, name, fields)?;
        match (fields[signs].kind, fields[signs].per) {
            (FieldKind::Unsigned(1), 1) | (FieldKind::Unsigned(7), 8) if signs != field => {
                Ok(signs)
            }
            _ => source.fail(
                name,
                "signs are a field of their own: a u1 with `per = 1`, or a u7 with `per = 8`",
            ),
        }
    };
    let signs = raw.signs.as_ref().map(read_signs).transpose()?;
    Ok(Code::Grid {
        field,
        points,
        signs,
    })
}
