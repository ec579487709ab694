//! `MLMultiArray`s: ours, which view a surface, and those that Core ML returns.

use std::{
    cell::Cell,
    ffi::c_void,
    ptr::{self, NonNull},
    slice,
};

use block2::RcBlock;
use objc2::{AnyThread, rc::Retained};
use objc2_core_ml::{MLMultiArray, MLMultiArrayDataType};
use objc2_core_video::{CVPixelBufferCreateWithIOSurface, kCVReturnSuccess};
use objc2_foundation::{NSArray, NSNumber};
use objc2_io_surface::IOSurfaceRef;

use crate::{
    Surface,
    coreml::driver::{Array, Element, Error, Layout},
    foundation::{describe, numbers},
};

const DATA_TYPES: [(Element, MLMultiArrayDataType); 3] = [
    (Element::F16, MLMultiArrayDataType::Float16),
    (Element::F32, MLMultiArrayDataType::Float32),
    (Element::I32, MLMultiArrayDataType::Int32),
];

pub(super) struct View {
    pub(super) array: Retained<MLMultiArray>,
    memory: Surface,
    layout: Layout,
}

// SAFETY: the array's shape and address never change, and the surface's lock guards its elements.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

impl View {
    pub(super) fn new(memory: &Surface, layout: &Layout) -> Result<View, Error> {
        if layout.strides.len() != layout.shape.len() || layout.span() > memory.size() {
            return Err(Error::Array(format!("{layout:?} does not fit {memory:?}")));
        }
        let array = match memory.io_surface() {
            Some(raw) if layout.is_image_of(memory) => over_pixel_buffer(raw, layout)?,
            _ => over_pointer(memory, layout)?,
        };
        Ok(View {
            array,
            memory: memory.clone(),
            layout: layout.clone(),
        })
    }
}

impl Array for View {
    fn memory(&self) -> &Surface {
        &self.memory
    }

    fn layout(&self) -> &Layout {
        &self.layout
    }
}

/// The one form that reaches the Neural Engine with no copy.
fn over_pixel_buffer(
    io_surface: NonNull<c_void>,
    layout: &Layout,
) -> Result<Retained<MLMultiArray>, Error> {
    let mut buffer = ptr::null_mut();
    // SAFETY: the pointer is a live `IOSurfaceRef`, and we own the buffer that is created.
    let (status, buffer) = unsafe {
        let status = CVPixelBufferCreateWithIOSurface(
            None,
            io_surface.cast::<IOSurfaceRef>().as_ref(),
            None,
            NonNull::from(&mut buffer),
        );
        (status, Retained::from_raw(buffer))
    };
    let buffer = buffer.filter(|_| status == kCVReturnSuccess);
    let buffer =
        buffer.ok_or_else(|| Error::Array(format!("no pixel buffer was made: status {status}")))?;
    let shape = numbers(layout.shape.iter().copied());
    // SAFETY: the buffer holds fp16, with the shape's last axis as its width.
    Ok(unsafe { MLMultiArray::initWithPixelBuffer_shape(MLMultiArray::alloc(), &buffer, &shape) })
}

fn over_pointer(memory: &Surface, layout: &Layout) -> Result<Retained<MLMultiArray>, Error> {
    // Core ML may keep the array for longer than we do, so the array holds the memory.
    let held = memory.clone();
    let deallocator = RcBlock::new(move |_| _ = &held);
    // SAFETY: the layout fits the memory, which lives as long as the block.
    let array = unsafe {
        MLMultiArray::initWithDataPointer_shape_dataType_strides_deallocator_error(
            MLMultiArray::alloc(),
            memory.base().cast(),
            &numbers(layout.shape.iter().copied()),
            DATA_TYPES[layout.element as usize].1,
            &numbers(layout.strides.iter().copied()),
            Some(&deallocator),
        )
    };
    array.map_err(|error| Error::Array(describe(&error)))
}

pub(super) fn layout_of(array: &MLMultiArray) -> Result<Layout, Error> {
    let sizes = |values: &NSArray<NSNumber>| values.iter().map(|value| value.as_usize()).collect();
    // SAFETY: see the parent module's note.
    let (data_type, shape, strides) = unsafe { (array.dataType(), array.shape(), array.strides()) };
    let known = DATA_TYPES.iter().find(|known| known.1 == data_type);
    let known =
        known.ok_or_else(|| Error::Array(format!("an output has type {:#x}", data_type.0)))?;
    Ok(Layout {
        element: known.0,
        shape: sizes(&shape),
        strides: sizes(&strides),
    })
}

pub(super) fn with_bytes<T>(
    array: &MLMultiArray,
    read: impl FnOnce(&[u8]) -> T,
) -> Result<T, Error> {
    let (read, result) = (Cell::new(Some(read)), Cell::new(None));
    let handler = RcBlock::new(|start: NonNull<c_void>, len: isize| {
        // SAFETY: Core ML passes the array's memory, which is good during this call.
        let bytes =
            unsafe { slice::from_raw_parts(start.cast().as_ptr(), len.try_into().unwrap_or(0)) };
        result.set(read.take().map(|read| read(bytes)));
    });
    // SAFETY: the handler is called before this returns.
    unsafe { array.getBytesWithHandler(&handler) };
    result
        .take()
        .ok_or_else(|| Error::Array("an output's memory was not shown".into()))
}
