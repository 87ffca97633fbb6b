//! What the back end allocates, and the context and the pool for which that fits.

use std::fmt;
use std::rc::Rc;

use super::program::{BUCKETS, prefill_scratch_bytes};
use super::split::Split;
use super::weights::Placement;
use crate::backend::capacity::SEQUENCES_SHARE;
use crate::backend::{Capacity, Draft, PAGE};
use crate::codegen::Dialect;
use crate::compile::{Buffers, Schedule, fuse};
use crate::device::{Device, Limited};
use crate::error::{Error, Result};
use crate::ir::{DeviceRow, Room};
use crate::ops::Graph;
use crate::ops::sample::{Adjust, Changes, Logprobs, LogprobsCall};

/// Left free for modules, graphs, decode's scratch memory and polled values, and the upload's staging.
pub const RESERVED_BYTES: usize = 384 << 20;

/// And for each row that a step may have beyond these: attention's parts, and the recordings.
const RESERVED_ROWS: usize = 8;
const RESERVED_ROW_BYTES: usize = 4 << 20;

/// A pool leaves other programs this share of the free memory, or half of its own room if that is less.
const OTHERS_SHARE: usize = 10;
/// Where the memory is the system's, so does a context that was not asked for, and the share is this.
const INTEGRATED_OTHERS_SHARE: usize = 2;

/// A chunk of a prompt may take this much working memory, or this share of the weights' size.
const FREE_WORKING_BYTES: usize = 256 << 20;
const WORKING_SHARE: usize = 6;

/// Where no context is asked for, chunks shrink before the context falls below this.
pub const USEFUL_CONTEXT: usize = 16384;

/// And experts leave the card before it falls below this.
const LEAST_CONTEXT: usize = 4096;

/// With experts in host memory, the KV cache and a chunk may each take this share of the card.
const SPLIT_SHARE: usize = 8;

/// Rows of a prompt that go through a windowed layer at once. Its ring holds them beside the window.
const WINDOWED_ROWS: usize = 8 * PAGE;

/// Bytes on the device, for all sequences and captures together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    pub weights: usize,
    /// A batch's rows and activations, and the kernels' scratch memory.
    pub working: usize,
    pub kv: usize,
    /// Recurrent state, and the hidden rows that drafts start from.
    pub state: usize,
}

/// What a back end for `graph` would allocate, found without a card and without reading weights.
/// With no context given, it takes the model's own.
pub fn footprint(graph: &Graph, capacity: Capacity) -> Result<Footprint> {
    let schedule = Schedule::new(fuse(graph));
    let context = capacity.context.unwrap_or(graph.context);
    Ok(Sizes::new(&schedule, capacity, BUCKETS[1])?.footprint(context))
}

impl fmt::Display for Footprint {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let [weights, kept, working] =
            [self.weights, self.kv + self.state, self.working].map(gigabytes);
        write!(
            formatter,
            "{weights} of weights, {kept} of keys, values and state, {working} to work in"
        )
    }
}

impl Footprint {
    pub fn total(&self) -> usize {
        self.kv
            .saturating_add(self.weights + self.working + self.state)
    }
}

/// With room for less, a device does not hold the model.
pub fn least_context(graph: &Graph, capacity: Capacity) -> usize {
    capacity.context.unwrap_or(graph.context.min(LEAST_CONTEXT))
}

pub fn room(capacity: Capacity, context: usize) -> Room {
    capacity.room(context, capacity.width().max(WINDOWED_ROWS))
}

/// The rows of a batch, then their page tables. Each row may be an input with a table of its own.
pub fn row_bytes(capacity: Capacity, context: usize) -> usize {
    capacity.width().max(BUCKETS[1]) * (size_of::<DeviceRow>() + 4)
        + 4 * capacity.width() * context.div_ceil(PAGE)
}

/// For a step's penalties, biases and masks.
pub fn change_bytes(schedule: &Schedule, capacity: Capacity) -> usize {
    Changes::usual_bytes(
        schedule.graph.vocabulary(),
        drawing_rows(schedule, capacity),
    )
}

