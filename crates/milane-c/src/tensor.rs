//! Tensors.

use std::ffi::c_void;

use milane::{DataType, MAX_RANK, Role, Tensor, Type};

use crate::arguments::{buffer, list, out};
use crate::context::MilaneContext;
use crate::handles::{self, Handle};
use crate::io_surface;
use crate::status::{MilaneStatus, Result, guard, invalid};

/// The type of a tensor's elements. They are little-endian; 4-bit ones lie two to a byte, low half first.
pub type MilaneDataType = i32;
/// float.
pub const MILANE_FLOAT32: MilaneDataType = 0;
/// IEEE half precision.
pub const MILANE_FLOAT16: MilaneDataType = 1;
/// The upper half of a float.
pub const MILANE_BFLOAT16: MilaneDataType = 2;
/// int64_t.
pub const MILANE_INT64: MilaneDataType = 3;
/// uint64_t.
pub const MILANE_UINT64: MilaneDataType = 4;
/// int32_t.
pub const MILANE_INT32: MilaneDataType = 5;
/// uint32_t.
pub const MILANE_UINT32: MilaneDataType = 6;
/// int8_t.
pub const MILANE_INT8: MilaneDataType = 7;
/// uint8_t.
pub const MILANE_UINT8: MilaneDataType = 8;
/// -8 to 7.
pub const MILANE_INT4: MilaneDataType = 9;
/// 0 to 15.
pub const MILANE_UINT4: MilaneDataType = 10;

const DATA_TYPES: [(MilaneDataType, DataType); DataType::ALL.len()] = [
    (MILANE_FLOAT32, DataType::F32),
    (MILANE_FLOAT16, DataType::F16),
    (MILANE_BFLOAT16, DataType::Bf16),
    (MILANE_INT64, DataType::I64),
    (MILANE_UINT64, DataType::U64),
    (MILANE_INT32, DataType::I32),
    (MILANE_UINT32, DataType::U32),
    (MILANE_INT8, DataType::I8),
    (MILANE_UINT8, DataType::U8),
    (MILANE_INT4, DataType::I4),
    (MILANE_UINT4, DataType::U4),
];

/// The most axes that a tensor may have.
pub const MILANE_MAX_RANK: usize = 8;
const _: () = assert!(MILANE_MAX_RANK == MAX_RANK);

/// An element type and a shape.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct MilaneType {
    /// The type of each element.
    pub dtype: MilaneDataType,
    /// The number of axes; 0 for a scalar.
    pub rank: usize,
    /// The length of each axis, outermost first. A port has -1 where it takes several lengths.
    pub shape: [i64; MILANE_MAX_RANK],
}

impl From<&Type> for MilaneType {
    fn from(ty: &Type) -> Self {
        let dtype = DATA_TYPES
            .iter()
            .find(|known| known.1 == ty.dtype)
            .expect("every type is listed")
            .0;
        let shape = std::array::from_fn(|axis| {
            ty.shape
                .get(axis)
                .map_or(0, |dim| dim.value().unwrap_or(-1))
        });
        Self {
            dtype,
            rank: ty.rank(),
            shape,
        }
    }
}

impl MilaneType {
    pub(crate) unsafe fn read(pointer: *const Self) -> Result<Type> {
        // SAFETY: the caller vouches for the pointer.
        let Self { dtype, rank, shape } = unsafe { list("type", pointer, 1) }?[0];
        let known = DATA_TYPES
            .iter()
            .find(|known| known.0 == dtype)
            .ok_or_else(|| invalid(format!("{dtype} is not a MilaneDataType")))?;
        let shape = shape
            .get(..rank)
            .ok_or_else(|| invalid(format!("rank {rank} is above the limit of {MAX_RANK}")))?;
        let sizes: std::result::Result<Vec<_>, _> =
            shape.iter().map(|&size| usize::try_from(size)).collect();
        Ok(Type::new(
            known.1,
            sizes.map_err(|_| {
                invalid(format!(
                    "a tensor needs a length for each axis, not {shape:?}"
                ))
            })?,
        ))
    }
}

/// Memory on a device.
pub struct MilaneTensor(pub(crate) Tensor);

impl Handle for MilaneTensor {
    const KIND: &str = "tensor";
}

/// Gives a new tensor of `context` its handle.
pub(crate) fn handle_for(
    tensor: Tensor,
    context: *const MilaneContext,
) -> Result<*mut MilaneTensor> {
    handles::create(MilaneTensor(tensor), Some(context.addr()))
}

