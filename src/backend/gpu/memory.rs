//! What the back end allocates, and the context for which that fits.

use std::fmt;

use super::program::{BUCKETS, delta_net_shape, prefill_scratch_bytes};
use super::split::Split;
use super::values::Places;
use super::weights::Placement;
use crate::backend::fuse::{Step, Steps};
use crate::backend::{Capacity, PAGE};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernels::DeviceRow;
use crate::model::{DeltaNet, Graph};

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
pub const WINDOWED_ROWS: usize = 8 * PAGE;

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

/// What a back end for `plan` would allocate, found without a card and without reading weights.
/// With no context given, it takes the model's own.
pub fn footprint(plan: &Graph, capacity: Capacity) -> Result<Footprint> {
    let steps = Steps::new(plan)?;
    let context = capacity.context.unwrap_or(plan.context);
    Ok(Sizes::new(plan, &steps, capacity, BUCKETS[1]).footprint(context))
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

/// The most rows that a windowed layer takes at once.
pub fn ring_rows(capacity: Capacity) -> usize {
    capacity.width().max(WINDOWED_ROWS)
}

/// The rows of a batch, then their page tables.
pub fn row_bytes(capacity: Capacity, context: usize) -> usize {
    capacity.width().max(BUCKETS[1]) * size_of::<DeviceRow>()
        + 4 * capacity.width() * context.div_ceil(PAGE)
}

/// One slot's recurrent state.
pub fn state_bytes(net: &DeltaNet) -> usize {
    net.value_heads * delta_net_shape(net).head_bytes()
}

/// A step's KV cache or recurrent state, for all sequences and captures.
pub fn kept_bytes(step: &Step, capacity: Capacity, context: usize) -> usize {
    match step {
        Step::Attention { attention, .. } => {
            let pages = match attention.window {
                Some(_) => capacity.slots() * attention.pages(context, ring_rows(capacity)),
                None => capacity.pages(context),
            };
            pages * PAGE * attention.position_bytes(capacity.kv)
        }
        Step::DeltaNet { net, .. } => {
            let stashes = capacity.sequences * usize::from(capacity.drafts() > 0);
            capacity.slots() * state_bytes(net)
                + stashes * net.value_heads * delta_net_shape(net).stash_bytes()
        }
        Step::Embed { .. } | Step::Product(_) | Step::Handover { .. } => 0,
    }
}

/// The sizes that do not depend on the context.
pub struct Sizes<'a> {
    plan: &'a Graph,
    capacity: Capacity,
    /// The most rows of a prompt in one run.
    pub chunk: usize,
    pub places: Places,
    scratch: usize,
    /// With every expert.
    weights: usize,
    state: usize,
}

impl<'a> Sizes<'a> {
    /// With the largest chunk that is worth its memory.
    pub fn new(plan: &'a Graph, steps: &Steps, capacity: Capacity, most_rows: usize) -> Self {
        let context = capacity.context.unwrap_or(plan.context);
        let chunk = context.min(most_rows).next_multiple_of(PAGE);
        let mut sizes = Self::with_chunk(plan, steps, capacity, chunk);
        let allowed = FREE_WORKING_BYTES.max(sizes.weights / WORKING_SHARE);
        sizes.shrink_while(steps, |it| it.places.bytes + it.scratch > allowed);
        sizes
    }

    fn shrink_while(&mut self, steps: &Steps, too_large: impl Fn(&Self) -> bool) {
        while self.chunk > PAGE && too_large(self) {
            let chunk = self.chunk.next_power_of_two() / 2;
            *self = Self::with_chunk(self.plan, steps, self.capacity, chunk);
        }
    }

    fn with_chunk(plan: &'a Graph, steps: &Steps, capacity: Capacity, chunk: usize) -> Self {
        Self {
            plan,
            capacity,
            chunk,
            places: Places::new(steps, chunk.max(capacity.width()), capacity.width()),
            scratch: prefill_scratch_bytes(steps, chunk),
            weights: Placement::new(steps, &Split::default(), [0; 2], 0).bytes,
            state: steps
                .all
                .iter()
                .filter(|step| !matches!(step, Step::Attention { .. }))
                .map(|step| kept_bytes(step, capacity, 0))
                .sum::<usize>()
                + capacity.slots() * plan.remembered_bytes(),
        }
    }

    pub fn footprint(&self, context: usize) -> Footprint {
        let (capacity, rows) = (self.capacity, ring_rows(self.capacity));
        let own = self.plan.kv_bytes(capacity.kv, context, rows);
        let captured = self.plan.captured_kv_bytes(capacity.kv, context, rows);
        Footprint {
            weights: self.weights,
            working: self.places.bytes + self.scratch + row_bytes(capacity, context),
            kv: (own.saturating_mul(capacity.sequences))
                .saturating_add(captured.saturating_mul(capacity.captures)),
            state: self.state,
        }
    }

    /// The context that was asked for, or the longest that fits, and the experts that stay on the
    /// card. Chunks shrink to make room.
    pub fn fit(&mut self, steps: &Steps, device: &dyn Device) -> Result<(usize, Split)> {
        let free = device.free_bytes()?;
        let room = free.saturating_sub(RESERVED_BYTES);
        let (asked, trained) = (self.capacity.context, self.plan.context);
        let least = asked.unwrap_or(trained.min(LEAST_CONTEXT));
        let smallest = Self::with_chunk(self.plan, steps, self.capacity, PAGE);
        let mut split = Split::new(steps);
        if smallest.footprint(least).total() <= room || device.pinnable_bytes() == 0 {
            split = Split::default();
        }
        let experts = split.host_bytes();

        let mut wanted = asked.unwrap_or(trained.min(USEFUL_CONTEXT));
        if experts > 0 {
            let share = room / SPLIT_SHARE;
            let modest = self
                .plan
                .longest_context(|it| self.footprint(it).kv <= share);
            wanted = wanted.min(modest).max(least);
            self.shrink_while(steps, |it| it.places.bytes + it.scratch > share);
        }
        // Below the first bucket, a chunk gives back little memory and costs much speed.
        let needed = |it: &Self| if it.chunk > BUCKETS[0] { wanted } else { least };
        self.shrink_while(steps, |it| {
            it.footprint(needed(it)).total() - experts > room
        });
        let on_card = |context| self.footprint(context).total() - experts;
        let most = self.plan.longest_context(|it| on_card(it) <= room);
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
