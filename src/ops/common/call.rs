//! How model specs call operations, and a function's view of its arguments.

use std::any::Any;
use std::sync::Arc;

use super::term::{Outcome, Term};
use super::{Builder, Op, WIDEST_ROW};
use crate::ir::{Norm, Value, Weights};
use crate::ops::KINDS;
use crate::ops::rows::Pending;

pub struct Function {
    pub name: &'static str,
    /// Each may be given by position or by name. One that is left out is [`Term::None`].
    pub parameters: &'static [&'static str],
    pub build: fn(&mut Call) -> Outcome<Term>,
}

impl Builder {
    pub fn functions() -> impl Iterator<Item = &'static Function> {
        KINDS.iter().flat_map(|kind| kind.functions)
    }

    pub fn call(
        &mut self,
        name: &str,
        positional: Vec<Term>,
        named: Vec<(&str, Term)>,
    ) -> Outcome<Term> {
        let function = Self::functions().find(|it| it.name == name);
        let function = function.ok_or_else(|| format!("there is no function `{name}`"))?;
        (function.build)(&mut Call::new(self, function, positional, named)?)
    }
}

/// A type that an argument can be read as.
pub trait Argument: Sized {
    const EXPECTED: &str;

    fn read(term: &Term) -> Option<Self>;
}

pub struct Call<'a> {
    pub builder: &'a mut Builder,
    function: &'static Function,
    arguments: Vec<Term>,
}

impl<'a> Call<'a> {
    pub(super) fn new(
        builder: &'a mut Builder,
        function: &'static Function,
        positional: Vec<Term>,
        named: Vec<(&str, Term)>,
    ) -> Outcome<Self> {
        let Function {
            name, parameters, ..
        } = function;
        let misfit = |what: &str| format!("`{name}` takes {}, {what}", parameters.join(", "));
        if positional.len() > parameters.len() {
            return Err(misfit(&format!("but has {} arguments", positional.len())));
        }
        let mut arguments = Vec::from_iter(positional.into_iter().map(Some));
        arguments.resize(parameters.len(), None);
        for (key, term) in named {
            let index = parameters.iter().position(|it| *it == key);
            let index = index.ok_or_else(|| misfit(&format!("and no `{key}`")))?;
            if arguments[index].replace(term).is_some() {
                return Err(format!("`{name}` is given `{key}` twice"));
            }
        }
        let arguments = arguments.into_iter().map(|it| it.unwrap_or(Term::None));
        Ok(Self {
            builder,
            function,
            arguments: arguments.collect(),
        })
    }

