//! Executes a plan on tuned kernels. A decode step is one copy of its rows to the device and one
//! graph; positions, routing and sampling are all read there.

mod arena;
mod audit;
mod drafts;
mod hosted;
mod launches;
mod memory;
mod program;
mod split;
mod state;
mod values;
mod weights;

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use super::fuse::Steps;
use super::{
    Backend, Capacity, ExpertReads, Output, PAGE, Phase, Row, check_rows, not_drafts, runs,
};
use crate::codegen::Product;
use crate::device::{Address, Buffer, Device, Recording};
use crate::error::Result;
use crate::kernels::{DeviceRow, SampleKernel, from_device};
use crate::model::{Graph, Value};
use crate::sampling::Sampling;
use crate::spec::Arch;
use crate::state_digest::StateDigest;
use crate::tune::{Tuner, distinct};
pub use audit::{Comparison, compare_with_cpu};
use hosted::Hosted;
#[cfg(test)]
pub use memory::RESERVED_BYTES;
pub use memory::footprint;
use memory::{Sizes, kept_bytes, row_bytes};
use program::{Programs, StepKernel, most_rows};
use values::Places;
use weights::Constants;

/// Each takes memory on the device, and drafts in a large batch give steps of hundreds of widths.
const MOST_GRAPHS: usize = 128;

pub struct GpuBackend {
    device: Rc<dyn Device>,
    logits: Value,
    steps: Steps,
    constants: Vec<Constants>,
    programs: Programs,
    /// The kernels of a decode step with drafts; empty if there are none.
    verifying: Vec<StepKernel>,
    sampler: SampleKernel,
    places: Places,
    memory: Memory,
    /// `None` if every expert is on the card.
    hosted: Option<Hosted>,
    /// Where each step keeps its KV cache or its recurrent state.
    kept: Vec<Address>,
    needs_slots: bool,
    context: usize,
    chunk: usize,
    capacity: Capacity,
    /// For each slot, the drafts that were kept and are not yet part of its recurrent state.
    stashed: Vec<u32>,
    /// Decode steps, by their number of rows and how far they go.
    graphs: HashMap<(usize, Reach), Box<dyn Recording>>,
    /// Draft steps, by their block and their number of rows.
    draft_graphs: HashMap<(usize, usize), Box<dyn Recording>>,
    /// The rows of the last run that have logits, and where those are.
    outputs: Range<usize>,
    last_logits: Value,
}

