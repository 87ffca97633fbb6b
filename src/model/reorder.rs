//! The built-in functions that put a tensor's parts in another order, as conversions to GGUF do.

use super::fault::{Evaluated, Fault, misfit};
use crate::ir::{Matrix, Weights};
use crate::ops::Term;

/// The elements of a vector, or the rows of a matrix with its bias.
pub fn outputs(terms: &[Term]) -> Evaluated<Term> {
    match terms {
        [Term::Vector(vector), Term::Vector(order), Term::Number(run)] => {
            let sources = sources(order, *run, vector.len())?;
            Ok(Term::Vector(sources.iter().map(|&at| vector[at]).collect()))
        }
        [
            Term::Weights(weights),
            Term::Vector(order),
            Term::Number(run),
        ] => {
            let sources = sources(order, *run, weights.first().n())?;
            let matrix = |it: &Matrix| Matrix {
                tensor: it.tensor.with_rows_from(sources.clone()),
                ..it.clone()
            };
            let bias = weights.bias.as_ref().map(|bias| {
                let each = bias.chunks(sources.len());
                (each.flat_map(|bias| sources.iter().map(|&at| bias[at]))).collect()
            });
            let matrices = weights.matrices.iter().map(matrix).collect();
            Ok(Term::Weights(Weights { matrices, bias }))
        }
        _ => misfit("a vector or a matrix, an order and a run's length", terms),
    }
}

/// The columns of a matrix.
pub fn inputs(terms: &[Term]) -> Evaluated<Term> {
    let [
        Term::Weights(weights),
        Term::Vector(order),
        Term::Number(run),
    ] = terms
    else {
        return misfit("a matrix, an order and a run's length", terms);
    };
    let sources = sources(order, *run, weights.first().k())?;
    let matrix = |it: &Matrix| match it.tensor.with_columns_from(&sources) {
        Some(tensor) => Ok(Matrix {
            tensor,
            ..it.clone()
        }),
        None => Err(Fault::from(format!(
            "runs of {run} columns cannot be moved within the {} blocks of {}; start from a model in floats",
            it.tensor.format.name, it.tensor.name
        ))),
    };
    Ok(Term::Weights(Weights {
        matrices: (weights.matrices.iter().map(matrix)).collect::<Evaluated<_>>()?,
        bias: weights.bias.clone(),
    }))
}

/// Where each of `count` parts comes from. `order` says that of runs of them, and repeats.
fn sources(order: &[f64], run: f64, count: usize) -> Evaluated<Vec<usize>> {
    let mut sorted = order.to_vec();
    sorted.sort_by(f64::total_cmp);
    if !sorted.iter().zip(0..).all(|(&it, at)| it == f64::from(at)) {
        return Err("an order must have each whole number below its length once".into());
    }
    let period = order.len().saturating_mul(run as usize);
    if run.fract() != 0.0 || period == 0 || !count.is_multiple_of(period) {
        return Err(format!("{} runs of {run} do not divide {count}", order.len()).into());
    }
    let run = run as usize;
    let source = |at| at - at % period + order[at % period / run] as usize * run + at % run;
    Ok((0..count).map(source).collect())
}
