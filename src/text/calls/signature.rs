//! What a tool's schema says about the types of its arguments.
//!
//! In XML a string has no quotes, so only the schema tells `"12"` from `12`.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::Tool;
use crate::text::json_text::compact_json;
use crate::text::schema::{MOST_PARTS, direct_parts, referent};

/// The members of an `enum` that are looked at, besides its last, where generators put a null.
const MOST_MEMBERS: usize = 32;

/// All that reading a call needs of a tool.
#[derive(Clone)]
pub struct ToolSignature {
    pub name: String,
    pub arguments: HashMap<String, Types>,
    /// Of the arguments that the schema does not name.
    pub further: Types,
}

impl ToolSignature {
    pub fn of(tool: &Tool) -> Self {
        let types = |schema| Types::of(&tool.alternatives(schema));
        let arguments = tool.properties();
        Self {
            name: tool.name.clone(),
            arguments: (arguments.map(|(key, schema)| (key.clone(), types(schema)))).collect(),
            further: types(&tool.object()["additionalProperties"]),
        }
    }
}

impl Tool {
    /// The schema of the arguments as a whole, looking through a reference.
    pub fn object(&self) -> &Value {
        let own = &self.parameters;
        let named = referent(own, own).filter(|_| own["properties"].is_null());
        named.unwrap_or(own)
    }

    pub fn properties(&self) -> impl Iterator<Item = (&String, &Value)> {
        let properties = self.object()["properties"].as_object();
        properties.into_iter().flat_map(Map::iter)
    }

    /// The schemas with a type or values of their own that `schema` is made of.
    pub fn alternatives<'a>(&'a self, schema: &'a Value) -> Vec<&'a Value> {
        let (mut queue, mut found) = (vec![schema], Vec::new());
        let mut next = 0;
        while let Some(&schema) = queue.get(next) {
            next += 1;
            let parts = direct_parts(&self.parameters, schema);
            let is_typed = (["type", "enum", "const"].iter()).any(|key| schema.get(key).is_some());
            match !is_typed && parts.clone().next().is_some() {
                true => queue.extend(parts.take(MOST_PARTS - queue.len())),
                false => found.push(schema),
            }
        }
        found
    }
}

/// The values that `schema` lists, if it takes no others.
pub fn listed_values(schema: &Value) -> Option<&[Value]> {
    let constant = schema.get("const").map(std::slice::from_ref);
    constant.or(schema["enum"].as_array().map(Vec::as_slice))
}

/// The JSON types that an argument takes.
#[derive(Clone, Copy, Default)]
pub struct Types {
    pub any_string: bool,
    pub listed_strings: bool,
    null: bool,
    boolean: bool,
    number: bool,
    container: bool,
}

impl Types {
    pub fn of(alternatives: &[&Value]) -> Self {
        let mut types = Self::default();
        for schema in alternatives {
            types.null |= schema["nullable"] == true;
            match listed_values(schema) {
                Some(values) => (values.iter().take(MOST_MEMBERS).chain(values.last()))
                    .for_each(|value| types.add_value(value)),
                None => types.add_named(schema),
            }
        }
        types
    }

    fn add_value(&mut self, value: &Value) {
        match value {
            Value::Null => self.null = true,
            Value::Bool(_) => self.boolean = true,
            Value::Number(_) => self.number = true,
            Value::String(_) => self.listed_strings = true,
            Value::Array(_) | Value::Object(_) => self.container = true,
        }
    }

    fn add_named(&mut self, schema: &Value) {
        let named = &schema["type"];
        let names = (named.as_array()).map_or(std::slice::from_ref(named), Vec::as_slice);
        for name in names.iter().take(MOST_MEMBERS) {
            match name.as_str() {
                Some("string") => self.any_string = true,
                Some("null") => self.null = true,
                Some("boolean") => self.boolean = true,
                Some("integer" | "number") => self.number = true,
                Some("array" | "object") => self.container = true,
                _ => {
                    let of_strings = ["pattern", "format", "minLength", "maxLength"];
                    self.any_string |= of_strings.iter().any(|key| schema.get(key).is_some());
                }
            }
        }
    }

    /// The JSON for a value that was written as `text`. Templates print the simple values as Python
    /// does, and models copy that.
    pub fn json_for(self, text: &str) -> String {
        let json = match text.trim() {
            "True" => Some("true".into()),
            "False" => Some("false".into()),
            "None" => Some("null".into()),
            json => compact_json(json),
        };
        let is_meant = |json: &String| match json.as_bytes()[0] {
            b'n' if self.null => true,
            _ if self.any_string => false,
            b'"' => true,
            b'n' => !self.listed_strings,
            b't' | b'f' => self.boolean || !self.listed_strings,
            b'[' | b'{' => self.container || !self.listed_strings,
            _ => self.number || !self.listed_strings,
        };
        (json.filter(is_meant)).unwrap_or_else(|| Value::from(text).to_string())
    }
}
