//! The built-in functions that do all their work while a model loads. Those that make operations
//! lie in `crate::ops`.

use std::sync::Arc;

use serde_json::json;

use super::fault::{Evaluated, misfit};
use super::settings::{Setting, Settings};
use super::tensors::Tensors;
use super::{LONGEST_LIST, matrices, reorder};
use crate::ops::Term;
use crate::spec::Format;

const MISSING: &str = "missing";
/// Of `ones`, which stands for the weights of a norm.
const LONGEST_ROW: usize = 1 << 16;

/// What the functions see of the model that is loading.
pub struct Context<'a, 'm> {
    pub settings: &'a Settings<'m>,
    pub tensors: &'a Tensors<'m>,
    /// For weights that have to be decoded.
    pub floats: &'a Arc<Format>,
}

type Function = fn(&Context, &[Term]) -> Evaluated<Term>;

pub const FUNCTIONS: &[(&str, Function)] = &[
    ("size", |it, keys| {
        let size = (it.settings).first(&texts(keys)?, "missing or 0", |it| it.size());
        size.map(Term::Number)
    }),
    ("number", |it, keys| {
        read(it, keys, |it| it.number()).map(Term::Number)
    }),
    ("flag", |it, keys| {
        read(it, keys, |it| it.flag()).map(Term::Flag)
    }),
    ("text", |it, keys| {
        read(it, keys, |it| it.text()).map(Term::Text)
    }),
    ("numbers", |it, keys| {
        whole(it, keys)?.numbers().map(Term::Vector)
    }),
    ("digits", |it, keys| {
        whole(it, keys)?.digits().map(Term::Vector)
    }),
    ("entries", |it, keys| {
        Ok(Term::Number(whole(it, keys)?.entries().len() as f64))
    }),
    ("given", |it, keys| {
        let is_given = texts(keys)?.iter().any(|key| it.settings.is_given(key));
        Ok(Term::Flag(is_given))
    }),
    ("only", only),
    ("stored", |it, starts| {
        let is_stored = (texts(starts)?.iter()).any(|start| it.tensors.has_any_from(start));
        Ok(Term::Flag(is_stored))
    }),
    ("range", |_, terms| filled(terms, LONGEST_LIST, f64::from)),
    ("ones", |_, terms| filled(terms, LONGEST_ROW, |_| 1.0)),
    ("len", len),
    ("stack", |_, terms| matrices::stack(terms)),
    ("split", |_, terms| matrices::split(terms)),
    ("outputs", |_, terms| matrices::outputs(terms)),
    ("transpose", |it, terms| {
        matrices::transpose(terms, it.floats)
    }),
    ("scaled", |_, terms| matrices::scaled(terms)),
    ("reordered", |_, terms| reorder::outputs(terms)),
    ("reordered_inputs", |_, terms| reorder::inputs(terms)),
    ("sum", |_, terms| reduce(terms, 0.0, |a, b| a + b)),
    ("largest", |_, terms| {
        reduce(terms, f64::NEG_INFINITY, f64::max)
    }),
    ("[]", elements),
    ("%", |_, terms| zip(terms, f64::rem_euclid)),
    ("<", |_, terms| compare(terms, f64::lt)),
    ("<=", |_, terms| compare(terms, f64::le)),
    (">", |_, terms| compare(terms, f64::gt)),
    (">=", |_, terms| compare(terms, f64::ge)),
    ("==", |_, terms| equal(terms, f64::eq)),
    ("!=", |_, terms| equal(terms, f64::ne)),
];

/// The function of `crate::ops` that an operator stands for. Other names stay as they are.
pub fn operation_of(name: &str) -> &str {
    match name {
        "+" => "add",
        "-" => "subtract",
        "*" => "multiply",
        "/" => "divide",
        "**" => "pow",
        "@" => "matmul",
        "unary -" => "negate",
        other => other,
    }
}

pub fn named(name: &str) -> Option<Function> {
    FUNCTIONS.iter().find(|it| it.0 == name).map(|it| it.1)
}

/// At least one.
fn texts(terms: &[Term]) -> Evaluated<Vec<Arc<str>>> {
    let text = |term: &Term| match term {
        Term::Text(text) => Some(text.clone()),
        _ => None,
    };
    match terms.iter().map(text).collect() {
        Some(texts) if !terms.is_empty() => Ok(texts),
        _ => misfit("text in quotes", terms),
    }
}

fn read<T>(it: &Context, keys: &[Term], value: fn(&Setting) -> Evaluated<T>) -> Evaluated<T> {
    (it.settings).first(&texts(keys)?, MISSING, |setting| value(setting).map(Some))
}

/// The first of `keys` that has a value, with all its entries if that is a list.
fn whole<'m>(it: &Context<'_, 'm>, keys: &[Term]) -> Evaluated<Setting<'m>> {
    let keys = texts(keys)?;
    let found = it.settings.whole(&keys).into_iter().next();
    found.ok_or_else(|| it.settings.absent(&keys[0], MISSING))
}

