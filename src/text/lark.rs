//! The grammar of a whole reply, in the dialect of Lark that llguidance reads.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::calls::{CLOSE_CALL, CallSyntax, OPEN_CALL, Tool};
use super::grammar::{Constraint, Grammar};
use super::reply::{CLOSE_THOUGHT, OPEN_THOUGHT, Thinking};
use super::schema;
use super::signature::{Types, listed_values};

/// Of all the schemas of one request, as rules.
const MOST_BYTES: usize = 4 << 20;

/// The name under which a client's own grammar joins these rules.
pub(super) const CLIENT_GRAMMAR: &str = "client";

const END_OF_VALUE: &str = "\n</parameter>\n";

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

    fn json(&mut self, schema: &Value, lenient: bool) -> String {
        self.add(json_rule(schema, lenient))
    }

    fn json_call(&mut self, tool: &Tool, key: &str) -> String {
        let mut schema = tool.parameters.clone();
        let names_none = schema::listed_keys(&schema, &schema).is_some_and(|it| it.is_empty());
        if let Some(schema) = schema.as_object_mut() {
            schema.insert("type".into(), "object".into());
            // Unlike other objects, a function that names no arguments takes none.
            if names_none {
                schema.insert("additionalProperties".into(), false.into());
            }
        }
        let head = format!("{{\"name\": {}, \"{key}\": ", literal(&tool.name));
        format!("{} {} \"}}\"", literal(&head), self.json(&schema, true))
    }

    fn xml_call(&mut self, tool: &Tool) -> String {
        let mut call = literal(&format!("<function={}>\n", tool.name));
        let required = tool.object()["required"].as_array().into_iter().flatten();
        let required: HashSet<_> = required.filter_map(Value::as_str).collect();
        for (key, schema) in tool.properties() {
            if self.bytes > MOST_BYTES {
                break;
            }
            let head = literal(&format!("<parameter={key}>\n"));
            let value = self.xml_value(tool, schema);
            let needed = required.contains(key.as_str());
            call += &format!(" ({head} {value}){}", if needed { "" } else { "?" });
        }
        call + " \"</function>\""
    }

    /// Strings go without quotes, and all else is JSON.
    fn xml_value(&mut self, tool: &Tool, schema: &Value) -> String {
        let alternatives = tool.alternatives(schema);
        let types = Types::of(&alternatives);
        self.bytes += (alternatives.iter().map(|it| it.to_string().len())).sum::<usize>();
        if types.any_string {
            return "text_value".into();
        }
        if !types.listed_strings {
            return self.xml_json(tool, schema);
        }
        let spelt =
            |it: &Value| literal(&(it.as_str().map_or(it.to_string(), Into::into) + END_OF_VALUE));
        let mut choices = Vec::new();
        for schema in alternatives {
            match listed_values(schema) {
                Some(values) => choices.extend(values.iter().map(spelt)),
                None => choices.push(self.xml_json(tool, schema)),
            }
        }
        self.add(choices.join(" | "))
    }

    fn xml_json(&mut self, tool: &Tool, schema: &Value) -> String {
        let refers = schema.to_string().contains("\"$ref\"");
        let mut schema = schema.as_object().cloned().unwrap_or_default();
        for key in ["$defs", "definitions"].into_iter().filter(|_| refers) {
            schema.extend(tool.parameters.get(key).map(|it| (key.into(), it.clone())));
        }
        format!(
            "{} {}",
            self.json(&schema.into(), true),
            literal(END_OF_VALUE)
        )
    }
}

/// Free white space lets a weak model pad for ever, so JSON is laid out in one way. A lenient rule
/// skips the keywords that llguidance does not know, where a strict one is refused.
pub(super) fn json_rule(schema: &Value, lenient: bool) -> String {
    let mut schema = schema::closed(schema);
    schema["x-guidance"] = json!({
        "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ",
        "coerce_one_of": lenient, "lenient": lenient,
    });
    format!("%json {schema}")
}

impl Grammar {
    /// `None` if it would be over 4 MiB.
    pub(super) fn lark(&self) -> Option<String> {
        let mut rules = Rules::default();
        let mut bodies = Vec::from_iter(self.content.as_ref().map(|content| match content {
            Constraint::Schema(schema) => format!("GAP? {}", rules.json(schema, false)),
            Constraint::Choice(texts) => {
                rules.add(Vec::from_iter(texts.iter().map(|it| literal(it))).join(" | "))
            }
            Constraint::Regex(_) | Constraint::Grammar(_) => format!("@{CLIENT_GRAMMAR}"),
        }));
        if !self.tools.is_empty() {
            bodies.push(format!("GAP? {}", self.calls(&mut rules)));
        }
        // Only JSON and calls may start with white space of their own.
        let is_exact = !matches!(self.content, None | Some(Constraint::Schema(_)));
        let thought = if is_exact { "thought GAP?" } else { "thought" };
        let reasoning = match self.thinking {
            Thinking::No => String::new(),
            Thinking::Maybe => format!("({} {thought})?", literal(OPEN_THOUGHT)),
            Thinking::Begun => thought.into(),
        };
        let until = |end: &str| format!("/(?s:.*){}/", end.replace('/', r"\/"));
        let fixed = [
            format!("start: {reasoning} ({})", bodies.join(" | ")),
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

/// Lark's strings are JSON's, less one control character.
pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}
