//! Checks and changes to a JSON schema before llguidance compiles it.

use std::collections::HashSet;
use std::ptr;

use serde_json::{Map, Value, json};

use crate::error::{Error, Result};

const MOST_VALUES: usize = 100_000;
const MOST_SOURCE_KIB: usize = 256;
const MOST_OPERATORS: usize = 4000;
const MOST_REFERENCES: usize = 2000;
/// The time to compile an object grows with the square of its keys, and with the cube if their
/// number is bounded.
const MOST_KEYS: usize = 1000;
const MOST_COUNTED_KEYS: usize = 100;
const MOST_KEYS_IN_ALL: usize = 10_000;
const MOST_ADDED_BYTES: usize = 64 << 10;
/// These bound each walk through references, of which there may be one for every property.
pub(super) const MOST_PARTS: usize = 64;
const LONGEST_POINTER: usize = 256;

const CLASSES: [&str; 6] = [r"\d", r"\D", r"\p", r"\P", r"\w", r"\W"];
const COMBINATORS: [&str; 3] = ["allOf", "anyOf", "oneOf"];
const SCHEMA_MAPS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
const SCHEMA_HOLDERS: [&str; 4] = [
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
];
const ON_FURTHER_KEYS: [&str; 5] = [
    "additionalProperties",
    "patternProperties",
    "unevaluatedProperties",
    "propertyNames",
    "minProperties",
];
/// The keywords that narrow a string or a number.
const BOUNDS: [&str; 9] = [
    "minLength",
    "maxLength",
    "format",
    "pattern",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
];

/// The size of the constraints of one request.
#[derive(Default)]
pub(super) struct Size {
    values: usize,
    references: usize,
    keys: usize,
    /// Of grammars and regular expressions.
    source_bytes: usize,
    operators: usize,
}

fn check(count: usize, most: usize, unit: &str) -> Result<()> {
    match count > most {
        true => Err(Error::Usage(format!(
            "the constraints are over the limit of {most} {unit}"
        ))),
        false => Ok(()),
    }
}

impl Size {
    /// In values of a schema, or what takes as much stack and time to compile.
    pub fn total(&self) -> usize {
        self.values + 3 * self.operators + self.source_bytes / 16
    }

    /// Counts text that is matched as it is.
    pub fn add_text(&mut self, text: &str) -> Result<()> {
        self.source_bytes += text.len() + 1;
        check(
            self.source_bytes.div_ceil(1024),
            MOST_SOURCE_KIB,
            "KiB of grammars and patterns",
        )
    }

    /// Counts a grammar or a regular expression. Each rule, group or repetition may be one more level
    /// of recursion, and a run of optional parts takes memory with the square of its length. A Unicode
    /// class takes kilobytes.
    pub fn add_source(&mut self, source: &str) -> Result<()> {
        let marks = source.matches([':', '(', '[', '{', '*', '+', '?']).count();
        let classes = CLASSES.map(|class| source.matches(class).count());
        let operators = marks - source.matches("::=").count() + classes.iter().sum::<usize>();
        self.operators += operators;
        self.add_text(source)?;
        check(
            operators,
            MOST_OPERATORS,
            "rules, groups, classes and repetitions in one grammar or pattern",
        )
    }

