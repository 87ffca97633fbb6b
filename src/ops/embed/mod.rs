//! The row of a table for each token.

mod kernels;

use super::rows::{Operand, Rows};
use super::{
    Batch, Call, Constant, Constants, Function, Kind, Node, Op, Outcome, Port, Ports, Section,
    Target, Term,
};
use crate::error::Result;
use crate::ir::{Binary, Matrix, Scalar, Weights};
use crate::tune::Problem;
pub use kernels::EmbedShape;

pub const KIND: Kind = Kind {
    functions: &[Function {
        name: "embed",
        parameters: &["table"],
        build,
    }],
    fusions: &[absorb_scales],
};

pub struct Embed {
    pub table: Matrix,
}

fn build(call: &mut Call) -> Outcome<Term> {
    let Weights { matrices, bias } = call.get("table")?;
    let ([table], None) = (&*matrices, bias) else {
        return Err(call.fault("table", "must be one matrix without a bias"));
    };
    table.check_row_length()?;
    let table = table.clone();
    call.emit(Embed { table }, Vec::new())
}

/// A number that multiplies the rows joins the table's scale.
fn absorb_scales(section: &mut Section) {
    let absorb = |section: &Section, index| {
        let node = section.get(index)?;
        let shape = &node.as_a::<Rows>()?.shape;
        let (Scalar::Binary(Binary::Multiply, a, b), [Operand::Input { .. }]) =
            (&shape.expression, &shape.operands[..])
        else {
            return None;
        };
        let ((Scalar::Operand(_), Scalar::Literal(factor))
        | (Scalar::Literal(factor), Scalar::Operand(_))) = (&**a, &**b)
        else {
            return None;
        };
        let (source, embed) = section.sole_writer(node.inputs[0])?;
        let mut table = embed.as_a::<Embed>()?.table.clone();
        table.scale *= factor.get();
        Some((
            source,
            Node::new(Embed { table }, Vec::new(), node.outputs.clone()),
        ))
    };
    for index in section.indices() {
        if let Some((source, node)) = absorb(section, index) {
            section.replace(index, node);
            section.remove(source);
        }
    }
}

impl Op for Embed {
    fn ports(&self) -> Ports {
        Ports {
            inputs: Vec::new(),
            outputs: vec![Port::new("out", self.table.k())],
        }
    }

    fn constants(&self, _: usize) -> Constants {
        (Constants::default().with("weights", Constant::Table(self.table.clone())))
            .float("scale", self.table.scale)
    }

    fn run(&self, batch: Batch, _: &[&[f32]]) -> Vec<Vec<f32>> {
        let Matrix { tensor, scale } = &self.table;
        let mut embedded = vec![0.0; batch.rows.len() * self.table.k()];
        for (row, out) in batch.rows.iter().zip(embedded.chunks_mut(self.table.k())) {
            tensor.format.decode(&tensor.row(row.token as usize), out);
        }
        embedded.iter_mut().for_each(|x| *x *= scale);
        vec![embedded]
    }

    fn problem(&self, _: &Target) -> Result<Box<dyn Problem>> {
        Ok(Box::new(EmbedShape {
            format: self.table.tensor.format.clone(),
            k: self.table.k(),
        }))
    }
}
