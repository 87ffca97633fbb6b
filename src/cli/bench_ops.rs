//! `kgen bench --ops`: microseconds for single operations, on cold weights.

use serde_json::json;

use super::Session;
use super::bench::round;
use super::console::print_line;
use super::gpu::Gpu;
use crate::codegen::Product;
use crate::error::Result;
use crate::tune::{TuneOptions, time_cold};

pub fn bench_ops(
    session: &Session,
    gpu: &Gpu,
    products: &[Product],
    options: &TuneOptions,
    as_json: bool,
) -> Result<()> {
    let bandwidth = gpu.bandwidth()?;
    let chosen = gpu.tuner(options).choose(products)?;
    for (product, (candidate, kernel)) in products.iter().zip(chosen) {
        let kernel = (&kernel, candidate.variant.precision());
        let microseconds = time_cold(&*gpu.card, &gpu.generator, product, kernel, &session.report)?;
        let rate = product.weight_bytes() as f64 / microseconds * 1e6;
        if as_json {
            print_line(json!({
                "gpu": gpu.card.info().name,
                "op": product.operation,
                "format": product.matrices[0].format.name,
                "m": product.m,
                "n": product.matrices[0].n,
                "k": product.k,
                "us": round(microseconds, 3),
                "gb_s": round(rate / 1e9, 1),
                "bandwidth_share": round(rate / bandwidth, 3),
                "variant": candidate.to_string(),
            }))?;
        } else {
            print_line(format_args!(
                "{:<54} {microseconds:>9.2} us {:>7.0} GB/s {:>3.0}%  {candidate}",
                product.to_string(),
                rate / 1e9,
                100.0 * rate / bandwidth
            ))?;
        }
    }
    Ok(())
}
