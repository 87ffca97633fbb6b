//! JSON handled as text, where a parsed value would lose a number's digits or cost too much memory.

use serde::de::IgnoredAny;

/// Tells of each byte in turn whether it belongs to a string, the closing quote excepted.
#[derive(Default)]
struct Strings {
    quoted: bool,
    escaped: bool,
}

impl Strings {
    fn holds(&mut self, byte: u8) -> bool {
        self.quoted ^= byte == b'"' && !self.escaped;
        self.escaped = self.quoted && byte == b'\\' && !self.escaped;
        self.quoted
    }

    fn holds_character(&mut self, character: char) -> bool {
        self.holds(character.try_into().unwrap_or(u8::MAX))
    }
}

/// About how many keys and values parsing would give: each follows one of a few marks.
pub fn count_values(json: &[u8]) -> usize {
    let mut strings = Strings::default();
    let is_mark = |&&byte: &&u8| !strings.holds(byte) && b"[{:,".contains(&byte);
    json.iter().filter(is_mark).count()
}

/// The length of the object or list that `text` starts with, if its brackets close.
pub(super) fn container_length(text: &str) -> Option<usize> {
    let (mut strings, mut depth) = (Strings::default(), 0_usize);
    for (at, byte) in text.bytes().enumerate() {
        match (strings.holds(byte), byte) {
            (false, b'{' | b'[') => depth += 1,
            (false, b'}' | b']') => depth = depth.checked_sub(1)?,
            _ => {}
        }
        if depth == 0 {
            return (at > 0).then_some(at + 1);
        }
    }
    None
}

/// `text` with no white space between its values, if it is JSON but for raw line breaks and tabs in
/// strings, which models often write.
pub fn compact_json(text: &str) -> Option<String> {
    let (mut strings, mut escaped) = (Strings::default(), String::with_capacity(text.len()));
    for character in text.chars() {
        let follows_backslash = strings.escaped;
        match (strings.holds_character(character), character) {
            // Its escape would turn into text.
            (true, ..' ') if follows_backslash => return None,
            (true, '\n') => escaped += "\\n",
            (true, '\t') => escaped += "\\t",
            (true, ..' ') => escaped += &format!("\\u{:04x}", u32::from(character)),
            _ => escaped.push(character),
        }
    }
    serde_json::from_str::<IgnoredAny>(&escaped).ok()?;
    escaped.retain(|it| strings.holds_character(it) || !it.is_ascii_whitespace());
    Some(escaped)
}
