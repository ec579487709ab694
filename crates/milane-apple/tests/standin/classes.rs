//! Stand-ins for the private classes, with the selectors and types that runtime headers and other
//! projects report.

use std::{
    env,
    hash::{DefaultHasher, Hash, Hasher},
    path::Path,
    sync::Arc,
};

use objc2::{
    AnyThread, ClassType, DefinedClass, define_class, msg_send,
    rc::Retained,
    runtime::{AnyObject, Bool, NSObject},
};
use objc2_foundation::{NSArray, NSData, NSDictionary, NSError, NSNumber, NSString, NSURL};

use crate::{
    daemon::{Counted, Model, Object, Ports, daemon, string},
    io_surface::{self, IoSurface},
};

type Dictionary = NSDictionary<NSString>;
type ErrorOut = *mut *mut NSError;

/// Makes each class known to the runtime by name.
pub fn register() {
    let _ = (
        Descriptor::class(),
        InMemoryModel::class(),
        Client::class(),
        FileModel::class(),
    );
    let _ = (
        SurfaceObject::class(),
        Request::class(),
        DeviceInfo::class(),
    );
}

/// An autoreleased instance, as a factory method returns.
macro_rules! instance {
    ($ivars:expr) => {{
        let this: Retained<Self> =
            unsafe { msg_send![super(Self::alloc().set_ivars($ivars)), init] };
        Retained::autorelease_ptr(this)
    }};
}

fn report(outcome: Result<(), Option<Retained<NSError>>>, out: ErrorOut) -> Bool {
    if let Err(Some(error)) = &outcome {
        unsafe { *out = Retained::autorelease_ptr(error.clone()) };
    }
    outcome.is_ok().into()
}

fn entry(dictionary: &Dictionary, key: &str) -> Object {
    dictionary.objectForKey(&NSString::from_str(key)).unwrap()
}

define_class!(
    #[unsafe(super(NSObject))]
    #[name = "_ANEInMemoryModelDescriptor"]
    #[ivars = (String, Counted)]
    struct Descriptor;

    impl Descriptor {
        #[unsafe(method(modelWithMILText:weights:optionsPlist:))]
        fn new(text: &AnyObject, weights: &Dictionary, _options: Option<&AnyObject>) -> *mut Self {
            let keys = weights.allKeys();
            for key in (0..keys.count()).map(|index| keys.objectAtIndex(index).to_string()) {
                assert!(key.starts_with("@model_path/weights/"));
                let blob: Retained<Dictionary> = unsafe { Retained::cast_unchecked(entry(weights, &key)) };
                assert_eq!(blob.count(), 2);
                assert_eq!(entry(&blob, "offset").downcast::<NSNumber>().unwrap().as_usize(), 0);
                assert!(entry(&blob, "data").downcast::<NSData>().is_ok());
            }
            let mut hasher = DefaultHasher::new();
            text.downcast_ref::<NSData>().unwrap().to_vec().hash(&mut hasher);
            instance!((format!("{0:016X}_{0:016X}_{0:016X}", hasher.finish()), Counted::new()))
        }
    }
);

define_class!(
    #[unsafe(super(NSObject))]
    #[name = "_ANEInMemoryModel"]
    #[ivars = Model]
    struct InMemoryModel;

    impl InMemoryModel {
        #[unsafe(method(inMemoryModelWithDescriptor:))]
        fn new(descriptor: &Descriptor) -> *mut Self {
            instance!(Model::new(&env::temp_dir().join(&descriptor.ivars().0)))
        }

        #[unsafe(method_id(localModelPath))]
        fn path(&self) -> Object {
            string(self.ivars().directory.to_str().unwrap())
        }

        #[unsafe(method(compiledModelExists))]
        fn exists(&self) -> bool {
            self.ivars().is_compiled()
        }

        #[unsafe(method(purgeCompiledModel))]
        fn purge(&self) {
            self.ivars().purge();
        }

        #[unsafe(method(compileWithQoS:options:error:))]
        fn compile(&self, qos: u32, _options: &Dictionary, error: ErrorOut) -> Bool {
            report(self.ivars().compile(qos), error)
        }

        #[unsafe(method(loadWithQoS:options:error:))]
        fn load(&self, qos: u32, _options: &Dictionary, error: ErrorOut) -> Bool {
            report(self.ivars().load(qos), error)
        }

        #[unsafe(method_id(modelAttributes))]
        fn attributes(&self) -> Object {
            self.ivars().attributes()
        }

        #[unsafe(method(evaluateWithQoS:options:request:error:))]
        fn evaluate(&self, qos: u32, _options: &Dictionary, request: &Request, error: ErrorOut) -> Bool {
            report(self.ivars().evaluate(qos, &request.ivars().0, &request.ivars().1), error)
        }

        #[unsafe(method(unloadWithQoS:error:))]
        fn unload(&self, qos: u32, error: ErrorOut) -> Bool {
            report(self.ivars().unload(qos), error)
        }
    }
);

