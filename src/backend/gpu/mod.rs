//! Runs a graph on tuned kernels. A decode step is one copy of its rows to the device and one
//! recorded list of launches; positions, routing and sampling are all read there.

mod audit;
mod hosted;
mod launches;
mod memory;
mod program;
mod split;
mod state;
mod timing;
mod weights;

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use super::{Backend, Capacity, ExpertReads, Output, Phase, Row, check_rows, serving_block};
use crate::codegen::{Dialect, Workspace};
use crate::compile::{Buffers, Schedule, fuse};
use crate::device::{Address, Buffer, Device, Recording};
use crate::error::Result;
use crate::ir::{DeviceRow, Room, Value};
use crate::kernels::from_device;
use crate::ops::{Graph, Launcher, Node, not_drafts, runs};
use crate::sampling::Sampling;
use crate::state_digest::StateDigest;
use crate::tune::Tuner;
pub use audit::{Comparison, compare_opened, compare_with_cpu};
use hosted::Hosted;
#[cfg(test)]
pub use memory::RESERVED_BYTES;
pub use memory::footprint;
use memory::{Sizes, room, row_bytes};
use program::{Problems, Programs, most_rows};

/// Each takes memory on the device, and drafts in a large batch give steps of hundreds of widths.
const MOST_RECORDINGS: usize = 128;

pub struct GpuBackend {
    device: Rc<dyn Device>,
    schedule: Schedule,
    /// One for each node.
    launchers: Vec<Launcher>,
    programs: Programs,
    buffers: Buffers,
    memory: Memory,
    /// `None` if every expert is on the card.
    hosted: Option<Hosted>,
    /// Where each of the graph's states lies.
    states: Vec<Address>,
    room: Room,
    chunk: usize,
    capacity: Capacity,
    /// For each slot, the drafts that were kept and are not yet part of its recurrent state.
    stashed: Vec<u32>,
    /// By their kind and their number of rows.
    recordings: HashMap<(Step, usize), Box<dyn Recording>>,
    /// The rows of the last run that have logits, and where those are.
    outputs: Range<usize>,
    last_logits: Value,
}

