//! Zeroed, aligned memory from the allocator.

use std::{
    alloc::{self, Layout},
    ptr::NonNull,
};

pub(super) struct Heap {
    allocation: NonNull<u8>,
    layout: Layout,
    base: NonNull<u8>,
}

impl Heap {
    /// The alignment up to which `alloc_zeroed` is `calloc`, whose pages cost nothing until touched.
    const LAZY_ALIGN: usize = 16;

    pub(super) fn zeroed(len: usize, align: usize) -> Option<Heap> {
        let layout = Layout::from_size_align(len.checked_add(align)?, Self::LAZY_ALIGN).ok()?;
        // SAFETY: the size is not zero, since `align` is not.
        let allocation = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
        let address = allocation.addr().get();
        // SAFETY: the offset is below `align`, which the allocation has to spare.
        let base = unsafe { allocation.add(address.next_multiple_of(align) - address) };
        Some(Heap {
            allocation,
            layout,
            base,
        })
    }

    pub(super) fn base(&self) -> NonNull<u8> {
        self.base
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        // SAFETY: allocated in `zeroed` with this layout.
        unsafe { alloc::dealloc(self.allocation.as_ptr(), self.layout) }
    }
}
