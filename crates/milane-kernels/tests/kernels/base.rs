//! The pool and aligned memory.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use milane_kernels::{Aligned, Isa, Pool, with_scratch};

#[test]
fn every_task_runs_once_from_any_number_of_callers() {
    let pool = Pool::new(5);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                for tasks in 0..200 {
                    let counts: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                    pool.run(tasks, |task| {
                        pool.run(2, |_| _ = counts[task].fetch_add(1, Relaxed))
                    });
                    assert!(counts.iter().all(|count| count.load(Relaxed) == 2));
                }
            });
        }
    });
}

#[test]
fn a_panic_reaches_the_caller_and_the_pool_survives() {
    let pool = Pool::new(3);
    let failed = catch_unwind(AssertUnwindSafe(|| {
        pool.run(50, |task| assert_ne!(task, 40))
    }));
    assert!(failed.is_err());
    let mut data = vec![0; 1001];
    pool.for_chunks(&mut data, 7, |start, chunk| {
        chunk.iter_mut().zip(start..).for_each(|(x, i)| *x = i)
    });
    assert!(data.into_iter().eq(0..1001));
}

#[test]
fn tasks_run_at_their_callers_instruction_set() {
    let pool = Pool::new(3);
    let check = |_| {
        std::thread::yield_now();
        assert_eq!(Isa::current(), Isa::Scalar);
    };
    Isa::Scalar.scope(|| pool.run(100, check));
}

#[test]
fn memory_is_aligned_and_zero_and_too_much_is_refused() {
    for len in [1, 1000, 600_000] {
        let values = Aligned::<f32>::zeroed(len);
        assert!(values.len() == len && values.as_ptr().addr().is_multiple_of(64));
        assert!(values.iter().all(|&value| value == 0.0));
    }
    assert!(Aligned::<f32>::try_zeroed(usize::MAX / 5).is_none());
}

#[test]
fn nested_scratch_is_separate_and_reused() {
    let addresses = || {
        with_scratch(9, |a: &mut [u8]| {
            with_scratch(9, |b: &mut [u8]| (a.as_ptr(), b.as_ptr()))
        })
    };
    let first = addresses();
    assert_ne!(first.0, first.1);
    assert_eq!(first, addresses());
}
