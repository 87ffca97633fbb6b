//! Text to tokens, and a token to its bytes.

mod pieces;
pub mod split;
pub mod vocabulary;
pub mod words;

use tokenizers::{
    DecoderWrapper, Model, ModelWrapper, NormalizerWrapper, OffsetReferential, OffsetType,
    PostProcessorWrapper, PreTokenizer, TokenizerImpl,
};

use crate::error::{Error, Result};
use pieces::Pieces;
use words::Splitter;

/// SentencePiece's stand-in for a space.
pub(super) const SPACE_MARK: &str = "\u{2581}";

/// Starts each of WordPiece's tokens that goes on with a word.
pub(super) const WORD_GOES_ON: &str = "##";

/// Put inside a control token's name, it keeps the name plain text. It yields no token itself:
/// Unicode sets it aside for a program's own use.
pub(super) const NAME_BREAK: char = '\u{FDD0}';

/// How a vocabulary writes bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Spelling {
    /// One printable character for each byte.
    ByteLevel,
    /// Plain text with [`SPACE_MARK`], and `<0x0A>` for a lone byte.
    SentencePiece,
    /// A token starts a word, unless it has [`WORD_GOES_ON`].
    WordPiece,
}

impl Spelling {
    pub(super) fn of(decoder: &DecoderWrapper) -> Option<Self> {
        match decoder {
            DecoderWrapper::ByteLevel(_) => Some(Self::ByteLevel),
            DecoderWrapper::Metaspace(_) | DecoderWrapper::ByteFallback(_) => {
                Some(Self::SentencePiece)
            }
            DecoderWrapper::WordPiece(_) => Some(Self::WordPiece),
            DecoderWrapper::Sequence(steps) => steps.get_decoders().iter().find_map(Self::of),
            _ => None,
        }
    }
}

pub(super) type LibraryTokenizer =
    TokenizerImpl<ModelWrapper, NormalizerWrapper, Splitter, PostProcessorWrapper, DecoderWrapper>;

pub struct Tokenizer {
    pub(super) inner: LibraryTokenizer,
    pub(super) spelling: Spelling,
    /// The token that every prompt starts with, if the model wants one.
    pub(super) bos: Option<u32>,
    /// Control tokens that show their names.
    pub(super) revealed: Vec<u32>,
}

impl Tokenizer {
    pub(super) fn new(inner: LibraryTokenizer, spelling: Spelling) -> Self {
        Self {
            inner,
            spelling,
            bos: None,
            revealed: Vec::new(),
        }
    }

    /// The tokens of a whole prompt. The names of special tokens in it become those tokens.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_start(text, usize::MAX)
    }

    /// The first `most` tokens of [`Self::encode`], for which little more of the text is read.
    pub fn encode_start(&self, text: &str, most: usize) -> Result<Vec<u32>> {
        let (mut tokens, mut pieces) = (Vec::new(), self.pieces(text));
        while tokens.len() < most
            && let Some(piece) = pieces.next()
        {
            tokens.extend(piece?);
        }
        tokens.splice(..0, self.bos_before(&tokens));
        tokens.truncate(most);
        Ok(tokens)
    }

    /// Many chat templates write the BOS token themselves, and a second one harms answers.
    pub fn bos_before(&self, tokens: &[u32]) -> Option<u32> {
        self.bos.filter(|bos| tokens.first() != Some(bos))
    }

    /// The tokens of `text` with no BOS added, some at a time, in memory that does not grow with it.
    pub fn pieces(&self, text: &str) -> impl Iterator<Item = Result<Vec<u32>>> {
        Pieces::new(text, |piece: &str| self.encode_at_once(piece))
    }

    /// Takes about 85 bytes for each byte of `text`.
    pub fn encode_at_once(&self, text: &str) -> Result<Vec<u32>> {
        self.tokens(text)
            .map_err(|error| Error::Model(format!("cannot tokenize the prompt: {error}")))
    }

    /// The library's own steps, with [`NAME_BREAK`] removed once the names have been found.
    fn tokens(&self, text: &str) -> tokenizers::Result<Vec<u32>> {
        let added = self.inner.get_added_vocabulary();
        let mut pieces = added.extract_and_normalize(self.inner.get_normalizer(), text);
        if text.contains(NAME_BREAK) {
            pieces.normalize(|piece| {
                piece.filter(|character| character != NAME_BREAK);
                Ok(())
            })?;
        }
        if let Some(splitter) = self.inner.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut pieces)?;
        }
        // The library's `Encoding` would also keep every token's name and place.
        let mut ids = Vec::new();
        for (piece, _, named) in pieces.get_splits(OffsetReferential::Original, OffsetType::None) {
            match named {
                Some(tokens) => ids.extend(tokens.iter().map(|it| it.id)),
                None => {
                    ids.extend((self.inner.get_model().tokenize(piece)?.iter()).map(|it| it.id))
                }
            }
        }
        Ok(ids)
    }

    pub(super) fn control_names(&self) -> impl Iterator<Item = &str> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let control = added.values().filter(|token| token.special);
        control.map(|token| token.content.as_str())
    }

    /// Makes the control tokens whose names are part of `marker` show in an answer.
    pub(super) fn reveal(&mut self, marker: &str) {
        let hidden = Vec::from_iter(self.hidden_tokens_in(marker));
        self.revealed.extend(hidden);
    }

    /// The first token that the two name differently. Padding that only one names does not count.
    pub fn first_difference(&self, other: &Self) -> Option<u32> {
        let name = |tokenizer: &Self, token| tokenizer.inner.id_to_token(token);
        (0..self.inner.get_vocab_size(true) as u32).find(|&token| {
            let names = name(self, token).zip(name(other, token));
            names.is_some_and(|(own, others)| own != others)
        })
    }

    /// What a token shows: nothing for a control token, or for padding beyond the vocabulary.
    pub fn bytes(&self, token: u32) -> Vec<u8> {
        let added = self.inner.get_added_vocabulary();
        match added.get_added_tokens_decoder().get(&token) {
            Some(added) if added.special && !self.revealed.contains(&token) => return Vec::new(),
            Some(added) if self.spelling == Spelling::ByteLevel => {
                return added.content.clone().into_bytes();
            }
            _ => {}
        }
        let name = self.inner.id_to_token(token).unwrap_or_default();
        match self.spelling {
            Spelling::ByteLevel => {
                let bytes: Option<_> = name.chars().map(byte_of_character).collect();
                bytes.unwrap_or_else(|| name.into_bytes())
            }
            Spelling::SentencePiece => match lone_byte(&name) {
                Some(byte) => vec![byte],
                None => name.replace(SPACE_MARK, " ").into_bytes(),
            },
            Spelling::WordPiece => match name.strip_prefix(WORD_GOES_ON) {
                Some(rest) => rest.into(),
                None => format!(" {name}").into(),
            },
        }
    }
}

/// Printable Latin-1 bytes stand for themselves, and the others follow U+0100 in order.
fn byte_of_character(character: char) -> Option<u8> {
    match u32::from(character) {
        code @ 0..=0xFF => Some(code as u8),
        code => (0..=0x20)
            .chain(0x7F..=0xA0)
            .chain([0xAD])
            .nth(code as usize - 0x100),
    }
}

pub(super) fn lone_byte(name: &str) -> Option<u8> {
    let digits = name.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(digits, 16).ok()
}
