//! Translates GBNF, the notation for grammars of llama.cpp's clients, into Lark.
//!
//! GBNF matches characters. llguidance is only quick with lexemes, which are regular expressions that
//! take as much text as they can and never give any back. So each part of a grammar that does not
//! recurse becomes one lexeme, unless that could swallow the start of what follows it.

mod parse;

use std::collections::HashMap;
use std::ops::{BitOr, BitOrAssign};

use super::lark::literal;
use crate::error::Result;
use parse::Expression;

/// Whether a client's grammar is GBNF, and not Lark.
pub fn is_gbnf(source: &str) -> bool {
    let head = |line: &str| Some(line.split_once(':')?.1.starts_with(":="));
    let mut rules = source
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'));
    rules.find_map(head) == Some(true)
}

pub fn to_lark(source: &str, named_tokens: &HashMap<String, u32>) -> Result<String> {
    let rules = parse::rules(source, named_tokens)?;
    let mut translator = Translator {
        shapes: vec![Shape::default(); rules.len()],
        follows: vec![None; rules.len()],
        lexemes: Vec::new(),
        splits_texts: false,
        has_changed: true,
    };
    // Most rules are numbered after the first that uses them, so few rounds are needed.
    while std::mem::take(&mut translator.has_changed) {
        for (index, body) in rules.iter().enumerate().rev() {
            let shape = translator.shapes[index].joined(translator.shape(body));
            translator.has_changed |= shape != translator.shapes[index];
            translator.shapes[index] = shape;
        }
    }
    loop {
        let start = translator.rule(&Expression::Rule(0), Characters::default());
        let mut lines = vec![format!("start: {start}")];
        for (index, body) in rules.iter().enumerate() {
            if translator.shapes[index].is_regular {
                lines.push(format!("T{index}: {}", lexeme(body)));
            }
            if let Some(follow) = translator.follows[index] {
                lines.push(format!("r{index}: {}", translator.rule(body, follow)));
            }
        }
        let lexemes = translator.lexemes.drain(..).enumerate();
        lines.extend(lexemes.map(|(index, body)| format!("L{index}: {body}")));
        if !std::mem::take(&mut translator.has_changed) {
            return Ok(lines.join("\n"));
        }
    }
}

/// A set with a bit for each ASCII character. All others share the last.
#[derive(Clone, Copy, Default, PartialEq)]
struct Characters(u128);

impl Characters {
    const BEYOND_ASCII: u32 = 127;

    fn range(first: char, last: char) -> Self {
        let bit = |character: char| u32::from(character).min(Self::BEYOND_ASCII);
        Self((u128::MAX << bit(first)) & (u128::MAX >> (Self::BEYOND_ASCII - bit(last))))
    }

    fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    fn when(self, condition: bool) -> Self {
        Self(if condition { self.0 } else { 0 })
    }
}

impl BitOr for Characters {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Characters {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

/// What the texts that an expression matches look like. The sets may be too large, never too small.
#[derive(Clone, Copy, Default, PartialEq)]
struct Shape {
    /// It neither recurses nor names tokens.
    is_regular: bool,
    may_be_empty: bool,
    first: Characters,
    /// Those that can make a longer match of a match.
    further: Characters,
    all: Characters,
}

impl Shape {
    fn empty() -> Self {
        Self {
            is_regular: true,
            may_be_empty: true,
            ..Self::default()
        }
    }

    fn character(set: Characters) -> Self {
        Self {
            is_regular: true,
            first: set,
            all: set,
            ..Self::default()
        }
    }

    /// All that is known from either.
    fn joined(self, other: Self) -> Self {
        Self {
            is_regular: self.is_regular || other.is_regular,
            may_be_empty: self.may_be_empty || other.may_be_empty,
            first: self.first | other.first,
            further: self.further | other.further,
            all: self.all | other.all,
        }
    }

    fn or(self, other: Self) -> Self {
        let mut shape = self.joined(other);
        shape.is_regular = self.is_regular && other.is_regular;
        shape.further |= shape.first.when(shape.may_be_empty);
        shape.further |= shape.all.when(self.first.meets(other.first));
        shape
    }

