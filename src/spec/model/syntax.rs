//! Reads the statements and expressions of a model spec from their text.

use std::sync::Arc;

use crate::error::Result;
use crate::spec::Location;
use crate::spec::source::is_name_character;
use crate::spec::syntax::{self, COMPARISON_LEVEL, LEVELS, Parser, expected, tokenize};

/// Words that no definition or variable can be called.
const KEYWORDS: [&str; 8] = [
    "if", "else", "true", "false", "none", "index", "has", "require",
];

#[derive(Clone, Debug)]
pub enum Syntax {
    None,
    Flag(bool),
    Number(f64),
    Literal(Arc<str>),
    /// The number of the layer at hand.
    Index,
    Name(String),
    /// Text with expressions in braces, as the pieces to join.
    Text(Vec<Syntax>),
    Vector(Vec<Syntax>),
    /// An operator is a call of a function named by its symbol: `+`, `==`, or `[]` for an element.
    Call {
        function: String,
        positional: Vec<Syntax>,
        named: Vec<(String, Syntax)>,
    },
    /// The condition, and the values for true and for false. `&&`, `||` and `!` come to this too.
    If(Box<[Syntax; 3]>),
    /// `a ?? b`
    Fallback(Box<[Syntax; 2]>),
    Has(Box<Syntax>),
    /// The condition, and the message for when it fails.
    Require(Box<[Syntax; 2]>),
}

#[derive(Clone, Debug)]
pub struct Statement {
    /// The variable that it assigns.
    pub target: Option<String>,
    pub value: Syntax,
    pub location: Location,
}

type Parsed<T = Syntax> = Result<T, String>;

impl Syntax {
    /// The expressions directly within it.
    pub fn parts(&self) -> Vec<&Self> {
        match self {
            Self::Text(parts) | Self::Vector(parts) => parts.iter().collect(),
            Self::Call {
                positional, named, ..
            } => (positional.iter().chain(named.iter().map(|it| &it.1))).collect(),
            Self::If(parts) => parts.iter().collect(),
            Self::Fallback(parts) | Self::Require(parts) => parts.iter().collect(),
            Self::Has(part) => vec![part],
            _ => Vec::new(),
        }
    }

    pub(super) fn expression(text: &str) -> Parsed {
        Parser::whole(&tokens(text)?, conditional)
    }

    /// Expressions with commas between them.
    pub(super) fn list(text: &str) -> Parsed<Vec<Self>> {
        Parser::whole(&tokens(text)?, |parser| {
            let mut list = vec![conditional(parser)?];
            while skip(parser, ",") {
                list.push(conditional(parser)?);
            }
            Ok(list)
        })
    }

    /// What stands between the quotes of a text.
    pub(super) fn text(mut rest: &str) -> Parsed {
        let mut pieces = Vec::new();
        while let Some((before, after)) = rest.split_once('{') {
            let (inner, after) = after.split_once('}').ok_or("a `{` lacks its `}`")?;
            if inner.contains(['"', '\'']) {
                return Err("text cannot stand between braces".into());
            }
            let inner = Parser::whole(&tokens(inner)?, conditional)?;
            pieces.extend([Self::Literal(before.into()), inner]);
            rest = after;
        }
        if pieces.is_empty() {
            return Ok(Self::Literal(rest.into()));
        }
        pieces.push(Self::Literal(rest.into()));
        Ok(Self::Text(pieces))
    }

    fn call(function: &str, positional: impl Into<Vec<Self>>) -> Self {
        Self::Call {
            function: function.into(),
            positional: positional.into(),
            named: Vec::new(),
        }
    }

    fn choice(condition: Self, then: Self, otherwise: Self) -> Self {
        Self::If([condition, then, otherwise].into())
    }
}

