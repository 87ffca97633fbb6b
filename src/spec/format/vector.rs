//! Test vectors: blocks that a format's spec carries, with the weights that they must give.

use serde::Deserialize;
use toml::Spanned;

use super::Format;
use crate::error::Result;
use crate::spec::source::{Location, Source};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RawVector {
    bytes: Spanned<String>,
    weights: Spanned<Vec<f32>>,
}

#[derive(Debug)]
pub(super) struct Vector {
    blocks: Vec<u8>,
    /// The first weights of the blocks.
    weights: Vec<f32>,
    location: Location,
}

impl Vector {
    pub fn new(source: &Source, raw: &RawVector, values: usize, bytes: usize) -> Result<Self> {
        let Some(blocks) = parse_hex(raw.bytes.get_ref()) else {
            return source.fail(&raw.bytes, "expected two hexadecimal digits for each byte");
        };
        let length = blocks.len();
        if length == 0 || !length.is_multiple_of(bytes) {
            let message = format!("expected whole blocks of {bytes} bytes, not {length} bytes");
            return source.fail(&raw.bytes, message);
        }
        let most = length / bytes * values;
        if !(1..=most).contains(&raw.weights.get_ref().len()) {
            return source.fail(&raw.weights, format!("expected 1 to {most} weights"));
        }
        Ok(Self {
            blocks,
            weights: raw.weights.get_ref().clone(),
            location: source.locate(&raw.weights),
        })
    }
}

fn parse_hex(text: &str) -> Option<Vec<u8>> {
    let digits = text.split_whitespace().flat_map(str::chars);
    let digits: Vec<u32> = digits.map(|it| it.to_digit(16)).collect::<Option<_>>()?;
    let (pairs, rest) = digits.as_chunks();
    let bytes = pairs.iter().map(|[high, low]| (16 * high + low) as u8);
    rest.is_empty().then(|| bytes.collect())
}

impl Format {
    /// Decodes the spec's test vectors, and gives their number. The error names a wrong weight.
    pub fn check_vectors(&self) -> Result<usize> {
        for vector in &self.vectors {
            let mut decoded = vec![0.0; vector.blocks.len() / self.block_bytes * self.block_values];
            self.decode(&vector.blocks, &mut decoded);
            for (index, (got, wanted)) in decoded.iter().zip(&vector.weights).enumerate() {
                if got != wanted && !(got.is_nan() && wanted.is_nan()) {
                    let message = format!("weight {index} decodes to {got}, not {wanted}");
                    return Err(vector.location.error(message));
                }
            }
        }
        Ok(self.vectors.len())
    }
}
