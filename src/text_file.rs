//! Text files as people save them.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use crate::error::{Error, Result};

/// Several times the largest `tokenizer.json`.
const MOST_BYTES: u64 = 256 << 20;

/// The text without a byte-order mark, and with `\n` for each line's end.
pub fn read_text(path: &Path) -> Result<String> {
    let text = String::from_utf8(read_bytes(path)?);
    let text = text.map_err(|_| invalid(path, "it is not UTF-8; save it as such"))?;
    Ok(plain(&text))
}

pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    (File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes)))
        .map_err(Error::io("read", path))?;
    match bytes.len() as u64 > MOST_BYTES {
        true => Err(invalid(
            path,
            "it is over the limit of 256 MiB for a text file",
        )),
        false => Ok(bytes),
    }
}

fn invalid(path: &Path, cause: &str) -> Error {
    Error::io("read", path)(io::Error::new(ErrorKind::InvalidData, cause))
}

pub fn plain(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n")
}
