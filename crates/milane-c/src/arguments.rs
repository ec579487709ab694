//! From C's pointers to Rust's types. Each function is `unsafe` in that a pointer that is not null
//! must be valid, for the lifetime that the caller picks.

use std::ffi::{CStr, c_char};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::slice;
use std::str::FromStr;

use crate::status::{Result, invalid};

fn check<T>(name: &str, pointer: *const T, count: usize) -> Result {
    if pointer.is_null() {
        Err(invalid(format!("`{name}` is null")))
    } else if !pointer.is_aligned() {
        Err(invalid(format!("`{name}` is not aligned")))
    } else if count.saturating_mul(size_of::<T>()) > isize::MAX.cast_unsigned() {
        Err(invalid(format!("`{name}` cannot have {count} elements")))
    } else {
        Ok(())
    }
}

/// An empty list may be null.
pub(crate) unsafe fn list<'a, T>(name: &str, pointer: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    check(name, pointer, count)?;
    // SAFETY: the pointer is not null, and the caller vouches for the rest.
    Ok(unsafe { slice::from_raw_parts(pointer, count) })
}

/// Bytes to be overwritten.
pub(crate) unsafe fn buffer<'a>(name: &str, pointer: *mut u8, size: usize) -> Result<&'a mut [u8]> {
    if size == 0 {
        return Ok(&mut []);
    }
    check(name, pointer, size)?;
    // SAFETY: as for `list`.
    Ok(unsafe { slice::from_raw_parts_mut(pointer, size) })
}

/// The place for a result, which is checked before any work is done.
pub(crate) unsafe fn out<'a, T>(name: &str, pointer: *mut T) -> Result<&'a mut MaybeUninit<T>> {
    check(name, pointer, 1)?;
    // SAFETY: as for `list`.
    Ok(unsafe { &mut *pointer.cast() })
}

pub(crate) unsafe fn optional_text<'a>(
    name: &str,
    pointer: *const c_char,
) -> Result<Option<&'a str>> {
    // SAFETY: as for `list`.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_str());
    text.transpose()
        .map_err(|_| invalid(format!("`{name}` is not UTF-8")))
}

pub(crate) unsafe fn text<'a>(name: &str, pointer: *const c_char) -> Result<&'a str> {
    // SAFETY: the caller vouches for the pointer.
    unsafe { optional_text(name, pointer) }?.ok_or_else(|| invalid(format!("`{name}` is null")))
}

/// A setting given by name, or `None` for null.
pub(crate) unsafe fn setting<T: FromStr<Err: Display>>(
    name: &str,
    pointer: *const c_char,
    known: &[&str],
) -> Result<Option<T>> {
    // SAFETY: the caller vouches for the pointer.
    let text = unsafe { optional_text(name, pointer) }?;
    text.map(|text| {
        text.parse().map_err(|_| {
            invalid(format!(
                "`{name}` is {text:?}, not one of {}",
                known.join(", ")
            ))
        })
    })
    .transpose()
}
