//! What each API makes of one scripted reply, streamed and whole.

use serde_json::{Value, json};

use super::served::{CHAT, CONTEXT, Served, hello};

const REPLY: &str = "<think>Hm.</think>A 🦀.\n<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": 1}}\
                     </tool_call>\n<tool_call>{\"name\": \"f\"}</tool_call>";

/// The same conversation in every API.
const HEARD: &str = "{\"type\": \"function\", \"function\": {\"name\": \"f\", \"description\": \"\", \
    \"parameters\": {\"type\": \"object\"}}}\nsystem\nBe brief.\nuser\nHi\nthere\nassistant\n\
    <think>So.</think>Wait.<tool_call>{\"name\": \"f\", \"arguments\": {\"b\": 2}}</tool_call>\n\
    tool\nDone\nassistant\n";

/// The whole response, and then the events of the same request streamed.
pub fn both(served: &Served, path: &str, mut body: Value) -> (Value, Vec<Value>) {
    let whole = served.post(path, &body);
    assert_eq!(whole.status, 200, "{}", whole.body);
    body["stream"] = true.into();
    (whole.json(), served.post(path, body).events())
}

pub fn gathered<'a>(values: &'a [Value], pointer: &str) -> Vec<&'a Value> {
    let found = values.iter().filter_map(|value| value.pointer(pointer));
    found.filter(|value| !value.is_null()).collect()
}

pub fn joined(values: &[Value], pointer: &str) -> String {
    gathered(values, pointer)
        .into_iter()
        .filter_map(Value::as_str)
        .collect()
}

/// The types of events, with repeats and a common prefix left out.
fn outline(events: &[Value], prefix: &str) -> String {
    let mut types = gathered(events, "/type");
    types.dedup();
    let names = types
        .iter()
        .map(|it| it.as_str().unwrap().trim_start_matches(prefix));
    names.collect::<Vec<_>>().join(" ")
}

#[test]
fn chat_completions_part_reasoning_content_and_calls() {
    let served = Served::new(REPLY);
    let call = json!({"id": "1", "function": {"name": "f", "arguments": "{\"b\":2}"}});
    let body = json!({
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "text", "text": "there"}]},
            {"role": "assistant", "content": "Wait.", "reasoning_content": "So.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "Done"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}, {"type": "web_search"}],
        "stream_options": {"include_usage": true}, "unknown": [1], "stop": null,
    });
    let (whole, events) = both(&served, CHAT, body.clone());
    assert_eq!(served.heard(), HEARD);
    let message = &whole["choices"][0]["message"];
    for (key, text) in [("reasoning_content", "Hm."), ("content", "A 🦀.")] {
        assert_eq!(message[key], text);
        assert_eq!(joined(&events, &format!("/choices/0/delta/{key}")), text);
    }
    let calls = message["tool_calls"].as_array().unwrap();
    assert_eq!(gathered(calls, "/function/arguments"), ["{\"a\":1}", "{}"]);
    assert_ne!(calls[0]["id"], calls[1]["id"]);
    let streamed = |key| gathered(&events, &format!("/choices/0/delta/tool_calls/0/{key}"));
    assert_eq!(streamed("function"), gathered(calls, "/function"));
    assert_eq!(streamed("index"), [0, 1]);
    assert_eq!(
        gathered(&events, "/choices/0/finish_reason"),
        ["tool_calls"]
    );

    // One chunk has the usage, and the second request found the first one's prompt.
    assert_eq!(
        gathered(&events, "/usage/completion_tokens"),
        [REPLY.len() + 1]
    );
    let cached = whole["usage"]["prompt_tokens"]
        .as_u64()
        .unwrap()
        .saturating_sub(13)
        / 64
        * 64;
    assert_eq!(
        gathered(&events, "/usage/prompt_tokens_details/cached_tokens"),
        [cached]
    );

    let with = |key: &str, value: Value| {
        let mut body = body.clone();
        body[key] = value;
        served.post(CHAT, body).json()["choices"][0]["message"].take()
    };
    let single = with("parallel_tool_calls", false.into());
    assert_eq!(single["tool_calls"].as_array().unwrap().len(), 1);
    assert_eq!(
        with("tool_choice", "none".into())["tool_calls"],
        Value::Null
    );
    let begun = with("chat_template_kwargs", json!({"enable_thinking": true}));
    assert_eq!(begun["reasoning_content"], "<think>Hm.");
}

