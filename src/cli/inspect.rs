//! `kgen inspect`: what a model's files hold and what it would take to run them. It reads no
//! matrix and needs no card.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use clap::Args;
use serde::Serialize;

use super::device_args::KvFlag;
use super::numbers::{self, positive};
use super::{MODEL_HELP, Session, console};
use crate::backend::Capacity;
use crate::backend::gpu::{self, Budget, Footprint, Partition};
use crate::checkpoint::{Checkpoint, Metadata};
use crate::compile::fuse;
use crate::error::Result;
use crate::model::Inspection;
use crate::ops::Graph;
use crate::text::TextSettings;

/// How many unused tensors the text names. JSON has them all.
const UNUSED_SHOWN: usize = 20;

#[derive(Args)]
pub struct InspectArgs {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// Positions to plan memory for [default: the model's own]
    #[arg(long, value_name = "N", value_parser = positive)]
    ctx: Option<usize>,
    /// What the KV cache holds
    #[arg(long, value_enum, default_value_t = KvFlag::F16)]
    kv: KvFlag,
    /// Also plan for cards with so much memory, such as 24GB,24GB
    #[arg(long, value_name = "SIZE,...", value_delimiter = ',', value_parser = numbers::size, action = clap::ArgAction::Set)]
    gpus: Vec<usize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Findings {
    model: String,
    architecture: Option<String>,
    /// The largest share first.
    formats: Vec<Share>,
    bytes_per_token: Option<usize>,
    memory: Option<Memory>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cards: Option<Vec<Card>>,
    unused_tensors: Vec<String>,
    unsupported: Vec<String>,
}

#[derive(Default, Serialize)]
struct Share {
    format: String,
    tensors: usize,
    weights: usize,
    bytes: usize,
}

/// On a GPU, for one sequence.
#[derive(Serialize)]
struct Memory {
    context: usize,
    weight_bytes: usize,
    kv_bytes: usize,
    state_bytes: usize,
    working_bytes: usize,
    total_bytes: usize,
}

/// A card's share of the model.
#[derive(Serialize)]
struct Card {
    size_bytes: usize,
    /// The first and the last. Two cards may have a half of one each.
    layers: Option<[usize; 2]>,
    /// Its experts in host memory, which `memory` leaves out.
    host_bytes: usize,
    memory: Memory,
}

pub fn inspect(session: &Session, args: &InspectArgs) -> Result<()> {
    let checkpoint = Checkpoint::open(
        &args.model,
        &session.specs,
        session.offline,
        &session.report,
    )?;
    let Inspection {
        graph,
        unused,
        mut problems,
        ..
    } = Inspection::of(&checkpoint, &session.specs);
    let memory = graph.as_ref().map(|graph| memory(graph, args)).transpose();
    let text = TextSettings::load(checkpoint.metadata());
    let planned = graph
        .as_ref()
        .filter(|_| memory.is_ok() && !args.gpus.is_empty());
    let cards = planned.map(|graph| cards(graph, args)).transpose();
    let errors = [
        memory.as_ref().err(),
        cards.as_ref().err(),
        text.as_ref().err(),
    ];
    problems.extend(errors.into_iter().flatten().map(ToString::to_string));
    let architecture = match checkpoint.metadata() {
        Metadata::Gguf(metadata) => metadata.string("general.architecture")?,
        Metadata::Folder { config, .. } => config["model_type"].as_str(),
    };
    let findings = Findings {
        model: checkpoint.name().to_owned(),
        architecture: architecture.map(Into::into),
        formats: shares(&checkpoint),
        bytes_per_token: graph.as_ref().map(Graph::bytes_per_token),
        memory: memory.ok().flatten(),
        cards: cards.ok().flatten(),
        unused_tensors: unused,
        unsupported: problems,
    };
    if args.json {
        console::print_line(serde_json::json!(findings))
    } else {
        console::print(findings)
    }
}

fn memory(graph: &Graph, args: &InspectArgs) -> Result<Memory> {
    let context = args.ctx.unwrap_or(graph.context);
    let capacity = Capacity {
        context: Some(context),
        kv: args.kv.into(),
        ..Capacity::default()
    };
    Ok(Memory::new(context, gpu::footprint(graph, capacity)?))
}

/// As `kgen run` would plan for them.
fn cards(graph: &Graph, args: &InspectArgs) -> Result<Vec<Card>> {
    let capacity = Capacity {
        context: args.ctx,
        kv: args.kv.into(),
        ..Capacity::default()
    };
    let budgets = Vec::from_iter(args.gpus.iter().map(|&it| Budget::of_size(it)).enumerate());
    let Partition { parts } = Partition::new(&fuse(graph), capacity, &budgets)?;
    let cards = parts.iter().zip(&args.gpus).map(|(part, &size_bytes)| {
        let (mut footprint, host_bytes) = (part.plan.footprint, part.plan.split.host_bytes());
        footprint.weights -= host_bytes;
        Card {
            size_bytes,
            layers: part.layers(),
            host_bytes,
            memory: Memory::new(part.plan.room.context, footprint),
        }
    });
    Ok(cards.collect())
}

impl Memory {
    fn new(context: usize, footprint: Footprint) -> Self {
        Self {
            context,
            weight_bytes: footprint.weights,
            kv_bytes: footprint.kv,
            state_bytes: footprint.state,
            working_bytes: footprint.working,
            total_bytes: footprint.total(),
        }
    }
}

fn shares(checkpoint: &Checkpoint) -> Vec<Share> {
    let mut shares = BTreeMap::<_, Share>::new();
    for tensor in checkpoint.tensors() {
        let share = shares.entry(&tensor.format.name).or_default();
        share.format.clone_from(&tensor.format.name);
        share.tensors += 1;
        share.weights += tensor.dims.iter().product::<usize>();
        share.bytes += tensor.byte_count();
    }
    let mut shares = Vec::from_iter(shares.into_values());
    shares.sort_by_key(|share| Reverse(share.bytes));
    shares
}

impl Display for Findings {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let architecture = self.architecture.as_deref().unwrap_or("not stated");
        writeln!(out, "model: {}\narchitecture: {architecture}", self.model)?;
        let weights: usize = self.formats.iter().map(|share| share.weights).sum();
        let bytes: usize = self.formats.iter().map(|share| share.bytes).sum();
        if weights > 0 {
            let (millions, bits) = (weights as f64 / 1e6, 8.0 * bytes as f64 / weights as f64);
            writeln!(
                out,
                "weights: {millions:.1} million, at {bits:.2} bits each"
            )?;
            for share in &self.formats {
                let percent = 100.0 * share.bytes as f64 / bytes as f64;
                let remark = format!("{percent:5.1}% {:5} tensors", share.tensors);
                writeln!(out, "{} {remark}", row(&share.format, share.bytes))?;
            }
        }
        if let Some(bytes) = self.bytes_per_token {
            writeln!(out, "read per token: {} of weights", size(bytes))?;
        }
        if let Some(memory) = &self.memory {
            writeln!(
                out,
                "GPU memory {memory}  not counted: the driver's own CUDA context, typically 0.3 to 0.6 GB"
            )?;
        }
        for (index, card) in self.cards.iter().flatten().enumerate() {
            write!(out, "card {index} of {}, ", size(card.size_bytes))?;
            if let Some([first, last]) = card.layers {
                write!(out, "layers {first} to {last}, ")?;
            }
            write!(out, "{}", card.memory)?;
            if card.host_bytes > 0 {
                writeln!(
                    out,
                    "  and {} of experts in host memory",
                    size(card.host_bytes)
                )?;
            }
        }
        let unused = &self.unused_tensors;
        if !unused.is_empty() {
            let shown = &unused[..unused.len().min(UNUSED_SHOWN)];
            writeln!(out, "unused tensors:\n  {}", shown.join("\n  "))?;
            if let more @ 1.. = unused.len() - shown.len() {
                writeln!(out, "  and {more} more, which --json lists")?;
            }
        }
        match &self.unsupported[..] {
            [] => writeln!(out, "unsupported: nothing"),
            problems => writeln!(out, "unsupported:\n  {}", problems.join("\n  ")),
        }
    }
}

impl Display for Memory {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        writeln!(out, "for a context of {} tokens:", self.context)?;
        for (label, bytes) in [
            ("weights", self.weight_bytes),
            ("KV cache", self.kv_bytes),
            ("recurrent state", self.state_bytes),
            ("working memory", self.working_bytes),
            ("total", self.total_bytes),
        ] {
            if bytes > 0 {
                writeln!(out, "{}", row(label, bytes))?;
            }
        }
        Ok(())
    }
}

fn row(label: &str, bytes: usize) -> String {
    format!("  {label:<16}{:>10}", size(bytes))
}

fn size(bytes: usize) -> String {
    match bytes as f64 {
        bytes @ 1e9.. => format!("{:.2} GB", bytes / 1e9),
        bytes @ 1e6.. => format!("{:.1} MB", bytes / 1e6),
        bytes => format!("{:.1} kB", bytes / 1e3),
    }
}
