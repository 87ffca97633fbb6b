//! A model's products as bare operations, for an engine that does its own norms, routing and biases.

use std::slice;

use super::{Epilogue, ExpertShape, MatrixShape, Multiply, Product, RoutingInput};
use crate::ir::{Scalar, Weights};
use crate::spec::Operation;

impl Multiply {
    /// Operations on `m` tokens that take each of its matrices once, with the names of their tensors.
    /// Gate and up stay together only if they have one format, and a plain SwiGLU between them.
    pub fn bare_products(&self, m: usize) -> Vec<(Product, Vec<String>)> {
        let fused = self.product(m);
        let (routed, dense) = self.weights.split_at(fused.tables());
        let is_swiglu = |pair: &[Weights], expression: &Scalar| match pair {
            [gate, up] => {
                fused.factors() == 2
                    && *expression == Scalar::swiglu()
                    && (gate.bias.is_none() && up.bias.is_none())
                    && gate.first().tensor.format.name == up.first().tensor.format.name
            }
            _ => false,
        };
        let bare = |operation: Operation, weights: &[Weights]| {
            let shape = |it: &Weights| MatrixShape {
                format: it.first().tensor.format.clone(),
                n: it.first().n(),
                bias: false,
            };
            let experts = fused.experts.filter(|_| operation.has_experts());
            let product = Product {
                operation,
                matrices: weights.iter().map(shape).collect(),
                experts: experts.map(|it| ExpertShape {
                    routing: RoutingInput::Given,
                    ..it
                }),
                norm: false,
                epilogue: Epilogue::bare(operation),
                ..fused.clone()
            };
            let names = weights.iter().map(|it| it.first().tensor.name.clone());
            (product, names.collect())
        };
        let Epilogue { result, shared, .. } = &self.epilogue;
        let one_expert = match self.operation {
            Operation::MoeDown => Operation::MoeDown,
            _ => Operation::MoeMatmul,
        };
        let of_dense = shared.as_ref().unwrap_or(result);
        let mut products = Vec::new();
        for (weights, expression, together, apart) in [
            (routed, result, Operation::MoeGateUp, one_expert),
            (dense, of_dense, Operation::GateUp, Operation::Matmul),
        ] {
            match is_swiglu(weights, expression) {
                true => products.push(bare(together, weights)),
                false => products.extend(weights.iter().map(|it| bare(apart, slice::from_ref(it)))),
            }
        }
        products
    }
}
