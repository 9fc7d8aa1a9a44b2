//! Removes copies by letting a value share the memory of the one that it replaces.
//!
//! Three passes do this: for updates of dead buffers, for writes to inputs, and for kernel results
//! that can overwrite a dead operand. Each renames buffers, using the lists of readers and writers.

use cranelift_entity::SecondaryMap;
use firesteel_ir::schedule::Buffer;
use firesteel_ir::{Combine, Shapes, Size};

use crate::nest::{Nest, Sink};
use crate::order::{dependencies, successors};
use crate::task::{Action, Buffers, Task, Tasks, Uses, same_layout};

/// The source and target of a task that copies one whole buffer to another, each element to the same
/// address.
fn whole_copy(task: &Task, buffers: &Buffers) -> Option<(Buffer, Buffer)> {
    let [nest] = task.nests() else { return None };
    let source = nest.copied()?;
    let target = nest.targets[0].buffer;
    let is_whole = !nest.ordered && Size::product(&nest.extents) == buffers[target].numel();
    let (from, to) = (&buffers[source], &buffers[target]);
    let is_reshape =
        from.dtype == to.dtype && from.is_dense() && to.is_dense() && from.numel() == to.numel();
    (is_whole && (is_reshape || same_layout(from, to))).then_some((source, target))
}

/// The buffers that must not be overwritten: those in `given`, and those passed to or from a custom
/// operator, which may keep a reference to them.
fn kept<'a>(tasks: &[Task], given: impl Iterator<Item = &'a Buffer>) -> SecondaryMap<Buffer, bool> {
    let is_users = |task: &&Task| matches!(&task.action, Action::Call { op, .. } if op.is_custom());
    let seen = tasks
        .iter()
        .filter(is_users)
        .flat_map(|task| task.reads().into_iter().chain(task.writes()));
    let mut is_kept = SecondaryMap::new();
    given.copied().chain(seen).for_each(|buffer| is_kept[buffer] = true);
    is_kept
}

/// The leading tasks of `writers` that belong to one stage, and so are pieces of one job.
fn first_stage<'a>(tasks: &[Task], writers: &'a [usize]) -> &'a [usize] {
    let stage = |id: usize| tasks[id].nests().first().map(|nest| nest.stage);
    writers.chunk_by(|&a, &b| stage(a).is_some() && stage(a) == stage(b)).next().unwrap_or_default()
}

/// Updates a buffer in place instead of copying it first, if nothing needs its old contents.
pub fn reuse_dead_buffers(tasks: &mut Tasks, inputs: &[Buffer], outputs: &mut [Buffer]) {
    let Tasks { list, buffers, writes } = tasks;
    let uses = Uses::new(list);
    let is_kept =
        kept(list, inputs.iter().chain(&*outputs).chain(writes.iter().map(|(_, source)| source)));
    let mut home = SecondaryMap::<Buffer, Option<Buffer>>::new();
    for id in 0..list.len() {
        let Some((source, target)) = whole_copy(&list[id], buffers) else { continue };
        let [first, updates @ ..] = &uses.writers[target][..] else { continue };
        let first_update = first_stage(list, updates);
        let is_harmless = |&reader: &usize| {
            reader <= id || (first_update.contains(&reader) && list[reader].may_overwrite(source))
        };
        // The user sees an output's strides, even those of dimensions of size 1.
        let changes_strides =
            outputs.contains(&target) && buffers[home[source].unwrap_or(source)] != buffers[target];
        let is_dead = || !is_kept[source] && uses.readers[source].iter().all(is_harmless);
        if *first == id && !updates.is_empty() && !changes_strides && is_dead() {
            home[target] = home[source].or(Some(source));
            list[id].action = Action::Nothing;
        }
    }
    let rename = |buffer: Buffer| home[buffer].unwrap_or(buffer);
    list.iter_mut().for_each(|task| task.rename(rename));
    let finals = writes.iter_mut().map(|(_, source)| source);
    outputs.iter_mut().chain(finals).for_each(|buffer| *buffer = rename(*buffer));
}

