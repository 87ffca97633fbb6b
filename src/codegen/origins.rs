//! Leads from a line of generated source back to the user's template that wrote it. Marks go into
//! the template's text, and come out of what it renders.

use std::collections::BTreeMap;
use std::fmt::Write;

/// Unicode keeps these two out of all text.
const OPEN: char = '\u{FDD0}';
const CLOSE: char = '\u{FDD1}';

const TAGS: [(&str, &str); 3] = [("{{", "}}"), ("<%", "%>"), ("{#", "#}")];

/// `FILE:LINE` for lines of a body, which count from 1.
pub type Origins = BTreeMap<usize, String>;

/// Puts the file's number and the line's before each run of text outside Tera's tags. No mark
/// stands among white space, which tags may trim.
pub(super) fn mark(file: usize, template: &str) -> String {
    let (mut marked, mut closer) = (String::new(), None);
    for (line, number) in template.split_inclusive('\n').zip(1..) {
        let (mut rest, mut is_due) = (line, true);
        while let Some(next) = rest.chars().next() {
            let mut length = next.len_utf8();
            match (closer, TAGS.iter().find(|it| rest.starts_with(it.0))) {
                (Some(end), _) if rest.starts_with(end) => {
                    (closer, length, is_due) = (None, 2, true)
                }
                (None, Some(tag)) => (closer, length) = (Some(tag.1), 2),
                (None, None) if is_due && !next.is_whitespace() => {
                    let _ = write!(marked, "{OPEN}{file} {number}{CLOSE}");
                    is_due = false;
                }
                _ => {}
            }
            marked += &rest[..length];
            rest = &rest[length..];
        }
    }
    marked
}

/// The text without its marks, and what they said. `files` are in the order of their numbers.
pub(super) fn unmark(marked: String, files: &[String]) -> (String, Origins) {
    if files.is_empty() {
        return (marked, Origins::new());
    }
    let (mut text, mut origins) = (String::new(), Origins::new());
    let origin = |mark: &str| {
        let (file, line) = mark.split_once(' ')?;
        Some(format!(
            "{}:{line}",
            files.get(file.parse::<usize>().ok()?)?
        ))
    };
    for (line, number) in marked.split_inclusive('\n').zip(1..) {
        text.extend(line.split([OPEN, CLOSE]).step_by(2));
        let first = line.split([OPEN, CLOSE]).nth(1).and_then(origin);
        origins.extend(first.map(|it| (number, it)));
    }
    (text, origins)
}
