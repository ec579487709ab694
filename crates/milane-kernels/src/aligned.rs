//! Zeroed, cache-line-aligned memory, and per-thread scratch space made of it.

use std::{
    cell::RefCell,
    fmt,
    marker::PhantomData,
    ops::{Deref, DerefMut, Range},
    slice,
    sync::Arc,
};

use bytemuck::{Pod, Zeroable};
use memmap2::{MmapMut, MmapRaw};

const HUGE_PAGE: usize = 2 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

enum Memory {
    Heap(Box<[Line]>),
    Mapped(Pages),
}

/// Mapped bytes that cost nothing until touched. No two `Pages` hold the same byte.
#[derive(Debug)]
struct Pages {
    map: Arc<MmapRaw>,
    bytes: Range<usize>,
}

impl Pages {
    /// `len` zeros from a huge-page boundary on.
    fn new(len: usize) -> Option<Self> {
        let map = MmapMut::map_anon(len.checked_add(HUGE_PAGE)?).ok()?;
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        // Only a hint: without it, the memory is the same and a little slower.
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, start, len - len % HUGE_PAGE);
        Some(Self {
            map: Arc::new(map.into()),
            bytes: start..start + len,
        })
    }

    fn start(&self) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.bytes.start)
    }
}

/// Lays blocks that live and die together, as a model's weights do, one after another in huge pages.
/// Reading them then misses the TLB less, and fetching ahead in one reaches the next.
#[derive(Debug, Default)]
pub struct Slab(Option<Pages>);

impl Slab {
    /// Memory goes back to the system when all the blocks in a run of this size are gone.
    const RUN: usize = 8 * HUGE_PAGE;

    /// As [`Aligned::try_zeroed`].
    pub fn try_zeroed(&mut self, len: usize) -> Option<Aligned> {
        if !(HUGE_PAGE / 64..Self::RUN / 4).contains(&len) {
            return Aligned::try_zeroed(len);
        }
        let room = len.next_multiple_of(size_of::<Line>());
        let rest = self.0.take().filter(|rest| rest.bytes.len() >= room);
        let rest = self.0.insert(rest.or_else(|| Pages::new(Self::RUN))?);
        let pages = Pages {
            map: rest.map.clone(),
            bytes: rest.bytes.start..rest.bytes.start + room,
        };
        rest.bytes.start += room;
        Some(Aligned {
            memory: Memory::Mapped(pages),
            len,
            element: PhantomData,
        })
    }
}

/// A fixed-size slice that starts as zeros on a 64-byte boundary. Large ones ask for huge pages.
pub struct Aligned<T: Pod = u8> {
    memory: Memory,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Aligned<T> {
    /// `len` zeros, or `None` if the system refuses that much memory.
    pub fn try_zeroed(len: usize) -> Option<Self> {
        let memory = Memory::zeroed(len.checked_mul(size_of::<T>())?)?;
        Some(Self {
            memory,
            len,
            element: PhantomData,
        })
    }

    /// `len` zeros.
    ///
    /// # Panics
    /// If the system refuses that much memory.
    pub fn zeroed(len: usize) -> Self {
        Self::try_zeroed(len).expect("out of memory")
    }

    /// A copy of `values`.
    pub fn from_slice(values: &[T]) -> Self {
        let mut copy = Self::zeroed(values.len());
        copy.copy_from_slice(values);
        copy
    }
}

impl Memory {
    fn zeroed(bytes: usize) -> Option<Self> {
        if bytes < HUGE_PAGE || cfg!(exact_scratch) {
            let lines = bytemuck::try_zeroed_slice_box(bytes.div_ceil(size_of::<Line>()));
            return lines.ok().map(Self::Heap);
        }
        Pages::new(bytes).map(Self::Mapped)
    }
}

impl<T: Pod> Deref for Aligned<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        let bytes = match &self.memory {
            Memory::Heap(lines) => bytemuck::cast_slice(lines),
            // SAFETY: the bytes are mapped, and only this value holds them.
            Memory::Mapped(pages) => unsafe {
                slice::from_raw_parts(pages.start(), pages.bytes.len())
            },
        };
        bytemuck::cast_slice(&bytes[..self.len * size_of::<T>()])
    }
}

impl<T: Pod> DerefMut for Aligned<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        let bytes = match &mut self.memory {
            Memory::Heap(lines) => bytemuck::cast_slice_mut(lines),
            // SAFETY: the bytes are mapped, and only this value holds them.
            Memory::Mapped(pages) => unsafe {
                slice::from_raw_parts_mut(pages.start(), pages.bytes.len())
            },
        };
        bytemuck::cast_slice_mut(&mut bytes[..self.len * size_of::<T>()])
    }
}

impl<T: Pod> Clone for Aligned<T> {
    fn clone(&self) -> Self {
        Self::from_slice(self)
    }
}

impl<T: Pod> fmt::Debug for Aligned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Aligned[{}]", self.len)
    }
}

thread_local! {
    /// One block for each depth of nesting, outermost last.
    static SCRATCH: RefCell<Vec<Aligned>> = const { RefCell::new(Vec::new()) };
}

/// Lends `work` an aligned slice of `len` arbitrary values. Calls may nest. The thread keeps the
/// memory, so repeating a call allocates nothing.
#[inline(always)]
pub fn with_scratch<T: Pod, R>(len: usize, work: impl FnOnce(&mut [T]) -> R) -> R {
    let bytes = len.checked_mul(size_of::<T>()).expect("out of memory");
    let mut block = take_scratch(bytes);
    let result = work(bytemuck::cast_slice_mut(&mut block[..bytes]));
    return_scratch(block);
    result
}

/// [`with_scratch`] for several slices, each of which starts on a cache line.
#[inline(always)]
pub(crate) fn with_scratches<const N: usize, R>(
    lens: [usize; N],
    work: impl FnOnce([&mut [f32]; N]) -> R,
) -> R {
    let padded = |len: usize| len.next_multiple_of(size_of::<Line>() / size_of::<f32>());
    with_scratch(
        lens.into_iter().map(padded).sum(),
        |mut rest: &mut [f32]| {
            work(
                lens.map(|len| {
                    &mut rest.split_off_mut(..padded(len)).expect("it was summed")[..len]
                }),
            )
        },
    )
}

fn take_scratch(bytes: usize) -> Aligned {
    // A memory checker sees an overrun only if the block ends where it should.
    if cfg!(exact_scratch) {
        return Aligned::zeroed(bytes);
    }
    let kept = SCRATCH
        .with_borrow_mut(Vec::pop)
        .filter(|block| block.len >= bytes);
    kept.unwrap_or_else(|| Aligned::zeroed(bytes.next_power_of_two()))
}

fn return_scratch(block: Aligned) {
    if !cfg!(exact_scratch) {
        SCRATCH.with_borrow_mut(|blocks| blocks.push(block));
    }
}
