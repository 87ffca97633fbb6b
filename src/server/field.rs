//! Reads a request's JSON. An error names the field by its path; null counts as absent, and what
//! nobody asks for is ignored.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use super::refusal::{Refusal, Result};

#[derive(Clone)]
pub struct Field<'a> {
    pub value: &'a Value,
    path: String,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self {
            value,
            path: String::new(),
        }
    }

    /// A member of this object, which may be absent.
    pub fn at(&self, name: &str) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self {
            value: &self.value[name],
            path: [&self.path, dot, name].concat(),
        }
    }

    /// The first of `names` that is present, if any is.
    pub fn first_of(&self, names: &[&str]) -> Self {
        let present = names.iter().find_map(|name| self.at(name).present());
        present.unwrap_or_else(|| self.at(names[0]))
    }

    pub fn required(self) -> Result<Self> {
        match self.value.is_null() {
            true => Err(self.refusal("is required")),
            false => Ok(self),
        }
    }

    pub fn present(self) -> Option<Self> {
        (!self.value.is_null()).then_some(self)
    }

    pub fn refusal(&self, fault: &str) -> Refusal {
        Refusal::field(self.path.clone(), fault)
    }

    fn read<T>(
        &self,
        wanted: impl Display,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        match convert(self.value) {
            None if !self.value.is_null() => Err(self.refusal(&format!("must be {wanted}"))),
            converted => Ok(converted),
        }
    }

    pub fn text(&self) -> Result<Option<&'a str>> {
        self.read("a string", Value::as_str)
    }

    pub fn required_text(&self) -> Result<&'a str> {
        self.text()?.ok_or_else(|| self.refusal("is required"))
    }

    pub fn flag(&self) -> Result<Option<bool>> {
        self.read("true or false", Value::as_bool)
    }

    pub fn number(&self, range: RangeInclusive<f32>) -> Result<Option<f32>> {
        let (least, most) = (range.start(), range.end());
        self.read(format_args!("a number from {least} to {most}"), |value| {
            Some(value.as_f64()? as f32).filter(|number| range.contains(number))
        })
    }

    pub fn whole(&self, range: RangeInclusive<i64>) -> Result<Option<i64>> {
        let (least, most) = (range.start(), range.end());
        let wanted = format_args!("a whole number from {least} to {most}");
        self.read(wanted, |it| it.as_i64().filter(|it| range.contains(it)))
    }

    pub fn object(&self) -> Result<Option<&'a Map<String, Value>>> {
        self.read("an object", Value::as_object)
    }

    /// None if the list is absent.
    pub fn items(&self) -> Result<impl Iterator<Item = Self> + use<'a>> {
        let (list, path) = (self.read("a list", Value::as_array)?, self.path.clone());
        let values = list.into_iter().flatten().enumerate();
        Ok(values.map(move |(index, value)| Self {
            value,
            path: format!("{path}[{index}]"),
        }))
    }
}
