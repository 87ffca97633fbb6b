//! One spec file's text: reads it as TOML, and turns a place in it into an error with its line.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::de::DeserializeOwned;
use toml::de::{DeTable, Deserializer};
use toml::{Spanned, Value};

use super::Expr;
use crate::error::{Error, Result};

const VERSION: i64 = 1;
const MAX_NAME_LENGTH: usize = 64;

/// An expression as written: a string, or a bare integer.
pub(super) type Formula = Spanned<Value>;

/// A TOML table whose keys know their place. See [`in_file_order`].
pub(super) type Entries<T> = BTreeMap<Spanned<String>, T>;

pub(super) fn in_file_order<T>(entries: &Entries<T>) -> Vec<(&Spanned<String>, &T)> {
    let mut ordered: Vec<_> = entries.iter().collect();
    ordered.sort_by_key(|(name, _)| name.span().start);
    ordered
}

/// A line of a spec, kept for faults that show only after the file has been read.
#[derive(Clone, Debug)]
pub struct Location {
    pub file: String,
    pub line: usize,
}

impl Location {
    pub fn error(&self, message: impl Into<String>) -> Error {
        Error::Spec {
            file: self.file.clone(),
            line: self.line,
            message: message.into(),
        }
    }
}

pub(super) struct Source<'a> {
    file: &'a str,
    text: &'a str,
}

impl<'a> Source<'a> {
    pub fn new(file: &'a str, text: &'a str) -> Self {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        Self { file, text }
    }

    /// Everything but `version`. That is checked first, since a newer file has newer keys.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T> {
        let malformed = |error: toml::de::Error| {
            let location = self.location_of(error.span().unwrap_or(0..0));
            location.error(error.message().trim().replace('\n', "; "))
        };
        let mut table = DeTable::parse(self.text).map_err(malformed)?;
        let Some(version) = table.get_mut().remove("version") else {
            let message = format!("a spec must start with `version = {VERSION}`");
            return Err(self.location_of(0..0).error(message));
        };
        let number = version.get_ref().as_integer();
        match number.and_then(|number| i64::from_str_radix(number.as_str(), number.radix()).ok()) {
            Some(VERSION) => T::deserialize(Deserializer::from(table)).map_err(malformed),
            Some(newer) if newer > VERSION => self.fail(
                &version,
                format!("this spec has version {newer}, and kgen reads {VERSION}; update kgen"),
            ),
            _ => self.fail(&version, format!("expected `version = {VERSION}`")),
        }
    }

    fn location_of(&self, span: Range<usize>) -> Location {
        let before = self.text.bytes().take(span.start);
        Location {
            file: self.file.to_owned(),
            line: 1 + before.filter(|&byte| byte == b'\n').count(),
        }
    }

    pub fn locate<T>(&self, item: &Spanned<T>) -> Location {
        self.location_of(item.span())
    }

    /// The place of each line of a string's value. An escaped line break can shift them, but not
    /// out of the string.
    pub fn locate_lines<T>(&self, string: &Spanned<T>) -> impl Fn(usize) -> Location + use<T> {
        let (start, written) = (self.locate(string), &self.text[string.span()]);
        let (skipped, last) = (
            usize::from(written.get(3..4) == Some("\n")),
            written.matches('\n').count(),
        );
        move |line| Location {
            file: start.file.clone(),
            line: start.line + last.min(skipped + line),
        }
    }

    /// The line of a top-level key.
    pub fn locate_key(&self, key: &str) -> Location {
        let table = DeTable::parse(self.text).ok();
        let span = table.and_then(|table| table.get_ref().get(key).map(Spanned::span));
        self.location_of(span.unwrap_or(0..0))
    }

    pub fn fail<T, U>(&self, item: &Spanned<T>, message: impl Into<String>) -> Result<U> {
        Err(self.locate(item).error(message))
    }

    /// A name that is safe in an identifier and in a file name.
    pub fn name(&self, name: &Spanned<String>) -> Result<String> {
        let text = name.get_ref();
        if text.len() <= MAX_NAME_LENGTH
            && text.starts_with(|first: char| first.is_ascii_alphabetic())
            && text.chars().all(is_name_character)
        {
            return Ok(text.clone());
        }
        let message = format!(
            "{text:?} is not a name: use up to {MAX_NAME_LENGTH} ASCII letters, digits and \
             underscores, starting with a letter"
        );
        self.fail(name, message)
    }

    pub fn lower_case_name(&self, name: &Spanned<String>) -> Result<String> {
        let text = self.name(name)?;
        if text.chars().any(|letter| letter.is_ascii_uppercase()) {
            return self.fail(name, format!("write `{text}` in lower case"));
        }
        Ok(text)
    }

    /// Prose that cannot break out of a comment in generated source.
    pub fn one_line(&self, prose: &Spanned<String>) -> Result<String> {
        let text = prose.get_ref().trim();
        let breaks_out = |character: char| character.is_control() || character == '\\';
        if text.is_empty() || text.contains(breaks_out) || text.contains("*/") {
            let message = "expected one line of text, with no control character, backslash or `*/`";
            return self.fail(prose, message);
        }
        // WGSL ends a comment at Unicode's separators too.
        Ok(text.replace(['\u{2028}', '\u{2029}'], " "))
    }

    /// An expression that uses no names but the `known` ones.
    pub fn expression(&self, formula: &Formula, known: &[&str]) -> Result<Expr> {
        let expression = match formula.get_ref() {
            Value::Integer(value) => Expr::Int(*value),
            Value::String(text) => Expr::parse(text).or_else(|fault| self.fail(formula, fault))?,
            _ => return self.fail(formula, "expected an integer, or an expression in quotes"),
        };
        if let Some(name) = expression.names().iter().find(|name| !known.contains(name)) {
            let known = known.join(", ");
            let message = format!("unknown name `{name}`; the names known here are: {known}");
            return self.fail(formula, message);
        }
        Ok(expression)
    }

    pub fn integer_expression(&self, formula: &Formula, known: &[&str]) -> Result<Expr> {
        let expression = self.expression(formula, known)?;
        if expression.has_float() {
            return self.fail(formula, "only whole numbers are allowed here");
        }
        Ok(expression)
    }
}

pub(super) fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}
