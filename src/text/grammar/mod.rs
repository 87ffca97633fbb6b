//! Holds a reply to a schema, a grammar, or calls of some tools, with llguidance.

mod gbnf;
mod lark;
pub mod masks;

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;

use llguidance::api::{GrammarInit, GrammarWithLexer, TopLevelGrammar, ValidationResult};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory, panic_utils};
use serde_json::{Deserializer, Value};

use super::TextSettings;
use super::calls::Tool;
use super::reply::Thinking;
use super::schema::{self, Size};
use super::syntax::ReplySyntax;
use crate::error::{Error, Result};
use lark::{CLIENT_GRAMMAR, json_rule};

/// llguidance recurses through references, properties and rules, for up to 50,000 nodes.
const STACK_BYTES_FOR_A_VALUE: usize = 12 << 10;
const STACK_BYTES: std::ops::RangeInclusive<usize> = 32 << 20..=512 << 20;

/// Of the parser, for one token. A grammar that goes a character at a time needs a few for each
/// byte of the vocabulary.
const MOST_ITEMS: usize = 10_000_000;

/// What a reply's content must be.
#[derive(Clone)]
pub enum Constraint {
    Schema(Value),
    Regex(String),
    Choice(Vec<String>),
    /// In GBNF or Lark.
    Grammar(String),
}

/// After any reasoning, a reply is `content`, or else calls of `tools`.
pub struct Grammar {
    pub thinking: Thinking,
    pub content: Option<Constraint>,
    pub tools: Vec<Tool>,
    pub syntax: ReplySyntax,
    pub several_calls: bool,
}

impl Grammar {
    /// A measure of the work to compile it: the values in its schemas, or their like in other
    /// constraints. It is refused if that passes a limit.
    pub fn size(&self) -> Result<usize> {
        let mut size = Size::default();
        for tool in &self.tools {
            size.add(&tool.parameters)?;
        }
        match &self.content {
            None => {}
            Some(Constraint::Schema(schema)) => size.add(schema)?,
            Some(Constraint::Choice(texts)) => texts.iter().try_for_each(|it| size.add_text(it))?,
            Some(Constraint::Regex(regex)) => size.add_source(regex)?,
            Some(Constraint::Grammar(source)) => {
                size.add_source(source)?;
                // Lark may hold schemas.
                for (at, mark) in source.match_indices("%json") {
                    let schema = Deserializer::from_str(&source[at + mark.len()..])
                        .into_iter()
                        .next();
                    size.add(&schema.and_then(|it| it.ok()).unwrap_or_default())?;
                }
            }
        }
        Ok(size.total())
    }
}

/// Compiles grammars for one vocabulary.
pub struct Grammars {
    factory: ParserFactory,
    /// GBNF can ask for these by name.
    named_tokens: HashMap<String, u32>,
}

