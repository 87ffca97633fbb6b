//! What can be chosen about the CPU back end, and what the machine at hand makes the default.

use std::fs;

use super::simd::Simd;

/// What quantized weights are multiplied with. Float weights always take `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activations {
    /// Rounded to 8 bits, with an `f32` scale for each 32 values.
    Int8,
    /// Not rounded, and multiplied by the plain decoder's weights: the exact reference.
    F32,
}

#[derive(Clone, Copy)]
pub struct Options {
    pub activations: Activations,
    /// `None` takes every core that this process may use.
    pub threads: Option<usize>,
    pub simd: Simd,
    /// The most memory for repacked weights. The others are repacked whenever they are used.
    pub weight_bytes: usize,
}

impl Options {
    pub fn new(activations: Activations) -> Self {
        Self {
            activations,
            threads: None,
            simd: Simd::best(),
            // Unlike a mapped file's pages, these cannot be dropped when memory runs short.
            weight_bytes: free_memory().map_or(usize::MAX, |free| free / 8 * 7),
        }
    }
}

/// In bytes, on systems that tell as Linux does. A container's limit counts too.
pub fn free_memory() -> Option<usize> {
    let number = |path, label: &str| {
        let table = format!("\n{}", fs::read_to_string(path).ok()?);
        let (_, rest) = table.split_once(&format!("\n{label}"))?;
        rest.split_whitespace().next()?.parse::<usize>().ok()
    };
    let available = number("/proc/meminfo", "MemAvailable:")?.checked_mul(1024)?;
    let limit = number("/sys/fs/cgroup/memory.max", "").unwrap_or(usize::MAX);
    let used = number("/sys/fs/cgroup/memory.stat", "anon ").unwrap_or(0);
    Some(available.min(limit.saturating_sub(used)))
}
