//! Small model folders and data files.

use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};

use milane_llm::config::Parameter;
use milane_llm::weights::{self, Dtype, Entry, Stored};
use milane_llm::{Config, Source, Tokenizer};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const PROSE: &str =
    "The cat sat on the mat, and the dog sat on the log.\nThen they ran home.\n\n";
pub const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.strip() }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

pub struct Dir(TempDir);

impl Dir {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn name(&self) -> &str {
        self.path().to_str().unwrap()
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    pub fn edit(&self, name: &str, change: impl FnOnce(&mut Value)) {
        let mut json = serde_json::from_slice(&fs::read(self.join(name)).unwrap()).unwrap();
        change(&mut json);
        self.write(name, json.to_string());
    }

    /// A folder with a small tokenizer that has ChatML's tokens, and this template.
    pub fn with_tokenizer(template: Option<&str>) -> Self {
        let dir = Self::new();
        let tokenizer = Tokenizer::train(&[&PROSE.repeat(2)], 280).unwrap();
        tokenizer.save(dir.path()).unwrap();
        dir.edit("tokenizer.json", |json| {
            for (id, content) in (tokenizer.len()..).zip(["<|im_start|>", "<|im_end|>"]) {
                let mut token = json["added_tokens"][0].clone();
                (token["id"], token["content"]) = (json!(id), json!(content));
                json["added_tokens"].as_array_mut().unwrap().push(token);
            }
        });
        template.map(|it| dir.write("chat_template.jinja", it));
        dir
    }

    /// A model folder with random weights and a chat template.
    pub fn with_model(config: &Config) -> Self {
        let dir = Self::with_tokenizer(Some(CHATML));
        config.save(dir.path(), Dtype::F32).unwrap();
        write_random(
            &dir.join("model.safetensors"),
            &entries(config, &config.parameters()),
        );
        dir
    }

    /// The model of [`small_config`] in two shards.
    pub fn sharded() -> Self {
        let (config, names) = (small_config(), ["1.safetensors", "2.safetensors"]);
        let dir = Self::with_model(&config);
        fs::remove_file(dir.join("model.safetensors")).unwrap();
        let mut map = json!({});
        for (name, part) in names.into_iter().zip(config.parameters().chunks(12)) {
            write_random(&dir.join(name), &entries(&config, part));
            part.iter().for_each(|it| map[it.to_string()] = json!(name));
        }
        dir.write(
            "model.safetensors.index.json",
            json!({"weight_map": map}).to_string(),
        );
        dir
    }

    pub fn tokenizer(&self) -> Tokenizer {
        Tokenizer::open(self.name()).unwrap()
    }

    pub fn source(&self) -> milane_llm::Result<Source> {
        Source::open(self.name(), None)
    }
}

/// Two layers, with four query heads on two key/value heads.
pub fn small_config() -> Config {
    Config::llama(288, 32, 64, 2, (4, 2), 64)
}

fn entries(config: &Config, parameters: &[Parameter]) -> Vec<Entry> {
    let entry = |it: &Parameter| Entry {
        name: it.to_string(),
        dtype: Dtype::F32,
        shape: it.shape(config),
    };
    parameters.iter().map(entry).collect()
}

/// Each tensor's values follow from its name.
pub fn write_random(path: &Path, entries: &[Entry]) {
    let tensor = |index: usize| {
        let Entry { name, shape, .. } = &entries[index];
        let seed = name.bytes().fold(0u64, |seed, byte| {
            seed.wrapping_mul(31).wrapping_add(byte.into())
        });
        let mut rng = fastrand::Rng::with_seed(seed);
        let values = (0..shape.iter().product()).map(|_: usize| rng.f32() - 0.5);
        Ok(Stored::from_f32(shape.clone(), values.collect()))
    };
    weights::write(path, entries, &[], tensor).unwrap();
}

/// The same text as editors on Windows save it.
pub fn as_people_save(text: &str) -> Vec<Vec<u8>> {
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    vec![
        marked[3..].into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        marked.into(),
    ]
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: milane_llm::Result<T>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(
        words.iter().all(|it| message.contains(it)),
        "{message:?} lacks one of {words:?}"
    );
}
