//! Reads the entries of a model spec's tables as definitions.

use toml::{Spanned, Value};

use super::Definition;
use super::syntax::{self, Statement, Syntax};
use crate::error::Result;
use crate::spec::source::{Entries, Formula, Source, in_file_order};

pub(super) fn definitions(entries: &Entries<Formula>, source: &Source) -> Result<Vec<Definition>> {
    let mut definitions = Vec::<Definition>::new();
    for (key, formula) in in_file_order(entries) {
        let (name, parameters) =
            syntax::signature(key.get_ref()).or_else(|fault| source.fail(key, fault))?;
        if definitions.iter().any(|it| it.name == name) {
            return source.fail(key, format!("`{name}` is defined twice"));
        }
        definitions.push(definition((name, parameters), (key, formula), source)?);
    }
    Ok(definitions)
}

pub(super) fn definition(
    (name, parameters): (String, Option<Vec<String>>),
    (key, formula): (&Spanned<String>, &Formula),
    source: &Source,
) -> Result<Definition> {
    let constant = |value| {
        vec![Statement {
            target: None,
            value,
            location: source.locate(formula),
        }]
    };
    let body = match *formula.get_ref() {
        Value::String(ref text) => syntax::statements(text, source.locate_lines(formula))?,
        Value::Integer(number) => constant(Syntax::Number(number as f64)),
        Value::Float(number) => constant(Syntax::Number(number)),
        Value::Boolean(flag) => constant(Syntax::Flag(flag)),
        _ => {
            let message = "expected a number, true, false, or an expression in quotes";
            return source.fail(key, message);
        }
    };
    Ok(Definition {
        name,
        parameters,
        body: body.into(),
        inherited: None,
        location: source.locate(key),
    })
}
