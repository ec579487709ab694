//! Runs a model on one device, a chunk of tokens at a time.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use milane::{Array, Context, Role, Type};

use super::graphs::{Block, Graphs, LAST, LOGITS};
use crate::config::Config;
use crate::error::Result;
use crate::model::{
    Call, Frozen, Model, Program, Rotary, Slot, Staging, Tensors, Values, Window, in_layer,
    layer_port, master_name, port,
};
use crate::source::Source;
use crate::{hardware, memory};

/// The most tokens of a prompt in one dispatch.
const CHUNK: usize = 256;
/// The lengths of a joined model's programs. Each holds its own copy of the weights.
const BUCKETS: [usize; 3] = [1, 32, 128];

pub(crate) struct Runner {
    model: Model,
    staging: Staging,
    /// If it has this, the whole model is one graph. Otherwise each layer is a dispatch.
    frozen: Option<Frozen>,
    tensors: Tensors,
    rotary: Rotary,
    /// By the tokens in a dispatch, for the cache's present size.
    programs: HashMap<(Block, usize), Program>,
    /// The window that the calls are bound for.
    window: Option<Window>,
    body: Vec<Call>,
    /// Only a prompt's last chunk needs it.
    head: Option<Call>,
}

impl Runner {
    /// Loads the weights: as constants where a dispatch is costly, and otherwise as tensors.
    /// Constants are quantized if there is a `sample` to calibrate on.
    pub fn new(
        context: &Context,
        values: &Values,
        staging: Staging,
        sample: Option<&[u32]>,
    ) -> Result<Self> {
        let mut tensors = Tensors::new(context);
        if !hardware::wants_few_shapes(context) {
            staging.load(values, &mut tensors)?;
            return Ok(Self::over(values.model, staging, tensors));
        }
        staging.load_table(values, &mut tensors)?;
        Ok(Self {
            frozen: Some(Frozen::new(context, values, staging, sample)?),
            ..Self::over(values.model, staging, tensors)
        })
    }

    /// Runs on weights that are already on the device.
    pub fn over(model: &Model, staging: Staging, tensors: Tensors) -> Self {
        Self {
            model: model.clone(),
            staging,
            frozen: None,
            tensors,
            rotary: Rotary::new(&model.config),
            programs: HashMap::new(),
            window: None,
            body: Vec::new(),
            head: None,
        }
    }

    /// The same joined model on another device.
    pub fn beside(&self, context: &Context, source: &Source) -> Result<Self> {
        let mut tensors = Tensors::new(context);
        self.staging
            .load_table(&Values::new(&self.model, source), &mut tensors)?;
        Ok(Self {
            frozen: self.frozen.clone(),
            ..Self::over(&self.model, self.staging, tensors)
        })
    }

    pub fn config(&self) -> &Config {
        &self.model.config
    }

    pub fn context(&self) -> &Context {
        self.tensors.context()
    }

    fn is_joined(&self) -> bool {
        self.frozen.is_some()
    }

    /// The most tokens that it reads at once.
    pub fn chunk(&self) -> usize {
        if self.is_joined() {
            BUCKETS[BUCKETS.len() - 1]
        } else {
            CHUNK
        }
    }

    /// The slots that the cache starts with.
    pub fn first_slots(&self) -> usize {
        if self.is_joined() { 256 } else { 512 }
    }

    /// Makes the first cache on the CPU. With time to `spare`, it also runs one token, which brings
    /// mapped weights into memory.
    pub fn warm_up(&mut self, spare: bool) -> Result<()> {
        if self.is_joined() {
            return Ok(());
        }
        let slots = self.first_slots();
        self.make_cache(slots, false)?;
        self.bind(Window {
            lines: 1,
            seq: 1,
            packed: false,
            cache: Some(slots),
        })?;
        self.body
            .iter()
            .chain(&self.head)
            .filter(|_| spare)
            .try_for_each(Call::run)
    }

    /// The factor by which the cache grows. Each size is compiled anew.
    pub fn growth(&self) -> usize {
        if self.is_joined() { 4 } else { 2 }
    }

    /// The slots that reading `tokens` writes to. Later tokens overwrite what padding leaves there.
    pub fn slots_for(&self, tokens: usize) -> usize {
        match tokens {
            2.. if self.is_joined() => tokens.next_multiple_of(self.chunk()),
            _ => tokens,
        }
    }

    /// The length of the dispatch that takes `tokens`: one that is compiled already, if any will do.
    fn padded(&self, tokens: usize) -> usize {
        let mut fitting = BUCKETS.into_iter().filter(|&it| it >= tokens);
        let compiled = fitting
            .clone()
            .find(|&it| self.programs.contains_key(&(Block::Whole, it)));
        match tokens {
            2.. if self.is_joined() => compiled.or(fitting.next()).unwrap_or(tokens),
            _ => tokens,
        }
    }

