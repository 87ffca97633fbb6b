//! Builds a graph from calls of the functions that model specs use. Errors name the cause, and the
//! caller adds the place.

use std::collections::HashSet;
use std::sync::Arc;

use super::term::{Outcome, Term};
use super::{DraftBlock, Drafter, Graph, Node, Op};
use crate::ir::{State, Value};
use crate::ops::rows::Pending;

/// The most numbers in one row of a value.
pub const WIDEST_ROW: usize = 1 << 24;

/// Its parts are closed in the order of its `end_` methods.
#[derive(Default)]
pub struct Builder {
    widths: Vec<usize>,
    states: Vec<State>,
    /// Of the part that is open.
    nodes: Vec<Node>,
    trunk: Option<(Vec<Node>, Value)>,
    head: Option<(Vec<Node>, Value)>,
    blocks: Vec<DraftBlock>,
}

impl Builder {
    /// Computes a pending row now, so that its uses share the result. Other terms stay as they are.
    pub fn settle(&mut self, term: Term) -> Outcome<Term> {
        match term {
            Term::Row(row) => row.settle(self).map(|value| self.row(value)),
            other => Ok(other),
        }
    }

    /// What `value` is to a spec.
    pub fn row(&self, value: Value) -> Term {
        Term::Row(Pending::of(value, self.width(value)))
    }

    pub fn width(&self, value: Value) -> usize {
        self.widths[value.0]
    }

    /// Appends `op`, once the inputs have the widths of its ports. Gives its outputs.
    pub fn push(&mut self, op: impl Op, inputs: Vec<Value>) -> Outcome<Vec<Value>> {
        let ports = op.ports();
        for (port, &value) in ports.inputs.iter().zip(&inputs) {
            let (name, wanted, found) = (&port.name, port.width, self.width(value));
            if found != wanted {
                return Err(format!(
                    "`{name}` has rows of {found} values, where {wanted} are needed"
                ));
            }
        }
        let mut outputs = Vec::new();
        for port in ports.outputs {
            if port.width > WIDEST_ROW {
                let width = port.width;
                return Err(format!(
                    "a row of {width} values is over the limit of {WIDEST_ROW}"
                ));
            }
            outputs.push(Value(self.widths.len()));
            self.widths.push(port.width);
        }
        let state = op
            .state()
            .map(|state| self.declare(state, op.borrows_state()));
        self.nodes.push(Node {
            op: Arc::new(op),
            inputs,
            outputs: outputs.clone(),
            state,
        });
        Ok(outputs)
    }

    /// The first output of an equal operation on the same input, if the open part has one.
    pub fn earlier<T: Op + PartialEq>(&self, op: &T, input: Value) -> Option<Value> {
        let is_it = |node: &&Node| node.inputs == [input] && node.as_a() == Some(op);
        Some(self.nodes.iter().rfind(is_it)?.outputs[0])
    }

    /// Those that the open part has declared so far.
    pub fn states(&self) -> impl Iterator<Item = &State> {
        self.states_of(&self.nodes)
    }

    fn declare(&mut self, state: State, borrows: bool) -> usize {
        let is_it = |other: &State| (borrows || is_shared(&state)) && *other == state;
        self.states.iter().rposition(is_it).unwrap_or_else(|| {
            self.states.push(state);
            self.states.len() - 1
        })
    }

    /// Closes the part that runs for every row. Gives `hidden` for the later parts to read.
    pub fn end_trunk(&mut self, hidden: Term) -> Outcome<Term> {
        let hidden = self.result(hidden, "the trunk")?;
        let nodes = std::mem::take(&mut self.nodes);
        if self.states_of(&nodes).any(is_shared) {
            return Err("only draft blocks can join or remember hidden rows".into());
        }
        let is_encoder = nodes.iter().any(|node| node.op.demands().whole_inputs);
        if is_encoder && self.states_of(&nodes).next().is_some() {
            return Err("a model with bidirectional attention can have no cache or state".into());
        }
        self.trunk = Some((nodes, hidden));
        Ok(self.row(hidden))
    }

