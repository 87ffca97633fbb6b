//! Tokenizers, streaming, chat templates and sampling defaults.

use std::fs;

use serde_json::{Value, json};

use super::support::{self, Gguf};
use crate::checkpoint::{Checkpoint, Metadata};
use crate::error::Result;
use crate::report::Silent;
use crate::spec::Specs;
use crate::text::{
    ChatFormat, Conversation, SamplingChoices, SpecialTokens, TextSettings, TextStream, Turn,
};

/// A byte-level vocabulary's name for some bytes.
fn spell(bytes: impl AsRef<[u8]>) -> String {
    let printable = |byte: &u8| matches!(byte, 0x21..=0x7E | 0xA1..=0xAC | 0xAE..);
    let character = |byte: &u8| match printable(byte) {
        true => char::from(*byte),
        false => {
            let rank = (0..*byte).filter(|lower| !printable(lower)).count();
            char::from_u32(0x100 + rank as u32).unwrap()
        }
    };
    bytes.as_ref().iter().map(character).collect()
}

/// Tokens 0 to 255 are the bytes, and each merge makes one more.
pub fn byte_level_vocabulary(merges: &[(&[u8], &[u8])]) -> (Vec<String>, Vec<String>) {
    let mut names: Vec<_> = (0..=255).map(|byte| spell([byte])).collect();
    names.extend(merges.iter().map(|(a, b)| spell(a) + &spell(b)));
    let merges = merges.iter().map(|(a, b)| spell(a) + " " + &spell(b));
    (names, merges.collect())
}

/// The crab, U+1F980, is tokens 256 and 257. Then come `<s>`, `</s>` and `<think>`.
fn tokenizer_json() -> Value {
    let (names, merges) = byte_level_vocabulary(&[(b"\xF0", b"\x9F"), (b"\xA6", b"\x80")]);
    let vocabulary: Value = names.into_iter().zip(0..).collect();
    let added = |id, content, special| {
        json!({"id": id, "content": content, "special": special, "single_word": false,
            "lstrip": false, "rstrip": false, "normalized": false})
    };
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    json!({
        "added_tokens": [added(258, "<s>", true), added(259, "</s>", true), added(260, "<think>", false)],
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    })
}

/// Loads a folder with [`tokenizer_json`] and `files`. A string is written as it is.
fn folder(files: &[(&str, Value)]) -> Result<TextSettings> {
    let folder = tempfile::tempdir().unwrap();
    for (name, value) in [("tokenizer.json", tokenizer_json())].iter().chain(files) {
        let text = value.as_str().map_or(value.to_string(), Into::into);
        fs::write(folder.path().join(name), text).unwrap();
    }
    TextSettings::load(&Metadata::Folder {
        path: folder.path().into(),
        config: json!({"eos_token_id": 7}),
    })
}

pub fn load(gguf: &Gguf) -> Result<TextSettings> {
    let file = tempfile::NamedTempFile::new().unwrap();
    gguf.write(&file);
    let path = file.path().to_str().unwrap();
    TextSettings::load(Checkpoint::open(path, &Specs::load(None)?, true, &Silent)?.metadata())
}

/// A GGUF with the split pattern `family`.
pub fn byte_level_gguf(family: &str, merges: &[(&[u8], &[u8])]) -> Gguf {
    let (names, merges) = byte_level_vocabulary(merges);
    let mut gguf = Gguf::default();
    gguf.set("tokenizer.ggml.model", "gpt2")
        .set("tokenizer.ggml.pre", family)
        .set("tokenizer.ggml.tokens", names)
        .set("tokenizer.ggml.merges", merges);
    gguf
}

fn pieces(mut stream: TextStream, tokens: &[u32]) -> Vec<String> {
    let mut pieces: Vec<_> = tokens.iter().map(|&token| stream.push(token)).collect();
    pieces.push(stream.finish());
    pieces
}

pub fn refusal<T>(result: Result<T>) -> String {
    result.err().expect("it must be refused").to_string()
}

