//! Replies, as they are parted into reasoning, content and tool calls, and cut at stop strings.

use serde_json::{Value, json};

use crate::text::{
    CallSyntax, INVOKE_TAGS, KEY_VALUE_TAGS, Piece, ReplyParser, StopStrings, Thinking, Tool,
};

pub const LIST: CallSyntax = CallSyntax::List("<|tool_call|>");
/// All whose replies have no headers.
pub const SYNTAXES: [CallSyntax; 7] = [
    CallSyntax::Json,
    CallSyntax::Xml,
    LIST,
    CallSyntax::Bare,
    CallSyntax::Named,
    CallSyntax::Tags(&KEY_VALUE_TAGS),
    CallSyntax::Tags(&INVOKE_TAGS),
];

pub fn tools() -> Vec<Tool> {
    let tool = |name: &str, parameters| Tool {
        name: name.into(),
        description: "<&'é".into(),
        parameters,
    };
    let write = json!({
        "type": "object",
        "properties": {
            "text": {"type": "string"},
            "mode": {"$ref": "#/$defs/mode"},
            "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}, "maxItems": 2},
            "sync": {"type": "boolean"},
        },
        "required": ["mode", "sync"],
        "$defs": {
            "mode": {"type": "string", "enum": ["1", "all"]},
            "line": {"type": "integer", "minimum": 0, "maximum": 9},
        },
    });
    vec![tool("write", write), tool("now", json!({"z": 1, "a": 2}))]
}

/// The reasoning, the content, and each call as its name and arguments.
pub fn parse(thinking: Thinking, syntax: CallSyntax, parts: &[&str]) -> Value {
    parse_with(ReplyParser::new(thinking, syntax, tools()), parts)
}

pub fn parse_with(mut parser: ReplyParser, parts: &[&str]) -> Value {
    let mut pieces: Vec<_> = parts.iter().flat_map(|part| parser.push(part)).collect();
    pieces.extend(parser.finish(""));
    let (mut reasoning, mut content, mut calls) = (String::new(), String::new(), Vec::new());
    for piece in pieces {
        match piece {
            Piece::Reasoning(text) => reasoning += &text,
            Piece::Content(text) => content += &text,
            Piece::Call(call) => {
                calls.push(json!([call.name, call.arguments.parse::<Value>().unwrap()]))
            }
        }
    }
    json!([reasoning, content, calls])
}

/// The text whole, in two parts at every place, and a character at a time.
fn cuts(text: &str) -> impl Iterator<Item = Vec<&str>> {
    let halves = text
        .char_indices()
        .map(|(at, _)| vec![&text[..at], &text[at..]]);
    halves.chain([text.split_inclusive(|_| true).collect()])
}

#[track_caller]
pub fn assert_parses(thinking: Thinking, syntax: CallSyntax, text: &str, expected: Value) {
    for parts in cuts(text) {
        assert_eq!(parse(thinking, syntax, &parts), expected, "{parts:?}");
    }
}

#[test]
fn two_calls_survive_a_split_at_any_place_in_every_syntax() {
    let text = " é </tool_call></parameter> x\n";
    let arguments = json!({"text": text, "mode": "1", "lines": [1, 2], "sync": true});
    let write = json!({"name": "write", "arguments": arguments});
    let now = r#"{"name": "now", "parameters": {}}"#;
    let xml = format!(
        "<function=write>\n<parameter=text>\n{text}\n</parameter>\n<parameter=mode>\n1\n</parameter>\n\
         <parameter=lines>[1, 2]</parameter><parameter=sync>\nTrue\n</parameter>\n</function>"
    );
    let tagged = |first: &str, second: &str| {
        format!("a < b\n\n<tool_call>\n{first}\n</tool_call>\n<tool_call>{second}</tool_call>\n")
    };
    for (syntax, reply, content) in [
        (CallSyntax::Json, tagged(&write.to_string(), now), "a < b"),
        (
            CallSyntax::Xml,
            tagged(&xml, "<function=now></function>"),
            "a < b",
        ),
        (LIST, format!("<|tool_call|>[{write}, {now}]"), ""),
        (LIST, format!("<tool_call>[{write}, {now}]"), ""),
        (CallSyntax::Bare, format!("{write}\n{now}"), ""),
    ] {
        let expected = json!([
            "Hm <tool_call>.",
            content,
            [["write", arguments], ["now", {}]]
        ]);
        let reply = format!("\n<think>\nHm <tool_call>.\n</think>\n\n{reply}");
        assert_parses(Thinking::Maybe, syntax, &reply, expected);
    }
}

