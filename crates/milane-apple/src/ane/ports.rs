//! How a program's tensors reach its ports, on both sides of the boundary.
//!
//! In the fast plan each tensor's surface is a port. In the safe plan the host packs all inputs
//! into one surface, and copies the outputs out of surfaces of one size.

use milane_graph::Result;
use milane_kernels::Element;

use super::Feature;
use super::emit::{Emitter, Half};
use super::engine::Engine;
use super::layout::{Layout, MAX_AXIS, MIN_WIDTH, copies_to_fill};
use super::tensor::{Tensor, flat_surface};
use crate::Surface;

/// A port of the MIL function, and what is bound to it.
#[derive(Debug)]
pub(super) struct Port {
    pub name: String,
    pub layout: Layout,
    /// The one tensor whose own surface it is, or those that are copied through a staging surface.
    pub link: Link,
}

#[derive(Debug)]
pub(super) enum Link {
    /// The tensor's position.
    Direct(usize),
    /// Each tensor's position, and its offset in bytes.
    Staged(Vec<(usize, usize)>),
}

/// Names sort in the order declared, which is how an engine that reports no names binds them.
fn name(prefix: char, index: usize, count: usize) -> String {
    format!(
        "{prefix}{index:0digits$}",
        digits = if count > 100 { 3 } else { 2 }
    )
}

fn can_bind_directly(emitter: &Emitter<'_>, features: [Feature; 2], layouts: &[Layout]) -> bool {
    let takes_widths =
        emitter.has(Feature::AnyWidth) || layouts.iter().all(|layout| layout.is_regular());
    takes_widths && (layouts.len() == 1 || features.iter().all(|&feature| emitter.has(feature)))
}

/// The smallest block, a power of two, of which the channels of one port can hold `blocks(block)`.
fn block_size(blocks: impl Fn(usize) -> usize) -> usize {
    let mut sizes = (0..=MAX_AXIS.ilog2()).map(|doublings| MIN_WIDTH << doublings);
    sizes
        .find(|&block| blocks(block) <= MAX_AXIS)
        .unwrap_or(MIN_WIDTH * MAX_AXIS)
}

fn blocks_layout(planes: usize, block: usize) -> Layout {
    Layout {
        planes,
        height: block / MIN_WIDTH,
        width: MIN_WIDTH,
    }
}

/// Declares inputs of `shapes`.
pub(super) fn inputs<'e>(
    emitter: &'e Emitter<'e>,
    shapes: &[Vec<usize>],
) -> (Vec<Half<'e>>, Vec<Port>) {
    let layouts: Vec<Layout> = shapes.iter().map(|shape| Layout::of(shape)).collect();
    let (values, ports): (Vec<_>, _) = if can_bind_directly(
        emitter,
        [Feature::SeparateInputs, Feature::UnequalInputs],
        &layouts,
    ) {
        let port = |(index, &layout)| Port {
            name: name('i', index, layouts.len()),
            layout,
            link: Link::Direct(index),
        };
        let ports: Vec<Port> = layouts.iter().enumerate().map(port).collect();
        (
            ports
                .iter()
                .map(|port| emitter.input(&port.name, &port.layout.port_shape()))
                .collect(),
            ports,
        )
    } else {
        packed_inputs(emitter, &layouts)
    };
    (
        values
            .iter()
            .zip(shapes)
            .map(|(value, shape)| value.reshape(shape))
            .collect(),
        ports,
    )
}

/// One input that holds each tensor, padded rows and all, in whole blocks along its channels.
fn packed_inputs<'e>(emitter: &'e Emitter<'e>, layouts: &[Layout]) -> (Vec<Half<'e>>, Vec<Port>) {
    let filled = |layout: &Layout, block: usize| {
        let Layout { planes, height, .. } = *layout;
        let taller = height.next_multiple_of(copies_to_fill(planes * layout.stride(), block));
        if taller <= MAX_AXIS && (planes == 1 || taller == height) {
            return [1, planes, taller, layout.stride()];
        }
        [
            1,
            planes.next_multiple_of(copies_to_fill(height * layout.stride(), block)),
            height,
            layout.stride(),
        ]
    };
    let blocks =
        |layout: &Layout, block: usize| filled(layout, block).iter().product::<usize>() / block;
    let total = |block| layouts.iter().map(|layout| blocks(layout, block)).sum();
    let block = block_size(total);
    let (name, layout) = (name('i', 0, 1), blocks_layout(total(block), block));
    let packed = emitter.input(&name, &layout.port_shape());
    let (mut values, mut offsets, mut start) = (Vec::new(), Vec::new(), 0);
    for (index, part) in layouts.iter().enumerate() {
        values.push(
            packed
                .slice(1, start, blocks(part, block))
                .reshape(&filled(part, block))
                .trim(part.port_shape()),
        );
        offsets.push((index, 2 * start * block));
        start += blocks(part, block);
    }
    (
        values,
        vec![Port {
            name,
            layout,
            link: Link::Staged(offsets),
        }],
    )
}

