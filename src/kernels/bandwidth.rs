//! How fast the card reads its own memory: the yardstick for every other kernel.

use super::{Arguments, Kernel};
use crate::codegen::{Generator, READ_BLOCK_BYTES};
use crate::device::{Buffer, Device};
use crate::error::Result;
use crate::report::Report;

/// Far more than any L2, and long enough that a launch's latency does not count.
const BYTES: usize = 4 << 30;
const PINNED_BYTES: usize = 512 << 20;

/// Bytes a second, at best of several readings of a buffer.
pub fn measure_bandwidth(
    device: &dyn Device,
    generator: &Generator,
    report: &dyn Report,
) -> Result<f64> {
    let blocks = (BYTES.min(device.free_bytes()? / 2) / READ_BLOCK_BYTES).max(1);
    let buffer = device.allocate(blocks * READ_BLOCK_BYTES)?;
    device.fill(buffer.address, 0x5A, buffer.bytes)?;
    time_reads(device, generator, &buffer, report)
}

/// As [`measure_bandwidth`], for kernels that read pinned host memory.
pub fn measure_pinned_bandwidth(
    device: &dyn Device,
    generator: &Generator,
    report: &dyn Report,
) -> Result<f64> {
    let buffer = device.allocate_pinned(PINNED_BYTES)?;
    time_reads(device, generator, &buffer, report)
}

fn time_reads(
    device: &dyn Device,
    generator: &Generator,
    buffer: &Buffer,
    report: &dyn Report,
) -> Result<f64> {
    let kernel = Kernel::compile(device, &generator.read()?, report)?;
    let blocks = buffer.bytes / READ_BLOCK_BYTES;
    let (mut arguments, sink) = (Arguments::default(), device.allocate(16)?);
    arguments
        .address("memory", buffer.address)
        .address("out", sink.address);
    let graph = device.record(&[kernel.launch(blocks, &[&arguments])?])?;
    let mut fastest = f64::INFINITY;
    for _ in 0..9 {
        fastest = fastest.min(graph.time()?);
    }
    Ok(buffer.bytes as f64 / fastest * 1e6)
}