    /// Runs the model on tokens from position `start`, and caches their keys and values.
    pub fn read(&mut self, chunk: &[u32], start: usize, slots: usize) -> Result<()> {
        let seq = self.padded(chunk.len());
        self.bind(Window {
            lines: 1,
            seq,
            packed: false,
            cache: Some(slots),
        })?;
        let tokens: Vec<i32> = (0..seq)
            .map(|at| chunk.get(at).map_or(0, |&id| id as i32))
            .collect();
        let positions: Vec<i32> = (start as i32..).take(seq).collect();
        self.tensors.write(port::TOKENS, &tokens)?;
        self.tensors.write(port::POSITIONS, &positions)?;
        self.rotary.write(&positions, &self.tensors)?;
        if seq > 1 {
            self.tensors.write(LAST, &[chunk.len() as i32 - 1])?;
        }
        self.body.iter().try_for_each(Call::run)
    }

    /// The logits of the token after those just read.
    pub fn logits(&self, logits: &mut [f32]) -> Result<()> {
        self.head.iter().try_for_each(Call::run)?;
        Ok(self.tensors.get(LOGITS).read_into(logits)?)
    }

    /// Makes a cache of `slots`, with the rows of the present one if it `keeps` them.
    pub fn make_cache(&mut self, slots: usize, keeps: bool) -> Result<()> {
        let config = self.config();
        let shape = [1, slots, config.kv_heads, config.head_dim];
        let (layers, elements) = (config.layers, shape.iter().product::<usize>());
        memory::require(
            (2 * layers * 4) as u64 * elements as u64,
            "use a shorter prompt, or a lower --max-tokens",
        )?;
        self.programs.clear();
        self.unbind();
        for name in cache_names(layers).filter(|_| keeps) {
            let mut values = self.tensors.read(&name)?;
            values.resize(elements, 0.0);
            self.tensors
                .add_variable(&name, &Array::new(&shape, values)?, Role::Cache)?;
        }
        Ok(())
    }

    /// Makes the cache of `owner`, which has `slots`, this runner's too, with no copy.
    pub fn share_cache(&mut self, owner: &mut Self, slots: usize) -> Result<()> {
        self.programs.clear();
        self.unbind();
        let config = &self.model.config;
        let ty = Type::f32([1, slots, config.kv_heads, config.head_dim]);
        for name in cache_names(config.layers) {
            self.tensors
                .add_shared(&name, &owner.tensors.fit(name.clone(), &ty, Role::Cache)?)?;
        }
        Ok(())
    }

    fn unbind(&mut self) {
        (self.window, self.body, self.head) = (None, Vec::new(), None);
    }

    fn bind(&mut self, window: Window) -> Result<()> {
        if self.window == Some(window) {
            return Ok(());
        }
        self.unbind();
        if self.is_joined() {
            // A longer chunk's program serves shorter ones too, and saves their copy of the weights.
            self.programs
                .retain(|&(_, seq), _| seq == 1 || seq >= window.seq);
            self.body = vec![self.call(Block::Whole, 0, window)?];
        } else {
            let last = self.config().layers - 1;
            let block = |(prototype, at)| match at == last {
                true => (Block::LastLayer(prototype), at),
                false => (Block::Layer(prototype), at),
            };
            let layers = self.model.prototypes().into_iter().zip(0..).map(block);
            let blocks = [(Block::Embedding, 0)].into_iter().chain(layers);
            self.body = blocks
                .map(|(block, at)| self.call(block, at, window))
                .collect::<Result<_>>()?;
            self.head = Some(self.call(Block::Head, last + 1, Window { seq: 1, ..window })?);
        }
        self.window = Some(window);
        Ok(())
    }

    /// The dispatch of a block that has `at` layers before it.
    fn call(&mut self, block: Block, at: usize, window: Window) -> Result<Call> {
        let program = match self.programs.entry((block, window.seq)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let graphs = Graphs {
                    model: &self.model,
                    staging: self.staging,
                    constants: self.frozen.as_ref().map(|it| &it.constants),
                    window,
                };
                let graph = self
                    .frozen
                    .iter()
                    .try_fold(graphs.build(block)?, |graph, it| it.finish(graph))?;
                new.insert(self.tensors.compile(&graph)?)
            }
        };
        // Two tensors in turn carry the stream.
        let stream = |at: usize| format!("stream.{}", at % 2);
        self.tensors.bind(program, |name| match (name, block) {
            (port::Y, Block::LastLayer(_)) | (port::X, Block::Head) => "stream.last".to_owned(),
            (port::X, _) | (port::Y, Block::Embedding) => stream(at),
            (port::Y, _) => stream(at + 1),
            (_, Block::Embedding | Block::Whole) if name == Slot::EMBEDDING.name() => {
                master_name(name)
            }
            _ => in_layer(name, at),
        })
    }
}

fn cache_names(layers: usize) -> impl Iterator<Item = String> {
    (0..layers).flat_map(|layer| port::CACHE.map(|it| layer_port(layer, it)))
}
