//! Finds the private classes, and checks each method's types before any message is sent.

use std::ffi::{CStr, c_char, c_int, c_void};

use objc2::{
    encode::Encode,
    ffi, msg_send,
    rc::Retained,
    runtime::{AnyClass, AnyObject, Bool, Sel},
};
use objc2_foundation::NSString;

use crate::{
    Chip,
    ane::{
        Route,
        driver::{DeviceInfo, Error},
    },
    foundation::system_build,
};

const FRAMEWORK: &CStr =
    c"/System/Library/PrivateFrameworks/AppleNeuralEngine.framework/AppleNeuralEngine";

/// A class's name, and the selector (`+` for the class's own) and arm64 type encoding of each of
/// the methods that we need.
type Contract = (&'static CStr, &'static [(&'static CStr, &'static str)]);

const DESCRIPTOR: Contract = (
    c"_ANEInMemoryModelDescriptor",
    &[(c"+modelWithMILText:weights:optionsPlist:", "@@:@@@")],
);
const IN_MEMORY_MODEL: Contract = (
    c"_ANEInMemoryModel",
    &[
        (c"+inMemoryModelWithDescriptor:", "@@:@"),
        (c"-localModelPath", "@@:"),
        (c"-compileWithQoS:options:error:", "B@:I@^@"),
        (c"-loadWithQoS:options:error:", "B@:I@^@"),
        (c"-modelAttributes", "@@:"),
        (c"-evaluateWithQoS:options:request:error:", "B@:I@@^@"),
        (c"-unloadWithQoS:error:", "B@:I^@"),
    ],
);
const IN_MEMORY_CACHE: Contract = (
    c"_ANEInMemoryModel",
    &[
        (c"-compiledModelExists", "B@:"),
        (c"-purgeCompiledModel", "v@:"),
    ],
);
const CLIENT: Contract = (
    c"_ANEClient",
    &[
        (c"+sharedConnection", "@@:"),
        (c"-compiledModelExistsFor:", "B@:@"),
        (c"-purgeCompiledModel:", "v@:@"),
        (c"-compileModel:options:qos:error:", "B@:@@I^@"),
        (c"-loadModel:options:qos:error:", "B@:@@I^@"),
        (
            c"-evaluateWithModel:options:request:qos:error:",
            "B@:@@@I^@",
        ),
        (c"-unloadModel:options:qos:error:", "B@:@@I^@"),
    ],
);
const MODEL: Contract = (
    c"_ANEModel",
    &[(c"+modelAtURL:key:", "@@:@@"), (c"-modelAttributes", "@@:")],
);
const SURFACE: Contract = (
    c"_ANEIOSurfaceObject",
    &[(c"+objectWithIOSurface:", "@@:^{__IOSurface=}")],
);
const REQUEST: Contract = (
    c"_ANERequest",
    &[(
        c"+requestWithInputs:inputIndices:outputs:outputIndices:weightsBuffer:perfStats:procedureIndex:",
        "@@:@@@@@@@",
    )],
);
const DEVICE: Contract = (
    c"_ANEDeviceInfo",
    &[(c"+hasANE", "B@:"), (c"+aneArchitectureType", "@@:")],
);

/// Classes whose methods have the types that this driver sends.
#[derive(Clone, Copy)]
pub(super) struct Classes {
    pub(super) route: RouteClasses,
    pub(super) surface: &'static AnyClass,
    pub(super) request: &'static AnyClass,
}

#[derive(Clone, Copy)]
pub(super) enum RouteClasses {
    InMemory {
        descriptor: &'static AnyClass,
        model: &'static AnyClass,
        has_cache: bool,
    },
    Client {
        client: &'static AnyClass,
        model: &'static AnyClass,
    },
}

impl Classes {
    pub(super) fn find(route: Route) -> Result<Classes, Error> {
        unsafe extern "C" {
            fn dlopen(path: *const c_char, mode: c_int) -> *mut c_void;
        }
        const RTLD_NOW: c_int = 2;
        // SAFETY: the path is a C string. A failure shows below, as a missing class.
        unsafe { dlopen(FRAMEWORK.as_ptr(), RTLD_NOW) };
        let route = match route {
            Route::InMemory => RouteClasses::InMemory {
                descriptor: checked(DESCRIPTOR)?,
                model: checked(IN_MEMORY_MODEL)?,
                has_cache: checked(IN_MEMORY_CACHE).is_ok(),
            },
            Route::Client => RouteClasses::Client {
                client: checked(CLIENT)?,
                model: checked(MODEL)?,
            },
        };
        Ok(Classes {
            route,
            surface: checked(SURFACE)?,
            request: checked(REQUEST)?,
        })
    }
}

fn checked((name, methods): Contract) -> Result<&'static AnyClass, Error> {
    let unavailable = |what: String| {
        Error::Unavailable(format!(
            "this system's private class {} {what}",
            name.to_string_lossy()
        ))
    };
    let class = AnyClass::get(name).ok_or_else(|| unavailable("does not exist".into()))?;
    for &(selector, expected) in methods {
        let expected = expected.replace('B', &Bool::ENCODING.to_string());
        let method = selector.to_string_lossy();
        match encoding(class, selector) {
            Some(found) if found == expected => {}
            Some(found) => {
                return Err(unavailable(format!(
                    "has {method} with types {found}, not {expected}"
                )));
            }
            None => return Err(unavailable(format!("has no method {method}"))),
        }
    }
    Ok(class)
}

/// A method's type encoding, without its frame offsets.
fn encoding(class: &AnyClass, selector: &CStr) -> Option<String> {
    let name = Sel::register(&selector[1..]);
    let method = match selector.to_bytes()[0] {
        b'+' => class.class_method(name),
        _ => class.instance_method(name),
    }?;
    // SAFETY: the method is live, and the runtime returns null or a C string that it keeps.
    let types = unsafe {
        let types = ffi::method_getTypeEncoding(method);
        (!types.is_null()).then(|| CStr::from_ptr(types))?
    };
    Some(
        types
            .to_string_lossy()
            .replace(|c: char| c.is_ascii_digit(), ""),
    )
}

/// The engine's identity. The class that tells it is optional, so its absence is no error.
pub(super) fn device() -> Result<DeviceInfo, Error> {
    let architecture = match checked(DEVICE) {
        Ok(class) => architecture(class).ok_or_else(|| {
            Error::Unavailable("this machine has none, or is a virtual machine".into())
        })?,
        Err(_) => "unknown".into(),
    };
    let chip = Chip::from_architecture(&architecture);
    Ok(DeviceInfo {
        chip,
        architecture,
        build: system_build(),
        simulated: false,
    })
}

fn architecture(class: &AnyClass) -> Option<String> {
    // SAFETY: `checked` saw both methods with these types.
    let (present, name): (bool, Option<Retained<AnyObject>>) = unsafe {
        (
            msg_send![class, hasANE],
            msg_send![class, aneArchitectureType],
        )
    };
    Some(
        name.filter(|_| present)?
            .downcast::<NSString>()
            .ok()?
            .to_string(),
    )
}
