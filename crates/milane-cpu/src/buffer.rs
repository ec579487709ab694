//! Tensors in host memory.

use std::any::Any;
use std::sync::Arc;

use bytes::Bytes;
use milane_graph::{Array, Buffer, DataType, Error, HostView, Layout, Result, Role, Storage, Type};
use milane_kernels::{Aligned, Element, Matrix, Rows, convert_rows};

use crate::device::{Device, zeroed};
use crate::form::{Form, element, floats, floats_mut};

pub(crate) struct CpuBuffer {
    device: Arc<Device>,
    pub form: Form,
    /// The number of elements now. The memory may have room for more.
    pub count: usize,
    memory: Memory,
}

enum Memory {
    Owned(Aligned),
    /// An array's data, such as a mapped file, until the first write.
    Shared(Bytes),
}

impl CpuBuffer {
    pub fn zeroed(device: &Arc<Device>, ty: &Type, role: Role) -> Result<Self> {
        ty.validate()?;
        let (form, count) = (Form::of(device, ty, role), ty.count());
        let memory = Memory::Owned(zeroed(form.bytes(count))?);
        Ok(Self {
            device: device.clone(),
            form,
            count,
            memory,
        })
    }

    pub fn holding(
        device: &Arc<Device>,
        data: &Array,
        dtype: DataType,
        role: Role,
    ) -> Result<Self> {
        let ty = data.ty().with_dtype(dtype);
        let (form, count) = (Form::of(device, &ty, role), ty.count());
        let is_shared = form == Form::Dense(element(data.dtype())) && count > 0;
        let memory = match form {
            _ if is_shared => Memory::Shared(data.bytes().clone()),
            Form::Dense(_) => Memory::Owned(zeroed(form.bytes(count))?),
            Form::Staged(layout) => Memory::Owned(device.for_constant(layout.bytes())?),
        };
        let mut buffer = Self {
            device: device.clone(),
            form,
            count,
            memory,
        };
        if !is_shared {
            buffer.write(data.dtype(), data.bytes())?;
        }
        Ok(buffer)
    }

    pub fn of(buffer: &Buffer) -> Option<&Self> {
        (&**buffer as &dyn Any).downcast_ref()
    }

    pub fn of_mut(buffer: &mut Buffer) -> Option<&mut Self> {
        (&mut **buffer as &mut dyn Any).downcast_mut()
    }

    /// All the memory, whatever the present size.
    pub fn bytes(&self) -> &[u8] {
        match &self.memory {
            Memory::Owned(bytes) => bytes,
            Memory::Shared(bytes) => bytes,
        }
    }

    /// All the memory, which is copied first if it is shared.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        if let Memory::Shared(shared) = &self.memory {
            let mut copy = zeroed(shared.len())?;
            copy.copy_from_slice(shared);
            self.memory = Memory::Owned(copy);
        }
        match &mut self.memory {
            Memory::Owned(bytes) => Ok(bytes),
            Memory::Shared(_) => unreachable!("it has just been copied"),
        }
    }

    /// The stored type and the size in bytes of a tensor that the host can address.
    fn dense(&self) -> Result<(DataType, usize)> {
        let is_stored = |dtype: &DataType| self.form == Form::Dense(element(*dtype));
        let packed = || Error::NotSupported("a staged weight cannot be mapped or resized".into());
        let dtype = DataType::ALL
            .into_iter()
            .find(is_stored)
            .ok_or_else(packed)?;
        Ok((dtype, dtype.bytes(self.count)))
    }
}

impl Storage for CpuBuffer {
    fn write(&mut self, dtype: DataType, dense: &[u8]) -> Result<()> {
        let (device, form, rows) = (self.device.clone(), self.form, Rows::one(self.count));
        let (pool, from, target) = (&device.pool, element(dtype), self.bytes_mut()?);
        device.isa.scope(|| match form {
            Form::Dense(to) => convert_rows(pool, rows, from, dense, to, target),
            Form::Staged(layout) => {
                let (rows, columns) = layout.shape();
                layout.stage(
                    pool,
                    Matrix::new(floats(from, dense), rows, columns),
                    target,
                );
            }
        });
        Ok(())
    }

    fn read(&self, dtype: DataType, dense: &mut [u8]) -> Result<()> {
        let (pool, to, rows) = (&self.device.pool, element(dtype), Rows::one(self.count));
        self.device.isa.scope(|| match self.form {
            Form::Dense(from) => convert_rows(pool, rows, from, self.bytes(), to, dense),
            Form::Staged(layout) => layout.read(pool, self.bytes(), floats_mut(to, dense)),
        });
        Ok(())
    }

    fn map(&self, visit: &mut dyn FnMut(HostView<&[u8]>)) -> Result<()> {
        let (dtype, len) = self.dense()?;
        visit(HostView {
            dtype,
            layout: Layout::Dense,
            bytes: &self.bytes()[..len],
        });
        Ok(())
    }

    fn map_mut(&mut self, visit: &mut dyn FnMut(HostView<&mut [u8]>)) -> Result<()> {
        let (dtype, len) = self.dense()?;
        visit(HostView {
            dtype,
            layout: Layout::Dense,
            bytes: &mut self.bytes_mut()?[..len],
        });
        Ok(())
    }

    fn resize(&mut self, shape: &[usize]) -> Result<()> {
        if matches!((self.form, shape), (Form::Staged(layout), &[rows, columns]) if layout.shape() == (rows, columns))
        {
            return Ok(());
        }
        let (dtype, len) = self.dense()?;
        let count = shape.iter().copied().fold(1, usize::saturating_mul);
        let (wanted, room) = (dtype.bytes(count), self.bytes().len());
        if wanted > room {
            return Err(Error::Type(format!(
                "{dtype}{shape:?} does not fit the {room} bytes reserved"
            )));
        }
        if count > self.count {
            let ends_mid_byte =
                matches!(self.form, Form::Dense(Element::I4 | Element::U4)) && self.count % 2 == 1;
            let bytes = self.bytes_mut()?;
            bytes[len..wanted].fill(0);
            if ends_mid_byte {
                bytes[len - 1] &= 0xf;
            }
        }
        self.count = count;
        Ok(())
    }
}
