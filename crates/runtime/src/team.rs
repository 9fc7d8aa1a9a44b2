//! Threads that wait for the tasks of many steps in a row.
//!
//! A run is hundreds of parallel steps of a few microseconds each. So task `i` always goes to worker
//! `i`, whose cache still holds its part of the last step, and workers spin for a while before they
//! sleep. A work-stealing pool offers neither, and OpenMP stops all its threads twice for each step.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, fence};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread::{self, Thread, ThreadId};
use std::time::{Duration, Instant};

use firesteel_ir::machine::Threads;

/// How long an idle worker looks for a task before it sleeps.
const SPIN_TIME: Duration = Duration::from_micros(500);
/// A spinning thread yields its core this often, in case the thread that it waits for needs it.
const SPINS_PER_YIELD: usize = 1024;

const IDLE: u8 = 0;
const OFFERED: u8 = 1;
const RUNNING: u8 = 2;
const CLOSED: u8 = 3;

type Task<'a> = &'a (dyn Fn(usize) + Sync);

/// What a worker is to do. The alignment prevents false sharing.
#[derive(Default)]
#[repr(align(128))]
struct Mailbox {
    state: AtomicU8,
    /// Points to the caller's [`Task`], while one is offered or running.
    task: AtomicPtr<()>,
    worker: OnceLock<Thread>,
}

impl Mailbox {
    fn wake(&self) {
        self.worker.get().inspect(|worker| worker.unpark());
    }
}

/// A task whose worker has not come is run by the caller.
pub struct Team {
    mailboxes: Vec<Mailbox>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    is_busy: AtomicBool,
}

impl Team {
    /// `count` includes the calling thread.
    pub fn new(count: usize) -> Team {
        let mailboxes = (1..count).map(|_| Mailbox::default()).collect();
        Team { mailboxes, panic: Mutex::default(), is_busy: false.into() }
    }

    /// Calls `lead` with a team that is made of `pool`, which runs a single job meanwhile. That must
    /// start with its first task, on the calling thread.
    pub fn gather<R>(pool: &dyn Threads, lead: impl FnOnce(&Team) -> R) -> R {
        struct OfCaller<T>(ThreadId, T);
        // SAFETY: only the thread that it names can reach the value.
        unsafe impl<T> Sync for OfCaller<T> {}
        impl<T> OfCaller<T> {
            fn get(&self) -> &T {
                assert!(thread::current().id() == self.0);
                &self.1
            }
        }
        let team = Team::new(pool.count());
        let call = OfCaller(thread::current().id(), (Cell::new(Some(lead)), Cell::new(None)));
        pool.run(team.count(), &|index| {
            if index > 0 {
                return team.serve(index);
            }
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                let (lead, result) = call.get();
                result.set(lead.take().map(|lead| lead(&team)));
            }));
            team.close();
            outcome.unwrap_or_else(|payload| resume_unwind(payload));
        });
        call.get().1.take().expect("the first task has run")
    }

    /// Makes the calling thread worker `index`, which is not 0, until the team is closed.
    pub fn serve(&self, index: usize) {
        let Mailbox { state, worker, .. } = &self.mailboxes[index - 1];
        worker.get_or_init(thread::current);
        // Either `close` sees this worker, or the worker sees that the team is closed.
        fence(SeqCst);
        let mut idle_since = None;
        while state.load(Relaxed) != CLOSED {
            if spin_until(|| matches!(state.load(Relaxed), OFFERED | CLOSED)) {
                self.take_and_run(index);
                idle_since = None;
            } else if idle_since.get_or_insert_with(Instant::now).elapsed() > SPIN_TIME {
                thread::park();
                idle_since = None;
            }
        }
    }

    /// Lets the workers go. Later jobs run on their callers' threads.
    pub fn close(&self) {
        assert!(!self.is_busy.swap(true, Acquire), "a team is closed once, and between jobs");
        self.mailboxes.iter().for_each(|mailbox| mailbox.state.store(CLOSED, Relaxed));
        fence(SeqCst);
        self.mailboxes.iter().for_each(Mailbox::wake);
    }

    /// Runs task `index`, unless another thread has taken it.
    fn take_and_run(&self, index: usize) {
        let Mailbox { state, task, .. } = &self.mailboxes[index - 1];
        if state.load(Relaxed) == OFFERED
            && state.compare_exchange(OFFERED, RUNNING, Acquire, Relaxed).is_ok()
        {
            // SAFETY: the caller of `run` waits for this mailbox, so its task is still there.
            self.run_one(unsafe { *task.load(Relaxed).cast::<Task>() }, index);
            state.store(IDLE, Release);
        }
    }

    fn run_one(&self, task: Task, index: usize) {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(|| task(index))) {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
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

impl Threads for Team {
    fn count(&self) -> usize {
        self.mailboxes.len() + 1
    }

    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        // While one call has the workers, the others do their own work.
        if tasks < 2 || self.is_busy.swap(true, Acquire) {
            return (0..tasks).for_each(task);
        }
        let mailboxes = &self.mailboxes[..tasks - 1];
        for mailbox in mailboxes {
            mailbox.task.store((&raw const task).cast_mut().cast(), Relaxed);
            mailbox.state.store(OFFERED, Release);
        }
        mailboxes.iter().for_each(Mailbox::wake);
        self.run_one(task, 0);
        (1..tasks).for_each(|index| self.take_and_run(index));
        while !spin_until(|| mailboxes.iter().all(|it| it.state.load(Acquire) == IDLE)) {}
        let panic = self.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        self.is_busy.store(false, Release);
        if let Some(payload) = panic {
            resume_unwind(payload);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use firesteel_ir::machine::ScopedThreads;

    use super::*;

    /// A pool that has been given no threads, as OpenMP's inside a parallel region.
    struct Sequential;

    impl Threads for Sequential {
        fn count(&self) -> usize {
            5
        }

        fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
            (0..tasks).for_each(task);
        }
    }

    fn check_jobs(team: &Team, jobs: usize) {
        for tasks in (0..=5).cycle().take(jobs) {
            let runs: [AtomicUsize; 5] = Default::default();
            team.run(tasks, &|index| _ = runs[index].fetch_add(1, Relaxed));
            assert!((0..5).all(|index| runs[index].load(Relaxed) == usize::from(index < tasks)));
        }
    }

    #[test]
    fn each_task_runs_once_for_each_of_several_callers() {
        Team::gather(&ScopedThreads(5), |team| {
            thread::scope(|scope| {
                (0..3).for_each(|_| drop(scope.spawn(|| check_jobs(team, 3000))))
            });
        });
    }

    #[test]
    fn workers_may_be_late_asleep_or_missing() {
        for jobs in 0..200 {
            Team::gather(&ScopedThreads(5), |team| check_jobs(team, jobs % 7));
        }
        Team::gather(&ScopedThreads(5), |team| {
            thread::sleep(40 * SPIN_TIME);
            check_jobs(team, 6);
            thread::sleep(40 * SPIN_TIME);
        });
        Team::gather(&Sequential, |team| check_jobs(team, 6));
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_team_goes_on() {
        Team::gather(&ScopedThreads(5), |team| {
            let fail = || team.run(3, &|index| assert_ne!(index, 2));
            assert!(catch_unwind(AssertUnwindSafe(fail)).is_err());
            check_jobs(team, 6);
        });
        assert!(
            catch_unwind(|| Team::gather(&ScopedThreads(3), |_| panic!("of the lead"))).is_err()
        );
    }
}
