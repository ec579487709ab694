//! milane's C interface. `include/milane.h` is generated from this crate, comments included:
//! run `cbindgen -q -c cbindgen.toml src/lib.rs -o include/milane.h` in its folder.
//!
//! Every pointer but a handle is trusted as the header's first comment says, and that is the safety
//! condition of each `unsafe` function here.

mod arguments;
mod context;
mod graph;
mod handles;
mod io_surface;
mod model;
mod raw;
mod status;
mod tensor;

use std::ffi::c_char;

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn milane_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
