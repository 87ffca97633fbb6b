//! The types in which tiles store a format's fields.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::simd::Element;
use crate::spec::{FieldKind, Format};

pub(super) fn field_named<'f>(format: &'f Format, name: &str) -> &'f crate::spec::Field {
    &format.fields[format.field_index(name).expect("checked at load")]
}

/// The float type that holds every value of a kind.
pub(super) fn element_of(kind: FieldKind) -> Element {
    match kind {
        FieldKind::F16 | FieldKind::E4m3 | FieldKind::Ue4m3 | FieldKind::Trit => Element::F16,
        FieldKind::Unsigned(..=11) | FieldKind::Signed(..=12) => Element::F16,
        FieldKind::Bf16 | FieldKind::E8m0 => Element::Bf16,
        FieldKind::F32 | FieldKind::Unsigned(_) | FieldKind::Signed(_) => Element::F32,
    }
}

/// Rounds each value to `element`, and puts it into `lane` of the 16 elements at its start.
pub fn write_lane(element: Element, values: &[f32], starts: &[usize], lane: usize, to: &mut [u8]) {
    fn scatter<const N: usize>(
        elements: impl Iterator<Item = [u8; N]>,
        starts: &[usize],
        to: &mut [u8],
    ) {
        for (element, &start) in elements.zip(starts) {
            to[start..start + N].copy_from_slice(&element);
        }
    }
    let (each, to) = (values.iter(), &mut to[lane * element.bytes()..]);
    match element {
        Element::I8 => scatter(each.map(|&it| [it as i8 as u8]), starts, to),
        Element::Bf16 => scatter(each.map(|&it| bf16::from_f32(it).to_le_bytes()), starts, to),
        Element::F32 => scatter(each.map(|it| it.to_le_bytes()), starts, to),
        Element::F16 => {
            // As a slice they get the processor's own instruction.
            let mut halves = [f16::ZERO; 64];
            for (values, starts) in values.chunks(64).zip(starts.chunks(64)) {
                halves[..values.len()].convert_from_f32_slice(values);
                scatter(halves.iter().map(|it| it.to_le_bytes()), starts, to);
            }
        }
    }
}
