//! What coding agents send, and what they need back.

use serde_json::json;

use super::parrot::TEMPLATE;
use super::protocols::{both, gathered, joined};
use super::served::{CHAT, Served, hello, model, polly, receive};
use super::support;
use crate::text::ChatFormat;

const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";

fn call(name: &str, arguments: &str) -> String {
    format!("<tool_call>{{\"name\": \"{name}\", \"arguments\": {arguments}}}</tool_call>")
}

#[test]
fn a_function_in_a_namespace_and_a_custom_tool_go_there_and_back() {
    let calls = call("kitchen__find", "{\"dish\": 1}") + &call("patch", "{\"input\": \"a\\nb\"}");
    let served = Served::new(&calls);
    let format = json!({"type": "grammar", "syntax": "lark", "definition": "start: /.+/"});
    let mut body = json!({"input": "Hi", "tools": [
        {"type": "namespace", "name": "kitchen__", "description": "Recipes.", "tools": [{"type": "function", "name": "find"}]},
        {"type": "custom", "name": "patch", "format": format},
    ]});
    let (whole, events) = both(&served, RESPONSES, body.clone());
    for word in ["\"kitchen__find\"", "Recipes.", "\"patch\"", "start: /.+/"] {
        assert!(served.heard().contains(word), "{word}");
    }
    let items = whole["output"].as_array().unwrap();
    assert_eq!(
        gathered(items, "/type"),
        ["function_call", "custom_tool_call"]
    );
    assert_eq!(gathered(items, "/name"), ["find", "patch"]);
    assert_eq!(
        [&items[0]["namespace"], &items[1]["input"]],
        ["kitchen__", "a\nb"]
    );
    assert_eq!(joined(&events, "/delta"), "{\"dish\":1}a\nb");
    assert!(gathered(&events, "/type").contains(&&json!("response.custom_tool_call_input.done")));

    body["input"] = json!([
        {"type": "additional_tools", "tools": body["tools"].take()},
        {"role": "user", "content": "Hi"}, items[0], items[1], {"type": "web_search_call"},
        {"type": "function_call_output", "call_id": items[0]["call_id"], "output": "soup"},
        {"type": "custom_tool_call_output", "call_id": items[1]["call_id"], "output": "done"},
    ]);
    assert_eq!(served.answer(RESPONSES, body)["output"][1]["input"], "a\nb");
    assert!(
        served
            .heard()
            .ends_with(&format!("{calls}\ntool\nsoup\ntool\ndone\nassistant\n"))
    );
}

#[test]
fn chat_completions_take_custom_tools_too() {
    let written = call("patch", "{\"input\": \"a\"}");
    let served = Served::new(&written);
    let mut body = hello(json!({"tools": [{"type": "custom", "custom": {"name": "patch"}}]}));
    let message = served.answer(CHAT, body.clone())["choices"][0]["message"].take();
    assert_eq!(
        message["tool_calls"][0]["custom"],
        json!({"name": "patch", "input": "a"})
    );
    body["messages"].as_array_mut().unwrap().push(message);
    served.answer(CHAT, body);
    assert!(served.heard().contains(&written));
}

#[test]
fn only_an_allowed_tool_is_called() {
    let served = Served::new(&call("f", "{}"));
    let flat = |name| json!({"type": "function", "name": name});
    let nested = |name| json!({"type": "function", "function": {"name": name}});
    for (mode, called) in [("auto", &[][..]), ("required", &["g"])] {
        let common = json!({"input": "Hi", "temperature": 0, "parallel_tool_calls": false, "logit_bias": {"116": 1}});
        let (mut responses, mut chat) = (common.clone(), hello(common));
        responses["tools"] = json!([flat("f"), flat("g")]);
        responses["tool_choice"] =
            json!({"type": "allowed_tools", "mode": mode, "tools": [flat("g")]});
        let output = served.answer(RESPONSES, responses)["output"].take();
        assert_eq!(gathered(output.as_array().unwrap(), "/name"), called);
        chat["tools"] = json!([nested("f"), nested("g")]);
        chat["tool_choice"] = json!({"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [nested("g")]}});
        let answer = [served.answer(CHAT, chat)];
        assert_eq!(
            gathered(&answer, "/choices/0/message/tool_calls/0/function/name"),
            called
        );
    }
}

#[test]
fn an_integer_keeps_its_digits_in_every_api() {
    let digits = "98765432109876543210987";
    let served = Served::new(&call("f", &format!("{{\"n\": {digits}}}")));
    let tools = json!([{"name": "f", "function": {"name": "f"}}]);
    for (path, stream) in [CHAT, RESPONSES, MESSAGES]
        .into_iter()
        .flat_map(|it| [(it, false), (it, true)])
    {
        let body = hello(json!({"input": "Hi", "tools": tools, "stream": stream}));
        assert!(
            served
                .post(path, body)
                .body
                .contains(&format!(":{digits}}}")),
            "{path}"
        );
    }
}

#[test]
fn a_billing_line_is_left_out_and_the_count_is_that_of_the_prompt() {
    let served = Served::new("");
    let line = "x-anthropic-billing-header: cc_version=2.1.9.abc; cc_entrypoint=cli; cch=1a2b3;";
    let rule = "Keep a=b; be brief.";
    let blocks = json!([{"type": "text", "text": line}, {"type": "text", "text": rule}]);
    for system in [blocks, json!(format!("{line}{rule}"))] {
        let body = hello(json!({"system": system}));
        let usage = served.answer(MESSAGES, body.clone())["usage"].take();
        assert_eq!(
            served.heard(),
            format!("system\n{rule}\nuser\nHi\nassistant\n")
        );
        let count = served.answer("/v1/messages/count_tokens", body);
        assert_eq!(count["input_tokens"], usage["input_tokens"]);
    }
    let beyond_context = json!({"messages": [{"role": "user", "content": "x".repeat(5000)}]});
    assert_eq!(
        served.answer("/v1/messages/count_tokens", beyond_context)["input_tokens"],
        5018
    );
}

#[test]
fn a_history_with_a_damaged_call_or_an_image_goes_on() {
    let served = Served::new("");
    let image = json!([{"type": "image_url", "image_url": {"url": "data:,"}}]);
    let messages = json!([
        {"role": "user", "content": image},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{\"a\": \"cu"}}]},
        {"role": "tool", "tool_call_id": "1", "content": image},
    ]);
    served.answer(CHAT, json!({"messages": messages}));
    let heard = served.heard();
    assert!(
        heard.contains(r#"{"damaged_arguments": "{\"a\": \"cu"}"#),
        "{heard}"
    );
    assert_eq!(heard.matches("[image_url left out").count(), 2);

    let found = json!([{"type": "tool_reference", "tool_name": "f"}, {"type": "image"}]);
    let result = json!([{"type": "tool_result", "tool_use_id": "1", "content": found}]);
    served.answer(
        MESSAGES,
        json!({"messages": [{"role": "user", "content": result}]}),
    );
    assert!(served.heard().contains("You can call f.\n[image left out"));
}

