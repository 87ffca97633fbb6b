//! What evaluation harnesses, editors and chat front ends ask for.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::parrot::TEMPLATE;
use super::protocols::{both, gathered, joined};
use super::served::{CHAT, Served, hello, model, polly};
use super::support::{self, END_OF_TURN, Gguf};

const COMPLETIONS: &str = "/v1/completions";

fn choices(answer: &Value) -> &[Value] {
    answer["choices"].as_array().unwrap()
}

fn rounded(logprobs: &Value) -> Vec<Option<i32>> {
    let each = logprobs.as_array().unwrap().iter();
    each.map(|it| it.as_f64().map(|it| it.round() as i32))
        .collect()
}

#[test]
fn an_echo_has_the_logprobs_of_the_prompt_and_of_one_more_token() {
    let served = Served::new("a");
    let prompt = "ba".repeat(40);
    let body =
        json!({"prompt": prompt, "echo": true, "logprobs": 1, "max_tokens": 1, "temperature": 0});
    let (whole, events) = both(&served, COMPLETIONS, body.clone());
    let logprobs = &whole["choices"][0]["logprobs"];
    assert_eq!(whole["choices"][0]["text"], format!("{prompt}a"));
    let mut expected = [Some(-20), Some(0)].repeat(40);
    expected[0] = None;
    expected.push(Some(0));
    assert_eq!(rounded(&logprobs["token_logprobs"]), expected);
    assert_eq!(
        logprobs["top_logprobs"][2],
        json!({"a": logprobs["token_logprobs"][1]})
    );
    assert_eq!(logprobs["text_offset"], Value::from_iter(0..=80));
    let streamed = gathered(&events, "/choices/0/logprobs/tokens").into_iter();
    assert!(
        streamed
            .flat_map(|it| it.as_array().unwrap())
            .eq(logprobs["tokens"].as_array().unwrap())
    );

    let mute = Served::new("");
    for (limit, tokens) in [(1, json!(["b", "a", "<|im_end|>"])), (0, json!(["b", "a"]))] {
        let body = json!({"prompt": [98, 97], "echo": true, "logprobs": 0, "max_tokens": limit, "temperature": 0});
        let answer = mute.answer(COMPLETIONS, body);
        assert_eq!(answer["choices"][0]["logprobs"]["tokens"], tokens);
        assert_eq!(answer["choices"][0]["text"], "ba");
        assert_eq!(answer["usage"]["completion_tokens"], limit);
    }
}

#[test]
fn prompt_logprobs_rank_each_token_of_the_prompt() {
    let served = Served::new("a");
    let answer = served.answer(COMPLETIONS, json!({"prompt": "aab", "prompt_logprobs": 1}));
    let (choice, logprobs) = (
        &answer["choices"][0],
        &answer["choices"][0]["prompt_logprobs"],
    );
    assert!(choice["text"] == "a" && choice["logprobs"].is_null() && logprobs[0].is_null());
    assert_eq!(
        [
            &logprobs[1]["97"]["rank"],
            &logprobs[2]["97"]["rank"],
            &logprobs[2]["98"]["rank"]
        ],
        [1, 1, 2]
    );
    let answer = served.answer(CHAT, hello(json!({"prompt_logprobs": 0, "n": 2})));
    assert_eq!(
        answer["usage"]["prompt_tokens"],
        answer["prompt_logprobs"].as_array().unwrap().len()
    );
}

#[test]
fn each_prompt_gets_its_choices_in_order() {
    let served = Served::new("!");
    let body = json!({"prompt": ["a", [98, 99]], "n": 2, "echo": true, "stream_options": {"include_usage": true}});
    let (whole, events) = both(&served, COMPLETIONS, body);
    let texts = ["a!", "a!", "bc!", "bc!"];
    assert_eq!(gathered(choices(&whole), "/text"), texts);
    for (index, text) in texts.into_iter().enumerate() {
        let own = events
            .iter()
            .filter(|it| it["choices"][0]["index"] == index);
        assert_eq!(
            joined(&Vec::from_iter(own.cloned()), "/choices/0/text"),
            text
        );
    }
    assert_eq!(
        [
            &whole["usage"]["prompt_tokens"],
            &whole["usage"]["completion_tokens"]
        ],
        [3, 8]
    );
    assert_eq!(gathered(&events, "/usage"), [&whole["usage"]]);
}

