//! Each slot's last hidden rows, by position, from which the blocks that draft tokens start. Since
//! they are kept by position, taking a draft back changes nothing here.

use super::{Call, Function, Kind, Op, Outcome, Port, Ports, Term};
use crate::ir::{MOST_DRAFTS, Norm, Recurrent, State};
use crate::state_digest::StatePart;

pub const KIND: Kind = Kind {
    functions: &[
        Function {
            name: "join_hidden",
            parameters: &[
                "embedded",
                "hidden",
                "embedded_norm",
                "previous_norm",
                "epsilon",
                "hidden_norm",
            ],
            build: join,
        },
        Function {
            name: "remember_hidden",
            parameters: &["hidden", "epsilon", "hidden_norm"],
            build: remember,
        },
    ],
};

/// Any row of a step may turn out to be its last.
const RING: usize = 1 + MOST_DRAFTS;

/// Remembers hidden rows, or joins each row's embedding to the hidden row of the position before.
/// That row is in the batch or else remembered, and is 0 before position 0.
#[derive(Clone)]
pub struct HiddenRing {
    pub width: usize,
    /// Applied to a hidden row before it is remembered or joined.
    pub norm: Option<Norm>,
    /// The norms of the two halves of a joined row.
    pub join: Option<[Norm; 2]>,
}

fn join(call: &mut Call) -> Outcome<Term> {
    let inputs = vec![call.value("embedded")?, call.value("hidden")?];
    let width = call.builder.width(inputs[1]);
    let ring = HiddenRing {
        width,
        norm: call.optional_norm("hidden_norm", width)?,
        join: Some([
            call.norm("embedded_norm", width)?,
            call.norm("previous_norm", width)?,
        ]),
    };
    call.emit(ring, inputs)
}

fn remember(call: &mut Call) -> Outcome<Term> {
    let hidden = call.value("hidden")?;
    let width = call.builder.width(hidden);
    let ring = HiddenRing {
        width,
        norm: call.optional_norm("hidden_norm", width)?,
        join: None,
    };
    call.emit(ring, vec![hidden])
}

impl Op for HiddenRing {
    fn ports(&self) -> Ports {
        let hidden = Port::new("hidden", self.width);
        match self.join {
            Some(_) => Ports {
                inputs: vec![Port::new("embedded", self.width), hidden],
                outputs: vec![Port::new("out", 2 * self.width)],
            },
            None => Ports {
                inputs: vec![hidden],
                outputs: Vec::new(),
            },
        }
    }

    fn state(&self) -> Option<State> {
        let rows = vec![(StatePart::Hidden, 0..4 * RING * self.width)];
        Some(State::Recurrent(Recurrent {
            on_cpu: rows.clone(),
            on_device: rows,
            stash_bytes: 0,
            shared: true,
        }))
    }
}
