//! A product as a node of a graph.

use std::sync::Arc;

use super::{
    Epilogue, ExpertShape, MatrixShape, Product, Reach, Router, Routing, RoutingInput, Scoring, cpu,
};
use crate::error::Result;
use crate::ir::{Norm, Phase, Weights};
use crate::ops::{Batch, Constant, Constants, Op, Port, Ports, Target};
use crate::spec::{Lossy, Operation};
use crate::tune::Problem;

/// Its inputs are the activations, then the router's logits if it has experts, and then the
/// epilogue's operands that are not constants.
#[derive(Clone)]
pub struct Multiply {
    pub operation: Operation,
    /// As [`Product::matrices`].
    pub weights: Vec<Weights>,
    pub routing: Option<Routing>,
    /// See [`Router::settled`].
    pub settled: bool,
    pub norm: Option<Norm>,
    pub epilogue: Epilogue,
    /// One for each [`Reach::Row`] of the epilogue.
    pub vectors: Vec<Arc<[f32]>>,
}

impl Multiply {
    pub fn new(operation: Operation, weights: Weights, routing: Option<Routing>) -> Self {
        Self {
            operation,
            weights: vec![weights],
            routing,
            settled: false,
            norm: None,
            epilogue: Epilogue::NONE,
            vectors: Vec::new(),
        }
    }

    /// The problem that this is for `m` tokens.
    pub fn product(&self, m: usize) -> Product {
        let shape = |weights: &Weights| MatrixShape {
            format: weights.first().tensor.format.clone(),
            n: weights.first().n(),
            bias: weights.bias.is_some(),
        };
        let experts = self.routing.as_ref().map(|routing| ExpertShape {
            count: routing.experts,
            used: routing.used,
            routing: RoutingInput::Logits(Router {
                sigmoid: routing.scoring == Scoring::Sigmoid,
                biased: routing.bias.is_some(),
                normalised: routing.normalise,
                settled: self.settled,
                groups: routing.groups,
            }),
        });
        let (k, matrices) = (self.weights[0].first().k(), self.weights.iter().map(shape));
        Product {
            experts,
            norm: self.norm.is_some(),
            epilogue: self.epilogue.clone(),
            ..Product::bare(self.operation, m, k, matrices.collect())
        }
    }
}

impl Op for Multiply {
    fn ports(&self) -> Ports {
        let product = self.product(1);
        let widths = Vec::from_iter(product.outputs().iter().map(|n| product.slots() * n));
        let mut inputs = vec![Port::new("x", product.inputs() * product.k)];
        inputs.extend(
            self.routing
                .as_ref()
                .map(|it| Port::new("logits", it.experts)),
        );
        for (index, reach) in self.epilogue.operands.iter().enumerate() {
            match reach {
                Reach::Element => inputs.push(Port::new(Epilogue::name(index), widths[0])),
                Reach::Token => inputs.push(Port::new(Epilogue::name(index), 1)),
                Reach::Row => {}
            }
        }
        let output = |(index, width)| Port::new(format!("out{index}"), width);
        let outputs = widths.into_iter().enumerate().map(output).collect();
        Ports { inputs, outputs }
    }

    fn constants(&self) -> Constants {
        let (mut constants, tables) = (
            Constants::default().norm("", &self.norm),
            self.product(1).tables(),
        );
        if let Some(routing) = &self.routing {
            constants = (constants.vector("routing_bias", &routing.bias))
                .float("routing_scale", routing.scale);
        }
        for (index, weights) in self.weights.iter().enumerate() {
            let name = format!("weights{index}");
            constants = match self.routing.clone().filter(|_| index < tables) {
                Some(routing) => {
                    let experts = Constant::Experts {
                        matrices: weights.matrices.clone(),
                        table: format!("table{index}"),
                        routing,
                    };
                    constants.with(name, experts)
                }
                None => constants.with(name, Constant::Matrix(weights.first().clone())),
            }
            .vector(format!("bias{index}"), &weights.bias);
        }
        let rows = self
            .epilogue
            .operands
            .iter()
            .enumerate()
            .filter(|(_, it)| **it == Reach::Row);
        (rows.zip(&self.vectors)).fold(constants, |constants, ((index, _), vector)| {
            constants.vector(Epilogue::name(index), vector)
        })
    }

    fn run(&self, batch: Batch, inputs: &[&[f32]]) -> Vec<Vec<f32>> {
        cpu::multiply(self, batch, inputs)
    }

    fn problem(&self, target: &Target) -> Result<Box<dyn Problem>> {
        let is_f32 = |it: &Weights| it.first().tensor.format.row_bytes(1) == Some(4);
        let product = Product {
            prefill: target.phase == Phase::Prefill && target.dialect.has_prefill(),
            widens: target.widens,
            in_model: true,
            precise: target.precise && self.weights.iter().all(is_f32),
            ..self.product(target.tokens)
        };
        // Generated rows keep their precision under fp8.
        let lossy = (target.lossy).filter(|&it| it == Lossy::Fp4 || product.prefill);
        Ok(Box::new(product.rounded(lossy)))
    }
}
