//! Which tasks must precede which, and an order that obeys them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use cranelift_entity::SecondaryMap;
use firesteel_ir::schedule::Buffer;
use firesteel_ir::{Effect, Shapes, TensorMeta};

use crate::task::{Task, Tasks};

/// For each task, those that must come directly before it.
pub fn dependencies(tasks: &[Task]) -> Vec<Vec<usize>> {
    let mut writer = SecondaryMap::<Buffer, Option<usize>>::new();
    let mut readers = SecondaryMap::<Buffer, Vec<usize>>::new();
    let (mut last_effect, mut failing) = (None, Vec::new());
    let mut all = Vec::new();
    for (id, task) in tasks.iter().enumerate() {
        let mut before = Vec::new();
        for buffer in task.reads() {
            before.extend(writer[buffer]);
            readers[buffer].push(id);
        }
        for buffer in task.writes() {
            before.extend(writer[buffer].replace(id));
            before.append(&mut readers[buffer]);
        }
        if let Some(effect) = task.effect() {
            before.extend(last_effect.replace(id));
            // Eager would not have reached the effect after a failure.
            if effect == Effect::Ordered {
                before.append(&mut failing);
            }
        }
        if task.may_fail() {
            failing.push(id);
        }
        before.retain(|&other| other != id);
        before.sort_unstable();
        before.dedup();
        all.push(before);
    }
    all
}

pub fn successors(before: &[Vec<usize>]) -> Vec<Vec<usize>> {
    let mut after = vec![Vec::new(); before.len()];
    for (id, earlier) in before.iter().enumerate() {
        earlier.iter().for_each(|&other| after[other].push(id));
    }
    after
}

pub fn bytes(shapes: &Shapes, meta: &TensorMeta) -> i64 {
    meta.sizes.iter().map(|size| shapes.hint(size)).product::<i64>() * meta.dtype.bytes() as i64
}

/// The program's own order, except that a task which frees little memory waits until its result is needed.
pub fn order(shapes: &Shapes, tasks: &Tasks, before: &[Vec<usize>]) -> Vec<usize> {
    let Tasks { list: tasks, buffers, .. } = tasks;
    let after = successors(before);
    let mut waiting: Vec<usize> = before.iter().map(Vec::len).collect();
    let mut ready: BinaryHeap<_> = (0..tasks.len()).filter(|&id| waiting[id] == 0).map(Reverse).collect();
    let mut order = Vec::new();
    let mut is_temporary = SecondaryMap::<Buffer, bool>::new();
    while let Some(Reverse(id)) = ready.pop() {
        order.push(id);
        tasks[id].writes().into_iter().for_each(|buffer| is_temporary[buffer] = true);
        for &next in &after[id] {
            waiting[next] -= 1;
            if waiting[next] == 0 {
                ready.push(Reverse(next));
            }
        }
    }
    let mut due = vec![0; tasks.len()];
    let mut is_read_later = SecondaryMap::<Buffer, bool>::new();
    for (position, &id) in order.iter().enumerate().rev() {
        let (task, size) = (&tasks[id], |buffer: Buffer| bytes(shapes, &buffers[buffer]));
        let is_freed = |&buffer: &Buffer| !std::mem::replace(&mut is_read_later[buffer], true) && is_temporary[buffer];
        let freed: i64 = task.reads().into_iter().filter(is_freed).map(size).sum();
        let can_wait = 2 * freed < task.writes().into_iter().map(size).sum() && task.effect().is_none();
        due[id] = after[id].iter().map(|&next| due[next]).min().filter(|_| can_wait).unwrap_or(position);
    }
    order.sort_by_key(|&id| due[id]);
    order
}
