//! Stand-ins for the IOSurface functions.

use std::{
    ptr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicPtr, Ordering},
    },
};

use objc2::{
    encode::{Encoding, RefEncode},
    rc::Retained,
};
use objc2_foundation::{NSDictionary, NSNumber, NSString};

use crate::daemon::Counted;

pub struct IoSurface {
    pub bytes: Mutex<Vec<u8>>,
    /// The options of each lock that is held.
    pub locks: Mutex<Vec<u32>>,
    /// Width, height, bytes per element, bytes per row and pixel format.
    pub geometry: [usize; 5],
    _live: Counted,
}

unsafe impl RefEncode for IoSurface {
    const ENCODING_REF: Encoding = Encoding::Pointer(&Encoding::Struct("__IOSurface", &[]));
}

pub unsafe fn retain(surface: *const IoSurface) -> Arc<IoSurface> {
    unsafe {
        Arc::increment_strong_count(surface);
        Arc::from_raw(surface)
    }
}

macro_rules! keys {
    ($($key:ident)*) => {
        $(#[unsafe(no_mangle)] static $key: AtomicPtr<NSString> = AtomicPtr::new(ptr::null_mut());)*

        pub fn make_keys() {
            $($key.store(Retained::into_raw(NSString::from_str(&stringify!($key)[1..])), Ordering::Relaxed);)*
        }
    };
}

keys!(kIOSurfaceWidth kIOSurfaceHeight kIOSurfaceBytesPerElement kIOSurfaceBytesPerRow kIOSurfaceAllocSize kIOSurfacePixelFormat);

#[unsafe(no_mangle)]
extern "C" fn IOSurfaceCreate(properties: &NSDictionary<NSString, NSNumber>) -> *const IoSurface {
    let get = |key| {
        properties
            .objectForKey(&NSString::from_str(&format!("IOSurface{key}")))
            .unwrap()
            .as_usize()
    };
    let geometry = [
        "Width",
        "Height",
        "BytesPerElement",
        "BytesPerRow",
        "PixelFormat",
    ]
    .map(get);
    let ([width, height, element, row, _], size) = (geometry, get("AllocSize"));
    if width * element > row || row * height > size || size > 1 << 30 {
        return ptr::null();
    }
    // Nothing promises that a new surface is clear.
    let bytes = Mutex::new(vec![0xAA; size]);
    Arc::into_raw(Arc::new(IoSurface {
        bytes,
        locks: Mutex::default(),
        geometry,
        _live: Counted::new(),
    }))
}

#[unsafe(no_mangle)]
extern "C" fn IOSurfaceGetAllocSize(surface: &IoSurface) -> usize {
    surface.bytes.lock().unwrap().len()
}

#[unsafe(no_mangle)]
extern "C" fn IOSurfaceGetBytesPerRow(surface: &IoSurface) -> usize {
    surface.geometry[3]
}

#[unsafe(no_mangle)]
extern "C" fn IOSurfaceGetWidth(surface: &IoSurface) -> usize {
    surface.geometry[0]
}

#[unsafe(no_mangle)]
extern "C" fn IOSurfaceGetHeight(surface: &IoSurface) -> usize {
    surface.geometry[1]
}

#[unsafe(no_mangle)]
extern "C" fn IOSurfaceGetPixelFormat(surface: &IoSurface) -> u32 {
    surface.geometry[4] as u32
}

#[unsafe(no_mangle)]
unsafe extern "C" fn CFRetain(surface: *const IoSurface) -> *const IoSurface {
    Arc::into_raw(unsafe { retain(surface) })
}

#[unsafe(no_mangle)]
extern "C" fn IOSurfaceGetBaseAddress(surface: &IoSurface) -> *mut u8 {
    surface.bytes.lock().unwrap().as_mut_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn IOSurfaceLock(surface: &IoSurface, options: u32, _seed: *mut u32) -> i32 {
    surface.locks.lock().unwrap().push(options);
    0
}

#[unsafe(no_mangle)]
extern "C" fn IOSurfaceUnlock(surface: &IoSurface, options: u32, _seed: *mut u32) -> i32 {
    assert_eq!(surface.locks.lock().unwrap().pop(), Some(options));
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn CFRelease(surface: *const IoSurface) {
    drop(unsafe { Arc::from_raw(surface) });
}
