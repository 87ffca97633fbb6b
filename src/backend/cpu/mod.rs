//! Runs a graph on the CPU's threads, one node after another and unfused. With `f32` activations it
//! decodes straight from the mapped file, and is the reference for the other back ends.

mod drafts;
mod forward;

use std::collections::HashMap;
use std::ops::Range;

use super::capacity::SEQUENCES_SHARE;
use super::{
    Backend, Capacity, DraftBlocks, Observer, Output, PAGE, Phase, Row, TimeSharing, check_rows,
    output_rows,
};
pub use crate::cpu::{Activations, Options};
use crate::cpu::{Cores, Multiplier, Repacked};
use crate::error::{Error, Result};
use crate::host::free_host_bytes;
use crate::ir::{Room, Value};
use crate::ops::{Graph, Node, Store};
use crate::report::Report;
use crate::sampling::{Draw, LogprobsQuery, RowLogprobs};
use crate::state_digest::{StateDigest, StatePart};
use forward::ForwardPass;

/// Enough rows that reading the weights is a small part of a batch's cost.
const BATCH_ROWS: usize = 128;

pub struct CpuBackend {
    graph: Graph,
    cores: Cores,
    weights: Repacked,
    activations: Activations,
    room: Room,
    capacity: Capacity,
    /// The most rows of a prefill.
    chunk: usize,
    /// For each value, how many of the graph's inputs and results it is.
    reads: Vec<usize>,
    /// For each of the graph's states.
    stores: Vec<Store>,
    short_heads: Vec<Node>,
    /// See [`DraftBlocks::keep_up`].
    fills: bool,
    /// The head's input and output in the last run.
    hidden: Vec<f32>,
    logits: Vec<f32>,
}

impl CpuBackend {
    #[cfg(test)]
    pub fn new(graph: Graph, capacity: Capacity, activations: Activations) -> Result<Self> {
        Self::open(
            graph,
            capacity,
            Options::new(activations),
            &crate::report::Silent,
        )
    }

    pub fn open(
        graph: Graph,
        capacity: Capacity,
        options: Options,
        report: &dyn Report,
    ) -> Result<Self> {
        if capacity.sequences == 0 || capacity.context == Some(0) {
            let message = "the context and the number of sequences must be at least 1";
            return Err(Error::Usage(message.into()));
        }
        graph.check_context(capacity.context)?;
        let cores = Cores::new(options.threads, options.simd)?;
        let weights = match options.activations {
            Activations::Int8 => {
                let constants = Vec::from_iter(graph.nodes().flat_map(|it| it.op.constants().0));
                let stacks = constants
                    .iter()
                    .filter_map(|(_, it)| it.matrices())
                    .collect();
                Repacked::new(stacks, options.weight_bytes, &cores.pool, report)?
            }
            Activations::F32 | Activations::Fp4 | Activations::Fp8 => Repacked::default(),
        };
        let (threads, set) = (cores.pool.threads(), cores.simd.name());
        let plural = if threads == 1 { "" } else { "s" };
        report.note(&format!("running {set} on {threads} thread{plural}"));
        let (capacity, room) = fit(&graph, capacity)?;
        let kept = kept_bytes(&graph, &room) as f64 / 1e6;
        report.note(&format!(
            "memory plan: the weights, and up to {kept:.1} MB of keys, values and state"
        ));
        Ok(Self {
            reads: graph.reads(),
            short_heads: graph.short_heads(),
            fills: true,
            chunk: match graph.is_encoder() {
                true => BATCH_ROWS.max(room.context),
                false => BATCH_ROWS,
            },
            stores: (graph.states.iter())
                .map(|it| Store::new(it, room))
                .collect(),
            graph,
            cores,
            weights,
            activations: options.activations,
            room,
            capacity,
            hidden: Vec::new(),
            logits: Vec::new(),
        })
    }

