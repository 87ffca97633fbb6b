//! `kgen embed`: embeddings of texts, or a reranker's scores for them.

use std::io;
use std::path::Path;
use std::sync::Arc;

use clap::Args;

use super::device_args::DeviceArgs;
use super::drafts::DraftArgs;
use super::load::Loader;
use super::numbers::positive;
use super::{MODEL_HELP, Session, console};
use crate::backend::Capacity;
use crate::checkpoint::Pooling;
use crate::engine::{Engine, Readout, no_readout};
use crate::error::{Error, Result};
use crate::ops::Graph;
use crate::report::Report;
use crate::text::TextSettings;
use crate::text_file::plain;

/// Short inputs share a chunk of up to so many tokens.
const BATCH_TOKENS: usize = 4096;
/// With a decoder, each input of a batch takes a page and a slot, and a slot may be large.
const BATCH_INPUTS: usize = 64;
const BATCH_SLOTS: usize = 8;

#[derive(Args)]
pub struct EmbedArgs {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// The texts [default: each line of stdin]
    #[arg(value_name = "TEXT")]
    texts: Vec<String>,
    /// For a reranker: print how well each text answers this
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["dimensions", "pooling"])]
    query: Option<String>,
    /// Keep only the first N values of each embedding
    #[arg(long, value_name = "N", value_parser = positive)]
    dimensions: Option<usize>,
    #[command(flatten)]
    pooling: PoolingArg,
    #[command(flatten)]
    device: DeviceArgs,
}

#[derive(Args)]
pub struct PoolingArg {
    /// What an embedding is made of [default: the model's own, or else mean for an encoder and last
    /// for a decoder]
    #[arg(long, value_enum)]
    pooling: Option<Pooling>,
}

impl PoolingArg {
    pub fn readout(&self, graph: &Graph, text: &TextSettings) -> Option<Arc<Readout>> {
        Readout::of(graph, self.pooling.or(text.pooling)).map(Arc::new)
    }
}

/// An engine that can [pool](Engine::pool) with `readout`. An encoder has no use for `capacity`.
pub fn load(
    session: &Session,
    loader: &Loader,
    graph: Graph,
    capacity: Capacity,
    readout: Option<Arc<Readout>>,
) -> Result<Engine> {
    let mut engine = match graph.is_encoder() {
        true => loader.open(graph, Capacity::default())?,
        false => loader.load(graph, capacity)?,
    };
    // The host multiplies by a reranker's last matrices.
    if readout.as_ref().is_some_and(|it| it.ranks) {
        engine.files = session.files.borrow().clone();
    }
    engine.readout = readout;
    Ok(engine)
}

pub fn embed(session: &Session, args: &EmbedArgs) -> Result<()> {
    let loader = args.device.resolve(session)?;
    let (_, graph, text, _) = session.open_with_text(&args.model, &DraftArgs::NONE)?;
    let readout = args.pooling.readout(&graph, &text).ok_or_else(no_readout)?;
    args.check_suits(&readout)?;
    let inputs = args.inputs(&text)?;
    let most = loader.context.unwrap_or(graph.context);
    check_lengths(&inputs, most)?;
    let lengths = || inputs.iter().map(Vec::len);
    let batch = lengths().sum::<usize>().min(BATCH_TOKENS).min(most);
    let others = if graph.needs_slots() {
        BATCH_SLOTS
    } else {
        BATCH_INPUTS
    };
    let capacity = Capacity {
        context: lengths().chain([batch]).max(),
        captures: inputs.len().min(others) - 1,
        kv: loader.kv,
        ..Capacity::default()
    };
    let mut engine = load(session, &loader, graph, capacity, Some(readout.clone()))?;
    check_lengths(&inputs, engine.longest_input())?;

    let mut rest = &Vec::from_iter(inputs.iter().map(Vec::as_slice))[..];
    while !rest.is_empty() {
        let batch;
        (batch, rest) = rest.split_at(engine.batch_of(rest.iter().map(|it| it.len())).max(1));
        for pooled in engine.pool(batch)? {
            let values = readout.present(pooled, args.dimensions)?;
            let numbers = Vec::from_iter(values.iter().map(f32::to_string)).join(",");
            console::print_line(if readout.ranks {
                numbers
            } else {
                format!("[{numbers}]")
            })?;
        }
        let [done, all] = [inputs.len() - rest.len(), inputs.len()].map(|it| it as u64);
        session.report.progress("reading the texts", done, all);
    }
    Ok(())
}

impl EmbedArgs {
    fn check_suits(&self, readout: &Readout) -> Result<()> {
        let width = readout.width;
        Err(Error::Usage(match (readout.ranks, &self.query, self.dimensions) {
            (true, None, _) => "the model is a reranker, which has no embeddings; give --query to score the texts".into(),
            (false, Some(_), _) => "the model is no reranker; drop --query, or name a cross-encoder with one label".into(),
            (_, _, Some(wanted)) if wanted > width => {
                format!("--dimensions is {wanted}, but the model's embeddings have {width}")
            }
            _ => return Ok(()),
        }))
    }

    /// At least one.
    fn inputs(&self, settings: &TextSettings) -> Result<Vec<Vec<u32>>> {
        let piped;
        let texts = if self.texts.is_empty() {
            let text = io::read_to_string(io::stdin());
            piped = plain(&text.map_err(Error::io("read", Path::new("standard input")))?);
            Vec::from_iter(piped.lines())
        } else {
            Vec::from_iter(self.texts.iter().map(String::as_str))
        };
        if texts.is_empty() {
            return Err(Error::Usage(
                "there is no text; give some as arguments, or as lines of stdin".into(),
            ));
        }
        let encode = |text: &str| {
            Ok(settings
                .tokenizer
                .pieces(text)
                .collect::<Result<Vec<_>>>()?
                .concat())
        };
        let query: Option<Result<Vec<u32>>> = self.query.as_deref().map(encode);
        let query = query.transpose()?;
        let framed = |text| {
            Ok(match &query {
                Some(query) => settings.frame.pair(query, &encode(text)?),
                None => settings.frame.single(&encode(text)?),
            })
        };
        texts.into_iter().map(framed).collect()
    }
}

fn check_lengths(inputs: &[Vec<u32>], most: usize) -> Result<()> {
    let mut numbered = inputs.iter().map(Vec::len).zip(1..);
    match numbered.find(|(length, _)| !(1..=most).contains(length)) {
        None => Ok(()),
        Some((0, number)) => Err(Error::Usage(format!(
            "text {number} is empty; leave it out"
        ))),
        Some((length, number)) => Err(Error::Usage(format!(
            "text {number} has {length} tokens, but the model takes at most {most}; shorten or split it"
        ))),
    }
}
