//! One way of computing a problem.

use std::fmt;
use std::sync::Arc;

use super::Pace;
use crate::spec::{Configuration, Variant};

/// A variant with a value for each of its axes.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub name: String,
    pub configuration: Configuration,
    pub pace: Pace,
    /// What decides the order of its sums. Candidates that agree in it give the same bits for any
    /// number of rows.
    pub order: String,
    /// Products' variants are specs. Other operations list their own.
    pub spec: Option<Arc<Variant>>,
}

impl Candidate {
    /// For an operation's own list. `ordering` are the axes that change the order of its sums.
    pub fn listed(name: &str, ordering: &[(&str, usize)], others: &[(&str, usize)]) -> Self {
        let axis = |&(axis, value): &(&str, usize)| (axis.to_owned(), value as i64);
        let axes = Vec::from_iter(ordering.iter().chain(others).map(axis));
        Self {
            name: name.into(),
            order: name.to_owned() + &words(&axes[..ordering.len()]),
            configuration: Configuration {
                values: axes.iter().cloned().collect(),
                axes,
            },
            pace: Pace::default(),
            spec: None,
        }
    }

    pub fn value(&self, name: &str) -> usize {
        self.configuration.values[name].max(0) as usize
    }

    pub fn at(&self, pace: Pace) -> Self {
        Self {
            pace,
            ..self.clone()
        }
    }
}

fn words(axes: &[(String, i64)]) -> String {
    let word = |(axis, value): &(String, i64)| format!(" {axis}={value}");
    axes.iter().map(word).collect()
}

impl fmt::Display for Candidate {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let axes = words(&self.configuration.axes);
        formatter.pad(&format!("{}{axes}{}", self.name, self.pace))
    }
}
