//! Calls in every syntax, cut and damaged at every byte. They read alike however they arrive, and a call
//! that comes out has no text of another argument or of a tag in any of its own.

use fastrand::Rng;
use serde_json::{Map, Value, json};

use super::replies::{SYNTAXES, parse_with};
use super::rig::shapes_to_draw;
use crate::text::{
    ATEM, CallSyntax, HARMONY, KEY_VALUE_TAGS, Marks, ReplyParser, Tags, Thinking, Tool,
};

const FUNCTIONS: [(&str, [&str; 2]); 2] = [("save", ["path", "text"]), ("find", ["what", "where"])];
/// Each argument's value is made of one of these, which no tag has.
const LETTERS: [char; 4] = ['A', 'B', 'C', 'D'];

fn tools() -> [Tool; 2] {
    FUNCTIONS.map(|(name, keys)| {
        let properties = Map::from_iter(keys.map(|key| (key.into(), json!({"type": "string"}))));
        Tool {
            name: name.into(),
            description: String::new(),
            parameters: json!({"properties": properties}),
        }
    })
}

/// A call of each function, as its name and arguments.
fn draw_calls(rng: &mut Rng) -> Vec<Value> {
    let mut letters = LETTERS.into_iter();
    let mut value = || {
        let letter = letters.next().unwrap();
        let filling = ["", " ", "\n", "\"", "\\", "{", "}", "12", ", "];
        format!("{letter}{}{letter}", rng.choice(filling).unwrap())
    };
    let call = |(name, keys): (&str, [&str; 2])| {
        json!([
            name,
            Map::from_iter(keys.map(|key| (key.into(), value().into())))
        ])
    };
    FUNCTIONS.map(call).into()
}

/// `gap` is what XML has between its tags.
fn write(calls: &[Value], syntax: CallSyntax, gap: &str) -> String {
    let json = |call: &Value| json!({"name": call[0], "arguments": call[1]}).to_string();
    let xml = |call: &Value| {
        let parameter = |(key, value): (&String, &Value)| {
            format!(
                "<parameter={key}>{gap}{}{gap}</parameter>{gap}",
                value.as_str().unwrap()
            )
        };
        let parameters = String::from_iter(call[1].as_object().unwrap().iter().map(parameter));
        format!(
            "<function={}>{gap}{parameters}</function>",
            call[0].as_str().unwrap()
        )
    };
    let each = |body: &dyn Fn(&Value) -> String, between| {
        Vec::from_iter(calls.iter().map(body)).join(between)
    };
    let tagged = |body| format!("<tool_call>\n{body}\n</tool_call>");
    let in_tags = |tags: &Tags, call: &Value| {
        let around = |marks: Marks, text: &str| [marks.open, text, marks.close].concat();
        let argument = |(key, value): (&String, &Value)| {
            around(tags.key, key) + &around(tags.value, value.as_str().unwrap()) + gap
        };
        let arguments = String::from_iter(call[1].as_object().unwrap().iter().map(argument));
        let body = around(tags.name, call[0].as_str().unwrap()) + gap + &arguments + tags.end;
        around(tags.block, &body)
    };
    let name = |call: &Value| call[0].as_str().unwrap().to_owned();
    match syntax {
        CallSyntax::Named => each(
            &|call| format!("[TOOL_CALLS]{}[ARGS]{}", name(call), call[1]),
            "",
        ),
        CallSyntax::Tags(tags) => each(&|call| in_tags(tags, call), gap),
        CallSyntax::Channels(channels) => {
            let message = |call: &Value| {
                let body = channels
                    .tags
                    .map_or(call[1].to_string(), |it| in_tags(it, call));
                [channels.call.open, &name(call), channels.call.close, &body].concat()
            };
            each(&message, channels.thought.close)
        }
        CallSyntax::Json => each(&|call| tagged(json(call)), "\n"),
        CallSyntax::Xml => each(&|call| tagged(xml(call)), "\n"),
        CallSyntax::List(marker) => format!("{marker}[{}]", each(&json, ", ")),
        CallSyntax::Bare => each(&json, "\n"),
        CallSyntax::Invocations(_) => unreachable!("their own tests damage these"),
    }
}