    fn then(self, next: Self) -> Self {
        let all = self.all | next.all;
        Self {
            is_regular: self.is_regular && next.is_regular,
            may_be_empty: self.may_be_empty && next.may_be_empty,
            first: self.first | next.first.when(self.may_be_empty),
            further: next.further
                | self.further.when(next.may_be_empty)
                | all.when(self.further.meets(next.first)),
            all,
        }
    }
}

struct Translator {
    shapes: Vec<Shape>,
    /// For each rule that the parser must see, the characters that can follow it.
    follows: Vec<Option<Characters>>,
    /// The lexemes that are only part of a rule.
    lexemes: Vec<String>,
    /// Once a lexeme has been taken apart, its characters compete with those of the texts around it.
    splits_texts: bool,
    has_changed: bool,
}

impl Translator {
    fn shape(&self, expression: &Expression) -> Shape {
        match expression {
            Expression::Text(text) => (text.chars())
                .map(|it| Shape::character(Characters::range(it, it)))
                .fold(Shape::empty(), Shape::then),
            Expression::Class { ranges, negated } => {
                let sets = ranges.iter().map(|&(a, b)| Characters::range(a, b));
                let set = sets.fold(Characters::default(), BitOr::bitor);
                Shape::character(match negated {
                    true => Characters(!set.0 | 1 << Characters::BEYOND_ASCII),
                    false => set,
                })
            }
            Expression::Tokens(_) => Shape::default(),
            Expression::Rule(index) => self.shapes[*index],
            Expression::Sequence(items) => {
                (items.iter().map(|it| self.shape(it))).fold(Shape::empty(), Shape::then)
            }
            Expression::Choice(options) => (options.iter().map(|it| self.shape(it)))
                .reduce(Shape::or)
                .unwrap_or_default(),
            Expression::Repeat { item, least, most } => {
                let once = self.shape(item);
                let mut shape = if *most == Some(1) {
                    once
                } else {
                    once.then(once)
                };
                shape.may_be_empty |= *least == 0;
                shape.further |= shape.first.when(*most != Some(*least));
                shape
            }
        }
    }

    /// `expression` as the parser's, where one of `follow` may come next.
    fn rule(&mut self, expression: &Expression, follow: Characters) -> String {
        let shape = self.shape(expression);
        let is_lexeme = shape.is_regular && !shape.further.meets(follow);
        if shape.is_regular && !is_lexeme && !self.splits_texts {
            (self.splits_texts, self.has_changed) = (true, true);
        }
        match expression {
            Expression::Text(text) if self.splits_texts && !text.is_empty() => {
                let characters = text.split_inclusive(|_| true);
                format!("({})", Vec::from_iter(characters.map(literal)).join(" "))
            }
            Expression::Text(_) | Expression::Class { .. } => lexeme(expression),
            Expression::Tokens(tokens) => tokens.clone(),
            Expression::Rule(index) if is_lexeme => format!("T{index}"),
            _ if is_lexeme => {
                self.lexemes.push(lexeme(expression));
                format!("L{}", self.lexemes.len() - 1)
            }
            Expression::Rule(index) => {
                let known = Some(self.follows[*index].unwrap_or_default() | follow);
                self.has_changed |= known != self.follows[*index];
                self.follows[*index] = known;
                format!("r{index}")
            }
            Expression::Sequence(items) => {
                let (mut follow, mut parts) = (follow, Vec::new());
                for item in items.iter().rev() {
                    parts.push(self.rule(item, follow));
                    let shape = self.shape(item);
                    follow = shape.first | follow.when(shape.may_be_empty);
                }
                parts.reverse();
                sequence(parts)
            }
            Expression::Choice(options) => choice(options.iter().map(|it| self.rule(it, follow))),
            Expression::Repeat { item, least, most } => {
                let again = shape.first.when(*most != Some(1));
                repeated(item, self.rule(item, follow | again), *least, *most)
            }
        }
    }
}

/// `expression`, which is regular, as the lexer's.
fn lexeme(expression: &Expression) -> String {
    match expression {
        Expression::Text(text) => literal(text),
        Expression::Class { ranges, negated } => {
            let range =
                |&(a, b): &(char, char)| format!("\\x{{{:x}}}-\\x{{{:x}}}", a as u32, b as u32);
            let not = if *negated { "^" } else { "" };
            format!("/[{not}{}]/", String::from_iter(ranges.iter().map(range)))
        }
        Expression::Tokens(tokens) => tokens.clone(),
        Expression::Rule(index) => format!("T{index}"),
        Expression::Sequence(items) => sequence(items.iter().map(lexeme).collect()),
        Expression::Choice(options) => choice(options.iter().map(lexeme)),
        Expression::Repeat { item, least, most } => repeated(item, lexeme(item), *least, *most),
    }
}

fn sequence(parts: Vec<String>) -> String {
    match parts.is_empty() {
        true => literal(""),
        false => parts.join(" "),
    }
}

fn choice(options: impl Iterator<Item = String>) -> String {
    format!("({})", Vec::from_iter(options).join(" | "))
}

/// `text` is the translation of `item`.
fn repeated(item: &Expression, text: String, least: u32, most: Option<u32>) -> String {
    let bounds = format!(
        "{{{least},{}}}",
        most.map_or(String::new(), |it| it.to_string())
    );
    match item {
        Expression::Repeat { .. } => format!("({text}){bounds}"),
        _ => text + &bounds,
    }
}
