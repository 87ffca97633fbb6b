//! The families' own marks of reasoning and calls, from a template to the parts of a reply.

use serde_json::{Value, json};

use super::constraints::{assert_language, call, content};
use super::parrot::chat_model;
use super::replies::{assert_parses, parse_with, tools};
use super::support::{self, VOCABULARY};
use super::text::load;
use crate::text::{
    ATEM, CallSyntax, ChatFormat, Constraint, Conversation, Grammar, HARMONY, INVOKE_TAGS,
    KEY_VALUE_TAGS, Piece, ReplyParser, Thinking, ToolCall, Turn,
};

const KEY_VALUE: CallSyntax = CallSyntax::Tags(&KEY_VALUE_TAGS);
const INVOKE: CallSyntax = CallSyntax::Tags(&INVOKE_TAGS);
const IN_HARMONY: CallSyntax = CallSyntax::Channels(&HARMONY);
const IN_ATEM: CallSyntax = CallSyntax::Channels(&ATEM);

const ARGUMENTS: &str = r#"{"text": " 12\n", "mode": "1", "sync": true}"#;
const INVOKED: &str = "<invoke name=\"write\">\n<parameter name=\"text\"> 12\n</parameter>\n\
    <parameter name=\"mode\">1</parameter>\n<parameter name=\"sync\">true</parameter>\n</invoke>";
const HARMONY_THOUGHT: &str = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";

/// Takes reasoning only as `thinking`, and not beside the content of a message with calls.
const HARMONY_TEMPLATE: &str = "\
{%- for it in messages %}
  {%- if it.content and it.thinking and it.tool_calls %}{{ raise_exception('both') }}{% endif %}
  {%- if it.thinking %}<|channel|>analysis<|message|>{{ it.thinking }}<|end|>{% endif %}
  {%- for call in it.tool_calls %}to={{ call.function.name }};{% endfor %}
  {{- it.content }}
{%- endfor %}<|start|>assistant";

/// Replies with the reasoning `Hm.` and a call of `write` with [`ARGUMENTS`], as their models lay them out.
fn replies() -> Vec<(CallSyntax, String)> {
    let pairs = "<tool_call>write\n<arg_key>text</arg_key>\n<arg_value> 12\n</arg_value>\n\
        <arg_key>mode</arg_key>\n<arg_value>1</arg_value>\n\
        <arg_key>sync</arg_key>\n<arg_value>true</arg_value>\n</tool_call>";
    let thought = |call: &str| format!("<think>Hm.</think>\n{call}");
    let prefixed = (INVOKED.replace('<', "<atem:")).replace("<atem:/", "</atem:");
    vec![
        (KEY_VALUE, thought(pairs)),
        (
            KEY_VALUE,
            thought(&pairs.replace(">\n", ">").replace("write\n", "write")),
        ),
        (
            INVOKE,
            thought(&format!(
                "<minimax:tool_call>\n{INVOKED}\n</minimax:tool_call>"
            )),
        ),
        (
            CallSyntax::Named,
            thought(&format!("[TOOL_CALLS]write[ARGS]{ARGUMENTS}")),
        ),
        (
            CallSyntax::Named,
            thought(&format!(
                "[TOOL_CALLS]write[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}"
            )),
        ),
        (
            IN_HARMONY,
            format!(
                "{HARMONY_THOUGHT}<|channel|>commentary to=functions.write <|constrain|>json\
                 <|message|>{ARGUMENTS}"
            ),
        ),
        (
            IN_ATEM,
            format!(
                " to=self<|message|>Hm.<|eom|><|start|>assistant to=write<|message|>\
                 <atem:function_calls>\n{prefixed}\n</atem:function_calls>"
            ),
        ),
    ]
}

fn written() -> Value {
    json!([["write", ARGUMENTS.parse::<Value>().unwrap()]])
}

#[test]
fn a_call_is_read_and_enforced_as_its_model_writes_it() {
    for (syntax, reply) in replies() {
        assert_parses(
            Thinking::Maybe,
            syntax,
            &reply,
            json!(["Hm.", "", written()]),
        );
        let grammar = Grammar {
            thinking: Thinking::Maybe,
            ..call(syntax, tools().remove(0).parameters)
        };
        let barred = [
            reply.replace("true", "1"),
            reply.replace("write", "now"),
            reply.replace("mode", "mood"),
            reply[..reply.len() - 1].into(),
        ];
        assert_language(grammar, &[&reply], &barred.each_ref().map(String::as_str));
    }
}

