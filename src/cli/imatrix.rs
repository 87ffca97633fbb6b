//! `kgen imatrix`: how much each column of each matrix matters on a text.

use std::path::PathBuf;

use clap::Args;

use super::device_args::DeviceArgs;
use super::numbers::positive;
use super::output::{prepare_output, spare_inputs};
use super::perplexity::{DEFAULT_WINDOW, read_sample, windows};
use super::quantize::open_as_gguf;
use super::{MODEL_HELP, Session};
use crate::backend::{Capacity, PAGE, Phase, Row};
use crate::error::{Error, Result};
use crate::model;
use crate::quantize::Collector;
use crate::report::Report;
use crate::text::TextSettings;
use crate::whole_file::WholeFile;

#[derive(Args)]
#[command(mut_arg("ctx", |arg| arg.help("Tokens in a window [default: 512]")))]
pub struct ImatrixArgs {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// A text in UTF-8, like those that the model will read
    file: PathBuf,
    /// Stop after so many windows
    #[arg(long, value_name = "N", value_parser = positive)]
    windows: Option<usize>,
    /// The file to write, which llama.cpp reads too
    #[arg(short, long, value_name = "FILE", default_value = "imatrix.gguf")]
    out: PathBuf,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn imatrix(session: &Session, args: &ImatrixArgs) -> Result<()> {
    prepare_output(Some(&args.out), &session.specs)?;
    let Session { specs, report, .. } = session;
    let (loader, text) = (args.device.resolve(session)?, read_sample(&args.file)?);
    let checkpoint = open_as_gguf(session, &args.model)?;
    spare_inputs(
        Some(&args.out),
        &[
            checkpoint.files(),
            args.device.files(),
            vec![args.file.clone()],
        ]
        .concat(),
    )?;
    let mut graph = model::graph(&checkpoint, specs)?;
    if graph.is_encoder() {
        let message =
            "the model is an encoder, which imatrix does not run; quantize it without --imatrix";
        return Err(Error::Usage(message.into()));
    }
    let tokenizer = TextSettings::load(checkpoint.metadata())?.tokenizer;
    let length = loader.context.unwrap_or(DEFAULT_WINDOW.min(graph.context));
    let windows = windows(&tokenizer, (&args.file, &text), length, args.windows)?;
    let length = windows[0].len();
    graph.check_context(Some(length))?;
    let is_long = length > graph.long_after();
    let mut out = WholeFile::create(&args.out).map_err(Error::io("write", &args.out))?;

    let mut collector = Collector::new(&mut graph);
    let capacity = Capacity {
        context: Some(length),
        kv: loader.kv,
        ..Capacity::default()
    };
    let mut backend = loader.open_backend(graph, capacity, false)?;
    report.note(&format!("device: {}", backend.device_name()));
    let (wanted, pages) = (
        collector.wanted(),
        Vec::from_iter(0..length.div_ceil(PAGE) as u32),
    );
    let (mut done, total) = (0, windows.len() * length);
    for window in &windows {
        let rows = Vec::from_iter(window.iter().enumerate().map(|(position, &token)| Row {
            token,
            position,
            pages: &pages,
            slot: 0,
            is_long,
        }));
        for rows in rows.chunks(backend.max_rows(Phase::Prefill)) {
            backend.observe(rows, &wanted, &mut |value, rows| collector.add(value, rows))?;
            done += rows.len();
            report.progress("reading the text", done as u64, total as u64);
        }
    }
    checkpoint.watch().check()?;
    collector.write(
        (&args.file, windows.len(), length),
        specs,
        (&mut out.file, &args.out),
    )?;
    out.finish().map_err(Error::io("write", &args.out))?;
    report.note(&format!(
        "wrote {} from {} windows of {length} tokens",
        args.out.display(),
        windows.len()
    ));
    if let (unreached @ 1.., all) = collector.unreached() {
        report.note(&format!(
            "warning: no token reached {unreached} of the experts' {all} matrices, whose columns \
             will all count the same; a longer or more varied text reaches more"
        ));
    }
    Ok(())
}