    fn pass<'a>(&'a mut self, phase: Phase, rows: &'a [Row]) -> (&'a Graph, ForwardPass<'a>) {
        let pass = ForwardPass {
            rows,
            most_drafts: if phase == Phase::Decode {
                self.capacity.drafts()
            } else {
                0
            },
            cpu: Multiplier {
                cores: &self.cores,
                weights: &self.weights,
                activations: match phase {
                    Phase::Prefill => self.activations,
                    Phase::Decode => self.activations.of_generated_rows(),
                },
            },
            stores: &mut self.stores,
            reads_left: self.reads.clone(),
            values: HashMap::new(),
        };
        (&self.graph, pass)
    }

    /// The logits of the rows with the indices `outputs`.
    fn forward(&mut self, phase: Phase, rows: &[Row], outputs: &[usize]) -> Vec<f32> {
        let kept = Vec::from_iter(outputs.iter().map(|&index| rows[index]));
        let fills = self.fills || phase == Phase::Prefill;
        let (graph, mut pass) = self.pass(phase, rows);
        pass.run(&graph.trunk);
        let following = graph.every_row().skip(graph.trunk.len());
        match fills {
            true => pass.run(following),
            false => {
                (following.filter_map(|it| it.state)).for_each(|it| pass.stores[it].skip(rows))
            }
        }
        if outputs.is_empty() {
            return Vec::new();
        }
        pass.keep(outputs, &kept);
        pass.cpu.activations = pass.cpu.activations.of_generated_rows();
        pass.run(&graph.head);
        let [hidden, logits] = [graph.hidden, graph.logits].map(|it| pass.values.remove(&it));
        self.hidden = hidden.unwrap_or_default();
        logits.unwrap_or_default()
    }

    /// Runs the rows, and gives what every node computed. Prefill stops before the head.
    pub fn all_values(&mut self, phase: Phase, rows: &[Row]) -> HashMap<Value, Vec<f32>> {
        let (graph, mut pass) = self.pass(phase, rows);
        let head = graph.head.iter().filter(|_| phase == Phase::Decode);
        graph
            .trunk
            .iter()
            .chain(head)
            .for_each(|node| pass.compute(node));
        pass.values
    }

    /// A token for each row of logits, which are those at `positions`.
    fn draw(&self, positions: &[usize], draws: &[Draw]) -> Vec<u32> {
        let width = self.logits.len() / positions.len().max(1);
        let logits = self.logits.chunks(width.max(1));
        let draws = logits.zip(draws).zip(positions);
        (self.cores.pool).map(draws, |((logits, draw), &at)| draw.token(logits, at))
    }

    /// All the memory that holds state or outputs.
    #[cfg(test)]
    pub fn stored(&mut self) -> Vec<&mut [u8]> {
        let outputs = [&mut self.logits, &mut self.hidden].map(|it| bytemuck::cast_slice_mut(it));
        (outputs.into_iter())
            .chain(self.stores.iter_mut().flat_map(Store::stored))
            .collect()
    }
}

impl Backend for CpuBackend {
    fn device_name(&self) -> &str {
        "CPU"
    }

    fn vocabulary(&self) -> usize {
        self.graph.vocabulary()
    }

    fn room(&self) -> Room {
        self.graph.usable(self.room)
    }

    fn sharing(&self) -> TimeSharing {
        TimeSharing::ON_THE_CPU
    }

    fn needs_slots(&self) -> bool {
        self.graph.needs_slots()
    }

    fn long_after(&self) -> usize {
        self.graph.long_after()
    }

    fn max_rows(&self, phase: Phase) -> usize {
        match phase {
            Phase::Prefill => self.chunk,
            Phase::Decode => self.room.ring_rows,
        }
    }

    fn run(&mut self, phase: Phase, rows: &[Row], output: Output) -> Result<Vec<u32>> {
        self.logits.clear();
        check_rows(rows, self.max_rows(phase), self.vocabulary(), &self.room)?;
        let outputs = match (phase, output) {
            (Phase::Prefill, _) | (_, Output::Nothing) => output_rows(rows, output)?,
            (Phase::Decode, _) => Vec::from_iter(0..rows.len()),
        };
        self.logits = self.forward(phase, rows, &outputs);
        let positions = Vec::from_iter(outputs.iter().map(|&index| rows[index].position));
        Ok(match output {
            Output::Tokens(draws) => self.draw(&positions, draws),
            Output::Nothing | Output::Logits => Vec::new(),
        })
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        Ok(self.logits.clone())
    }

    fn logits_of(&mut self, row: usize) -> Result<Vec<f32>> {
        Ok(self.logits[row * self.vocabulary()..][..self.vocabulary()].to_vec())
    }

    fn draw_from(&mut self, logits: &[f32], position: usize, draw: Draw) -> Result<u32> {
        self.logits = logits.to_vec();
        Ok(draw.token(logits, position))
    }

    fn logprobs(&mut self, queries: &[LogprobsQuery]) -> Result<Vec<RowLogprobs>> {
        let (logits, vocabulary) = (&self.logits, self.vocabulary());
        Ok((self.cores.pool).map(queries.iter(), |query| {
            let row = &logits[query.row * vocabulary..][..vocabulary];
            RowLogprobs::of(row, query.chosen, query.alternatives)
        }))
    }

    fn prompt_logits(&mut self, rows: &[Row]) -> Result<Vec<f32>> {
        self.logits.clear();
        check_rows(rows, self.chunk, self.vocabulary(), &self.room)?;
        Ok(self.forward(Phase::Prefill, rows, &Vec::from_iter(0..rows.len())))
    }

