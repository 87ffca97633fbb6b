//! Holds a reply to a JSON schema, or to calls of some tools, with llguidance.

use std::collections::HashSet;
use std::sync::Arc;
use std::thread;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use super::TextSettings;
use super::calls::{CLOSE_CALL, CallSyntax, OPEN_CALL, Tool, takes_type};
use super::reply::{CLOSE_THOUGHT, OPEN_THOUGHT, Thinking};
use crate::error::{Error, Result};

/// Of all the schemas of one request, as rules.
const MOST_BYTES: usize = 4 << 20;
const MOST_REFERENCES: usize = 2000;

/// llguidance recurses through references, for up to 50,000 nodes. Only what it touches is ever mapped.
const STACK_BYTES: usize = 512 << 20;

/// After any reasoning, a reply is JSON that fits `schema`, or else calls of `tools`.
pub struct Grammar<'a> {
    pub thinking: Thinking,
    pub schema: Option<&'a Value>,
    pub tools: &'a [Tool],
    pub syntax: CallSyntax,
    pub several_calls: bool,
}

/// Compiles grammars for one vocabulary.
pub struct Grammars(ParserFactory);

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
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    pub fn compile(&self, grammar: &Grammar) -> Result<Matcher> {
        let has_few_references = |it: &String| it.matches("\"$ref\"").count() <= MOST_REFERENCES;
        let lark = grammar.lark().filter(has_few_references).ok_or_else(|| {
            Error::Usage(format!(
                "the schemas are over the limit of 4 MiB or {MOST_REFERENCES} references"
            ))
        })?;
        let compile = || Matcher::new(self.0.create_parser(TopLevelGrammar::from_lark(lark)));
        let matcher = thread::scope(|scope| {
            let builder = thread::Builder::new().stack_size(STACK_BYTES);
            builder.spawn_scoped(scope, compile).ok()?.join().ok()
        });
        let matcher = matcher.ok_or_else(|| Error::Server("cannot compile the schema".into()))?;
        match matcher.get_error() {
            None => Ok(matcher),
            Some(error) => {
                // Further lines quote the generated grammar, which the client never saw.
                let cause = error.lines().next().unwrap_or_default();
                Err(Error::Usage(format!(
                    "the schema cannot be enforced: {cause}"
                )))
            }
        }
    }
}

/// Rules in Lark's notation.
#[derive(Default)]
struct Rules {
    lines: Vec<String>,
    /// Of the rules, and of the schemas that were read to make them. Many arguments may refer to one.
    bytes: usize,
}

impl Rules {
    /// Gives the new rule's name.
    fn add(&mut self, body: String) -> String {
        let name = format!("rule{}", self.lines.len());
        self.bytes += body.len();
        self.lines.push(format!("{name}: {body}"));
        name
    }

    /// Free white space lets a weak model pad for ever, so JSON is laid out in one way. A lenient
    /// rule skips the keywords that cannot be enforced, where a strict one is refused.
    fn json(&mut self, schema: &Value, lenient: bool) -> String {
        let mut schema = schema.as_object().cloned().unwrap_or_default();
        let options = json!({
            "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ",
            "coerce_one_of": lenient, "lenient": lenient,
        });
        schema.insert("x-guidance".into(), options);
        self.add(format!("%json {}", Value::from(schema)))
    }

    fn json_call(&mut self, tool: &Tool, key: &str) -> String {
        let mut schema = tool.parameters.clone();
        if let Some(schema) = schema.as_object_mut() {
            // A function takes no arguments but those that it names.
            schema.insert("type".into(), "object".into());
            (schema.entry("additionalProperties")).or_insert(false.into());
        }
        let head = format!("{{\"name\": {}, \"{key}\": ", literal(&tool.name));
        format!("{} {} \"}}\"", literal(&head), self.json(&schema, true))
    }