struct Memory {
    _weights: Buffer,
    values: Buffer,
    kept: Buffer,
    /// Each slot's last hidden rows, for the draft blocks.
    remembered: Buffer,
    /// The rows of a batch, then their page tables.
    rows: Buffer,
    staged: Buffer,
    parts: Buffer,
    drawn: Buffer,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Reach {
    Trunk,
    Logits,
    Tokens,
}

/// The distinct products that an engine of this `capacity` tunes.
pub fn products_of(plan: &Graph, arch: &Arch, capacity: Capacity) -> Result<Vec<Product>> {
    let steps = Steps::new(plan)?;
    let chunk = Sizes::new(plan, &steps, capacity, most_rows(arch)).chunk;
    Ok(distinct(&program::products(
        &steps,
        arch,
        capacity.sequences,
        chunk,
    )))
}

impl GpuBackend {
    /// `tuner` works on `device`. Nothing is compiled or uploaded unless the model fits.
    pub fn new(
        device: Rc<dyn Device>,
        tuner: &mut Tuner,
        plan: &Graph,
        capacity: Capacity,
    ) -> Result<Self> {
        let (generator, report) = (tuner.field.generator, tuner.report);
        let steps = Steps::new(plan)?;
        let mut sizes = Sizes::new(plan, &steps, capacity, most_rows(generator.arch()));
        let (context, split) = sizes.fit(&steps, &*device)?;
        report.note(&format!("memory plan: {}", sizes.footprint(context)));
        let Sizes { chunk, places, .. } = sizes;
        if split.host_bytes() > 0 {
            report.note(&split.describe());
        }

        // Tuning comes first, while the card has room for its copies of the weights.
        let programs = Programs::new(tuner, &steps, capacity, chunk)?;
        let uploaded = weights::upload(&*device, generator, &steps, &split, context, report)?;
        let kept_sizes = || {
            steps
                .all
                .iter()
                .map(|step| kept_bytes(step, capacity, context))
        };
        let allocate = |bytes: usize| device.allocate(bytes.max(16));
        let memory = Memory {
            _weights: uploaded.memory,
            values: device.allocate_parts(&places.sizes)?,
            kept: device.allocate_parts(&Vec::from_iter(kept_sizes()))?,
            remembered: allocate(capacity.slots() * plan.remembered_bytes())?,
            rows: allocate(row_bytes(capacity, context))?,
            staged: allocate(programs.scratch.staged)?,
            parts: allocate(programs.scratch.parts)?,
            drawn: allocate(4 * capacity.width())?,
        };
        device.fill(memory.parts.address, 0xFF, memory.parts.bytes)?;
        let mut next = memory.kept.address;
        let kept = kept_sizes()
            .map(|bytes| {
                next += bytes as u64;
                next - bytes as u64
            })
            .collect();
        let address = |value| memory.values.address + places.offset(value) as u64;
        let mut backend = Self {
            hosted: uploaded.host.map(|host| Hosted::new(split, host, address)),
            sampler: SampleKernel::new(&*device, generator, capacity.width(), report)?,
            device,
            logits: plan.logits,
            steps,
            constants: uploaded.constants,
            programs,
            verifying: Vec::new(),
            places,
            memory,
            kept,
            needs_slots: plan.needs_slots(),
            context,
            chunk,
            capacity,
            stashed: vec![0; capacity.slots()],
            graphs: HashMap::new(),
            draft_graphs: HashMap::new(),
            outputs: 0..0,
            last_logits: plan.logits,
        };
        if tuner.has_finals() {
            backend.prepare_arena()?;
            tuner.confirm(&mut backend)?;
        }
        if capacity.drafts() > 0 {
            backend.prepare_verifying(tuner)?;
        }
        // Recording takes as long as several steps, which would show in a first answer.
        for rows in 1..=1 + capacity.drafts() {
            backend.graph(rows, Reach::Tokens)?;
        }
        Ok(backend)
    }

    /// A decode step, which is recorded on first use.
    fn graph(&mut self, rows: usize, reach: Reach) -> Result<&dyn Recording> {
        if !self.graphs.contains_key(&(rows, reach)) {
            if self.graphs.len() == MOST_GRAPHS {
                self.graphs.clear();
            }
            let graph = self.device.record(&self.decode_launches(rows, reach)?)?;
            self.graphs.insert((rows, reach), graph);
        }
        Ok(&*self.graphs[&(rows, reach)])
    }

    fn vocabulary(&self) -> usize {
        self.steps.widths[self.logits.0]
    }

    fn address(&self, value: Value) -> Address {
        self.memory.values.address + self.places.offset(value) as u64
    }

    /// Describes `rows` to the kernels. `samplings` belong to the last of them.
    fn write_rows(&self, phase: Phase, rows: &[Row], samplings: &[Sampling]) -> Result<()> {
        let header_words = size_of::<DeviceRow>() / 4 * rows.len();
        let (mut header, mut tables) = (Vec::new(), Vec::<u32>::new());
        for row in rows {
            // Prefill's rows are of one sequence, and share the last one's table.
            let shares_table = phase == Phase::Prefill && header.len() + 1 < rows.len();
            header.push(DeviceRow {
                token: row.token,
                position: row.position as u32,
                pages: (header_words + tables.len()) as u32,
                slot: row.slot,
                ..DeviceRow::default()
            });
            if !shares_table {
                tables.extend(&row.pages[..=row.position / PAGE]);
            }
        }
        if self.needs_slots && phase == Phase::Decode {
            let mut first = 0;
            for (run, drafts) in runs(rows, self.capacity) {
                header[first].kept_drafts = self.stashed[run[0].slot as usize];
                header[first].drafts = drafts as u32;
                first += run.len();
            }
        }
        for (row, sampling) in header.iter_mut().rev().zip(samplings.iter().rev()) {
            Sampling {
                temperature: row.temperature,
                top_k: row.top_k,
                top_p: row.top_p,
                min_p: row.min_p,
                seed: row.seed,
            } = *sampling;
        }
        let bytes = [
            bytemuck::cast_slice::<_, u8>(&header),
            bytemuck::cast_slice(&tables),
        ]
        .concat();
        self.device.write(self.memory.rows.address, &bytes)
    }
}

impl Backend for GpuBackend {
    fn device_name(&self) -> &str {
        &self.device.info().name
    }