/// The replies to a request under which each token is as likely as the next.
fn babble(served: &Served, mut body: Value) -> Vec<String> {
    body["guided_regex"] = "[a-z]{12}".into();
    body["logit_bias"] = json!({"60": -100});
    let answer = served.answer(CHAT, hello(body));
    let texts = gathered(choices(&answer), "/message/content");
    texts.iter().map(ToString::to_string).collect()
}

#[test]
fn choices_differ_and_only_a_real_seed_repeats_them() {
    let served = Served::new("");
    let three = |seed| babble(&served, json!({"n": 3, "seed": seed}));
    assert_eq!(HashSet::<_>::from_iter(three(7)).len(), 3);
    assert_eq!(three(7), three(7));
    assert_ne!(three(-1), three(-1));
}

#[test]
fn a_request_comes_before_the_servers_defaults_and_those_before_the_models() {
    let mut model = polly();
    model.defaults.seed = Some(7);
    (model.defaults.template_options).insert("enable_thinking".into(), true.into());
    (
        model.text.sampling.temperature,
        model.defaults.sampling.temperature,
    ) = (Some(0.0), Some(1.0));
    let served = Served::with(model, "");
    let plain = |mut body: Value| {
        body["reasoning_effort"] = "none".into();
        babble(&served, body)
    };
    assert_eq!(
        plain(json!({})),
        plain(json!({"seed": 7, "temperature": 1}))
    );
    assert_ne!(plain(json!({})), plain(json!({"seed": -1})));
    assert_ne!(plain(json!({})), plain(json!({"temperature": 0})));
    for path in [CHAT, "/v1/messages"] {
        served.answer(path, hello(json!({})));
        assert!(served.heard().ends_with("<think>"));
    }
}

#[test]
fn a_models_own_repetition_penalty_applies_unless_a_request_has_one() {
    let mut gguf = support::llama();
    gguf.set("general.sampling.penalty_repeat", 100_f32);
    let served = Served::with(model(&gguf, TEMPLATE), "aa");
    for (penalty, text) in [(Value::Null, "ab"), (1.into(), "aa")] {
        let body = json!({"prompt": "x", "max_tokens": 2, "temperature": 0, "logit_bias": {"98": 1}, "repeat_penalty": penalty});
        assert_eq!(served.answer(COMPLETIONS, body)["choices"][0]["text"], text);
    }
}

#[test]
fn every_name_for_a_constraint_is_enforced() {
    let served = Served::new("No.");
    let (schema, gbnf) = (json!({"const": 7}), "root ::= \"7\"");
    for mut body in [
        json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}),
        json!({"grammar": gbnf}),
        json!({"grammar": "", "json_schema": schema}),
        json!({"structured_outputs": {"json": schema}}),
        json!({"structured_outputs": {"regex": "7"}}),
        json!({"structured_outputs": {"choice": ["7"]}}),
        json!({"structured_outputs": {"grammar": "start: \"7\""}}),
        json!({"guided_json": schema.to_string()}),
        json!({"guided_regex": "7"}),
        json!({"guided_choice": ["7"]}),
        json!({"guided_grammar": gbnf, "ignore_eos": true}),
    ] {
        (body["prompt"], body["logit_bias"]) = ("a".into(), json!({"55": 10}));
        assert_eq!(
            served.answer(COMPLETIONS, body.clone())["choices"][0]["text"],
            "7",
            "{body}"
        );
        assert_eq!(
            served.answer(CHAT, hello(body))["choices"][0]["message"]["content"],
            "7"
        );
    }
}