    fn xml_call(&mut self, tool: &Tool) -> String {
        let mut call = literal(&format!("<function={}>\n", tool.name));
        let required = tool.parameters["required"].as_array().into_iter().flatten();
        let required: HashSet<_> = required.filter_map(Value::as_str).collect();
        for (key, _) in tool.parameters["properties"]
            .as_object()
            .into_iter()
            .flatten()
        {
            if self.bytes > MOST_BYTES {
                break;
            }
            let head = literal(&format!("<parameter={key}>\n"));
            let value = self.xml_value(tool, tool.argument(key));
            let needed = required.contains(key.as_str());
            call += &format!(" ({head} {value}){}", if needed { "" } else { "?" });
        }
        call + " \"</function>\""
    }

    fn xml_value(&mut self, tool: &Tool, schema: &Value) -> String {
        const END: &str = "\n</parameter>\n";
        let constant = schema.get("const").map(std::slice::from_ref);
        if let Some(choices) = constant.or(schema["enum"].as_array().map(Vec::as_slice)) {
            let spelt =
                |it: &Value| literal(&(it.as_str().map_or(it.to_string(), Into::into) + END));
            return self.add(choices.iter().map(spelt).collect::<Vec<_>>().join(" | "));
        }
        let text = schema.to_string();
        if takes_type(schema, "string") {
            self.bytes += text.len();
            return "text_value".into();
        }
        let refers = text.contains("\"$ref\"");
        let mut schema = schema.as_object().cloned().unwrap_or_default();
        for key in ["$defs", "definitions"].into_iter().filter(|_| refers) {
            schema.extend(tool.parameters.get(key).map(|it| (key.into(), it.clone())));
        }
        format!("{} {}", self.json(&schema.into(), true), literal(END))
    }
}

impl Grammar<'_> {
    /// `None` if it would be over [`MOST_BYTES`].
    fn lark(&self) -> Option<String> {
        let mut rules = Rules::default();
        let mut bodies = Vec::from_iter(self.schema.map(|schema| rules.json(schema, false)));
        if !self.tools.is_empty() {
            bodies.push(self.calls(&mut rules));
        }
        let reasoning = match self.thinking {
            Thinking::No => String::new(),
            Thinking::Maybe => format!("({} thought)?", literal(OPEN_THOUGHT)),
            Thinking::Begun => "thought".into(),
        };
        let until = |end: &str| format!("/(?s:.*){}/", end.replace('/', r"\/"));
        let fixed = [
            format!("start: {reasoning} GAP? ({})", bodies.join(" | ")),
            r"GAP: /[ \n]{1,2}/".into(),
            format!("thought[lazy]: {}", until(CLOSE_THOUGHT)),
            format!("text_value[lazy]: {}", until(r"\n</parameter>\n")),
        ];
        (rules.bytes <= MOST_BYTES).then(|| [&fixed[..], &rules.lines].concat().join("\n"))
    }

    fn calls(&self, rules: &mut Rules) -> String {
        let each = self.tools.iter().map(|tool| match self.syntax {
            CallSyntax::Xml => rules.xml_call(tool),
            CallSyntax::Bare => rules.json_call(tool, "parameters"),
            CallSyntax::Json | CallSyntax::List(_) => rules.json_call(tool, "arguments"),
        });
        let any = each.collect::<Vec<_>>().join(" | ");
        let call = rules.add(any);
        let repeated = |item: &str, separator| match self.several_calls {
            true => format!("{item} ({} {item})*", literal(separator)),
            false => item.into(),
        };
        match self.syntax {
            CallSyntax::Json | CallSyntax::Xml => {
                let (open, close) = (literal(OPEN_CALL), literal(&format!("\n{CLOSE_CALL}")));
                repeated(&format!("{open} \"\\n\" {call} {close}"), "\n")
            }
            CallSyntax::List(marker) => {
                format!("{} \"[\" {} \"]\"", literal(marker), repeated(&call, ", "))
            }
            CallSyntax::Bare => call,
        }
    }
}

/// Lark's strings are JSON's.
fn literal(text: &str) -> String {
    Value::from(text).to_string()
}
