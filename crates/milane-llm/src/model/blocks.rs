//! The embedding, the layer and the head. Training and generation both build from these.

use std::cell::RefCell;

use milane::ops::{Attention, AttentionMask};
use milane::{Builder, DataType, Operand, Result, Role, Type, Update};

use super::{Constants, Model, Slot, Staging, layer_port};
use crate::config::{Linear, Norm, Parameter};

/// The ports that are not weights.
pub(crate) mod port {
    /// The residual stream into a block, `[tokens, width]`.
    pub const X: &str = "x";
    /// The residual stream out of a block.
    pub const Y: &str = "y";
    pub const TOKENS: &str = "tokens";
    pub const COS: &str = "cos";
    pub const SIN: &str = "sin";
    pub const SEGMENTS: &str = "segments";
    pub const POSITIONS: &str = "positions";
    /// A layer's cache, `[1, slots, kv_heads, head_dim]` each.
    pub const CACHE: [&str; 2] = ["keys", "values"];
}

/// The tokens of one dispatch, and which others each of them sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Window {
    pub lines: usize,
    pub seq: usize,
    /// Whether a line holds several rows, which must not see each other.
    pub packed: bool,
    /// The slots of the cache that holds earlier tokens, if there is one.
    pub cache: Option<usize>,
}

impl Window {
    pub fn tokens(self) -> usize {
        self.lines * self.seq
    }
}

/// Adds a model's blocks to one graph, and declares each port when a block first asks for it.
pub(crate) struct Blocks<'a, 'b> {
    builder: &'b Builder,
    model: &'a Model,
    staging: Staging,
    window: Window,
    /// The layer that ports count from.
    first: usize,
    constants: Option<&'a Constants>,
    inputs: RefCell<Vec<(String, Operand<'b>)>>,
    trained: RefCell<Vec<(String, Operand<'b>)>>,
}

impl<'a, 'b> Blocks<'a, 'b> {
    pub fn new(builder: &'b Builder, model: &'a Model, staging: Staging, window: Window) -> Self {
        Self {
            builder,
            model,
            staging,
            window,
            first: 0,
            constants: None,
            inputs: RefCell::default(),
            trained: RefCell::default(),
        }
    }

    /// For a graph whose first layer is `first`.
    pub fn starting_at(self, first: usize) -> Self {
        Self { first, ..self }
    }

    /// For a graph that holds its weights, where they are given.
    pub fn with_constants(self, constants: Option<&'a Constants>) -> Self {
        Self { constants, ..self }
    }

    /// The weights asked for so far that training changes, with their ports' names.
    pub fn trained(&self) -> Vec<(String, Operand<'b>)> {
        self.trained.borrow().clone()
    }

    /// The residual stream, as an input.
    pub fn stream(&self) -> Result<Operand<'b>> {
        self.input(
            port::X,
            Type::f32([self.window.tokens(), self.model.config.width]),
            Role::Activation,
        )
    }

    /// The rows of the embedding for the window's tokens. Its port takes the plain table.
    pub fn embedding(&self) -> Result<Operand<'b>> {
        let ty = Type::new(self.staging.table, self.model.shape(Slot::EMBEDDING));
        let table = self.parameter(Slot::EMBEDDING, ty, Role::Plain)?;
        let tokens = self.input(port::TOKENS, Type::i32([self.window.tokens()]), Role::Plain)?;
        let rows = table.gather(tokens, 0)?;
        if rows.dtype() == DataType::F32 {
            Ok(rows)
        } else {
            rows.cast(DataType::F32)
        }
    }

