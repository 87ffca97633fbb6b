//! Reads and writes calls as [`Invocations`]: a function's name, and its arguments as literals.

use serde_json::Value;

use super::signature::ToolSignature;
use super::{Call, json_call};
use crate::text::json::spaced;
use crate::text::json_text::compact_json;
use crate::text::syntax::{Invocations, Marks, Notation, marks};

/// Of lists and objects. It bounds the stack.
const DEEPEST_NESTING: usize = 64;

/// What may follow a value or a key.
const DELIMITERS: [char; 6] = [',', ')', ']', '}', ':', '='];

/// At least one call, which `text` starts with, and the text after the last.
pub(super) fn read<'a>(
    text: &'a str,
    syntax: &Invocations,
    tools: &[ToolSignature],
) -> Option<(Vec<Call>, &'a str)> {
    let (mut calls, mut rest) = (Vec::new(), after(text, syntax.list.open)?);
    loop {
        let named = after(rest, syntax.name.open)?.trim_start();
        let is_in_name = |it: char| !it.is_whitespace() && !"<({\"`".contains(it);
        let (name, arguments) = named.split_at(named.find(|it| !is_in_name(it))?);
        let arguments = after(arguments, syntax.name.close)?;
        let (call, next) = match &syntax.notation {
            None => json_call::with_arguments(name, arguments, tools)?,
            Some(notation) => {
                let mut literals = Literals {
                    rest: arguments,
                    quote: notation.quote,
                    json: String::new(),
                };
                literals.members(notation.brackets, notation.assign, 0)?;
                (
                    json_call::checked(name, compact_json(&literals.json)?, tools)?,
                    literals.rest,
                )
            }
        };
        calls.push(call);
        rest = after(next, syntax.end)?;
        match syntax.list.close {
            "" => return Some((calls, rest)),
            close if let Some(rest) = after(rest, close) => return Some((calls, rest)),
            _ => rest = after(rest, syntax.separator)?,
        }
    }
}

/// The text after `mark`, whose white space is free.
fn after<'a>(text: &'a str, mark: &str) -> Option<&'a str> {
    (mark.split_whitespace()).try_fold(text, |text, word| text.trim_start().strip_prefix(word))
}

/// Turns literals into JSON as it reads them. Numbers and escapes are checked with the whole.
struct Literals<'a> {
    rest: &'a str,
    quote: Option<&'static str>,
    json: String,
}

impl Literals<'_> {
    fn take(&mut self, mark: &str) -> Option<()> {
        self.rest = after(self.rest, mark)?;
        Some(())
    }

    /// Items with commas between them, and perhaps one after the last.
    fn items(&mut self, brackets: Marks, item: impl Fn(&mut Self) -> Option<()>) -> Option<()> {
        self.take(brackets.open)?;
        let mut comma = "";
        while self.take(brackets.close).is_none() {
            self.json += std::mem::replace(&mut comma, ",");
            item(self)?;
            if self.take(",").is_none() {
                return self.take(brackets.close);
            }
        }
        Some(())
    }

    fn members(&mut self, brackets: Marks, assign: &str, depth: usize) -> Option<()> {
        self.json.push('{');
        self.items(brackets, |it| {
            if !it.string()? {
                let key = Value::from(it.word()?);
                it.json += &key.to_string();
            }
            it.take(assign)?;
            it.json.push(':');
            it.value(depth + 1)
        })?;
        self.json.push('}');
        Some(())
    }

    fn value(&mut self, depth: usize) -> Option<()> {
        self.rest = self.rest.trim_start();
        match self
            .rest
            .chars()
            .next()
            .filter(|_| depth <= DEEPEST_NESTING)?
        {
            '{' => self.members(marks("{", "}"), ":", depth)?,
            '[' => {
                self.json.push('[');
                self.items(marks("[", "]"), |it| it.value(depth + 1))?;
                self.json.push(']');
            }
            _ if self.string()? => {}
            _ => {
                let word = match self.word()? {
                    "True" => "true".into(),
                    "False" => "false".into(),
                    "None" => "null".into(),
                    word => word.to_owned(),
                };
                self.json += &word;
            }
        }
        Some(())
    }

    fn word(&mut self) -> Option<&str> {
        let word;
        (word, self.rest) = self.rest.split_at(self.rest.find(DELIMITERS)?);
        Some(word.trim()).filter(|it| !it.is_empty() && !it.contains(['"', '\'', '<', '\n']))
    }

    /// Reads a string, and tells whether there was one.
    fn string(&mut self) -> Option<bool> {
        let text = self.rest.trim_start();
        if let Some((quote, inside)) = self.quote.and_then(|it| Some((it, text.strip_prefix(it)?)))
        {
            let raw;
            (raw, self.rest) = inside.split_once(quote)?;
            self.json += &Value::from(raw).to_string();
            return Some(true);
        }
        let mut characters = text.chars();
        let Some(quote @ ('"' | '\'')) = characters.next() else {
            return Some(false);
        };
        // Some templates escape nothing, so an apostrophe ends a string only where that can end.
        let can_end = |rest: &str| quote == '"' || rest.trim_start().starts_with(DELIMITERS);
        self.json.push('"');
        loop {
            match characters.next()? {
                it if it == quote && can_end(characters.as_str()) => break,
                '"' => self.json += "\\\"",
                '\\' => match characters.next()? {
                    '\'' => self.json.push('\''),
                    'x' => self.json += "\\u00",
                    it if "\"\\bfnrtu".contains(it) => self.json.extend(['\\', it]),
                    // Python keeps the backslash of an escape that it does not know.
                    it => self.json.extend(['\\', '\\', it]),
                },
                it => self.json.push(it),
            }
        }
        self.json.push('"');
        self.rest = characters.as_str();
        Some(true)
    }
}

/// `calls` have a `name` and `arguments`.
pub fn write(calls: impl Iterator<Item = Value>, syntax: &Invocations) -> String {
    let Invocations {
        block,
        list,
        name,
        end,
        ..
    } = syntax;
    let written = calls.map(|call| {
        let (function, arguments) = (
            call["name"].as_str().unwrap_or_default(),
            &call["arguments"],
        );
        let arguments =
            (syntax.notation.as_ref()).map_or_else(|| spaced(arguments), |it| it.write(arguments));
        [name.open, function, name.close, &arguments, end].concat()
    });
    let between = match syntax.shares_block() {
        true => syntax.separator.into(),
        false => [block.close, block.open].concat(),
    };
    let written = Vec::from_iter(written).join(&between);
    [block.open, list.open, &written, list.close, block.close].concat()
}

impl Notation {
    fn write(&self, arguments: &Value) -> String {
        let member = |(key, value): (&String, &Value)| {
            let literal = match (value, self.quote) {
                (Value::String(text), Some(quote)) => [quote, text, quote].concat(),
                (Value::Bool(true), None) => "True".into(),
                (Value::Bool(false), None) => "False".into(),
                (Value::Null, None) => "None".into(),
                _ => spaced(value),
            };
            [key, self.assign, &literal].concat()
        };
        let members = Vec::from_iter(arguments.as_object().into_iter().flatten().map(member));
        [
            self.brackets.open,
            &members.join(self.comma),
            self.brackets.close,
        ]
        .concat()
    }
}