/// Only a model's last stage draws tokens.
fn drawing_rows(schedule: &Schedule, capacity: Capacity) -> usize {
    if schedule.is_last() {
        capacity.width()
    } else {
        1
    }
}

/// On the last of several stages, for the rows that await the head while further chunks run.
pub fn aside_bytes(schedule: &Schedule, capacity: Capacity) -> usize {
    match schedule.is_last() && !schedule.received.is_empty() {
        true => capacity.width() * schedule.row_bytes(&schedule.head_inputs()),
        false => 0,
    }
}

/// A step's tokens and those of the draft steps before it, or their logprobs.
pub fn drawn_bytes(capacity: Capacity) -> usize {
    capacity.width() * LogprobsCall::ANSWER_BYTES.max(4 * (1 + capacity.drafts()))
}

/// What a plan knows of a device.
#[derive(Clone)]
pub struct Budget {
    pub name: String,
    pub dialect: Dialect,
    pub is_integrated: bool,
    pub free_bytes: usize,
    pub pinnable_bytes: usize,
    pub operand_bytes: usize,
}

impl Budget {
    pub fn of(device: &dyn Device) -> Result<Self> {
        Ok(Self {
            name: device.info().name.clone(),
            dialect: Dialect::of(&device.info().arch),
            is_integrated: device.info().is_integrated,
            free_bytes: device.free_bytes()?,
            pinnable_bytes: device.pinnable_bytes(),
            operand_bytes: device.operand_bytes(),
        })
    }

    /// Of an idle CUDA card with so much memory, whose driver takes as much of it as an H100's.
    pub fn of_size(bytes: usize) -> Self {
        Self {
            name: format!("an idle card of {}", gigabytes(bytes)),
            dialect: Dialect::Cuda,
            is_integrated: false,
            free_bytes: bytes.saturating_sub(Limited::context_bytes(132)),
            pinnable_bytes: usize::MAX,
            operand_bytes: usize::MAX,
        }
    }
}

/// What fits on a device.
pub struct Plan {
    /// With no more sequences than fit.
    pub capacity: Capacity,
    pub room: Room,
    pub split: Split,
    pub footprint: Footprint,
    /// The most rows of a prompt in one run.
    pub chunk: usize,
    pub buffers: Rc<Buffers>,
    pub scratch: usize,
}

impl Plan {
    /// The same plan for `schedule`, with no more of anything than it has.
    pub fn lowered(
        self,
        schedule: &Schedule,
        capacity: Capacity,
        room: Room,
        chunk: usize,
    ) -> Result<Self> {
        let sizes = Sizes::with_chunk(schedule, capacity, self.footprint.weights, chunk)?;
        Ok(sizes.into_plan(room, self.split))
    }
}

/// The sizes that do not depend on the context.
pub struct Sizes<'a> {
    schedule: &'a Schedule,
    capacity: Capacity,
    chunk: usize,
    buffers: Buffers,
    scratch: usize,
    /// With every expert.
    weights: usize,
}

impl<'a> Sizes<'a> {
    /// With the largest chunk that is worth its memory.
    pub fn new(schedule: &'a Schedule, capacity: Capacity, most_rows: usize) -> Result<Self> {
        let context = capacity.context.unwrap_or(schedule.graph.context);
        let mut chunk = context.min(most_rows).next_multiple_of(PAGE);
        if schedule.graph.lends_a_ring() {
            chunk = chunk.min(WINDOWED_ROWS);
        }
        // An encoder's chunk holds a whole input, and is usually filled by several.
        if schedule.graph.is_encoder() {
            chunk = (context.min(BUCKETS[1]).next_multiple_of(PAGE)).max(most_rows);
        }
        let weights = Placement::new(schedule, &Split::default(), 0).bytes;
        // A wide step's memory is no reason for a smaller chunk.
        let narrow = Capacity {
            sequences: 1,
            ..capacity
        };
        let mut sizes = Self::with_chunk(schedule, narrow, weights, chunk)?;
        let allowed = FREE_WORKING_BYTES.max(weights / WORKING_SHARE);
        sizes.shrink_while(|it| it.buffers.bytes + it.scratch > allowed)?;
        Self::with_chunk(schedule, capacity, weights, sizes.chunk)
    }

