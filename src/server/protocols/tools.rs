//! Tools, the choice among them, and their past calls.
//!
//! Chat templates know only a flat list of functions. A function in a namespace gets a longer name,
//! and a custom tool, whose input is free text, becomes a function of one string.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use crate::server::parameter::Parameter;
use crate::server::refusal::Result;
use crate::server::request::{ToolChoice, ToolMode};
use crate::text::{Call, Tool, ToolCall};

/// The argument of a custom tool's function.
const INPUT: &str = "input";
/// A namespace's name and description are repeated for each of its functions.
const LONGEST_NAMESPACE: usize = 256;

/// `function` holds the name, the description, and under the key `schema` that of the arguments.
pub fn tool(function: &Parameter, schema: &str) -> Result<Tool> {
    let no_arguments = || json!({"type": "object", "properties": {}});
    let parameters = function.at(schema).object()?.cloned();
    Ok(Tool {
        name: name(&function.at("name"))?.into(),
        description: (function.at("description").text()?.unwrap_or_default()).into(),
        parameters: parameters.map_or_else(no_arguments, Value::from),
    })
}

fn name<'a>(name: &Parameter<'a>) -> Result<&'a str> {
    let text = name.required_text()?;
    match text.is_empty() || text.contains(['<', '>', '\n']) {
        true => Err(name.refusal("must be a name without angle brackets or line breaks")),
        false => Ok(text),
    }
}

fn custom_tool(custom: &Parameter) -> Result<Tool> {
    let format = custom.at("format");
    let mut description = "The whole input, as plain text.".to_owned();
    if format.at("type").text()? == Some("grammar") {
        let grammar = format.at("grammar").present().unwrap_or(format);
        let syntax = grammar.at("syntax").text()?.unwrap_or_default();
        let definition = grammar.at("definition").text()?.unwrap_or_default();
        description += &format!(" It must follow this {syntax} grammar:\n{definition}");
    }
    let input = json!({"type": "string", "description": description});
    Ok(Tool {
        parameters: json!({"type": "object", "properties": {INPUT: input}, "required": [INPUT]}),
        ..tool(custom, "parameters")?
    })
}

/// The name that the model knows a tool by. `holder` has its `name`, and any `namespace`.
pub fn flat_name(holder: &Parameter) -> Result<String> {
    Ok(within(
        holder.at("namespace").text()?,
        holder.at("name").required_text()?,
    ))
}

fn within(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
        None => name.into(),
    }
}

/// Chat completions put a tool's fields under a key that is named after its type, and responses do not.
#[derive(Clone, Copy)]
pub enum Nesting {
    UnderType,
    Flat,
}

impl Nesting {
    /// The type of `entry`, and the object with its fields.
    pub fn open<'a>(self, entry: &Parameter<'a>) -> (&'a str, Parameter<'a>) {
        let kind = entry.at("type").value.as_str().unwrap_or("function");
        match self {
            Self::UnderType => (kind, entry.at(kind)),
            Self::Flat => (kind, entry.clone()),
        }
    }
}

/// A tool as its client knows it.
struct Origin {
    namespace: Option<String>,
    name: String,
    is_custom: bool,
}

/// The tools of a request to one of OpenAI's APIs, by the names that the model knows.
#[derive(Default)]
pub struct Toolbox(HashMap<String, Origin>);

/// A call as the client of its tool expects it.
pub struct ClientCall {
    pub id: String,
    pub namespace: Option<String>,
    pub name: String,
    pub is_custom: bool,
    /// A function's arguments, or a custom tool's input.
    pub text: String,
}

