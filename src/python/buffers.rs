//! Python's arrays as slices, which stay usable while the interpreter's lock is released.

use std::slice;

use pyo3::buffer::{Element, PyBuffer};

use crate::error::{Error, Result};

/// As with numpy's own functions, the caller's other threads must leave the array alone meanwhile.
pub fn read<T: Element>(buffer: &PyBuffer<T>) -> Result<&[T]> {
    if !buffer.is_c_contiguous() {
        return Err(Error::Usage("an array must be contiguous".into()));
    }
    Ok(match buffer.item_count() {
        0 => &[],
        // SAFETY: the buffer holds its memory in place, and PyO3 has checked its type and alignment.
        count => unsafe { slice::from_raw_parts(buffer.buf_ptr().cast(), count) },
    })
}

/// For an array of `count` elements that the package has just made, so that nothing else has it.
pub fn write<T: Element>(buffer: &mut PyBuffer<T>, count: usize) -> Result<&mut [T]> {
    if read(buffer)?.len() != count || buffer.readonly() {
        let message = format!("the result needs a writable array of {count} elements");
        return Err(Error::Usage(message));
    }
    Ok(match count {
        0 => &mut [],
        // SAFETY: as in `read`, and it is writable.
        _ => unsafe { slice::from_raw_parts_mut(buffer.buf_ptr().cast(), count) },
    })
}
