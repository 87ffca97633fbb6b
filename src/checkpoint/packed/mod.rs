//! Quantized safetensors, where a matrix's codes and scales are separate tensors that a
//! [packing](Packing) describes.
//!
//! Each matrix becomes what a GGUF holds: blocks under `<stem>.weight`, and any side scale under
//! `<stem>.scale`. `config` finds the packings that may apply, `fit` their tensors, and `plan` the
//! format and every field's place. `convert` moves the bits as they are read, so loading streams.

mod config;
mod convert;
mod fit;
mod moves;
mod plan;
mod positions;

use std::collections::BTreeMap;

use serde_json::Value;

use super::stored::Stored;
use super::{Tensor, Unreadable};
use crate::spec::Specs;
use crate::spec::packing::Packing;
use config::Config;
use fit::{Fit, Misfit};
use plan::Plans;

/// What in `config.json` shows that the weights are quantized in a way that no packing reads.
pub(super) fn unsupported_method(config: &Value, specs: &Specs) -> Option<String> {
    Config::of(config).refusal(specs.packings())
}

/// Joins codes with their scales. Every other tensor comes back as it is.
pub(super) fn assemble(
    mut stored: BTreeMap<String, Stored>,
    config: &Value,
    specs: &Specs,
    unreadable: &mut Unreadable,
) -> Vec<Tensor> {
    let config = Config::of(config);
    let packings = Vec::from_iter(specs.packings().iter().filter(|it| config.admits(it)));
    let ignored = Vec::from_iter(packings.iter().flat_map(|it| &it.ignore));
    stored.retain(|name, _| !ignored.iter().any(|end| name.ends_with(*end)));

    let (mut plans, mut tensors) = (Plans::new(specs), Vec::new());
    // In the order of names, codes come before those scales that could pass for codes.
    for name in Vec::from_iter(stored.keys().cloned()) {
        let Some(codes) = stored.get(&name) else {
            continue;
        };
        let is_a_format = specs.format_of_safetensors_type(&codes.dtype).is_some();
        let (fits, misfits) = try_packings(&name, &packings, &config, &stored);
        let taken = match fits.into_iter().max_by_key(|it| it.names.len()) {
            // No back end multiplies such rows, but a model may leave them out.
            Some(fit) if is_a_format && !fit.k.is_multiple_of(32) => continue,
            Some(fit) => {
                match convert::tensors(&fit, &mut plans) {
                    Ok(joined) => tensors.extend(joined),
                    Err(problem) => unreadable.add(problem, name),
                }
                fit.names
            }
            None => match Misfit::likeliest(misfits) {
                Some(misfit) if !config.is_absent() || misfit.names.len() > 1 => {
                    unreadable.add(misfit.cause(), misfit.tensor);
                    misfit.names
                }
                _ => continue,
            },
        };
        taken.iter().for_each(|name| _ = stored.remove(name));
    }
    for (name, tensor) in stored {
        match tensor.tensor(&name, specs) {
            Ok(tensor) => tensors.push(tensor),
            Err(problem) => unreadable.add(problem, name),
        }
    }
    tensors
}

/// Each packing whose codes the tensor `name` could be, under each part of the config.
fn try_packings<'s>(
    name: &str,
    packings: &[&'s Packing],
    config: &Config,
    stored: &BTreeMap<String, Stored>,
) -> (Vec<Fit<'s>>, Vec<Misfit>) {
    let (mut fits, mut misfits) = (Vec::new(), Vec::new());
    for packing in packings {
        let codes = &packing.parts[0];
        let stem = codes.suffixes.iter().find_map(|it| name.strip_suffix(it));
        let Some(stem) = stem.filter(|_| codes.dtypes.contains(&stored[name].dtype)) else {
            continue;
        };
        for scope in config.scopes(packing, stem).filter(|it| it.meets(packing)) {
            match Fit::new(packing, stem, scope, stored) {
                Ok(fit) => fits.push(fit),
                Err(misfit) => misfits.push(misfit),
            }
        }
    }
    (fits, misfits)
}
