//! What the host does to a draw: schemas, grammars, required calls and penalties.

use llguidance::Matcher;
use serde_json::{Value, json};

use super::parrot::{TEMPLATE, chat_model};
use super::plans::GREEDY;
use super::replies::{SYNTAXES, parse, tools};
use super::support::{END_OF_TURN, VOCABULARY};
use crate::error::Result;
use crate::sampling::{Adjuster, Adjustments, Draw, Sampling};
use crate::text::{
    CallSyntax, Constraint, Grammar, Grammars, TextStream, Thinking, Tool, masks_after,
};

pub fn content(constraint: Constraint) -> Grammar {
    Grammar {
        thinking: Thinking::No,
        content: Some(constraint),
        tools: Vec::new(),
        syntax: CallSyntax::Json.into(),
        several_calls: false,
    }
}

/// A required call of `write`, with these `parameters`.
pub fn call(syntax: CallSyntax, parameters: Value) -> Grammar {
    Grammar {
        thinking: Thinking::No,
        content: None,
        tools: vec![Tool {
            parameters,
            ..tools().remove(0)
        }],
        syntax: syntax.into(),
        several_calls: false,
    }
}

pub fn compile(grammar: Grammar) -> Result<Matcher> {
    Grammars::new(&chat_model(TEMPLATE).0, VOCABULARY)?.compile(grammar, &|| true)
}

fn refusal(grammar: Grammar) -> String {
    compile(grammar).map(drop).unwrap_err().to_string()
}

/// Whether the masks let a model say `text`, a byte at a time, and then stop.
fn allows(matcher: &Matcher, text: &str) -> bool {
    let mut matcher = matcher.deep_clone();
    text.bytes()
        .map(u32::from)
        .chain([END_OF_TURN])
        .all(|token| {
            let is_allowed = matcher.compute_mask_or_eos().unwrap().is_allowed(token);
            is_allowed && (token == END_OF_TURN || matcher.consume_token(token).is_ok())
        })
}

#[track_caller]
pub fn assert_language(grammar: Grammar, allowed: &[&str], barred: &[&str]) {
    let matcher = compile(grammar).unwrap();
    for text in allowed {
        assert!(allows(&matcher, text), "{text:?} is barred");
    }
    for text in barred {
        assert!(!allows(&matcher, text), "{text:?} is allowed");
    }
}

/// What a model says under `grammar` if it babbles, but now and then tries to close a tag.
fn babble(grammar: Grammar, seed: u64) -> String {
    let text = chat_model(TEMPLATE).0;
    let matcher = compile(grammar);
    let sampling = Sampling {
        temperature: 1.0,
        seed,
        ..GREEDY
    };
    let (mut matcher, mut last) = (matcher.unwrap(), None);
    let wishes = b"<think>a</think>\n<tool_call>\n</parameter>\n</arg_value>\"}  "
        .iter()
        .cycle();
    let (mut stream, mut said) = (TextStream::message(&text.tokenizer), String::new());
    for (position, &wish) in wishes.skip(seed as usize % 2).take(5000).enumerate() {
        let mut logits = vec![0.0; VOCABULARY];
        logits[usize::from(wish)] = 9.0;
        let masks = masks_after(&mut matcher, last.as_slice(), &[]).unwrap();
        let draw = Draw {
            masks: Some(&masks),
            ..sampling.into()
        };
        match *last.insert(draw.token(&logits, position)) {
            token if text.stop_tokens.contains(&token) => return said,
            token => said += &stream.push(token),
        }
    }
    panic!("no end to {said:?}");
}

#[test]
fn a_required_call_is_well_formed_in_every_syntax() {
    for syntax in SYNTAXES {
        for (seed, thinking) in
            (0..6).zip([Thinking::No, Thinking::Maybe, Thinking::Begun].repeat(2))
        {
            let grammar = Grammar {
                thinking,
                several_calls: seed > 2,
                ..call(syntax, tools().remove(0).parameters)
            };
            let said = babble(grammar, seed);
            let parsed = parse(thinking, syntax, &[&said]);
            let (name, arguments) = (&parsed[2][0][0], &parsed[2][0][1]);
            assert!(
                name == "write" && parsed[1].as_str().unwrap().trim().is_empty(),
                "{said}"
            );
            assert!(
                arguments["mode"] == "1" || arguments["mode"] == "all",
                "{said}"
            );
            assert!(arguments["sync"].is_boolean(), "{said}");
        }
    }
}

