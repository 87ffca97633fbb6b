//! What stops the evaluation of a model spec, and where.

use std::fmt;

use crate::error::Error;
use crate::ops::Term;
use crate::spec::Location;

pub type Evaluated<T> = Result<T, Fault>;

#[derive(Debug)]
pub struct Fault {
    message: String,
    /// The file merely lacks a setting or a tensor, which `??` and `has` catch.
    pub is_absence: bool,
    place: Option<Location>,
    /// The line of the family's own spec that led to a place in one of its parents.
    origin: Option<Box<Location>>,
}

impl Fault {
    pub fn absence(message: String) -> Self {
        Self {
            is_absence: true,
            ..message.into()
        }
    }

    /// The same, but nothing catches it.
    pub fn fatal(self) -> Self {
        Self {
            is_absence: false,
            ..self
        }
    }

    /// Notes a line that it passes on its way out. `family` lies in the family's own spec.
    pub fn through(mut self, line: &Location, family: &Location) -> Self {
        match &self.place {
            None => self.place = Some(line.clone()),
            Some(place) if place.file != family.file && line.file == family.file => {
                self.origin.get_or_insert_with(|| line.clone().into());
            }
            Some(_) => {}
        }
        self
    }

    /// For when no model file can be to blame.
    pub fn into_spec_error(self, family: &Location) -> Error {
        match (self.origin, self.place) {
            (Some(origin), Some(Location { file, line })) => {
                origin.error(format!("{} (in {file}:{line})", self.message))
            }
            (_, place) => place.as_ref().unwrap_or(family).error(self.message),
        }
    }
}

impl<T: Into<String>> From<T> for Fault {
    fn from(message: T) -> Self {
        Self {
            message: message.into(),
            is_absence: false,
            place: None,
            origin: None,
        }
    }
}

/// The cause comes first, since the model's file is more often at fault than its spec.
impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let places = self.place.iter().chain(self.origin.as_deref());
        let places = Vec::from_iter(places.map(|it| format!("{}:{}", it.file, it.line)));
        match places.is_empty() {
            true => write!(out, "{}", self.message),
            false => write!(out, "{} ({})", self.message, places.join(", from ")),
        }
    }
}

pub fn misfit<T>(wanted: &str, terms: &[Term]) -> Evaluated<T> {
    let found = Vec::from_iter(terms.iter().map(Term::kind)).join(" and ");
    let found = if terms.is_empty() { "nothing" } else { &found };
    Err(format!("expected {wanted}, found {found}").into())
}
