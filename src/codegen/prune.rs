//! Takes the helpers that a kernel never calls out of its CUDA source, for those who read it.
//! It goes by names alone, so a helper stays if anything that stays has a word like its name.

use std::collections::HashSet;
use std::ops::Range;

/// A `DEVICE` function, a macro, or a struct on one line.
struct Helper<'a> {
    name: &'a str,
    lines: Range<usize>,
}

pub(super) fn prune(source: &str) -> String {
    let lines = Vec::from_iter(source.lines());
    let code = Vec::from_iter(lines.iter().map(|it| code_of(it)));
    let mut kept = vec![true; lines.len()];
    for helper in unused(&code, helpers(&code)) {
        kept[helper.lines].fill(false);
    }
    drop_orphaned_comments(&lines, &mut kept);

    let mut lines = Vec::from_iter((lines.iter().zip(kept)).filter_map(|it| it.1.then_some(*it.0)));
    lines.dedup_by(|line, before| line.is_empty() && before.is_empty());
    (lines.join("\n") + "\n")
        .replace("{\n\n", "{\n")
        .replace("\n\n};", "\n};")
}

/// The line without its strings and its comment.
fn code_of(line: &str) -> String {
    let unquoted = String::from_iter(line.split('"').step_by(2));
    unquoted.split("//").next().unwrap_or_default().into()
}

fn is_word(it: char) -> bool {
    it.is_alphanumeric() || it == '_'
}

fn helpers(code: &[String]) -> Vec<Helper<'_>> {
    let (mut helpers, mut at) = (Vec::new(), 0);
    while at < code.len() {
        let helper = helper_at(code, at);
        at = helper.as_ref().map_or(at + 1, |it| it.lines.end);
        helpers.extend(helper);
    }
    helpers
}

fn helper_at(code: &[String], first: usize) -> Option<Helper<'_>> {
    let (line, rest) = (code[first].trim(), &code[first..]);
    let (name, last) = if let Some(definition) = line.strip_prefix("#define ") {
        let last = rest.iter().position(|it| !it.ends_with('\\'))?;
        (definition.split(|it| !is_word(it)).next()?, last)
    } else if let Some(definition) = code[first].strip_prefix("struct ")
        && line.ends_with("};")
    {
        (
            definition
                .split(['{', ':'])
                .next()?
                .split_whitespace()
                .last()?,
            0,
        )
    } else {
        let is_only_a_template = line.starts_with("template") && line.ends_with('>');
        let head = rest.get(usize::from(is_only_a_template))?;
        let (before_parameters, _) = head.split_once("DEVICE ")?.1.split_once('(')?;
        if before_parameters.contains("operator") {
            return None;
        }
        let mut depth = 0;
        let last = rest.iter().position(|it| {
            depth += it.matches('{').count() as isize - it.matches('}').count() as isize;
            depth == 0 && it.trim_end().ends_with(['}', ';'])
        })?;
        (before_parameters.rsplit(|it| !is_word(it)).next()?, last)
    };
    let lines = first..first + last + 1;
    Some(Helper { name, lines })
}

/// Those that no other line reaches, directly or through helpers.
fn unused<'a>(code: &[String], mut helpers: Vec<Helper<'a>>) -> Vec<Helper<'a>> {
    let is_free = |at: &usize| helpers.iter().all(|it| !it.lines.contains(at));
    let mut reached = Vec::from_iter((0..code.len()).filter(is_free));
    while !reached.is_empty() {
        let lines = reached.iter().map(|&at| &code[at]);
        let words: HashSet<_> =
            (lines.clone().flat_map(|it| it.split(|it| !is_word(it)))).collect();
        // A macro may paste a name together, as in `SUMS_##n`.
        let pasted = lines.flat_map(|it| it.rsplit("##").skip(1));
        let prefixes = Vec::from_iter(pasted.filter_map(|it| it.rsplit(|it| !is_word(it)).next()));
        let is_named = |helper: &mut Helper| {
            words.contains(helper.name) || prefixes.iter().any(|it| helper.name.starts_with(it))
        };
        reached = Vec::from_iter(helpers.extract_if(.., is_named).flat_map(|it| it.lines));
    }
    helpers
}

/// A comment goes if all the code that it speaks of has gone. That is the lines up to the next comment,
/// gap or struct's end or, for a heading, up to the next heading.
fn drop_orphaned_comments(lines: &[&str], kept: &mut [bool]) {
    let is_comment = |at: usize| lines[at].trim_start().starts_with("//");
    let after = |at: usize| (at..lines.len()).find(|&it| !is_comment(it));
    let is_heading = |at: usize| is_comment(at) && after(at).is_some_and(|it| lines[it].is_empty());
    let is_code = |at: &usize| {
        let is_condition = ["#if", "#else", "#endif"].map(|it| lines[*at].starts_with(it));
        !(lines[*at].is_empty() || is_comment(*at) || is_condition.contains(&true))
    };
    let was_kept = kept.to_vec();
    for first in (0..lines.len()).filter(|&at| is_comment(at) && was_kept[at]) {
        let Some(start) = after(first) else { return };
        let ends = |&at: &usize| match is_heading(first) {
            true => is_heading(at),
            false => was_kept[at] && (is_comment(at) || ["", "};"].contains(&lines[at].trim())),
        };
        let end = (start..lines.len()).find(ends).unwrap_or(lines.len());
        let code = Vec::from_iter((start..end).filter(is_code));
        if !code.is_empty() && code.iter().all(|&at| !was_kept[at]) {
            kept[first..end].fill(false);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::prune;

    #[test]
    fn helpers_stay_only_if_the_kernel_reaches_them() {
        let source = r#"// Numbers.

// Of both.
DEVICE int one() { return 1; }
DEVICE int two() { return one() + one(); }

// Only `four` calls it.
template <int N>
DEVICE int three() {
  asm("{ one");  // }

  return 3;
}

// Macros.

#define NAME_8 8
#define NAME(n) \
  NAME_##n

// Signals.

struct alignas(8) Signal { int state; };

// For nvcc.
#ifdef NVCC
#define TRAP trap()
#endif

// Formats.

struct Format {
  static DEVICE int four(Signal) { return three<4>(); }

  DEVICE int operator()() { return 5; }

  // The last.
  DEVICE int six() { return 6; }
};

void kernel() { Format()() + one() + NAME(8); }  // not two()
"#;
        let pruned = r"// Numbers.

// Of both.
DEVICE int one() { return 1; }

// Macros.

#define NAME_8 8
#define NAME(n) \
  NAME_##n

// Formats.

struct Format {
  DEVICE int operator()() { return 5; }
};

void kernel() { Format()() + one() + NAME(8); }  // not two()
";
        assert_eq!(prune(source), pruned);
    }
}
