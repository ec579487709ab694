//! One Neural Engine: its loaded programs, its budget and its counts.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use milane_graph::{Counters, Error, Result};
use milane_kernels::Pool;
use milane_mil::content_hash;
use parking_lot::Mutex;

use super::driver::{self, Blob, DeviceInfo, Driver};

/// Processes are reported to fail near 119 compiles, or near 128 loaded programs.
const MAX_COMPILES: usize = 100;
const MAX_LOADED: usize = 64;
const HEAVY_BYTES: usize = 32 << 20;

type Loaded = Arc<dyn driver::Program>;

/// A driver, with the programs that it has loaded. Share one among all the contexts of a process,
/// since the budget of programs is the process's.
pub struct Engine {
    driver: Arc<dyn Driver>,
    pool: Pool,
    library: Mutex<Library>,
    dispatches: AtomicU64,
    host_bytes: AtomicU64,
    device_bytes: AtomicU64,
    device_flops: AtomicU64,
    /// The bits of an f32, which order as magnitudes do.
    gradient_peak: AtomicU32,
}

#[derive(Default)]
struct Library {
    /// By content. A failure is kept too, so that it is not provoked twice.
    programs: HashMap<String, Result<Loaded, driver::Error>>,
    /// Those with large constants, which are not worth keeping idle.
    heavy: HashSet<String>,
    copies: Option<PathBuf>,
}

impl Library {
    fn unload_idle(&mut self, is_chosen: impl Fn(&String, &HashSet<String>) -> bool) {
        let is_idle = |program: &Loaded| Arc::strong_count(program) == 1;
        self.programs.retain(|name, program| {
            !(is_chosen(name, &self.heavy) && program.as_ref().is_ok_and(is_idle))
        });
    }
}

impl Engine {
    /// An engine that converts tensors on `threads` threads; 0 means every core.
    pub fn new(driver: Arc<dyn Driver>, threads: usize) -> Arc<Self> {
        Arc::new(Self {
            driver,
            pool: Pool::new(threads),
            library: Mutex::default(),
            dispatches: AtomicU64::default(),
            host_bytes: AtomicU64::default(),
            device_bytes: AtomicU64::default(),
            device_flops: AtomicU64::default(),
            gradient_peak: AtomicU32::default(),
        })
    }

    /// Which engine this is.
    pub fn device(&self) -> &DeviceInfo {
        self.driver.device()
    }

    /// From now on, writes each new program into a folder of its own under `directory`: as the
    /// MIL text and blobs that the engine gets, and as `model.mlpackage`.
    pub(super) fn write_programs_to(&self, directory: &Path) {
        self.library.lock().copies = Some(directory.to_owned());
    }

    /// Compiles and loads `program`, unless that has been done.
    pub(super) fn load(&self, program: &milane_mil::Program) -> Result<Loaded> {
        let text = program.to_text();
        let name = content_hash([text.source.as_bytes()]);
        let mut library = self.library.lock();
        if let Some(directory) = &library.copies {
            write_copy(program, &text, &directory.join(&name[..12]))?;
        }
        if let Some(known) = library.programs.get(&name) {
            return Ok(known.clone()?);
        }
        library.unload_idle(|name, heavy| heavy.contains(name));
        self.make_room(&mut library)?;
        let blobs = blobs(&text);
        let loaded = self.driver.load(&text.source, &blobs).map(Loaded::from);
        if blobs.iter().map(|blob| blob.bytes.len()).sum::<usize>() > HEAVY_BYTES {
            library.heavy.insert(name.clone());
        }
        library.programs.insert(name, loaded.clone());
        Ok(loaded?)
    }

    fn make_room(&self, library: &mut Library) -> Result<(), driver::Error> {
        let exhausted = |what| Err(driver::Error::Exhausted(what));
        if self.driver.compiles() >= MAX_COMPILES {
            return exhausted(format!("a process may compile {MAX_COMPILES} programs"));
        }
        let is_full = |library: &Library| library.programs.values().flatten().count() >= MAX_LOADED;
        if is_full(library) {
            library.unload_idle(|_, _| true);
        }
        if is_full(library) {
            return exhausted(format!("a process may hold {MAX_LOADED} programs"));
        }
        Ok(())
    }

    pub(super) fn pool(&self) -> &Pool {
        &self.pool
    }

    pub(super) fn count_host_bytes(&self, bytes: usize) {
        self.host_bytes.fetch_add(bytes as u64, Relaxed);
    }

    pub(super) fn count_dispatch(&self, flops: u64, bytes: u64) {
        self.dispatches.fetch_add(1, Relaxed);
        self.device_flops.fetch_add(flops, Relaxed);
        self.device_bytes.fetch_add(bytes, Relaxed);
    }

    pub(super) fn counters(&self) -> Counters {
        Counters {
            dispatches: self.dispatches.load(Relaxed),
            compiles: self.driver.compiles() as u64,
            host_bytes: self.host_bytes.load(Relaxed),
            device_bytes: self.device_bytes.load(Relaxed),
            device_flops: self.device_flops.load(Relaxed),
            ..Counters::default()
        }
    }

    pub(super) fn note_gradient_peak(&self, peak: f32) {
        self.gradient_peak.fetch_max(peak.abs().to_bits(), Relaxed);
    }

    pub(super) fn take_gradient_peak(&self) -> f32 {
        f32::from_bits(self.gradient_peak.swap(0, Relaxed))
    }
}

pub(super) fn blobs(text: &milane_mil::Text) -> Vec<Blob<'_>> {
    let files = text.weights.iter();
    files.map(|(name, bytes)| Blob { name, bytes }).collect()
}

fn write_copy(program: &milane_mil::Program, text: &milane_mil::Text, folder: &Path) -> Result<()> {
    let package = folder.join("model.mlpackage");
    if package.exists() {
        return Ok(());
    }
    let failure = |cause: String| Error::File {
        path: folder.to_owned(),
        cause,
    };
    text.write(folder)
        .map_err(|cause| failure(cause.to_string()))?;
    let written = program
        .to_package()
        .map_err(|cause| failure(cause.to_string()))?
        .write(&package);
    written.map_err(|cause| failure(cause.to_string()))
}

impl From<driver::Error> for Error {
    fn from(error: driver::Error) -> Self {
        match error {
            driver::Error::Unavailable(_) => Self::NotSupported(error.to_string()),
            _ => Self::Operation(error.to_string()),
        }
    }
}
