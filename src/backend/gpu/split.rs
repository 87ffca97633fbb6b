//! How many of each layer's experts stay on the card, when not all fit.

use super::weights::device_bytes;
use crate::backend::fuse::{Operand, Step, Steps};
use crate::model::Routing;

/// The trunk's layers of experts. A draft block's always stay on the card.
#[derive(Clone, Default)]
pub struct Split {
    pub layers: Vec<Share>,
}

#[derive(Clone)]
pub struct Share {
    pub routing: Routing,
    pub experts: usize,
    pub on_card: usize,
    /// Of one expert: its gate, up and down.
    pub expert_bytes: usize,
}

impl Split {
    /// With every expert in host memory.
    pub fn new(steps: &Steps) -> Self {
        let mut layers: Vec<Share> = Vec::new();
        for step in &steps.all[..steps.head] {
            let Step::Product(fused) = step else { continue };
            for operand in &fused.operands {
                let (Operand::Experts(experts), Some(routing)) = (operand, &fused.routing) else {
                    continue;
                };
                let expert_bytes = device_bytes(&experts.0[0]);
                match layers
                    .last_mut()
                    .filter(|it| it.routing.logits == routing.logits)
                {
                    Some(layer) => layer.expert_bytes += expert_bytes,
                    None => layers.push(Share {
                        routing: routing.clone(),
                        experts: experts.0.len(),
                        on_card: 0,
                        expert_bytes,
                    }),
                }
            }
        }
        Self { layers }
    }

    /// Brings experts to the card, one from each layer in turn, while `room` bytes hold them.
    pub fn fill(&mut self, mut room: usize) {
        let most = self.layers.iter().map(|it| it.experts).max();
        for _ in 0..most.unwrap_or(0) {
            for layer in &mut self.layers {
                if layer.on_card < layer.experts && layer.expert_bytes <= room {
                    layer.on_card += 1;
                    room -= layer.expert_bytes;
                }
            }
        }
    }

    pub fn host_bytes(&self) -> usize {
        let bytes = |it: &Share| (it.experts - it.on_card) * it.expert_bytes;
        self.layers.iter().map(bytes).sum()
    }

    pub fn layer_of(&self, routing: &Routing) -> Option<usize> {
        (self.layers.iter()).position(|it| it.routing.logits == routing.logits)
    }

    pub fn describe(&self) -> String {
        let sum = |of: fn(&Share) -> usize| self.layers.iter().map(of).sum::<usize>();
        let (all, on_card) = (sum(|it| it.experts), sum(|it| it.on_card));
        format!(
            "experts: {on_card} of {all} on the card ({:.2} GB), and {} in pinned host memory \
             ({:.2} GB); the most used move to the card",
            sum(|it| it.on_card * it.expert_bytes) as f64 / 1e9,
            all - on_card,
            self.host_bytes() as f64 / 1e9
        )
    }
}
