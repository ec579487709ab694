//! A model's weights as constants of its graphs, which can then be rewritten to int8.

use milane::{Array, Builder, Context, Device, Graph, Options, W8a8};

use super::{Blocks, Constants, Rotary, Slot, Staging, Values, Window, array, port};
use crate::error::Result;

#[derive(Clone)]
pub(crate) struct Frozen {
    pub constants: Constants,
    int8: Option<W8a8>,
}

impl Frozen {
    /// Given a `sample` of tokens, the layers' weights and activations are int8. The classifier,
    /// to which the loss is most sensitive, stays as it is.
    pub fn new(
        context: &Context,
        values: &Values,
        staging: Staging,
        sample: Option<&[u32]>,
    ) -> Result<Self> {
        let constants = values.constants()?;
        let int8 = sample
            .map(|ids| calibrate(context, values, staging, &constants, ids))
            .transpose()?;
        Ok(Self { constants, int8 })
    }

    /// A graph that was built over the constants, as the device is to get it.
    pub fn finish(&self, graph: Graph) -> milane::Result<Graph> {
        match &self.int8 {
            Some(int8) => int8.rewrite(&graph),
            None => Ok(graph),
        }
    }
}

fn calibrate(
    context: &Context,
    values: &Values,
    staging: Staging,
    constants: &Constants,
    ids: &[u32],
) -> Result<W8a8> {
    let (builder, config, seq) = (Builder::new(), &values.model.config, ids.len());
    let window = Window {
        lines: 1,
        seq,
        packed: false,
        cache: None,
    };
    let blocks =
        Blocks::new(&builder, values.model, staging, window).with_constants(Some(constants));
    let y = (0..config.layers).try_fold(blocks.embedding()?, |x, layer| blocks.layer(layer, x))?;
    let graph = builder.build([(port::Y, y)])?;

    let tokens = Array::new(&[seq], ids.iter().map(|&id| id as i32).collect())?;
    let [cos, sin] = Rotary::new(config).tables(seq).clone();
    let [cos, sin] = [cos, sin].map(|rows| Array::new(&[1, seq, config.head_dim / 2], rows));
    let (name, table, cos, sin) = (
        Slot::EMBEDDING.name(),
        array(&values.get(Slot::EMBEDDING)?)?,
        cos?,
        sin?,
    );
    let inputs = [
        (&*name, &table),
        (port::TOKENS, &tokens),
        (port::COS, &cos),
        (port::SIN, &sin),
    ];
    let cpu = Context::new(Options {
        threads: context.options().threads,
        ..Device::Cpu.into()
    })?;
    Ok(W8a8::calibrate(&cpu, &graph, &[&inputs])?)
}
