//! The Python package's compiled module, linked from the library that `cargo test` has built.
//! maturin would compile that, and many of its dependencies, a second time.

use kgen as _;
