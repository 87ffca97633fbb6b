//! Finds things by name, with errors that list the names there are.

use crate::error::{Error, Result};

/// Ignores case. The error lists what there is.
pub(super) fn find_named<'a, T>(
    kind: &str,
    name: &str,
    items: &'a [T],
    name_of: fn(&T) -> &str,
) -> Result<&'a T> {
    items
        .iter()
        .find(|item| name_of(item).eq_ignore_ascii_case(name))
        .ok_or_else(|| unknown(kind, name, items.iter().map(name_of)))
}

/// `known` is not empty.
pub(super) fn nearest<'a>(name: &str, known: &[&'a str]) -> &'a str {
    let likeness = |it: &&str| strsim::jaro_winkler(it, name);
    let best = (known.iter().copied()).max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    best.unwrap_or_default()
}

pub(super) fn unknown<'a>(kind: &str, name: &str, known: impl Iterator<Item = &'a str>) -> Error {
    let known = Vec::from_iter(known).join(", ");
    Error::Usage(format!("unknown {kind} {name:?}; known: {known}"))
}
