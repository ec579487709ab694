//! The messages of the two routes.
//!
//! Every `msg_send!` here goes to a class that `Classes::find` checked, with the checked types.

use std::{env, path::PathBuf};

use milane_mil::content_hash;
use objc2::{
    msg_send,
    rc::Retained,
    runtime::{AnyClass, AnyObject},
};
use objc2_foundation::{NSData, NSDictionary, NSNumber, NSString};

use super::{
    classes::{Classes, RouteClasses},
    errors::attempt,
    staging::{self, Staging},
};
use crate::{
    ane::driver::{Blob, Error},
    foundation::file_url,
};

/// Darwin's default quality-of-service class.
const QOS: u32 = 21;

type Object = Retained<AnyObject>;
type Dictionary = NSDictionary<NSString, AnyObject>;

pub(super) enum Model {
    InMemory { model: Object, has_cache: bool },
    Client { client: Object, model: Object },
}

impl Model {
    /// The model, and its files where the compiler will look for them.
    pub(super) fn new(
        classes: &Classes,
        text: &str,
        blobs: &[Blob<'_>],
    ) -> Result<(Model, Staging), Error> {
        match classes.route {
            RouteClasses::InMemory {
                descriptor,
                model,
                has_cache,
            } => {
                let (model, directory) = in_memory_model(descriptor, model, text, blobs)?;
                let staging = Staging::write(directory, text, blobs)?;
                Ok((Model::InMemory { model, has_cache }, staging))
            }
            RouteClasses::Client { client, model } => {
                let files = blobs
                    .iter()
                    .flat_map(|blob| [blob.name.as_bytes(), blob.bytes]);
                let name = content_hash([text.as_bytes()].into_iter().chain(files));
                let directory = env::temp_dir().join(format!("milane-ane-{name}"));
                let staging = Staging::write(directory.clone(), text, blobs)?;
                // Foundation makes a directory's URL only of a path that exists.
                let (url, key) = (file_url(&directory), NSString::from_str(&name));
                // SAFETY: see the module's note.
                let (client, model) = unsafe {
                    (
                        msg_send![client, sharedConnection],
                        msg_send![model, modelAtURL: &*url, key: &*key],
                    )
                };
                let (client, model) = (made(client, "connection")?, made(model, "model")?);
                Ok((Model::Client { client, model }, staging))
            }
        }
    }

    pub(super) fn is_compiled(&self) -> bool {
        // SAFETY: see the module's note.
        unsafe {
            match self {
                Model::InMemory { model, has_cache } => {
                    *has_cache && msg_send![model, compiledModelExists]
                }
                Model::Client { client, model } => {
                    msg_send![client, compiledModelExistsFor: &**model]
                }
            }
        }
    }

    /// Forgets the compilation that [`Self::is_compiled`] found.
    pub(super) fn purge(&self) {
        // SAFETY: see the module's note. A compilation is found only where both methods exist.
        unsafe {
            match self {
                Model::InMemory { model, .. } => msg_send![model, purgeCompiledModel],
                Model::Client { client, model } => msg_send![client, purgeCompiledModel: &**model],
            }
        }
    }

    pub(super) fn compile(&self) -> Result<(), Error> {
        // SAFETY: see the module's note.
        attempt(Error::Compile, |error| unsafe {
            match self {
                Model::InMemory { model, .. } => {
                    msg_send![model, compileWithQoS: QOS, options: &*Dictionary::new(), error: error]
                }
                Model::Client { client, model } => {
                    let options = dictionary([
                        ("kANEFModelType", NSString::from_str("kANEFModelMIL").into()),
                        (
                            "kANEFNetPlistFilenameKey",
                            NSString::from_str(staging::TEXT_FILE).into(),
                        ),
                    ]);
                    msg_send![client, compileModel: &**model, options: &*options, qos: QOS, error: error]
                }
            }
        })
    }

    pub(super) fn load(&self) -> Result<(), Error> {
        let options = &*Dictionary::new();
        // SAFETY: see the module's note.
        attempt(Error::Load, |error| unsafe {
            match self {
                Model::InMemory { model, .. } => {
                    msg_send![model, loadWithQoS: QOS, options: options, error: error]
                }
                Model::Client { client, model } => {
                    msg_send![client, loadModel: &**model, options: options, qos: QOS, error: error]
                }
            }
        })
    }

    pub(super) fn attributes(&self) -> Option<Object> {
        let (Model::InMemory { model, .. } | Model::Client { model, .. }) = self;
        // SAFETY: see the module's note.
        unsafe { msg_send![model, modelAttributes] }
    }

    pub(super) fn evaluate(&self, request: &AnyObject) -> Result<(), Error> {
        let options = &*Dictionary::new();
        // SAFETY: see the module's note.
        attempt(Error::Evaluate, |error| unsafe {
            match self {
                Model::InMemory { model, .. } => {
                    msg_send![model, evaluateWithQoS: QOS, options: options, request: request, error: error]
                }
                Model::Client { client, model } => msg_send![
                    client,
                    evaluateWithModel: &**model,
                    options: options,
                    request: request,
                    qos: QOS,
                    error: error
                ],
            }
        })
    }

    pub(super) fn unload(&self) -> Result<(), Error> {
        // SAFETY: see the module's note.
        attempt(Error::Load, |error| unsafe {
            match self {
                Model::InMemory { model, .. } => msg_send![model, unloadWithQoS: QOS, error: error],
                Model::Client { client, model } => {
                    msg_send![client, unloadModel: &**model, options: &*Dictionary::new(), qos: QOS, error: error]
                }
            }
        })
    }
}

fn in_memory_model(
    descriptor_class: &AnyClass,
    model_class: &AnyClass,
    text: &str,
    blobs: &[Blob<'_>],
) -> Result<(Object, PathBuf), Error> {
    let text = NSData::with_bytes(text.as_bytes());
    let weights = dictionary(blobs.iter().map(|blob| {
        // The framework saves an entry's first value as a file, so these keys must stay as they are.
        let entry = dictionary([
            ("offset", NSNumber::new_usize(0).into()),
            ("data", NSData::with_bytes(blob.bytes).into()),
        ]);
        (
            format!("@model_path/{}/{}", staging::WEIGHTS_DIRECTORY, blob.name),
            entry.into(),
        )
    }));
    // SAFETY: see the module's note. The options are optional.
    let (model, path) = unsafe {
        let descriptor = msg_send![
            descriptor_class,
            modelWithMILText: &*text,
            weights: &*weights,
            optionsPlist: None::<&AnyObject>
        ];
        let descriptor = made(descriptor, "descriptor")?;
        let model = made(
            msg_send![model_class, inMemoryModelWithDescriptor: &*descriptor],
            "model",
        )?;
        let path = made(msg_send![&model, localModelPath], "model path")?;
        (model, path)
    };
    // The directory is deleted afterwards, so it must be the model's own.
    let directory = path
        .downcast::<NSString>()
        .ok()
        .map(|path| PathBuf::from(path.to_string()));
    let is_own = |path: &PathBuf| {
        path.is_absolute() && path.file_name().is_some_and(|name| name.len() >= 32)
    };
    let directory = directory.filter(is_own);
    Ok((
        model,
        directory.ok_or_else(|| Error::Load("the model's path is not named by its hash".into()))?,
    ))
}

fn made(object: Option<Object>, what: &str) -> Result<Object, Error> {
    object.ok_or_else(|| Error::Load(format!("the system made no {what}")))
}

fn dictionary(
    entries: impl IntoIterator<Item = (impl AsRef<str>, Object)>,
) -> Retained<Dictionary> {
    let (keys, values): (Vec<_>, Vec<_>) = entries
        .into_iter()
        .map(|(key, value)| (NSString::from_str(key.as_ref()), value))
        .unzip();
    let keys: Vec<&NSString> = keys.iter().map(|key| &**key).collect();
    NSDictionary::from_retained_objects(&keys, &values)
}
