//! What the back end allocates, and the context for which that fits.

use std::fmt;

use super::program::{BUCKETS, prefill_scratch_bytes};
use super::split::Split;
use super::weights::Placement;
use crate::backend::{Capacity, PAGE};
use crate::compile::{Buffers, Schedule, fuse};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::ir::{DeviceRow, Room};
use crate::ops::Graph;

/// Left free for modules, graphs, decode's scratch memory and the upload's staging.
pub const RESERVED_BYTES: usize = 384 << 20;

/// A chunk of a prompt may take this much working memory, or this share of the weights' size.
const FREE_WORKING_BYTES: usize = 256 << 20;
const WORKING_SHARE: usize = 6;

/// Where no context is asked for, chunks shrink before the context falls below this.
const USEFUL_CONTEXT: usize = 16384;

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

pub fn room(capacity: Capacity, context: usize) -> Room {
    capacity.room(context, capacity.width().max(WINDOWED_ROWS))
}

/// The rows of a batch, then their page tables.
pub fn row_bytes(capacity: Capacity, context: usize) -> usize {
    capacity.width().max(BUCKETS[1]) * size_of::<DeviceRow>()
        + 4 * capacity.width() * context.div_ceil(PAGE)
}

/// The sizes that do not depend on the context.
pub struct Sizes<'a> {
    schedule: &'a Schedule,
    capacity: Capacity,
    /// The most rows of a prompt in one run.
    pub chunk: usize,
    pub buffers: Buffers,
    pub scratch: usize,
    /// With every expert.
    weights: usize,
}

impl<'a> Sizes<'a> {
    /// With the largest chunk that is worth its memory.
    pub fn new(schedule: &'a Schedule, capacity: Capacity, most_rows: usize) -> Result<Self> {
        let context = capacity.context.unwrap_or(schedule.graph.context);
        let chunk = context.min(most_rows).next_multiple_of(PAGE);
        let weights = Placement::new(schedule, &Split::default(), [0; 2], 0).bytes;
        let mut sizes = Self::with_chunk(schedule, capacity, weights, chunk)?;
        let allowed = FREE_WORKING_BYTES.max(weights / WORKING_SHARE);
        sizes.shrink_while(|it| it.buffers.bytes + it.scratch > allowed)?;
        Ok(sizes)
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

    pub fn footprint(&self, context: usize) -> Footprint {
        let room = room(self.capacity, context);
        let bytes = |is_kv: bool| {
            let states = self.schedule.graph.states.iter();
            let states = states.filter(|it| it.heads().is_some() == is_kv);
            states
                .map(|it| it.device_bytes(&room))
                .fold(0, usize::saturating_add)
        };
        Footprint {
            weights: self.weights,
            working: self.buffers.bytes + self.scratch + row_bytes(self.capacity, context),
            kv: bytes(true),
            state: bytes(false),
        }
    }

    /// The context that was asked for, or the longest that fits, and the experts that stay on the
    /// card. Chunks shrink to make room.
    pub fn fit(&mut self, device: &dyn Device) -> Result<(usize, Split)> {
        let free = device.free_bytes()?;
        let room = free.saturating_sub(RESERVED_BYTES);
        let (asked, trained) = (self.capacity.context, self.schedule.graph.context);
        let least = asked.unwrap_or(trained.min(LEAST_CONTEXT));
        let smallest = Self::with_chunk(self.schedule, self.capacity, self.weights, PAGE)?;
        let mut split = Split::new(self.schedule);
        if smallest.footprint(least).total() <= room || device.pinnable_bytes() == 0 {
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
        let longest = if experts > 0 { most.min(wanted) } else { most };
        let context = asked.unwrap_or(longest.max(trained.min(PAGE)));

        let name = &device.info().name;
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
            return Err(Error::Device(format!(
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
        if split.host_bytes() > device.pinnable_bytes() {
            return Err(Error::Device(format!(
                "the model does not fit: {} of experts are too many for {name}, and the host has \
                 {} free; use a smaller quantization, or --device cpu",
                gigabytes(split.host_bytes()),
                gigabytes(device.pinnable_bytes()),
            )));
        }
        Ok((context, split))
    }
}

fn gigabytes(bytes: usize) -> String {
    format!("{:.2} GB", bytes as f64 / 1e9)
}