#[test]
fn a_schema_binds_the_content_after_any_reasoning() {
    let schema = json!({
        "type": "object", "required": ["age", "name"], "additionalProperties": false,
        "properties": {
            "age": {"type": "integer", "minimum": 10, "maximum": 20},
            "name": {"type": "string", "maxLength": 3},
        },
    });
    for (seed, thinking) in (0..).zip([Thinking::Maybe, Thinking::No, Thinking::Begun]) {
        let grammar = Grammar {
            thinking,
            ..content(Constraint::Schema(schema.clone()))
        };
        let parsed = parse(thinking, CallSyntax::Json, &[&babble(grammar, seed)]);
        let person: Value = parsed[1].as_str().unwrap().parse().unwrap();
        assert_eq!(parsed[0] == "", thinking == Thinking::No, "{parsed}");
        assert!((10..=20).contains(&person["age"].as_i64().unwrap()));
        assert!(person["name"].as_str().unwrap().chars().count() <= 3);
    }
}

#[test]
fn penalties_and_biases_change_the_draw() {
    let logits = [4.0, 3.0, 1.5, -1.0];
    let drawn = |change: fn(&mut Adjustments)| {
        let mut adjustments = Adjustments::default();
        change(&mut adjustments);
        let mut adjuster = Adjuster::new(&adjustments, &[0], &[]);
        [(); 5].map(|()| {
            let token = Draw::first(GREEDY, adjuster.as_ref()).token(&logits, 0);
            adjuster.iter_mut().for_each(|it| it.accept(token));
            token
        })
    };
    assert_eq!(drawn(|_| ()), [0; 5]);
    assert_eq!(drawn(|it| it.presence = 2.0), [0, 1, 0, 0, 0]);
    assert_eq!(drawn(|it| it.frequency = 1.4), [0, 1, 0, 1, 2]);
    assert_eq!(drawn(|it| it.repetition = Some(4.0)), [1, 2, 0, 0, 0]);
    assert_eq!(drawn(|it| it.bias = vec![(3, 6.0)]), [3; 5]);
}

#[test]
fn a_long_chain_of_references_is_compiled_or_refused() {
    let chain = |links: usize| {
        let mut schema =
            json!({"$ref": "#/$defs/a0", "$defs": {format!("a{links}"): {"type": "null"}}});
        for link in 0..links {
            schema["$defs"][format!("a{link}")] = json!({"$ref": format!("#/$defs/a{}", link + 1)});
        }
        content(Constraint::Schema(schema))
    };
    compile(chain(1999)).unwrap();
    assert!(refusal(chain(20_000)).contains("2000 references"));
}

#[test]
fn a_long_chain_of_rules_and_groups_is_compiled_or_refused() {
    let chain = |links: usize, depth: usize, [first, mark]: [&str; 2]| {
        let (open, close) = ("(".repeat(depth), ")".repeat(depth));
        let rules = (0..links).map(|it| format!("a{it}{mark}{open}a{}{close}\n", it + 1));
        let rules = format!(
            "{first}{mark}a0\n{}a{links}{mark}\"x\"",
            String::from_iter(rules)
        );
        content(Constraint::Grammar(rules))
    };
    let (gbnf, lark) = (["root", "::="], ["start", ":"]);
    for grammar in [
        chain(1990, 1, gbnf),
        chain(266, 14, gbnf),
        chain(3990, 0, lark),
        chain(137, 28, lark),
    ] {
        assert_language(grammar, &["x"], &[""]);
    }
    assert!(refusal(chain(2000, 0, gbnf)).contains("2000 rules"));
    assert!(refusal(chain(140, 28, lark)).contains("4000 rules, groups"));
}

