//! Text to tokens and back: Hugging Face's `tokenizer.json`, llama2.c's `tokenizer.bin`, or a
//! tokenizer learned from the data.

mod byte_level;
mod decoder;
mod limits;
pub(crate) mod llama2c;
mod pieces;
mod train;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};
use tokenizers::{DecodeOptions, EncodeOptions};

pub use decoder::Decoder;

use crate::chat::ChatTemplate;
use crate::error::{Error, Result};
use crate::files;
use crate::folder::Folder;
use crate::hub::Wanted;
use crate::location::Location;
use crate::text::TextReader;

const FILE: &str = "tokenizer.json";
const CONFIG: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const MAX_FILE_BYTES: u64 = 256 << 20;

/// A tokenizer with its special tokens and its chat template. Cloning shares it.
#[derive(Clone)]
pub struct Tokenizer(Arc<Parts>);

struct Parts {
    engine: tokenizers::Tokenizer,
    /// `tokenizer.json` as it was read, so that saving changes nothing.
    json: String,
    /// `tokenizer_config.json`, always an object.
    config: Value,
    template: Option<String>,
    special: BTreeMap<u32, String>,
    len: usize,
}

impl Tokenizer {
    /// The files of a model folder that make up its tokenizer.
    pub(crate) const FILES: [&str; 4] = [FILE, CONFIG, SPECIAL_TOKENS, TEMPLATE];

    /// Opens a `tokenizer.json`, a llama2.c `tokenizer.bin`, a model folder or a Hub id.
    pub fn open(name: &str) -> Result<Self> {
        match Location::resolve(name, Wanted::Tokenizer)? {
            Location::File(path) => Self::from_file(&path),
            Location::Folder { folder, .. } => Self::from_folder(&folder)?
                .ok_or_else(|| Error::file(folder.path(), format!("has no {FILE}"))),
        }
    }

    fn from_file(path: &Path) -> Result<Self> {
        match path.extension().and_then(|it| it.to_str()) {
            Some("bin") => llama2c::read(path),
            Some("model") => Err(Error::file(
                path,
                "SentencePiece's own format is not read; pass the tokenizer.json or tokenizer.bin made from it",
            )),
            _ => Self::from_json_file(path, &Folder::around(path)?),
        }
    }

    pub(crate) fn from_folder(folder: &Folder) -> Result<Option<Self>> {
        folder
            .find(FILE)?
            .map(|it| Self::from_json_file(&it, folder))
            .transpose()
    }

    /// The tokenizer that lies beside a llama2.c or maderix/ANE checkpoint.
    pub(crate) fn beside_checkpoint(checkpoint: &Path) -> Result<Option<Self>> {
        let (folder, own) = (
            Folder::around(checkpoint)?,
            llama2c::path_beside(checkpoint),
        );
        let own = folder.find(&own.file_name().unwrap_or_default().to_string_lossy())?;
        let found = if own.is_some() {
            own
        } else {
            folder.find("tokenizer.bin")?
        };
        found.map(|it| llama2c::read(&it)).transpose()
    }

    fn from_json_file(path: &Path, folder: &Folder) -> Result<Self> {
        let mut config = serde_json::Map::new();
        for name in [SPECIAL_TOKENS, CONFIG] {
            if let Some(path) = folder.find(name)? {
                config.extend(files::read_json::<serde_json::Map<_, _>>(&path)?);
            }
        }
        // Without a class transformers picks one by the model's type, which ignores the file's rules.
        config
            .entry("tokenizer_class")
            .or_insert("PreTrainedTokenizerFast".into());
        let inline = config.shift_remove("chat_template");
        let template = match folder.find(TEMPLATE)? {
            Some(path) => Some(TextReader::read_all(&path, ChatTemplate::MAX_BYTES as u64)?),
            None => inline.as_ref().and_then(default_template),
        };
        let json = TextReader::read_all(path, MAX_FILE_BYTES)?;
        limits::check(&json)
            .and_then(|()| Self::build(json, config.into(), template))
            .map_err(|e| Error::file(path, e))
    }

    fn build(json: String, config: Value, template: Option<String>) -> Result<Self> {
        let engine = tokenizers::from_str(&json).map_err(Error::invalid)?;
        let added = engine.get_added_vocabulary().get_added_tokens_decoder();
        let added: Vec<_> = added.collect();
        let last_added = added.iter().map(|it| it.0 as usize + 1).max();
        let len = last_added.unwrap_or(0).max(engine.get_vocab_size(true));
        let special = added.into_iter().filter(|it| it.1.special);
        let special = special.map(|(id, token)| (id, token.content)).collect();
        Ok(Self(Arc::new(Parts {
            engine,
            json,
            config,
            template,
            special,
            len,
        })))
    }

    /// Writes the files that transformers' `AutoTokenizer` loads into a folder.
    pub fn save(&self, dir: &Path) -> Result<()> {
        self.save_with_template(dir, self.template_source())
    }

    pub(crate) fn save_with_template(&self, dir: &Path, template: Option<&str>) -> Result<()> {
        files::write_bytes(&dir.join(FILE), &self.0.json)?;
        let mut config = self.0.config.clone();
        if let Some(template) = template {
            files::write_bytes(&dir.join(TEMPLATE), template)?;
            config["chat_template"] = template.into();
        }
        files::write_json(&dir.join(CONFIG), &config)
    }

