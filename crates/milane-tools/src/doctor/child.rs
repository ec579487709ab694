//! Asks questions of a child process, since a probe can crash or hang whatever runs it.
//!
//! Each question is a line of JSON on the child's standard input. Each answer is a marked line on
//! its standard output, where Apple's frameworks also print.

use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{fs::File, thread};

use serde::{Serialize, de::DeserializeOwned};

const MARK: &str = "milane-doctor-answer:";
/// How much of a dead child's standard error goes into the report.
const LAST_WORDS: u64 = 600;

/// Starts a child when one is needed, and another after each that dies.
pub(super) struct Examiner {
    command: Command,
    patience: Duration,
    running: Option<Running>,
}

struct Running {
    child: Child,
    answers: Receiver<String>,
    stderr: File,
}

impl Examiner {
    /// `patience` is how long one answer may take.
    pub fn new(command: Command, patience: Duration) -> Self {
        Self {
            command,
            patience,
            running: None,
        }
    }

    /// The child's answer, or what became of the child.
    pub fn ask<T: DeserializeOwned>(&mut self, question: &impl Serialize) -> Result<T, String> {
        let mut running = match self.running.take() {
            Some(running) => running,
            None => Running::start(&mut self.command)
                .map_err(|error| format!("cannot start a child process: {error}"))?,
        };
        // A child that has died is noticed below, where its status is known.
        running.send(question).ok();
        let answer = match running.answers.recv_timeout(self.patience) {
            Ok(answer) => answer,
            Err(RecvTimeoutError::Timeout) => {
                return Err(format!("it gave no answer within {:?}", self.patience));
            }
            Err(RecvTimeoutError::Disconnected) => {
                return Err(running.obituary().unwrap_or_else(|error| error.to_string()));
            }
        };
        self.running = Some(running);
        serde_json::from_str::<Result<T, String>>(&answer)
            .map_err(|error| format!("its answer is unreadable: {error}"))?
    }

    /// Lets the child end by itself, so that it unloads its programs and deletes its files.
    pub fn dismiss(&mut self) {
        if let Some(mut running) = self.running.take() {
            drop(running.child.stdin.take());
            running.answers.recv_timeout(self.patience).ok();
        }
    }
}

impl Running {
    fn start(command: &mut Command) -> io::Result<Self> {
        let stderr = tempfile::tempfile()?;
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(stderr.try_clone()?)
            .spawn()?;
        let stdout = BufReader::new(child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
        let (sender, answers) = mpsc::channel();
        thread::spawn(move || {
            let lines = stdout.split(b'\n').map_while(Result::ok);
            let mut marked = lines.filter_map(|line| {
                Some(
                    String::from_utf8_lossy(&line)
                        .split_once(MARK)?
                        .1
                        .to_owned(),
                )
            });
            marked.try_for_each(|answer| sender.send(answer))
        });
        Ok(Self {
            child,
            answers,
            stderr,
        })
    }

    fn send(&mut self, question: &impl Serialize) -> io::Result<()> {
        let stdin = self.child.stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        writeln!(stdin, "{}", serde_json::to_string(question)?)
    }

    fn obituary(&mut self) -> io::Result<String> {
        let (status, mut words) = (self.child.wait()?, Vec::new());
        self.stderr.seek(io::SeekFrom::Start(
            self.stderr.metadata()?.len().saturating_sub(LAST_WORDS),
        ))?;
        self.stderr.read_to_end(&mut words)?;
        let words: Vec<_> = String::from_utf8_lossy(&words)
            .split_whitespace()
            .map(String::from)
            .collect();
        Ok(format!("the process ended ({status}) {}", words.join(" "))
            .trim_end()
            .into())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Both fail only for a child that is already gone.
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

/// The child's side: answers each question until its input ends.
pub(super) fn serve<Q: DeserializeOwned>(
    mut answer: impl FnMut(Q) -> Result<serde_json::Value, String>,
) -> io::Result<()> {
    for line in io::stdin().lines() {
        let reply = serde_json::to_string(&answer(serde_json::from_str(&line?)?))?;
        writeln!(io::stdout(), "{MARK}{reply}")?;
    }
    Ok(())
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_child_that_crashes_or_hangs_costs_one_answer() {
        let script = format!(
            r#"while read q; do case $q in
                *crash*) echo 'uncaught exception' >&2; kill -KILL $$ ;;
                *hang*) read never ;;
                *) printf 'noise\nmore noise{MARK}{{"Ok": %s}}\n' "$q" ;;
            esac; done"#
        );
        let mut command = Command::new("sh");
        command.args(["-c", &script]);
        let mut examiner = Examiner::new(command, Duration::from_secs(60));
        assert_eq!(examiner.ask(&1), Ok(1));
        let death = examiner.ask::<u8>(&"crash").unwrap_err();
        assert!(
            death.contains("SIGKILL") && death.ends_with("uncaught exception"),
            "{death}"
        );
        assert_eq!(examiner.ask(&2), Ok(2));
        examiner.patience = Duration::from_millis(20);
        assert!(
            examiner
                .ask::<u8>(&"hang")
                .unwrap_err()
                .contains("no answer")
        );
        examiner.patience = Duration::from_secs(60);
        assert_eq!(examiner.ask(&3), Ok(3));
    }
}
