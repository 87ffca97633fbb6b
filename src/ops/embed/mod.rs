//! What a row starts from: a table's row for its token or its place, and its position as a number.

mod kernels;
mod position;

use serde::Serialize;

use super::rows::{Operand, Rows};
use super::{
    Batch, Call, Constant, Constants, Demands, Function, Kind, Node, Op, Outcome, Port, Ports,
    Section, Target, Term,
};
use crate::error::Result;
use crate::ir::{Binary, Matrix, Row, Scalar, Weights};
use crate::tune::Problem;
pub use kernels::EmbedShape;
pub use position::Position;

pub const KIND: Kind = Kind {
    functions: &[
        Function {
            name: "embed",
            parameters: &["table", "by", "skipped"],
            build,
        },
        Function {
            name: "position",
            parameters: &[],
            build: |call| call.emit(Position, Vec::new()),
        },
    ],
    fusions: &[absorb_scales],
};

#[derive(Clone)]
pub struct Embed {
    pub table: Matrix,
    pub by: Index,
}

/// What chooses the table's row.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Index {
    Token,
    Position,
    /// 1 in the second text of a pair, and otherwise 0.
    Text,
}

impl Index {
    fn of(self, row: &Row) -> usize {
        match self {
            Self::Token => row.id(),
            Self::Position => row.position,
            Self::Text => usize::from(row.token & Row::SECOND_TEXT != 0),
        }
    }
}

fn build(call: &mut Call) -> Outcome<Term> {
    let Weights { matrices, bias } = call.get("table")?;
    let ([table], None) = (&*matrices, bias) else {
        return Err(call.fault("table", "must be one matrix without a bias"));
    };
    table.check_row_length()?;
    if table.tensor.input_order().is_some() {
        return Err(call.fault("table", "has scattered groups, which only products take"));
    }
    let indices = [
        ("token", Index::Token),
        ("position", Index::Position),
        ("text", Index::Text),
    ];
    let (by, mut table) = (call.choice("by", &indices)?, table.clone());
    let skipped = call.optional("skipped")?.unwrap_or(0_usize);
    let least = skipped + if by == Index::Text { 2 } else { 1 };
    if table.n() < least {
        let what = format!("has {} rows, where at least {least} are needed", table.n());
        return Err(call.fault("table", &what));
    }
    if skipped > 0 {
        table.tensor = table.tensor.slice_rows(skipped..table.n());
    }
    call.emit(Embed { table, by }, Vec::new())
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
        let mut embed = embed.as_a::<Embed>()?.clone();
        embed.table.scale *= factor.get();
        Some((source, Node::new(embed, Vec::new(), node.outputs.clone())))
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

    fn constants(&self) -> Constants {
        Constants::default().with("weights", Constant::Table(self.table.clone()))
    }

    fn demands(&self) -> Demands {
        let rows_by = |index| (self.by == index).then(|| self.table.n());
        Demands {
            tokens: rows_by(Index::Token),
            positions: rows_by(Index::Position),
            whole_inputs: false,
        }
    }

    fn run(&self, batch: Batch, _: &[&[f32]]) -> Vec<Vec<f32>> {
        let Matrix { tensor, scale } = &self.table;
        let mut embedded = vec![0.0; batch.rows.len() * self.table.k()];
        for (row, out) in batch.rows.iter().zip(embedded.chunks_mut(self.table.k())) {
            tensor.format.decode(&tensor.row(self.by.of(row)), out);
        }
        embedded.iter_mut().for_each(|x| *x *= scale);
        vec![embedded]
    }

    fn problem(&self, _: &Target) -> Result<Box<dyn Problem>> {
        Ok(Box::new(EmbedShape {
            format: self.table.tensor.format.clone(),
            k: self.table.k(),
            by: self.by,
        }))
    }
}
