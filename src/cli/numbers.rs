//! Reads the counts and sizes that flags take.

use crate::error::Result;

/// A count of tokens or sequences. It fits 32 bits, so that sums of counts cannot overflow.
pub fn positive(text: &str) -> Result<usize, String> {
    match text.parse::<u32>() {
        Ok(count @ 1..) => Ok(count as usize),
        _ => Err(format!("expected a whole number from 1 to {}", u32::MAX)),
    }
}

/// Bytes, from a number and its unit.
pub fn size(text: &str) -> Result<usize, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = match unit.to_ascii_lowercase().as_str() {
        "mb" => 1e6,
        "gb" => 1e9,
        "mib" => f64::from(1 << 20),
        "gib" => f64::from(1 << 30),
        _ => f64::NAN,
    };
    let bytes = number.trim().parse::<f64>().map(|number| number * unit);
    (bytes
        .ok()
        .filter(|&bytes| bytes >= 1.0)
        .map(|bytes| bytes as usize))
    .ok_or_else(|| "expected a size in MB, GB, MiB or GiB, such as 12GB".to_owned())
}