impl Grammars {
    /// `vocabulary` is the number of logits, which may exceed that of the tokenizer's tokens.
    pub fn new(text: &TextSettings, vocabulary: usize) -> Result<Self> {
        let mut stops = text.stop_tokens.clone();
        stops.retain(|&token| (token as usize) < vocabulary);
        let &first_stop = stops.first().ok_or_else(|| {
            Error::Model("the model has no stop token with which to end a constrained reply".into())
        })?;
        // llguidance marks control tokens with a byte that UTF-8 lacks, and never allows empty ones.
        let spelling = |token| match text.tokenizer.bytes(token) {
            _ if stops.contains(&token) => [b"\xFF", format!("<{token}>").as_bytes()].concat(),
            bytes if bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) => Vec::new(),
            bytes => bytes,
        };
        let words: Vec<_> = (0..vocabulary as u32).map(spelling).collect();
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary as u32, first_stop), &words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&stops)));
        let mut factory = ParserFactory::new_simple(&tokens)
            .map_err(|error| Error::Model(format!("cannot index the vocabulary: {error}")))?;
        let limits = factory.quiet().limits_mut();
        (limits.verbose_errors, limits.step_max_items) = (false, MOST_ITEMS);
        let named = text.tokenizer.named_tokens();
        Ok(Self {
            factory,
            named_tokens: named.map(|(name, token)| (name.clone(), token)).collect(),
        })
    }

    /// What cannot be enforced is refused in the content, and left out of a tool's schema: clients
    /// pass on the tools of others, and cannot change them. Finding that takes many tries, which stop
    /// once `is_wanted` says no.
    pub fn compile(
        &self,
        mut grammar: Grammar,
        is_wanted: &(dyn Fn() -> bool + Sync),
    ) -> Result<Matcher> {
        let stack = grammar.size()? * STACK_BYTES_FOR_A_VALUE;
        let stack = stack.clamp(*STACK_BYTES.start(), *STACK_BYTES.end());
        let compile = || {
            let mut matcher = self.matcher(&grammar)?;
            if matcher.is_error() && !grammar.tools.is_empty() {
                for tool in grammar.tools.iter_mut().take_while(|_| is_wanted()) {
                    *tool = self.relaxed(tool, grammar.syntax, is_wanted);
                }
                matcher = self.matcher(&grammar)?;
            }
            Ok::<_, Error>(matcher)
        };
        let matcher = thread::scope(|scope| {
            let builder = thread::Builder::new().stack_size(stack);
            builder.spawn_scoped(scope, compile).ok()?.join().ok()
        });
        let matcher =
            matcher.ok_or_else(|| Error::Server("cannot compile the schema".into()))??;
        let Some(error) = matcher.get_error() else {
            return Ok(matcher);
        };
        // Further lines quote the generated grammar, which the client never saw.
        let cause = error.lines().next().unwrap_or_default();
        Err(Error::Usage(format!(
            "the schema or grammar cannot be enforced: {cause}"
        )))
    }

    fn matcher(&self, grammar: &Grammar) -> Result<Matcher> {
        let too_large = || Error::Usage("the schemas are over the limit of 4 MiB".into());
        let mut all = TopLevelGrammar::from_lark(grammar.lark().ok_or_else(too_large)?);
        let own = match &grammar.content {
            Some(Constraint::Regex(regex)) => Some(GrammarWithLexer::from_regex(regex)),
            Some(Constraint::Grammar(source)) => {
                Some(GrammarWithLexer::from_lark(match gbnf::is_gbnf(source) {
                    true => gbnf::to_lark(source, &self.named_tokens)?,
                    false => source.clone(),
                }))
            }
            _ => None,
        };
        all.grammars.extend(own.map(|own| GrammarWithLexer {
            name: Some(CLIENT_GRAMMAR.into()),
            ..own
        }));
        Ok(Matcher::new(self.factory.create_parser(all)))
    }

    /// `tool` with as much of its schema as can be enforced.
    fn relaxed(&self, tool: &Tool, syntax: ReplySyntax, is_wanted: &dyn Fn() -> bool) -> Tool {
        let mut alone = Grammar {
            thinking: Thinking::No,
            content: None,
            tools: vec![tool.clone()],
            syntax,
            several_calls: false,
        };
        let compiles = |grammar: &Grammar| self.matcher(grammar).is_ok_and(|it| !it.is_error());
        if !compiles(&alone) {
            schema::drop_bounds(&mut alone.tools[0].parameters, &|it| {
                is_wanted() && self.is_valid(it)
            });
            if !compiles(&alone) {
                alone.tools[0].parameters = schema::outline(tool.object());
            }
        }
        alone.tools.remove(0)
    }

    /// Far quicker than making a matcher.
    fn is_valid(&self, schema: &Value) -> bool {
        let lark = format!("start: {}", json_rule(schema, true));
        let grammar = GrammarInit::Serialized(TopLevelGrammar::from_lark(lark));
        let limits = self.factory.limits().clone();
        let validate = std::panic::AssertUnwindSafe(|| Ok(grammar.validate(None, limits)));
        panic_utils::catch_unwind(validate)
            .is_ok_and(|it| !matches!(it, ValidationResult::Error(_)))
    }
}