/// One statement for each line. A line that is indented further than the first, or that starts by
/// closing a bracket, continues the one before.
pub(super) fn statements(text: &str, locate: impl Fn(usize) -> Location) -> Result<Vec<Statement>> {
    let (mut joined, mut margin) = (Vec::<(usize, String)>::new(), None);
    for (number, line) in text.lines().enumerate() {
        let content = line.trim_start();
        if content.is_empty() || content.starts_with('#') {
            continue;
        }
        let indent = line.len() - content.len();
        let continues = indent > *margin.get_or_insert(indent) || content.starts_with([')', ']']);
        match joined.last_mut() {
            Some((_, statement)) if continues => statement.extend(["\n", content]),
            _ => joined.push((number, content.into())),
        }
    }
    if joined.is_empty() {
        return Err(locate(0).error("expected an expression"));
    }
    let read = |(number, text): (usize, String)| {
        let location = locate(number);
        let (target, value) = statement(&text).map_err(|fault| location.error(fault))?;
        Ok(Statement {
            target,
            value,
            location,
        })
    };
    joined.into_iter().map(read).collect()
}

/// `name`, or `name(a, b)` for a function.
pub(super) fn signature(text: &str) -> Parsed<(String, Option<Vec<String>>)> {
    Parser::whole(&tokens(text)?, |parser| {
        let own = name(parser.take())?;
        let parameters = skip(parser, "(").then(|| until(parser, ")", |it| name(it.take())));
        Ok((own, parameters.transpose()?))
    })
}

fn statement(text: &str) -> Parsed<(Option<String>, Syntax)> {
    Parser::whole(&tokens(text)?, assignment)
}

fn tokens(text: &str) -> Parsed<Vec<&str>> {
    let mut tokens = tokenize(text, token_length)?;
    tokens.retain(|token| !token.starts_with('#'));
    Ok(tokens)
}

fn token_length(text: &str) -> usize {
    let (length, line) = (syntax::token_length(text), text.lines().next());
    let (first, rest) = text.split_at(length);
    match first {
        "#" => line.map_or(length, str::len),
        "'" | "\"" => rest.find(first).map_or(length, |end| end + 2),
        "*" | "?" if rest.starts_with(first) => 2,
        _ if starts_number(first)
            && first.ends_with(['e', 'E'])
            && rest.starts_with(['+', '-']) =>
        {
            length + 1 + rest[1..].bytes().take_while(u8::is_ascii_digit).count()
        }
        _ => length,
    }
}

fn starts_number(token: &str) -> bool {
    token.starts_with(|first: char| first.is_ascii_digit())
}

fn name(token: Option<&str>) -> Parsed<String> {
    match token {
        Some(word) if KEYWORDS.contains(&word) => Err(format!("`{word}` cannot serve as a name")),
        Some(word) if word.chars().all(is_name_character) && !starts_number(word) => {
            Ok(word.into())
        }
        other => Err(expected("a name", other)),
    }
}

fn skip(parser: &mut Parser, symbol: &str) -> bool {
    let is_next = parser.rest.first() == Some(&symbol);
    if is_next {
        parser.take();
    }
    is_next
}

/// Items with commas between them, and the `closing` bracket.
fn until<T>(
    parser: &mut Parser,
    closing: &str,
    item: fn(&mut Parser) -> Parsed<T>,
) -> Parsed<Vec<T>> {
    let mut items = Vec::new();
    while !skip(parser, closing) {
        items.push(item(parser)?);
        if !skip(parser, ",") {
            parser.expect(closing)?;
            break;
        }
    }
    Ok(items)
}

/// An expression, perhaps after `name =`: a statement, or an argument.
fn assignment(parser: &mut Parser) -> Parsed<(Option<String>, Syntax)> {
    let mut target = None;
    if parser.rest.get(1) == Some(&"=") {
        target = Some(name(parser.take())?);
        parser.take();
    }
    Ok((target, conditional(parser)?))
}

fn conditional(parser: &mut Parser) -> Parsed {
    let mut value = binary(parser, 0)?;
    while skip(parser, "??") {
        value = Syntax::Fallback([value, binary(parser, 0)?].into());
    }
    if !skip(parser, "if") {
        return Ok(value);
    }
    let condition = parser.nested(conditional)?;
    parser.expect("else")?;
    Ok(Syntax::choice(
        condition,
        value,
        parser.nested(conditional)?,
    ))
}

