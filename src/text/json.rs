//! The `tojson` filter of chat templates. transformers makes it Python's `json.dumps`, which unlike
//! Jinja's own keeps the order of keys and leaves `<`, `&` and `'` alone.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde_json::Value;

pub(super) fn to_json(value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let mut value = serde_json::to_value(value).map_err(|error| invalid(error.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let indent: Option<u8> = options.get("indent")?;
    let separators: Option<Vec<String>> = options.get("separators")?;
    let (comma, colon) = match separators.as_deref() {
        Some([comma, colon]) => (comma.as_str(), colon.as_str()),
        Some(_) => return Err(invalid("tojson takes two separators".into())),
        None if indent.is_some() => (",", ": "),
        None => (", ", ": "),
    };
    let ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    let layout = Layout {
        indent,
        comma,
        colon,
    };
    let text = layout.write(&value, 0);
    Ok(if ascii { escape_to_ascii(&text) } else { text })
}

/// On one line, as `tojson` writes it by default.
pub(super) fn spaced(value: &Value) -> String {
    let layout = Layout {
        indent: None,
        comma: ", ",
        colon: ": ",
    };
    layout.write(value, 0)
}

struct Layout<'a> {
    indent: Option<u8>,
    comma: &'a str,
    colon: &'a str,
}

impl Layout<'_> {
    fn write(&self, value: &Value, depth: usize) -> String {
        let nested = |value| self.write(value, depth + 1);
        let (open, items, close): (_, Vec<_>, _) = match value {
            Value::Array(items) if !items.is_empty() => {
                ('[', items.iter().map(nested).collect(), ']')
            }
            Value::Object(entries) if !entries.is_empty() => {
                let entries = entries.iter().map(|(key, value)| {
                    format!("{}{}{}", Value::from(&**key), self.colon, nested(value))
                });
                ('{', entries.collect(), '}')
            }
            leaf => return leaf.to_string(),
        };
        let (inside, outside) = (self.line_break(depth + 1), self.line_break(depth));
        let items = items.join(&[self.comma, &inside].concat());
        format!("{open}{inside}{items}{outside}{close}")
    }

    fn line_break(&self, depth: usize) -> String {
        match self.indent {
            Some(width) => format!("\n{}", " ".repeat(usize::from(width) * depth)),
            None => String::new(),
        }
    }
}

fn escape_to_ascii(text: &str) -> String {
    text.encode_utf16()
        .map(|unit| match unit {
            ..0x7F => char::from(unit as u8).to_string(),
            _ => format!("\\u{unit:04x}"),
        })
        .collect()
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}
