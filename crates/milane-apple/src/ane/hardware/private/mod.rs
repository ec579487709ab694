//! The driver: programs and requests over either route.

mod attributes;
mod classes;
mod errors;
mod model;
mod staging;

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use objc2::{msg_send, rc::Retained, runtime::AnyObject};
use objc2_foundation::{NSArray, NSNumber};
use parking_lot::Mutex;

use self::{classes::Classes, model::Model, staging::Staging};
use super::Route;
use crate::{
    Surface,
    ane::driver::{Bindings, Blob, DeviceInfo, Driver, Error, Interface, Program, Request},
    foundation::{contained, numbers, require_recent_system},
    surface::io_surface::{InFlight, Opaque},
};

/// A failed compile restarts a service that all processes share, and a burst of them stalls it.
const REST_AFTER_FAILURE: Duration = Duration::from_secs(if cfg!(objc_standin) { 0 } else { 15 });

/// The system limits compiles by process, so all drivers count together.
static COMPILES: AtomicUsize = AtomicUsize::new(0);

/// Held for each compile, load and unload. It keeps the time of the last failed compile.
static SERVICE: Mutex<Option<Instant>> = Mutex::new(None);

pub(super) struct Engine {
    classes: Classes,
    device: DeviceInfo,
}

impl Engine {
    pub(super) fn open(route: Route) -> Result<Engine, Error> {
        require_recent_system().map_err(Error::Unavailable)?;
        contained(Error::Unavailable, || {
            Ok(Engine {
                classes: Classes::find(route)?,
                device: classes::device()?,
            })
        })
    }
}

impl Driver for Engine {
    fn device(&self) -> &DeviceInfo {
        &self.device
    }

    fn load(&self, text: &str, blobs: &[Blob<'_>]) -> Result<Box<dyn Program>, Error> {
        let mut last_failure = SERVICE.lock();
        let (model, staging) = contained(Error::Load, || {
            let (model, staging) = Model::new(&self.classes, text, blobs)?;
            compile_and_load(&model, &mut last_failure)?;
            Ok((model, staging))
        })?;
        drop(last_failure);
        let mut loaded = Loaded {
            classes: self.classes,
            model,
            interface: Interface::default(),
            evaluating: Mutex::new(()),
            _staging: staging,
        };
        loaded.interface = contained(Error::Load, || {
            Ok(loaded
                .model
                .attributes()
                .map(|a| attributes::interface(&a))
                .unwrap_or_default())
        })?;
        Ok(Box::new(Arc::new(loaded)))
    }

    fn compiles(&self) -> usize {
        COMPILES.load(Ordering::Relaxed)
    }
}

/// Loads the system's cached compilation if it has a sound one, and compiles otherwise.
fn compile_and_load(model: &Model, last_failure: &mut Option<Instant>) -> Result<(), Error> {
    if model.is_compiled() {
        match model.load() {
            Err(Error::Load(reason)) => {
                log::debug!("a cached Neural Engine program is compiled again: {reason}");
                model.purge();
            }
            other => return other,
        }
    }
    if let Some(failed) = last_failure.take() {
        thread::sleep(REST_AFTER_FAILURE.saturating_sub(failed.elapsed()));
    }
    COMPILES.fetch_add(1, Ordering::Relaxed);
    model
        .compile()
        .inspect_err(|_| *last_failure = Some(Instant::now()))?;
    model.load()
}

struct Loaded {
    classes: Classes,
    model: Model,
    interface: Interface,
    evaluating: Mutex<()>,
    _staging: Staging,
}

// SAFETY: the model belongs to no thread, and `evaluating` admits one message to it at a time.
unsafe impl Send for Loaded {}
// SAFETY: as above.
unsafe impl Sync for Loaded {}

impl Drop for Loaded {
    fn drop(&mut self) {
        let _service = SERVICE.lock();
        // Releasing a model does not unload it.
        if let Err(error) = contained(Error::Load, || self.model.unload()) {
            log::warn!("a Neural Engine program was not unloaded: {error}");
        }
    }
}

impl Program for Arc<Loaded> {
    fn interface(&self) -> &Interface {
        &self.interface
    }

    fn request(&self, bindings: Bindings) -> Result<Box<dyn Request>, Error> {
        bindings.validate()?;
        let request = contained(Error::Binding, || new_request(&self.classes, &bindings))?;
        Ok(Box::new(Bound {
            program: self.clone(),
            request,
            bindings,
        }))
    }
}

fn new_request(classes: &Classes, bindings: &Bindings) -> Result<Retained<AnyObject>, Error> {
    let indices = |ports: &[(usize, Surface)]| numbers(ports.iter().map(|port| port.0));
    let inputs = surface_objects(classes, &bindings.inputs)?;
    let outputs = surface_objects(classes, &bindings.outputs)?;
    // SAFETY: `Classes::find` checked the types, and the two nil arguments are optional.
    let request: Option<Retained<AnyObject>> = unsafe {
        msg_send![
            classes.request,
            requestWithInputs: &*inputs,
            inputIndices: &*indices(&bindings.inputs),
            outputs: &*outputs,
            outputIndices: &*indices(&bindings.outputs),
            weightsBuffer: None::<&AnyObject>,
            perfStats: None::<&AnyObject>,
            procedureIndex: &*NSNumber::new_usize(bindings.procedure)
        ]
    };
    request.ok_or_else(|| Error::Binding("the system refused the request".into()))
}

fn surface_objects(
    classes: &Classes,
    ports: &[(usize, Surface)],
) -> Result<Retained<NSArray>, Error> {
    let wrap = |(index, surface): &(usize, Surface)| {
        let object: Option<Retained<AnyObject>> = surface.io_surface().and_then(|raw| {
            let raw = raw.cast::<Opaque>().as_ptr();
            // SAFETY: `Classes::find` checked the types, and the surface is live.
            unsafe { msg_send![classes.surface, objectWithIOSurface: raw] }
        });
        object.ok_or_else(|| Error::Binding(format!("port {index} needs an IOSurface")))
    };
    let objects = ports.iter().map(wrap).collect::<Result<Vec<_>, _>>()?;
    Ok(NSArray::from_retained_slice(&objects))
}

struct Bound {
    program: Arc<Loaded>,
    request: Retained<AnyObject>,
    bindings: Bindings,
}

// SAFETY: a request is immutable, and is used only under its program's `evaluating` lock.
unsafe impl Send for Bound {}
// SAFETY: as above.
unsafe impl Sync for Bound {}

impl Request for Bound {
    fn evaluate(&self) -> Result<(), Error> {
        let Bindings {
            inputs, outputs, ..
        } = &self.bindings;
        let _surfaces = InFlight::new(inputs.iter().map(|p| &p.1), outputs.iter().map(|p| &p.1));
        let _evaluating = self.program.evaluating.lock();
        contained(Error::Evaluate, || {
            self.program.model.evaluate(&self.request)
        })
    }
}
