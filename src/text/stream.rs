//! Tokens to text as they arrive. A token may end in the middle of a character.

use std::mem;

use super::tokenizer::{Spelling, Tokenizer};

pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The first bytes of a character whose rest has not arrived.
    held: Vec<u8>,
    drop_leading_space: bool,
}

impl<'a> TextStream<'a> {
    /// For tokens that continue a text.
    pub fn continuation(tokenizer: &'a Tokenizer) -> Self {
        Self {
            tokenizer,
            held: Vec::new(),
            drop_leading_space: false,
        }
    }

    /// For tokens that start a message. SentencePiece puts a space before the first word.
    pub fn message(tokenizer: &'a Tokenizer) -> Self {
        Self {
            drop_leading_space: tokenizer.spelling == Spelling::SentencePiece,
            ..Self::continuation(tokenizer)
        }
    }

    /// The characters that `token` completes. Bytes that can never be UTF-8 become U+FFFD.
    pub fn push(&mut self, token: u32) -> String {
        let mut bytes = mem::take(&mut self.held);
        bytes.extend(self.tokenizer.bytes(token));
        if !bytes.is_empty() && mem::take(&mut self.drop_leading_space) && bytes[0] == b' ' {
            bytes.remove(0);
        }
        self.held = bytes.split_off(bytes.len() - unfinished_length(&bytes));
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub fn is_inside_character(&self) -> bool {
        !self.held.is_empty()
    }

    /// U+FFFD if the tokens ended inside a character, and otherwise nothing.
    pub fn finish(&self) -> String {
        String::from_utf8_lossy(&self.held).into_owned()
    }
}

/// How many of the last bytes could still become a character.
fn unfinished_length(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |c| c.invalid());
    match str::from_utf8(tail) {
        Err(error) if error.error_len().is_none() => tail.len(),
        _ => 0,
    }
}
