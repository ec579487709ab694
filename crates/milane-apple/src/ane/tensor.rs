//! Tensors in surfaces.

use std::any::Any;
use std::sync::{Arc, Weak};

use milane_graph::{Buffer, DataType, Error, HostView, Result, Storage};
use milane_kernels::{Element, Rows, convert_rows, convert_rows_measured};

use super::engine::Engine;
use super::layout::Layout;
use crate::Surface;

/// fp16 elements in a surface, whatever float or 8-bit type the graph declares.
pub(crate) struct Tensor {
    engine: Arc<Engine>,
    surface: Surface,
    layout: Layout,
    /// The largest magnitude that the host last wrote, or NaN if it wrote one.
    written_peak: f32,
    /// Lets cached requests notice that the tensor is gone.
    life: Arc<()>,
}

impl Tensor {
    pub fn zeroed(engine: &Arc<Engine>, shape: &[usize]) -> Result<Self> {
        Ok(Self::over(engine, shape, surface_for(Layout::of(shape))?))
    }

    /// A tensor whose dense elements are the first bytes of `surface`.
    pub fn adopt(engine: &Arc<Engine>, shape: &[usize], surface: &Surface) -> Result<Self> {
        let tensor = Self::over(engine, shape, surface.clone());
        let (size, wanted) = (
            tensor.dense_surface()?.size(),
            tensor.layout.bytes().max(Surface::SAFE_BYTES),
        );
        if size < wanted {
            return Err(Error::Type(format!(
                "the Neural Engine needs a surface of {wanted} bytes for the shape {shape:?}, not {size}"
            )));
        }
        Ok(tensor)
    }

    fn over(engine: &Arc<Engine>, shape: &[usize], surface: Surface) -> Self {
        Self {
            engine: engine.clone(),
            surface,
            layout: Layout::of(shape),
            written_peak: 0.0,
            life: Arc::default(),
        }
    }

    /// The surface, unless its rows are padded.
    pub fn dense_surface(&self) -> Result<&Surface> {
        let padded = || {
            Error::NotSupported(
                "the Neural Engine pads this tensor's rows; give it a multiple of 32 elements"
                    .into(),
            )
        };
        self.layout
            .is_dense()
            .then_some(&self.surface)
            .ok_or_else(padded)
    }

    pub fn of(buffer: &Buffer) -> Result<&Self> {
        (&**buffer as &dyn Any).downcast_ref().ok_or_else(foreign)
    }

    /// The tensor in `buffer`, which the device is about to overwrite.
    pub fn overwritten(buffer: &mut Buffer) -> Result<&Self> {
        let tensor: &mut Self = (&mut **buffer as &mut dyn Any)
            .downcast_mut()
            .ok_or_else(foreign)?;
        tensor.written_peak = 0.0;
        Ok(tensor)
    }

    pub fn surface(&self) -> &Surface {
        &self.surface
    }

    pub(super) fn layout(&self) -> Layout {
        self.layout
    }

    pub fn written_peak(&self) -> f32 {
        self.written_peak
    }

    pub fn life(&self) -> Weak<()> {
        Arc::downgrade(&self.life)
    }

    /// Replaces the contents by the leading elements of `dense`, and gives their largest magnitude.
    pub fn fill(&self, from: Element, dense: &[u8]) -> f32 {
        let rows = self.rows(from.bytes(self.layout.width), 2 * self.layout.stride());
        self.engine.count_host_bytes(2 * self.layout.count());
        let target = &mut self.surface.write();
        convert_rows_measured(self.engine.pool(), rows, from, dense, Element::F16, target)
    }

    fn rows(&self, source_stride: usize, target_stride: usize) -> Rows {
        Rows {
            count: self.layout.rows(),
            len: self.layout.width,
            source_stride,
            target_stride,
        }
    }

    fn view<B>(&self, bytes: B) -> HostView<B> {
        let layout = match self.layout {
            layout if layout.is_dense() => milane_graph::Layout::Dense,
            layout => milane_graph::Layout::Rows {
                len: layout.width,
                stride: layout.stride(),
            },
        };
        HostView {
            dtype: DataType::F16,
            layout,
            bytes,
        }
    }
}

impl Storage for Tensor {
    fn write(&mut self, dtype: DataType, dense: &[u8]) -> Result<()> {
        self.written_peak = self.fill(element(dtype)?, dense);
        Ok(())
    }

    fn read(&self, dtype: DataType, dense: &mut [u8]) -> Result<()> {
        let to = element(dtype)?;
        let rows = self.rows(2 * self.layout.stride(), to.bytes(self.layout.width));
        self.engine.count_host_bytes(2 * self.layout.count());
        convert_rows(
            self.engine.pool(),
            rows,
            Element::F16,
            &self.surface.read(),
            to,
            dense,
        );
        Ok(())
    }

    fn map(&self, visit: &mut dyn FnMut(HostView<&[u8]>)) -> Result<()> {
        visit(self.view(&self.surface.read()[..self.layout.bytes()]));
        Ok(())
    }

    fn map_mut(&mut self, visit: &mut dyn FnMut(HostView<&mut [u8]>)) -> Result<()> {
        visit(self.view(&mut self.surface.write()[..self.layout.bytes()]));
        Ok(())
    }

    fn resize(&mut self, shape: &[usize]) -> Result<()> {
        let (old, new) = (self.layout, Layout::of(shape));
        if old == new || (old.is_dense() && new.is_dense() && new.bytes() <= self.surface.size()) {
            self.surface.write()[old.bytes().min(new.bytes())..new.bytes()].fill(0);
            self.layout = new;
            return Ok(());
        }
        let mut dense = vec![0; 2 * old.count().max(new.count())];
        self.read(DataType::F16, &mut dense)?;
        if new.bytes() > self.surface.size() {
            (self.surface, self.life) = (surface_for(new)?, Arc::default());
        }
        self.layout = new;
        self.write(DataType::F16, &dense)
    }
}

/// A surface that holds a port of `layout`, and that Core ML can also read.
pub(super) fn surface_for(layout: Layout) -> Result<Surface> {
    Ok(Surface::image(
        layout.width,
        layout.rows().max(1),
        Surface::SAFE_BYTES,
    )?)
}

/// A surface that the engine could adopt for a tensor of `shape`, if there can be one.
pub(crate) fn dense_surface(shape: &[usize]) -> Option<Surface> {
    surface_for(Some(Layout::of(shape)).filter(|layout| layout.is_dense())?).ok()
}

pub(super) fn flat_surface(bytes: usize) -> Result<Surface> {
    Ok(Surface::new(bytes.max(Surface::SAFE_BYTES))?)
}

pub(super) fn element(dtype: DataType) -> Result<Element> {
    match dtype {
        _ if dtype.is_float() || matches!(dtype, DataType::I8 | DataType::U8) => {
            Ok(crate::element::element(dtype))
        }
        _ => Err(Error::NotSupported(format!(
            "the Neural Engine has no {dtype}"
        ))),
    }
}

fn foreign() -> Error {
    Error::Type("a tensor belongs to another device".into())
}
