//! The graphs of a forward and a backward pass. Every gradient comes from autodiff.

use milane::{
    Builder, Delivery, Graph, Operand, Passes, Result, Role, Saving, Type, Update, gradient_name,
};

use crate::model::{Blocks, Frozen, Model, Staging, Window, port};

pub(super) const TARGETS: &str = "targets";
/// Each token's share of the loss.
pub(super) const WEIGHTS: &str = "weights";
pub(super) const LOSS: &str = "loss";

/// What becomes of a weight's gradient in a micro-batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Sum {
    /// It replaces the last step's sum, so that nothing needs zeroing.
    Start,
    /// It is added to the sum.
    Continue,
}

/// One dispatch of a pass. A layer is named by its prototype.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Block {
    Embedding,
    /// A layer that no gradient reaches.
    Layer(usize),
    /// A layer that saves what its backward pass reads.
    Forward(usize),
    /// The head, for the loss alone.
    Loss,
    /// The head, for the loss and its gradients.
    Head(Sum),
    Backward(usize, Sum),
    EmbeddingBackward(Sum),
}

/// Builds the blocks for one shape of micro-batch.
#[derive(Clone, Copy)]
pub(super) struct Graphs<'a> {
    pub model: &'a Model,
    pub staging: Staging,
    pub window: Window,
    pub saving: Saving,
}

impl Graphs<'_> {
    pub fn build(self, block: Block) -> Result<Graph> {
        Ok(match block {
            Block::Embedding => self.body(None)?.0,
            Block::Layer(layer) => self.body(Some(layer))?.0,
            Block::Forward(layer) => self.passes(Some(layer), Sum::Start)?.forward,
            Block::Loss => self.head(None)?,
            Block::Head(sum) => self.head(Some(sum))?,
            Block::Backward(layer, sum) => self.passes(Some(layer), sum)?.backward,
            Block::EmbeddingBackward(sum) => self.passes(None, sum)?.backward,
        })
    }

    /// A layer or else the embedding, and the ports of its trained weights.
    fn body(self, layer: Option<usize>) -> Result<(Graph, Vec<String>)> {
        let builder = Builder::new();
        let blocks = Blocks::new(&builder, self.model, self.staging, self.window)
            .starting_at(layer.unwrap_or(0));
        let y = match layer {
            Some(layer) => blocks.layer(layer, blocks.stream()?)?,
            None => blocks.embedding()?,
        };
        let trained = blocks.trained().into_iter().map(|(name, _)| name).collect();
        Ok((builder.build_as([(port::Y, y, Role::Activation)])?, trained))
    }

    fn passes(self, layer: Option<usize>, sum: Sum) -> Result<Passes> {
        let (graph, trained) = self.body(layer)?;
        let delivery = if sum == Sum::Start {
            Delivery::Set
        } else {
            Delivery::Add
        };
        let mut wanted: Vec<_> = trained
            .iter()
            .map(|name| (name.as_str(), delivery))
            .collect();
        wanted.extend(layer.map(|_| (port::X, Delivery::Output)));
        // The embedding has nothing worth saving, so its forward graph is the plain one.
        graph.differentiate(
            &wanted,
            if layer.is_some() {
                self.saving
            } else {
                Saving::Nothing
            },
        )
    }

    /// The loss of a whole model whose weights are constants.
    pub fn whole(self, frozen: &Frozen) -> Result<Graph> {
        let builder = Builder::new();
        let blocks = Blocks::new(&builder, self.model, self.staging, self.window)
            .with_constants(Some(&frozen.constants));
        let x = (0..self.model.config.layers)
            .try_fold(blocks.embedding()?, |x, layer| blocks.layer(layer, x))?;
        frozen.finish(builder.build([(LOSS, self.loss(&blocks, x)?)])?)
    }

    fn loss<'b>(self, blocks: &Blocks<'_, 'b>, x: Operand<'b>) -> Result<Operand<'b>> {
        let targets = x
            .builder()
            .input(TARGETS, Type::i32([self.window.tokens()]))?;
        let weights = x
            .builder()
            .input(WEIGHTS, Type::f32([self.window.tokens()]))?;
        let (hidden, classifier) = blocks.head(x)?;
        hidden.cross_entropy(classifier, targets, weights)
    }

    /// Loss and gradients are one graph, so that the logits are computed once.
    fn head(self, sum: Option<Sum>) -> Result<Graph> {
        let builder = Builder::new();
        let blocks = Blocks::new(&builder, self.model, self.staging, self.window);
        let x = blocks.stream()?;
        let loss = self.loss(&blocks, x)?;
        let mut outputs = vec![(LOSS.to_owned(), loss, Role::Plain)];
        if let Some(sum) = sum {
            let (names, mut wanted): (Vec<_>, Vec<_>) = blocks.trained().into_iter().unzip();
            wanted.push(x);
            let gradients = builder.gradients(loss, &wanted)?;
            let update = if sum == Sum::Start {
                Update::Set
            } else {
                Update::Add
            };
            for (name, &gradient) in names.iter().zip(&gradients) {
                builder
                    .state(&gradient_name(name), gradient.ty(), Role::Plain)?
                    .update(update, gradient)?;
            }
            outputs.push((
                gradient_name(port::X),
                gradients[names.len()],
                Role::Activation,
            ));
        }
        builder.build_as(outputs)
    }
}
