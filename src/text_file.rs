//! Text files as people save them.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use crate::error::{Error, Result};

/// Several times the largest `tokenizer.json`.
const MOST_BYTES: u64 = 256 << 20;

/// The text without a byte-order mark, and with `\n` for each line's end.
pub fn read_text(path: &Path) -> Result<String> {
    let read = || {
        let invalid = |message| io::Error::new(ErrorKind::InvalidData, message);
        let mut bytes = Vec::new();
        (File::open(path)?.take(MOST_BYTES + 1)).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > MOST_BYTES {
            return Err(invalid("it is over the limit of 256 MiB for a text file"));
        }
        String::from_utf8(bytes).map_err(|_| invalid("it is not UTF-8; save it as such"))
    };
    Ok(plain(&read().map_err(Error::io("read", path))?))
}

pub fn plain(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n")
}