fn with_properties(count: usize, schema: Value) -> Value {
    json!({"properties": Value::from_iter((0..count).map(|it| (format!("a{it}"), schema.clone())))})
}

#[test]
fn a_schema_that_would_take_long_to_compile_is_refused() {
    let mut counted = with_properties(101, json!({}));
    counted["maxProperties"] = 1.into();
    let wide = with_properties(1001, json!({}));
    let in_lark = Constraint::Grammar(format!("start: %json {wide}"));
    assert!(refusal(content(in_lark)).contains("1000 properties in one object"));
    for (schema, limit) in [
        (wide, "1000 properties in one object"),
        (
            with_properties(100, with_properties(100, json!({}))),
            "10000 properties",
        ),
        (counted, "100 properties beside"),
        (json!({"enum": vec![0; 100_000]}), "100000 values"),
        (json!({"pattern": "a?".repeat(4001)}), "4000 rules, groups"),
        (json!({"pattern": r"\w\PL".repeat(2001)}), "classes"),
        (json!({"pattern": "a".repeat(300_000)}), "256 KiB"),
    ] {
        assert!(
            refusal(content(Constraint::Schema(schema))).contains(limit),
            "{limit}"
        );
    }
}

#[test]
fn a_definition_counts_for_each_argument_that_refers_to_it() {
    for kind in ["string", "integer"] {
        let mut parameters = with_properties(1000, json!({"$ref": "#/$defs/large"}));
        parameters["$defs"] = json!({"large": {"type": kind, "description": " ".repeat(1 << 20)}});
        assert!(refusal(call(CallSyntax::Xml, parameters)).contains("4 MiB"));
    }
}

#[test]
fn an_object_that_lists_its_properties_gets_no_others() {
    let (a, b) = (
        json!({"properties": {"a": {}}}),
        json!({"properties": {"b": {}}}),
    );
    let (one, both, more) = (
        r#"{"a": 1}"#,
        r#"{"a": 1, "b": 2}"#,
        r#"{"a": 1, "b": 2, "c": 3}"#,
    );
    for (schema, allowed, barred) in [
        (a.clone(), one, Some(both)),
        (
            json!({"items": a}),
            &*format!("[{one}]"),
            Some(&*format!("[{both}]")),
        ),
        (
            json!({"$ref": "#/$defs/a", "$defs": {"a": a}}),
            one,
            Some(both),
        ),
        (json!({"anyOf": [a, b]}), one, Some(both)),
        (
            json!({"allOf": [{"$ref": "#/$defs/a"}, b], "$defs": {"a": a}}),
            both,
            Some(more),
        ),
        (
            json!({"properties": {"a": {}}, "required": ["a", "b"]}),
            both,
            Some(more),
        ),
        (
            json!({"properties": {"a": {}}, "additionalProperties": true}),
            more,
            None,
        ),
        (json!({"type": "object"}), more, None),
    ] {
        assert_language(
            content(Constraint::Schema(schema)),
            &[allowed],
            barred.as_slice(),
        );
    }
}

#[test]
fn a_tool_keeps_all_of_its_schema_that_can_be_enforced() {
    let json = |a: &str, b: &str| {
        format!(
            "<tool_call>\n{{\"name\": \"write\", \"arguments\": {{\"a\": {a}, \"b\": {b}}}}}\n</tool_call>"
        )
    };
    let parameters =
        |a: &Value| json!({"properties": {"a": a, "b": {"type": "integer", "maximum": 5}}});
    for (a, good, bad) in [
        (
            json!({"type": "string", "pattern": "^(?!x)", "maxLength": 2}),
            "\"xy\"",
            "\"xyz\"",
        ),
        (
            json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX}),
            "-7",
            "0.5",
        ),
        (
            json!({"type": "number", "minimum": 0, "maximum": f32::MAX}),
            "0.5",
            "-1",
        ),
    ] {
        let grammar = call(CallSyntax::Json, parameters(&a));
        assert_language(
            grammar,
            &[&json(good, "5")],
            &[&json(bad, "5"), &json(good, "6")],
        );
        compile(call(CallSyntax::Xml, parameters(&a))).unwrap();
    }
    let lost = json!({"$ref": "#/nowhere"});
    assert_language(
        call(CallSyntax::Json, parameters(&lost)),
        &[&json("[]", "5")],
        &[&json("[]", "[]")],
    );
    let lookahead = Constraint::Schema(json!({"type": "string", "pattern": "^(?!x)"}));
    assert!(refusal(content(lookahead)).contains("cannot be enforced"));
}

