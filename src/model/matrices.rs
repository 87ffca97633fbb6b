//! The built-in functions that make matrices from others.

use std::sync::Arc;

use super::fault::{Evaluated, misfit};
use crate::checkpoint::Tensor;
use crate::ir::{Matrix, Weights};
use crate::ops::Term;
use crate::spec::Format;

/// The matrices of a term, if they have no bias.
fn plain(term: &Term) -> Option<&[Matrix]> {
    match term {
        Term::Weights(it) if it.bias.is_none() => Some(&it.matrices),
        _ => None,
    }
}

fn term_of(matrices: impl IntoIterator<Item = Matrix>) -> Term {
    Term::Weights(Weights {
        matrices: Arc::from_iter(matrices),
        bias: None,
    })
}

fn whole(number: f64) -> Option<usize> {
    (number >= 0.0 && number.fract() == 0.0).then_some(number as usize)
}

fn rows_of(matrix: &Matrix, first: usize, count: usize) -> Matrix {
    Matrix {
        tensor: matrix.tensor.slice_rows(first..first + count),
        scale: matrix.scale,
    }
}

pub fn stack(terms: &[Term]) -> Evaluated<Term> {
    let single = |term: &Term| match term {
        Term::Weights(it) if it.matrices.len() == 1 => Some((it.first().clone(), it.bias.clone())),
        _ => None,
    };
    let (parts, biases): (Vec<Matrix>, Vec<_>) = match terms.iter().map(single).collect() {
        Some(parts) if !terms.is_empty() => parts,
        _ => return misfit("single matrices", terms),
    };
    let biases = Vec::from_iter(biases.into_iter().flatten());
    if !biases.is_empty() && biases.len() < parts.len() {
        return Err("`stack` takes matrices that all have a bias, or that all have none".into());
    }
    let scale = parts[0].scale;
    let tensor = (parts.iter().all(|it| it.scale == scale))
        .then(|| Tensor::stacked(parts.into_iter().map(|it| it.tensor).collect()));
    let tensor = (tensor.flatten())
        .ok_or("`stack` takes matrices with the same inputs, format and side scale")?;
    Ok(Term::Weights(Weights {
        matrices: [Matrix { tensor, scale }].into(),
        bias: (!biases.is_empty()).then(|| biases.concat().into()),
    }))
}

pub fn split(terms: &[Term]) -> Evaluated<Term> {
    let (Some([matrix]), &[_, Term::Number(count)]) = (terms.first().and_then(plain), terms) else {
        return misfit("one matrix without a bias, and a number", terms);
    };
    let n = matrix.n();
    let count = (whole(count).filter(|&it| n.is_multiple_of(it)))
        .ok_or_else(|| format!("{n} outputs do not split into {count} matrices"))?;
    Ok(term_of(
        (0..count).map(|it| rows_of(matrix, it * n / count, n / count)),
    ))
}

pub fn outputs(terms: &[Term]) -> Evaluated<Term> {
    let (Some(matrices), &[_, Term::Number(first), Term::Number(count)]) =
        (terms.first().and_then(plain), terms)
    else {
        return misfit("matrices without biases, and two numbers", terms);
    };
    let n = matrices[0].n();
    let (first, count) = (whole(first).zip(whole(count)))
        .filter(|_| count > 0.0 && first + count <= n as f64)
        .ok_or_else(|| format!("a matrix of {n} outputs has no {count} from {first} on"))?;
    Ok(term_of(matrices.iter().map(|it| rows_of(it, first, count))))
}

/// Quantized weights cannot change places within their blocks, so they become `f32`.
pub fn transpose(terms: &[Term], floats: &Arc<Format>) -> Evaluated<Term> {
    let (Some(matrices), [_]) = (terms.first().and_then(plain), terms) else {
        return misfit("matrices without biases", terms);
    };
    let transposed = |Matrix { tensor, scale }: &Matrix| {
        let mut tensor = tensor.transposed().or_else(|| {
            let (format, bytes) = (
                floats.clone(),
                bytemuck::cast_slice(&tensor.to_f32()).to_vec(),
            );
            Tensor::from_bytes(&tensor.name, format, tensor.dims.clone(), bytes).transposed()
        })?;
        tensor.name += " transposed";
        Some(Matrix {
            tensor,
            scale: *scale,
        })
    };
    let all: Option<Vec<Matrix>> = matrices.iter().map(transposed).collect();
    Ok(term_of(
        all.ok_or("these matrices are too large to transpose")?,
    ))
}

pub fn scaled(terms: &[Term]) -> Evaluated<Term> {
    match (terms.first().and_then(plain), terms) {
        (Some(matrices), [_, Term::Vector(factors)]) if factors.len() == matrices.len() => {
            let scaled = |(matrix, &factor): (&Matrix, &f64)| Matrix {
                tensor: matrix.tensor.clone(),
                scale: matrix.scale * factor as f32,
            };
            Ok(term_of(matrices.iter().zip(&**factors).map(scaled)))
        }
        _ => misfit(
            "matrices without biases, and a vector with a number for each",
            terms,
        ),
    }
}
