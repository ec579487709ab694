//! Gives the next token's logits, and keeps the keys and values of the tokens so far.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use milane::{Array, Builder, Context, Graph, Role, Type};

use crate::chat::shared_length;
use crate::error::Result;
use crate::hardware;
use crate::model::{
    Blocks, Call, Model, Program, Rotary, Slot, Staging, Tensors, Values, Window, in_layer,
    layer_port, master_name, port,
};

/// The most tokens of a prompt in one dispatch.
const CHUNK: usize = 256;
/// The cache starts with this many slots, and doubles.
const FIRST_SLOTS: usize = 256;
/// The row of the stream that the head reads.
const LAST: &str = "last";
const LOGITS: &str = "logits";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Block {
    Embedding,
    /// A layer, named by its prototype.
    Layer(usize),
    Head,
}

pub(super) struct Decoder {
    model: Model,
    staging: Staging,
    tensors: Tensors,
    rotary: Rotary,
    /// By the tokens in a dispatch, for the cache's present size.
    programs: HashMap<(Block, usize), Program>,
    /// The window that `calls` are bound for.
    window: Option<Window>,
    /// The embedding, the layers and the head.
    calls: Vec<Call>,
    /// The tokens whose keys and values are in the cache.
    cached: Vec<u32>,
    slots: usize,
    logits: Vec<f32>,
}

impl Decoder {
    pub fn new(context: &Context, values: &Values, staging: Staging) -> Result<Self> {
        let (model, mut tensors) = (values.model.clone(), Tensors::new(context));
        staging.load(values, &mut tensors)?;
        let (rotary, logits) = (Rotary::new(&model.config), vec![0.0; model.config.vocab]);
        Ok(Self {
            model,
            staging,
            tensors,
            rotary,
            programs: HashMap::new(),
            window: None,
            calls: Vec::new(),
            cached: Vec::new(),
            slots: 0,
            logits,
        })
    }

    /// How many of these tokens need not be computed again. The last always is, for its logits.
    pub fn reusable(&self, ids: &[u32]) -> usize {
        let earlier = &ids[..ids.len().saturating_sub(1)];
        if earlier == self.cached {
            earlier.len()
        } else {
            shared_length(earlier, &self.cached)
        }
    }

    /// The logits of the token after `ids`, which must not be empty.
    pub fn logits(&mut self, ids: &[u32]) -> Result<&mut [f32]> {
        self.cached.truncate(self.reusable(ids));
        let new = &ids[self.cached.len()..];
        self.reserve(
            self.cached.len()
                + new
                    .chunks(CHUNK)
                    .map(|it| self.padded(it.len()))
                    .sum::<usize>(),
        )?;
        for chunk in new.chunks(CHUNK) {
            self.advance(chunk)?;
        }
        self.calls[self.calls.len() - 1].run()?;
        self.tensors.get(LOGITS).read_into(&mut self.logits)?;
        Ok(&mut self.logits)
    }

    /// The length of the dispatch that takes `tokens`. Later tokens overwrite what padding caches.
    fn padded(&self, tokens: usize) -> usize {
        match tokens {
            _ if !hardware::wants_few_shapes(self.tensors.context()) => tokens,
            1 => 1,
            ..=64 => 64,
            _ => CHUNK,
        }
    }

    /// Runs the embedding and the layers on more tokens.
    fn advance(&mut self, chunk: &[u32]) -> Result<()> {
        let seq = self.padded(chunk.len());
        self.bind(Window {
            lines: 1,
            seq,
            packed: false,
            cache: Some(self.slots),
        })?;
        let tokens: Vec<i32> = (0..seq)
            .map(|at| chunk.get(at).map_or(0, |&id| id as i32))
            .collect();
        let positions: Vec<i32> = (self.cached.len() as i32..).take(seq).collect();
        self.tensors.write(port::TOKENS, &tokens)?;
        self.tensors.write(port::POSITIONS, &positions)?;
        self.rotary.write(&positions, &self.tensors)?;
        if seq > 1 {
            self.tensors.write(LAST, &[chunk.len() as i32 - 1])?;
        }
        self.calls[..self.calls.len() - 1]
            .iter()
            .try_for_each(Call::run)?;
        self.cached.extend(chunk);
        Ok(())
    }

    /// Grows the cache to hold `tokens`.
    fn reserve(&mut self, tokens: usize) -> Result<()> {
        if tokens <= self.slots {
            return Ok(());
        }
        let config = &self.model.config;
        let shape = [
            1,
            tokens.next_power_of_two().max(FIRST_SLOTS),
            config.kv_heads,
            config.head_dim,
        ];
        let elements: usize = shape.iter().product();
        crate::memory::require(
            (2 * config.layers * 4) as u64 * elements as u64,
            "use a shorter prompt, or a lower --max-tokens",
        )?;
        self.programs.clear();
        self.calls.clear();
        self.window = None;
        // An error part-way leaves nothing that is taken for cached.
        let cached = std::mem::take(&mut self.cached);
        if !cached.is_empty() {
            for name in
                (0..config.layers).flat_map(|layer| port::CACHE.map(|it| layer_port(layer, it)))
            {
                let mut values = self.tensors.read(&name)?;
                values.resize(elements, 0.0);
                self.tensors
                    .add_variable(&name, &Array::new(&shape, values)?, Role::Cache)?;
            }
        }
        (self.cached, self.slots) = (cached, shape[1]);
        Ok(())
    }

    fn bind(&mut self, window: Window) -> Result<()> {
        if self.window == Some(window) {
            return Ok(());
        }
        self.window = None;
        self.calls.clear();
        let layers = self
            .model
            .prototypes()
            .into_iter()
            .map(Block::Layer)
            .zip(0..);
        for (block, at) in [(Block::Embedding, 0)]
            .into_iter()
            .chain(layers)
            .chain([(Block::Head, self.model.config.layers)])
        {
            let program = match self.programs.entry((block, window.seq)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(self.tensors.compile(&graph(
                    &self.model,
                    self.staging,
                    window,
                    block,
                )?)?),
            };
            // Two tensors in turn carry the stream.
            let stream = |at: usize| format!("stream.{}", at % 2);
            self.calls
                .push(self.tensors.bind(program, |name| match (name, block) {
                    (port::X, _) | (port::Y, Block::Embedding) => stream(at),
                    (port::Y, _) => stream(at + 1),
                    (_, Block::Embedding) if name == Slot::EMBEDDING.name() => master_name(name),
                    _ => in_layer(name, at),
                })?);
        }
        self.window = Some(window);
        Ok(())
    }
}

fn graph(model: &Model, staging: Staging, window: Window, block: Block) -> milane::Result<Graph> {
    let builder = Builder::new();
    let blocks = Blocks::new(&builder, model, staging, window);
    let y = match block {
        Block::Embedding => blocks.embedding()?,
        Block::Layer(layer) => {
            let blocks = blocks.starting_at(layer);
            blocks.layer(layer, blocks.stream()?)?
        }
        Block::Head => {
            let mut x = blocks.stream()?;
            if window.seq > 1 {
                x = x.gather(builder.input(LAST, Type::i32([1]))?, 0)?;
            }
            let (hidden, classifier) = blocks.head(x)?;
            return builder.build([(LOGITS, hidden.matmul_transposed(classifier)?)]);
        }
    };
    builder.build_as([(port::Y, y, Role::Activation)])
}