#[test]
fn a_choice_or_a_regex_is_the_whole_content() {
    let choice = || Constraint::Choice(["a", "ab", "\"\x7f"].map(Into::into).into());
    assert_language(
        content(choice()),
        &["a", "ab", "\"\x7f"],
        &["", " a", "b", "abb"],
    );
    let regex = || Constraint::Regex(r"\d{2}/\d+".into());
    assert_language(content(regex()), &["12/3", "12/34"], &["12/", " 12/3"]);
    for (constraint, text) in [(choice(), "ab"), (regex(), "12/3")] {
        let grammar = Grammar {
            thinking: Thinking::Maybe,
            ..content(constraint)
        };
        assert_language(
            grammar,
            &[text, &format!("<think>Hm</think>\n\n{text}")],
            &["<think></think>"],
        );
    }
}

#[test]
fn gbnf_matches_as_it_would_a_character_at_a_time() {
    let nested = r#"list ::= "(" (list | [a-z]+)? ("," list)* ")""#;
    let cases: [(&str, &[&str], &[&str]); 9] = [
        (
            r#"root ::= "yes" | "no" |"#,
            &["yes", "no", ""],
            &["ye", " no"],
        ),
        (
            "# a: b\nroot ::= x-1{2,3} # c\n\n x-1 ::= [^a-c\\]]",
            &["dé", "\n-z"],
            &["d", "da", "d]", "dddd"],
        ),
        (
            r#"root ::= "\x41\u00e9\n\"" . [+-]{2} "b"{1,}"#,
            &["Aé\n\"\n+-bb"],
            &["Aé\n\"+-b"],
        ),
        (
            "root ::= (\n  \"a\" |\n  \"b\"\n)+ \"c\"?*",
            &["abba", "acc"],
            &["c"],
        ),
        (r#"root ::= [a-z]+ "x""#, &["axx"], &["x", "xa"]),
        (
            &format!("root ::= list\n{nested}"),
            &["()", "(ab,(),((c)))"],
            &["(", "(a,b)"],
        ),
        (
            &format!("root ::= .* \"</a>\" list\n{nested}"),
            &["(</b></a>(x)", "</a></a>()"],
            &["</a>", "()"],
        ),
        (
            r#"root ::= root "+" [0-9]+ | [0-9]* "0""#,
            &["0", "100+12+3"],
            &["1", "0+"],
        ),
        (
            r#"root ::= <[97-98]> !<[97]> "c""#,
            &["abc", "bbc"],
            &["aac", "cbc"],
        ),
    ];
    for (source, allowed, barred) in cases {
        assert_language(content(Constraint::Grammar(source.into())), allowed, barred);
    }
}

#[test]
fn faulty_gbnf_is_refused_with_its_line() {
    let deep = format!("root ::= {}", "(".repeat(1000));
    for (source, cause) in [
        (
            "root ::= a\na ::= \"b",
            "line 2: a string or a class does not end",
        ),
        ("root ::= a", "no rule defines `a`"),
        ("a ::= \"b\"", "no rule defines `root`"),
        ("root ::= [z-a]", "backwards"),
        ("root ::= \"a\" )", "line 1: expected a name"),
        ("root ::= <none>", "`<none>` is no token"),
        (&deep, "14 nested groups"),
    ] {
        let error = refusal(content(Constraint::Grammar(source.into())));
        assert!(error.contains(cause), "{error}");
    }
    let deepest = format!("root ::= {}\"a\"{}", "(".repeat(14), ")*".repeat(14));
    assert_language(content(Constraint::Grammar(deepest)), &["aa"], &["b"]);
}
