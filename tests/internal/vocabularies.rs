//! Tokenizers that kgen builds itself: from a GGUF's split pattern, and from a folder's older files.

use std::fs;

use serde_json::{Value, json};

use super::support::Gguf;
use super::text::{byte_level_gguf, byte_level_vocabulary, load, refusal};
use crate::checkpoint::Metadata;
use crate::error::Result;
use crate::text::{TextSettings, Tokenizer};

#[test]
fn split_patterns_differ_by_family() {
    // Each merge applies only where the split pattern leaves its halves in one word.
    let merges: [(&[u8], &[u8]); 8] = [
        (b"1", b"2"),
        (b"3", b"4"),
        (b"(", b"a"),
        (b"'", b"S"),
        (b"q", b"\xCC"),
        (b"x", b"Y"),
        (b"z", b"'"),
        (b".", b"\n"),
    ];
    for (family, expected) in [
        ("gpt-2", &[256, 257, 261][..]),
        ("smollm", &[261]),
        ("refact", &[261]),
        ("llama-bpe", &[256, 258, 259, 261, 263]),
        ("glm4", &[256, 258, 259, 261, 263]),
        ("qwen2", &[258, 259, 261, 263]),
        ("qwen35", &[258, 259, 260, 261, 263]),
        ("laguna", &[258, 259, 261]),
        ("gpt-4o", &[256, 258, 259, 260, 262, 263]),
        ("tekken", &[258, 259, 260, 263]),
        ("deepseek-coder", &[261]),
    ] {
        let tokenizer = load(&byte_level_gguf(family, &merges)).unwrap().tokenizer;
        let mut tokens = tokenizer.encode("1234(a'S q\u{301} xY z'd.\n").unwrap();
        tokens.retain(|&token| token >= 256);
        assert_eq!(tokens, expected, "{family}");
    }
}

#[test]
fn only_some_families_compose_their_text() {
    for (family, expected) in [
        ("qwen2", "\u{E9}"),
        ("qwen35", "\u{E9}"),
        ("gpt-4o", "e\u{301}"),
    ] {
        let tokenizer = load(&byte_level_gguf(family, &[(b"a", b"b")]))
            .unwrap()
            .tokenizer;
        assert_eq!(
            tokenizer.decode(&tokenizer.encode("e\u{301}").unwrap()),
            expected
        );
    }
}

/// With their types, from the best score to the worst.
const PIECES: [(&str, u8); 8] = [
    ("<unk>", 2),
    ("<s>", 3),
    ("<e>", 3),
    ("ab", 1),
    ("▁a", 1),
    ("▁", 1),
    ("a", 1),
    ("b", 1),
];

fn pieces_gguf(model: &str, architecture: &str) -> Tokenizer {
    let mut gguf = Gguf::default();
    gguf.set("general.architecture", architecture)
        .set("tokenizer.ggml.model", model)
        .set("tokenizer.ggml.tokens", PIECES.map(|it| it.0).to_vec())
        .set(
            "tokenizer.ggml.token_type",
            PIECES.map(|it| u32::from(it.1)).to_vec(),
        )
        .set(
            "tokenizer.ggml.scores",
            Vec::from_iter((0..8).map(|it| -it as f32)),
        )
        .set("tokenizer.ggml.merges", vec!["▁ a", "a b"])
        .set("tokenizer.ggml.add_bos_token", false)
        .set("tokenizer.ggml.bos_token_id", 1_u32);
    load(&gguf).unwrap().tokenizer
}

#[test]
fn pieces_in_a_gguf_are_joined_and_spaced_as_their_family_does() {
    for (model, architecture, expected) in [
        ("llama", "llama", &[5, 3, 2, 5, 5, 3][..]),
        ("llama", "phi3", &[5, 3, 2, 5, 3]),
        ("gemma4", "gemma4", &[1, 3, 2, 4, 7]),
    ] {
        let tokens = pieces_gguf(model, architecture).encode("ab<e> ab");
        assert_eq!(tokens.unwrap(), expected, "{architecture}");
    }
}

