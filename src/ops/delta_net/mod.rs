//! Gated DeltaNet. Each value head keeps a square matrix S, which is 0 before position 0.
//!
//! ```text
//! q | k | v = silu(convolution of the last `taps` rows of u), with q and k scaled to length 1
//! S = exp(decay_rate * softplus(alpha + alpha_bias)) * S
//! S = S + k * (sigmoid(beta) * (v - S'k))'
//! out = norm(S'q / sqrt(head_size)) * silu(z)
//! ```

mod cpu;
mod kernels;

use std::sync::Arc;

use serde::Serialize;

use super::{Batch, Call, Constants, Function, Kind, Op, Outcome, Port, Ports, Target, Term};
use crate::error::Result;
use crate::ir::{MOST_DRAFTS, Norm, Recurrent, State};
use crate::state_digest::StatePart;
use crate::tune::Problem;
pub use kernels::DeltaNetProblem;

pub const KIND: Kind = Kind {
    functions: &[Function {
        name: "delta_net",
        parameters: &[
            "u",
            "z",
            "beta",
            "alpha",
            "key_heads",
            "head_size",
            "convolution",
            "decay_rates",
            "alpha_bias",
            "norm",
            "epsilon",
            "grouped",
            "gate",
        ],
        build,
    }],
    fusions: &[],
};

#[derive(Clone)]
pub struct DeltaNet {
    pub shape: DeltaNetShape,
    /// `[channel][tap]`, with the oldest row's tap first.
    pub convolution: Arc<[f32]>,
    /// For each value head; negative.
    pub decay_rates: Arc<[f32]>,
    pub alpha_bias: Arc<[f32]>,
    /// Over each head. Its epsilon is also added to the squared lengths of q and k.
    pub norm: Norm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct DeltaNetShape {
    /// Divides `value_heads`.
    pub key_heads: usize,
    pub value_heads: usize,
    pub head_size: usize,
    /// Value heads that share a key head are neighbours. Otherwise they lie `key_heads` apart.
    pub grouped: bool,
    pub taps: usize,
    /// The result is multiplied by the sigmoid of z, and not by its SiLU.
    pub sigmoid_gate: bool,
}

/// Updates that a wide step may leave beside the matrix, so as to write that only at every fourth.
const MOST_PENDING: usize = 3;

impl DeltaNetShape {
    /// The width of u.
    pub fn channels(&self) -> usize {
        (2 * self.key_heads + self.value_heads) * self.head_size
    }

    fn key_head(&self, value_head: usize) -> usize {
        if self.grouped {
            value_head / (self.value_heads / self.key_heads)
        } else {
            value_head % self.key_heads
        }
    }

    fn matrix_bytes(&self) -> usize {
        4 * self.head_size * self.head_size
    }

    /// `sizeof(State)`: one value head of one sequence, with its own copy of the convolution's inputs.
    fn head_bytes(&self) -> usize {
        self.matrix_bytes() + 16 * self.head_size * (self.taps - 1) + self.pending_bytes()
    }

    /// `sizeof(Pending)`: a key, a delta and a decay for each update, and their number.
    fn pending_bytes(&self) -> usize {
        MOST_PENDING * (8 * self.head_size + 4) + 4
    }

    /// `sizeof(Stash)`: what the drafts of one sequence do to one value head.
    fn stash_bytes(&self) -> usize {
        MOST_DRAFTS * 36 * self.head_size
    }
}

fn build(call: &mut Call) -> Outcome<Term> {
    let inputs = ["u", "z", "beta", "alpha"].map(|name| call.value(name));
    let inputs: Vec<_> = inputs.into_iter().collect::<Outcome<_>>()?;
    let mut shape = DeltaNetShape {
        key_heads: call.get("key_heads")?,
        value_heads: call.builder.width(inputs[2]),
        head_size: call.get("head_size")?,
        grouped: call.optional("grouped")?.unwrap_or(false),
        taps: 1,
        sigmoid_gate: call.choice("gate", &[("silu", false), ("sigmoid", true)])?,
    };
    let (heads, channels) = (shape.value_heads, shape.channels());
    if !heads.is_multiple_of(shape.key_heads) {
        return Err(call.fault("key_heads", &format!("must divide the {heads} value heads")));
    }
    let convolution: Arc<[f32]> = call.get("convolution")?;
    if convolution.is_empty() || !convolution.len().is_multiple_of(channels) {
        let what = format!("must have as many taps for each of {channels} channels");
        return Err(call.fault("convolution", &what));
    }
    shape.taps = convolution.len() / channels;
    let net = DeltaNet {
        shape,
        convolution,
        decay_rates: call.vector("decay_rates", heads)?,
        alpha_bias: call.vector("alpha_bias", heads)?,
        norm: call.norm("norm", shape.head_size)?,
    };
    call.emit(net, inputs)
}

impl Op for DeltaNet {
    fn ports(&self) -> Ports {
        let (heads, width) = (
            self.shape.value_heads,
            self.shape.value_heads * self.shape.head_size,
        );
        Ports {
            inputs: vec![
                Port::new("u", self.shape.channels()),
                Port::new("z", width),
                Port::new("beta", heads),
                Port::new("alpha", heads),
            ],
            outputs: vec![Port::new("out", width)],
        }
    }

    fn state(&self) -> Option<State> {
        let shape = &self.shape;
        let window = 4 * (shape.taps - 1) * shape.channels();
        let head = |index: usize| {
            let (start, end) = (index * shape.head_bytes(), (index + 1) * shape.head_bytes());
            let middle = start + shape.matrix_bytes();
            [
                (StatePart::Convolution, middle..end),
                (StatePart::Recurrent, start..middle),
            ]
        };
        Some(State::Recurrent(Recurrent {
            on_cpu: vec![
                (StatePart::Convolution, 0..window),
                (
                    StatePart::Recurrent,
                    window..window + shape.value_heads * shape.matrix_bytes(),
                ),
            ],
            on_device: (0..shape.value_heads).flat_map(head).collect(),
            stash_bytes: shape.value_heads * shape.stash_bytes(),
            shared: false,
        }))
    }

    fn constants(&self) -> Constants {
        (Constants::default().vector("convolution", &self.convolution))
            .vector("decay_rates", &self.decay_rates)
            .vector("alpha_bias", &self.alpha_bias)
            .norm("", &self.norm)
    }

    fn run(&self, batch: Batch, inputs: &[&[f32]]) -> Vec<Vec<f32>> {
        vec![cpu::advance(self, batch, inputs)]
    }

    fn problem(&self, target: &Target) -> Result<Box<dyn Problem>> {
        Ok(Box::new(DeltaNetProblem {
            shape: self.shape,
            sequences: target.rough_step(),
        }))
    }
}
