//! A model's nodes on one device: all of them, or those between two cuts.

use std::collections::HashMap;
use std::rc::Rc;

use super::host_nodes::HostNodes;
use super::hosted::Hosted;
use super::memory::{aside_bytes, change_bytes, drawn_bytes, room, row_bytes};
use super::partition::Part;
use super::polling::Polling;
use super::program::Programs;
use super::weights::{self, Uploaded};
use crate::backend::{Capacity, MOST_DRAFTING_SEQUENCES};
use crate::codegen::Workspace;
use crate::compile::{Buffers, Schedule};
use crate::device::{Address, Buffer, Device, Launch, Recording};
use crate::error::Result;
use crate::ir::{DeviceRow, Room, Value};
use crate::kernels::Arguments;
use crate::ops::{Launcher, Node};
use crate::tune::Tuner;

/// Each takes memory on the device, and a step may have any of hundreds of widths.
const MOST_RECORDINGS: usize = 256;

/// Steps of up to so many rows are recorded at the start, since that takes longer than they run.
const RECORDED_ROWS: usize = 32;

/// The tuner times a step at the last position of this context, or of a shorter one.
const TIMED_CONTEXT: usize = 513;

/// A contest takes a copy of some of the weights, and less than this for its other operands.
const TUNING_BYTES: usize = 2 << 30;

/// Where a stage runs.
pub struct Site<'a, 'b> {
    /// The stages with one ordinal share a card's memory. Each has a stream of its own.
    pub card: usize,
    pub device: Rc<dyn Device>,
    /// It works on `device`.
    pub tuner: &'a mut Tuner<'b>,
}

pub struct Stage {
    /// The ordinal of its device.
    pub card: usize,
    pub device: Rc<dyn Device>,
    pub schedule: Rc<Schedule>,
    /// One for each node.
    pub launchers: Vec<Launcher>,
    pub programs: Programs,
    buffers: Rc<Buffers>,
    pub memory: Memory,
    /// `None` if every expert is on the card.
    pub hosted: Option<Hosted>,
    pub host_nodes: Option<HostNodes>,
    pub polling: Option<Polling>,
    /// Where each of the graph's states lies.
    pub states: Vec<Address>,
    pub room: Room,
    pub chunk: usize,
    pub capacity: Capacity,
    /// By their kind and their number of rows.
    pub(super) recordings: HashMap<(Step, usize), Box<dyn Recording>>,
    /// Whether decode steps fill the draft blocks' caches.
    pub fills: bool,
    /// How many rows of the last run have logits.
    pub outputs: usize,
    /// If the last run was a draft step.
    pub drafted: Option<DraftPass>,
    /// How far the last run's own launches go.
    pub reach: Reach,
}

pub struct Memory {
    weights: Buffer,
    values: Buffer,
    pub states: Buffer,
    /// The rows of a batch, then their page tables, and then `drawn`.
    pub rows: Buffer,
    pub scratch: Buffer,
    /// By their names.
    pub workspaces: HashMap<&'static str, Buffer>,
    /// What penalties, biases and masks do to the logits of a step.
    pub changes: Buffer,
    /// See [`aside_bytes`].
    pub aside: Buffer,
    /// Tokens, or the answers to queries for logprobs.
    pub drawn: Address,
}

