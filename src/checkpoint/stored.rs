//! The tensors of one safetensors file.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use safetensors::{SafeTensorError, SafeTensors};

use super::mapping::{FileWatch, Mapping};
use super::tensor::Blocks;
use super::{Tensor, bad_file, check_not_placeholder, cut_short, map_file};
use crate::error::Result;
use crate::spec::Specs;

/// A safetensors file opens with the length of its JSON header, in this many bytes.
const LENGTH_BYTES: usize = 8;

/// In a vector of `I64`, such as the constants of a hash.
const MOST_WHOLE_NUMBERS: usize = 4096;

/// A tensor as the file holds it, which may be of a type that is no format.
#[derive(Clone)]
pub(super) struct Stored {
    pub dtype: String,
    /// The row length comes first.
    pub dims: Vec<usize>,
    map: Arc<Mapping>,
    range: Range<usize>,
}

impl Stored {
    pub fn tensor(&self, name: &str, specs: &Specs) -> Result<Tensor, String> {
        if let ("I64", &[count @ ..=MOST_WHOLE_NUMBERS]) = (&*self.dtype, &self.dims[..])
            && let Some(floats) = specs.format_of_safetensors_type("F32")
        {
            // No format holds such numbers, so each becomes four digits of 16 bits.
            let (digits, _) = self.map[self.range.clone()].as_chunks();
            let digits = digits.iter().map(|&it| f32::from(u16::from_le_bytes(it)));
            let bytes = digits.flat_map(f32::to_le_bytes).collect();
            return Ok(Tensor::from_bytes(name, floats, vec![4 * count], bytes));
        }
        let format = specs.format_of_safetensors_type(&self.dtype);
        let format = format.ok_or_else(|| format!("type {}", self.dtype))?;
        if Tensor::size(&format, &self.dims) != Ok(self.range.len()) {
            return Err(format!("type {} as {}", self.dtype, format.name));
        }
        let Self {
            dims, map, range, ..
        } = self.clone();
        Ok(Tensor::within(name.to_owned(), format, dims, map, range))
    }

    pub fn release(&self) {
        self.map.release(self.range.clone());
    }

    pub fn bytes(&self) -> &[u8] {
        &self.map[self.range.clone()]
    }

    /// As safetensors write it: the row length comes last.
    pub fn shape(&self) -> Vec<usize> {
        self.dims.iter().rev().copied().collect()
    }

    /// Its values, if they are integers of 32 or 64 bits.
    pub fn integers(&self) -> impl Iterator<Item = i64> {
        let of = |dtype| {
            if self.dtype == dtype {
                self.bytes()
            } else {
                &[]
            }
        };
        let narrow = of("I32")
            .as_chunks()
            .0
            .iter()
            .map(|&it| i32::from_le_bytes(it).into());
        narrow.chain(
            of("I64")
                .as_chunks()
                .0
                .iter()
                .map(|&it| i64::from_le_bytes(it)),
        )
    }
}

pub(super) fn read_tensors(path: &Path, watch: &mut FileWatch) -> Result<BTreeMap<String, Stored>> {
    let map = map_file(path)?;
    watch.add(&map);
    check_not_placeholder(path, &map)?;
    let (header_bytes, header) =
        SafeTensors::read_metadata(&map).map_err(|error| bad_file(path, explain(&map, &error)))?;
    let data_start = LENGTH_BYTES + header_bytes;
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let stored = Stored {
            dtype: info.dtype.to_string(),
            dims: info.shape.iter().rev().copied().collect(),
            map: map.clone(),
            range: data_start + info.data_offsets.0..data_start + info.data_offsets.1,
        };
        (name, stored)
    });
    Ok(tensors.collect())
}

/// The library does not say how much of a cut file is missing.
fn explain(file: &[u8], error: &SafeTensorError) -> String {
    let was_cut = !matches!(error, SafeTensorError::HeaderTooLarge);
    match stated_size(file) {
        Some(needed) if was_cut && needed > file.len() => cut_short(file.len(), needed),
        _ => format!("not a sound safetensors file ({error}); download it again"),
    }
}

/// The file's size according to as much of its header as there is.
fn stated_size(file: &[u8]) -> Option<usize> {
    let Some(length) = file.first_chunk() else {
        return Some(LENGTH_BYTES);
    };
    let data_start = usize::try_from(u64::from_le_bytes(*length))
        .ok()?
        .checked_add(LENGTH_BYTES)?;
    let Some(header) = file.get(LENGTH_BYTES..data_start) else {
        return Some(data_start);
    };
    let header: safetensors::tensor::Metadata = serde_json::from_slice(header).ok()?;
    data_start.checked_add(header.data_len())
}
