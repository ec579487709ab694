//! A thread pool for many short parallel loops.
//!
//! Each thread, the caller among them, starts on its own run of tasks, which keeps neighbouring
//! data in one cache, and then takes what others have left, which evens out unequal cores. A loop
//! ends when its tasks do: nobody waits for a thread that never woke up.

use std::{
    any::Any,
    fmt,
    marker::PhantomData,
    ops::Range,
    panic::{self, AssertUnwindSafe},
    ptr,
    sync::{
        Arc, Condvar, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicIsize, AtomicPtr, AtomicU64, AtomicUsize, Ordering::*},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use crate::Isa;

/// Tasks for each thread when a loop may be cut anywhere: enough to even out unequal cores.
pub(crate) const TASKS_PER_THREAD: usize = 4;
/// How long a waiting thread stays awake. Waking a sleeper costs tens of microseconds.
const PATIENCE: Duration = Duration::from_micros(200);

/// Runs parallel loops without allocating. While one loop runs, others that are started, by its
/// own tasks or by other threads, run on their caller alone.
pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

struct Job<'a> {
    body: &'a (dyn Fn(usize) + Sync),
    tasks: usize,
    isa: Isa,
}

/// Keeps a counter off its neighbours' cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

#[derive(Default)]
struct Shared {
    /// For each thread, how many tasks of its run nobody has claimed.
    unclaimed: Box<[Padded<AtomicIsize>]>,
    unfinished: Padded<AtomicUsize>,
    /// Counts the loops started.
    epoch: Padded<AtomicUsize>,
    job: AtomicPtr<()>,
    busy: AtomicBool,
    closing: AtomicBool,
    is_timed: AtomicBool,
    loop_nanos: AtomicU64,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    started: Signal,
    finished: Signal,
}

impl Pool {
    /// A pool of `threads` threads, counting the caller; 0 means [`Pool::default_threads`].
    /// If the system refuses a thread, the others do its share.
    pub fn new(threads: usize) -> Self {
        let threads = if threads == 0 {
            Self::default_threads()
        } else {
            threads
        };
        let unclaimed = (0..threads).map(|_| Padded::default()).collect();
        let shared = Arc::new(Shared {
            unclaimed,
            ..Shared::default()
        });
        let spawn = |index: usize| {
            let shared = Arc::clone(&shared);
            let builder = thread::Builder::new().name(format!("milane-{index}"));
            builder.spawn(move || shared.serve(index)).ok()
        };
        let workers = (1..threads).map_while(spawn).collect();
        Self { shared, workers }
    }

    /// The pool that is only its caller, for running a kernel inside another loop's task.
    pub fn serial() -> &'static Self {
        static SERIAL: std::sync::OnceLock<Pool> = std::sync::OnceLock::new();
        SERIAL.get_or_init(|| Self::new(1))
    }

    /// The cores that this process may use; on Apple silicon, the performance cores.
    pub fn default_threads() -> usize {
        let all = thread::available_parallelism().map_or(1, usize::from);
        #[cfg(target_vendor = "apple")]
        let all = performance_cores().map_or(all, |cores| cores.min(all));
        all
    }

    /// How many threads work on a loop, counting the caller.
    pub fn threads(&self) -> usize {
        self.shared.unclaimed.len()
    }

    /// Starts or stops the clock behind [`Pool::loop_time`].
    pub fn time_loops(&self, is_on: bool) {
        self.shared.is_timed.store(is_on, Relaxed);
    }

    /// The time that timed loops have taken which were shared among threads.
    pub fn loop_time(&self) -> Duration {
        Duration::from_nanos(self.shared.loop_nanos.load(Relaxed))
    }

    /// Calls `body` with each of `0..tasks`, in no fixed order. A task's panic reaches the caller.
    pub fn run(&self, tasks: usize, body: impl Fn(usize) + Sync) {
        self.run_dyn(tasks, &body);
    }

    /// Cuts `0..len` into a few ranges for each thread, each but the last a multiple of `grain`.
    pub fn for_ranges(&self, len: usize, grain: usize, body: impl Fn(Range<usize>) + Sync) {
        let step = self.share(len, grain);
        self.run(len.div_ceil(step), |task| {
            body(task * step..len.min((task + 1) * step))
        });
    }

    /// Calls `body(start, chunk)` on pieces of `data` cut as [`Pool::for_ranges`] cuts them.
    pub fn for_chunks<T: Send>(
        &self,
        data: &mut [T],
        grain: usize,
        body: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let len = data.len();
        let data = Disjoint::new(data);
        self.for_ranges(len, grain, |range| {
            // SAFETY: the ranges do not overlap, and each is visited once.
            body(range.start, unsafe { data.slice(range) })
        });
    }

    /// How many tasks a loop that may be cut anywhere should have.
    pub fn tasks(&self) -> usize {
        match self.threads() {
            1 => 1,
            threads => threads * TASKS_PER_THREAD,
        }
    }

    /// The length of one task's share of `len` items: a positive multiple of `grain`.
    pub fn share(&self, len: usize, grain: usize) -> usize {
        len.div_ceil(self.tasks())
            .max(1)
            .next_multiple_of(grain.max(1))
    }

    fn run_dyn(&self, tasks: usize, body: &(dyn Fn(usize) + Sync)) {
        let shared = &*self.shared;
        if tasks < 2 || self.workers.is_empty() || shared.busy.swap(true, Acquire) {
            return (0..tasks).for_each(body);
        }
        let began = shared.is_timed.load(Relaxed).then(Instant::now);
        let job = Job {
            body,
            tasks,
            isa: Isa::current(),
        };
        shared
            .job
            .store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        shared.unfinished.0.store(tasks, Relaxed);
        for (owner, unclaimed) in shared.unclaimed.iter().enumerate() {
            unclaimed
                .0
                .store(shared.run_of(owner, tasks).len() as isize, Release);
        }
        shared.epoch.0.fetch_add(1, SeqCst);
        shared.started.notify();
        shared.work(0);
        shared
            .finished
            .wait_until(|| shared.unfinished.0.load(SeqCst) == 0);
        let panic = shared
            .panic
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
        if let Some(began) = began {
            shared
                .loop_nanos
                .fetch_add(began.elapsed().as_nanos() as u64, Relaxed);
        }
        shared.busy.store(false, Release);
        if let Some(payload) = panic {
            panic::resume_unwind(payload);
        }
    }
}

