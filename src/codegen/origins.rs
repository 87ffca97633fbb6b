//! Leads from a line of generated source back to the user's template that wrote it. Marks go into
//! the template's text, and come out of what it renders.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::Source;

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

impl Source {
    /// A compiler's `log`, with the templates' lines in place of those of `file`, which holds
    /// `preamble` and then the body.
    pub fn cite(&self, log: &str, file: &str, preamble: &str) -> String {
        let before = preamble.matches('\n').count();
        let cited = |message: &str| {
            let (start, place) = message.split_once(file)?;
            let place = place.strip_prefix(['(', ':'])?;
            let rest = place.trim_start_matches(|it: char| it.is_ascii_digit());
            let generated: usize = place[..place.len() - rest.len()].parse().ok()?;
            let line = generated.checked_sub(before)?;
            // What remains of `(LINE)` or of `:LINE:COLUMN`.
            let rest = rest.trim_start_matches(|it: char| it.is_ascii_digit() || ":)".contains(it));
            let message = match self.origins.get(&line) {
                Some(origin) => format!("{start}{origin} (generated line {generated}):{rest}"),
                None => message.into(),
            };
            let lacks_end = rest.contains("expected") && rest.contains(';');
            Some(match self.unfinished_before(line).filter(|_| lacks_end) {
                Some(origin) => format!("{origin}: a `;` may be missing here\n{message}"),
                None => message,
            })
        };
        let lines = log.lines().map(|it| cited(it).unwrap_or_else(|| it.into()));
        Vec::from_iter(lines).join("\n")
    }

    /// Compilers miss a `;` only at the next word, which is mostly on a later line.
    fn unfinished_before(&self, line: usize) -> Option<&String> {
        let code = (self.body.lines()).map(|it| it.split("//").next().unwrap_or_default().trim());
        let (text, number) = (code.zip(1..line))
            .filter(|(it, _)| !it.is_empty() && !it.starts_with('#'))
            .last()?;
        // A brace is suspect only where it ends a template.
        let is_finished = text.ends_with([';', '{', ','])
            || text.ends_with('}') && self.origins.contains_key(&line);
        self.origins.get(&number).filter(|_| !is_finished)
    }
}
