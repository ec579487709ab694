//! Where results are kept between runs.

use std::{env, path::PathBuf};

/// `$MILANE_CACHE`, or `milane` in the user's cache directory. It may not exist yet.
pub(crate) fn cache_directory() -> Option<PathBuf> {
    let chosen = env::var_os("MILANE_CACHE").filter(|path| !path.is_empty());
    chosen
        .map(PathBuf::from)
        .or_else(|| Some(dirs::cache_dir()?.join("milane")))
}
