//! A temporary folder with a very small model and some data, and the command run inside it.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use milane_llm::weights::Dtype;
use milane_llm::{Config, Tokenizer};
use serde_json::Value;
use tempfile::TempDir;

/// A short run from scratch on a token file.
pub const TRAIN: &str = "train --model config.json --data data.bin --seq 8 --batch 2 --threads 1";
pub const VOCAB: usize = 256;
const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}";

pub struct Workshop {
    dir: TempDir,
    /// One token a byte, and fewer than [`VOCAB`].
    pub tokenizer: Tokenizer,
}

impl Workshop {
    /// It holds `config.json`, `data.bin`, `chat.jsonl` and the folder `tokenizer`.
    pub fn new() -> Self {
        let shop = Self {
            dir: TempDir::new().unwrap(),
            tokenizer: Tokenizer::train(&[], VOCAB).unwrap(),
        };
        Config::llama(VOCAB, 32, 48, 2, (4, 2), 256)
            .save(shop.dir.path(), Dtype::F32)
            .unwrap();
        shop.write_tokens("data.bin", (0..400).map(|it| it * 7 % 23));
        let chat = |n: usize| {
            format!(
                r#"{{"prompt": "{n}?", "completion": "{}"}}"#,
                "ab".repeat(n % 5 + 1)
            ) + "\n"
        };
        shop.write("chat.jsonl", (0..40).map(chat).collect::<String>());
        fs::create_dir(shop.path("tokenizer")).unwrap();
        shop.tokenizer.save(&shop.path("tokenizer")).unwrap();
        shop.write("tokenizer/chat_template.jinja", CHATML);
        shop
    }

    /// The same, with a barely trained chat model in `base`.
    pub fn with_base() -> Self {
        let shop = Self::new();
        shop.json(&format!(
            "{TRAIN} --tokenizer tokenizer --steps 2 --sample-tokens 0 --out base"
        ));
        shop
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn write_tokens(&self, name: &str, ids: impl IntoIterator<Item = u16>) {
        self.write(
            name,
            ids.into_iter()
                .flat_map(u16::to_le_bytes)
                .collect::<Vec<_>>(),
        );
    }

    pub fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut json = serde_json::from_slice(&self.read(name)).unwrap();
        edit(&mut json);
        self.write(name, json.to_string());
    }

    /// Copies the files of a folder, which may lie outside.
    pub fn copy(&self, from: &str, to: &str) {
        fs::create_dir_all(self.path(to)).unwrap();
        for entry in fs::read_dir(self.path(from))
            .unwrap()
            .map(Result::unwrap)
            .filter(|it| it.path().is_file())
        {
            fs::copy(entry.path(), self.path(to).join(entry.file_name())).unwrap();
        }
    }

    /// The command with these arguments, which spaces separate. It never reaches the Hub.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.program(env!("CARGO_BIN_EXE_milane"));
        command.args(arguments.split_whitespace());
        command
    }

    pub fn program(&self, name: &str) -> Command {
        let mut command = Command::new(name);
        command
            .current_dir(&self.dir)
            .env("HF_HUB_OFFLINE", "1")
            .env("HF_HOME", self.path("hub"));
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    /// Requires success.
    #[track_caller]
    pub fn run(&self, arguments: &str, stdin: &str) -> Output {
        let mut child = self.command(arguments).spawn().unwrap();
        child
            .stdin
            .take()
            .unwrap()
            .write_all(stdin.as_bytes())
            .unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(
            output.status.success(),
            "{arguments}: {}",
            text(&output.stderr)
        );
        output
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_slice(&self.run(&format!("{arguments} --json"), "").stdout).unwrap()
    }

    /// Requires a clean failure whose message has each of `words`.
    #[track_caller]
    pub fn refuses(&self, arguments: &str, words: &[&str]) {
        let output = self.command(arguments).output().unwrap();
        let message = text(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{arguments}: {message}");
        assert!(
            words.iter().all(|it| message.contains(it)),
            "{arguments}: {message}"
        );
    }

    /// A run's events of one kind.
    pub fn events(&self, run: &str, kind: &str) -> Vec<Value> {
        let log = text(&self.read(&format!("{run}/metrics.jsonl")));
        let events = log
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap());
        events.filter(|it| it["event"] == kind).collect()
    }

    /// One number of each of those.
    pub fn series(&self, run: &str, kind: &str, field: &str) -> Vec<f64> {
        self.events(run, kind)
            .iter()
            .map(|it| it[field].as_f64().unwrap())
            .collect()
    }
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8(bytes.to_vec()).unwrap()
}