    fn hidden_rows(&mut self, rows: &[Row], wanted: &[Range<usize>]) -> Result<Vec<f32>> {
        self.logits.clear();
        check_rows(rows, self.chunk, self.graph.tokens(), &self.room)?;
        let (graph, mut pass) = self.pass(Phase::Prefill, rows);
        pass.run(&graph.trunk);
        let (hidden, width) = (&pass.values[&graph.hidden], graph.widths[graph.hidden.0]);
        let own = |rows: &Range<usize>| &hidden[rows.start * width..rows.end * width];
        Ok(wanted.iter().flat_map(own).copied().collect())
    }

    fn observe(&mut self, rows: &[Row], wanted: &[Value], observer: Observer) -> Result<()> {
        check_rows(rows, self.chunk, self.graph.tokens(), &self.room)?;
        let (graph, mut pass) = self.pass(Phase::Prefill, rows);
        for node in &graph.trunk {
            pass.run([node]);
            let outputs = node.outputs.iter().filter(|it| wanted.contains(it));
            outputs.for_each(|value| observer(*value, pass.values[value].clone()));
        }
        Ok(())
    }

    fn copy_slot(&mut self, from: u32, to: u32) -> Result<()> {
        (self.stores.iter_mut()).for_each(|it| it.copy_slot(from, to));
        Ok(())
    }

    fn copy_page(&mut self, from: u32, to: u32) -> Result<()> {
        (self.stores.iter_mut()).for_each(|it| it.copy_page(from, to));
        Ok(())
    }

    fn page_bytes(&self) -> usize {
        self.graph.page_bytes(&self.room)
    }

    fn save_page(&mut self, page: u32) -> Result<Vec<u8>> {
        let parts = self.stores.iter_mut().flat_map(|it| it.page(page));
        Ok(Vec::from_iter(parts.map(|it| &it[..])).concat())
    }

    fn load_page(&mut self, page: u32, mut saved: &[u8]) -> Result<()> {
        for part in self.stores.iter_mut().flat_map(|it| it.page(page)) {
            let own;
            (own, saved) = saved.split_at(part.len());
            part.copy_from_slice(own);
        }
        Ok(())
    }

    fn take_back(&mut self, slot: u32, count: usize) -> Result<()> {
        let (graph, pass) = self.pass(Phase::Decode, &[]);
        for node in &graph.trunk {
            let store = node.state.map(|index| &mut pass.stores[index]);
            if let Some(store) = store.filter(|it| it.has_drafts_to_undo()) {
                store.take_back(&*node.op, pass.cpu, slot, count)?;
            }
        }
        Ok(())
    }

    fn draft_blocks(&mut self) -> Option<&mut dyn DraftBlocks> {
        (!self.graph.drafter.blocks.is_empty()).then_some(self)
    }

    fn digest(&mut self, last: &Row, output: Option<usize>, to: &mut StateDigest) -> Result<()> {
        let rows = self.logits.len() / self.graph.vocabulary();
        let row = output.filter(|&row| row < rows && !self.hidden.is_empty());
        for (part, values) in [
            (StatePart::Logits, &self.logits),
            (StatePart::Hidden, &self.hidden),
        ] {
            let own = row.and_then(|row| values.chunks(values.len() / rows).nth(row));
            to.add(part, own.map(bytemuck::cast_slice));
        }
        (self.graph.trunk_states()).for_each(|index| self.stores[index].digest(last, to));
        Ok(())
    }
}

fn kept_bytes(graph: &Graph, room: &Room) -> usize {
    let sizes = graph.states.iter().map(|it| it.cpu_bytes(room));
    sizes.fold(0, usize::saturating_add)
}

/// What is kept may take half of the free memory, as it is written. The weights need the rest.
fn fit(graph: &Graph, capacity: Capacity) -> Result<(Capacity, Room)> {
    let allowed = free_host_bytes().map_or(usize::MAX, |free| free / 2);
    let room = |it: Capacity, context| it.room(context, BATCH_ROWS.max(it.width()));
    let longest = capacity.context.unwrap_or(graph.context);
    let capacity = capacity.narrowed(|it| {
        let slots = Room {
            pages: 0,
            ..room(it, longest)
        };
        let logits = 4 * it.width() * graph.vocabulary();
        Ok(kept_bytes(graph, &slots).saturating_add(logits) <= allowed / SEQUENCES_SHARE)
    })?;
    let fits = |context| context <= PAGE || kept_bytes(graph, &room(capacity, context)) <= allowed;
    let least = room(
        capacity,
        (capacity.context).unwrap_or_else(|| graph.longest_context(fits)),
    );
    let spare = allowed.saturating_sub(kept_bytes(graph, &least));
    Ok((
        capacity,
        capacity.grown(least, spare, graph.page_bytes(&least)),
    ))
}
