//! Where each value lies, and how it gets into the layout that a kernel or a port wants.

use milane_graph::{Node, Op, Value};
use milane_kernels::matmul::WeightLayout;
use milane_kernels::{Element, Rows, StridedCopy, View, convert_rows};

use super::slots::{Place, copy};
use super::{Matrices, Planner, Slot, Strided};
use crate::form::{Form, floats_mut};
use crate::packed::Key;

#[derive(Clone, Debug)]
pub(super) enum Stored {
    Strided(Strided),
    Staged(Slot, WeightLayout),
}

/// A copy of some memory in another layout. Values that are views of one another share it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Derivation {
    Converted(Slot, Element),
    Rearranged(Strided, Vec<usize>, View),
    Staged(Matrices, WeightLayout),
    Unstaged(Slot),
}

impl Planner<'_> {
    /// `value` wherever it lies, for kernels that take any strides and any float type.
    pub fn view(&mut self, value: Value) -> Strided {
        let (slot, layout) = match self.stored(value) {
            Stored::Strided(strided) => return strided.clone(),
            Stored::Staged(slot, layout) => (*slot, *layout),
        };
        let bytes = Element::F32.bytes(self.count(value));
        let dense = self.once(Derivation::Unstaged(slot), |plan| {
            plan.derive("unpack", slot, bytes, move |pool, staged, dense| {
                layout.read(pool, staged, floats_mut(Element::F32, dense))
            })
        });
        Strided::dense(dense, Element::F32, &self.shape(value))
    }

    /// Where `value` lies, if it is a staged weight.
    pub fn staged(&self, value: Value) -> Option<(Slot, WeightLayout)> {
        match self.stored(value) {
            Stored::Staged(slot, layout) => Some((*slot, *layout)),
            Stored::Strided(_) => None,
        }
    }

    /// The matrices in the last two axes of a float value, copied only if their strides do not suit.
    pub fn matrices(&mut self, value: Value) -> Matrices {
        let (strided, shape) = (self.view(value), self.shape(value));
        Matrices::of(&strided, &shape).unwrap_or_else(|| {
            let dense = Strided::dense(
                self.read_as(value, strided.element),
                strided.element,
                &shape,
            );
            Matrices::of(&dense, &shape).expect("row-major matrices suit")
        })
    }

    /// One matrix, packed as a weight.
    pub fn stage(&mut self, matrix: Matrices, layout: WeightLayout) -> Slot {
        self.once(Derivation::Staged(matrix.clone(), layout), |plan| {
            let constant = plan
                .known(matrix.slot)
                .map(|source| (Key::new(&source, &matrix, layout), source));
            if let Some(packed) = constant
                .as_ref()
                .and_then(|(key, _)| plan.device.packed.get(key))
            {
                return plan.block(Place::Constant(packed), layout.bytes());
            }
            let slot = plan.derive(
                "pack",
                matrix.slot,
                layout.bytes(),
                move |pool, source, staged| {
                    layout.stage(pool, matrix.get(source, 0), staged);
                },
            );
            if let (Some((key, source)), Some(packed)) = (constant, plan.known(slot)) {
                plan.blocks[slot.block].place =
                    Place::Constant(plan.device.packed.insert(key, source, packed));
            }
            slot
        })
    }

    /// `value` in row-major order and its declared type.
    pub fn read(&mut self, value: Value) -> Slot {
        self.read_as(value, self.element(value))
    }

    /// `value` in row-major order, converted to `element`.
    pub fn read_as(&mut self, value: Value, element: Element) -> Slot {
        self.read_in(value, element, &View::dense(&self.shape(value)))
    }

    /// [`Self::read_as`] for an optional operand.
    pub fn read_optional(&mut self, value: Option<Value>, element: Element) -> Slot {
        value.map_or(Slot::NONE, |value| self.read_as(value, element))
    }

    /// `value` converted to `element`, in the order of `layout`, which has no gaps.
    pub fn read_in(&mut self, value: Value, element: Element, layout: &View) -> Slot {
        let (strided, shape, count) = (self.view(value), self.shape(value), self.count(value));
        let from = strided.element;
        let ordered = self.arrange(strided, shape, layout);
        if from == element {
            return ordered;
        }
        self.once(Derivation::Converted(ordered, element), |plan| {
            plan.derive(
                "convert",
                ordered,
                element.bytes(count),
                move |pool, source, target| {
                    convert_rows(pool, Rows::one(count), from, source, element, target);
                },
            )
        })
    }

    /// The elements of `strided`, which has `shape`, in the order of `layout`, which has no gaps.
    pub fn arrange(&mut self, strided: Strided, shape: Vec<usize>, layout: &View) -> Slot {
        let (from, count) = (strided.element, shape.iter().product());
        strided.slot_in(&shape, layout).unwrap_or_else(|| {
            let copy = StridedCopy::new(from.bytes(1), &shape, &strided.view, layout);
            let slot = strided.slot;
            self.once(
                Derivation::Rearranged(strided, shape, layout.clone()),
                |plan| {
                    plan.derive(
                        "rearrange",
                        slot,
                        from.bytes(count),
                        move |pool, source, target| copy.run(pool, source, target),
                    )
                },
            )
        })
    }

    /// Room for `value` in row-major order and its declared type.
    pub fn write(&mut self, value: Value) -> Slot {
        self.write_as(value, self.element(value))
    }

    /// Room for `value` in row-major order, as `element`. Readers convert it if they must.
    pub fn write_as(&mut self, value: Value, element: Element) -> Slot {
        self.place(value, Place::Arena, Form::Dense(element))
    }

    /// Makes `value` a view of other memory, at no cost.
    pub fn alias(&mut self, value: Value, mut strided: Strided) {
        // The view may be read after the update of the state that it looks at.
        if self
            .blocks
            .get(strided.slot.block)
            .is_some_and(|block| block.is_overwritten)
        {
            strided.slot = self.duplicate(strided.slot);
        }
        self.stored[value.index()] = Some(Stored::Strided(strided));
    }

    /// The memory of the state that an update changes, which from now on holds the update's result.
    pub fn update(&mut self, update: &Node) -> Slot {
        let port = self.updated_port(update);
        let form = self.form(&self.graph.states()[port]);
        self.place(update.output(), Place::State(port), form)
    }

    /// How the state that an update changes is stored.
    pub fn updated_form(&self, update: &Node) -> Form {
        self.form(&self.graph.states()[self.updated_port(update)])
    }

    /// Makes `contents`, which have the state's form, the result of an update.
    pub fn replace_state(&mut self, update: &Node, contents: Slot) {
        let port = self.updated_port(update);
        let state = self.update(update);
        let is_free = self.blocks[contents.block].born >= self.state_used_until[port];
        if is_free
            && !self.blocks[state.block].is_overwritten
            && self.relocate(contents, Place::State(port))
        {
            return;
        }
        self.step([contents], [state], |pool, [source], [target]| {
            copy(pool, source, target)
        });
    }

    /// `value` as a tensor of `form` holds it.
    pub fn read_form(&mut self, value: Value, form: Form) -> Slot {
        match form {
            Form::Dense(element) => self.read_as(value, element),
            Form::Staged(layout) => {
                let matrix = self.matrices(value);
                self.stage(matrix, layout)
            }
        }
    }

    /// Gets `value` into its output tensor, if it has one.
    pub(super) fn deliver(&mut self, value: Value) {
        let Some(port) = self.output_port[value.index()].filter(|_| self.count(value) > 0) else {
            return;
        };
        self.current = self.graph.source(value);
        let contents = self.read_form(value, self.form(&self.graph.outputs()[port]));
        if !self.relocate(contents, Place::Output(port)) {
            let output = self.block(Place::Output(port), contents.len);
            self.step([contents], [output], |pool, [source], [target]| {
                copy(pool, source, target)
            });
        }
    }

    /// If `slot` is a whole block of the arena, has the steps that use it use `place` instead.
    fn relocate(&mut self, slot: Slot, place: Place) -> bool {
        let block = &mut self.blocks[slot.block];
        let is_movable = matches!(block.place, Place::Arena) && block.len == slot.len;
        if is_movable {
            block.place = place;
        }
        is_movable
    }

    /// Gives `value` a block of its own.
    pub(super) fn place(&mut self, value: Value, place: Place, form: Form) -> Slot {
        let slot = self.block(place, form.bytes(self.count(value)));
        if self.state_port(slot).is_some() {
            let updates = |node: &Node| matches!(node.op, Op::Update(_)) && node.input(0) == value;
            let is_overwritten = self
                .readers(value)
                .iter()
                .any(|&reader| updates(&self.graph.nodes()[reader]));
            self.blocks[slot.block].is_overwritten = is_overwritten;
        }
        self.stored[value.index()] = Some(match form {
            Form::Dense(element) => {
                Stored::Strided(Strided::dense(slot, element, &self.shape(value)))
            }
            Form::Staged(layout) => Stored::Staged(slot, layout),
        });
        slot
    }

    fn stored(&self, value: Value) -> &Stored {
        self.stored[value.index()]
            .as_ref()
            .expect("a value is lowered before it is read")
    }

    fn updated_port(&self, update: &Node) -> usize {
        let slot = match self.stored(update.input(0)) {
            Stored::Strided(Strided { slot, .. }) | Stored::Staged(slot, _) => *slot,
        };
        self.state_port(slot).expect("only a state is updated")
    }

    fn once(&mut self, derivation: Derivation, make: impl FnOnce(&mut Self) -> Slot) -> Slot {
        if let Some(&slot) = self.derived.get(&derivation) {
            return slot;
        }
        let slot = make(self);
        self.derived.insert(derivation, slot);
        slot
    }
}