/// `@` binds as `*` does.
fn operator<'a>(parser: &mut Parser<'a>, level: usize) -> Option<&'a str> {
    let symbol = parser
        .rest
        .first()
        .map(|&it| if it == "@" { "*" } else { it });
    let is_of_level = LEVELS[level].iter().any(|it| Some(it.0) == symbol);
    is_of_level.then(|| parser.take())?
}

fn binary(parser: &mut Parser, level: usize) -> Parsed {
    if level == LEVELS.len() {
        return parser.nested(unary);
    }
    let mut left = binary(parser, level + 1)?;
    while let Some(symbol) = operator(parser, level) {
        let right = binary(parser, level + 1)?;
        left = match symbol {
            "&&" => Syntax::choice(left, right, Syntax::Flag(false)),
            "||" => Syntax::choice(left, Syntax::Flag(true), right),
            _ => Syntax::call(symbol, [left, right]),
        };
        if level == COMPARISON_LEVEL && operator(parser, level).is_some() {
            return Err(syntax::CHAINED.into());
        }
    }
    Ok(left)
}

fn unary(parser: &mut Parser) -> Parsed {
    if skip(parser, "-") {
        return Ok(Syntax::call("unary -", [parser.nested(unary)?]));
    }
    if skip(parser, "!") {
        let [no, yes] = [false, true].map(Syntax::Flag);
        return Ok(Syntax::choice(parser.nested(unary)?, no, yes));
    }
    let mut value = operand(parser)?;
    while skip(parser, "[") {
        value = Syntax::call("[]", [value, conditional(parser)?]);
        parser.expect("]")?;
    }
    if skip(parser, "**") {
        value = Syntax::call("**", [value, parser.nested(unary)?]);
    }
    Ok(value)
}

fn operand(parser: &mut Parser) -> Parsed {
    Ok(match parser.take() {
        Some("none") => Syntax::None,
        Some("true") => Syntax::Flag(true),
        Some("false") => Syntax::Flag(false),
        Some("index") => Syntax::Index,
        Some("(") => {
            let inner = conditional(parser)?;
            parser.expect(")")?;
            inner
        }
        Some("[") => Syntax::Vector(until(parser, "]", conditional)?),
        Some("has") => {
            let [value] = arguments(parser, "`has` takes one value")?;
            Syntax::Has(value.into())
        }
        Some("require") => {
            Syntax::Require(arguments(parser, "`require` takes a condition and a message")?.into())
        }
        Some("'" | "\"") => return Err("a text lacks its closing quote".into()),
        Some(text) if text.starts_with(['\'', '"']) => Syntax::text(&text[1..text.len() - 1])?,
        Some(word) if starts_number(word) => {
            let number = word.parse().ok().filter(|it: &f64| it.is_finite());
            Syntax::Number(number.ok_or_else(|| expected("a decimal number", Some(word)))?)
        }
        Some(word) if word.chars().all(is_name_character) => match skip(parser, "(") {
            true => call(parser, name(Some(word))?)?,
            false => Syntax::Name(name(Some(word))?),
        },
        other => return Err(expected("a number, a name, a text or `(`", other)),
    })
}

fn arguments<const N: usize>(parser: &mut Parser, usage: &str) -> Parsed<[Syntax; N]> {
    parser.expect("(")?;
    (until(parser, ")", conditional)?.try_into()).map_err(|_| usage.into())
}

fn call(parser: &mut Parser, function: String) -> Parsed {
    let (mut positional, mut named) = (Vec::new(), Vec::new());
    for (key, value) in until(parser, ")", assignment)? {
        match key {
            Some(key) => named.push((key, value)),
            None if named.is_empty() => positional.push(value),
            None => return Err(format!("in `{function}`, put the named arguments last")),
        }
    }
    Ok(Syntax::Call {
        function,
        positional,
        named,
    })
}