/// The last thing that a step computes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Reach {
    Trunk,
    Logits,
    Tokens,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DraftPass {
    pub block: usize,
    /// It ends with the block's short head.
    pub is_short: bool,
    /// The index in [`Memory::drawn`] of its first token.
    pub place: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Step {
    Decode { reach: Reach, fills: bool },
    Draft(DraftPass, Reach),
}

fn upload(site: &Site, part: &Part) -> Result<Uploaded> {
    weights::upload(site.tuner.testbed(), &part.schedule, &part.plan.split)
}

impl Stage {
    pub fn open(site: &mut Site, part: &Part) -> Result<Self> {
        let plan = &part.plan;
        let mut programs = Programs::new(site.tuner, &part.schedule, plan.capacity, plan.chunk)?;
        let mut kept = None;
        if site.tuner.has_unconfirmed() {
            (programs, kept) = Self::confirmed(site, part, programs)?;
        }
        // Twins are timed while later ones compile, and by then the prompts' kernels are ready.
        programs.add_twins(site.tuner)?;
        programs.add_prefill(site.tuner)?;
        let uploaded = kept.map_or_else(|| upload(site, part), Ok)?;
        let mut stage = Self::load(site, part, programs, uploaded, plan.room)?;
        if site.tuner.has_unconfirmed() {
            stage.confirm_few_rows(site.tuner)?;
        }
        for rows in 1..=plan.capacity.width().min(RECORDED_ROWS) {
            // Wider steps of a pool are of too many sequences to draft.
            stage.fills = rows <= MOST_DRAFTING_SEQUENCES;
            stage.record_decode(rows, Reach::Tokens)?;
        }
        stage.fills = true;
        stage.record_decode(1, Reach::Logits)?;
        Ok(stage)
    }

    /// `programs` after the tuner's round in a step of one row, and the weights if they leave room
    /// for the rest of the tuning. The round may change any order of summation, so what is compiled
    /// meanwhile is for prompts.
    fn confirmed(
        site: &mut Site,
        part: &Part,
        programs: Programs,
    ) -> Result<(Programs, Option<Uploaded>)> {
        let alone = Capacity {
            kv: part.plan.capacity.kv,
            ..Capacity::default()
        };
        let room = room(alone, part.plan.room.context.min(TIMED_CONTEXT));
        site.tuner.expect(&programs.prompts())?;
        let uploaded = upload(site, part)?;
        let constants = uploaded.constants.clone();
        let mut trial = Self::load(site, part, programs, uploaded, room)?;
        trial.confirm_one_row(site.tuner)?;
        let memory = trial.memory.weights;
        let has_room = site.device.free_bytes()? >= memory.bytes + TUNING_BYTES;
        let kept = (has_room && trial.hosted.is_none()).then_some(Uploaded {
            memory,
            constants,
            host: None,
        });
        Ok((trial.programs, kept))
    }

    /// Allocates what the plan says beside the weights, but states for `room`.
    fn load(
        site: &Site,
        part: &Part,
        programs: Programs,
        uploaded: Uploaded,
        room: Room,
    ) -> Result<Self> {
        let (device, schedule, plan) = (site.device.clone(), &part.schedule, &part.plan);
        let (capacity, context) = (plan.capacity, plan.room.context);
        let sizes = Vec::from_iter(
            schedule
                .graph
                .states
                .iter()
                .map(|it| it.device_bytes(&room)),
        );
        let row_bytes = row_bytes(capacity, context).next_multiple_of(256);
        let rows = device.allocate_parts(&[row_bytes, drawn_bytes(capacity)])?;
        let memory = Memory {
            weights: uploaded.memory,
            values: device.allocate_parts(&plan.buffers.sizes)?,
            states: device.allocate_parts(&sizes)?,
            scratch: device.allocate(plan.scratch.max(16))?,
            workspaces: HashMap::new(),
            changes: device.allocate(change_bytes(schedule, capacity))?,
            aside: device.allocate(aside_bytes(schedule, capacity).max(16))?,
            drawn: rows.address + row_bytes as u64,
            rows,
        };
        let advance = |next: &mut Address, &bytes: &usize| {
            Some(std::mem::replace(next, *next + bytes as u64))
        };
        let states = Vec::from_iter(sizes.iter().scan(memory.states.address, advance));
        let launcher = |(node, constants): (&Node, Arguments)| {
            Launcher::new(
                &*node.op,
                constants,
                node.state.map_or(0, |it| states[it]),
                &room,
            )
        };
        let address = |value| memory.values.address + plan.buffers.offset(value) as u64;
        let mut stage = Self {
            card: site.card,
            // With experts on the host, the routers' logits are read after the step.
            polling: match uploaded.host {
                None => Polling::new(site.tuner.testbed(), schedule)?,
                Some(_) => None,
            },
            hosted: (uploaded.host).map(|host| Hosted::new(plan.split.clone(), host, address)),
            host_nodes: HostNodes::new(schedule, room)?,
            launchers: Vec::from_iter(schedule.nodes.iter().zip(uploaded.constants).map(launcher)),
            fills: true,
            drafted: None,
            device,
            schedule: schedule.clone(),
            programs,
            buffers: plan.buffers.clone(),
            memory,
            states,
            room,
            chunk: plan.chunk,
            capacity,
            recordings: HashMap::new(),
            outputs: 0,
            reach: Reach::Trunk,
        };
        stage.provide_scratch()?;
        Ok(stage)
    }

    /// Grows the scratch memory and the workspaces to what the programs need. Nothing may be recorded yet.
    pub fn provide_scratch(&mut self) -> Result<()> {
        let (device, memory) = (&self.device, &mut self.memory);
        for (kernel, rows) in self.programs.kernels(self.capacity.width(), self.chunk) {
            if kernel.scratch.of(rows) > memory.scratch.bytes {
                // The card may not hold both the old and the new.
                memory.scratch = device.allocate(16)?;
                memory.scratch = device.allocate(kernel.scratch.of(rows))?;
            }
            if let Some(Workspace { name, bytes, fill }) = kernel.workspace
                && (memory.workspaces.get(name)).is_none_or(|it| it.bytes < bytes.of(rows))
            {
                memory.workspaces.remove(name);
                let buffer = device.allocate(bytes.of(rows))?;
                device.fill(buffer.address, fill, buffer.bytes)?;
                memory.workspaces.insert(name, buffer);
            }
        }
        Ok(())
    }

    fn launches(&self, step: Step, rows: usize) -> Result<Vec<Launch>> {
        match step {
            Step::Decode { reach, fills } => self.decode_launches(rows, reach, fills),
            Step::Draft(pass, reach) => self.draft_launches(pass, rows, reach),
        }
    }

    fn record(&mut self, step: Step, rows: usize, launches: &[Launch]) -> Result<()> {
        // Draft steps have few launches, and few widths.
        let is_small = |(step, _): &(Step, usize)| matches!(step, Step::Draft(..));
        if self.recordings.keys().filter(|it| !is_small(it)).count() == MOST_RECORDINGS {
            self.recordings.retain(|it, _| is_small(it));
        }
        (self.recordings).insert((step, rows), self.device.record(launches)?);
        Ok(())
    }

    /// The first time, its kernels are launched one by one, and recorded while the card runs them.
    fn queue(&mut self, step: Step, rows: usize) -> Result<()> {
        if let Some(recording) = self.recordings.get(&(step, rows)) {
            return recording.replay();
        }
        let launches = self.launches(step, rows)?;
        self.device.launch(&launches)?;
        self.record(step, rows, &launches)
    }

    pub fn address(&self, value: Value) -> Address {
        self.memory.values.address + self.buffers.offset(value) as u64
    }

    /// `encoded` is from [`encode`](super::encode).
    pub fn write_rows(&self, encoded: &[u8]) -> Result<()> {
        self.device.write(self.memory.rows.address, encoded)
    }

    /// What a row has in place of the token with this `index` in [`Memory::drawn`].
    pub fn token_at(&self, index: usize) -> u32 {
        let first = (self.memory.drawn - self.memory.rows.address) as usize / 4;
        DeviceRow::TOKEN_AT | (first + index) as u32
    }

    /// Its own share of a step with this `reach`.
    fn own(&self, reach: Reach) -> Reach {
        match self.schedule.is_last() {
            true => reach,
            false => Reach::Trunk,
        }
    }

    fn decode_step(&self, reach: Reach) -> Step {
        Step::Decode {
            reach: self.own(reach),
            fills: self.fills && !self.schedule.drafts.is_empty(),
        }
    }

    fn record_decode(&mut self, rows: usize, reach: Reach) -> Result<()> {
        let step = self.decode_step(reach);
        self.record(step, rows, &self.launches(step, rows)?)
    }

    /// Queues a step on the rows that have been written.
    pub fn replay_decode(&mut self, rows: usize, reach: Reach) -> Result<()> {
        (self.reach, self.drafted) = (self.own(reach), None);
        self.outputs = if self.reach == Reach::Trunk { 0 } else { rows };
        self.queue(self.decode_step(reach), rows)
    }

    /// The same for a draft step.
    pub fn replay_draft(&mut self, pass: DraftPass, rows: usize, reach: Reach) -> Result<()> {
        (self.reach, self.drafted, self.outputs) = (reach, Some(pass), rows);
        self.queue(Step::Draft(pass, reach), rows)
    }
}
