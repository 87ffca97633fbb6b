//! How blocks of float codes become tiles. The codes keep their bits.

use super::elements::{element_of, field_named, write_lane};
use super::simd::{Element, FloatCodes, GROUP, LANES, Levels};
use crate::spec::{Code, Expr, FieldKind, Format};

/// The bits of E4M3's NaNs, without the sign.
const NAN: u8 = 0x7F;

/// For [`Code::Levels`] without an offset, and for plain E4M3.
pub fn levels_of(format: &Format) -> Option<Levels> {
    let is_e4m3 = |field: usize| format.fields[field].kind == FieldKind::E4m3;
    let level = |values: &[f32], index: usize| values.get(index).copied().unwrap_or_default();
    let codes = match &format.code {
        _ if format.offset.is_some() => return None,
        &Code::Float { field } | &Code::Levels { field, .. } if is_e4m3(field) => FloatCodes::E4m3,
        Code::Levels { values, .. } if values.len() <= 16 => {
            FloatCodes::Nibbles(std::array::from_fn(|index| level(values, index)))
        }
        Code::Levels { values, .. } => {
            FloatCodes::Bytes(Box::new(std::array::from_fn(|index| level(values, index))))
        }
        _ => return None,
    };
    let names = format.scale.iter().flat_map(Expr::names);
    let run = names.map(|name| field_named(format, name).per).min();
    Some(Levels {
        codes,
        run: run.unwrap_or(GROUP),
        scale: match &format.scale {
            None => Element::F16,
            Some(Expr::Name(name)) => element_of(field_named(format, name).kind),
            Some(_) => Element::F32,
        },
    })
}

/// Puts one row into its `lane` of a tile.
pub fn write_levels(format: &Format, levels: &Levels, row: &[u8], lane: usize, tile: &mut [u8]) {
    let k = row.len() / format.block_bytes * format.block_values;
    let (mut codes, mut spans) = (vec![0; k], vec![1.0; k / format.span()]);
    match &format.scale {
        Some(scale) => {
            format.codes(row, bytemuck::cast_slice_mut(&mut codes));
            format.evaluate(scale, row, &mut spans);
        }
        None => codes.copy_from_slice(row),
    }
    let mut scales = Vec::from_iter(spans.into_iter().step_by(levels.run / format.span()));
    let runs = (tile.chunks_mut(levels.run_bytes())).zip(codes.chunks(levels.run));
    for ((run, codes), scale) in runs.zip(&mut scales) {
        if matches!(levels.codes, FloatCodes::E4m3) && codes.iter().any(|it| it & NAN == NAN) {
            *scale = f32::NAN;
        }
        let places = run[LANES * levels.scale.bytes() + lane..]
            .iter_mut()
            .step_by(LANES);
        for (place, codes) in places.zip(codes.chunks(levels.codes_in_a_byte())) {
            *place = codes[0] | codes.get(1).map_or(0, |next| next << 4);
        }
    }
    let starts = Vec::from_iter((0..scales.len()).map(|run| run * levels.run_bytes()));
    write_lane(levels.scale, &scales, &starts, lane, tile);
}