#[test]
fn what_is_not_a_call_stays_content() {
    let broken = "See <tool_call>{\"name\": oops}</tool_call>";
    let reply = format!("{broken}<tool_call>{{\"name\": \"now\"}}");
    let expected = json!(["", broken, [["now", {}]]]);
    assert_parses(Thinking::No, CallSyntax::Json, &reply, expected);
    for (syntax, text) in [
        (CallSyntax::Json, " <think> \n<tool_ca"),
        (
            CallSyntax::Xml,
            "<tool_call>\n<function=write>\n<parameter=text>\ncut",
        ),
        (CallSyntax::Bare, "{\"name\": \"Ada\"}"),
        (CallSyntax::Json, r#"{"name": "now"}"#),
        (
            CallSyntax::Json,
            r#"Such as {"name": "now", "arguments": {}}"#,
        ),
        (
            CallSyntax::Json,
            r#"<tool_call>{"name": "unknown", "arguments": {}}</tool_call>"#,
        ),
        (
            CallSyntax::Json,
            r#"<tool_call>{"name": "write", "args": {"text": "a"}}</tool_call>"#,
        ),
        (
            CallSyntax::Json,
            r#"<tool_call>{"name": "write", "arguments": {"text": "a"}}, "sync": true}}"#,
        ),
        (
            CallSyntax::Xml,
            "<tool_call>\n<function=write>\n<parameter=text>\na\n</parameter>\n",
        ),
        (
            CallSyntax::Xml,
            "<function=write>\n<parameter=text>\na\n</paramter>\n<parameter=mode>\n1\n</parameter>\n</function>",
        ),
        (
            CallSyntax::Xml,
            "<function=write>\n<parameter=text>\na\n</parameter>\nall\n</parameter>\n</function>",
        ),
        (LIST, "<|tool_call|>[]"),
        (LIST, " <tool_call>[oops"),
        (LIST, " <tool_ca"),
    ] {
        assert_parses(Thinking::No, syntax, text, json!(["", text, []]));
    }
}

#[test]
fn calls_are_read_as_models_really_write_them() {
    let json = r#"{"name": "write", "arguments": {"text": "a\nb", "sync": true}}"#;
    let xml = "<function=write>\n<parameter=text>\na\nb\n</parameter>\n<parameter=sync>\ntrue\n</parameter>\n</function>";
    let call = json!(["write", {"text": "a\nb", "sync": true}]);
    let tagged = |body: &str| format!("<tool_call>\n{body}\n</tool_call>");
    for (reply, content, count) in [
        (tagged(&json.replace("\\n", "\n")), "", 1),
        (tagged(&format!("{{{json}}}")), "", 1),
        (tagged(&format!("{{{json}")), "", 1),
        (tagged(&xml.replacen("</parameter>\n", "", 1)), "", 1),
        (tagged(&xml.replace("</parameter>\n", "")), "", 1),
        (tagged(&xml.replace("\n</function>", "")), "", 1),
        (json.into(), "", 1),
        (format!("[{json}, {json}]"), "", 2),
        (format!("{json}; {json}"), "", 2),
        (format!("So.\n{json}\n</tool_call>"), "So.", 1),
        (format!("So.\n\n{xml}\n</tool_call>"), "So.", 1),
        (format!("{xml}\nDone."), "\nDone.", 1),
        (format!("<tool_call>{json}\n</tool_c"), "", 1),
        (format!("<tool_call>{xml}\n{}", tagged(xml)), "", 2),
        (
            format!("A <tool_call> tag. {}", tagged(json)),
            "A <tool_call> tag.",
            1,
        ),
    ] {
        for syntax in SYNTAXES
            .into_iter()
            .filter(|&it| it != CallSyntax::Tags(&INVOKE_TAGS))
        {
            assert_parses(
                Thinking::No,
                syntax,
                &reply,
                json!(["", content, vec![&call; count]]),
            );
        }
    }
}

#[test]
fn a_call_in_reasoning_counts_only_if_nothing_follows_it() {
    let call = "<tool_call>\n<function=now>\n</function>\n</tool_call>";
    let now = json!(["now", {}]);
    for (rest, expected) in [
        (String::new(), json!(["Hm.", "", [now]])),
        ("\n</think>\n\n".into(), json!(["Hm.", "", [now]])),
        (format!("\n{call}\n"), json!(["Hm.", "", [now, now]])),
        (" No.".into(), json!([format!("Hm.\n{call} No."), "", []])),
        (
            "</think>No.".into(),
            json!([format!("Hm.\n{call}"), "No.", []]),
        ),
        (
            format!("</think>{call}"),
            json!([format!("Hm.\n{call}"), "", [now]]),
        ),
    ] {
        assert_parses(
            Thinking::Begun,
            CallSyntax::Xml,
            &format!("Hm.\n{call}{rest}"),
            expected,
        );
    }
    let mut parser = ReplyParser::new(Thinking::Begun, CallSyntax::Xml, tools());
    assert_eq!(parser.cut(call), [Piece::Reasoning(call.into())]);
}

#[test]
fn an_argument_in_xml_takes_the_type_that_its_schema_allows() {
    let big = "98765432109876543210987";
    let optional = |schema| json!({"anyOf": [schema, {"type": "null"}]});
    let config = "<parameter>\n<a>1</a>\n</parameter>\nSee <parameter=b>.";
    for (schema, text, expected) in [
        (json!({"type": "integer"}), big, big),
        (
            json!({"type": "array"}),
            &format!("[1.10,\n {big}]"),
            &format!("[1.10,{big}]"),
        ),
        (json!({"type": "string"}), "null", "\"null\""),
        (json!({"type": ["string", "null"]}), "None", "null"),
        (json!({"enum": ["1", true]}), "1", "\"1\""),
        (json!({"const": "True"}), "True", "\"True\""),
        (json!({"pattern": "^[0-9]+$"}), "12", "\"12\""),
        (optional(json!({"$ref": "#/$defs/room"})), "202", "\"202\""),
        (
            json!({"allOf": [{"$ref": "#/$defs/room"}]}),
            "202",
            "\"202\"",
        ),
        (
            json!({"anyOf": [{"enum": ["auto"]}, {"type": "integer"}]}),
            "5",
            "5",
        ),
        (json!({"$ref": "#/properties/a"}), "5", "5"),
        (
            json!({"type": "string"}),
            config,
            &json!(config).to_string(),
        ),
    ] {
        let tool = Tool {
            parameters: json!({"properties": {"a": schema}, "$defs": {"room": {"enum": ["101", "202"]}}}),
            ..tools().remove(0)
        };
        let reply = format!("<function=write>\n<parameter=a>\n{text}\n</parameter>\n</function>");
        let pieces = ReplyParser::new(Thinking::No, CallSyntax::Xml, [tool]).finish(&reply);
        let [Piece::Call(call)] = &pieces[..] else {
            panic!("{pieces:?}");
        };
        assert_eq!(call.arguments, format!("{{\"a\":{expected}}}"), "{schema}");
    }
}

#[test]
fn reasoning_is_only_at_the_start() {
    for (thinking, text, reasoning, content) in [
        (
            Thinking::Begun,
            "a\n\nb\n</think> c</think> ",
            "a\n\nb",
            "c</think> ",
        ),
        (Thinking::Begun, "cut </th", "cut </th", ""),
        (Thinking::Maybe, " a <think>b", "", " a <think>b"),
        (Thinking::Maybe, "<thi", "", "<thi"),
    ] {
        assert_parses(
            thinking,
            CallSyntax::Json,
            text,
            json!([reasoning, content, []]),
        );
    }
}

#[test]
fn a_stop_string_is_found_across_tokens() {
    for (text, kept, met) in [
        ("aa é aabc!", "aa é a", Some("abc")),
        ("xéabd", "xé", Some("abd")),
        ("zabcd", "z", Some("abc")),
        ("ends in ab", "ends in ab", None),
    ] {
        for parts in cuts(text) {
            let mut stops = StopStrings::new(["", "zabcd", "abc", "abd"].map(Into::into).into());
            let mut shown = String::new();
            let stop = parts.iter().find_map(|part| {
                let (text, stop) = stops.push(part);
                shown += &text;
                stop
            });
            assert_eq!((&*(shown + &stops.flush()), stop.as_deref()), (kept, met));
        }
    }
}

#[test]
fn random_markup_parses_alike_in_any_parts() {
    let words = [
        "<tool_call>",
        "</tool_call>",
        "<function=",
        "</function>",
        "<parameter=",
        "</parameter>",
        "<think>",
        "</think>",
        "<|tool_call|>",
        r#"{"name": "now", "arguments": "#,
        "write",
        "now",
        "text",
        "{",
        "}",
        "{}",
        "[",
        "]",
        "\"",
        "\\",
        ">",
        "<",
        ",",
        "\n",
        " ",
        "é",
    ];
    let (rng, mut calls) = (&mut fastrand::Rng::with_seed(0), 0);
    let whole = [
        "<tool_call>\n<function=now>\n</function>\n</tool_call>",
        r#"<tool_call>{"name": "now", "arguments": {}}</tool_call>"#,
    ];
    for _ in 0..super::rig::shapes_to_draw(3000) {
        let mut parts =
            Vec::from_iter((0..rng.usize(..12)).map(|_| words[rng.usize(..words.len())]));
        parts.insert(rng.usize(..=parts.len()), whole[rng.usize(..2)]);
        let (text, syntax) = (
            parts.concat(),
            rng.choice([CallSyntax::Json, CallSyntax::Xml, LIST])
                .unwrap(),
        );
        let at_once = parse(Thinking::Maybe, syntax, &[&text]);
        let characters = Vec::from_iter(text.split_inclusive(|_| true));
        assert_eq!(
            at_once,
            parse(Thinking::Maybe, syntax, &characters),
            "{text:?}"
        );
        calls += at_once[2].as_array().unwrap().len();
    }
    assert!(calls > 0);
}