/// Refuses a key that has none of the values after it.
fn only(it: &Context, terms: &[Term]) -> Evaluated<Term> {
    let Some((key, allowed @ [_, ..])) = terms.split_at_checked(1) else {
        return misfit("a key and the values that it may have", terms);
    };
    (it.settings).first(&texts(key)?, MISSING, |setting| {
        let mut shown = Vec::new();
        for term in allowed {
            let (matches, value) = match term {
                Term::Flag(flag) => (setting.flag()? == *flag, flag.to_string()),
                Term::Number(number) => (setting.number()? == *number, number.to_string()),
                Term::Text(text) => (setting.text()? == *text, json!(**text).to_string()),
                _ => return misfit("numbers, text, true or false after the key", terms),
            };
            if matches {
                return Ok(Some(Term::Flag(true)));
            }
            shown.push(value);
        }
        let list = match shown.split_last() {
            Some((last, others @ [_, ..])) => format!("{} and {last}", others.join(", ")),
            _ => shown.concat(),
        };
        Err(setting.refuse(&format!("; kgen supports only {list}")))
    })
}

/// A vector whose length is the one term.
fn filled(terms: &[Term], most: usize, element: fn(u32) -> f64) -> Evaluated<Term> {
    let &[Term::Number(count)] = terms else {
        return misfit("a number", terms);
    };
    if count.fract() != 0.0 || !(0.0..=most as f64).contains(&count) {
        return Err(format!("expected a whole number up to {most}, not {count}").into());
    }
    Ok(Term::Vector((0..count as u32).map(element).collect()))
}

fn len(_: &Context, terms: &[Term]) -> Evaluated<Term> {
    Ok(Term::Number(match terms {
        [Term::Vector(vector)] => vector.len(),
        [Term::Weights(weights)] => weights.first().n(),
        [Term::Row(row)] => row.width(),
        [Term::Text(text)] => text.chars().count(),
        _ => return misfit("a vector, a matrix or a row", terms),
    } as f64))
}

fn reduce(terms: &[Term], start: f64, step: fn(f64, f64) -> f64) -> Evaluated<Term> {
    match terms {
        [Term::Vector(vector)] => Ok(Term::Number(vector.iter().copied().fold(start, step))),
        _ => misfit("a vector", terms),
    }
}

fn elements(_: &Context, terms: &[Term]) -> Evaluated<Term> {
    let element = |vector: &[f64], index: f64| {
        let is_whole = index >= 0.0 && index.fract() == 0.0;
        let found = vector.get(index as usize).filter(|_| is_whole).copied();
        found.ok_or_else(|| format!("a vector of {} has no element {index}", vector.len()))
    };
    Ok(match terms {
        [Term::Vector(vector), Term::Number(index)] => Term::Number(element(vector, *index)?),
        [Term::Vector(vector), Term::Vector(indices)] => {
            let chosen = indices.iter().map(|&index| element(vector, index));
            Term::Vector(chosen.collect::<Result<_, _>>()?)
        }
        [Term::Text(text), Term::Number(index)] => {
            let found = text.chars().zip(0..).find(|it| f64::from(it.1) == *index);
            let (found, _) = found.ok_or_else(|| format!("{text:?} has no character {index}"))?;
            Term::Text(found.to_string().into())
        }
        _ => return misfit("a vector, and a number or a vector in brackets", terms),
    })
}

fn zip(terms: &[Term], function: impl Fn(f64, f64) -> f64) -> Evaluated<Term> {
    use Term::{Number, Vector};
    Ok(match terms {
        [Number(a), Number(b)] => Number(function(*a, *b)),
        [Vector(a), Number(b)] => Vector(a.iter().map(|a| function(*a, *b)).collect()),
        [Number(a), Vector(b)] => Vector(b.iter().map(|b| function(*a, *b)).collect()),
        [Vector(a), Vector(b)] if a.len() == b.len() => {
            Vector(a.iter().zip(&**b).map(|(a, b)| function(*a, *b)).collect())
        }
        _ => return misfit("numbers, or vectors of one length", terms),
    })
}

/// On vectors it gives 0 or 1 for each element.
fn compare(terms: &[Term], holds: fn(&f64, &f64) -> bool) -> Evaluated<Term> {
    Ok(match zip(terms, |a, b| holds(&a, &b).into())? {
        Term::Number(truth) => Term::Flag(truth != 0.0),
        vector => vector,
    })
}

/// `==` and `!=` take text and flags too.
fn equal(terms: &[Term], holds: fn(&f64, &f64) -> bool) -> Evaluated<Term> {
    let differ = match terms {
        [Term::Text(a), Term::Text(b)] => a != b,
        [Term::Flag(a), Term::Flag(b)] => a != b,
        _ => return compare(terms, holds),
    };
    Ok(Term::Flag(holds(&differ.into(), &0.0)))
}