/// Computes the final contents of mutated inputs directly into them, which saves a copy. That work
/// must be able to wait for every task that may fail and every reader of the old contents. Returns
/// each task's dependencies, including those waits. A `restorable` input need not wait for
/// failures.
pub fn write_inputs_directly(tasks: &mut Tasks, restorable: &[Buffer]) -> Vec<Vec<usize>> {
    let Tasks { list, buffers, writes } = tasks;
    let uses = Uses::new(list);
    let first_copy = list.len() - writes.len();
    let mut before = dependencies(list);
    // An empty barrier task runs after every task that may fail, and before every store to an
    // input.
    let barrier = list.len();
    before.push((0..barrier).filter(|&id| list[id].may_fail()).collect());
    before[first_copy..barrier].iter_mut().for_each(|earlier| earlier.push(barrier));
    list.push(Task { action: Action::Nothing, origin: Default::default() });
    let mut after = successors(&before);
    let mut home = SecondaryMap::<Buffer, Option<Buffer>>::new();
    let mut visited = vec![0; list.len()];
    for (copy, &(input, source)) in (first_copy..).zip(&*writes) {
        let writers = &uses.writers[source][..];
        let Some(&first) = writers.first() else { continue };
        let starts_as_input = whole_copy(&list[first], buffers) == Some((input, source));
        let stage = first_stage(list, &writers[usize::from(starts_as_input)..]);
        let is_other = |reader: &usize| !stage.contains(reader) && *reader != first;
        let mut blockers: Vec<usize> =
            uses.readers[input].iter().copied().filter(is_other).collect();
        if !restorable.contains(&input) {
            blockers.push(barrier);
        }
        let mut todo = stage.to_vec();
        while let Some(id) = todo.pop() {
            todo.extend(
                after[id]
                    .iter()
                    .filter(|&&next| std::mem::replace(&mut visited[next], copy + 1) != copy + 1),
            );
        }
        let is_result = matches!(&list[first].action, Action::Call { results, .. } if results.contains(&Some(source)));
        if is_result
            || blockers.iter().any(|&id| visited[id] == copy + 1)
            || !stage.iter().all(|&id| list[id].may_overwrite(input))
        {
            tracing::debug!(target: "fusion", "{input} is written by a copy: its new contents are needed too early");
            continue;
        }
        for &id in stage {
            before[id].extend(&blockers);
            blockers.iter().for_each(|&blocker| after[blocker].push(id));
        }
        home[source] = Some(input);
        for dropped in [copy].into_iter().chain(starts_as_input.then_some(first)) {
            list[dropped].action = Action::Nothing;
            before[dropped].clear();
        }
    }
    list.iter_mut().for_each(|task| task.rename(|buffer| home[buffer].unwrap_or(buffer)));
    before
}

/// Stores a kernel's result over an operand that the kernel is the last to read. The operand's
/// memory is already in the cache, and no new buffer is needed.
pub fn overwrite_dead_operands(
    shapes: &Shapes,
    steps: &mut [Task],
    buffers: &mut Buffers,
    inputs: &[Buffer],
    outputs: &mut [Buffer],
) {
    let uses = Uses::new(steps);
    let is_kept = kept(steps, inputs.iter().chain(&*outputs));
    let mut home = SecondaryMap::<Buffer, Option<Buffer>>::new();
    let mut is_result = SecondaryMap::<Buffer, bool>::new();
    let is_output: rustc_hash::FxHashSet<Buffer> = outputs.iter().copied().collect();
    for (id, step) in steps.iter_mut().enumerate() {
        if let Action::Call { results, .. } = &step.action {
            results.iter().flatten().for_each(|&result| is_result[result] = true);
        }
        let is_dead = |&buffer: &Buffer| {
            !is_kept[buffer]
                && uses.readers[buffer].last() == Some(&id)
                && uses.writers[buffer].last().is_some_and(|&last| last < id)
        };
        let is_fresh = |&buffer: &Buffer| {
            let lives_on = is_output.contains(&buffer) || uses.readers[buffer].last() > Some(&id);
            lives_on
                && uses.writers[buffer][0] == id
                && (!is_kept[buffer] || is_output.contains(&buffer))
        };
        let mut dead: Vec<Buffer> =
            step.reads().into_iter().filter(is_dead).map(|old| home[old].unwrap_or(old)).collect();
        let fresh: Vec<Buffer> = step.writes().into_iter().filter(is_fresh).collect();
        step.rename(|buffer| home[buffer].unwrap_or(buffer));
        let Action::Kernel(nests) = &mut step.action else { continue };
        for target in fresh {
            let new = &buffers[target];
            let fits = |&source: &Buffer| {
                let old = &buffers[source];
                let is_fixed = is_result[source] && is_output.contains(&target);
                let has_room = if is_fixed {
                    same_layout(old, new)
                } else {
                    (old.dtype, old.span()) == (new.dtype, new.span())
                };
                if has_room { stored_over(shapes, nests, target, source) } else { None }
            };
            let Some((place, shared)) =
                dead.iter().enumerate().find_map(|(place, source)| Some((place, fits(source)?)))
            else {
                continue;
            };
            let source = dead.remove(place);
            if is_output.contains(&target) {
                buffers[source] = new.clone();
            }
            *nests = shared;
            home[target] = Some(source);
            nests.retain(|nest| nest.copied() != Some(source) || nest.targets[0].buffer != source);
        }
        if nests.is_empty() {
            step.action = Action::Nothing;
        }
    }
    outputs.iter_mut().for_each(|output| *output = home[*output].unwrap_or(*output));
}

/// A kernel's nests with `target` renamed to `source`, if each element of `source` is read before
/// it is overwritten.
fn stored_over(
    shapes: &Shapes,
    nests: &[Nest],
    target: Buffer,
    source: Buffer,
) -> Option<Vec<Nest>> {
    let writes = |nest: &Nest| nest.targets.iter().any(|access| access.buffer == target);
    let [writer, later @ ..] = &nests[nests.iter().position(writes)?..] else { return None };
    let reads = |nest: &Nest| nest.loads().any(|load| load.buffer == source);
    let is_plain =
        matches!(writer.sink, Sink::Store(Combine::Replace)) && writer.may_overwrite(source);
    if !is_plain || later.iter().any(|nest| writes(nest) || reads(nest)) {
        return None;
    }
    let mut nests = nests.to_vec();
    nests
        .iter_mut()
        .for_each(|nest| nest.rename(|buffer| if buffer == target { source } else { buffer }));
    let writer = &nests[nests.len() - later.len() - 1];
    nests.iter().all(|nest| nest.can_share_grid_with(writer, shapes)).then_some(nests)
}
