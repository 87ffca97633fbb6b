//! `kgen logits`: the model's raw output, for comparing back ends and engines.

use std::io::Write;
use std::path::PathBuf;

use clap::Args;

use super::device_args::DeviceArgs;
use super::output::{prepare_output, spare_inputs};
use super::{MODEL_HELP, Session};
use crate::backend::{Capacity, Phase};
use crate::error::{Error, Result};
use crate::model;
use crate::report::Report;
use crate::whole_file::WholeFile;

/// Tokens whose logits are held at once. Prefill rounds the same for any multiple of 64.
pub const SCORED_AT_ONCE: usize = 128;

#[derive(Args)]
pub struct LogitsArgs {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// Token ids, separated by commas
    #[arg(long, value_name = "IDS", required = true, value_delimiter = ',')]
    tokens: Vec<u32>,
    /// Where to write the logits after each token, as raw little-endian f32
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// The kernels that take the tokens
    #[arg(long, value_enum, default_value_t = Phase::Decode)]
    path: Phase,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn logits(session: &Session, args: &LogitsArgs) -> Result<()> {
    prepare_output(Some(&args.out), &session.specs)?;
    let loader = args.device.resolve(session)?;
    let checkpoint = session.open_checkpoint(&args.model)?;
    spare_inputs(
        Some(&args.out),
        &[checkpoint.files(), args.device.files()].concat(),
    )?;
    let graph = model::graph(&checkpoint, &session.specs)?;
    let write_error = || Error::io("write", &args.out);
    let mut out = WholeFile::create(&args.out).map_err(write_error())?;
    let capacity = Capacity {
        context: Some(args.tokens.len()),
        kv: loader.kv,
        ..Capacity::default()
    };
    let mut engine = loader.load(graph, capacity)?;
    engine.check(0, &args.tokens)?;

    let mut sequence = engine.sequence_for(args.tokens.len());
    let (mut done, total) = (0, args.tokens.len() as u64);
    for tokens in args.tokens.chunks(SCORED_AT_ONCE) {
        let logits = engine.score(&mut sequence, tokens, args.path)?;
        let bytes: Vec<u8> = logits.into_iter().flat_map(f32::to_le_bytes).collect();
        out.file.write_all(&bytes).map_err(write_error())?;
        done += tokens.len() as u64;
        session.report.progress("computing logits", done, total);
    }
    out.finish().map_err(write_error())
}