#[test]
fn a_request_can_pass_stop_tokens_or_name_more() {
    let served = Served::new("");
    served.script.lock().unwrap().reply = vec![97, END_OF_TURN - 1, 98, END_OF_TURN, 99];
    for (mut body, text, generated) in [
        (json!({}), "ab", 4),
        (json!({"stop": "<|im_start|>user"}), "a", 2),
        (json!({"ignore_eos": true, "max_tokens": 9}), "abc", 9),
    ] {
        body["prompt"] = "x".into();
        let answer = served.answer(COMPLETIONS, body);
        assert_eq!(answer["choices"][0]["text"], text);
        assert_eq!(answer["usage"]["completion_tokens"], generated);
    }
}

#[test]
fn a_final_message_is_continued_if_the_request_says_so() {
    let served = Served::new("");
    let messages =
        json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]);
    for (continues, end) in [(true, "assistant\nWell"), (false, "Well\nassistant\n")] {
        let body = json!({"messages": messages, "continue_final_message": continues, "add_generation_prompt": !continues});
        served.answer(CHAT, body);
        assert!(served.heard().ends_with(end));
    }
}

/// The bytes 0 to 4 become control tokens.
fn code_model() -> Gguf {
    let mut gguf = support::llama();
    let names = [
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        "<|fim_pad|>",
        "<|file_sep|>",
    ];
    for (key, values) in [
        ("tokens", names.map(Into::into)),
        ("token_type", names.map(|_| 3_u32.into())),
    ] {
        let Some(support::Value::Array(all)) =
            gguf.metadata.get_mut(&*format!("tokenizer.ggml.{key}"))
        else {
            panic!("the vocabulary is in arrays");
        };
        all.splice(..names.len(), values);
    }
    gguf
}

#[test]
fn a_middle_is_filled_in_up_to_its_end_token() {
    let served = Served::with(model(&code_model(), TEMPLATE), "w*h\x03more");
    let heard = || {
        Vec::from_iter(
            served
                .script
                .lock()
                .unwrap()
                .heard
                .iter()
                .map(|&it| it as u8),
        )
    };
    let answer = served.answer(
        COMPLETIONS,
        json!({"prompt": "a=", "suffix": "<|fim_pad|>"}),
    );
    assert_eq!(answer["choices"][0]["text"], "w*h");
    assert_eq!(heard(), b"\0a=\x01<|fim_pad|>\x02");

    let files = json!([{"filename": "f", "text": "b"}]);
    let body =
        json!({"input_prefix": "a", "prompt": "=", "input_suffix": ";", "input_extra": files});
    let (whole, events) = both(&served, "/infill", body);
    assert_eq!(heard(), b"\x04f\nb\n\x04file\n\0a=\x01;\x02");
    assert_eq!([&whole["content"], &whole["stop_type"]], ["w*h", "eos"]);
    assert_eq!(joined(&events, "/content"), "w*h");
    assert_eq!(events.last().unwrap()["stop"], true);
}

#[test]
fn text_goes_to_tokens_and_back_for_both_kinds_of_client() {
    let mut gguf = support::llama();
    gguf.set("tokenizer.ggml.bos_token_id", END_OF_TURN - 2)
        .set("tokenizer.ggml.add_bos_token", true);
    let served = Served::with(model(&gguf, TEMPLATE), "");
    let (text, tokens) = ("é<|im_end|>", [0xC3, 0xA9, END_OF_TURN]);
    let tokenize = |body| served.answer("/tokenize", body);
    assert_eq!(tokenize(json!({"content": text}))["tokens"], json!(tokens));
    assert_eq!(tokenize(json!({"prompt": text}))["count"], 4);
    assert_eq!(
        tokenize(json!({"content": text, "parse_special": false}))["count"],
        12
    );
    let pieces = tokenize(json!({"content": "aé", "with_pieces": true}))["tokens"].take();
    assert_eq!(
        [&pieces[0], &pieces[1]],
        [
            &json!({"id": 97, "piece": "a"}),
            &json!({"id": 195, "piece": [195]})
        ]
    );
    let billed = served.answer(CHAT, hello(json!({})))["usage"]["prompt_tokens"].take();
    assert_eq!(tokenize(hello(json!({})))["count"], billed);
    let back = served.answer("/detokenize", json!({"tokens": tokens}));
    assert_eq!(back, json!({"content": text, "prompt": text}));
}