impl Toolbox {
    pub fn read<'a>(
        entries: impl Iterator<Item = Parameter<'a>>,
        nesting: Nesting,
    ) -> Result<(Self, Vec<Tool>)> {
        let (mut toolbox, mut tools) = (Self::default(), Vec::new());
        for entry in entries {
            if entry.at("type").value != "namespace" {
                tools.extend(toolbox.add(&entry, nesting, None)?);
                continue;
            }
            let namespace = name(&entry.at("name"))?;
            if namespace.len() > LONGEST_NAMESPACE {
                return Err(entry
                    .at("name")
                    .refusal(&format!("is over the limit of {LONGEST_NAMESPACE} bytes")));
            }
            // It is told once, with the first function.
            let mut about = entry.at("description").text()?;
            for member in entry.at("tools").items()? {
                if let Some(mut tool) = toolbox.add(&member, Nesting::Flat, Some(namespace))? {
                    if let Some(about) = about.take().filter(|it| !it.is_empty()) {
                        tool.description += &format!("\n\nAbout all of {namespace}: {about}");
                    }
                    tools.push(tool);
                }
            }
        }
        Ok((toolbox, tools))
    }

    /// Tools of other types are built into a vendor's models or servers.
    fn add(
        &mut self,
        entry: &Parameter,
        nesting: Nesting,
        namespace: Option<&str>,
    ) -> Result<Option<Tool>> {
        let (mut tool, is_custom) = match nesting.open(entry) {
            ("function", fields) => (tool(&fields, "parameters")?, false),
            ("custom", fields) => (custom_tool(&fields)?, true),
            _ => {
                entry.ignore_type("tools");
                return Ok(None);
            }
        };
        let flat = within(namespace, &tool.name);
        let origin = Origin {
            namespace: namespace.map(Into::into),
            name: std::mem::replace(&mut tool.name, flat.clone()),
            is_custom,
        };
        self.0.insert(flat, origin);
        Ok(Some(tool))
    }

    pub fn choice(&self, choice: &Parameter, nesting: Nesting) -> Result<ToolChoice> {
        let mode = |mode: &Parameter| match mode.text()? {
            None | Some("auto") => Ok(ToolMode::Auto),
            Some("none") => Ok(ToolMode::None),
            Some("required") => Ok(ToolMode::Required),
            Some(_) => Err(mode.refusal("must be `none`, `auto`, `required` or a tool")),
        };
        if !choice.value.is_object() {
            return Ok(ToolChoice {
                mode: mode(choice)?,
                only: None,
            });
        }
        let (mode, entries) = match nesting.open(choice) {
            ("allowed_tools", allowed) => (
                mode(&allowed.at("mode"))?,
                allowed.at("tools").items()?.collect(),
            ),
            _ => (ToolMode::Named, vec![choice.clone()]),
        };
        let (mut names, mut namespaces) = (HashSet::new(), HashSet::new());
        for entry in entries {
            match nesting.open(&entry) {
                ("namespace", _) => drop(namespaces.insert(entry.at("name").required_text()?)),
                ("function" | "custom", fields) => drop(names.insert(flat_name(&fields)?)),
                _ => entry.ignore_type("tools"),
            }
        }
        // A name alone means the tool outside any namespace, if there is one.
        let is_meant = |(flat, origin): &(&String, &Origin)| {
            names.contains(*flat)
                || (names.contains(&origin.name) && !self.0.contains_key(&origin.name))
                || (origin.namespace.as_deref()).is_some_and(|it| namespaces.contains(it))
        };
        let only = self.0.iter().filter(is_meant).map(|(flat, _)| flat.clone());
        Ok(ToolChoice {
            mode,
            only: Some(only.collect()),
        })
    }

    /// A custom tool that is called with anything but its one string gets the call as it was written,
    /// as a function's, for the client to refuse.
    pub fn for_client(&self, call: Call) -> ClientCall {
        let origin = &self.0[&call.name];
        let input = || {
            let mut arguments: HashMap<String, String> =
                serde_json::from_str(&call.arguments).ok()?;
            arguments.remove(INPUT).filter(|_| arguments.is_empty())
        };
        let input = origin.is_custom.then(input).flatten();
        ClientCall {
            id: call.id,
            namespace: origin.namespace.clone(),
            name: origin.name.clone(),
            is_custom: input.is_some(),
            text: input.unwrap_or(call.arguments),
        }
    }
}

/// OpenAI sends arguments as JSON inside a string, and templates want the object. A client sends a
/// damaged call back with every later request, so that must not be refused.
pub fn past_call(id: &Parameter, holder: &Parameter, arguments: &Parameter) -> Result<ToolCall> {
    let arguments = match arguments
        .nested_json()?
        .unwrap_or_else(|| arguments.value.clone())
    {
        object @ Value::Object(_) => object,
        Value::Null => json!({}),
        Value::String(text) if text.trim().is_empty() => json!({}),
        _ => json!({"damaged_arguments": arguments.value}),
    };
    Ok(ToolCall {
        id: id.text()?.unwrap_or_default().into(),
        name: flat_name(holder)?,
        arguments,
    })
}

pub fn past_custom_call(id: &Parameter, holder: &Parameter) -> Result<ToolCall> {
    Ok(ToolCall {
        id: id.text()?.unwrap_or_default().into(),
        name: flat_name(holder)?,
        arguments: json!({INPUT: holder.at(INPUT).text()?.unwrap_or_default()}),
    })
}
