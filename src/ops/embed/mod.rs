//! The row of a table for each token.

use super::{Call, Function, Kind, Op, Outcome, Port, Ports, Term};
use crate::ir::{Matrix, Weights};

pub const KIND: Kind = Kind {
    functions: &[Function {
        name: "embed",
        parameters: &["table"],
        build,
    }],
};

pub struct Embed {
    pub table: Matrix,
}

fn build(call: &mut Call) -> Outcome<Term> {
    let Weights { matrices, bias } = call.get("table")?;
    let ([table], None) = (&*matrices, bias) else {
        return Err(call.fault("table", "must be one matrix without a bias"));
    };
    let table = table.clone();
    call.emit(Embed { table }, Vec::new())
}

impl Op for Embed {
    fn ports(&self) -> Ports {
        Ports {
            inputs: Vec::new(),
            outputs: vec![Port::new("out", self.table.k())],
        }
    }
}
