//! A model as a list of plain operations. Back ends see nothing else of it.

use std::sync::Arc;

use crate::checkpoint::Tensor;

/// A row of `f32` for each row of a batch, written by exactly one operation. It indexes
/// [`Graph::widths`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub usize);

pub struct Graph {
    /// The length of each value.
    pub widths: Vec<usize>,
    /// From tokens to the last hidden state.
    pub trunk: Vec<Op>,
    /// From the last hidden state to `logits`; run only for rows whose output is wanted.
    pub head: Vec<Op>,
    pub logits: Value,
    /// The longest context that the model was trained for.
    pub context: usize,
    /// Empty unless drafts were asked for.
    pub drafter: Drafter,
}

/// The blocks that draft further tokens (MTP). At each position a block takes that token and the
/// hidden row of the position before, and predicts the next token. They never affect `logits`.
#[derive(Default)]
pub struct Drafter {
    pub blocks: Vec<DraftBlock>,
    /// Remembers the trunk's hidden rows, after every block's `fill`.
    pub remember: Vec<Op>,
}

pub struct DraftBlock {
    /// Up to its attention. This follows the trunk for every row, to fill the block's KV cache, and
    /// runs in each draft step up to the block's own.
    pub fill: Vec<Op>,
    /// Runs in the block's own draft step, and remembers the hidden row for the next.
    pub rest: Vec<Op>,
    pub logits: Value,
}

impl Graph {
    pub fn vocabulary(&self) -> usize {
        self.widths[self.logits.0]
    }

    /// Every operation, each after those whose values it reads.
    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        let drafting = self.drafter.blocks.iter().flat_map(|block| &block.rest);
        self.every_row().chain(&self.head).chain(drafting)
    }

    /// What runs for every row: the trunk, and all that keeps the draft blocks up to date.
    pub fn every_row(&self) -> impl Iterator<Item = &Op> {
        let fills = self.drafter.blocks.iter().flat_map(|block| &block.fill);
        self.trunk.iter().chain(fills).chain(&self.drafter.remember)
    }
}

#[derive(Clone)]
pub enum Op {
    /// The row of `table` for each token.
    Embed { table: Matrix, out: Value },
    RmsNorm {
        input: Value,
        norm: Norm,
        out: Value,
    },
    MatMul {
        input: Value,
        matrix: Matrix,
        bias: Option<Arc<[f32]>>,
        out: Value,
    },
    /// Appends to this operation's own KV cache, and attends over it.
    Attention {
        query: Value,
        key: Value,
        value: Value,
        gate: Option<Gate>,
        attention: Attention,
        out: Value,
    },
    /// Advances this operation's own recurrent state, and reads it.
    DeltaNet {
        /// u, z, beta and alpha, as [`DeltaNet`] names them.
        inputs: [Value; 4],
        net: DeltaNet,
        out: Value,
    },
    /// `silu(gate) * up`, or with a clamp c, `min(silu(gate), c) * clamp(up, -c, c)`.
    SwiGlu {
        gate: Value,
        up: Value,
        clamp: Option<f32>,
        out: Value,
    },
    /// For each expert that `routing` chooses, in slot order: the SwiGLU of its two products.
    ExpertGateUp {
        input: Value,
        routing: Routing,
        gate: Experts,
        up: Experts,
        clamp: Option<f32>,
        out: Value,
    },
    /// Each slot's part of `input` through its expert, summed in slot order with the routing weights.
    ExpertDown {
        input: Value,
        routing: Routing,
        down: Experts,
        out: Value,
    },
    /// Without a `join`, each slot remembers its last hidden rows, and `out` is empty.
    Handover {
        handover: Handover,
        join: Option<Join>,
        out: Value,
    },
    /// `base + scale * sigmoid(gate) * delta`, where `gate` has a width of 1.
    Add {
        base: Value,
        delta: Value,
        scale: f32,
        gate: Option<Value>,
        out: Value,
    },
}

impl Op {
    pub fn inputs(&self) -> Vec<Value> {
        match *self {
            Self::Embed { .. } => vec![],
            Self::RmsNorm { input, .. } | Self::MatMul { input, .. } => vec![input],
            Self::Attention {
                query,
                key,
                value,
                gate,
                ..
            } => [query, key, value]
                .into_iter()
                .chain(gate.and_then(Gate::value))
                .collect(),
            Self::DeltaNet { inputs, .. } => inputs.to_vec(),
            Self::Handover {
                ref handover,
                ref join,
                ..
            } => handover.inputs(join.as_ref()),
            Self::SwiGlu { gate, up, .. } => vec![gate, up],
            Self::ExpertGateUp {
                input, ref routing, ..
            }
            | Self::ExpertDown {
                input, ref routing, ..
            } => {
                vec![input, routing.logits]
            }
            Self::Add {
                base, delta, gate, ..
            } => [base, delta].into_iter().chain(gate).collect(),
        }
    }

    pub fn output(&self) -> Value {
        match *self {
            Self::Embed { out, .. }
            | Self::RmsNorm { out, .. }
            | Self::MatMul { out, .. }
            | Self::Attention { out, .. }
            | Self::DeltaNet { out, .. }
            | Self::SwiGlu { out, .. }
            | Self::ExpertGateUp { out, .. }
            | Self::ExpertDown { out, .. }
            | Self::Handover { out, .. }
            | Self::Add { out, .. } => out,
        }
    }
}

