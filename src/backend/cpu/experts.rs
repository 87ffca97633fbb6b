//! Routing and the experts' products. A slot is one choice of an expert by one row.

use super::matmul::Multiplier;
use super::vector::{add_scaled, sigmoid, softmax};
use crate::model::{Experts, Routing, Scoring};
use crate::sampling::comparable;

/// Each slot's expert and weight.
pub fn route(logits: &[f32], routing: &Routing) -> Vec<(usize, f32)> {
    let mut ranks: Vec<f32> = logits.iter().copied().map(comparable).collect();
    let mut scores = ranks.clone();
    match routing.scoring {
        Scoring::Softmax => softmax(&mut scores),
        Scoring::Sigmoid => scores.iter_mut().for_each(|x| *x = sigmoid(*x)),
    }
    if let Some(bias) = &routing.bias {
        ranks = (scores
            .iter()
            .zip(&**bias)
            .map(|(x, bias)| comparable(x + bias)))
        .collect();
    }
    let mut experts: Vec<usize> = (0..logits.len()).collect();
    // The sort is stable, which puts the lower of equal experts first.
    experts.sort_by(|&a, &b| ranks[b].total_cmp(&ranks[a]));
    experts.truncate(routing.used);
    let sum: f32 = experts.iter().map(|&expert| scores[expert]).sum();
    let divisor = if routing.normalise {
        sum.max(Routing::LEAST_SUM)
    } else {
        1.0
    };
    let weighed = |expert: usize| (expert, scores[expert] / divisor * routing.scale);
    experts.into_iter().map(weighed).collect()
}

pub fn gate_up(
    multiplier: Multiplier,
    experts: [&Experts; 2],
    clamp: Option<f32>,
    slots: &[(usize, f32)],
    input: &[f32],
) -> Vec<f32> {
    let [gate, up] = experts.map(|it| multiplier.multiply_slots(&it.0, &choices(slots), input));
    multiplier.cores.swiglu(&gate, &up, clamp)
}

pub fn down(
    multiplier: Multiplier,
    experts: &Experts,
    slots: &[(usize, f32)],
    used: usize,
    input: &[f32],
) -> Vec<f32> {
    let n = experts.0[0].n();
    let products = multiplier.multiply_slots(&experts.0, &choices(slots), input);
    let mut sums = vec![0.0; slots.len() / used * n];
    let rows = (sums.chunks_mut(n)).zip(products.chunks(used * n).zip(slots.chunks(used)));
    multiplier
        .cores
        .pool
        .for_each(rows, |(sum, (products, slots))| {
            for (product, &(_, weight)) in products.chunks(n).zip(slots) {
                add_scaled(sum, weight, product);
            }
        });
    sums
}

fn choices(slots: &[(usize, f32)]) -> Vec<usize> {
    slots.iter().map(|&(expert, _)| expert).collect()
}