#[test]
fn a_header_says_what_its_message_is() {
    let next = "<|end|><|start|>assistant";
    for (reply, expected) in [
        (
            format!("{HARMONY_THOUGHT}<|channel|>final<|message|>a < b <|"),
            json!(["Hm.", "a < b <|", []]),
        ),
        (
            format!(" to=functions.write<|channel|>commentary json<|message|>{ARGUMENTS}{next}"),
            json!(["", "", written()]),
        ),
        (
            format!("<|channel|>analysis to=functions.write<|message|>{ARGUMENTS}"),
            json!(["", "", written()]),
        ),
        (
            format!("<|channel|>commentary<|message|>So.{next}<|channel|>final<|message|>Yes."),
            json!(["", "So.\n\nYes.", []]),
        ),
        (
            "<|channel|>commentary to=functions.other<|message|>{}".into(),
            json!(["", "{}", []]),
        ),
        (
            "<|channel|>commentary to=functions.now<|message|>{} or not".into(),
            json!(["", "{} or not", []]),
        ),
        (
            "to be <|message|>".into(),
            json!(["", "to be <|message|>", []]),
        ),
        ("to".into(), json!(["", "to", []])),
    ] {
        assert_parses(Thinking::Maybe, IN_HARMONY, &reply, expected);
    }
    let mut parser = ReplyParser::new(Thinking::Maybe, IN_HARMONY, tools());
    let pieces = parser.cut(&format!("{HARMONY_THOUGHT}<|channel|>fin"));
    assert_eq!(pieces, [Piece::Reasoning("Hm.".into())]);
}

#[test]
fn a_constraint_binds_the_answers_message() {
    let grammar = Grammar {
        thinking: Thinking::Maybe,
        syntax: IN_HARMONY.into(),
        ..content(Constraint::Regex("[0-9]+".into()))
    };
    let answer = "<|channel|>final<|message|>12";
    let after_thought = format!("{HARMONY_THOUGHT}{answer}");
    assert_language(grammar, &[answer, &after_thought], &["12", HARMONY_THOUGHT]);
}

#[test]
fn only_the_end_of_a_turn_stops_a_reply_in_channels() {
    let mut gguf = support::llama();
    let names = ["<|end|>", "<|return|>", "<|call|>", "<|channel|>"];
    for (key, more) in [
        ("tokenizer.ggml.tokens", names.map(support::Value::from)),
        ("tokenizer.ggml.token_type", [3_u32; 4].map(Into::into)),
    ] {
        let Some(support::Value::Array(list)) = gguf.metadata.get_mut(key) else {
            panic!("{key} is no list");
        };
        list.extend(more);
    }
    let mut text = load(&gguf).unwrap();
    ChatFormat::new(HARMONY_TEMPLATE, &mut text).unwrap();
    let ids = [0, 1, 2, 3].map(|it| VOCABULARY as u32 + it);
    assert_eq!(
        ids.map(|it| text.stop_tokens.contains(&it)),
        [false, true, true, false]
    );
    assert_eq!(
        ids.map(|it| text.tokenizer.bytes(it).is_empty()),
        [false, true, true, false]
    );
}

#[test]
fn reasoning_reaches_a_template_in_the_form_that_it_takes() {
    let call = ToolCall {
        id: "1".into(),
        name: "now".into(),
        arguments: json!({}),
    };
    let reply = Turn::Assistant {
        reasoning: "Hm.".into(),
        content: "So.".into(),
        calls: vec![call],
    };
    let conversation = Conversation {
        turns: vec![Turn::User("When?".into()), reply],
        tools: tools(),
        opening: "At".into(),
        ..Conversation::default()
    };
    let expected = "When?<|channel|>analysis<|message|>Hm.\n\nSo.<|end|>to=now;\
                    <|start|>assistant<|channel|>final<|message|>At";
    let rendered = chat_model(HARMONY_TEMPLATE).1.render(&conversation);
    assert_eq!(rendered.unwrap(), (expected.into(), Thinking::No));
}

#[test]
fn a_template_names_its_marks_of_reasoning() {
    let format = chat_model("tools [THINK] [TOOL_CALLS] [ARGS]").1;
    let parser = ReplyParser::new(Thinking::Maybe, format.syntax(), tools());
    let parts = ["[THINK]Hm.[/TH", "INK]So.[TOOL_CALLS]now[ARGS]{}"];
    assert_eq!(
        parse_with(parser, &parts),
        json!(["Hm.", "So.", [["now", {}]]])
    );
}

#[test]
fn tags_are_a_templates_syntax_only_if_its_own_calls_read_back() {
    for (after_name, is_known) in [("", true), ("<tool_sep>", false)] {
        let template = format!(
            "tools {{% for it in messages %}}{{% for call in it.tool_calls %}}<tool_call>\
             {{{{ call.function.name }}}}{after_name}<arg_key>key</arg_key><arg_value>text\
             </arg_value></tool_call>{{% endfor %}}{{% endfor %}}"
        );
        assert_eq!(chat_model(&template).1.knows_tools(), is_known);
    }
}
