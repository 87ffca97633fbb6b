//! The `tojson` filter of chat templates. transformers makes it Python's `json.dumps`, which unlike
//! Jinja's own keeps the order of keys and leaves `<`, `&` and `'` alone.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde_json::Value;

/// Indentation can multiply a value's size many times.
const MOST_BYTES: usize = 64 << 20;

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
    let mut text = String::new();
    layout.write(&mut text, &value, 0);
    if text.len() > MOST_BYTES {
        return Err(invalid("tojson's text is over the limit of 64 MiB".into()));
    }
    Ok(if ascii { escape_to_ascii(&text) } else { text })
}

/// On one line, as `tojson` writes it by default. The value is a request's, and so far below the limit.
pub(super) fn spaced(value: &Value) -> String {
    let layout = Layout {
        indent: None,
        comma: ", ",
        colon: ": ",
    };
    let mut text = String::new();
    layout.write(&mut text, value, 0);
    text
}

struct Layout<'a> {
    indent: Option<u8>,
    comma: &'a str,
    colon: &'a str,
}

impl Layout<'_> {
    /// Stops soon after `text` has passed [`MOST_BYTES`].
    fn write(&self, text: &mut String, value: &Value, depth: usize) {
        let (open, items, close): (_, Vec<_>, _) = match value {
            Value::Array(items) if !items.is_empty() => {
                ('[', items.iter().map(|it| (None, it)).collect(), ']')
            }
            Value::Object(entries) if !entries.is_empty() => {
                let entries = entries.iter().map(|(key, it)| (Some(key), it));
                ('{', entries.collect(), '}')
            }
            Value::Number(number) if number.is_f64() => {
                return *text += &float_text(number.as_f64().unwrap_or_default());
            }
            leaf => return *text += &leaf.to_string(),
        };
        text.push(open);
        for (index, (key, item)) in items.into_iter().enumerate() {
            if text.len() > MOST_BYTES {
                return;
            }
            *text += if index > 0 { self.comma } else { "" };
            self.break_line(text, depth + 1);
            if let Some(key) = key {
                *text += &format!("{}{}", Value::from(&**key), self.colon);
            }
            self.write(text, item, depth + 1);
        }
        self.break_line(text, depth);
        text.push(close);
    }

    fn break_line(&self, text: &mut String, depth: usize) {
        if let Some(width) = self.indent {
            text.push('\n');
            *text += &" ".repeat(usize::from(width) * depth);
        }
    }
}

/// Python and Rust change to an exponent at the same sizes, but Python gives it a sign and two digits.
pub(super) fn float_text(float: f64) -> String {
    let text = format!("{float:?}");
    match text
        .split_once('e')
        .map(|(digits, it)| (digits, it.parse::<i32>()))
    {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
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
