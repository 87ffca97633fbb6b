//! Filling the cache for a host that has a card but no NVRTC.

use std::collections::HashMap;

use clap::ArgMatches;
use clap::parser::ValueSource;

use super::Session;
use super::gpu::compiler_without_card;
use crate::backend::Capacity;
use crate::backend::gpu::Manifest;
use crate::error::{Error, Result};
use crate::jit::{Shipment, cache_folder, cache_limit};
use crate::ops::Graph;
use crate::report::Report;
use crate::tune::SearchSpace;

/// Those that decide which kernels a model needs. `tune` takes them all.
const FLAGS: [&str; 7] = [
    "specs",
    "kv",
    "draft",
    "draft_model",
    "variant",
    "activations",
    "random_weights",
];

/// For a command that has a model: the start of the one that would ship its kernels.
pub fn command_for(matches: &ArgMatches) -> Option<String> {
    let (_, given) = matches.subcommand()?;
    let values = |id: &str| {
        let is_given = given.ids().any(|it| it == id)
            && given.value_source(id) == Some(ValueSource::CommandLine);
        let raw = is_given.then(|| given.get_raw(id).into_iter().flatten())?;
        Some(Vec::from_iter(
            raw.map(|it| it.to_string_lossy().into_owned()),
        ))
    };
    let mut words = vec!["kgen".into(), "tune".into(), values("model")?.pop()?];
    for (id, values) in FLAGS.into_iter().filter_map(|id| Some((id, values(id)?))) {
        let flag = format!("--{}", id.replace('_', "-"));
        words.extend(values.is_empty().then(|| flag.clone()));
        words.extend(values.into_iter().flat_map(|value| [flag.clone(), value]));
    }
    shlex::try_join(words.iter().map(String::as_str)).ok()
}

/// Compiles all that these back ends may ask for, and puts it on record.
pub fn ship(session: &Session, space: &SearchSpace, loads: &[(&Graph, Capacity)]) -> Result<()> {
    let (arch, cache) = (space.generator.arch(), cache_folder()?);
    let mut manifest = Manifest::new(space)?;
    for &(graph, capacity) in loads {
        manifest.add(graph, capacity)?;
    }
    let compiler = compiler_without_card(session, arch, true)?;
    let mut sizes = HashMap::new();
    for cubin in compiler.compile(&Vec::from_iter(&manifest.sources), arch, &session.report) {
        let cubin = cubin?;
        let stored = cubin
            .path
            .metadata()
            .map_err(Error::io("keep", &cubin.path))?;
        sizes.insert(cubin.path, stored.len());
    }
    let bytes: u64 = sizes.values().sum();
    let megabytes = bytes as f64 / 1e6;
    if bytes > cache_limit()? {
        return Err(Error::Usage(format!(
            "the model's kernels take {megabytes:.1} MB, which the cache would not keep; raise \
             KGEN_CACHE_MB"
        )));
    }
    Shipment::new(compiler.nvrtc_version(), manifest.offers).store(&cache, &arch.name)?;
    session.report.note(&format!(
        "{} has the model's {} kernels ({megabytes:.1} MB) for {} with {} multiprocessors; with \
         that folder in its cache, a host needs no NVRTC",
        cache.join("cubins").display(),
        sizes.len(),
        arch.name,
        space.sms
    ));
    Ok(())
}