#[test]
fn a_character_split_over_tokens_is_held_back() {
    let tokenizer = folder(&[]).unwrap().tokenizer;
    let stream = |tokens| pieces(TextStream::continuation(&tokenizer), tokens);
    assert_eq!(tokenizer.encode("a🦀").unwrap(), [97, 256, 257]);
    assert_eq!(stream(&[97, 256, 257]), ["a", "", "🦀", ""]);
    assert_eq!(stream(&[97, 256]), ["a", "", "\u{FFFD}"]);
    assert_eq!(stream(&[256, 97, 0xFF]), ["", "\u{FFFD}a", "\u{FFFD}", ""]);
}

#[test]
fn control_and_padding_tokens_show_nothing() {
    let tokenizer = folder(&[]).unwrap().tokenizer;
    let shown = pieces(TextStream::message(&tokenizer), &[32, 258, 260, 5000]);
    assert_eq!(shown, [" ", "", "<think>", "", ""]);
}

#[test]
fn every_byte_survives_a_round_trip() {
    let tokenizer = folder(&[]).unwrap().tokenizer;
    let text: String = ('\0'..'\u{3000}').chain(['🦀']).collect();
    let tokens = tokenizer.encode(&text).unwrap();
    let stream = TextStream::continuation(&tokenizer);
    assert_eq!(pieces(stream, &tokens).concat(), text);
}

#[test]
fn a_folder_asks_for_one_bos_in_either_of_two_places() {
    let mut framing = tokenizer_json();
    let text = json!({"Sequence": {"id": "A", "type_id": 0}});
    framing["post_processor"] = json!({
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [258], "tokens": ["<s>"]}},
    });
    let named = ("tokenizer_config.json", json!({"bos_token": "<s>"}));
    let asked = json!({"bos_token": {"content": "<s>"}, "add_bos_token": true});
    for (files, expected) in [
        (vec![named.clone()], &[97][..]),
        (vec![named, ("tokenizer.json", framing)], &[258, 97]),
        (vec![("tokenizer_config.json", asked)], &[258, 97]),
    ] {
        let tokenizer = folder(&files).unwrap().tokenizer;
        assert_eq!(tokenizer.encode("a").unwrap(), expected);
        assert_eq!(tokenizer.encode("<s>a").unwrap(), [258, 97]);
    }
}