struct Memory {
    _weights: Buffer,
    values: Buffer,
    states: Buffer,
    /// The rows of a batch, then their page tables.
    rows: Buffer,
    scratch: Buffer,
    /// By their names.
    workspaces: HashMap<&'static str, Buffer>,
    drawn: Buffer,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Reach {
    Trunk,
    Logits,
    Tokens,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Step {
    Decode(Reach),
    /// Of the block with this index.
    Draft(usize),
}

/// All that an engine of this `capacity` tunes, with repeats.
pub fn problems_of(
    graph: &Graph,
    dialect: Dialect,
    capacity: Capacity,
    fp4: bool,
) -> Result<Problems> {
    let schedule = Schedule::new(fuse(graph));
    let chunk = Sizes::new(&schedule, capacity, most_rows(dialect))?.chunk;
    let lists = program::problems(&schedule, dialect, (capacity, chunk), fp4)?;
    Ok(lists.into_iter().flatten().collect())
}

impl GpuBackend {
    /// `tuner` works on `device`. Nothing is compiled or uploaded unless the model fits.
    pub fn new(
        device: Rc<dyn Device>,
        tuner: &mut Tuner,
        graph: &Graph,
        capacity: Capacity,
    ) -> Result<Self> {
        Self::unfused(device, tuner, fuse(graph), capacity)
    }

    /// Runs the nodes of `graph` as they are.
    pub fn unfused(
        device: Rc<dyn Device>,
        tuner: &mut Tuner,
        graph: Graph,
        capacity: Capacity,
    ) -> Result<Self> {
        let (generator, report) = (tuner.space.generator, tuner.report);
        let schedule = Schedule::new(graph);
        let mut sizes = Sizes::new(&schedule, capacity, most_rows(generator.dialect()))?;
        let (context, split) = sizes.fit(&*device)?;
        report.note(&format!("memory plan: {}", sizes.footprint(context)));
        let Sizes {
            chunk,
            buffers,
            scratch,
            ..
        } = sizes;
        if split.host_bytes() > 0 {
            report.note(&split.describe());
        }

        // Tuning comes first, while the card has room for its copies of the weights.
        let programs = Programs::new(tuner, &schedule, capacity, chunk)?;
        let uploaded = weights::upload(tuner.testbed(), &schedule, &split, context)?;
        let room = room(capacity, context);
        let sizes = Vec::from_iter(
            schedule
                .graph
                .states
                .iter()
                .map(|it| it.device_bytes(&room)),
        );
        let memory = Memory {
            _weights: uploaded.memory,
            values: device.allocate_parts(&buffers.sizes)?,
            states: device.allocate_parts(&sizes)?,
            rows: device.allocate(row_bytes(capacity, context))?,
            scratch: device.allocate(scratch.max(16))?,
            workspaces: HashMap::new(),
            drawn: device.allocate((4 * capacity.width()).max(16))?,
        };
        let advance = |next: &mut Address, &bytes: &usize| {
            Some(std::mem::replace(next, *next + bytes as u64))
        };
        let states = Vec::from_iter(sizes.iter().scan(memory.states.address, advance));
        let launcher = |(node, constants): (&Node, _)| {
            Launcher::new(
                &*node.op,
                constants,
                node.state.map_or(0, |it| states[it]),
                &room,
            )
        };
        let address = |value| memory.values.address + buffers.offset(value) as u64;
        let mut backend = Self {
            hosted: uploaded.host.map(|host| Hosted::new(split, host, address)),
            launchers: schedule
                .nodes
                .iter()
                .zip(uploaded.constants)
                .map(launcher)
                .collect(),
            last_logits: schedule.graph.logits,
            device,
            schedule,
            programs,
            buffers,
            memory,
            states,
            room,
            chunk,
            capacity,
            stashed: vec![0; capacity.slots()],
            recordings: HashMap::new(),
            outputs: 0..0,
        };
        backend.provide_scratch()?;
        if tuner.has_rematches() {
            backend.prepare_timing()?;
            tuner.confirm(&mut backend)?;
        }
        if capacity.drafts() > 0 {
            (backend.programs).add_drafts(tuner, &backend.schedule, capacity)?;
            backend.provide_scratch()?;
        }
        // Recording takes as long as several steps, which would show in a first answer.
        for rows in 1..=1 + capacity.drafts() {
            backend.recording(Step::Decode(Reach::Tokens), rows)?;
        }
        Ok(backend)
    }

    /// Grows the scratch memory and the workspaces to what the programs need. Nothing may be recorded yet.
    fn provide_scratch(&mut self) -> Result<()> {
        let (device, memory) = (&self.device, &mut self.memory);
        for (kernel, rows) in self.programs.kernels(self.capacity.width(), self.chunk) {
            if kernel.scratch.of(rows) > memory.scratch.bytes {
                memory.scratch = device.allocate(kernel.scratch.of(rows))?;
            }
            if let Some(Workspace { name, bytes, fill }) = kernel.workspace
                && (memory.workspaces.get(name)).is_none_or(|it| it.bytes < bytes.of(rows))
            {
                let buffer = device.allocate(bytes.of(rows))?;
                device.fill(buffer.address, fill, buffer.bytes)?;
                memory.workspaces.insert(name, buffer);
            }
        }
        Ok(())
    }

    /// A step is recorded on first use.
    fn recording(&mut self, step: Step, rows: usize) -> Result<&dyn Recording> {
        if !self.recordings.contains_key(&(step, rows)) {
            if self.recordings.len() == MOST_RECORDINGS {
                self.recordings.clear();
            }
            let launches = match step {
                Step::Decode(reach) => self.decode_launches(rows, reach)?,
                Step::Draft(block) => self.draft_launches(block, rows)?,
            };
            (self.recordings).insert((step, rows), self.device.record(&launches)?);
        }
        Ok(&*self.recordings[&(step, rows)])
    }

    fn vocabulary(&self) -> usize {
        self.schedule.graph.vocabulary()
    }

    fn address(&self, value: Value) -> Address {
        self.memory.values.address + self.buffers.offset(value) as u64
    }

    /// Describes `rows` to the kernels. `samplings` belong to the last of them.
    fn write_rows(&self, phase: Phase, rows: &[Row], samplings: &[Sampling]) -> Result<()> {
        let (mut described, tables) = DeviceRow::describe(phase, rows);
        if self.needs_slots() && phase == Phase::Decode {
            let mut first = 0;
            for (run, drafts) in runs(rows, self.capacity.drafts()) {
                described[first].kept_drafts = self.stashed[run[0].slot as usize];
                described[first].drafts = drafts as u32;
                first += run.len();
            }
        }
        for (row, &sampling) in described.iter_mut().rev().zip(samplings.iter().rev()) {
            row.draw_with(sampling);
        }
        (self.device).write(
            self.memory.rows.address,
            &DeviceRow::to_bytes(&described, &tables),
        )
    }
}

impl Backend for GpuBackend {
    fn device_name(&self) -> &str {
        &self.device.info().name
    }

    fn context(&self) -> usize {
        self.room.context
    }

    fn needs_slots(&self) -> bool {
        self.schedule.graph.needs_slots()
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
            self.room.context,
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
        if self.needs_slots() && phase == Phase::Decode {
            for (run, drafts) in runs(rows, self.capacity.drafts()) {
                self.stashed[run[0].slot as usize] = drafts as u32;
            }
        }
        self.last_logits = self.schedule.graph.logits;
        self.outputs = match (reach, phase) {
            (Reach::Trunk, _) => 0..0,
            (_, Phase::Prefill) => rows.len() - 1..rows.len(),
            (_, Phase::Decode) => 0..rows.len(),
        };
        if phase == Phase::Prefill {
            self.launch_prefill(rows.len(), reach)?;
        } else {
            self.recording(Step::Decode(reach), rows.len())?.replay()?;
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
            self.address(self.last_logits) + offset,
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
        self.settle(from)?;
        self.stashed[to as usize] = 0;
        self.copy_shares(true, from, to)
    }

    fn copy_page(&mut self, from: u32, to: u32) -> Result<()> {
        self.copy_shares(false, from, to)
    }

    fn take_back(&mut self, slot: u32, count: usize) -> Result<()> {
        let stashed = &mut self.stashed[slot as usize];
        *stashed = (stashed.checked_sub(count as u32)).ok_or_else(|| not_drafts(count))?;
        Ok(())
    }

    fn draft_blocks(&self) -> usize {
        self.schedule.drafts.len()
    }

    fn draft(&mut self, step: usize, rows: &[Row], samplings: &[Sampling]) -> Result<Vec<u32>> {
        let (most, vocabulary) = (self.capacity.sequences, self.vocabulary());
        check_rows(rows, most, vocabulary, self.room.context, self.capacity)?;
        let block = serving_block(step, self.draft_blocks())?;
        self.write_rows(Phase::Decode, rows, samplings)?;
        self.recording(Step::Draft(block), rows.len())?.replay()?;
        (self.outputs, self.last_logits) = (0..rows.len(), self.schedule.drafts[block].logits);
        from_device(&*self.device, self.memory.drawn.address, rows.len())
    }

    fn digest(&mut self, last: &Row, output: Option<usize>, to: &mut StateDigest) -> Result<()> {
        self.add_to_digest(last, output, to)
    }
}