    pub fn chunk(&self) -> usize {
        self.chunk
    }

    fn shrink_while(&mut self, too_large: impl Fn(&Self) -> bool) -> Result<()> {
        while self.chunk > PAGE && too_large(self) {
            let chunk = self.chunk.next_power_of_two() / 2;
            *self = Self::with_chunk(self.schedule, self.capacity, self.weights, chunk)?;
        }
        Ok(())
    }

    fn with_chunk(
        schedule: &'a Schedule,
        capacity: Capacity,
        weights: usize,
        chunk: usize,
    ) -> Result<Self> {
        Ok(Self {
            schedule,
            capacity,
            chunk,
            buffers: Buffers::new(schedule, chunk.max(capacity.width()), capacity.width()),
            scratch: prefill_scratch_bytes(schedule, chunk)?,
            weights,
        })
    }

    /// With the fewest pages.
    pub fn footprint(&self, context: usize) -> Footprint {
        self.footprint_of(room(self.capacity, context))
    }

    fn footprint_of(&self, room: Room) -> Footprint {
        let bytes = |is_kv: bool| {
            let states = self.schedule.graph.states.iter();
            let states = states.filter(|it| it.heads().is_some() == is_kv);
            states
                .map(|it| it.device_bytes(&room))
                .fold(0, usize::saturating_add)
        };
        let (graph, capacity) = (&self.schedule.graph, self.capacity);
        let vocabulary = graph.vocabulary();
        let draws = [
            Adjust { vocabulary }.scratch(),
            Logprobs { vocabulary }.scratch(),
        ];
        let scratch = (draws.iter()).map(|it| it.of(drawing_rows(self.schedule, capacity)));
        Footprint {
            weights: self.weights,
            working: self.buffers.bytes
                + scratch.fold(self.scratch, usize::max)
                + row_bytes(capacity, room.context)
                + capacity.width().saturating_sub(RESERVED_ROWS)
                    * RESERVED_ROW_BYTES
                    * usize::from(capacity.pool.is_some())
                + change_bytes(self.schedule, capacity)
                + aside_bytes(self.schedule, capacity)
                + drawn_bytes(capacity),
            kv: bytes(true),
            state: bytes(false),
        }
    }

    /// Takes from a pool the sequences whose slots and rows would need more than their share of `room`.
    fn narrow(&mut self, room: usize) -> Result<()> {
        let context = self.capacity.context.unwrap_or(self.schedule.graph.context);
        let unpaged = |mut capacity: Capacity| -> Result<usize> {
            // Drafts that nobody asked for take their memory from the pages.
            if capacity.draft == Draft::Auto {
                capacity.draft = Draft::None;
            }
            let sizes = Self::with_chunk(self.schedule, capacity, self.weights, self.chunk)?;
            let pages = 0;
            Ok(sizes
                .footprint_of(Room {
                    pages,
                    ..self::room(capacity, context)
                })
                .total())
        };
        if self.capacity.pool.is_some() {
            let alone = unpaged(Capacity {
                sequences: 1,
                captures: 0,
                ..self.capacity
            })?;
            let has_experts = Split::new(self.schedule).host_bytes() > 0;
            let spare = room
                .checked_sub(alone)
                .or(has_experts.then_some(room / SPLIT_SHARE));
            let allowed = alone + spare.unwrap_or(0) / SEQUENCES_SHARE;
            let capacity = self.capacity.narrowed(|it| Ok(unpaged(it)? <= allowed))?;
            *self = Self::with_chunk(self.schedule, capacity, self.weights, self.chunk)?;
        }
        Ok(())
    }