/// Makes a zeroed tensor. Its size is also its capacity.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_tensor_new(
    context: *const MilaneContext,
    r#type: *const MilaneType,
    tensor: *mut *mut MilaneTensor,
) -> MilaneStatus {
    // SAFETY: see the crate's note.
    guard(|| unsafe {
        let (result, ty) = (out("tensor", tensor)?, MilaneType::read(r#type)?);
        result.write(handle_for(
            handles::get(context)?.context.tensor(ty)?,
            context,
        )?);
        Ok(())
    })
}

/// The tensor's element type and present shape.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_tensor_type(
    tensor: *const MilaneTensor,
    r#type: *mut MilaneType,
) -> MilaneStatus {
    // SAFETY: see the crate's note.
    guard(|| unsafe {
        out("type", r#type)?.write((&handles::get(tensor)?.0.ty()).into());
        Ok(())
    })
}

/// The size of its elements at its present shape, which reads and writes must give.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_tensor_size(
    tensor: *const MilaneTensor,
    size: *mut usize,
) -> MilaneStatus {
    // SAFETY: see the crate's note.
    guard(|| unsafe {
        out("size", size)?.write(handles::get(tensor)?.0.ty().bytes());
        Ok(())
    })
}

/// Takes another shape within its capacity, with no allocation.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_tensor_resize(
    tensor: *const MilaneTensor,
    shape: *const usize,
    rank: usize,
) -> MilaneStatus {
    guard(|| {
        // SAFETY: see the crate's note.
        let shape = unsafe { list("shape", shape, rank) }?;
        Ok(handles::get(tensor)?.0.resize(shape)?)
    })
}

/// Replaces every element by `size` bytes of row-major `data`, aligned for the element type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_tensor_write(
    tensor: *const MilaneTensor,
    data: *const c_void,
    size: usize,
) -> MilaneStatus {
    guard(|| {
        // SAFETY: see the crate's note.
        let (MilaneTensor(tensor), data) = (&*handles::get(tensor)?, unsafe {
            list("data", data.cast(), size)
        }?);
        Ok(tensor.write_bytes(tensor.dtype(), data)?)
    })
}

/// Copies every element into `size` bytes of `data`, aligned for the element type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_tensor_read(
    tensor: *const MilaneTensor,
    data: *mut c_void,
    size: usize,
) -> MilaneStatus {
    guard(|| {
        // SAFETY: see the crate's note.
        let (MilaneTensor(tensor), data) = (&*handles::get(tensor)?, unsafe {
            buffer("data", data.cast(), size)
        }?);
        Ok(tensor.read_bytes(tensor.dtype(), data)?)
    })
}

/// Makes a tensor of `context` over the memory of one from another context, with no copy. Both
/// contexts must be Core ML or the Neural Engine, and keep the tensor in a surface.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_tensor_share(
    context: *const MilaneContext,
    source: *const MilaneTensor,
    tensor: *mut *mut MilaneTensor,
) -> MilaneStatus {
    // SAFETY: see the crate's note.
    guard(|| unsafe {
        let (result, source) = (out("tensor", tensor)?, handles::get(source)?);
        result.write(handle_for(
            handles::get(context)?.context.share(&source.0)?,
            context,
        )?);
        Ok(())
    })
}

/// The IOSurfaceRef that holds the tensor, and the type of the dense elements at its start. It
/// lasts as long as the tensor, unless it is retained. Do not touch it during a dispatch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_tensor_iosurface(
    tensor: *const MilaneTensor,
    surface: *mut *mut c_void,
    stored: *mut MilaneType,
) -> MilaneStatus {
    // SAFETY: see the crate's note.
    guard(|| unsafe {
        let (surface, stored) = (out("surface", surface)?, out("stored", stored)?);
        let (memory, ty) = handles::get(tensor)?.0.surface()?;
        surface.write(io_surface::reference(&memory)?);
        stored.write((&ty).into());
        Ok(())
    })
}

/// Makes a Core ML context's tensor over the first bytes of your own IOSurfaceRef, which it
/// retains. Finish your own work on the surface before each dispatch that uses the tensor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_tensor_adopt_iosurface(
    context: *const MilaneContext,
    surface: *mut c_void,
    r#type: *const MilaneType,
    tensor: *mut *mut MilaneTensor,
) -> MilaneStatus {
    // SAFETY: see the crate's note.
    guard(|| unsafe {
        let (result, ty, owner) = (
            out("tensor", tensor)?,
            MilaneType::read(r#type)?,
            handles::get(context)?,
        );
        let surface =
            std::ptr::NonNull::new(surface).ok_or_else(|| invalid("`surface` is null"))?;
        result.write(handle_for(
            owner
                .context
                .tensor_over(&io_surface::adopt(surface)?, ty, Role::Plain)?,
            context,
        )?);
        Ok(())
    })
}

/// Frees a tensor.
#[unsafe(no_mangle)]
pub extern "C" fn milane_tensor_free(tensor: *mut MilaneTensor) -> MilaneStatus {
    handles::free(tensor)
}