    pub fn layer(&self, layer: usize, x: Operand<'b>) -> Result<Operand<'b>> {
        self.after_attention(layer, self.through_attention(layer, x)?)
    }

    /// The first half of a layer.
    pub fn through_attention(&self, layer: usize, x: Operand<'b>) -> Result<Operand<'b>> {
        self.builder
            .labeled("attention", || x + self.attention(layer, x))
    }

    /// The second half, which takes each token alone, and so any rows of the stream.
    pub fn after_attention(&self, layer: usize, x: Operand<'b>) -> Result<Operand<'b>> {
        self.builder
            .labeled("feed-forward", || x + self.feed_forward(layer, x))
    }

    /// The two factors of the logits: the normalized stream, and the classifier `[vocab, width]`.
    pub fn head(&self, x: Operand<'b>) -> Result<(Operand<'b>, Operand<'b>)> {
        Ok((
            self.norm(Parameter::FinalGain, x)?,
            self.weight(self.model.classifier())?,
        ))
    }

    fn attention(&self, layer: usize, x: Operand<'b>) -> Result<Operand<'b>> {
        let (
            config,
            Window {
                lines,
                seq,
                packed,
                cache,
            },
        ) = (&self.model.config, self.window);
        let x = self.norm(Parameter::Gain(layer, Norm::Attention), x)?;
        let heads = |linear, count| {
            self.linear(layer, linear, x)?
                .reshape([lines, seq, count, config.head_dim])
        };
        let queries = heads(Linear::Query, config.heads)?;
        let keys = heads(Linear::Key, config.kv_heads)?;
        let mut values = heads(Linear::Value, config.kv_heads)?;
        let queries = self.rotate(Parameter::Gain(layer, Norm::Query), queries)?;
        let mut keys = self.rotate(Parameter::Gain(layer, Norm::Key), keys)?;

        let ids = |name| self.input(name, Type::i32([lines, seq]), Role::Plain);
        let mut mask = AttentionMask {
            segments: packed.then(|| ids(port::SEGMENTS)).transpose()?,
            ..AttentionMask::default()
        };
        if let Some(slots) = cache {
            let positions = *mask.positions.insert(ids(port::POSITIONS)?);
            for (name, new) in port::CACHE.into_iter().zip([&mut keys, &mut values]) {
                let ty = Type::f32([lines, slots, config.kv_heads, config.head_dim]);
                let cache =
                    self.builder
                        .state(&layer_port(layer - self.first, name), ty, Role::Cache)?;
                *new = cache.update_rows(Update::SetRows, *new, positions)?;
            }
        }
        let options = Attention {
            scale: (config.head_dim as f64).sqrt().recip(),
            causal: true,
        };
        let mixed = queries.attention(keys, values, mask, options)?;
        self.linear(
            layer,
            Linear::Output,
            mixed.reshape([lines * seq, config.heads * config.head_dim])?,
        )
    }

    /// Applies RoPE to `[lines, seq, heads, head_dim]`, after a norm in the models that have one.
    fn rotate(&self, gain: Parameter, x: Operand<'b>) -> Result<Operand<'b>> {
        let config = &self.model.config;
        let ty = Type::f32([self.window.lines, self.window.seq, config.head_dim / 2]);
        let table = |name| self.input(name, ty.clone(), Role::Activation);
        let x = if config.has_qk_norm() {
            self.norm(gain, x)?
        } else {
            x
        };
        x.rope(table(port::COS)?, table(port::SIN)?)
    }

    fn feed_forward(&self, layer: usize, x: Operand<'b>) -> Result<Operand<'b>> {
        let x = self.norm(Parameter::Gain(layer, Norm::FeedForward), x)?;
        let gate = self.linear(layer, Linear::Gate, x)?;
        let up = self.linear(layer, Linear::Up, x)?;
        self.linear(layer, Linear::Down, gate.swiglu(up)?)
    }

    /// `x·Wᵀ + bias + scale · x·Aᵀ·Bᵀ`
    fn linear(&self, layer: usize, linear: Linear, x: Operand<'b>) -> Result<Operand<'b>> {
        self.builder.labeled(linear.name(), || {
            let mut y =
                x.matmul_transposed(self.weight(Slot::Base(Parameter::Weight(layer, linear)))?)?;
            if self.model.config.has_bias(linear) {
                y = (y + self.weight(Slot::Base(Parameter::Bias(layer, linear))))?;
            }
            match &self.model.lora {
                Some(lora) if self.model.is_adapted(layer, linear) => {
                    let narrow = (x
                        .matmul_transposed(self.weight(Slot::LoraA(layer, linear))?)?
                        * lora.scale())?;
                    y + narrow.matmul_transposed(self.weight(Slot::LoraB(layer, linear))?)
                }
                _ => Ok(y),
            }
        })
    }

    fn norm(&self, gain: Parameter, x: Operand<'b>) -> Result<Operand<'b>> {
        x.rms_norm(self.weight(Slot::Base(gain))?, self.model.config.norm_eps)
    }

    fn weight(&self, slot: Slot) -> Result<Operand<'b>> {
        if let Some(constants) = self.constants {
            return self.builder.constant(constants[&slot].clone());
        }
        self.parameter(
            slot,
            Type::f32(self.model.shape(slot)),
            self.staging.role(self.model, slot),
        )
    }

    fn parameter(&self, slot: Slot, ty: Type, role: Role) -> Result<Operand<'b>> {
        let name = slot.port(self.first);
        let operand = self.builder.input_as(&name, ty, role)?;
        if self.staging.is_training && self.model.trains(slot) {
            self.trained.borrow_mut().push((name, operand));
        }
        Ok(operand)
    }

    /// An input that several blocks may read.
    fn input(&self, name: &str, ty: Type, role: Role) -> Result<Operand<'b>> {
        if let Some(&(_, operand)) = self.inputs.borrow().iter().find(|(known, _)| known == name) {
            return Ok(operand);
        }
        let operand = self.builder.input_as(name, ty, role)?;
        self.inputs.borrow_mut().push((name.to_owned(), operand));
        Ok(operand)
    }
}