#[test]
fn an_answer_ends_at_a_stop_string_a_limit_or_the_context() {
    let served = Served::new("a🦀 stop here");
    let nearly_full = json!([{"role": "user", "content": "x".repeat(CONTEXT - 18)}]);
    for (fields, content, reason) in [
        (json!({}), "a🦀 stop here", "stop"),
        (json!({"stop": ["🦀 stay", "top h"]}), "a🦀 s", "stop"),
        (json!({"stop_sequences": ["top"]}), "a🦀 s", "stop"),
        (json!({"max_tokens": -1}), "a🦀 stop here", "stop"),
        (json!({"stop_token_ids": [32]}), "a🦀", "stop"),
        (json!({"n_predict": 1}), "a", "length"),
        (json!({"max_output_tokens": 1}), "a", "length"),
        (json!({"stop": "here!"}), "a🦀 stop here", "stop"),
        (
            json!({"max_completion_tokens": 3, "max_tokens": 9}),
            "a\u{FFFD}",
            "length",
        ),
        (json!({"messages": nearly_full}), "a", "length"),
    ] {
        let (whole, events) = both(&served, CHAT, hello(fields));
        assert_eq!(whole["choices"][0]["message"]["content"], content);
        assert_eq!(whole["choices"][0]["finish_reason"], reason);
        assert_eq!(joined(&events, "/choices/0/delta/content"), content);
        assert!(gathered(&events, "/usage").is_empty());
    }
}

#[test]
fn logprobs_cover_each_token_once() {
    let served = Served::new("aé");
    let (whole, events) = both(
        &served,
        CHAT,
        hello(json!({"logprobs": true, "top_logprobs": 2})),
    );
    let entries = whole["choices"][0]["logprobs"]["content"]
        .as_array()
        .unwrap();
    assert_eq!(gathered(entries, "/bytes/0"), [97, 0xC3, 0xA9]);
    let second = entries[0]["top_logprobs"][1]["logprob"].as_f64().unwrap();
    assert!((second + 20.0).abs() < 1e-4);
    let streamed = gathered(&events, "/choices/0/logprobs/content").into_iter();
    assert!(streamed.flat_map(|it| it.as_array().unwrap()).eq(entries));

    let body = json!({"prompt": [[104, 105]], "logprobs": 1});
    let (whole, events) = both(&served, "/v1/completions", body);
    assert_eq!(served.heard(), "hi");
    assert_eq!(whole["choices"][0]["text"], "aé");
    assert_eq!(joined(&events, "/choices/0/text"), "aé");
    assert_eq!(whole["choices"][0]["logprobs"]["tokens"][0], "a");
}

#[test]
fn a_character_in_several_tokens_counts_once_in_the_offsets() {
    let body = json!({"prompt": "a", "logprobs": 0, "temperature": 0});
    let whole = Served::new("aéb").post("/v1/completions", body).json();
    let choice = &whole["choices"][0];
    assert_eq!(choice["text"], "aéb");
    assert_eq!(choice["logprobs"]["text_offset"], json!([0, 1, 2, 2]));
}

