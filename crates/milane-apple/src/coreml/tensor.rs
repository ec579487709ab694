//! Tensors: dense memory of our own, under an array that Core ML reads and writes in place.

use std::{any::Any, sync::Arc};

use milane_graph::{Buffer, DataType, Error, HostView, Result, Role, Storage, Type};
use milane_kernels::{Pool, StridedCopy, View, convert};
use parking_lot::Mutex;

use super::{
    driver::{self, Array, Driver, Element, Layout},
    statistics::Counters,
};
use crate::{Surface, element::element};

pub(crate) struct Tensor {
    /// The type as stored, which may be narrower than the declared one.
    pub(crate) ty: Type,
    pub(crate) memory: Surface,
    capacity: usize,
    view: Mutex<Option<Arc<dyn Array>>>,
    counters: Counters,
}

impl From<Element> for DataType {
    fn from(element: Element) -> DataType {
        match element {
            Element::F16 => DataType::F16,
            Element::F32 => DataType::F32,
            Element::I32 => DataType::I32,
        }
    }
}

impl From<driver::Error> for Error {
    fn from(error: driver::Error) -> Error {
        match error {
            driver::Error::Unavailable(_) => Error::NotSupported(error.to_string()),
            _ => Error::Operation(error.to_string()),
        }
    }
}

impl Tensor {
    pub(super) fn new(ty: Type, role: Role, counters: &Counters) -> Result<Tensor> {
        let memory = memory_for(&ty, role)?;
        counters.with(|counts| counts.allocations += 1);
        Ok(Tensor::over(ty, memory, counters))
    }

    pub(super) fn over(ty: Type, memory: Surface, counters: &Counters) -> Tensor {
        Tensor {
            capacity: ty.bytes(),
            ty,
            memory,
            view: Mutex::new(None),
            counters: counters.clone(),
        }
    }

    pub(crate) fn of(buffer: &Buffer) -> Result<&Tensor> {
        let tensor = (&**buffer as &dyn Any).downcast_ref();
        tensor.ok_or_else(|| Error::Type("a tensor of another device was given to Core ML".into()))
    }

    /// The array with `layout` over this tensor. It is kept until another layout is asked for.
    pub(super) fn view(&self, driver: &dyn Driver, layout: &Layout) -> Result<Arc<dyn Array>> {
        let mut kept = self.view.lock();
        if let Some(view) = kept.as_ref().filter(|view| view.layout() == layout) {
            return Ok(view.clone());
        }
        self.counters.with(|counts| counts.views += 1);
        Ok(kept
            .insert(driver.wrap(&self.memory, layout)?.into())
            .clone())
    }

    /// Takes the elements of `source`. Indices that do not fit saturate, and so stay out of range.
    pub(super) fn copy_from(&self, source: &Tensor) {
        let (count, from, to) = (self.ty.count(), source.ty.dtype, self.ty.dtype);
        let (source, mut target) = (source.memory.read(), self.memory.write());
        if to == DataType::I32 && matches!(from, DataType::I64 | DataType::U64 | DataType::U32) {
            let mut floats = vec![0; 8 * count];
            convert(
                count,
                element(from),
                &source,
                milane_kernels::Element::F64,
                &mut floats,
            );
            convert(
                count,
                milane_kernels::Element::F64,
                &floats,
                element(to),
                &mut target,
            );
        } else {
            convert(count, element(from), &source, element(to), &mut target);
        }
        self.count_copy(self.ty.bytes());
    }

    /// Takes the elements of an array that Core ML returned, whatever its type and strides.
    pub(super) fn receive(&self, layout: &Layout, bytes: &[u8]) -> Result<(), driver::Error> {
        let count = self.ty.count();
        let is_whole = layout.strides.len() == layout.shape.len() && layout.span() <= bytes.len();
        if !is_whole || layout.shape.iter().product::<usize>() != count {
            let (ty, len) = (&self.ty, bytes.len());
            return Err(driver::Error::Array(format!(
                "{ty} came back as {layout:?} in {len} bytes"
            )));
        }
        let (from, mut target) = (DataType::from(layout.element), self.memory.write());
        let strides = layout
            .strides
            .iter()
            .map(|&stride| stride.cast_signed())
            .collect();
        let gather = StridedCopy::gather(
            layout.element.size(),
            &layout.shape,
            &View { offset: 0, strides },
        );
        if from == self.ty.dtype {
            gather.run(Pool::serial(), bytes, &mut target);
        } else {
            let mut dense = vec![0; from.bytes(count)];
            gather.run(Pool::serial(), bytes, &mut dense);
            convert(
                count,
                element(from),
                &dense,
                element(self.ty.dtype),
                &mut target,
            );
        }
        self.count_copy(self.ty.bytes());
        Ok(())
    }

    fn count_copy(&self, bytes: usize) {
        self.counters
            .with(|counts| counts.bytes_copied += bytes as u64);
    }
}

/// Tensors that pass between programs, and large fp16 ones, get an IOSurface. Where it can be, it
/// is laid out as the Neural Engine's own, which both backends then read in place.
fn memory_for(ty: &Type, role: Role) -> Result<Surface> {
    let is_half = ty.dtype == DataType::F16;
    if role == Role::Plain && ty.bytes() < Surface::PAGE {
        return Ok(Surface::plain(ty.bytes())?);
    }
    let image = is_half
        .then(|| crate::ane::dense_surface(&ty.sizes()))
        .flatten();
    Ok(image.map_or_else(|| Surface::new(ty.bytes()), Ok)?)
}

impl Storage for Tensor {
    fn write(&mut self, dtype: DataType, dense: &[u8]) -> Result<()> {
        self.counters.with(|counts| counts.host_writes += 1);
        self.counters
            .with(|counts| counts.host_bytes += self.ty.bytes() as u64);
        convert(
            self.ty.count(),
            element(dtype),
            dense,
            element(self.ty.dtype),
            &mut self.memory.write(),
        );
        Ok(())
    }

    fn read(&self, dtype: DataType, dense: &mut [u8]) -> Result<()> {
        self.counters.with(|counts| counts.host_reads += 1);
        self.counters
            .with(|counts| counts.host_bytes += self.ty.bytes() as u64);
        convert(
            self.ty.count(),
            element(self.ty.dtype),
            &self.memory.read(),
            element(dtype),
            dense,
        );
        Ok(())
    }

    fn map(&self, visit: &mut dyn FnMut(HostView<&[u8]>)) -> Result<()> {
        self.counters.with(|counts| counts.host_reads += 1);
        let bytes = &self.memory.read()[..self.ty.bytes()];
        visit(HostView {
            dtype: self.ty.dtype,
            layout: milane_graph::Layout::Dense,
            bytes,
        });
        Ok(())
    }

    fn map_mut(&mut self, visit: &mut dyn FnMut(HostView<&mut [u8]>)) -> Result<()> {
        self.counters.with(|counts| counts.host_writes += 1);
        let bytes = &mut self.memory.write()[..self.ty.bytes()];
        visit(HostView {
            dtype: self.ty.dtype,
            layout: milane_graph::Layout::Dense,
            bytes,
        });
        Ok(())
    }

    fn resize(&mut self, shape: &[usize]) -> Result<()> {
        let ty = self.ty.with_shape(shape);
        if ty.bytes() > self.capacity {
            return Err(Error::Type(format!(
                "{ty} does not fit a tensor of {} bytes",
                self.capacity
            )));
        }
        if ty.bytes() > self.ty.bytes() {
            self.memory.write()[self.ty.bytes()..ty.bytes()].fill(0);
        }
        self.ty = ty;
        Ok(())
    }
}