    fn context(&self) -> usize {
        self.context
    }

    fn needs_slots(&self) -> bool {
        self.needs_slots
    }

    fn max_rows(&self, phase: Phase) -> usize {
        match phase {
            Phase::Prefill => self.chunk,
            Phase::Decode => self.capacity.width(),
        }
    }

    fn run(&mut self, phase: Phase, rows: &[Row], output: Output) -> Result<Vec<u32>> {
        check_rows(
            rows,
            self.max_rows(phase),
            self.vocabulary(),
            self.context,
            self.capacity,
        )?;
        for row in rows.iter().filter(|row| row.position == 0) {
            self.stashed[row.slot as usize] = 0;
        }
        if phase == Phase::Prefill {
            self.settle(rows[0].slot)?;
        }
        let (reach, samplings) = match output {
            Output::Nothing => (Reach::Trunk, &[][..]),
            Output::Logits => (Reach::Logits, &[][..]),
            Output::Tokens(samplings) => (Reach::Tokens, samplings),
        };
        self.write_rows(phase, rows, samplings)?;
        if self.needs_slots && phase == Phase::Decode {
            for (run, drafts) in runs(rows, self.capacity) {
                self.stashed[run[0].slot as usize] = drafts as u32;
            }
        }
        self.last_logits = self.logits;
        self.outputs = match (reach, phase) {
            (Reach::Trunk, _) => 0..0,
            (_, Phase::Prefill) => rows.len() - 1..rows.len(),
            (_, Phase::Decode) => 0..rows.len(),
        };
        if phase == Phase::Prefill {
            self.launch_prefill(rows.len(), reach)?;
        } else {
            self.graph(rows.len(), reach)?.replay()?;
            if let Some(hosted) = &mut self.hosted {
                hosted.follow(&*self.device, rows.len())?;
            }
        }
        match reach {
            Reach::Tokens => {
                from_device(&*self.device, self.memory.drawn.address, self.outputs.len())
            }
            _ => self.device.wait().map(|()| Vec::new()),
        }
    }

    fn logits_of(&mut self, row: usize, vocabulary: usize) -> Result<Vec<f32>> {
        let offset = (row * vocabulary * size_of::<f32>()) as u64;
        from_device(
            &*self.device,
            self.address(self.logits) + offset,
            vocabulary,
        )
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        from_device(
            &*self.device,
            self.address(self.last_logits),
            self.outputs.len() * self.vocabulary(),
        )
    }

    fn prompt_logits(&mut self, rows: &[Row]) -> Result<Vec<f32>> {
        self.run(Phase::Prefill, rows, Output::Nothing)?;
        let mut logits = Vec::new();
        for first in (0..rows.len()).step_by(self.capacity.width()) {
            self.outputs = first..rows.len().min(first + self.capacity.width());
            self.device
                .launch(&self.head_launches(self.outputs.clone())?)?;
            logits.extend(self.logits()?);
        }
        Ok(logits)
    }

    fn take_expert_reads(&mut self) -> Option<ExpertReads> {
        self.hosted.as_mut().map(Hosted::take_reads)
    }

    fn copy_slot(&mut self, from: u32, to: u32) -> Result<()> {
        self.copy_slots(from, to)
    }

    fn copy_page(&mut self, from: u32, to: u32) -> Result<()> {
        self.copy_pages(from, to)
    }

    fn take_back(&mut self, slot: u32, count: usize) -> Result<()> {
        let stashed = &mut self.stashed[slot as usize];
        *stashed = (stashed.checked_sub(count as u32)).ok_or_else(|| not_drafts(count))?;
        Ok(())
    }

    fn draft_blocks(&self) -> usize {
        self.steps.drafts.len()
    }

    fn draft(&mut self, step: usize, rows: &[Row], samplings: &[Sampling]) -> Result<Vec<u32>> {
        let (most, vocabulary) = (self.capacity.sequences, self.vocabulary());
        check_rows(rows, most, vocabulary, self.context, self.capacity)?;
        self.run_draft(step, rows, samplings)
    }

    fn digest(&mut self, last: &Row, output: Option<usize>, to: &mut StateDigest) -> Result<()> {
        self.add_to_digest(last, output, to)
    }
}
