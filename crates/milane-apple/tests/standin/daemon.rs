//! What stands behind both routes: a compiler, its cache, and a device.
//!
//! Every program has the inputs `a` and `b` and the output `y`, and computes `a - b + w` on the
//! first byte of each, where `w` is the first byte of `weights/w.bin`, or 0.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering},
    },
};

use objc2::{rc::Retained, runtime::AnyObject};
use objc2_foundation::{NSArray, NSDictionary, NSError, NSNumber, NSString};

use crate::io_surface::IoSurface;

pub type Object = Retained<AnyObject>;
pub type Ports = Vec<(usize, Arc<IoSurface>)>;

/// How many stand-in objects and surfaces exist.
pub static LIVE: AtomicUsize = AtomicUsize::new(0);

pub struct Counted(());

impl Counted {
    pub fn new() -> Counted {
        LIVE.fetch_add(1, Ordering::Relaxed);
        Counted(())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        LIVE.fetch_sub(1, Ordering::Relaxed);
    }
}

#[derive(Clone, Copy)]
pub enum Fault {
    /// An error with this domain, code and text, and with an underlying error of the last text.
    Error(&'static str, isize, &'static str, &'static str),
    /// `NO`, with no error.
    Silent,
    #[cfg(feature = "catch-exceptions")]
    Exception,
}

#[derive(Default)]
pub struct Daemon {
    pub calls: Vec<&'static str>,
    pub compiled: BTreeSet<PathBuf>,
    pub loaded: usize,
    /// The next call of this name fails.
    pub fault: Option<(&'static str, Fault)>,
    pub garbled_attributes: bool,
    pub is_virtual_machine: bool,
}

pub fn daemon() -> MutexGuard<'static, Daemon> {
    static DAEMON: std::sync::LazyLock<Mutex<Daemon>> = std::sync::LazyLock::new(Mutex::default);
    DAEMON.lock().unwrap_or_else(PoisonError::into_inner)
}

type Outcome = Result<(), Option<Retained<NSError>>>;

fn enter(call: &'static str, qos: u32) -> Outcome {
    assert!(
        [9, 17, 21, 25, 33].contains(&qos),
        "{qos} is not a QoS class"
    );
    let fault = {
        let mut daemon = daemon();
        daemon.calls.push(call);
        daemon.fault.take_if(|fault| fault.0 == call)
    };
    match fault.map(|fault| fault.1) {
        None => Ok(()),
        Some(Fault::Silent) => Err(None),
        Some(Fault::Error(domain, code, text, cause)) => Err(Some(error(
            domain,
            code,
            text,
            Some(error("cause", 1, cause, None)),
        ))),
        #[cfg(feature = "catch-exceptions")]
        Some(Fault::Exception) => unsafe {
            let exception: Object = objc2::msg_send![
                objc2::class!(NSException),
                exceptionWithName: &*string("NSInvalidArgumentException"),
                reason: &*string("out of range"),
                userInfo: None::<&AnyObject>
            ];
            objc2::exception::throw(Retained::cast_unchecked(exception))
        },
    }
}

/// A model of either route.
pub struct Model {
    pub directory: PathBuf,
    /// The weight, while the model is loaded.
    loaded: Mutex<Option<u8>>,
    _live: Counted,
}

impl Model {
    pub fn new(directory: &Path) -> Model {
        Model {
            directory: directory.into(),
            loaded: Mutex::new(None),
            _live: Counted::new(),
        }
    }

    pub fn is_compiled(&self) -> bool {
        daemon().compiled.contains(&self.directory)
    }

    pub fn purge(&self) {
        daemon().calls.push("purge");
        daemon().compiled.remove(&self.directory);
    }

    pub fn compile(&self, qos: u32) -> Outcome {
        enter("compile", qos)?;
        assert!(
            fs::read(self.directory.join("model.mil"))
                .unwrap()
                .starts_with(b"program")
        );
        daemon().compiled.insert(self.directory.clone());
        Ok(())
    }

    pub fn load(&self, qos: u32) -> Outcome {
        enter("load", qos)?;
        assert!(self.is_compiled());
        let weight = fs::read(self.directory.join("weights/w.bin")).map_or(0, |bytes| bytes[0]);
        *self.loaded.lock().unwrap() = Some(weight);
        daemon().loaded += 1;
        Ok(())
    }

