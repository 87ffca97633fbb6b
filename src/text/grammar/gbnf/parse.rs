//! Reads GBNF into rules.

use std::collections::HashMap;

use crate::error::{Error, Result};

const MOST_RULES: usize = 2000;
/// Each level takes up to two of the 30 that llguidance reads.
const MOST_DEPTH: usize = 14;

pub enum Expression {
    Text(String),
    /// One character, within one of the inclusive ranges or outside them all.
    Class {
        ranges: Vec<(char, char)>,
        negated: bool,
    },
    /// A set of tokens, as Lark writes it.
    Tokens(String),
    /// An index into the rules.
    Rule(usize),
    Sequence(Vec<Expression>),
    Choice(Vec<Expression>),
    Repeat {
        item: Box<Expression>,
        least: u32,
        most: Option<u32>,
    },
}

/// The root is the first.
pub fn rules(source: &str, named_tokens: &HashMap<String, u32>) -> Result<Vec<Expression>> {
    let mut parser = Parser {
        rest: source,
        named_tokens,
        names: HashMap::from([("root", 0)]),
    };
    parser.rules().map_err(|fault| {
        let line = 1 + source[..source.len() - parser.rest.len()]
            .matches('\n')
            .count();
        Error::Usage(format!(
            "the grammar is not valid GBNF: line {line}: {fault}"
        ))
    })
}

type Parsed<T> = std::result::Result<T, String>;

struct Parser<'a> {
    rest: &'a str,
    named_tokens: &'a HashMap<String, u32>,
    names: HashMap<&'a str, usize>,
}

impl<'a> Parser<'a> {
    fn rules(&mut self) -> Parsed<Vec<Expression>> {
        let mut bodies = HashMap::new();
        loop {
            self.skip_space();
            if self.rest.is_empty() {
                break;
            }
            let rule = self.name()?;
            self.expect("::=")?;
            bodies.insert(rule, self.choice(0)?);
        }
        let mut names: Vec<_> = self.names.iter().collect();
        names.sort_by_key(|(_, rule)| **rule);
        let body = |(name, rule)| {
            bodies
                .remove(rule)
                .ok_or(format!("no rule defines `{name}`"))
        };
        names.into_iter().map(body).collect()
    }

