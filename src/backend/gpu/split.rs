//! How many of each layer's experts stay on the card, when not all fit.

use std::rc::Rc;

use crate::codegen::Layout;
use crate::compile::Schedule;
use crate::device::{Address, Buffer, Device};
use crate::error::{Error, Result};
use crate::ir::{Matrix, Value};
use crate::ops::product::Routing;

/// Windows and WSL may refuse one large run of pinned memory, where they give the same in pieces.
/// Tests have tiny experts.
const PIECE_BYTES: usize = if cfg!(test) { 100 << 10 } else { 256 << 20 };

/// The trunk's layers of experts. A draft block's always stay on the card.
#[derive(Clone, Default)]
pub struct Split {
    pub layers: Vec<Share>,
}

#[derive(Clone)]
pub struct Share {
    pub logits: Value,
    pub routing: Routing,
    pub on_card: usize,
    /// Of one expert: its gate, up and down.
    pub expert_bytes: usize,
    /// Each holds whole experts. Empty until [`Split::pin`].
    pieces: Rc<Vec<Buffer>>,
}

impl Share {
    fn in_a_piece(&self) -> usize {
        (PIECE_BYTES / self.expert_bytes).max(1)
    }

    /// Where each of the experts in host memory starts.
    pub fn host_places(&self) -> impl Iterator<Item = Address> {
        let places =
            |it: &Buffer| (it.address..it.address + it.bytes as u64).step_by(self.expert_bytes);
        self.pieces.iter().flat_map(places)
    }
}

impl Split {
    /// With every expert in host memory.
    pub fn new(schedule: &Schedule) -> Self {
        let mut split = Self::default();
        for routed in schedule.experts() {
            let expert_bytes = device_bytes(&routed.first);
            match split.layer_of(routed.logits) {
                Some(layer) => split.layers[layer].expert_bytes += expert_bytes,
                None => split.layers.push(Share {
                    logits: routed.logits,
                    routing: routed.routing,
                    on_card: 0,
                    expert_bytes,
                    pieces: Rc::default(),
                }),
            }
        }
        split
    }

    /// Brings experts to the card, one from each layer in turn, while `room` bytes hold them.
    pub fn fill(&mut self, mut room: usize) {
        let most = self.layers.iter().map(|it| it.routing.experts).max();
        for _ in 0..most.unwrap_or(0) {
            for layer in &mut self.layers {
                if layer.on_card < layer.routing.experts && layer.expert_bytes <= room {
                    layer.on_card += 1;
                    room -= layer.expert_bytes;
                }
            }
        }
    }

    /// Takes the host memory. Only trying finds out how much a system lets a program pin.
    pub fn pin(&mut self, device: &dyn Device) -> Result<()> {
        let (all, mut pinned) = (self.host_bytes(), 0);
        for layer in &mut self.layers {
            let (experts, mut pieces) = (layer.routing.experts, Vec::new());
            for first in (layer.on_card..experts).step_by(layer.in_a_piece()) {
                let bytes = layer.in_a_piece().min(experts - first) * layer.expert_bytes;
                pieces.push(device.allocate_pinned(bytes).map_err(|error| {
                    Error::Device(format!(
                        "the model does not fit: {:.2} GB of experts need pinned host memory, and \
                         the system gave only {:.2} GB ({error}); Windows and WSL give only part \
                         of the RAM, so use a smaller quantization or --ctx, or --device cpu",
                        all as f64 / 1e9,
                        pinned as f64 / 1e9
                    ))
                })?);
                pinned += bytes;
            }
            layer.pieces = Rc::new(pieces);
        }
        Ok(())
    }

    pub fn host_bytes(&self) -> usize {
        let bytes = |it: &Share| (it.routing.experts - it.on_card) * it.expert_bytes;
        self.layers.iter().map(bytes).sum()
    }

    pub fn layer_of(&self, logits: Value) -> Option<usize> {
        (self.layers.iter()).position(|it| it.logits == logits)
    }

    pub fn describe(&self) -> String {
        let sum = |of: fn(&Share) -> usize| self.layers.iter().map(of).sum::<usize>();
        let (all, on_card) = (sum(|it| it.routing.experts), sum(|it| it.on_card));
        format!(
            "experts: {on_card} of {all} on the card ({:.2} GB), and {} in pinned host memory \
             ({:.2} GB); the most used move to the card",
            sum(|it| it.on_card * it.expert_bytes) as f64 / 1e9,
            all - on_card,
            self.host_bytes() as f64 / 1e9
        )
    }
}

pub fn device_bytes(matrix: &Matrix) -> usize {
    Layout::new(&matrix.tensor.format).matrix_bytes(matrix.n(), matrix.k())
}
