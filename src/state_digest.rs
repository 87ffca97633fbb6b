//! The state digest. Equal logits do not prove that two sequences are equal; equal digests do.

use sha2::{Digest, Sha256};

/// What some bytes of a sequence's state are, for [`StateDigest::add`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StatePart {
    /// The last position's logits.
    Logits = 1,
    /// The last position's hidden row, from which its logits came.
    Hidden = 2,
    /// Keys and values that a later position can still attend to.
    Kv = 3,
    /// The inputs that a recurrent layer's convolution remembers.
    Convolution = 4,
    /// A recurrent layer's matrices.
    Recurrent = 5,
}

/// A SHA-256 over the bits that a sequence stores. It shows whether a rollback or a restored
/// capture left exactly the state that plain decoding does.
///
/// The hashed bytes are the position as a little-endian `u64`, and then for each part its number
/// and a byte that is 1 if it is present. A present part goes on with its length, as such a `u64`,
/// and its bytes.
///
/// ```
/// use kgen::{StateDigest, StatePart};
///
/// let of = |keys: &[u8]| {
///     let mut digest = StateDigest::new(17);
///     digest.add(StatePart::Logits, None);
///     digest.add(StatePart::Kv, Some(keys));
///     digest.finish()
/// };
/// assert_ne!(of(&[0, 0]), of(&[0, 1]));
/// ```
#[derive(Clone, Debug)]
pub struct StateDigest(Sha256);

impl StateDigest {
    /// For a sequence that holds `position` tokens.
    pub fn new(position: usize) -> Self {
        Self(Sha256::new_with_prefix((position as u64).to_le_bytes()))
    }

    /// Adds the next part, or its absence. A kind of part may come any number of times.
    pub fn add(&mut self, part: StatePart, bytes: Option<&[u8]>) {
        self.0.update([part as u8, bytes.is_some().into()]);
        if let Some(bytes) = bytes {
            self.0.update((bytes.len() as u64).to_le_bytes());
            self.0.update(bytes);
        }
    }

    /// The digest, as 64 hexadecimal digits.
    pub fn finish(self) -> String {
        format!("{:x}", self.0.finalize())
    }
}