fn folder(config: Value, files: &[(&str, Vec<u8>)]) -> Result<Tokenizer> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(
        folder.path().join("tokenizer_config.json"),
        config.to_string(),
    )
    .unwrap();
    for (name, bytes) in files {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    let (path, config) = (folder.path().into(), Value::Null);
    Ok(TextSettings::load(&Metadata::Folder { path, config })?.tokenizer)
}

fn bpe_files() -> Vec<(&'static str, Vec<u8>)> {
    let (names, merges) = byte_level_vocabulary(&[(b"1", b"2")]);
    let ids: Value = names.into_iter().zip(0..).collect();
    vec![
        ("vocab.json", ids.to_string().into()),
        (
            "merges.txt",
            format!("#version: 0.2\r\n{}\r\n", merges[0]).into(),
        ),
        ("added_tokens.json", br#"{"<f>": 258, "<e>": 257}"#.into()),
    ]
}

#[test]
fn a_folder_may_have_a_vocabulary_and_merges() {
    for (class, digits) in [
        ("GPT2TokenizerFast", &[256][..]),
        ("Qwen2Tokenizer", &[49, 50]),
    ] {
        let config = json!({"tokenizer_class": class, "eos_token": "<e>"});
        let tokenizer = folder(config, &bpe_files()).unwrap();
        let tokens = tokenizer.encode("12<e><f>").unwrap();
        assert_eq!(tokens, [digits, &[257, 258]].concat());
        assert_eq!([257, 258].map(|it| tokenizer.bytes(it)), [&b""[..], b"<f>"]);
    }
}

/// [`PIECES`] in protocol buffers, as SentencePiece's `algorithm` would have trained them.
fn piece_file(algorithm: u8) -> [(&'static str, Vec<u8>); 1] {
    let field = |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
    let piece = |((name, kind), rank): (&(&str, u8), i8)| {
        let score = f32::from(-rank).to_le_bytes();
        field(
            1,
            &[
                &field(1, name.as_bytes())[..],
                &[0x15],
                &score,
                &[0x18, *kind],
            ]
            .concat(),
        )
    };
    let pieces = PIECES.iter().zip(0..).flat_map(piece);
    [(
        "tokenizer.model",
        pieces.chain(field(2, &[0x18, algorithm])).collect(),
    )]
}

#[test]
fn a_folder_may_have_a_sentence_piece_model() {
    for (class, legacy, expected) in [
        ("LlamaTokenizer", true, &[1, 5, 3, 2, 4][..]),
        ("LlamaTokenizer", false, &[1, 5, 3, 2, 6]),
        ("GemmaTokenizer", true, &[1, 3, 2, 6]),
    ] {
        let config = json!({
            "tokenizer_class": class, "legacy": legacy, "bos_token": "<s>", "add_bos_token": true,
        });
        let tokens = folder(config, &piece_file(2)).unwrap().encode("ab<e>a");
        assert_eq!(tokens.unwrap(), expected, "{class}");
    }
}

#[test]
fn older_files_that_cannot_serve_say_why() {
    let of = |class: &str| json!({"tokenizer_class": class});
    let mut gap = of("GPT2Tokenizer");
    gap["added_tokens_decoder"] = json!({"300": {"content": "<e>"}});
    for (config, files, cause) in [
        (of("T5Tokenizer"), vec![], "is T5Tokenizer"),
        (of("GPT2Tokenizer"), vec![], "vocab.json"),
        (gap, bpe_files(), "the id 300"),
        (of("LlamaTokenizer"), piece_file(1).into(), "no BPE model"),
        (
            of("LlamaTokenizer"),
            vec![("tokenizer.model", vec![10, 9])],
            "is damaged",
        ),
    ] {
        let error = refusal(folder(config, &files));
        assert!(error.contains(cause), "{error}");
    }
}
