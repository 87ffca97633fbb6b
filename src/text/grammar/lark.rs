//! The grammar of a whole reply, in the dialect of Lark that llguidance reads.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::{Constraint, Grammar};
use crate::text::calls::signature::{Types, listed_values};
use crate::text::calls::{ID_LENGTH, Tool};
use crate::text::reply::Thinking;
use crate::text::schema;
use crate::text::syntax::{
    CLOSE_CALL, CallSyntax, MISTRAL_ARGUMENTS, MISTRAL_CALL, MISTRAL_ID, Notation, OPEN_CALL, Tags,
    marks,
};

/// Of all the schemas of one request, as rules.
const MOST_BYTES: usize = 4 << 20;

/// The name under which a client's own grammar joins these rules.
pub(super) const CLIENT_GRAMMAR: &str = "client";

/// What XML has around a name, a key and a value, as its models lay it out.
const XML: Tags = Tags {
    block: marks(OPEN_CALL, CLOSE_CALL),
    name: marks("<function=", ">"),
    key: marks("<parameter=", ">"),
    value: marks("\n", "\n</parameter>"),
    kinds: None,
    end: "</function>",
};

/// Rules in Lark's notation.
#[derive(Default)]
struct Rules {
    lines: Vec<String>,
    /// Of the rules, and of the schemas that were read to make them. Many arguments may refer to one.
    bytes: usize,
    /// The pattern of a string between tags, if a call has one.
    text_value: Option<String>,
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
        let head = format!("{{\"name\": {}, \"{key}\": ", literal(&tool.name));
        format!("{} {} \"}}\"", literal(&head), self.json_arguments(tool))
    }

    fn json_arguments(&mut self, tool: &Tool) -> String {
        let mut schema = tool.parameters.clone();
        let names_none = schema::listed_keys(&schema, &schema).is_some_and(|it| it.is_empty());
        if let Some(schema) = schema.as_object_mut() {
            schema.insert("type".into(), "object".into());
            // Unlike other objects, a function that names no arguments takes none.
            if names_none {
                schema.insert("additionalProperties".into(), false.into());
            }
        }
        self.json(&schema, true)
    }

    /// Without the tags of its block.
    fn tagged_call(&mut self, tool: &Tool, tags: &Tags) -> String {
        let name = literal(&[tags.name.open, &tool.name, tags.name.close].concat());
        let mut call = format!("{name} {}", gap(tags));
        let required = required_keys(tool);
        for (key, schema) in tool.properties() {
            if self.bytes > MOST_BYTES {
                break;
            }
            let kind = tags.kinds.map_or(
                "",
                |[string, json]| if is_text(tool, schema) { string } else { json },
            );
            let key_tags = [tags.key.open, key, tags.key.close, kind].concat();
            let head = match tags.value.open.trim() {
                "" => literal(&(key_tags + tags.value.open)),
                open => format!("{} {} {}", literal(&key_tags), gap(tags), literal(open)),
            };
            let value = self.tagged_value(tool, schema, tags.value.close);
            let optional = if required.contains(key.as_str()) {
                ""
            } else {
                "?"
            };
            call += &format!(" ({head} {value} {}){optional}", gap(tags));
        }
        match tags.end {
            "" => call,
            end => format!("{call} {}", literal(end)),
        }
    }

    /// With its brackets. Lists and objects within are JSON, which every notation reads too.
    fn noted_arguments(&mut self, tool: &Tool, notation: &Notation) -> String {
        let (required, mut properties) = (required_keys(tool), Vec::from_iter(tool.properties()));
        if notation.sorted {
            properties.sort_by_key(|it| it.0.to_lowercase());
        }
        // The arguments from some key on: where none has come before, and where one has.
        let (mut first, mut later) = (String::new(), String::new());
        for (key, schema) in properties.into_iter().rev() {
            if self.bytes > MOST_BYTES {
                break;
            }
            let (quote, value) = match notation.quote {
                Some(quote) if is_text(tool, schema) => {
                    (quote, self.tagged_value(tool, schema, quote))
                }
                None if schema["type"] == "boolean" => {
                    ("", r#"("True" | "False" | "true" | "false")"#.into())
                }
                _ => ("", self.tagged_json(tool, schema, "")),
            };
            let member = format!(
                "{} {value}",
                literal(&[key, notation.assign, quote].concat())
            );
            let is_required = required.contains(key.as_str());
            first = self.add(match (is_required, first.is_empty()) {
                (true, _) => format!("{member} {later}"),
                (false, true) => format!("({member})?"),
                (false, false) => format!("{member} {later} | {first}"),
            });
            let optional = if is_required { "" } else { "?" };
            later = self.add(format!(
                "({} {member}){optional} {later}",
                literal(notation.comma)
            ));
        }
        format!(
            "{} {first} {}",
            literal(notation.brackets.open),
            literal(notation.brackets.close)
        )
    }

    /// Strings go without quotes, and all else is JSON. It takes in `end`.
    fn tagged_value(&mut self, tool: &Tool, schema: &Value, end: &str) -> String {
        let alternatives = tool.alternatives(schema);
        let types = Types::of(&alternatives);
        self.bytes += (alternatives.iter().map(|it| it.to_string().len())).sum::<usize>();
        if types.any_string {
            // A closing tag within a value would make the call read as damaged.
            (self.text_value).get_or_insert_with(|| until(end.trim_start()));
            return "text_value".into();
        }
        if !types.listed_strings {
            return self.tagged_json(tool, schema, end);
        }
        let spelt = |it: &Value| literal(&(it.as_str().map_or(it.to_string(), Into::into) + end));
        let mut choices = Vec::new();
        for schema in alternatives {
            match listed_values(schema) {
                Some(values) => choices.extend(values.iter().map(spelt)),
                None => choices.push(self.tagged_json(tool, schema, end)),
            }
        }
        self.add(choices.join(" | "))
    }

    fn tagged_json(&mut self, tool: &Tool, schema: &Value, end: &str) -> String {
        let refers = schema.to_string().contains("\"$ref\"");
        let mut schema = schema.as_object().cloned().unwrap_or_default();
        for key in ["$defs", "definitions"].into_iter().filter(|_| refers) {
            schema.extend(tool.parameters.get(key).map(|it| (key.into(), it.clone())));
        }
        format!("{} {}", self.json(&schema.into(), true), mark(end))
    }

    /// One call, with what `syntax` has around each.
    fn call(&mut self, tool: &Tool, syntax: CallSyntax) -> String {
        match syntax {
            CallSyntax::Json | CallSyntax::List(_) => self.json_call(tool, "arguments"),
            CallSyntax::Bare => self.json_call(tool, "parameters"),
            CallSyntax::Xml => self.tagged_call(tool, &XML),
            CallSyntax::Tags(tags) => self.tagged_call(tool, tags),
            CallSyntax::Invocations(it) => {
                let arguments = match &it.notation {
                    Some(notation) => self.noted_arguments(tool, notation),
                    None => self.json_arguments(tool),
                };
                let name = [it.name.open, &tool.name, it.name.close].concat();
                format!("{} {arguments} {}", literal(&name), mark(it.end))
            }
            CallSyntax::Named => format!(
                "{} ({} /[A-Za-z0-9]{{{ID_LENGTH}}}/)? {} {}",
                literal(&[MISTRAL_CALL, &tool.name].concat()),
                literal(MISTRAL_ID),
                literal(MISTRAL_ARGUMENTS),
                self.json_arguments(tool)
            ),
            CallSyntax::Channels(channels) => {
                let header = [channels.call.open, &tool.name, channels.call.close].concat();
                let body = match channels.tags {
                    Some(tags) => in_block(tags, &self.tagged_call(tool, tags)),
                    None => self.json_arguments(tool),
                };
                format!("{} {body}", literal(&header))
            }
        }
    }
}

