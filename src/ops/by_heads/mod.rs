//! A product in which each head of a row meets a matrix of its own.

mod kernels;

use std::sync::Arc;

use super::{
    Batch, Call, Constant, Constants, Function, Kind, Op, Outcome, Port, Ports, Target, Term,
};
use crate::error::Result;
use crate::ir::{Matrix, Weights};
use crate::tune::Problem;
pub use kernels::ByHeadsShape;

pub const KIND: Kind = Kind {
    functions: &[Function {
        name: "by_heads",
        parameters: &["weights", "input"],
        build,
    }],
    fusions: &[],
};

pub struct ByHeads {
    /// One for each head, all of one shape and format.
    pub matrices: Arc<[Matrix]>,
}

fn build(call: &mut Call) -> Outcome<Term> {
    let Weights {
        matrices,
        bias: None,
    } = call.get("weights")?
    else {
        return Err(call.fault("weights", "must have no bias"));
    };
    matrices[0].check_row_length()?;
    let is_plain =
        |it: &Matrix| it.tensor.format.rotation.is_none() && it.tensor.input_order().is_none();
    if !matrices.iter().all(is_plain) {
        let what = format!(
            "are rotated or reordered; use a file with {} in a plain format",
            matrices[0].tensor.name
        );
        return Err(call.fault("weights", &what));
    }
    let input = call.value("input")?;
    call.emit(ByHeads { matrices }, vec![input])
}

impl Op for ByHeads {
    fn ports(&self) -> Ports {
        let (heads, first) = (self.matrices.len(), &self.matrices[0]);
        Ports {
            inputs: vec![Port::new("input", heads * first.k())],
            outputs: vec![Port::new("out", heads * first.n())],
        }
    }

    fn constants(&self) -> Constants {
        Constants::default().with("weights", Constant::Stack(self.matrices.clone()))
    }

    fn run(&self, batch: Batch, inputs: &[&[f32]]) -> Vec<Vec<f32>> {
        let heads = Vec::from_iter(0..self.matrices.len()).repeat(batch.rows.len());
        vec![batch.cpu.multiply_slots(&self.matrices, &heads, inputs[0])]
    }

    fn problem(&self, target: &Target) -> Result<Box<dyn Problem>> {
        let first = &self.matrices[0];
        Ok(Box::new(ByHeadsShape {
            format: first.tensor.format.clone(),
            heads: self.matrices.len(),
            n: first.n(),
            k: first.k(),
            sequences: target.rough_step(),
        }))
    }
}