impl Shared {
    /// The tasks that thread `owner` starts on.
    fn run_of(&self, owner: usize, tasks: usize) -> Range<usize> {
        let threads = self.unclaimed.len();
        (owner * tasks).div_ceil(threads)..((owner + 1) * tasks).div_ceil(threads)
    }

    fn serve(&self, index: usize) {
        let mut seen = 0;
        while !self.closing.load(SeqCst) {
            self.started
                .wait_until(|| self.epoch.0.load(SeqCst) != seen);
            seen = self.epoch.0.load(SeqCst);
            self.work(index);
        }
    }

    /// Does thread `index`'s own tasks, then whatever is left of the others'.
    fn work(&self, index: usize) {
        let mut done = 0;
        for owner in (index..self.unclaimed.len()).chain(0..index) {
            let unclaimed = &self.unclaimed[owner].0;
            while unclaimed.load(Relaxed) > 0 {
                let left = unclaimed.fetch_sub(1, Acquire);
                if left <= 0 {
                    break;
                }
                // SAFETY: a claim succeeds only after its job is published, and the job's owner
                // does not return before this task is subtracted from `unfinished`, below.
                let job = unsafe { &*self.job.load(Relaxed).cast::<Job>() };
                let task = self.run_of(owner, job.tasks).end - left as usize;
                let call = AssertUnwindSafe(|| job.isa.scope(|| (job.body)(task)));
                if let Err(payload) = panic::catch_unwind(call) {
                    *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
                }
                done += 1;
            }
        }
        if done > 0 && self.unfinished.0.fetch_sub(done, SeqCst) == done {
            self.finished.notify();
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        self.shared.epoch.0.fetch_add(1, SeqCst);
        self.shared.started.notify();
        for worker in self.workers.drain(..) {
            // Workers catch their tasks' panics, so there is no error to pass on.
            let _ = worker.join();
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} threads)", self.threads())
    }
}

/// Waits by spinning, then by sleeping; free to notify while nobody sleeps.
#[derive(Default)]
struct Signal {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    wake: Condvar,
}

impl Signal {
    fn wait_until(&self, ready: impl Fn() -> bool) {
        let mut since = None;
        loop {
            for _ in 0..256 {
                if ready() {
                    return;
                }
                std::hint::spin_loop();
            }
            if since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                break;
            }
        }
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        self.sleepers.fetch_add(1, SeqCst);
        drop(self.wake.wait_while(guard, |()| !ready()));
        self.sleepers.fetch_sub(1, SeqCst);
    }

    fn notify(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            // Taking the lock waits out a thread that is between its last check and its sleep.
            drop(self.lock.lock());
            self.wake.notify_all();
        }
    }
}

#[cfg(target_vendor = "apple")]
fn performance_cores() -> Option<usize> {
    let mut cores: libc::c_int = 0;
    let mut size = size_of_val(&cores);
    let name = c"hw.perflevel0.physicalcpu".as_ptr();
    let value = (&raw mut cores).cast();
    // SAFETY: the name is a C string, and `size` is the size of the place that `value` points to.
    let status = unsafe { libc::sysctlbyname(name, value, &raw mut size, ptr::null_mut(), 0) };
    (status == 0 && cores > 0).then_some(cores as usize)
}

/// A mutable slice that the tasks of one loop share, each touching different elements.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it stands for `&mut [T]`, and its users promise that no two threads touch one element.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    /// Shares `data` until this value is dropped.
    pub fn new(data: &'a mut [T]) -> Self {
        Self {
            start: data.as_mut_ptr(),
            len: data.len(),
            borrow: PhantomData,
        }
    }

    /// The elements in `range`, which is checked against the length.
    ///
    /// # Safety
    /// No other live slice from this value may overlap `range`.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn slice(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in bounds, and the caller promises that it is theirs alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }

    /// The elements in `range`, which is checked against the length, for reading.
    ///
    /// # Safety
    /// No live result of [`Disjoint::slice`] may overlap `range`.
    #[inline(always)]
    pub unsafe fn view(&self, range: Range<usize>) -> &[T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in bounds, and the caller promises that nobody writes it.
        unsafe { std::slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }

    /// The elements in `range`, which is checked against the length, still shared.
    pub fn part(&self, range: Range<usize>) -> Disjoint<'_, T> {
        assert!(range.start <= range.end && range.end <= self.len);
        Disjoint {
            start: self.start.wrapping_add(range.start),
            len: range.len(),
            borrow: PhantomData,
        }
    }

    /// The first element's address, for strided writes.
    pub fn as_ptr(&self) -> *mut T {
        self.start
    }
}