    /// Refuses a schema that takes the request past a limit.
    pub fn add(&mut self, schema: &Value) -> Result<()> {
        let count = |key| match &schema[key] {
            Value::Object(entries) => entries.len(),
            Value::Array(names) => names.len(),
            _ => 0,
        };
        let keys = count("properties").max(count("required"));
        let is_counted = ["minProperties", "maxProperties"]
            .iter()
            .any(|it| schema[it].is_number());
        self.values += 1;
        self.references += usize::from(schema["$ref"].is_string());
        self.keys += keys;
        check(self.values, MOST_VALUES, "values")?;
        check(self.references, MOST_REFERENCES, "references")?;
        check(self.keys, MOST_KEYS_IN_ALL, "properties")?;
        check(keys, MOST_KEYS, "properties in one object")?;
        if is_counted {
            check(
                keys,
                MOST_COUNTED_KEYS,
                "properties beside minProperties or maxProperties",
            )?;
        }
        let of_keys = schema["patternProperties"]
            .as_object()
            .into_iter()
            .flat_map(Map::keys);
        for pattern in of_keys
            .map(String::as_str)
            .chain(schema["pattern"].as_str())
        {
            self.add_source(pattern)?;
        }
        match schema {
            Value::Array(items) => items.iter().try_for_each(|item| self.add(item)),
            Value::Object(entries) => entries.values().try_for_each(|value| self.add(value)),
            _ => Ok(()),
        }
    }
}

/// The schemas directly inside `schema`.
fn children(schema: &Value) -> impl Iterator<Item = &Value> {
    let mapped = SCHEMA_MAPS.iter().flat_map(|&key| schema[key].as_object());
    let held = COMBINATORS
        .iter()
        .chain(&SCHEMA_HOLDERS)
        .flat_map(|&key| schema.get(key));
    (mapped.flat_map(Map::values)).chain(held.flat_map(|it| {
        it.as_array()
            .map_or(std::slice::from_ref(it), Vec::as_slice)
    }))
}

/// What the `$ref` of `schema` points to within `root`.
pub(super) fn referent<'a>(root: &'a Value, schema: &Value) -> Option<&'a Value> {
    let pointer = schema["$ref"].as_str()?.strip_prefix('#')?;
    root.pointer(Some(pointer).filter(|it| it.len() <= LONGEST_POINTER)?)
}

/// The schemas that `schema` combines or refers to.
pub(super) fn direct_parts<'a>(
    root: &'a Value,
    schema: &'a Value,
) -> impl Iterator<Item = &'a Value> + Clone {
    let members = COMBINATORS.iter().flat_map(|&key| schema[key].as_array());
    members.flatten().chain(referent(root, schema))
}

/// `schema`, its parts, and theirs. `None` if they are too many.
fn parts<'a>(root: &'a Value, schema: &'a Value) -> Option<Vec<&'a Value>> {
    let (mut parts, mut next) = (vec![schema], 0);
    while let Some(&part) = parts.get(next) {
        next += 1;
        parts.extend(direct_parts(root, part).take(MOST_PARTS));
        if parts.len() > MOST_PARTS {
            return None;
        }
    }
    Some(parts)
}

/// The keys that `schema` and its parts name, unless one of them says something about further keys.
pub(super) fn listed_keys<'a>(root: &'a Value, schema: &'a Value) -> Option<Vec<&'a str>> {
    let mut keys = Vec::new();
    let parts = parts(root, schema)?;
    for part in &parts {
        if ON_FURTHER_KEYS.iter().any(|key| part.get(key).is_some()) {
            return None;
        }
        let properties = part["properties"].as_object().into_iter();
        keys.extend(properties.flat_map(Map::keys).map(String::as_str));
    }
    if !keys.is_empty() {
        let required = parts.iter().flat_map(|part| part["required"].as_array());
        keys.extend(required.flatten().filter_map(Value::as_str));
    }
    Some(keys)
}

/// An object that lists its properties and says nothing of further keys gets none: left free, models
/// invent keys without end. The result is always a JSON object.
pub(super) fn closed(root: &Value) -> Value {
    let mut closing = Closing {
        root,
        wholes: HashSet::new(),
        shared: HashSet::new(),
        added_bytes: 0,
    };
    closing.survey(root);
    match root.is_object() {
        true => closing.copy(root),
        false => json!({}),
    }
}

struct Closing<'a> {
    root: &'a Value,
    /// The schemas that may describe a whole object.
    wholes: HashSet<*const Value>,
    /// Parts that describe one object together. Closed each by itself, they would contradict each other.
    shared: HashSet<*const Value>,
    /// Of the keys that objects have taken over from their parts.
    added_bytes: usize,
}

