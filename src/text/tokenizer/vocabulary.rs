//! Builds a tokenizer from a bare vocabulary, for files that hold no ready one.

use tokenizers::Result;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::models::unigram::Unigram;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::replace::ReplacePattern;
use tokenizers::normalizers::{
    BertNormalizer, NFC, Precompiled, Prepend, Replace, Sequence, Strip,
};
use tokenizers::pre_tokenizers::PreTokenizerWrapper;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::processors::bert::BertProcessing;

use super::split::Family;
use super::{LibraryTokenizer, SPACE_MARK, Spelling, Tokenizer};

pub fn ids(names: &[String]) -> Vocab {
    names.iter().cloned().zip(0..).collect()
}

/// Each of `lines` has two tokens, with a space between them.
pub fn listed_merges<'a>(lines: impl Iterator<Item = &'a str>, ids: &Vocab) -> Result<Merges> {
    let merge = |line: &str| match line.split_once(' ') {
        Some((left, right)) if ids.contains_key(&[left, right].concat()) => {
            Ok((left.to_owned(), right.to_owned()))
        }
        _ => Err(format!("the merge `{line}` makes no token").into()),
    };
    lines.map(merge).collect()
}

/// SentencePiece joins the neighbours that make the token with the best score. That is BPE with a
/// merge for each way to cut a token in two.
pub fn merges_by_score(names: &[String], scores: &[f64], ids: &Vocab) -> Merges {
    let mut cuts = Vec::new();
    for (name, score) in names.iter().zip(scores) {
        let halves = name.char_indices().skip(1).map(|(at, _)| name.split_at(at));
        let known =
            halves.filter(|&(left, right)| ids.contains_key(left) && ids.contains_key(right));
        cuts.extend(known.map(|(left, right)| (score, left, right)));
    }
    // Of equal scores SentencePiece takes the leftmost pair, so a run of spaces grows from the left.
    cuts.sort_by(|a, b| b.0.total_cmp(a.0).then(b.1.len().cmp(&a.1.len())));
    cuts.into_iter()
        .map(|(_, left, right)| (left.to_owned(), right.to_owned()))
        .collect()
}

/// The library follows the links of the map's trie, a double array, without looking where they lead.
fn check_character_map(map: &[u8]) -> Option<()> {
    let (size, rest) = map.split_first_chunk()?;
    let (trie, texts) = rest.split_at_checked(u32::from_le_bytes(*size) as usize / 4 * 4)?;
    let units = Vec::from_iter(
        trie.as_chunks()
            .0
            .iter()
            .map(|it| u32::from_le_bytes(*it) as usize),
    );
    let texts = str::from_utf8(texts).ok()?;
    let is_sound = |(at, &unit): (usize, &usize)| {
        let (is_value, has_value) = (unit >> 31 == 1 && at > 0, unit >> 8 & 1 == 1);
        let children = at ^ (unit >> 10 << (unit >> 6 & 8));
        is_value
            || (children | 0xFF) < units.len()
                && (!has_value || texts.is_char_boundary(units[children] & 0x7FFF_FFFF))
    };
    (!units.is_empty() && units.iter().enumerate().all(is_sound)).then_some(())
}

/// What SentencePiece does to spaces.
pub struct Spaces {
    /// One is put before the text.
    pub first: bool,
    /// A run becomes one, and those at the ends go.
    pub joined: bool,
}

impl Tokenizer {
    /// `character_map` is SentencePiece's compiled normalisation, or empty.
    pub fn unigram(
        scored: Vec<(String, f64)>,
        unknown: Option<u32>,
        character_map: &[u8],
        spaces: Spaces,
    ) -> Result<Self> {
        let mut steps = Vec::new();
        if !character_map.is_empty() {
            check_character_map(character_map).ok_or("its precompiled_charsmap is damaged")?;
            steps.push(Precompiled::from(character_map)?.into());
        }
        if spaces.joined {
            steps.push(Replace::new(ReplacePattern::Regex(" {2,}".into()), " ")?.into());
            steps.push(Strip::new(spaces.first, true).into());
        }
        let scheme = if spaces.first {
            PrependScheme::Always
        } else {
            PrependScheme::Never
        };
        let model = Unigram::from(scored, unknown.map(|it| it as usize), false)?;
        let mut inner = LibraryTokenizer::new(model.into());
        inner.with_normalizer(Some(Sequence::new(steps)))?;
        inner.with_pre_tokenizer(Some(PreTokenizerWrapper::from(Metaspace::new(
            '\u{2581}', scheme, true,
        ))));
        Ok(Self::new(inner, Spelling::SentencePiece))
    }

    pub fn byte_level(ids: Vocab, merges: Merges, family: &Family) -> Result<Self> {
        let model = BPE::builder()
            .vocab_and_merges(ids, merges)
            .ignore_merges(family.whole_words);
        let mut inner = LibraryTokenizer::new(model.build()?.into());
        inner.with_normalizer(family.composes.then_some(NFC))?;
        inner.with_pre_tokenizer(Some(family.pre_tokenizer()?));
        Ok(Self::new(inner, Spelling::ByteLevel))
    }

    /// `roles` are the names of the unknown token, and of those that start and end a text.
    pub fn word_piece(ids: Vocab, roles: [String; 3], cleaning: BertNormalizer) -> Result<Self> {
        let [unknown, start, end] = roles.map(|name| match ids.get(&name) {
            Some(&id) => Ok((name, id)),
            None => Err(format!("the vocabulary lacks {name}")),
        });
        let (start, end) = (start?, end?);
        let model = WordPiece::builder().vocab(ids).unk_token(unknown?.0);
        let (mut inner, bos) = (LibraryTokenizer::new(model.build()?.into()), Some(start.1));
        inner.with_normalizer(Some(cleaning))?;
        inner.with_pre_tokenizer(Some(PreTokenizerWrapper::from(BertPreTokenizer)));
        inner.with_post_processor(Some(BertProcessing::new(end, start)));
        Ok(Self {
            bos,
            ..Self::new(inner, Spelling::WordPiece)
        })
    }

    /// With `space_first`, each stretch between control tokens gets a space before it.
    pub fn sentence_piece(
        ids: Vocab,
        merges: Merges,
        unknown: Option<String>,
        space_first: bool,
    ) -> Result<Self> {
        let mut model = BPE::builder()
            .vocab_and_merges(ids, merges)
            .byte_fallback(true);
        if let Some(unknown) = unknown {
            model = model.unk_token(unknown);
        }
        let mut steps = vec![Replace::new(" ", SPACE_MARK)?.into()];
        steps.extend(space_first.then(|| Prepend::new(SPACE_MARK.into()).into()));
        let mut inner = LibraryTokenizer::new(model.build()?.into());
        inner.with_normalizer(Some(Sequence::new(steps)))?;
        Ok(Self::new(inner, Spelling::SentencePiece))
    }
}
