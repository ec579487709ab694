//! The `HF_*` environment variables, with `huggingface_hub`'s meanings.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use ureq::Proxy;

use crate::text::TextReader;

const MAX_TOKEN_BYTES: u64 = 64 << 10;

pub(crate) struct Settings {
    /// The Hub's address, with no slash at its end.
    pub endpoint: String,
    pub proxy: Option<Proxy>,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
    pub progress: bool,
    /// How long to wait for a file's size and hash.
    pub head_timeout: Duration,
    /// How long a download may stall.
    pub read_timeout: Duration,
}

impl Settings {
    pub fn from_environment() -> Self {
        let home = env::home_dir().unwrap_or_default();
        Self {
            proxy: Proxy::try_from_env(),
            ..Self::from_variables(|name| env::var(name).ok(), home)
        }
    }

    pub(super) fn from_variables(lookup: impl Fn(&str) -> Option<String>, home: PathBuf) -> Self {
        let text = |name: &str| {
            lookup(name)
                .map(|it| it.trim().to_owned())
                .filter(|it| !it.is_empty())
        };
        let flag = |name| {
            text(name).is_some_and(|it| ["1", "ON", "YES", "TRUE"].contains(&&*it.to_uppercase()))
        };
        let seconds = |name| {
            Duration::from_secs(
                text(name)
                    .and_then(|it| it.parse().ok())
                    .unwrap_or(10)
                    .clamp(1, 86_400),
            )
        };
        let path = |name| {
            text(name).map(|it| {
                it.strip_prefix("~/")
                    .map_or(PathBuf::from(&it), |it| home.join(it))
            })
        };
        let caches = path("XDG_CACHE_HOME").unwrap_or(home.join(".cache"));
        let root = path("HF_HOME").unwrap_or(caches.join("huggingface"));
        let saved_token = || {
            let file = path("HF_TOKEN_PATH").unwrap_or(root.join("token"));
            let token = TextReader::read_all(&file, MAX_TOKEN_BYTES).ok()?;
            Some(token.trim().to_owned()).filter(|it| !it.is_empty())
        };
        let token = || {
            text("HF_TOKEN")
                .or(text("HUGGING_FACE_HUB_TOKEN"))
                .or_else(saved_token)
        };
        Self {
            endpoint: text("HF_ENDPOINT")
                .as_deref()
                .unwrap_or("https://huggingface.co")
                .trim_end_matches('/')
                .to_owned(),
            proxy: None,
            cache: path("HF_HUB_CACHE")
                .or(path("HUGGINGFACE_HUB_CACHE"))
                .unwrap_or(root.join("hub")),
            token: if flag("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
                None
            } else {
                token()
            },
            offline: flag("HF_HUB_OFFLINE") || flag("TRANSFORMERS_OFFLINE"),
            progress: !flag("HF_HUB_DISABLE_PROGRESS_BARS"),
            head_timeout: seconds("HF_HUB_ETAG_TIMEOUT"),
            read_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT"),
        }
    }
}