#[test]
fn a_schema_or_a_named_tool_overrules_the_model() {
    let served = Served::new("No JSON from me.");
    let schema = json!({"type": "object", "properties": {"a": {"const": 7}}, "required": ["a"], "additionalProperties": false});
    let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
    let tools = ["f", "g"].map(|name| json!({"function": {"name": name, "parameters": schema}}));
    let ask = |mut fields: Value| {
        // Left to chance, the parrot might start to reason.
        fields["logit_bias"] = json!({"123": 1});
        fields["chat_template_kwargs"] = json!({"enable_thinking": false});
        fields["temperature"] = 0.into();
        served.post(CHAT, hello(fields)).json()["choices"][0]["message"].take()
    };
    for format in [format, json!({"type": "json_object", "schema": schema})] {
        let content = ask(json!({"response_format": format}))["content"].take();
        assert_eq!(content.as_str().unwrap().trim(), "{\"a\": 7}");
    }
    let called = ask(json!({"tools": tools, "tool_choice": {"function": {"name": "g"}}}));
    assert_eq!(
        called["tool_calls"][0]["function"],
        json!({"name": "g", "arguments": "{\"a\":7}"})
    );
    assert_eq!(called["content"], Value::Null);
}

#[test]
fn messages_are_blocks() {
    let served = Served::new(REPLY);
    let body = json!({
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            {"role": "user", "content": "Hi\nthere"},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "So."}, {"type": "text", "text": "Wait."},
                {"type": "tool_use", "id": "1", "name": "f", "input": {"b": 2}},
            ]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Done"}]},
        ],
        "tools": [{"name": "f", "input_schema": {"type": "object"}}],
    });
    let (whole, events) = both(&served, "/v1/messages", body);
    assert_eq!(served.heard(), HEARD);
    let blocks = whole["content"].as_array().unwrap();
    assert_eq!(
        gathered(blocks, "/type"),
        ["thinking", "text", "tool_use", "tool_use"]
    );
    assert_eq!(
        (&blocks[1]["text"], &blocks[2]["input"]),
        (&json!("A 🦀."), &json!({"a": 1}))
    );
    assert_eq!(whole["stop_reason"], "tool_use");
    let texts =
        ["thinking", "text", "partial_json"].map(|it| joined(&events, &format!("/delta/{it}")));
    assert_eq!(texts, ["Hm.", "A 🦀.", "{\"a\":1}{}"]);
    let expected = format!(
        "message_start {}message_delta message_stop",
        "start delta stop ".repeat(4)
    );
    assert_eq!(outline(&events, "content_block_"), expected);

    let begun =
        json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]);
    let body = json!({"messages": begun, "stop_sequences": ["Hm"]});
    let whole = served.post("/v1/messages", body).json();
    assert_eq!(served.heard(), "user\nHi\nassistant\nWell");
    assert_eq!(
        [&whole["content"][0]["text"], &whole["stop_sequence"]],
        ["<think>", "Hm"]
    );
}

#[test]
fn responses_are_items() {
    let served = Served::new(REPLY);
    let mut body = json!({
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi\nthere"}]},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "So."}]},
            {"type": "message", "role": "assistant", "content": "Wait."},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{\"b\": 2}"},
            {"type": "function_call_output", "call_id": "1", "output": "Done"},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": {"type": "object"}}, {"type": "web_search"}],
    });
    let (whole, events) = both(&served, "/v1/responses", body.clone());
    assert_eq!(served.heard(), HEARD);
    for response in [&whole, &events.last().unwrap()["response"]] {
        let items = response["output"].as_array().unwrap();
        assert_eq!(gathered(items, "/content/0/text"), ["Hm.", "A 🦀."]);
        assert_eq!(gathered(items, "/arguments"), ["{\"a\":1}", "{}"]);
        assert_eq!(response["status"], "completed");
    }
    assert_eq!(joined(&events, "/delta"), "Hm.A 🦀.{\"a\":1}{}");
    let text =
        |kind| format!("content_part.added {kind}_text.delta {kind}_text.done content_part.done");
    let call = || "function_call_arguments.delta function_call_arguments.done".to_owned();
    let items = [text("reasoning"), text("output"), call(), call()];
    let items = items.map(|inner| format!("output_item.added {inner} output_item.done "));
    assert_eq!(
        outline(&events, "response."),
        format!("created in_progress {}completed", items.concat())
    );

    body["max_output_tokens"] = 9.into();
    let cut = served.post("/v1/responses", body).json();
    assert_eq!(
        [&cut["status"], &cut["output"][0]["status"]],
        ["incomplete"; 2]
    );
}
