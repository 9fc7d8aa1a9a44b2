//! The thread pool of a model.
//!
//! A run is hundreds of parallel steps of a few microseconds each. So task `i` always goes to worker
//! `i`, whose cache still holds its part of the last step, and workers spin for a while before they
//! sleep. A work-stealing pool offers neither.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use firesteel_ir::machine::Threads;

use crate::host::lock;

/// How long an idle worker looks for a task before it sleeps.
const SPIN_TIME: Duration = Duration::from_micros(500);
/// A spinning thread yields its core this often, in case the thread that it waits for needs it.
const SPINS_PER_YIELD: usize = 1024;

const IDLE: u8 = 0;
const OFFERED: u8 = 1;
const RUNNING: u8 = 2;

type Task<'a> = &'a (dyn Fn(usize) + Sync);

/// The state of one worker's task. The alignment prevents false sharing.
#[derive(Default)]
#[repr(align(128))]
struct Mailbox(AtomicU8);

struct Shared {
    mailboxes: Vec<Mailbox>,
    /// Points to the caller's [`Task`], while any mailbox is not idle.
    task: AtomicPtr<()>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    is_busy: AtomicBool,
    is_closed: AtomicBool,
}

pub struct Pool {
    shared: Arc<Shared>,
    /// A task whose worker could not be started is run by the caller.
    workers: Vec<JoinHandle<()>>,
    /// A forked child has none of the workers.
    process: u32,
}

impl Pool {
    /// `count` includes the calling thread.
    pub fn new(count: usize) -> Pool {
        let shared = Arc::new(Shared {
            mailboxes: (1..count).map(|_| Mailbox::default()).collect(),
            task: AtomicPtr::default(),
            panic: Mutex::default(),
            is_busy: false.into(),
            is_closed: false.into(),
        });
        let start = |index| {
            let shared = shared.clone();
            thread::Builder::new().name("firesteel".into()).spawn(move || shared.work(index)).ok()
        };
        let workers = (1..count).map_while(start).collect();
        Pool { shared, workers, process: std::process::id() }
    }

    /// One thread for each core that the process may use. Two on one core would gain nothing.
    pub fn default_count() -> usize {
        num_cpus::get().min(num_cpus::get_physical())
    }
}

impl Shared {
    fn work(&self, index: usize) {
        let mailbox = &self.mailboxes[index - 1].0;
        let mut idle_since = Instant::now();
        while !self.is_closed.load(Relaxed) {
            if spin_until(|| mailbox.load(Relaxed) == OFFERED) {
                self.take_and_run(index);
                idle_since = Instant::now();
            } else if idle_since.elapsed() > SPIN_TIME {
                thread::park();
                idle_since = Instant::now();
            }
        }
    }

    /// Runs task `index`, unless another thread has taken it.
    fn take_and_run(&self, index: usize) {
        let mailbox = &self.mailboxes[index - 1].0;
        if mailbox.compare_exchange(OFFERED, RUNNING, Acquire, Relaxed).is_ok() {
            // SAFETY: the caller of `run` waits for this mailbox, so its task is still there.
            self.run_one(unsafe { *self.task.load(Relaxed).cast::<Task>() }, index);
            mailbox.store(IDLE, Release);
        }
    }

    fn run_one(&self, task: Task, index: usize) {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(|| task(index))) {
            *lock(&self.panic) = Some(payload);
        }
    }
}

/// Spins for some microseconds, and says whether `is_ready` came true.
fn spin_until(is_ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS_PER_YIELD {
        if is_ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    thread::yield_now();
    false
}

impl Threads for Pool {
    fn count(&self) -> usize {
        self.shared.mailboxes.len() + 1
    }

    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        let shared = &*self.shared;
        // While one call has the workers, the others do their own work.
        if tasks < 2 || shared.is_busy.swap(true, Acquire) {
            return (0..tasks).for_each(task);
        }
        let mailboxes = &shared.mailboxes[..tasks - 1];
        shared.task.store((&raw const task).cast_mut().cast(), Relaxed);
        mailboxes.iter().for_each(|mailbox| mailbox.0.store(OFFERED, Release));
        self.workers.iter().take(tasks - 1).for_each(|worker| worker.thread().unpark());
        shared.run_one(task, 0);
        (1..tasks).for_each(|index| shared.take_and_run(index));
        while !spin_until(|| mailboxes.iter().all(|mailbox| mailbox.0.load(Acquire) == IDLE)) {}
        let panic = lock(&shared.panic).take();
        shared.is_busy.store(false, Release);
        if let Some(payload) = panic {
            resume_unwind(payload);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Relaxed);
        for worker in self.workers.drain(..) {
            if self.process == std::process::id() {
                worker.thread().unpark();
                drop(worker.join());
            } else {
                std::mem::forget(worker);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[test]
    fn each_task_runs_once_for_each_of_several_callers() {
        let pool = Pool::new(5);
        let call = || {
            for tasks in (0..=5).cycle().take(3000) {
                let runs: [AtomicUsize; 5] = Default::default();
                pool.run(tasks, &|index| _ = runs[index].fetch_add(1, Relaxed));
                assert!(
                    (0..5).all(|index| runs[index].load(Relaxed) == usize::from(index < tasks))
                );
            }
        };
        thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(call))));
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
        let pool = Pool::new(3);
        let fail = || pool.run(3, &|index| assert_ne!(index, 2));
        assert!(catch_unwind(AssertUnwindSafe(fail)).is_err());
        let runs = AtomicUsize::new(0);
        pool.run(3, &|_| _ = runs.fetch_add(1, Relaxed));
        assert_eq!(runs.into_inner(), 3);
    }
}
