//! Evaluates a model spec's definitions, which adds their operations to a graph.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Arc;

use super::fault::{Evaluated, Fault};
use super::functions::{self, Context, operation_of};
use super::names::{Identity, Meaning, Names};
use super::settings::Settings;
use super::tensors::Tensors;
use crate::error::Result;
use crate::ops::{Builder, Term};
use crate::spec::model::{Definition, Syntax};
use crate::spec::{Format, Location, Specs};

/// Expressions evaluated for one layer. The built-in specs take about a thousand.
const MOST_STEPS: usize = 50_000;
/// Counted through all the calls under way. It bounds the stack.
const DEEPEST_NESTING: usize = 256;
const LONGEST_TEXT: usize = 1024;

pub struct Evaluator<'m> {
    pub names: &'m Names<'m>,
    pub settings: Settings<'m>,
    pub tensors: Tensors<'m>,
    pub builder: Builder,
    /// For weights that have to be decoded.
    pub floats: Arc<Format>,
    /// Values and tensors, each with whether it holds for this layer only.
    known: HashMap<Identity, (Term, bool)>,
    steps: usize,
    nesting: usize,
    /// How many calls have given a row.
    rows: usize,
}

/// The variables of one call.
#[derive(Default)]
pub struct Frame<'m> {
    pub within: Option<&'m Definition>,
    pub variables: Vec<(&'m str, Term)>,
}

impl<'m> Evaluator<'m> {
    pub fn new(
        names: &'m Names<'m>,
        settings: Settings<'m>,
        tensors: Tensors<'m>,
        specs: &Specs,
    ) -> Result<Self> {
        Ok(Self {
            names,
            settings,
            tensors,
            builder: Builder::default(),
            floats: specs.format("F32")?,
            known: HashMap::new(),
            steps: 0,
            nesting: 0,
            rows: 0,
        })
    }

    pub fn enter(&mut self, layer: usize) {
        self.settings.enter(layer);
        self.known.retain(|_, (_, by_layer)| !*by_layer);
        self.steps = 0;
    }

    /// For a part of the graph that runs on other tokens than the parts before it.
    pub fn forget(&mut self) {
        self.known.clear();
    }

    /// What the spec defines as `name`. A function is given `argument`.
    pub fn entry(&mut self, name: &str, argument: Option<Term>) -> Evaluated<Term> {
        let wanted = argument.as_ref().map(|_| 1);
        let meaning = Meaning::of(self.names.model, name, None);
        match meaning.filter(|it| it.parameters().map(<[_]>::len) == wanted) {
            Some(Meaning::Definition(function)) if wanted.is_some() => {
                self.run(function, Some(function), Vec::from_iter(argument))
            }
            Some(meaning) => self.value(meaning),
            None => {
                let parameters = if wanted.is_some() { "(x)" } else { "" };
                Err(format!("the spec must define `{name}{parameters}`").into())
            }
        }
    }

