//! A Hub on the loopback interface, with a second server as its store of large files.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::files::hex;

#[derive(Clone, Debug)]
pub(super) struct Request {
    pub to_store: bool,
    pub method: String,
    pub path: String,
    pub token: Option<String>,
    pub start: Option<usize>,
}

#[derive(Default)]
pub(super) struct State {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    pub requests: Vec<Request>,
    /// Answers that the Hub gives before it gives right ones: a status and a header's line.
    pub refusals: Vec<(u16, &'static str)>,
    /// After how many bytes each of the store's next downloads breaks off, last first.
    pub breaks: Vec<usize>,
    pub ignores_ranges: bool,
    pub corrupts: bool,
    store: String,
}

pub(super) struct Hub {
    pub address: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn start() -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let [address, store] = [false, true].map(|to_store| {
            let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), state.clone());
            let address = format!("http://{}", listener.local_addr().unwrap());
            thread::spawn(move || {
                for mut stream in listener.incoming().flatten() {
                    let request = read_request(&stream, to_store);
                    let response = state.lock().unwrap().answer(request);
                    let _ = stream.write_all(&response);
                }
            });
            address
        });
        state.lock().unwrap().store = store;
        Self { address, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn read_request(stream: &TcpStream, to_store: bool) -> Request {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let lines: Vec<String> = lines.take_while(|it| !it.is_empty()).collect();
    let after = |prefix| lines.iter().find_map(|it| it.strip_prefix(prefix));
    let mut words = lines[0].split(' ').map(str::to_owned);
    Request {
        to_store,
        method: words.next().unwrap(),
        path: words.next().unwrap(),
        token: after("authorization: Bearer ").map(str::to_owned),
        start: after("range: bytes=").map(|it| it.trim_end_matches('-').parse().unwrap()),
    }
}

impl State {
    fn answer(&mut self, request: Request) -> Vec<u8> {
        self.requests.push(request.clone());
        if !request.to_store
            && let Some((status, header)) = self.refusals.pop()
        {
            return head(status, &[header.into()], 0);
        }
        let name = request.path.rsplit('/').next().unwrap();
        let commit = format!("x-repo-commit: {}", self.commit);
        let Some(mut content) = self.files.get(name).cloned() else {
            return head(404, &[commit, "x-error-code: EntryNotFound".into()], 0);
        };
        if request.to_store {
            content[0] ^= u8::from(self.corrupts);
            let start = request.start.filter(|_| !self.ignores_ranges);
            let mut rest = content.split_off(start.unwrap_or(0));
            let head = head(start.map_or(200, |_| 206), &[], rest.len());
            rest.truncate(self.breaks.pop().unwrap_or(usize::MAX));
            return [head, rest].concat();
        }
        if name.ends_with(".safetensors") {
            let location = format!("location: {}/{name}", self.store);
            let hash = format!("x-linked-etag: \"{}\"", hex(&Sha256::digest(&content)));
            let size = format!("x-linked-size: {}", content.len());
            return head(302, &[commit, location, hash, size], 0);
        }
        // The Hub sends small files on to a cache of its own.
        if !request.path.starts_with("/api/") {
            return head(
                307,
                &[commit, format!("location: /api/resolve-cache/{name}")],
                0,
            );
        }
        let blob = [format!("blob {}\0", content.len()).as_bytes(), &content].concat();
        let head = head(
            200,
            &[format!("etag: W/\"{}\"", hex(&Sha1::digest(blob)))],
            content.len(),
        );
        if request.method == "HEAD" {
            head
        } else {
            [head, content].concat()
        }
    }
}

fn head(status: u16, headers: &[String], length: usize) -> Vec<u8> {
    let headers = headers.join("\r\n") + if headers.is_empty() { "" } else { "\r\n" };
    format!("HTTP/1.1 {status} \r\n{headers}content-length: {length}\r\nconnection: close\r\n\r\n")
        .into()
}