/// The calls in `text`, which must be the same whole, a character at a time, and in two parts.
fn read(text: &str, syntax: CallSyntax, thinking: Thinking, rng: &mut Rng) -> Vec<Value> {
    let parser = ReplyParser::new(thinking, syntax, tools());
    let whole = parse_with(parser.clone(), &[text]);
    let (head, tail) = text.split_at(rng.usize(..=text.len()));
    for parts in [vec![head, tail], text.split_inclusive(|_| true).collect()] {
        assert_eq!(parse_with(parser.clone(), &parts), whole, "{parts:?}");
    }
    whole[2].as_array().unwrap().clone()
}

/// Runs `check` on the calls, their text, and a reader for changes to it.
fn for_each_reply(check: impl Fn(&[Value], &str, &mut dyn FnMut(&str) -> Vec<Value>)) {
    let rng = &mut Rng::with_seed(0);
    for _ in 0..shapes_to_draw(2) {
        let calls = draw_calls(rng);
        for (syntax, gap) in SYNTAXES
            .map(|it| (it, "\n"))
            .into_iter()
            .chain([CallSyntax::Xml, CallSyntax::Tags(&KEY_VALUE_TAGS)].map(|it| (it, "")))
            .chain([&HARMONY, &ATEM].map(|it| (CallSyntax::Channels(it), "\n")))
        {
            let text = write(&calls, syntax, gap);
            assert_eq!(read(&text, syntax, Thinking::Maybe, rng), calls, "{text}");
            for thinking in [Thinking::Maybe, Thinking::Begun] {
                check(&calls, &text, &mut |text| read(text, syntax, thinking, rng));
            }
        }
    }
}

#[test]
fn a_reply_that_is_cut_gives_only_whole_calls() {
    for_each_reply(|calls, text, read| {
        for end in 0..text.len() {
            assert!(calls.starts_with(&read(&text[..end])), "{}", &text[..end]);
        }
    });
}

/// One changed byte can add a character to a value, or leave the `n` of an escape, and no more.
#[track_caller]
fn assert_arguments_apart(calls: &[Value], text: &str) {
    for call in calls {
        let arguments = call[1].as_object().unwrap();
        assert_eq!(arguments.len(), 2, "{call} from {text:?}");
        for value in arguments.values().map(|it| it.as_str().unwrap()) {
            let owners = LETTERS.iter().filter(|&&it| value.contains(it)).count();
            let of_tags = value
                .matches(|it: char| it.is_lowercase() && it != 'n')
                .count();
            assert!(owners == 1 && of_tags <= 1, "{call} from {text:?}");
        }
    }
}

#[test]
fn a_damaged_byte_never_mixes_arguments() {
    for_each_reply(|_, text, read| {
        for at in 0..text.len() {
            for new in ["", "x", "\n", "\"", "\\", "<", ">", "}"] {
                let (replaced, inserted) = (
                    [&text[..at], new, &text[at + 1..]],
                    [&text[..at], new, &text[at..]],
                );
                for damaged in [replaced.concat(), inserted.concat()] {
                    assert_arguments_apart(&read(&damaged), &damaged);
                }
            }
        }
    });
}

#[test]
fn missing_tags_never_mix_arguments() {
    for_each_reply(|_, text, read| {
        let without =
            |text: &str, at: usize| [&text[..at], text[at..].split_once('>').unwrap().1].concat();
        for (first, _) in text.match_indices('<') {
            let damaged = without(text, first);
            assert_arguments_apart(&read(&damaged), &damaged);
            for (second, _) in damaged.match_indices("</") {
                let twice = without(&damaged, second);
                if text[first..].starts_with("</") {
                    assert_arguments_apart(&read(&twice), &twice);
                }
            }
        }
    });
}
