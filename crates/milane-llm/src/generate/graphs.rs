//! The graphs that read tokens into a cache and give the next token's logits.

use milane::{Builder, Graph, Operand, Result, Role, Type};

use crate::model::{Blocks, Constants, Model, Staging, Window, port};

/// The row of the stream that the head reads, unless there is only one.
pub(crate) const LAST: &str = "last";
pub(crate) const LOGITS: &str = "logits";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Block {
    Embedding,
    /// A layer, named by its prototype.
    Layer(usize),
    /// The last layer. Only the last token's row is wanted of it, so it finishes no other.
    LastLayer(usize),
    Head,
    /// All of them, from tokens to logits.
    Whole,
}

/// Builds the blocks for one length of chunk and one size of cache.
#[derive(Clone, Copy)]
pub(crate) struct Graphs<'a> {
    pub model: &'a Model,
    pub staging: Staging,
    /// Without them, the weights are inputs. The embedding's table is one in any case.
    pub constants: Option<&'a Constants>,
    pub window: Window,
}

impl Graphs<'_> {
    pub fn build(self, block: Block) -> Result<Graph> {
        let builder = Builder::new();
        let first = if let Block::Layer(layer) | Block::LastLayer(layer) = block {
            layer
        } else {
            0
        };
        let blocks = Blocks::new(&builder, self.model, self.staging, self.window)
            .starting_at(first)
            .with_constants(self.constants);
        let stream = |y| (port::Y, y, Role::Activation);
        let output = match block {
            Block::Embedding => stream(blocks.embedding()?),
            Block::Layer(layer) => stream(blocks.layer(layer, blocks.stream()?)?),
            Block::LastLayer(layer) => {
                let x = self.last_row(blocks.through_attention(layer, blocks.stream()?)?)?;
                stream(blocks.after_attention(layer, x)?)
            }
            Block::Head => self.logits(&blocks, blocks.stream()?)?,
            Block::Whole => {
                let x = (0..self.model.config.layers)
                    .try_fold(blocks.embedding()?, |x, layer| blocks.layer(layer, x))?;
                self.logits(&blocks, x)?
            }
        };
        builder.build_as([output])
    }

    fn last_row(self, x: Operand<'_>) -> Result<Operand<'_>> {
        if self.window.seq == 1 {
            return Ok(x);
        }
        x.gather(x.builder().input(LAST, Type::i32([1]))?, 0)
    }

    fn logits<'b>(
        self,
        blocks: &Blocks<'_, 'b>,
        x: Operand<'b>,
    ) -> Result<(&'static str, Operand<'b>, Role)> {
        let (hidden, classifier) = blocks.head(self.last_row(x)?)?;
        Ok((LOGITS, hidden.matmul_transposed(classifier)?, Role::Plain))
    }
}