    pub fn unload(&self, qos: u32) -> Outcome {
        enter("unload", qos)?;
        assert!(self.loaded.lock().unwrap().take().is_some());
        daemon().loaded -= 1;
        Ok(())
    }

    pub fn evaluate(&self, qos: u32, inputs: &Ports, outputs: &Ports) -> Outcome {
        enter("evaluate", qos)?;
        let weight = self.loaded.lock().unwrap().unwrap();
        let port = |ports: &Ports, index| {
            let surface = ports.iter().find(|port| port.0 == index).unwrap().1.clone();
            assert!(
                surface.locks.lock().unwrap().is_empty(),
                "a surface is locked"
            );
            surface
        };
        let [b, a] = [0, 1].map(|index| port(inputs, index).bytes.lock().unwrap()[0]);
        port(outputs, 0).bytes.lock().unwrap()[0] = a - b + weight;
        Ok(())
    }

    /// The inputs are listed out of sorted order, so that only binding by name can work.
    pub fn attributes(&self) -> Object {
        if self.loaded.lock().unwrap().is_none() {
            return dictionary([]);
        }
        if daemon().garbled_attributes {
            let description = dictionary([
                (
                    "kANEFModelInputSymbolsArrayKey",
                    array([string("a"), number(1)]),
                ),
                ("kANEFModelProcedureNameToIDMapKey", array([])),
            ]);
            return dictionary([
                ("ANEFModelDescription", description),
                ("NetworkStatusList", number(3)),
            ]);
        }
        let procedure = dictionary([
            ("ANEFModelProcedureID", number(0)),
            (
                "ANEFModelInputSymbolIndexArray",
                array([number(0), number(1)]),
            ),
            ("ANEFModelOutputSymbolIndexArray", array([number(0)])),
        ]);
        let description = dictionary([
            (
                "kANEFModelInputSymbolsArrayKey",
                array([string("b"), string("a")]),
            ),
            (
                "kANEFModelOutputSymbolsArrayKey",
                array([string("y@output")]),
            ),
            (
                "kANEFModelProcedureNameToIDMapKey",
                dictionary([("main", number(0))]),
            ),
            ("ANEFModelProcedures", array([procedure])),
        ]);
        let port = |name, row| {
            let strides = [
                ("RowStride", row),
                ("PlaneStride", 2 * row),
                ("BatchStride", 6 * row),
            ];
            let [row, plane, batch] = strides.map(|(key, bytes)| (key, number(bytes)));
            dictionary([("Name", string(name)), row, plane, batch])
        };
        let network = dictionary([
            ("LiveInputList", array([port("a", 64), port("b", 128)])),
            ("LiveOutputList", array([port("y@output", 192)])),
        ]);
        dictionary([
            ("ANEFModelDescription", description),
            ("NetworkStatusList", array([network])),
        ])
    }
}

pub fn string(text: &str) -> Object {
    NSString::from_str(text).into()
}

pub fn number(value: usize) -> Object {
    NSNumber::new_usize(value).into()
}

pub fn array<const N: usize>(items: [Object; N]) -> Object {
    NSArray::from_retained_slice(&items).into()
}

pub fn dictionary<const N: usize>(entries: [(&str, Object); N]) -> Object {
    let keys = entries.each_ref().map(|entry| NSString::from_str(entry.0));
    NSDictionary::from_retained_objects(
        &keys.each_ref().map(|key| &**key),
        &entries.map(|entry| entry.1),
    )
    .into()
}

pub fn error(
    domain: &str,
    code: isize,
    text: &str,
    cause: Option<Retained<NSError>>,
) -> Retained<NSError> {
    let text = (
        &*NSError::NSLocalizedDescriptionKey().to_string(),
        string(text),
    );
    let info = match cause {
        Some(cause) => dictionary([text, ("NSUnderlyingError", cause.into())]),
        None => dictionary([text]),
    };
    unsafe {
        let info = Retained::cast_unchecked::<NSDictionary<NSString>>(info);
        NSError::errorWithDomain_code_userInfo(&NSString::from_str(domain), code, Some(&info))
    }
}
