//! Tokenizes a long text in pieces, since the library takes about 85 bytes for each byte at once.
//!
//! No rule says where every tokenizer may be cut, so pieces overlap. The tokens near a cut may be
//! wrong: a word is halved, a space is put in front, digits are grouped from the wrong start. But
//! where two neighbours agree on a long stretch, neither cut reaches it, and the text goes on from
//! one to the other there. Where they do not agree, the piece grows.

use std::ops::Range;

use crate::error::{Error, Result};

const PIECE_BYTES: usize = 128 << 10;
const MOST_PIECE_BYTES: usize = 2 << 20;
const OVERLAP_BYTES: usize = 2 << 10;
/// A piece tries this length before it is given up. A cut lies a little after where it was wanted.
const LONGEST_GROWTH: usize = MOST_PIECE_BYTES - OVERLAP_BYTES;
/// In a run of one character, an overlap must start in step with tokens that may be this long.
const STARTS_TRIED: usize = 128;
const FEWEST_SHARED_TOKENS: usize = 4;

/// Gives the tokens of the whole text, some at a time. It ends at its first error.
pub struct Pieces<'a, F> {
    text: &'a str,
    tokenize: F,
    /// `None` at the end.
    piece: Option<Piece>,
}

#[derive(Default)]
struct Piece {
    bytes: Range<usize>,
    tokens: Vec<u32>,
    /// The first tokens, for which the piece before has stood.
    skipped: usize,
}

impl<'a, F: Fn(&str) -> Result<Vec<u32>>> Pieces<'a, F> {
    pub fn new(text: &'a str, tokenize: F) -> Self {
        let piece = Some(Piece::default());
        Self {
            text,
            tokenize,
            piece,
        }
    }

    fn advance(&mut self, mut piece: Piece) -> Result<Vec<u32>> {
        while piece.bytes.end < self.text.len() {
            if let Some((next, dropped)) = self.successor(&piece)? {
                piece.tokens.truncate(piece.tokens.len() - dropped);
                self.piece = Some(next);
                break;
            }
            let Range { start, end } = piece.bytes;
            let (doubled, longest) = (end + PIECE_BYTES.max(end - start), start + LONGEST_GROWTH);
            let least = if end < longest {
                doubled.min(longest)
            } else {
                doubled
            };
            piece.bytes.end = self.cut_after(least);
            piece.tokens = self.tokens(piece.bytes.clone())?;
        }
        Ok(piece.tokens.split_off(piece.skipped))
    }

    /// The next piece, and the number of tokens at the end of `piece` for which it stands.
    fn successor(&self, piece: &Piece) -> Result<Option<(Piece, usize)>> {
        let end = piece.bytes.end;
        let Some(first) = end.checked_sub(OVERLAP_BYTES) else {
            return Ok(None);
        };
        let starts = (first..end).filter(|&start| self.text.is_char_boundary(start));
        for start in starts.take(STARTS_TRIED) {
            // The overlap ends as this piece does and starts as the next does. So it can be
            // compared with each from that side, and needs no token's position.
            let overlap = self.tokens(start..end)?;
            let (count, quarter) = (overlap.len(), overlap.len() / 4);
            let own = &piece.tokens[piece.skipped..];
            if count < FEWEST_SHARED_TOKENS || !own.ends_with(&overlap[quarter..]) {
                continue;
            }
            let bytes = start..self.cut_after(end + PIECE_BYTES);
            let next = Piece {
                tokens: self.tokens(bytes.clone())?,
                bytes,
                skipped: count / 2,
            };
            let agrees = next.tokens.starts_with(&overlap[..count - quarter]);
            return Ok(agrees.then_some((next, count - count / 2)));
        }
        Ok(None)
    }

    /// Never inside white space, since how a run of it is split depends on how it ends.
    fn cut_after(&self, least: usize) -> usize {
        let rest = self.text[self.text.floor_char_boundary(least)..].trim_start();
        self.text
            .ceil_char_boundary(self.text.len() - rest.len() + 1)
    }

    fn tokens(&self, bytes: Range<usize>) -> Result<Vec<u32>> {
        if bytes.len() > MOST_PIECE_BYTES {
            return Err(Error::Usage(format!(
                "from byte {} on, the text has more than {} MiB that cannot be tokenized in \
                 pieces, such as nothing but white space; shorten that part",
                bytes.start,
                MOST_PIECE_BYTES >> 20
            )));
        }
        (self.tokenize)(&self.text[bytes])
    }
}

impl<F: Fn(&str) -> Result<Vec<u32>>> Iterator for Pieces<'_, F> {
    type Item = Result<Vec<u32>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.piece.take().map(|piece| self.advance(piece))
    }
}
