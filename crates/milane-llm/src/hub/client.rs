//! Requests to the Hub. Redirects are followed here, so that the token goes to its origin alone.

use std::time::Duration;
use std::{fmt, thread};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::{Method, Request, Response};
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};
use ureq::{Agent, Body};

use super::Settings;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const MAX_REDIRECTS: usize = 10;
const ATTEMPTS: u32 = 4;
/// The Hub counts requests in windows of this length.
const MAX_WAIT: Duration = Duration::from_secs(300);
const FIRST_PAUSE: Duration = Duration::from_millis(if cfg!(test) { 1 } else { 250 });

/// Why a request failed.
#[derive(Debug)]
pub(super) enum Failure {
    /// Trying again may help.
    Passing(String),
    /// The Hub takes no more requests for this long.
    Limited(Duration),
    Lasting(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Passing(cause) => write!(
                f,
                "{cause}; try again, or set HF_HUB_OFFLINE=1 to use what the cache holds"
            ),
            Self::Limited(wait) => write!(
                f,
                "the Hub's rate limit is reached; try again in {} seconds, or set HF_TOKEN for a higher one",
                wait.as_secs()
            ),
            Self::Lasting(cause) => f.write_str(cause),
        }
    }
}

/// Tries a few times, with growing pauses.
pub(super) fn retry<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
    for pause in 0..ATTEMPTS - 1 {
        match attempt() {
            Err(Failure::Passing(_)) => thread::sleep(FIRST_PAUSE * (1 << pause)),
            Err(Failure::Limited(wait)) if wait <= MAX_WAIT => {
                log::warn!(
                    "the Hub's rate limit is reached; waiting {} seconds",
                    wait.as_secs()
                );
                // The wait is rounded down to whole seconds.
                thread::sleep(wait + 4 * FIRST_PAUSE);
            }
            result => return result,
        }
    }
    attempt()
}

/// What the Hub says about a file.
pub(super) struct Head {
    pub commit: Option<String>,
    /// Its SHA-256, or for a small file its git SHA-1, in hexadecimal.
    pub hash: String,
    pub size: u64,
}

pub(super) enum Lookup {
    Found(Head),
    /// A mirror or a proxy may not serve a file that the model has, so only the Hub's own word
    /// for it is `certain`.
    Absent {
        certain: bool,
    },
}