#[test]
fn an_effort_reaches_the_template_unless_that_throws_at_it() {
    let template = "{{ raise_exception('no') if reasoning_effort == 'max' else reasoning_effort | default('unset') }}";
    let served = Served::with(model(&support::llama(), template), "");
    for (level, heard) in [("low", "low"), ("max", "unset")] {
        for (path, body) in [
            (CHAT, json!({"reasoning_effort": level})),
            (
                RESPONSES,
                json!({"input": "Hi", "reasoning": {"effort": level}}),
            ),
            (MESSAGES, json!({"output_config": {"effort": level}})),
        ] {
            served.answer(path, hello(body));
            assert_eq!(served.heard(), heard);
        }
    }
}

#[test]
fn a_budget_ends_the_reasoning_between_characters() {
    let served = Served::new("abé and on");
    // With a penalty the host picks the tokens. The parrot starts again after any prompt.
    for penalty in [0, 1] {
        let thinking = json!({"type": "enabled", "budget_tokens": 3});
        let body =
            hello(json!({"thinking": thinking, "presence_penalty": penalty, "temperature": 0}));
        let (whole, events) = both(&served, MESSAGES, body);
        assert!(served.heard().ends_with("<think>abé\n</think>"));
        assert_eq!(
            [
                &whole["content"][0]["thinking"],
                &whole["content"][1]["text"]
            ],
            ["abé", "abé and on"]
        );
        assert_eq!(joined(&events, "/delta/thinking"), "abé");
    }
}

#[test]
fn a_second_template_serves_requests_with_tools() {
    let mut model = polly();
    let for_tools = TEMPLATE.replace("tool | tojson", "'Tool: ' ~ tool.function.name");
    model.tool_format =
        Some(ChatFormat::new(&format!("Second. {for_tools}"), &mut model.text).unwrap());
    let served = Served::with(model, "");
    for (tools, start) in [
        (json!([]), "user"),
        (json!([{"function": {"name": "f"}}]), "Second.Tool: f"),
    ] {
        served.answer(CHAT, hello(json!({"tools": tools})));
        assert!(served.heard().starts_with(start), "{}", served.heard());
    }
}

#[test]
fn a_silent_stream_gets_events_that_change_nothing() {
    let cases = [
        (CHAT, "\"delta\":{}"),
        (RESPONSES, "event: response.in_progress"),
        (MESSAGES, "event: ping"),
    ];
    let servers = cases.map(|_| Served::new("Fine."));
    let stalls = servers.each_ref().map(|it| it.script.lock().unwrap());
    let body = hello(json!({"input": "Hi", "stream": true}));
    let mut streams: Vec<_> = (servers.iter().zip(cases))
        .map(|(it, (path, _))| it.send(path, body.clone()))
        .collect();
    for (stream, (_, sign)) in streams.iter().zip(cases) {
        let mut seen = vec![0; 1 << 16];
        // Responses start with one of theirs.
        while String::from_utf8_lossy(&seen).matches(sign).count()
            <= usize::from(sign.contains("progress"))
        {
            std::thread::sleep(std::time::Duration::from_millis(50));
            stream.peek(&mut seen).unwrap();
        }
    }
    drop(stalls);
    for (stream, pointer) in
        streams
            .drain(..)
            .zip(["/choices/0/delta/content", "/delta", "/delta/text"])
    {
        assert_eq!(joined(&receive(stream).events(), pointer), "Fine.");
    }
}
