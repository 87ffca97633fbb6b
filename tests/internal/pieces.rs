//! A long text is tokenized in pieces, and must get the ids that it gets as a whole.

use fastrand::Rng;

use super::checkpoint::assert_error;
use super::support::Gguf;
use super::text::{byte_level_gguf, load};
use crate::text::Tokenizer;

/// Each can go wrong at a cut: words, groups of digits, white space, names and wide characters.
const FRAGMENTS: [&str; 12] = [
    "a",
    "ab",
    " ",
    "\n",
    "\r\n",
    "1",
    "12",
    ".",
    "'s",
    "語",
    "<s>",
    "<\u{FDD0}s>",
];

fn byte_level(family: &str) -> Tokenizer {
    let merges: [(&[u8], &[u8]); 11] = [
        (b"a", b"a"),
        (b"aa", b"aa"),
        (b"a", b"b"),
        (b" ", b" "),
        (b" ", b"a"),
        (b"\n", b"\n"),
        (b"\n", b"  "),
        (b".", b"\n"),
        (b"1", b"1"),
        (b"1", b"2"),
        (b"\x9E", b"\xE8"),
    ];
    load(&byte_level_gguf(family, &merges)).unwrap().tokenizer
}

fn sentence_piece() -> Tokenizer {
    let names = "<s> <unk> ▁ a b 1 2 . \n 語 ▁a aa aaaa ab ▁▁ ▁▁▁▁ 11 語語";
    let names = Vec::from_iter(names.split(' '));
    let scores = Vec::from_iter((0..names.len()).map(|rank| -(rank as f32)));
    let mut types = vec![3_u32, 2];
    types.resize(names.len(), 1);
    let mut gguf = Gguf::default();
    gguf.set("tokenizer.ggml.model", "llama")
        .set("tokenizer.ggml.tokens", names)
        .set("tokenizer.ggml.scores", scores)
        .set("tokenizer.ggml.token_type", types)
        .set("tokenizer.ggml.unknown_token_id", 1_u32);
    load(&gguf).unwrap().tokenizer
}

#[test]
fn pieces_give_the_ids_of_the_whole() {
    let mut random = Rng::with_seed(1);
    let families = ["gpt-2", "llama-bpe", "deepseek-v3"].map(byte_level);
    for (index, tokenizer) in families.into_iter().chain([sentence_piece()]).enumerate() {
        // Runs that are shorter than the overlap, about as long, and longer than a piece.
        for longest_run in [3, 3000, 150_000] {
            let mut text = String::new();
            while text.len() < 400_000 {
                let fragment = random.choice(FRAGMENTS).unwrap();
                text += &fragment.repeat(random.usize(..=longest_run).div_ceil(fragment.len()));
            }
            let pieces = Vec::from_iter(tokenizer.pieces(&text).map(Result::unwrap));
            let whole = tokenizer.encode_at_once(&text).unwrap();
            assert!(pieces.len() > 1, "{index}, {longest_run}");
            assert!(pieces.concat() == whole, "{index}, {longest_run}");
        }
    }
}

#[test]
fn one_long_word_is_cut_too() {
    let text = "a".repeat(400_001);
    for tokenizer in [byte_level("qwen2"), sentence_piece()] {
        let pieces = Vec::from_iter(tokenizer.pieces(&text).map(Result::unwrap));
        assert!(pieces.len() > 2);
        assert!(pieces.concat() == tokenizer.encode_at_once(&text).unwrap());
    }
}

#[test]
fn only_as_much_is_read_as_is_wanted_and_endless_white_space_is_refused() {
    let text = "a b ".repeat(100_000) + &" ".repeat(3 << 20);
    let tokenizer = byte_level("qwen2");
    assert_eq!(tokenizer.encode_start(&text, 4).unwrap(), [97, 32, 98, 260]);
    assert_error(tokenizer.encode(&text), "more than 2 MiB");
}