/// Returns `values`.
pub(super) fn outputs(emitter: &Emitter<'_>, values: &[Half<'_>]) -> Vec<Port> {
    let layouts: Vec<Layout> = values
        .iter()
        .map(|value| Layout::of(&value.shape))
        .collect();
    let is_direct = can_bind_directly(
        emitter,
        [Feature::SeveralOutputs, Feature::UnequalOutputs],
        &layouts,
    );
    if !is_direct && !emitter.has(Feature::SeveralOutputs) && emitter.has(Feature::ConcatChannels) {
        return vec![packed_outputs(emitter, values)];
    }
    let port = |(index, &value): (usize, &Half<'_>)| {
        let (value, link) = match is_direct {
            true => (value, Link::Direct(index)),
            false => (repeated(value, MIN_WIDTH), Link::Staged(vec![(index, 0)])),
        };
        let (name, layout) = (name('o', index, values.len()), Layout::of(&value.shape));
        emitter.output(&name, value.reshape(&layout.port_shape()));
        Port { name, layout, link }
    };
    values.iter().enumerate().map(port).collect()
}

/// Copies of `value`, one after another, that fill whole blocks. Unlike padding, this needs no op
/// beyond a product with ones.
fn repeated(value: Half<'_>, block: usize) -> Half<'_> {
    match copies_to_fill(value.shape.count(), block) {
        1 => value,
        copies => value.expand(&[&[copies], &value.shape[..]].concat()),
    }
}

/// One output that joins the tensors along its channels.
fn packed_outputs(emitter: &Emitter<'_>, values: &[Half<'_>]) -> Port {
    let blocks = |value: &Half<'_>, block| {
        value.shape.count() * copies_to_fill(value.shape.count(), block) / block
    };
    let block = block_size(|block| values.iter().map(|value| blocks(value, block)).sum());
    let (mut parts, mut offsets, mut start) = (Vec::new(), Vec::new(), 0);
    for (index, value) in values.iter().enumerate() {
        parts.push(
            repeated(*value, block)
                .reshape(&blocks_layout(blocks(value, block), block).port_shape()),
        );
        offsets.push((index, 2 * start * block));
        start += blocks(value, block);
    }
    let name = name('o', 0, 1);
    emitter.output(&name, Half::concat(&parts, 1));
    Port {
        name,
        layout: blocks_layout(start, block),
        link: Link::Staged(offsets),
    }
}

/// One side of a program, as the host sees it.
pub(super) struct Side {
    /// Each port, with its staging surface if it has one.
    ports: Vec<(Port, Option<Surface>)>,
}

impl Side {
    pub fn new(ports: Vec<Port>) -> Result<Self> {
        let bytes = ports
            .iter()
            .map(|port| port.layout.bytes())
            .max()
            .unwrap_or(0);
        let staged = |port: Port| match port.link {
            Link::Direct(_) => Ok((port, None)),
            Link::Staged(_) => Ok((port, Some(flat_surface(bytes)?))),
        };
        Ok(Self {
            ports: ports.into_iter().map(staged).collect::<Result<_>>()?,
        })
    }

    pub fn ports(&self) -> impl Iterator<Item = &Port> {
        self.ports.iter().map(|(port, _)| port)
    }

    /// The tensors whose own surfaces are bound.
    pub fn bound<'a>(&'a self, tensors: &'a [&Tensor]) -> impl Iterator<Item = &'a Tensor> {
        self.ports().filter_map(|port| {
            if let Link::Direct(index) = port.link {
                Some(tensors[index])
            } else {
                None
            }
        })
    }

    /// The surface for each port.
    pub fn surfaces<'a>(&'a self, tensors: &[&'a Tensor]) -> Vec<(&'a str, &'a Surface)> {
        let surface = |(port, staging): &'a (Port, Option<Surface>)| match port.link {
            Link::Direct(index) => Some((&*port.name, tensors[index].surface())),
            Link::Staged(_) => Some((&*port.name, staging.as_ref()?)),
        };
        self.ports.iter().filter_map(surface).collect()
    }

    /// Each staged tensor's position, staging surface and offset.
    fn staged(&self) -> impl Iterator<Item = (usize, &Surface, usize)> {
        let staged = self
            .ports
            .iter()
            .filter_map(|(port, staging)| match &port.link {
                Link::Staged(parts) => Some((parts, staging.as_ref()?)),
                Link::Direct(_) => None,
            });
        staged.flat_map(|(parts, surface)| {
            parts
                .iter()
                .map(move |&(index, offset)| (index, surface, offset))
        })
    }

    /// The size of the staged tensors, given that of each tensor.
    pub fn staged_bytes(&self, sizes: Vec<usize>) -> usize {
        self.staged().map(|(index, ..)| sizes[index]).sum()
    }

    /// Copies inputs into their staging surface.
    pub fn pack(&self, engine: &Engine, tensors: &[&Tensor]) {
        for (index, staging, offset) in self.staged() {
            let bytes = tensors[index].layout().bytes();
            staging.write()[offset..][..bytes]
                .copy_from_slice(&tensors[index].surface().read()[..bytes]);
            engine.count_host_bytes(2 * bytes);
        }
    }

    /// Copies outputs out of their staging surfaces.
    pub fn unpack(&self, engine: &Engine, tensors: &[&Tensor]) {
        for (index, staging, offset) in self.staged() {
            tensors[index].fill(Element::F16, &staging.read()[offset..]);
            engine.count_host_bytes(2 * tensors[index].layout().count());
        }
    }

    /// Zeroes the start of the last tensor, wherever the device will write it.
    pub fn clear_last(&self, tensors: &[&Tensor], bytes: usize) {
        let last = tensors.len() - 1;
        let staged = self
            .staged()
            .find(|part| part.0 == last)
            .map(|(_, surface, offset)| (surface, offset));
        let (surface, offset) = staged.unwrap_or((tensors[last].surface(), 0));
        surface.write()[offset..][..bytes].fill(0);
    }
}
