//! Lets a program read a cache together with the rows that it has just computed.
//!
//! The engine cannot write rows in place, and stopping for the host to do so would cost a dispatch
//! for each layer. So the program blends the new rows into what it reads, and the host stores them
//! once it has returned.

use std::collections::HashMap;

use milane_graph::{DataType, Graph, Node, NodeId, Op, Operand, Result, Role, Site, Update, Value};

use super::on_host;

/// Whether `node` sets rows of a cache that other nodes then read.
pub(super) fn is_read_afterwards(graph: &Graph, readers: &[Vec<NodeId>], node: &Node) -> bool {
    let is_cache = graph
        .states()
        .iter()
        .any(|port| port.value == node.input(0) && port.role == Role::Cache);
    let readers = &readers[node.output().index()];
    let is_last = readers
        .iter()
        .all(|&reader| !matches!(graph.nodes()[reader].op, Op::Update(_)));
    node.op == Update::SetRows.into() && is_cache && is_last && !readers.is_empty()
}

/// The selections made so far, by their rows and number of slots, so that all layers share one.
#[derive(Default)]
pub(super) struct Slots(HashMap<(Value, usize, DataType), [Value; 2]>);

impl Slots {
    pub fn rewrite<'b>(&mut self, site: &Site<'_, 'b>) -> Result<Vec<Operand<'b>>> {
        let [cache, value, rows] = [0, 1, 2].map(|slot| site.input(slot));
        let count = rows.ty().count();
        let width = value.ty().count() / count;
        let slots = cache.ty().count() / width;
        let key = (rows.value(), slots, cache.dtype());
        let [kept, written] = match self.0.get(&key) {
            Some(known) => known.map(|value| site.builder.operand(value)),
            None => on_host(site, || selection(rows, slots, cache.dtype()))?,
        };
        self.0.insert(key, [kept.value(), written.value()]);
        let new = value.reshape([count, width])?;
        let placed = if count == 1 {
            written * new
        } else {
            written.matmul(new)
        };
        let blended = (cache.reshape([slots, width])? * kept + placed?)?.reshape(cache.dims())?;
        cache.update_rows(Update::SetRows, value, rows)?;
        Ok(vec![blended])
    }
}

/// `[slots, 1]`, which is 1 for a slot that keeps its contents, and `[slots, rows]`, which is 1 for
/// the last row written to each slot.
fn selection(rows: Operand<'_>, slots: usize, dtype: DataType) -> Result<[Operand<'_>; 2]> {
    let (builder, count) = (rows.builder(), rows.ty().count());
    let rows = rows
        .reshape([count])?
        .clamp(-(slots as i64), slots as i64 - 1)?;
    let rows = rows
        .lesser(rows.scalar(0)?)?
        .select((rows + slots as f64)?, rows)?;
    let is_written = builder.iota(slots)?.reshape([slots, 1])?.equal(rows)?;
    let last = is_written
        .select(builder.iota(count)?, rows.scalar(-1)?)?
        .reduce_max([1], true)?;
    Ok([
        last.lesser(rows.scalar(0)?)?.cast(dtype)?,
        last.equal(builder.iota(count)?)?.cast(dtype)?,
    ])
}