fn required_keys(tool: &Tool) -> HashSet<&str> {
    let required = tool.object()["required"].as_array().into_iter().flatten();
    required.filter_map(Value::as_str).collect()
}

/// Whether an argument is written as a string: it takes any, or it lists nothing else.
fn is_text(tool: &Tool, schema: &Value) -> bool {
    let alternatives = tool.alternatives(schema);
    let lists_strings =
        |it: &&Value| listed_values(it).is_some_and(|all| all.iter().all(Value::is_string));
    Types::of(&alternatives).any_string
        || (!alternatives.is_empty() && alternatives.iter().all(lists_strings))
}

/// A literal, or nothing for empty text.
fn mark(text: &str) -> String {
    if text.is_empty() {
        String::new()
    } else {
        literal(text)
    }
}

/// What stands between two tags. Of the models with a block for each call, only some break the line.
fn gap(tags: &Tags) -> &'static str {
    if tags.end.is_empty() {
        r#""\n"?"#
    } else {
        r#""\n""#
    }
}

fn in_block(tags: &Tags, calls: &str) -> String {
    let (open, close) = (literal(tags.block.open), literal(tags.block.close));
    match tags.end {
        "" => format!("{open} {calls} {close}"),
        _ => format!(r#"{open} "\n" {calls} "\n" {close}"#),
    }
}

/// A regular expression for any text up to `end`, with that.
fn until(end: &str) -> String {
    let end = regex::escape(end).replace('/', r"\/").replace('\n', r"\n");
    format!("/(?s:.*){end}/")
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
        let channels = self.syntax.channels();
        let content = self.content.as_ref().map(|content| match content {
            Constraint::Schema(schema) => format!("GAP? {}", rules.json(schema, false)),
            Constraint::Choice(texts) => {
                rules.add(Vec::from_iter(texts.iter().map(|it| literal(it))).join(" | "))
            }
            Constraint::Regex(_) | Constraint::Grammar(_) => format!("@{CLIENT_GRAMMAR}"),
        });
        let (header, gap) = channels.map_or((String::new(), "GAP?"), |it| (literal(it.answer), ""));
        let mut bodies = Vec::from_iter(content.map(|content| format!("{header} {content}")));
        if !self.tools.is_empty() {
            bodies.push(format!("{gap} {}", self.calls(&mut rules)));
        }
        // Only JSON and calls may start with white space of their own.
        let is_exact = !matches!(self.content, None | Some(Constraint::Schema(_)));
        let thought = format!("thought {}", if is_exact { gap } else { "" });
        let reasoning = match self.thinking {
            Thinking::No => String::new(),
            Thinking::Maybe => format!("({} {thought})?", literal(self.syntax.thought.open)),
            Thinking::Begun => thought,
        };
        let mut lines = vec![
            format!("start: {reasoning} ({})", bodies.join(" | ")),
            r"GAP: /[ \n]{1,2}/".into(),
            format!("thought[lazy]: {}", until(self.syntax.thought.close)),
        ];
        lines.extend(rules.text_value.map(|it| format!("text_value[lazy]: {it}")));
        (rules.bytes <= MOST_BYTES).then(|| [lines, rules.lines].concat().join("\n"))
    }

    fn calls(&self, rules: &mut Rules) -> String {
        let syntax = self.syntax.calls;
        let any = Vec::from_iter(self.tools.iter().map(|tool| rules.call(tool, syntax)));
        let call = rules.add(any.join(" | "));
        let repeated = |item: &str, separator: &str| match self.several_calls {
            true => format!("{item} ({separator} {item})*"),
            false => item.into(),
        };
        match syntax {
            CallSyntax::Json | CallSyntax::Xml => repeated(&in_block(&XML, &call), gap(&XML)),
            CallSyntax::List(marker) => {
                let calls = repeated(&call, &literal(", "));
                format!("{} \"[\" {calls} \"]\"", literal(marker))
            }
            CallSyntax::Named => repeated(&call, ""),
            CallSyntax::Tags(tags) if tags.end.is_empty() => {
                repeated(&in_block(tags, &call), gap(tags))
            }
            CallSyntax::Tags(tags) => in_block(tags, &repeated(&call, gap(tags))),
            CallSyntax::Invocations(it) => {
                let open = literal(&[it.block.open, it.list.open].concat());
                let close = literal(&[it.list.close, it.block.close].concat());
                match it.shares_block() {
                    true => format!("{open} {} {close}", repeated(&call, &mark(it.separator))),
                    false => repeated(&format!("{open} {call} {close}"), ""),
                }
            }
            CallSyntax::Channels(it) if it.tags.is_some() => {
                repeated(&call, &literal(it.thought.close))
            }
            CallSyntax::Bare | CallSyntax::Channels(_) => call,
        }
    }
}

/// Lark's strings are JSON's, less one control character.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}
