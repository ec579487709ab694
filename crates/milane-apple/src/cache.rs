//! Where results are kept between runs.

use std::{env, path::PathBuf};

/// `$MILANE_CACHE`, if it is set.
pub(crate) fn named_directory() -> Option<PathBuf> {
    let named = env::var_os("MILANE_CACHE").filter(|path| !path.is_empty());
    named.map(PathBuf::from)
}

/// That, or `milane` in the user's cache directory. It may not exist yet.
pub(crate) fn cache_directory() -> Option<PathBuf> {
    named_directory().or_else(|| Some(dirs::cache_dir()?.join("milane")))
}
