//! Steps that do not care about the order of axes keep the one that their operand has. So an image
//! stays channels-last from one convolution to the next, whatever the graph calls its axes.

use std::cmp::Reverse;

use milane_graph::Value;
use milane_kernels::{Element, View};

use crate::plan::{Planner, Slot, Strided, Typed};

/// A tensor's axes as they lie in memory, outermost first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Order(pub Vec<usize>);

impl Order {
    pub fn row_major(rank: usize) -> Self {
        Self((0..rank).collect())
    }

    /// The order of `value`, unless it is free to have any: a constant is rearranged once, and a
    /// broadcast is small.
    pub fn of(plan: &mut Planner<'_>, value: Value) -> Option<Self> {
        let (strided, shape) = (plan.view(value), plan.shape(value));
        let strides = &strided.view.strides;
        let mut long: Vec<usize> = (0..shape.len()).filter(|&axis| shape[axis] > 1).collect();
        if plan.known(strided.slot).is_some() || long.iter().any(|&axis| strides[axis] == 0) {
            return None;
        }
        long.sort_by_key(|&axis| Reverse(strides[axis].unsigned_abs()));
        let mut long = long.into_iter();
        let axes = (0..shape.len()).map(|axis| {
            if shape[axis] > 1 {
                long.next()
            } else {
                Some(axis)
            }
        });
        axes.collect::<Option<_>>().map(Self)
    }

    /// The order of the first of `values` that has one.
    pub fn of_first(
        plan: &mut Planner<'_>,
        values: impl IntoIterator<Item = Value>,
        rank: usize,
    ) -> Self {
        values
            .into_iter()
            .find_map(|value| Self::of(plan, value))
            .unwrap_or_else(|| Self::row_major(rank))
    }

    /// One entry for each axis, put in this order.
    pub fn arrange<T: Copy>(&self, entries: &[T]) -> Vec<T> {
        self.0.iter().map(|&axis| entries[axis]).collect()
    }

    /// How many axes lie outside `axis`.
    pub fn place(&self, axis: usize) -> usize {
        self.0
            .iter()
            .position(|&other| other == axis)
            .expect("an order has every axis")
    }

    /// The order of what is left without the axes `dropped`.
    pub fn without(&self, dropped: &[usize]) -> Self {
        let kept = self.0.iter().filter(|axis| !dropped.contains(axis));
        Self(
            kept.map(|&axis| axis - dropped.iter().filter(|&&other| other < axis).count())
                .collect(),
        )
    }

    /// The view of a tensor of `shape` that lies in this order, with no gaps.
    pub fn layout(&self, shape: &[usize]) -> View {
        let places: Vec<usize> = (0..shape.len()).map(|axis| self.place(axis)).collect();
        View::dense(&self.arrange(shape)).permuted(&places)
    }

    /// `value` in this order, as `element`.
    pub fn read(&self, plan: &mut Planner<'_>, value: Value, element: Element) -> Slot {
        plan.read_in(value, element, &self.layout(&plan.shape(value)))
    }

    /// `value` in this order, in the type in which it is stored.
    pub fn read_typed(&self, plan: &mut Planner<'_>, value: Value) -> Typed {
        let element = plan.view(value).element;
        Typed {
            slot: self.read(plan, value, element),
            element,
        }
    }

    /// Room for `value` in this order, as `element`.
    pub fn write(&self, plan: &mut Planner<'_>, value: Value, element: Element) -> Slot {
        let slot = plan.temp(element.bytes(plan.count(value)));
        plan.alias(
            value,
            Strided {
                slot,
                element,
                view: self.layout(&plan.shape(value)),
            },
        );
        slot
    }
}
