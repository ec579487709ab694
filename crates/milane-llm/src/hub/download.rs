//! Downloads one file, going on from an earlier attempt, and checks its hash.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use indicatif::{ProgressBar, ProgressStyle};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::client::{Client, Failure, Head, retry};
use crate::files;

/// Puts the file at `blob`, whole and verified, or leaves what has come in `blob.incomplete`.
pub(super) fn download(
    client: &Client,
    url: &str,
    head: &Head,
    blob: &Path,
    label: Option<&str>,
) -> Result<(), Failure> {
    let partial = blob.with_extension("incomplete");
    let disk = |error: io::Error| Failure::Lasting(format!("{}: {error}", partial.display()));
    let mut file = File::options()
        .create(true)
        .append(true)
        .open(&partial)
        .map_err(disk)?;
    let bar = label.map_or_else(ProgressBar::hidden, |it| progress_bar(it, head.size));
    // Damage may lie in the part from an earlier run, so that part gets a second chance.
    let chances = if file.metadata().map_err(disk)?.len() > 0 {
        2
    } else {
        1
    };
    for _ in 0..chances {
        // Attempts are counted anew each time that the file has grown.
        let mut size = file.metadata().map_err(disk)?.len();
        while size < head.size {
            size = retry(|| {
                let outcome = append_rest(client, url, &mut file, head.size, &bar, &disk);
                match file.metadata().map_err(disk)?.len() {
                    now if now > size && !matches!(outcome, Err(Failure::Lasting(_))) => Ok(now),
                    _ => outcome.and(Err(Failure::Passing("the download ended early".into()))),
                }
            })?;
        }
        if hash(&partial, head).map_err(|e| Failure::Lasting(e.to_string()))? == head.hash {
            return file
                .sync_all()
                .and_then(|()| fs::rename(&partial, blob))
                .map_err(disk);
        }
        file.set_len(0).map_err(disk)?;
    }
    fs::remove_file(&partial).map_err(disk)?;
    Err(Failure::Lasting(
        "the download does not match the Hub's hash, and was deleted; try again".into(),
    ))
}

fn append_rest(
    client: &Client,
    url: &str,
    file: &mut File,
    size: u64,
    bar: &ProgressBar,
    disk: &dyn Fn(io::Error) -> Failure,
) -> Result<(), Failure> {
    let mut start = file.metadata().map_err(disk)?.len();
    let response = client.get(url, start)?;
    if response.status() != 206 {
        start = 0;
        file.set_len(0).map_err(disk)?;
    }
    bar.set_position(start);
    bar.reset_eta();
    let mut body = response.into_body().into_reader().take(size - start);
    let mut buffer = vec![0; 1 << 18];
    loop {
        match body.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(count) => {
                file.write_all(&buffer[..count]).map_err(disk)?;
                bar.inc(count as u64);
            }
            Err(error) => return Err(Failure::Passing(format!("the download broke off: {error}"))),
        }
    }
}

/// The kind of hash that `head` has.
fn hash(path: &Path, head: &Head) -> crate::Result<String> {
    let content = files::map(path)?;
    Ok(if head.hash.len() == 64 {
        files::hex(&Sha256::digest(&content[..]))
    } else {
        let git_header = format!("blob {}\0", content.len());
        files::hex(
            &Sha1::new()
                .chain_update(git_header)
                .chain_update(&content[..])
                .finalize(),
        )
    })
}

fn progress_bar(name: &str, size: u64) -> ProgressBar {
    let template = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    ProgressBar::new(size)
        .with_style(style)
        .with_message(name.to_owned())
}