    /// One more than the highest id.
    #[expect(clippy::len_without_is_empty, reason = "a tokenizer has tokens")]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// The token that begins a text, whether or not [`Tokenizer::encode_prompt`] adds it.
    pub fn bos(&self) -> Option<u32> {
        self.named_id("bos_token").or(self.prefix().next())
    }

    /// The token that ends a text.
    pub fn eos(&self) -> Option<u32> {
        let usual = || {
            ["<|endoftext|>", "<|end_of_text|>", "</s>"]
                .into_iter()
                .find_map(|it| self.id(it))
        };
        self.named_id("eos_token").or_else(usual)
    }

    /// The id of a token, spelled as in `tokenizer.json`.
    pub fn id(&self, token: &str) -> Option<u32> {
        self.0.engine.token_to_id(token)
    }

    /// The spelling of a token in `tokenizer.json`.
    pub fn token(&self, id: u32) -> Option<String> {
        self.0.engine.id_to_token(id)
    }

    /// The tokens with a role, such as `("eos_token", "</s>")`.
    pub(crate) fn named_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        let settings = self.0.config.as_object().into_iter().flatten();
        settings
            .filter(|it| it.0.ends_with("_token"))
            .filter_map(|(role, token)| {
                Some((role.as_str(), token.as_str().or(token["content"].as_str())?))
            })
    }

    pub(crate) fn named_id(&self, role: &str) -> Option<u32> {
        self.id(self.named_tokens().find(|it| it.0 == role)?.1)
    }

    pub(crate) fn special_tokens(&self) -> impl Iterator<Item = (u32, &str)> {
        self.0
            .special
            .iter()
            .map(|(&id, token)| (id, token.as_str()))
    }

    pub(crate) fn is_special(&self, id: u32) -> bool {
        self.0.special.contains_key(&id)
    }

    /// The tokens that the tokenizer puts before every text.
    pub(crate) fn prefix(&self) -> impl Iterator<Item = u32> {
        let template = self.0.engine.get_post_processor().single();
        template.prefix.iter().map(|it| it.0.id())
    }

    pub(crate) fn json(&self) -> &str {
        &self.0.json
    }

    /// The model's chat template, compiled, if it has one.
    pub fn chat_template(&self) -> Result<Option<ChatTemplate>> {
        self.template_source()
            .map(|it| ChatTemplate::new(it, self))
            .transpose()
    }

    pub(crate) fn template_source(&self) -> Option<&str> {
        self.0.template.as_deref()
    }

    /// The tokens of a text, with nothing added. Special tokens in it are recognized.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let options = EncodeOptions::no_specials()
            .without_truncation()
            .without_padding();
        let mut tokens = Vec::with_capacity(text.len() / 3);
        let encoded = self.0.engine.encode_into(text, &options, &mut tokens);
        encoded.map_err(Error::invalid)?;
        Ok(tokens.into_iter().map(|it| it.id()).collect())
    }

    /// The tokens of a text that stands alone: after the beginning token, if this tokenizer adds one.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.encode(text)?;
        let prefix: Vec<u32> = self.prefix().collect();
        if !ids.starts_with(&prefix) {
            ids.splice(..0, prefix);
        }
        Ok(ids)
    }

    /// The text of these tokens. Special and unknown tokens give nothing, and bytes that are not
    /// UTF-8 give U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> String {
        let mut decoder = self.decoder(&[]);
        let text: String = ids.iter().map(|&id| decoder.push(id)).collect();
        text + &decoder.finish()
    }

    /// A decoder for the tokens that follow `prompt`.
    pub fn decoder(&self, prompt: &[u32]) -> Decoder {
        Decoder::new(self.clone(), prompt)
    }

    /// The bytes that a token stands for, at the start of a text or after another token.
    pub(crate) fn token_bytes(&self, id: u32, at_start: bool) -> Vec<u8> {
        let decode = |ids: &[u32]| {
            self.0
                .engine
                .decode(ids, &DecodeOptions::keep_specials())
                .unwrap_or_default()
        };
        let alone = decode(&[id]);
        if alone.contains(char::REPLACEMENT_CHARACTER)
            && let Some(token) = self.token(id)
            && let Some(bytes) = fallback_byte(&token)
                .map(|it| vec![it])
                .or_else(|| byte_level::unspell(&token))
        {
            return bytes;
        }
        if at_start {
            return alone.into_bytes();
        }
        let twice = decode(&[id, id]);
        twice.strip_prefix(&alone).unwrap_or(&alone).into()
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tokenizer with {} tokens", self.len())
    }
}

/// The byte that SentencePiece spells `<0xNN>`.
pub(crate) fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(digits, 16)
        .ok()
        .filter(|_| digits.len() == 2)
}

/// `chat_template` is a string, or a list of named templates.
fn default_template(value: &Value) -> Option<String> {
    let template = match value.as_array() {
        Some(named) => &named.iter().find(|it| it["name"] == "default")?["template"],
        None => value,
    };
    template.as_str().map(str::to_owned)
}

/// The `added_tokens` of a tokenizer whose first ids are these special tokens.
fn special_tokens_json(tokens: &[&str]) -> Value {
    let entry = |(id, content)| {
        json!({
            "id": id,
            "content": content,
            "single_word": false,
            "lstrip": false,
            "rstrip": false,
            "normalized": false,
            "special": true,
        })
    };
    tokens.iter().enumerate().map(entry).collect()
}
