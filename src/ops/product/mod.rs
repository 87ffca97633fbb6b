mod functions;
use super::{Kind, Op, Port, Ports};
use crate::ir::Weights;
use crate::spec::Operation;
use std::sync::Arc;
pub const KIND: Kind = Kind {
    functions: functions::FUNCTIONS,
};
#[derive(Clone, Debug, PartialEq)]
pub struct Routing {
    pub experts: usize,
    pub used: usize,
    pub scoring: Scoring,
    pub bias: Option<Arc<[f32]>>,
    pub normalise: bool,
    pub scale: f32,
}
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scoring {
    Softmax,
    Sigmoid,
}
pub struct Multiply {
    operation: Operation,
    weights: Weights,
    routing: Option<Routing>,
}
impl Multiply {
    fn new(operation: Operation, weights: Weights, routing: Option<Routing>) -> Self {
        Self {
            operation,
            weights,
            routing,
        }
    }
    fn slots(&self, operation: Operation) -> usize {
        self.routing
            .as_ref()
            .filter(|_| self.operation == operation)
            .map_or(1, |it| it.used)
    }
    fn input_width(&self) -> usize {
        self.slots(Operation::MoeDown) * self.weights.first().k()
    }
}
impl Op for Multiply {
    fn ports(&self) -> Ports {
        Ports {
            inputs: vec![Port::new("x", self.input_width())],
            outputs: vec![Port::new(
                "out0",
                self.slots(Operation::MoeMatmul) * self.weights.first().n(),
            )],
        }
    }
}
