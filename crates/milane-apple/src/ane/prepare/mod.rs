//! Rewrites that split an op into a part for the engine and a part for the host.
//!
//! The engine has no integers and no indexing. So the host turns ids into masks and fetches rows,
//! and what is left is products.

mod cache;
mod classifier;
mod mask;

use milane_graph::ops::{Conv2d, FilterLayout};
use milane_graph::{Builder, Graph, Node, Op, Operand, Result, Site, Value};

/// Ends the label of a node that must compute in float32, on the host.
const ON_HOST: &str = "host part";

pub(super) fn is_host_part(node: &Node) -> bool {
    node.label.ends_with(ON_HOST)
}

/// Keeps the ops that `work` adds off the engine.
fn on_host<T>(site: &Site<'_, '_>, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let separator = if site.node.label.is_empty() { "" } else { ", " };
    site.builder
        .labeled(&format!("{}{separator}{ON_HOST}", site.node.label), work)
}

/// Rewrites the nodes of `graph` whose float type `is_eligible` accepts.
pub(super) fn prepare(graph: &Graph, is_eligible: impl Fn(&Node) -> bool) -> Result<Graph> {
    let readers = graph.readers();
    let mut classifiers = classifier::Classifiers::new(graph, &readers);
    let (mut masks, mut slots) = (mask::Masks::default(), cache::Slots::default());
    graph.rewrite(|site| match &site.node.op {
        _ if !is_eligible(site.node) => Ok(None),
        Op::Attention(_) | Op::AttentionGrad(_) => masks.rewrite(site),
        Op::CrossEntropy(_) | Op::CrossEntropyGrad(_) => classifiers.rewrite(site),
        Op::Update(_) if cache::is_read_afterwards(graph, &readers, site.node) => {
            slots.rewrite(site).map(Some)
        }
        Op::Update(how) => classifiers.finish_update(site, *how),
        Op::Conv2d(conv) if conv.filter_layout != FilterLayout::Oihw => {
            with_oihw_filter(site, conv).map(Some)
        }
        _ => Ok(None),
    })
}

/// The decomposition of `node`, as a graph of its own.
pub(super) fn spelling(graph: &Graph, node: &Node) -> Result<Graph> {
    let builder = Builder::allowing_empty_tensors();
    let input = |(at, slot): (usize, &Option<Value>)| {
        slot.map(|value| builder.input(&at.to_string(), graph.ty(value).clone()))
            .transpose()
    };
    let slots = node
        .slots
        .iter()
        .enumerate()
        .map(input)
        .collect::<Result<Vec<_>>>()?;
    let results = builder.decompose(&node.op, &slots)?.unwrap_or_default();
    builder.build(
        results
            .into_iter()
            .enumerate()
            .map(|(at, result)| (at.to_string(), result)),
    )
}

/// Constant folding then does the transposition.
fn with_oihw_filter<'b>(site: &Site<'_, 'b>, conv: &Conv2d) -> Result<Vec<Operand<'b>>> {
    let mut slots = site.slots();
    slots[1] = Some(site.input(1).transpose(conv.filter_layout.axes())?);
    site.builder.op(
        Conv2d {
            filter_layout: FilterLayout::Oihw,
            ..*conv
        },
        &slots,
    )
}