define_class!(
    #[unsafe(super(NSObject))]
    #[name = "_ANEModel"]
    #[ivars = Model]
    struct FileModel;

    impl FileModel {
        #[unsafe(method(modelAtURL:key:))]
        fn new(url: &NSURL, _key: &NSString) -> *mut Self {
            assert!(url.absoluteString().unwrap().to_string().ends_with('/'), "not a directory's URL");
            instance!(Model::new(Path::new(&url.path().unwrap().to_string())))
        }

        #[unsafe(method_id(modelAttributes))]
        fn attributes(&self) -> Object {
            self.ivars().attributes()
        }
    }
);

define_class!(
    #[unsafe(super(NSObject))]
    #[name = "_ANEClient"]
    #[ivars = Counted]
    struct Client;

    impl Client {
        #[unsafe(method(sharedConnection))]
        fn shared() -> *mut Self {
            instance!(Counted::new())
        }

        #[unsafe(method(compiledModelExistsFor:))]
        fn exists(&self, model: &FileModel) -> bool {
            model.ivars().is_compiled()
        }

        #[unsafe(method(purgeCompiledModel:))]
        fn purge(&self, model: &FileModel) {
            model.ivars().purge();
        }

        #[unsafe(method(compileModel:options:qos:error:))]
        fn compile(&self, model: &FileModel, options: &Dictionary, qos: u32, error: ErrorOut) -> Bool {
            let option = |key| entry(options, key).downcast::<NSString>().unwrap().to_string();
            assert_eq!(option("kANEFModelType"), "kANEFModelMIL");
            assert_eq!(option("kANEFNetPlistFilenameKey"), "model.mil");
            report(model.ivars().compile(qos), error)
        }

        #[unsafe(method(loadModel:options:qos:error:))]
        fn load(&self, model: &FileModel, _options: &Dictionary, qos: u32, error: ErrorOut) -> Bool {
            report(model.ivars().load(qos), error)
        }

        #[unsafe(method(evaluateWithModel:options:request:qos:error:))]
        fn evaluate(&self, model: &FileModel, _options: &Dictionary, request: &Request, qos: u32, error: ErrorOut) -> Bool {
            report(model.ivars().evaluate(qos, &request.ivars().0, &request.ivars().1), error)
        }

        #[unsafe(method(unloadModel:options:qos:error:))]
        fn unload(&self, model: &FileModel, _options: &Dictionary, qos: u32, error: ErrorOut) -> Bool {
            report(model.ivars().unload(qos), error)
        }
    }
);

define_class!(
    #[unsafe(super(NSObject))]
    #[name = "_ANEIOSurfaceObject"]
    #[ivars = (Arc<IoSurface>, Counted)]
    struct SurfaceObject;

    impl SurfaceObject {
        #[unsafe(method(objectWithIOSurface:))]
        fn new(surface: *const IoSurface) -> *mut Self {
            let surface = unsafe { io_surface::retain(surface) };
            instance!((surface, Counted::new()))
        }
    }
);

define_class!(
    #[unsafe(super(NSObject))]
    #[name = "_ANERequest"]
    #[ivars = (Ports, Ports, Counted)]
    struct Request;

    impl Request {
        #[unsafe(method(requestWithInputs:inputIndices:outputs:outputIndices:weightsBuffer:perfStats:procedureIndex:))]
        fn new(
            inputs: &NSArray<SurfaceObject>,
            input_indices: &NSArray<NSNumber>,
            outputs: &NSArray<SurfaceObject>,
            output_indices: &NSArray<NSNumber>,
            weights: Option<&AnyObject>,
            statistics: Option<&AnyObject>,
            procedure: &AnyObject,
        ) -> *mut Self {
            assert!(weights.is_none() && statistics.is_none());
            assert_eq!(procedure.downcast_ref::<NSNumber>().unwrap().as_usize(), 0);
            instance!((ports(inputs, input_indices), ports(outputs, output_indices), Counted::new()))
        }
    }
);

fn ports(surfaces: &NSArray<SurfaceObject>, indices: &NSArray<NSNumber>) -> Ports {
    assert_eq!(surfaces.count(), indices.count());
    let port = |at| {
        (
            indices.objectAtIndex(at).as_usize(),
            surfaces.objectAtIndex(at).ivars().0.clone(),
        )
    };
    (0..surfaces.count()).map(port).collect()
}

define_class!(
    #[unsafe(super(NSObject))]
    #[name = "_ANEDeviceInfo"]
    struct DeviceInfo;

    impl DeviceInfo {
        #[unsafe(method(hasANE))]
        fn has_engine() -> bool {
            true
        }

        #[unsafe(method_id(aneArchitectureType))]
        fn architecture() -> Option<Object> {
            (!daemon().is_virtual_machine).then(|| string("h16g"))
        }
    }
);