impl<'a> Closing<'a> {
    fn survey(&mut self, schema: &'a Value) {
        children(schema).for_each(|child| self.survey(child));
        let sources = ["properties", "$ref", "anyOf", "oneOf"].map(|key| schema.get(key));
        let count =
            sources.iter().flatten().count() + schema["allOf"].as_array().map_or(0, Vec::len);
        if count > 1 {
            let all = parts(self.root, schema).into_iter().flatten().skip(1);
            (self.shared).extend(
                all.chain(direct_parts(self.root, schema))
                    .map(ptr::from_ref),
            );
        }
        if count > 1 || schema["properties"].is_object() {
            self.wholes.insert(schema);
        }
    }

    fn copy(&mut self, value: &'a Value) -> Value {
        let mut copy: Map<_, _> = match value {
            Value::Object(entries) => {
                (entries.iter().map(|(key, it)| (key.clone(), self.copy(it)))).collect()
            }
            Value::Array(items) => return items.iter().map(|it| self.copy(it)).collect(),
            other => return other.clone(),
        };
        let address = ptr::from_ref(value);
        // Many objects may extend one that is wide. Past a limit, they stay open.
        if self.wholes.contains(&address)
            && !self.shared.contains(&address)
            && self.added_bytes < MOST_ADDED_BYTES
            && let Some(keys) = listed_keys(self.root, value)
            && (1..=2 * MOST_KEYS).contains(&keys.len())
            && let Value::Object(properties) = copy.entry("properties").or_insert(json!({}))
        {
            for key in keys {
                properties.entry(key).or_insert_with(|| {
                    self.added_bytes += key.len() + 1;
                    true.into()
                });
            }
            copy.insert("additionalProperties".into(), false.into());
        }
        copy.into()
    }
}

/// Drops each bound on a string or a number that `compiles` rejects.
pub(super) fn drop_bounds(schema: &mut Value, compiles: &dyn Fn(&Value) -> bool) {
    let schema = match schema {
        Value::Array(list) => return list.iter_mut().for_each(|it| drop_bounds(it, compiles)),
        Value::Object(schema) => schema,
        _ => return,
    };
    for (keyword, value) in schema.iter_mut() {
        let keyword = keyword.as_str();
        if COMBINATORS.contains(&keyword) || SCHEMA_HOLDERS.contains(&keyword) {
            drop_bounds(value, compiles);
        } else if let (true, Value::Object(children)) = (SCHEMA_MAPS.contains(&keyword), value) {
            children
                .values_mut()
                .for_each(|it| drop_bounds(it, compiles));
        }
    }
    let mut kept = Map::from_iter(schema.get("type").map(|it| ("type".into(), it.clone())));
    for keyword in BOUNDS {
        let Some(bound) = schema.get(keyword) else {
            continue;
        };
        kept.insert(keyword.into(), bound.clone());
        if !compiles(&kept.clone().into()) {
            kept.shift_remove(keyword);
            schema.shift_remove(keyword);
        }
    }
}

/// Only the names of an object's properties, those of their types that are plain, and which are required.
pub(super) fn outline(schema: &Value) -> Value {
    const TYPES: [&str; 7] = [
        "null", "boolean", "integer", "number", "string", "array", "object",
    ];
    let plain = |schema: &Value| match schema["type"].as_str().filter(|it| TYPES.contains(it)) {
        Some(name) => json!({"type": name}),
        None => json!({}),
    };
    let properties = schema["properties"].as_object().into_iter().flatten();
    let properties: Map<_, _> = properties
        .map(|(key, it)| (key.clone(), plain(it)))
        .collect();
    let required = schema["required"].as_array().into_iter().flatten();
    let required: Vec<_> = required.filter_map(Value::as_str).collect();
    let is_open = properties.is_empty();
    json!({"properties": properties, "required": required, "additionalProperties": is_open})
}
