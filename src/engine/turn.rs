//! What a sequence brings to a step that draws tokens.

use super::{Guide, Sequence};
use crate::sampling::{Adjuster, Sampling};

/// One sequence's part in [`Engine::step`].
pub struct Turn<'a> {
    pub sequence: &'a mut Sequence,
    /// The last token drawn, which the sequence does not hold yet.
    pub token: u32,
    pub sampling: Sampling,
    /// It has accepted `token`. The caller gives it those that the step draws.
    pub adjuster: Option<&'a Adjuster>,
    /// The same goes for it.
    pub guide: Option<&'a mut Guide>,
    /// The most tokens to draw; at least 1, which means no draft.
    pub most: usize,
    /// Nothing is drawn after one of these.
    pub stop_tokens: &'a [u32],
}