    fn skip_space(&mut self) {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.take_while(|it| it != '\n');
            self.rest = self.rest.trim_start();
        }
    }

    fn take_while(&mut self, keeps: impl Fn(char) -> bool) -> &'a str {
        let taken;
        (taken, self.rest) =
            (self.rest).split_at(self.rest.len() - self.rest.trim_start_matches(keeps).len());
        taken
    }

    fn takes(&mut self, mark: &str) -> bool {
        let rest = self.rest.strip_prefix(mark);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    fn takes_after_space(&mut self, mark: &str) -> bool {
        self.skip_space();
        self.takes(mark)
    }

    fn expect(&mut self, mark: &str) -> Parsed<()> {
        (self.takes_after_space(mark).then_some(())).ok_or(format!("expected `{mark}`"))
    }

    fn name(&mut self) -> Parsed<usize> {
        let (name, count) = (self.take_while(is_in_name), self.names.len());
        match *self.names.entry(name).or_insert(count) {
            _ if name.is_empty() => Err("expected a name, a string, a class or a group".into()),
            MOST_RULES => Err(format!("it is over the limit of {MOST_RULES} rules")),
            rule => Ok(rule),
        }
    }

    fn choice(&mut self, depth: usize) -> Parsed<Expression> {
        if depth > MOST_DEPTH {
            return Err(format!(
                "it is over the limit of {MOST_DEPTH} nested groups"
            ));
        }
        let mut options = vec![self.sequence(depth)?];
        while self.takes_after_space("|") {
            options.push(self.sequence(depth)?);
        }
        Ok(Expression::Choice(options))
    }

    fn sequence(&mut self, depth: usize) -> Parsed<Expression> {
        let mut items = Vec::new();
        loop {
            self.skip_space();
            let after_name = self.rest.trim_start_matches(is_in_name).trim_start();
            if self.rest.is_empty()
                || self.rest.starts_with(['|', ')'])
                || after_name.starts_with("::=")
            {
                return Ok(Expression::Sequence(items));
            }
            let mut item = self.item(depth)?;
            for _ in 0..MOST_DEPTH {
                let Some((least, most)) = self.repetition()? else {
                    break;
                };
                item = Expression::Repeat {
                    item: Box::new(item),
                    least,
                    most,
                };
            }
            items.push(item);
        }
    }

    fn item(&mut self, depth: usize) -> Parsed<Expression> {
        if self.takes("\"") {
            let mut text = String::new();
            while !self.takes("\"") {
                text.push(self.character()?);
            }
            Ok(Expression::Text(text))
        } else if self.takes("[") {
            self.class()
        } else if self.takes(".") {
            Ok(Expression::Class {
                ranges: vec![('\0', char::MAX)],
                negated: false,
            })
        } else if self.takes("(") {
            let group = self.choice(depth + 1)?;
            self.expect(")").map(|()| group)
        } else if self.rest.starts_with(['<', '!']) {
            self.tokens()
        } else {
            self.name().map(Expression::Rule)
        }
    }

    fn class(&mut self) -> Parsed<Expression> {
        let (negated, mut ranges) = (self.takes("^"), Vec::new());
        while !self.takes("]") {
            let first = self.character()?;
            let is_range = !self.rest.starts_with("-]") && self.takes("-");
            let last = if is_range { self.character()? } else { first };
            if last < first {
                return Err("a range of characters runs backwards".into());
            }
            ranges.push((first, last));
        }
        match ranges.is_empty() {
            true => Err("a class is empty".into()),
            false => Ok(Expression::Class { ranges, negated }),
        }
    }

    fn character(&mut self) -> Parsed<char> {
        let mut characters = self.rest.chars();
        let mut next = || characters.next().ok_or("a string or a class does not end");
        let character = match next()? {
            '\\' => match next()? {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                kind @ ('x' | 'u' | 'U') => {
                    let count = match kind {
                        'x' => 2,
                        'u' => 4,
                        _ => 8,
                    };
                    let digits = (0..count).map(|_| next()).collect::<Result<String, _>>()?;
                    let code = u32::from_str_radix(&digits, 16).ok();
                    (code.and_then(char::from_u32))
                        .ok_or(format!("`\\{kind}{digits}` is no character"))?
                }
                mark if mark.is_ascii_punctuation() => mark,
                other => return Err(format!("`\\{other}` is no escape")),
            },
            plain => plain,
        };
        self.rest = characters.as_str();
        Ok(character)
    }

    /// `<[7,9-12]>` or `<name>`, or with a `!` before it any other token.
    fn tokens(&mut self) -> Parsed<Expression> {
        let not = if self.takes("!") { "^" } else { "" };
        let name = self.take_while(|it| it != '>' && it != '\n').to_owned() + ">";
        self.expect(">")?;
        let is_list = |ids: &&str| {
            ids.chars()
                .all(|it| it.is_ascii_digit() || "-,".contains(it))
        };
        let listed = (name.strip_prefix("<[").and_then(|it| it.strip_suffix("]>"))).filter(is_list);
        let named = || self.named_tokens.get(&name).map(u32::to_string);
        let ids = (listed.map(Into::into).or_else(named)).ok_or(format!("`{name}` is no token"))?;
        Ok(Expression::Tokens(format!("<[{not}{ids}]>")))
    }

    fn repetition(&mut self) -> Parsed<Option<(u32, Option<u32>)>> {
        for (mark, bounds) in [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))] {
            if self.takes_after_space(mark) {
                return Ok(Some(bounds));
            }
        }
        if !self.takes("{") {
            return Ok(None);
        }
        let least = self.count()?.ok_or("expected a number")?;
        let most = match self.takes_after_space(",") {
            true => self.count()?,
            false => Some(least),
        };
        self.expect("}").map(|()| Some((least, most)))
    }

    fn count(&mut self) -> Parsed<Option<u32>> {
        self.skip_space();
        match self.take_while(|it| it.is_ascii_digit()) {
            "" => Ok(None),
            digits => digits
                .parse()
                .map(Some)
                .map_err(|_| "a count is too large".into()),
        }
    }
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '-' | '_')
}
