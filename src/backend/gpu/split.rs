//! How many of each layer's experts stay on the card, when not all fit.

use super::weights::device_bytes;
use crate::compile::Schedule;
use crate::ir::Value;
use crate::ops::product::Routing;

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
