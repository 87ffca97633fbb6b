//! The blocks that architectures share. Each reads the residual stream and adds to it.
//!
//! Fusion recognises blocks by the order of their operations, so that order is fixed here.

mod drafts;
mod feed_forward;
mod mixers;

use std::sync::Arc;

use super::names::{self, Name};
use super::settings::Settings;
use super::weights::{Projection, Weights};
use super::{Drafter, Graph, Matrix, Norm, Op, Value};
use crate::error::Result;
pub use drafts::Handed;
pub use feed_forward::SharedExpert;
pub use mixers::{Heads, OutputGate};

pub struct Builder<'a, 'c> {
    /// Multiplies each block's result before it is added.
    pub residual_scale: f32,
    norm_offset: f32,
    settings: &'a Settings,
    weights: &'a mut Weights<'c>,
    embedding: Matrix,
    widths: Vec<usize>,
    ops: Vec<Op>,
    stream: Value,
}

impl<'a, 'c> Builder<'a, 'c> {
    pub fn new(settings: &'a Settings, weights: &'a mut Weights<'c>) -> Result<Self> {
        weights.number_drafts_from(settings.trunk().end);
        Ok(Self {
            residual_scale: 1.0,
            norm_offset: 0.0,
            settings,
            embedding: weights.table(&names::EMBEDDING.global(), settings.hidden)?,
            weights,
            widths: Vec::new(),
            ops: Vec::new(),
            stream: Value(0),
        })
    }

    /// Starts the residual stream.
    pub fn embed(&mut self, scale: f32) {
        let mut table = self.embedding.clone();
        table.scale *= scale;
        self.stream = self.push(table.k(), |out| Op::Embed { table, out });
    }

    /// For models that were trained with `1 + weight` in their norms. GGUF holds the sum.
    pub fn centre_norms(&mut self) {
        self.norm_offset = if self.settings.converted { 0.0 } else { 1.0 };
    }

    pub fn has(&self, name: &Name) -> bool {
        self.weights.has(name)
    }

    /// Adds the head.
    pub fn finish(&mut self, logit_scale: f32) -> Result<Graph> {
        let trunk = std::mem::take(&mut self.ops);
        let (norm, output) = (names::OUTPUT_NORM.global(), names::OUTPUT.global());
        Ok(Graph {
            logits: self.head(&norm, &output, logit_scale)?,
            widths: self.widths.clone(),
            trunk,
            head: std::mem::take(&mut self.ops),
            context: self.settings.context,
            drafter: Drafter::default(),
        })
    }

    fn head(&mut self, norm: &Name, output: &Name, logit_scale: f32) -> Result<Value> {
        let input = self.norm_stream(norm)?;
        let Projection { mut matrix, bias } =
            if self.settings.may_tie_head && !self.weights.has(output) {
                let matrix = self.embedding.clone();
                Projection { matrix, bias: None }
            } else {
                (self.weights).projection(output, self.embedding.k(), self.embedding.n())?
            };
        matrix.scale *= logit_scale;
        let bias = bias.map(|bias| bias.iter().map(|x| x * logit_scale).collect::<Arc<_>>());
        Ok(self.multiply(input, Projection { matrix, bias }))
    }

    fn norm(&mut self, name: &Name, width: usize) -> Result<Norm> {
        let stored = self.weights.vector(name, width)?;
        Ok(Norm {
            weight: stored.iter().map(|x| x + self.norm_offset).collect(),
            epsilon: self.settings.epsilon,
        })
    }

    fn norm_stream(&mut self, name: &Name) -> Result<Value> {
        let (input, hidden) = (self.stream, self.settings.hidden);
        let norm = self.norm(name, hidden)?;
        Ok(self.push(hidden, |out| Op::RmsNorm { input, norm, out }))
    }

    fn project(&mut self, input: Value, name: &Name, width: usize) -> Result<Value> {
        let projection = self.weights.projection(name, self.widths[input.0], width)?;
        Ok(self.multiply(input, projection))
    }

    fn multiply(&mut self, input: Value, Projection { matrix, bias }: Projection) -> Value {
        self.push(matrix.n(), |out| Op::MatMul {
            input,
            matrix,
            bias,
            out,
        })
    }

    fn add(&mut self, delta: Value, gate: Option<Value>) {
        let (base, scale) = (self.stream, self.residual_scale);
        self.stream = self.push(self.settings.hidden, |out| Op::Add {
            base,
            delta,
            scale,
            gate,
            out,
        });
    }

    /// Appends an operation that writes a new value of this width.
    fn push(&mut self, width: usize, op: impl FnOnce(Value) -> Op) -> Value {
        let out = Value(self.widths.len());
        self.widths.push(width);
        self.ops.push(op(out));
        out
    }
}
