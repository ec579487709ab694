//! macOS's private `libIOReport`. It is opened at run time, so a system without it loses only the
//! power readings. Its Core Foundation values are used as the Foundation objects that they also are.

use std::ffi::c_void;
use std::ptr;

use libloading::Library;
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::AnyObject;
use objc2_foundation::{NSArray, NSDictionary, NSString, ns_string};

use super::Channel;

type Object = *mut AnyObject;
type Absent = *const c_void;
type CopyChannels = unsafe extern "C" fn(&NSString, Absent, u64, u64, u64) -> Object;
type Subscribe = unsafe extern "C" fn(Absent, &AnyObject, &mut Object, u64, Absent) -> Object;
type Sample = unsafe extern "C" fn(&AnyObject, &AnyObject, Absent) -> Object;
type GetText = unsafe extern "C" fn(&AnyObject) -> *const NSString;
type GetInteger = unsafe extern "C" fn(&AnyObject, i32) -> i64;

/// A subscription to the energy counters.
pub(super) struct Subscription {
    handle: Retained<AnyObject>,
    channels: Retained<AnyObject>,
    sample: Sample,
    name: GetText,
    unit: GetText,
    value: GetInteger,
    /// Last, so that it outlives the objects.
    _library: Library,
}

// SAFETY: Core Foundation objects belong to no thread, and only one uses these at a time.
unsafe impl Send for Subscription {}

impl Subscription {
    pub fn open() -> Option<Self> {
        // SAFETY: the library is the system's own. The types are those of its functions, and the
        // two named Copy and Create give an object that we own, or null.
        autoreleasepool(|_| unsafe {
            let library = Library::new("/usr/lib/libIOReport.dylib").ok()?;
            let copy: CopyChannels = *library.get(b"IOReportCopyChannelsInGroup").ok()?;
            let subscribe: Subscribe = *library.get(b"IOReportCreateSubscription").ok()?;
            let group = Retained::from_raw(copy(ns_string!("Energy Model"), ptr::null(), 0, 0, 0))?;
            let channels: Retained<AnyObject> = objc2::msg_send![&group, mutableCopy];
            let handle = subscribe(ptr::null(), &channels, &mut ptr::null_mut(), 0, ptr::null());
            Some(Self {
                handle: Retained::from_raw(handle)?,
                channels,
                sample: *library.get(b"IOReportCreateSamples").ok()?,
                name: *library.get(b"IOReportChannelGetChannelName").ok()?,
                unit: *library.get(b"IOReportChannelGetUnitLabel").ok()?,
                value: *library.get(b"IOReportSimpleGetIntegerValue").ok()?,
                _library: library,
            })
        })
    }

    pub fn read(&self) -> Option<Vec<Channel>> {
        autoreleasepool(|_| {
            // SAFETY: the subscription was made for these channels, and we own the sample.
            let sample = unsafe {
                Retained::from_raw((self.sample)(&self.handle, &self.channels, ptr::null()))?
            };
            let list = sample
                .downcast_ref::<NSDictionary>()?
                .objectForKey(ns_string!("IOReportChannels"))?;
            // SAFETY: each item is a channel of the sample, which keeps its strings alive.
            let channel = |item: Retained<AnyObject>| unsafe {
                Some(Channel {
                    name: (self.name)(&item).as_ref()?.to_string(),
                    unit: (self.unit)(&item).as_ref()?.to_string(),
                    value: (self.value)(&item, 0),
                })
            };
            Some(
                list.downcast_ref::<NSArray>()?
                    .iter()
                    .filter_map(channel)
                    .collect(),
            )
        })
    }
}