    /// The context that was asked for, or the longest that fits, and the experts that stay on the
    /// card. Chunks shrink to make room, and a pool takes what is left.
    pub fn fit(mut self, device: &Budget) -> Result<Plan> {
        let free = device.free_bytes;
        let room = free.saturating_sub(RESERVED_BYTES);
        self.narrow(room)?;
        let (asked, trained) = (self.capacity.context, self.schedule.graph.context);
        let least = least_context(&self.schedule.graph, self.capacity);
        let smallest = Self::with_chunk(self.schedule, self.capacity, self.weights, PAGE)?;
        let mut split = Split::new(self.schedule);
        if smallest.footprint(least).total() <= room || device.pinnable_bytes == 0 {
            split = Split::default();
        }
        let experts = split.host_bytes();

        let mut wanted = asked.unwrap_or(trained.min(USEFUL_CONTEXT));
        if experts > 0 {
            let share = room / SPLIT_SHARE;
            let modest = self
                .schedule
                .graph
                .longest_context(|it| self.footprint(it).kv <= share);
            wanted = wanted.min(modest).max(least);
            self.shrink_while(|it| it.buffers.bytes + it.scratch > share)?;
        }
        // Below the first bucket, a chunk gives back little memory and costs much speed.
        let needed = |it: &Self| if it.chunk > BUCKETS[0] { wanted } else { least };
        self.shrink_while(|it| it.footprint(needed(it)).total() - experts > room)?;
        let on_card = |context| self.footprint(context).total() - experts;
        let most = self
            .schedule
            .graph
            .longest_context(|it| on_card(it) <= room);
        let others = match self.capacity.pool {
            _ if device.is_integrated => free / INTEGRATED_OTHERS_SHARE,
            Some(_) => free / OTHERS_SHARE,
            None => 0,
        };
        let others = others.min(room.saturating_sub(on_card(wanted)) / 2);
        let modest = (self.schedule.graph).longest_context(|it| on_card(it) <= room - others);
        let longest = if experts > 0 {
            most.min(wanted)
        } else {
            modest
        };
        let context = asked.unwrap_or(longest.max(trained.min(PAGE)));

        let name = &device.name;
        let Some(spare) = room.checked_sub(on_card(context)) else {
            let needed = self.footprint(context);
            let remedy = match most {
                0 => "use a smaller quantization, or --device cpu".to_owned(),
                _ => format!("--ctx {most} would fit"),
            };
            let even = match experts {
                0 => String::new(),
                _ => format!(
                    ", even with its {} of experts in host memory",
                    gigabytes(experts)
                ),
            };
            return Err(Error::NoRoom(format!(
                "the model does not fit on {name}{even}: it needs {} for weights and working \
                 memory and {} for a context of {context}, and {} are free; {remedy}",
                gigabytes(
                    needed.weights - experts + needed.working + needed.state + RESERVED_BYTES
                ),
                gigabytes(needed.kv),
                gigabytes(free),
            )));
        };
        split.fill(spare);
        if split.host_bytes() > device.pinnable_bytes {
            return Err(Error::Device(format!(
                "the model does not fit: {} of experts are too many for {name}, and the host has \
                 {} free; use a smaller quantization, or --device cpu",
                gigabytes(split.host_bytes()),
                gigabytes(device.pinnable_bytes),
            )));
        }
        let least = self::room(self.capacity, context);
        let spare = if experts > 0 {
            0
        } else {
            spare.saturating_sub(others)
        };
        let page_bytes = self.schedule.graph.page_bytes(&least);
        let mut room = self.capacity.grown(least, spare, page_bytes);
        let paged = self
            .schedule
            .graph
            .states
            .iter()
            .filter(|it| !it.is_by_slot());
        let largest = paged.map(|it| it.share_bytes(&least)).max().unwrap_or(1);
        room.pages = room
            .pages
            .min(device.operand_bytes / largest)
            .max(least.pages);
        Ok(self.into_plan(room, split))
    }

    fn into_plan(self, room: Room, split: Split) -> Plan {
        Plan {
            capacity: self.capacity,
            room,
            split,
            footprint: self.footprint_of(room),
            chunk: self.chunk,
            buffers: Rc::new(self.buffers),
            scratch: self.scratch,
        }
    }
}

fn gigabytes(bytes: usize) -> String {
    format!("{:.2} GB", bytes as f64 / 1e9)
}
