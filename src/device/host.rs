//! The memory of the machine itself, on systems that tell as Linux does.

use std::fs;

/// A container's limit counts too.
pub fn free_host_bytes() -> Option<usize> {
    let available = number("/proc/meminfo", "MemAvailable:")?.checked_mul(1024)?;
    let limit = number("/sys/fs/cgroup/memory.max", "").unwrap_or(usize::MAX);
    let used = number("/sys/fs/cgroup/memory.stat", "anon ").unwrap_or(0);
    Some(available.min(limit.saturating_sub(used)))
}

/// Of this process.
pub fn resident_bytes() -> Option<usize> {
    number("/proc/self/status", "VmRSS:")?.checked_mul(1024)
}

/// The number after `label`, which begins a line.
fn number(path: &str, label: &str) -> Option<usize> {
    let table = format!("\n{}", fs::read_to_string(path).ok()?);
    let (_, rest) = table.split_once(&format!("\n{label}"))?;
    rest.split_whitespace().next()?.parse().ok()
}
