//! The functions that objc2 expects and GCC's Objective-C runtime lacks.

use std::{
    collections::BTreeSet,
    ffi::{CStr, CString, c_char, c_void},
    sync::Mutex,
};

type Id = *mut c_void;
type Text = *const c_char;

/// A selector, and the type encoding that its methods are made to report.
pub static CHANGED_ENCODING: Mutex<Option<(&CStr, &str)>> = Mutex::new(None);

unsafe extern "C" {
    fn sel_registerName(name: Text) -> Id;
    fn sel_getName(selector: Text) -> Text;
    fn objc_getClass(name: Text) -> Id;
    fn objc_msg_lookup(object: Id, selector: Id) -> unsafe extern "C" fn(Id, Id) -> Id;
}

unsafe fn send(object: Id, name: &CStr) -> Id {
    if object.is_null() {
        return object;
    }
    unsafe {
        let selector = sel_registerName(name.as_ptr());
        objc_msg_lookup(object, selector)(object, selector)
    }
}

macro_rules! forward {
    ($($function:ident => $selector:literal,)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $function(object: Id) -> Id {
            unsafe { send(object, $selector) }
        }
    )*};
}

forward! {
    objc_retain => c"retain",
    objc_retainAutoreleasedReturnValue => c"retain",
    objc_release => c"release",
    objc_autorelease => c"autorelease",
    objc_autoreleaseReturnValue => c"autorelease",
    objc_autoreleasePoolPop => c"release",
}

#[unsafe(no_mangle)]
unsafe extern "C" fn objc_autoreleasePoolPush() -> Id {
    unsafe { send(objc_getClass(c"NSAutoreleasePool".as_ptr()), c"new") }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn object_getClass(object: Id) -> Id {
    if object.is_null() {
        object
    } else {
        unsafe { *object.cast() }
    }
}

/// GCC writes `^rv`, which objc2 cannot parse, and makes `NSStringEncoding` unsigned.
#[unsafe(no_mangle)]
unsafe extern "C" fn method_getTypeEncoding(&[selector, types]: &[Text; 2]) -> Text {
    static KEPT: Mutex<BTreeSet<CString>> = Mutex::new(BTreeSet::new());
    let (name, types) = unsafe { (CStr::from_ptr(sel_getName(selector)), CStr::from_ptr(types)) };
    let mut types = types.to_string_lossy().replace("^r", "^");
    if name.to_bytes().ends_with(b"ncoding:") {
        types = types.replace('I', "i");
    }
    if let Some((_, changed)) = CHANGED_ENCODING
        .lock()
        .unwrap()
        .filter(|change| change.0 == name)
    {
        types = changed.into();
    }
    let (types, mut kept) = (CString::new(types).unwrap(), KEPT.lock().unwrap());
    kept.insert(types.clone());
    kept.get(&types).unwrap().as_ptr()
}
