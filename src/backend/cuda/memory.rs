//! What the back end allocates, and the context for which that fits.

use super::program::{PREFILL_ROWS, delta_net_shape};
use super::values::Places;
use super::weights::Placement;
use crate::backend::fuse::{Step, Steps};
use crate::backend::{Capacity, PAGE};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernels::DeviceRow;
use crate::model::{DeltaNet, Plan};

/// Left free for modules, graphs, scratch and the upload's staging.
const RESERVED_BYTES: usize = 384 << 20;

/// Bytes on the device, for all sequences and captures together. The kernels' scratch adds a few megabytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    pub weights: usize,
    /// A batch's rows and activations.
    pub working: usize,
    pub kv: usize,
    /// Recurrent state, and the hidden rows that drafts start from.
    pub state: usize,
}

/// What a back end for `plan` would allocate, found without a card and without reading weights.
/// With no context given, it takes the model's own.
pub fn footprint(plan: &Plan, capacity: Capacity) -> Result<Footprint> {
    let steps = Steps::new(plan)?;
    let context = capacity.context.unwrap_or(plan.context);
    Ok(Sizes::new(plan, &steps, capacity).footprint(context))
}

impl Footprint {
    pub fn total(&self) -> usize {
        self.kv
            .saturating_add(self.weights + self.working + self.state)
    }
}

/// The most rows of a batch.
pub fn batch_rows(capacity: Capacity) -> usize {
    capacity.width().max(PREFILL_ROWS)
}

/// The rows of a batch, then their page tables.
pub fn row_bytes(capacity: Capacity, context: usize) -> usize {
    batch_rows(capacity) * size_of::<DeviceRow>() + 4 * capacity.width() * context.div_ceil(PAGE)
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
                Some(_) => capacity.slots() * attention.pages(context, batch_rows(capacity)),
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
    plan: &'a Plan,
    capacity: Capacity,
    pub places: Places,
    pub weights: usize,
    state: usize,
}

impl<'a> Sizes<'a> {
    pub fn new(plan: &'a Plan, steps: &Steps, capacity: Capacity) -> Self {
        Self {
            plan,
            capacity,
            places: Places::new(steps, batch_rows(capacity), capacity.width()),
            weights: Placement::new(steps, 0, 0).bytes,
            state: steps
                .all
                .iter()
                .filter(|step| !matches!(step, Step::Attention { .. }))
                .map(|step| kept_bytes(step, capacity, 0))
                .sum::<usize>()
                + capacity.slots() * plan.remembered_bytes(),
        }
    }

    fn footprint(&self, context: usize) -> Footprint {
        let (capacity, rows) = (self.capacity, batch_rows(self.capacity));
        let own = self.plan.kv_bytes(capacity.kv, context, rows);
        let captured = self.plan.captured_kv_bytes(capacity.kv, context, rows);
        Footprint {
            weights: self.weights,
            working: self.places.bytes + row_bytes(capacity, context),
            kv: (own.saturating_mul(capacity.sequences))
                .saturating_add(captured.saturating_mul(capacity.captures)),
            state: self.state,
        }
    }

    /// The context that was asked for, or the longest that fits.
    pub fn fit_context(&self, device: &dyn Device) -> Result<usize> {
        let free = device.free_bytes()?;
        let fits = |context| self.footprint(context).total() <= free.saturating_sub(RESERVED_BYTES);
        let most = self.plan.longest_context(fits);
        let context = (self.capacity.context).unwrap_or(most.max(self.plan.context.min(PAGE)));
        if fits(context) {
            return Ok(context);
        }
        let gigabytes = |bytes: usize| format!("{:.2} GB", bytes as f64 / 1e9);
        let remedy = match most {
            0 => "use a smaller quantization, or --device cpu".to_owned(),
            _ => format!("--ctx {most} would fit"),
        };
        let needed = self.footprint(context);
        Err(Error::Device(format!(
            "the model does not fit on {}: it needs {} for weights and working memory and {} for a \
             context of {context}, and {} are free; {remedy}",
            device.info().name,
            gigabytes(needed.weights + needed.working + needed.state + RESERVED_BYTES),
            gigabytes(needed.kv),
            gigabytes(free),
        )))
    }
}