#[test]
fn a_folder_gives_its_stop_tokens_and_template() {
    assert_eq!(folder(&[]).unwrap().stop_tokens, [7]);
    let templates =
        json!([{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]);
    let config = json!({"eos_token": "</s>", "chat_template": templates});
    let mut files = vec![
        ("tokenizer_config.json", config),
        ("generation_config.json", json!({"eos_token_id": [3, 4]})),
    ];
    let settings = folder(&files).unwrap();
    assert_eq!(settings.stop_tokens, [3, 4, 259]);
    assert_eq!(settings.chat_template.unwrap(), "b");
    assert_eq!(settings.tool_template.unwrap(), "a");
    files.push(("chat_template.jinja", json!("c")));
    assert_eq!(folder(&files).unwrap().chat_template.unwrap(), "c");
}

#[test]
fn a_damaged_file_in_a_folder_is_named() {
    for name in ["tokenizer.json", "generation_config.json"] {
        let error = refusal(folder(&[(name, json!("{\"cut"))]));
        assert!(error.contains(&format!("{name} is damaged")), "{error}");
    }
}

#[test]
fn a_megabyte_of_one_character_tokenizes() {
    let merges: [(&[u8], &[u8]); 3] = [(b"a", b"a"), (b" ", b" "), (b"\n", b"\n")];
    let tokenizer = load(&byte_level_gguf("qwen2", &merges)).unwrap().tokenizer;
    for (character, pair) in [("a", 256), (" ", 257), ("\n", 258)] {
        let tokens = tokenizer.encode(&character.repeat(1 << 20)).unwrap();
        assert!(tokens == vec![pair; 1 << 19], "{character:?}");
    }
}

#[test]
fn words_after_a_megabyte_of_spaces_are_still_cut() {
    let merges: [(&[u8], &[u8]); 3] = [(b"a", b"."), (b" ", b" "), (b" ", b"a")];
    let (names, listed) = byte_level_vocabulary(&merges);
    let mut file = tokenizer_json();
    file["added_tokens"] = json!([]);
    file["model"]["vocab"] = names.into_iter().zip(0..).collect();
    file["model"]["merges"] = json!(listed);
    let ggufs = ["gpt-2", "qwen2", "deepseek-v3"].map(|it| load(&byte_level_gguf(it, &merges)));
    let text = " ".repeat((1 << 20) + 1) + "a.";
    let expected = [vec![257; 1 << 19], vec![258, 46]].concat();
    for settings in ggufs
        .into_iter()
        .chain([folder(&[("tokenizer.json", file)])])
    {
        assert!(settings.unwrap().tokenizer.encode(&text).unwrap() == expected);
    }
}

#[test]
fn a_gguf_adds_one_bos_if_it_or_its_family_says_so() {
    let bos = support::END_OF_TURN - 1;
    for (family, stated, expected) in [
        ("qwen2", None, &[97][..]),
        ("qwen2", Some(true), &[bos, 97]),
        ("llama-bpe", None, &[bos, 97]),
        ("llama-bpe", Some(false), &[97]),
    ] {
        let mut gguf = support::llama();
        gguf.set("tokenizer.ggml.pre", family)
            .set("tokenizer.ggml.bos_token_id", bos);
        if let Some(stated) = stated {
            gguf.set("tokenizer.ggml.add_bos_token", stated);
        }
        let tokenizer = load(&gguf).unwrap().tokenizer;
        assert_eq!(tokenizer.encode("a").unwrap(), expected);
        assert_eq!(tokenizer.encode("<|im_start|>a").unwrap(), [bos, 97]);
    }
}

#[test]
fn a_gguf_stops_at_eos_eot_and_well_known_ends() {
    let mut gguf = support::llama();
    gguf.set("tokenizer.ggml.eos_token_id", 5_u32)
        .set("tokenizer.ggml.eot_token_id", 6_u32);
    let mut stop_tokens = load(&gguf).unwrap().stop_tokens;
    stop_tokens.sort();
    let end_of_text = support::END_OF_TURN - 2;
    assert_eq!(stop_tokens, [5, 6, end_of_text, support::END_OF_TURN]);
}

#[test]
fn sentence_piece_merges_by_score_and_falls_back_to_bytes() {
    let names = vec!["<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "▁a", "ab"];
    let mut gguf = Gguf::default();
    gguf.set("tokenizer.ggml.model", "llama")
        .set("tokenizer.ggml.tokens", names)
        .set(
            "tokenizer.ggml.scores",
            vec![0_f32, 0., 0., 0., 0., 0., -2., -1.],
        )
        .set(
            "tokenizer.ggml.token_type",
            vec![3_u32, 6, 6, 1, 1, 1, 1, 1],
        )
        .set("tokenizer.ggml.bos_token_id", 0_u32);
    let tokenizer = load(&gguf).unwrap().tokenizer;
    let tokens = tokenizer.encode("ab aé").unwrap();
    assert_eq!(tokens, [0, 3, 7, 6, 1, 2]);
    let streams = [TextStream::message, TextStream::continuation].map(|new| new(&tokenizer));
    let texts = streams.map(|stream| pieces(stream, &tokens).concat());
    assert_eq!(texts, ["ab aé", " ab aé"]);
}

#[test]
fn a_gguf_tokenizer_that_cannot_be_built_says_why() {
    let changed = |key, value: support::Value| refusal(load(support::llama().set(key, value)));
    for (key, value, cause) in [
        ("tokenizer.ggml.model", "rwkv".into(), "model `rwkv`"),
        ("tokenizer.ggml.model", "bert".into(), "lacks [CLS]"),
        ("tokenizer.ggml.pre", "viking".into(), "pattern `viking`"),
        ("tokenizer.ggml.model", "llama".into(), "ggml.scores"),
        ("tokenizer.ggml.merges", vec!["q z"].into(), "`q z`"),
        ("tokenizer.ggml.eos_token_id", 900_u32.into(), "is 900"),
    ] {
        let error = changed(key, value);
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn sampling_comes_from_the_user_then_the_model_then_kgen() {
    let resolve = |temperature, generation| {
        let model = folder(&[("generation_config.json", generation)])?.sampling;
        let user = SamplingChoices {
            temperature,
            ..Default::default()
        };
        let sampling = user.resolve(model, 0)?.draw;
        Ok((sampling.temperature, sampling.top_k, sampling.top_p))
    };
    let stated = json!({"do_sample": true, "temperature": 0.6, "top_k": 20});
    let greedy = json!({"do_sample": false, "temperature": 0.6, "top_k": -1});
    for (user, model, expected) in [
        (None, Value::Null, (0.7, 40, 0.95)),
        (None, json!({}), (0.0, 50, 1.0)),
        (None, json!({"do_sample": true}), (1.0, 50, 1.0)),
        (None, stated.clone(), (0.6, 20, 1.0)),
        (Some(2.0), stated, (2.0, 20, 1.0)),
        (None, greedy, (0.0, 0, 1.0)),
    ] {
        assert_eq!(resolve(user, model).unwrap(), expected);
    }
    assert!(refusal(resolve(None, json!({"top_p": 7}))).contains("pass --top-p"));
    for (key, value) in [
        ("temperature", "0.7"),
        ("do_sample", "false"),
        ("top_k", "5"),
    ] {
        assert!(refusal(resolve(None, json!({key: value}))).contains(&format!("{key} in ")));
    }
}

pub fn render(source: &str, think: Option<bool>) -> Result<String> {
    let mut text = load(&support::llama()).unwrap();
    text.special_tokens = SpecialTokens {
        eos_token: Some("</s>".into()),
        ..Default::default()
    };
    let conversation = Conversation {
        turns: vec![Turn::System("Be brief.".into()), Turn::User(" a<b ".into())],
        options: think
            .map(|it| ("enable_thinking".into(), it.into()))
            .into_iter()
            .collect(),
        ..Default::default()
    };
    Ok(ChatFormat::new(source, &mut text)?.render(&conversation)?.0)
}

#[test]
fn templates_render_as_in_transformers() {
    let source = "{{ bos_token }}{% for message in messages %}\r
    {% generation %}
{{ message.role.upper() }}:{{ message['content'].strip() + eos_token }}
    {% endgeneration %}
    {% if loop.last %}{% break %}{% endif %}
{% endfor %}
{{ add_generation_prompt }} {{ tools }} {{ tools is iterable }} {{ strftime_now('%Y') | length }}
";
    let expected = "SYSTEM:Be brief.</s>\nUSER:a<b</s>\nTrue None False 4";
    assert_eq!(render(source, None).unwrap(), expected);
}

#[test]
fn enable_thinking_is_undefined_unless_chosen() {
    let source = "{{ enable_thinking | default('unset') }}";
    let rendered = [None, Some(true), Some(false)].map(|think| render(source, think).unwrap());
    assert_eq!(rendered, ["unset", "True", "False"]);
}

#[test]
fn tojson_matches_python() {
    for (options, expected) in [
        ("", r#"{"z": "<é&'\n", "a": [1.0, null, {}]}"#),
        (
            "sort_keys=true, ensure_ascii=true, separators=(',', ':')",
            r#"{"a":[1.0,null,{}],"z":"<\u00e9&'\n"}"#,
        ),
        (
            "indent=1",
            "{\n \"z\": \"<é&'\\n\",\n \"a\": [\n  1.0,\n  null,\n  {}\n ]\n}",
        ),
    ] {
        let value = r#"{"z": "<é&'\n", "a": [1.0, none, {}]}"#;
        let source = format!("{{{{ {value} | tojson({options}) }}}}");
        assert_eq!(render(&source, None).unwrap(), expected);
    }
}

#[test]
fn floats_are_spelt_as_in_python() {
    for float in [
        "1e-05",
        "0.0001",
        "-1.5e-300",
        "1e+16",
        "1000000000000000.0",
        "2.5",
    ] {
        let source = format!(
            "{{% set it = {float} %}}{{{{ it }}}} {{{{ it | string }}}} {{{{ [it] | tojson }}}}"
        );
        assert_eq!(
            render(&source, None).unwrap(),
            format!("{float} {float} [{float}]")
        );
    }
}

#[test]
fn a_failing_template_gives_its_reason_and_line() {
    for (source, expected) in [
        (
            "\n{{ raise_exception('No system role') }}",
            "No system role",
        ),
        ("\n{% if %}", "syntax error"),
        ("\n{{ strftime_now('%Q') }}", "not a time format"),
    ] {
        let error = refusal(render(source, None));
        assert!(error.contains(expected) && error.contains(":2)"), "{error}");
    }
}
