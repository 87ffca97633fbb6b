//! `kgen bench --ops`: microseconds for single operations, on cold weights.

use serde_json::json;

use super::round;
use crate::cli::Session;
use crate::cli::console::print_line;
use crate::cli::gpu::Gpu;
use crate::error::Result;
use crate::ops::product::{Product, note_lossy};
use crate::tune::{Problem, TuneOptions, erased, time_cold};

pub fn bench_ops(
    session: &Session,
    gpu: &Gpu,
    products: Vec<Product>,
    options: &TuneOptions,
    as_json: bool,
) -> Result<()> {
    let bandwidth = gpu.bandwidth()?;
    let products = Vec::from_iter(products.into_iter().map(|it| it.rounded(options.lossy)));
    note_lossy(&erased(&products), options.lossy, &session.report);
    let mut tuner = gpu.tuner(options);
    let chosen = tuner.choose(&erased(&products))?;
    for (product, (candidate, kernel)) in products.iter().zip(chosen) {
        let microseconds = time_cold(tuner.testbed(), product, &candidate, &kernel)?;
        let rate = product.weight_bytes() as f64 / microseconds * 1e6;
        if as_json {
            let mut line = json!({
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
            });
            if let Some(lossy) = product.lossy {
                line["activations"] = lossy.name().into();
            }
            if let Some(target) = &gpu.generator.arch().held_to {
                line["arch"] = target.as_str().into();
            }
            print_line(line)?;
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
