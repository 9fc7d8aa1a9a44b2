//! The thread pool of a model: a [`Team`] with threads of its own.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use firesteel_ir::machine::Threads;
use firesteel_runtime::Team;

pub struct Pool {
    team: Arc<Team>,
    workers: Vec<JoinHandle<()>>,
    /// A forked child has none of the workers.
    process: u32,
}

impl Pool {
    /// `count` includes the calling thread.
    pub fn new(count: usize) -> Pool {
        let team = Arc::new(Team::new(count));
        let start = |index| {
            let team = team.clone();
            thread::Builder::new().name("firesteel".into()).spawn(move || team.serve(index)).ok()
        };
        let workers = (1..count).map_while(start).collect();
        Pool { team, workers, process: std::process::id() }
    }

    /// One thread for each core that the process may use. Two on one core would gain nothing.
    pub fn default_count() -> usize {
        num_cpus::get().min(num_cpus::get_physical())
    }
}

impl Threads for Pool {
    fn count(&self) -> usize {
        self.team.count()
    }

    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        self.team.run(tasks, task);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            self.team.close();
            self.workers.drain(..).for_each(|worker| drop(worker.join()));
        } else {
            self.workers.drain(..).for_each(std::mem::forget);
        }
    }
}
