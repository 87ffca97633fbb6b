//! Fields that repeat what the rest of a block says. Decoding ignores them, and an encoder fills
//! them for the sake of other programs.

use half::{bf16, f16};

use super::{FieldKind, Format};

/// In what a field `holds`, the sum of the codes of the weights that share the element.
pub(super) const SUM: &str = "sum";

impl Format {
    pub fn has_redundant(&self) -> bool {
        self.fields.iter().any(|field| field.holds.is_some())
    }

    /// Sets the redundant fields of one block from its other fields.
    pub fn fill_redundant(&self, block: &mut [u8]) {
        if !self.has_redundant() {
            return;
        }
        let mut codes = vec![0; self.block_values];
        let mut unused = vec![0.0; self.block_values / self.span()];
        self.decode_codes(block, &mut codes, &mut unused.clone(), &mut unused);
        for field in &self.fields {
            let Some(holds) = &field.holds else { continue };
            for (element, codes) in codes.chunks(field.per).enumerate() {
                let value = holds.float(&|name| {
                    if name == SUM {
                        return codes.iter().map(|&code| f32::from(code)).sum();
                    }
                    let other = &self.fields[self.field_index(name).expect("checked at load")];
                    let bits = other.read(block, element * field.per / other.per);
                    other.kind.value(bits)
                });
                let bits = match field.kind {
                    FieldKind::F16 => f16::from_f32(value).to_bits().into(),
                    FieldKind::Bf16 => bf16::from_f32(value).to_bits().into(),
                    FieldKind::F32 => value.to_bits(),
                    _ => value as i32 as u32,
                };
                field.write(block, element, bits);
            }
        }
    }
}