pub(super) struct Client<'a> {
    settings: &'a Settings,
    agent: Agent,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        let tls = TlsConfig::builder()
            .provider(TlsProvider::NativeTls)
            .root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(settings.proxy.clone())
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!("milane/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .timeout_connect(Some(settings.head_timeout));
        Self {
            settings,
            agent: config.build().into(),
        }
    }

    pub fn url(&self, repo: &str, revision: &str, name: &str) -> String {
        format!(
            "{}/{repo}/resolve/{}/{}",
            self.settings.endpoint,
            utf8_percent_encode(revision, ESCAPED),
            utf8_percent_encode(name, ESCAPED)
        )
    }

    pub fn head(&self, url: &str) -> Result<Lookup, Failure> {
        retry(|| {
            let (mut commit, mut hash) = (None, None);
            // A large file is described by the redirect to its store, which need not be asked.
            let response = self.follow(Method::HEAD, url, 0, |response| {
                commit = commit.take().or(header(response, "x-repo-commit"));
                hash = hash.take().or(header(response, "x-linked-etag"));
                hash.is_some() && header(response, "x-linked-size").is_some()
            })?;
            let code = header(&response, "x-error-code");
            if response.status() == 404 && code.as_ref().is_none_or(|it| it == "EntryNotFound") {
                return Ok(Lookup::Absent {
                    certain: code.is_some(),
                });
            }
            check(&response)?;
            let hash = hash.or(header(&response, "etag")).unwrap_or_default();
            let hash = hash
                .trim_start_matches("W/")
                .trim_matches('"')
                .to_lowercase();
            let size = header(&response, "x-linked-size").or(header(&response, "content-length"));
            let is_hash =
                matches!(hash.len(), 40 | 64) && hash.bytes().all(|it| it.is_ascii_hexdigit());
            match size.and_then(|it| it.parse().ok()) {
                Some(size) if is_hash => Ok(Lookup::Found(Head { commit, hash, size })),
                _ => Err(Failure::Lasting(
                    "the server gives no size and hash to verify it by; is HF_ENDPOINT a Hub?"
                        .into(),
                )),
            }
        })
    }

    /// The file from byte `start` on, or all of it if the status is not 206.
    pub fn get(&self, url: &str, start: u64) -> Result<Response<Body>, Failure> {
        let response = self.follow(Method::GET, url, start, |_| false)?;
        check(&response).map(|()| response)
    }

    fn follow(
        &self,
        method: Method,
        url: &str,
        start: u64,
        mut enough: impl FnMut(&Response<Body>) -> bool,
    ) -> Result<Response<Body>, Failure> {
        let mut url = url.to_owned();
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(method.clone(), &url, start)?;
            if enough(&response) || !response.status().is_redirection() {
                return Ok(response);
            }
            let location = header(&response, "location").unwrap_or_default();
            url = if location.starts_with('/') {
                format!("{}{location}", origin(&url))
            } else {
                location
            };
        }
        Err(Failure::Lasting(format!(
            "the server redirected over {MAX_REDIRECTS} times"
        )))
    }

    fn send(&self, method: Method, url: &str, start: u64) -> Result<Response<Body>, Failure> {
        let timeout = if method == Method::HEAD {
            self.settings.head_timeout
        } else {
            self.settings.read_timeout
        };
        let mut request = Request::builder().method(method).uri(url);
        if let Some(token) = &self.settings.token
            && origin(url) == origin(&self.settings.endpoint)
        {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        let request = request
            .body(())
            .map_err(|e| Failure::Lasting(format!("cannot ask {:?}: {e}", origin(url))))?;
        let request = self
            .agent
            .configure_request(request)
            .timeout_per_read(Some(timeout))
            .build();
        self.agent
            .run(request)
            .map_err(|e| Failure::Passing(format!("cannot reach {}: {e}", origin(url))))
    }
}

fn check(response: &Response<Body>) -> Result<(), Failure> {
    let status = response.status();
    if let Some(wait) = asked_wait(response).filter(|_| status == 429) {
        return Err(Failure::Limited(wait));
    }
    let cause = match (status.as_u16(), header(response, "x-error-code").as_deref()) {
        (..=399, _) => return Ok(()),
        (408 | 429 | 500.., _) => {
            return Err(Failure::Passing(format!("the Hub answered {status}")));
        }
        (_, Some("GatedRepo")) => {
            "the model is gated; accept its terms on the Hub and set HF_TOKEN"
        }
        (_, Some("RevisionNotFound")) => "the model has no such revision",
        (401 | 403 | 404, _) => {
            "no such model, or no access to it; check the name, and HF_TOKEN for a private model"
        }
        _ => "the request was refused",
    };
    let said = header(response, "x-error-message").map_or(String::new(), |it| format!(": {it:?}"));
    Err(Failure::Lasting(format!(
        "{cause} (the Hub answered {status}{said})"
    )))
}

/// The `t` of `RateLimit: "resolvers";r=0;t=55`, or else `Retry-After`.
fn asked_wait(response: &Response<Body>) -> Option<Duration> {
    let reset = header(response, "ratelimit").and_then(|limit| {
        let mut parameters = limit.split([';', ',']);
        parameters.find_map(|it| it.trim().strip_prefix("t=")?.parse().ok())
    });
    let seconds = reset.or_else(|| header(response, "retry-after")?.parse().ok());
    seconds.map(Duration::from_secs)
}

fn header(response: &Response<Body>, name: &str) -> Option<String> {
    Some(response.headers().get(name)?.to_str().ok()?.to_owned())
}

/// A URL's scheme, host and port: all that comes before its path.
fn origin(url: &str) -> &str {
    url.match_indices('/')
        .nth(2)
        .map_or(url, |(at, _)| &url[..at])
}
