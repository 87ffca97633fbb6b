//! Reads a request's JSON. An error names the parameter by its path, and null counts as absent.
//! What nobody asks for is noted, so that the log can name it.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashSet};
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::ptr;

use axum::http::StatusCode;
use serde_json::{Map, Value};

use super::log::MOST_IGNORED;
use super::refusal::{Refusal, Result};
use crate::text::{compact_json, count_values};

/// A value of two bytes takes hundreds on its way through a chat template.
const MOST_VALUES: usize = 500_000;

/// A request's JSON, and what has been read of it.
pub struct Document {
    root: Value,
    /// Counts those of the JSON inside strings too.
    values: Cell<usize>,
    /// The objects whose members were asked for by name. Any other, such as a schema, is taken whole.
    opened: RefCell<HashSet<*const Value>>,
    asked: RefCell<HashSet<*const Value>>,
    ignored: RefCell<BTreeSet<String>>,
}

impl Document {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let mut document = Self {
            root: Value::Null,
            values: Cell::new(0),
            opened: RefCell::default(),
            asked: RefCell::default(),
            ignored: RefCell::default(),
        };
        document.count(bytes)?;
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        document.root = match serde_json::from_slice(json) {
            Ok(root @ Value::Object(_)) => root,
            Ok(_) => return Err(Refusal::invalid("the body must be a JSON object")),
            Err(error) => return Err(Refusal::invalid(format!("the body is not JSON: {error}"))),
        };
        Ok(document)
    }

    fn count(&self, json: &[u8]) -> Result<()> {
        self.values.update(|values| values + count_values(json));
        if self.values.get() > MOST_VALUES {
            let message = format!("the body is over the limit of {MOST_VALUES} keys and values");
            return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        Ok(())
    }

    pub fn root(&self) -> Parameter<'_> {
        Parameter {
            value: &self.root,
            path: String::new(),
            document: self,
        }
    }

    /// What has had no effect, each as the log should name it.
    pub fn ignored(&self) -> BTreeSet<String> {
        self.note_unread(&self.root, "");
        self.ignored.take()
    }

    fn note_unread(&self, value: &Value, path: &str) {
        match value {
            Value::Array(items) => {
                let path = format!("{path}[]");
                items.iter().for_each(|item| self.note_unread(item, &path));
            }
            Value::Object(members) if self.opened.borrow().contains(&ptr::from_ref(value)) => {
                for (name, member) in members.iter().filter(|(_, it)| !it.is_null()) {
                    match self.asked.borrow().contains(&ptr::from_ref(member)) {
                        true => self.note_unread(member, &member_path(path, name)),
                        false => self.note(format!("`{}`", member_path(path, name))),
                    }
                }
            }
            _ => {}
        }
    }

    fn note(&self, name: String) {
        let mut ignored = self.ignored.borrow_mut();
        if ignored.len() < MOST_IGNORED {
            ignored.insert(name);
        }
    }
}

fn member_path(path: &str, name: &str) -> String {
    [path, if path.is_empty() { "" } else { "." }, name].concat()
}

#[derive(Clone)]
pub struct Parameter<'a> {
    pub value: &'a Value,
    path: String,
    document: &'a Document,
}

impl<'a> Parameter<'a> {
    /// A member of this object, which may be absent.
    pub fn at(&self, name: &str) -> Self {
        let (value, document) = (&self.value[name], self.document);
        document.opened.borrow_mut().insert(self.value);
        document.asked.borrow_mut().insert(value);
        Self {
            value,
            path: member_path(&self.path, name),
            document,
        }
    }

    /// Says that this member has no effect after all.
    pub fn ignore(&self) {
        self.document
            .asked
            .borrow_mut()
            .remove(&ptr::from_ref(self.value));
    }

    /// Says that this object, which is `what`, is left out because of its type.
    pub fn ignore_type(&self, what: &str) {
        let kind = self.value["type"].as_str().unwrap_or_default();
        self.document
            .opened
            .borrow_mut()
            .remove(&ptr::from_ref(self.value));
        self.document.note(format!("{what} of type `{kind}`"));
    }

    /// The JSON inside this string. `None` if it holds none, or is no string.
    pub fn nested_json(&self) -> Result<Option<Value>> {
        let Some(text) = self.value.as_str() else {
            return Ok(None);
        };
        self.document.count(text.as_bytes())?;
        Ok(compact_json(text).and_then(|json| serde_json::from_str(&json).ok()))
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
        Refusal::parameter(self.path.clone(), fault)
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
        let document = self.document;
        let values = list.into_iter().flatten().enumerate();
        Ok(values.map(move |(index, value)| Self {
            value,
            path: format!("{path}[{index}]"),
            document,
        }))
    }
}