/// The hidden rows that a draft block starts from.
#[derive(Clone)]
pub struct Handover {
    pub hidden: Value,
    /// Applied before a row is remembered or joined.
    pub norm: Option<Norm>,
}

/// A row's embedding and then the hidden row of the position before, each through its norm. That
/// row is in the batch or else remembered, and is 0 before position 0.
#[derive(Clone)]
pub struct Join {
    pub embedded: Value,
    pub norms: [Norm; 2],
}

impl Handover {
    pub fn inputs(&self, join: Option<&Join>) -> Vec<Value> {
        let embedded = join.map(|join| join.embedded);
        [self.hidden].into_iter().chain(embedded).collect()
    }
}

/// `n` rows of `k` weights, with `k` a multiple of 32.
#[derive(Clone)]
pub struct Matrix {
    /// Its dims are `[k, n]`. Matrices with the same tensor name are the same weights.
    pub tensor: Tensor,
    /// Multiplies the finished sum, before any bias: side scales, embedding and logit scales.
    pub scale: f32,
}

impl Matrix {
    pub fn n(&self) -> usize {
        self.tensor.dims[1]
    }

    pub fn k(&self) -> usize {
        self.tensor.dims[0]
    }
}

/// One matrix for each expert, all of one shape and format.
#[derive(Clone)]
pub struct Experts(pub Arc<[Matrix]>);

/// `weight * x / sqrt(mean(x^2) + epsilon)`.
#[derive(Clone)]
pub struct Norm {
    pub weight: Arc<[f32]>,
    pub epsilon: f32,
}

/// The `used` experts with the largest score plus bias fill the slots, largest first. Without a
/// bias they are ranked by logit, which rounds less. Of equal ones the lower id comes first, and a
/// NaN logit counts as the least. An expert's weight is its score, without the bias.
#[derive(Clone, Debug, PartialEq)]
pub struct Routing {
    pub logits: Value,
    pub used: usize,
    pub scoring: Scoring,
    pub bias: Option<Arc<[f32]>>,
    /// Divides the weights by their sum, or by [`Self::LEAST_SUM`] if that is larger.
    pub normalise: bool,
    /// Multiplies the weights, last.
    pub scale: f32,
}

impl Routing {
    pub const LEAST_SUM: f32 = 1.0 / 16384.0;
}

/// How a router's logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scoring {
    /// Over all experts.
    Softmax,
    Sigmoid,
}

#[derive(Clone)]
pub struct Attention {
    pub heads: usize,
    /// Divides `heads`.
    pub kv_heads: usize,
    pub head_size: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// Applied to each head of the query and of the key, before `rope`.
    pub head_norms: Option<[Norm; 2]>,
    pub rope: Rope,
    /// How many positions a row sees, its own included. Without one it sees all.
    pub window: Option<usize>,
}

/// Its sigmoid multiplies the result of attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    /// Each head of the query is followed by as many gates, one for each value.
    InQuery,
    /// One gate for each head.
    PerHead(Value),
}

impl Gate {
    pub fn value(self) -> Option<Value> {
        match self {
            Self::InQuery => None,
            Self::PerHead(value) => Some(value),
        }
    }
}

/// Gated DeltaNet. Each value head keeps a square matrix S, which is 0 before position 0.
///
/// ```text
/// q | k | v = silu(convolution of the last `taps` rows of u), with q and k scaled to length 1
/// S = exp(decay_rate * softplus(alpha + alpha_bias)) * S
/// S = S + k * (sigmoid(beta) * (v - S'k))'
/// out = norm(S'q / sqrt(head_size)) * silu(z)
/// ```
#[derive(Clone)]
pub struct DeltaNet {
    /// Divides `value_heads`.
    pub key_heads: usize,
    pub value_heads: usize,
    pub head_size: usize,
    /// Value heads that share a key head are neighbours. Otherwise they lie `key_heads` apart.
    pub grouped: bool,
    pub taps: usize,
    /// `[channel][tap]`, with the oldest row's tap first.
    pub convolution: Arc<[f32]>,
    /// For each value head; negative.
    pub decay_rates: Arc<[f32]>,
    pub alpha_bias: Arc<[f32]>,
    /// Over each head. Its epsilon is also added to the squared lengths of q and k.
    pub norm: Norm,
}

impl DeltaNet {
    /// The width of u.
    pub fn channels(&self) -> usize {
        (2 * self.key_heads + self.value_heads) * self.head_size
    }

    pub fn key_head(&self, value_head: usize) -> usize {
        if self.grouped {
            value_head / (self.value_heads / self.key_heads)
        } else {
            value_head % self.key_heads
        }
    }
}

#[derive(Clone)]
pub struct Rope {
    pub style: RopeStyle,
    /// Radians for each position, for each rotated pair. Values beyond the pairs stay as they are.
    pub frequencies: Arc<[f64]>,
    /// Multiplies the rotated values.
    pub magnitude: f32,
    /// LongRoPE: contexts beyond this length take these frequencies, at every position.
    pub beyond: Option<(usize, Arc<[f64]>)>,
}

impl Rope {
    pub fn frequencies_for(&self, context: usize) -> &Arc<[f64]> {
        match &self.beyond {
            Some((length, frequencies)) if context > *length => frequencies,
            _ => &self.frequencies,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RopeStyle {
    /// Pair i is values 2i and 2i + 1.
    Adjacent,
    /// Pair i is values i and i + pairs.
    Halves,
}