    pub fn name(&self) -> &'static str {
        self.function.name
    }

    pub fn term(&self, parameter: &str) -> &Term {
        let index = self
            .function
            .parameters
            .iter()
            .position(|it| *it == parameter);
        &self.arguments[index.expect("a function asks only for its own parameters")]
    }

    pub fn get<T: Argument>(&self, parameter: &str) -> Outcome<T> {
        let term = self.term(parameter);
        T::read(term).ok_or_else(|| {
            let found = match term {
                Term::Number(number) => number.to_string(),
                Term::Text(text) => format!("{text:?}"),
                other => other.kind().into(),
            };
            self.fault(parameter, &format!("must be {}, not {found}", T::EXPECTED))
        })
    }

    pub fn optional<T: Argument>(&self, parameter: &str) -> Outcome<Option<T>> {
        match self.term(parameter) {
            Term::None => Ok(None),
            _ => self.get(parameter).map(Some),
        }
    }

    /// A row, which is computed now if it is pending.
    pub fn value(&mut self, parameter: &str) -> Outcome<Value> {
        self.get::<Pending>(parameter)?.settle(self.builder)
    }

    pub fn vector(&self, parameter: &str, length: usize) -> Outcome<Arc<[f32]>> {
        let vector: Arc<[f32]> = self.get(parameter)?;
        match vector.len() {
            found if found == length => Ok(vector),
            found => Err(self.fault(parameter, &format!("has {found} values, not {length}"))),
        }
    }

    pub fn optional_vector(&self, parameter: &str, length: usize) -> Outcome<Option<Arc<[f32]>>> {
        match self.term(parameter) {
            Term::None => Ok(None),
            _ => self.vector(parameter, length).map(Some),
        }
    }

    /// With the weights in `parameter`, and the call's `epsilon`.
    pub fn norm(&self, parameter: &str, length: usize) -> Outcome<Norm> {
        Ok(Norm {
            weight: self.vector(parameter, length)?,
            epsilon: self.epsilon()?,
        })
    }

    pub fn optional_norm(&self, parameter: &str, length: usize) -> Outcome<Option<Norm>> {
        match self.term(parameter) {
            Term::None => Ok(None),
            _ => self.norm(parameter, length).map(Some),
        }
    }

    pub fn epsilon(&self) -> Outcome<f32> {
        match self.get::<f32>("epsilon")? {
            epsilon @ 0.0.. => Ok(epsilon),
            _ => Err(self.fault("epsilon", "must not be negative")),
        }
    }

    /// The one of `choices` that `parameter` names. The first is the default.
    pub fn choice<T: Copy>(&self, parameter: &str, choices: &[(&str, T)]) -> Outcome<T> {
        let given = self.optional::<Arc<str>>(parameter)?;
        let given = given.as_deref().unwrap_or(choices[0].0);
        let found = choices.iter().find(|(name, _)| *name == given);
        found.map(|&(_, choice)| choice).ok_or_else(|| {
            let names = Vec::from_iter(choices.iter().map(|(name, _)| format!("{name:?}")));
            self.fault(
                parameter,
                &format!("must be {}, not {given:?}", names.join(" or ")),
            )
        })
    }

    /// Appends `op`, and gives its output, if it has one.
    pub fn emit(&mut self, op: impl Op, inputs: Vec<Value>) -> Outcome<Term> {
        let outputs = self.builder.push(op, inputs);
        let outputs = outputs.map_err(|cause| format!("in `{}`, {cause}", self.name()))?;
        Ok((outputs.first()).map_or(Term::None, |&value| self.builder.row(value)))
    }

    pub fn fault(&self, parameter: &str, what: &str) -> String {
        format!("in `{}`, `{parameter}` {what}", self.name())
    }
}

/// Implements [`Argument`] for a type, from the terms that match a pattern.
macro_rules! argument {
    ($kind:ty, $expected:literal, $pattern:pat => $value:expr) => {
        impl Argument for $kind {
            const EXPECTED: &str = $expected;

            fn read(term: &Term) -> Option<Self> {
                match term {
                    $pattern => $value,
                    _ => None,
                }
            }
        }
    };
}

argument!(bool, "true or false", Term::Flag(flag) => Some(*flag));
argument!(Arc<str>, "text", Term::Text(text) => Some(text.clone()));
argument!(Weights, "a matrix", Term::Weights(weights) => Some(weights.clone()));
argument!(Pending, "a row", Term::Row(row) => Some(row.clone()));
argument!(f32, "a finite number", Term::Number(x) => Some(*x as f32).filter(|x| x.is_finite()));
argument!(usize, "a whole number from 1 to 16777216", Term::Number(x) => {
    (x.fract() == 0.0 && (1.0..=WIDEST_ROW as f64).contains(x)).then_some(*x as usize)
});
argument!(Arc<[f64]>, "a vector of finite numbers", Term::Vector(values) => {
    values.iter().all(|x| x.is_finite()).then(|| values.clone())
});
argument!(Arc<[f32]>, "a vector", Term::Vector(values) => {
    Some(values.iter().map(|&x| x as f32).collect())
});

/// What a function can give as a [`Term::Object`].
pub trait Object: Any + Clone + Send + Sync {
    const KIND: &str;

    fn into_term(self) -> Term {
        Term::Object(Self::KIND, Arc::new(self))
    }
}

impl<T: Object> Argument for T {
    const EXPECTED: &str = T::KIND;

    fn read(term: &Term) -> Option<Self> {
        match term {
            Term::Object(_, object) => object.downcast_ref().cloned(),
            _ => None,
        }
    }
}