    pub fn blame(&self, line: &'m Location) -> impl Fn(Fault) -> Fault + use<'m> {
        let family = &self.names.model.location;
        move |fault| fault.through(line, family)
    }

    pub fn run(
        &mut self,
        definition: &'m Definition,
        within: Option<&'m Definition>,
        arguments: Vec<Term>,
    ) -> Evaluated<Term> {
        let operates = self.names.operates(definition);
        let mut frame = Frame {
            within,
            variables: Vec::new(),
        };
        for (name, term) in definition.parameters.iter().flatten().zip(arguments) {
            frame.variables.push((name, self.bind(term, operates)?));
        }
        let mut last = Term::None;
        for statement in &*definition.body {
            let computes = operates && statement.target.is_some();
            last = (self.evaluate(&statement.value, &frame))
                .and_then(|term| self.bind(term, computes))
                .map_err(self.blame(&statement.location))?;
            (frame.variables).extend(statement.target.as_deref().map(|it| (it, last.clone())));
        }
        Ok(last)
    }

    fn bind(&mut self, term: Term, computes: bool) -> Evaluated<Term> {
        match computes {
            true => Ok(self.builder.settle(term)?),
            false => Ok(term),
        }
    }

    /// Evaluated once, or once for each layer if it reads the layer's number.
    fn value(&mut self, meaning: Meaning<'m>) -> Evaluated<Term> {
        let outer_by_layer = self.settings.by_layer.replace(false);
        let result = match (self.known.get(&meaning.identity()), meaning) {
            (Some((term, by_layer)), _) => {
                self.settings.by_layer.set(*by_layer);
                Ok(term.clone())
            }
            (None, Meaning::Definition(value)) => {
                (self.run(value, Some(value), Vec::new())).and_then(|term| self.bind(term, true))
            }
            (None, Meaning::Tensor(name, spec)) => {
                self.tensor(name, spec).map_err(self.blame(&spec.location))
            }
        };
        let by_layer = self.settings.by_layer.get();
        self.settings.by_layer.set(by_layer || outer_by_layer);
        if let Ok(term) = &result {
            (self.known).insert(meaning.identity(), (term.clone(), by_layer));
        }
        result
    }

    pub fn evaluate(&mut self, syntax: &'m Syntax, frame: &Frame<'m>) -> Evaluated<Term> {
        self.steps += 1;
        if self.steps > MOST_STEPS {
            return Err(format!("a layer takes more than {MOST_STEPS} steps to evaluate").into());
        }
        if self.nesting == DEEPEST_NESTING {
            return Err(format!("expressions nest more than {DEEPEST_NESTING} deep").into());
        }
        self.nesting += 1;
        let result = self.step(syntax, frame);
        self.nesting -= 1;
        result
    }

    fn step(&mut self, syntax: &'m Syntax, frame: &Frame<'m>) -> Evaluated<Term> {
        Ok(match syntax {
            Syntax::None => Term::None,
            Syntax::Flag(flag) => Term::Flag(*flag),
            Syntax::Number(number) => Term::Number(*number),
            Syntax::Literal(text) => Term::Text(text.clone()),
            Syntax::Index => Term::Number(self.settings.layer() as f64),
            Syntax::Name(name) => match frame.variables.iter().rfind(|it| it.0 == name) {
                Some((_, term)) => term.clone(),
                None => {
                    let meaning = Meaning::of(self.names.model, name, frame.within);
                    self.value(meaning.expect("every name was checked"))?
                }
            },
            Syntax::Text(pieces) => Term::Text(self.join(pieces, frame)?.into()),
            Syntax::Vector(elements) => {
                let elements = elements.iter().map(|it| self.number(it, frame));
                Term::Vector(elements.collect::<Evaluated<_>>()?)
            }
            Syntax::Call {
                function,
                positional,
                named,
            } => self.call(function, positional, named, frame)?,
            Syntax::If(parts) => {
                let branch = if self.flag(&parts[0], frame)? { 1 } else { 2 };
                self.evaluate(&parts[branch], frame)?
            }
            Syntax::Fallback(parts) => match self.attempt(&parts[0], frame)? {
                Some(term) => term,
                None => self.evaluate(&parts[1], frame)?,
            },
            Syntax::Has(value) => Term::Flag(self.attempt(value, frame)?.is_some()),
            Syntax::Require(parts) => match self.flag(&parts[0], frame)? {
                true => Term::Flag(true),
                false => return Err(self.join(&parts[1..], frame).map_err(Fault::fatal)?.into()),
            },
        })
    }

    /// `None` if the file lacks what it needs. Operations cannot be taken back, so after one that
    /// is an error too.
    fn attempt(&mut self, syntax: &'m Syntax, frame: &Frame<'m>) -> Evaluated<Option<Term>> {
        let rows = self.rows;
        match self.evaluate(syntax, frame) {
            Err(fault) if fault.is_absence && self.rows == rows => Ok(None),
            result => result.map(Some),
        }
    }

    fn call(
        &mut self,
        function: &str,
        positional: &'m [Syntax],
        named: &'m [(String, Syntax)],
        frame: &Frame<'m>,
    ) -> Evaluated<Term> {
        let mut arguments = Vec::new();
        for syntax in positional {
            arguments.push(self.evaluate(syntax, frame)?);
        }
        let meaning = Meaning::of(self.names.model, function, frame.within);
        if let Some(Meaning::Definition(definition)) = meaning {
            return self.run(definition, Some(definition), arguments);
        }
        if let Some(built_in) = functions::named(function) {
            let context = Context {
                settings: &self.settings,
                tensors: &self.tensors,
                floats: &self.floats,
            };
            return built_in(&context, &arguments);
        }
        let mut by_name = Vec::new();
        for (key, syntax) in named {
            by_name.push((&**key, self.evaluate(syntax, frame)?));
        }
        let result = (self.builder).call(operation_of(function), arguments, by_name)?;
        self.rows += usize::from(matches!(result, Term::Row(_)));
        Ok(result)
    }

    pub fn flag(&mut self, syntax: &'m Syntax, frame: &Frame<'m>) -> Evaluated<bool> {
        match self.evaluate(syntax, frame)? {
            Term::Flag(flag) => Ok(flag),
            other => Err(format!("a condition must be true or false, not {}", other.kind()).into()),
        }
    }

    pub fn number(&mut self, syntax: &'m Syntax, frame: &Frame<'m>) -> Evaluated<f64> {
        match self.evaluate(syntax, frame)? {
            Term::Number(number) => Ok(number),
            other => Err(format!("expected a number, found {}", other.kind()).into()),
        }
    }

    pub fn join(&mut self, pieces: &'m [Syntax], frame: &Frame<'m>) -> Evaluated<String> {
        let mut text = String::new();
        for piece in pieces {
            _ = match self.evaluate(piece, frame)? {
                Term::Text(piece) => write!(text, "{piece}"),
                Term::Number(number) => write!(text, "{number}"),
                Term::Flag(flag) => write!(text, "{flag}"),
                other => return Err(format!("{} cannot be part of a text", other.kind()).into()),
            };
            if text.len() > LONGEST_TEXT {
                return Err(format!("a text can have up to {LONGEST_TEXT} bytes").into());
            }
        }
        Ok(text)
    }
}