    pub fn end_head(&mut self, logits: Term) -> Outcome<()> {
        let is_whole = |node: &Node| node.op.demands().whole_inputs;
        let logits = match (logits, &self.trunk) {
            // An encoder needs no head.
            (Term::None, Some((trunk, hidden))) if trunk.iter().any(is_whole) => *hidden,
            (logits, _) => self.result(logits, "the head")?,
        };
        let nodes = std::mem::take(&mut self.nodes);
        if self.states_of(&nodes).next().is_some() || nodes.iter().any(is_whole) {
            return Err("the head skips rows, so nothing in it can look at other positions".into());
        }
        self.head = Some((nodes, logits));
        Ok(())
    }

    pub fn end_draft_block(&mut self, logits: Term) -> Outcome<()> {
        let logits = self.result(logits, "a draft block")?;
        if Some(self.width(logits)) != self.head.as_ref().map(|it| self.width(it.1)) {
            return Err("a draft block must give as many logits as the head".into());
        }
        let mut fill = std::mem::take(&mut self.nodes);
        let own: HashSet<&Value> = fill.iter().flat_map(|node| &node.outputs).collect();
        for node in &fill {
            let state = node.state.map(|index| &self.states[index]);
            if state.is_some_and(|it| it.heads().is_none() && !is_shared(it)) {
                return Err("a draft block cannot have recurrent state".into());
            }
            // The trunk does not run in a draft step. A join reads it only where it has run.
            let is_join = state.is_some_and(is_shared) && !node.outputs.is_empty();
            let inputs = &node.inputs[..if is_join { 1 } else { node.inputs.len() }];
            if !inputs.iter().all(|input| own.contains(input)) {
                return Err("a draft block can read the trunk only through `join_hidden`".into());
            }
        }
        let has_cache = |node: &Node| {
            node.state
                .is_some_and(|it| self.states[it].heads().is_some())
        };
        let rest = fill.split_off(fill.iter().rposition(has_cache).map_or(0, |at| at + 1));
        self.blocks.push(DraftBlock { fill, rest, logits });
        Ok(())
    }

    /// What was called since the last draft block follows the trunk for every row.
    pub fn finish(self, context: usize) -> Outcome<Graph> {
        let ((trunk, hidden), (head, logits)) =
            (self.trunk.zip(self.head)).ok_or("the model lacks its trunk or its head")?;
        let readable = trunk
            .iter()
            .chain(&self.nodes)
            .flat_map(|node| &node.outputs);
        let readable: HashSet<&Value> = readable.collect();
        if !(self.nodes.iter().flat_map(|node| &node.inputs)).all(|it| readable.contains(it)) {
            return Err("only the trunk's rows can be remembered for the draft blocks".into());
        }
        Ok(Graph {
            drafter: Drafter::new(self.blocks, self.nodes, self.widths[logits.0]),
            widths: self.widths,
            states: self.states,
            trunk,
            hidden,
            head,
            logits,
            context,
        })
    }

    /// `term` as a value that the open part computes.
    fn result(&mut self, term: Term, part: &str) -> Outcome<Value> {
        let Term::Row(row) = term else {
            return Err(format!("{part} must give a row, not {}", term.kind()));
        };
        let value = row.settle(self)?;
        match self.nodes.iter().any(|node| node.outputs.contains(&value)) {
            true => Ok(value),
            false => Err(format!("{part} must compute the row that it gives")),
        }
    }

    fn states_of(&self, nodes: &[Node]) -> impl Iterator<Item = &State> {
        nodes
            .iter()
            .filter_map(|node| Some(&self.states[node.state?]))
    }
}

fn is_shared(state: &State) -> bool {
    state.recurrent().is_some_and(|it| it.shared)
}
