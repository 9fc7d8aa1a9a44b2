//! Loop fusion: greedily merges tasks that touch the same buffer into kernels, largest buffer
//! first.
//!
//! Two tasks are aligned by a buffer that both touch. Axes along which both step through it equally
//! stay on the grid, and the others move into loops. The merge is legal if no point of the new grid
//! touches an element that another point stores.

use std::cmp::Reverse;

use firesteel_ir::schedule::Buffer;
use firesteel_ir::{Shapes, Size};
use rustc_hash::FxHashSet;

use crate::Target;
use crate::columns::by_rows;
use crate::index::{Index, SubAxis};
use crate::memory::LiveBytes;
use crate::nest::{Access, Nest};
use crate::task::{Action, Buffers, Task, Tasks, Uses};

/// Limits on one kernel, beyond which it would run out of registers and prefetch streams.
const MAX_NESTS: usize = 48;
const MAX_EXPRS: usize = 512;
/// How many of a buffer's earlier readers, and of its earlier writers, a task tries to merge with.
const MAX_PARTNERS: usize = 4;
/// How far apart in the order two tasks may be. Merging takes time in proportion, and keeps buffers
/// alive for longer.
const MAX_PRODUCER_DISTANCE: usize = 2048;
const MAX_SIBLING_DISTANCE: usize = 48;
/// Work on fewer elements stays in the cache and on one thread, however it is arranged.
const SMALL_ELEMENTS: i64 = 16 << 10;
/// Larger work needs enough rows to share among threads, and rows long enough to fill a vector.
const MIN_ROWS: i64 = 4;
const MIN_ROW_LENGTH: i64 = 16;
/// Work that is this many times smaller than the rest of its kernel may be arranged in any way.
const MINOR_PART: i64 = 16;

/// A candidate merge: two tasks that touch the same buffer.
struct Link {
    earlier: usize,
    later: usize,
    buffer: Buffer,
    /// Whether the earlier task only reads the buffer (horizontal fusion), rather than producing
    /// it.
    are_siblings: bool,
}

struct Grouping<'a> {
    shapes: &'a Shapes,
    target: Target,
    buffers: &'a Buffers,
    tasks: &'a mut [Task],
    before: &'a mut [Vec<usize>],
    order: &'a mut [usize],
    live: &'a mut LiveBytes,
    position: Vec<usize>,
    /// A union-find forest: the task that each task was merged into, or the task itself.
    leader: Vec<usize>,
    /// The merges already tried: the pair, the linking buffer, and the number of nests at the time.
    /// A pair is tried again only after it has grown.
    tried: FxHashSet<([usize; 2], Buffer, usize)>,
}

/// Merges tasks, and updates the dependencies (`before`) and the order to match. A task that is
/// merged into another becomes [`Action::Nothing`].
pub fn group(
    shapes: &Shapes,
    target: Target,
    tasks: &mut Tasks,
    before: &mut [Vec<usize>],
    order: &mut [usize],
    live: &mut LiveBytes,
) {
    let Tasks { list: tasks, buffers, .. } = tasks;
    let mut position = vec![0; tasks.len()];
    order.iter().enumerate().for_each(|(place, &id)| position[id] = place);
    let mut links = links(tasks, &position);
    links.sort_by_cached_key(|link| {
        (Reverse(buffers[link.buffer].bytes(shapes)), link.are_siblings)
    });
    let leader = (0..tasks.len()).collect();
    let mut grouping = Grouping {
        shapes,
        target,
        buffers,
        tasks,
        before,
        order,
        live,
        position,
        leader,
        tried: FxHashSet::default(),
    };
    // Two rounds: a merge that a third task blocked may succeed once that task has joined either
    // side.
    for _ in 0..2 {
        links.retain(|link| grouping.merge(link).is_none());
    }
    for id in 0..grouping.before.len() {
        let leaders = grouping.before[id].iter().map(|&earlier| grouping.find(earlier));
        grouping.before[id] = leaders.filter(|&earlier| earlier != id).collect();
    }
}

fn links(tasks: &[Task], position: &[usize]) -> Vec<Link> {
    let uses = Uses::new(tasks);
    let mut links = Vec::new();
    for (buffer, readers) in
        uses.readers.iter().chain(uses.writers.iter().filter(|(b, _)| uses.readers[*b].is_empty()))
    {
        let writers = &uses.writers[buffer];
        let mut users: Vec<usize> = writers.iter().chain(readers).copied().collect();
        users.retain(|&id| tasks[id].nests().iter().any(|nest| !nest.ordered));
        users.sort_by_key(|&id| position[id]);
        users.dedup();
        let mut earlier_writers = Vec::new();
        let mut earlier_readers = Vec::new();
        for later in users {
            for (earlier, are_siblings) in [(&earlier_writers, false), (&earlier_readers, true)] {
                let partners = earlier.iter().rev().take(MAX_PARTNERS);
                links.extend(partners.map(|&earlier| Link {
                    earlier,
                    later,
                    buffer,
                    are_siblings,
                }));
            }
            let list = if writers.binary_search(&later).is_ok() {
                &mut earlier_writers
            } else {
                &mut earlier_readers
            };
            list.push(later);
        }
    }
    links
}

impl Grouping<'_> {
    fn find(&self, mut id: usize) -> usize {
        while self.leader[id] != id {
            id = self.leader[id];
        }
        id
    }

    fn merge(&mut self, link: &Link) -> Option<()> {
        let mut pair = [self.find(link.earlier), self.find(link.later)];
        pair.sort_by_key(|&id| self.position[id]);
        let [first, second] = pair;
        if first == second {
            return Some(());
        }
        let start = self.position[first];
        let end = self.position[second];
        let sides = pair.map(|id| self.tasks[id].nests());
        let all = || sides.into_iter().flatten();
        if end - start
            > if link.are_siblings { MAX_SIBLING_DISTANCE } else { MAX_PRODUCER_DISTANCE }
            || all().count() > MAX_NESTS
            || all().map(|nest| nest.exprs.len()).sum::<usize>() > MAX_EXPRS
            || !self.tried.insert((pair, link.buffer, all().count()))
        {
            return None;
        }
        let nests = self.join(sides, link).or_else(|| self.join_columns(sides, link))?;
        let needed = self.needed_between(first, second)?;
        let mut stretch = self.order[start..=end].to_vec();
        if needed.contains(&true) {
            stretch[..end - start].sort_by_key(|&id| !needed[self.position[id] - start]);
        }
        if !self.live.merge(pair, start, &stretch) {
            tracing::debug!(target: "fusion", "nests that touch {} stay apart, to save memory", link.buffer);
            return None;
        }
        let grid = &nests[0].extents[..nests[0].grid];
        tracing::debug!(target: "fusion", "{} nests that touch {} share the grid {grid:?}", nests.len(), link.buffer);
        self.tasks[first].action = Action::Kernel(nests);
        self.tasks[second].action = Action::Nothing;
        self.leader[second] = first;
        let inherited = std::mem::take(&mut self.before[second]);
        self.before[first].extend(inherited);
        self.order[start..=end].copy_from_slice(&stretch);
        (start..end).for_each(|place| self.position[self.order[place]] = place);
        Some(())
    }

    fn join(&self, sides: [&[Nest]; 2], link: &Link) -> Option<Vec<Nest>> {
        let (layouts, grid) = self.line_up(sides, link)?;
        let [mut nests, more] = [0, 1].map(|side| regrid(sides[side], &layouts[side], grid));
        nests.iter().all(|a| more.iter().all(|b| a.can_share_grid_with(b, self.shapes))).then(
            || {
                nests.extend(more);
                nests
            },
        )
    }

    fn join_columns(&self, [a, b]: [&[Nest]; 2], link: &Link) -> Option<Vec<Nest>> {
        if self.target != Target::Cpu {
            return None;
        }
        match (by_rows(self.shapes, a), by_rows(self.shapes, b)) {
            (Some(a), None) => self.join([&a, b], link),
            (None, Some(b)) => self.join([a, &b], link),
            _ => None,
        }
    }

    /// Marks the positions from `first` up to `second` whose tasks `second` depends on, and which
    /// must therefore move before the merged task. `None` if one of them depends on `first`, since
    /// the merge would then make a cycle.
    fn needed_between(&self, first: usize, second: usize) -> Option<Vec<bool>> {
        let start = self.position[first];
        let mut needed = vec![false; self.position[second] - start];
        let mut todo = vec![second];
        while let Some(id) = todo.pop() {
            for earlier in self.before[id]
                .iter()
                .map(|&earlier| self.find(earlier))
                .filter(|&earlier| earlier != id)
            {
                if earlier == first && id != second {
                    return None;
                }
                if self.position[earlier] > start
                    && !std::mem::replace(&mut needed[self.position[earlier] - start], true)
                {
                    todo.push(earlier);
                }
            }
        }
        Some(needed)
    }

    /// Aligns the two grids by their accesses to the linking buffer. Returns each side's new axes
    /// and how many leading ones are shared, or `None` if the merge would not pay.
    fn line_up(&self, sides: [&[Nest]; 2], link: &Link) -> Option<([Vec<SubAxis>; 2], usize)> {
        let [Some(a), Some(b)] = sides.map(|nests| widest_access(nests, link.buffer)) else {
            return None;
        };
        let indices = [a, b];
        let mut parts = sides.map(|nests| SubAxis::identity(&nests[0].extents[..nests[0].grid]));
        let step = |side: usize, part: &SubAxis| &indices[side].steps[part.axis] * &part.scale;
        // Split each axis wherever one of the other side's starts or ends within it.
        for (side, other) in [(0, 1), (1, 0)] {
            let edges = parts[other]
                .iter()
                .flat_map(|part| [step(other, part), step(other, part) * &part.extent]);
            for edge in edges.filter(|edge| !edge.is(0)).collect::<Vec<_>>() {
                let halves = |part: &SubAxis| {
                    part.split(
                        &edge.exact_div(&step(side, part)).filter(|n| self.shapes.hint(n) > 0)?,
                    )
                };
                if let Some((place, halves)) =
                    parts[side].iter().enumerate().find_map(|(at, part)| Some((at, halves(part)?)))
                {
                    parts[side].splice(place..=place, halves);
                }
            }
        }
        let [ours, mut theirs] = parts;
        let mut shared: [Vec<SubAxis>; 2] = Default::default();
        let mut left = Vec::new();
        for part in ours {
            let is_same =
                |other: &SubAxis| other.extent == part.extent && step(1, other) == step(0, &part);
            match theirs.iter().position(is_same) {
                Some(place) => {
                    shared[0].push(part);
                    shared[1].push(theirs.remove(place));
                }
                None => left.push(part),
            }
        }
        let demoted = [left, theirs];
        if !self.is_profitable(sides, link, &shared, &demoted) {
            return None;
        }
        let grid = shared[0].len();
        shared.iter_mut().zip(demoted).for_each(|(parts, demoted)| parts.extend(demoted));
        Some((shared, grid))
    }

    /// Whether the merged kernel beats two. Each side keeps its `shared` axes on the grid, and runs
    /// its `demoted` ones as a loop, which must not cost it its threads or its vectors.
    fn is_profitable(
        &self,
        sides: [&[Nest]; 2],
        link: &Link,
        shared: &[Vec<SubAxis>; 2],
        demoted: &[Vec<SubAxis>; 2],
    ) -> bool {
        let count =
            |sizes: &[Size]| sizes.iter().map(|size| self.shapes.hint(size)).product::<i64>();
        let works =
            sides.map(|nests| nests.iter().map(|nest| count(&nest.extents)).max().unwrap_or(0));
        let work = works[0].max(works[1]);
        let is_link_large = 2 * count(&self.buffers[link.buffer].sizes) >= work;
        if demoted.iter().all(Vec::is_empty) {
            return is_link_large || !link.are_siblings || work <= SMALL_ELEMENTS;
        }
        let rows: i64 = shared[0].iter().map(|part| self.shapes.hint(&part.extent)).product();
        let has_reduction = sides.into_iter().flatten().any(Nest::reduces);
        let can_demote = |side: usize| {
            let (nests, Some(last)) = (sides[side], demoted[side].last()) else { return true };
            let crosses_rows = |access: &Access| {
                let steps = &access.index.steps;
                !steps[last.axis].is(0)
                    && shared[side].iter().any(|part| part.scale.is(1) && steps[part.axis].is(1))
            };
            let has_rows = last.axis + 1 == nests[0].grid
                && last.scale.is(1)
                && !nests.iter().flat_map(Nest::accesses).any(crosses_rows);
            let is_wide =
                has_rows && rows >= MIN_ROWS && self.shapes.hint(&last.extent) >= MIN_ROW_LENGTH;
            let is_minor = works[side] * MINOR_PART <= work && rows >= MIN_ROWS;
            !nests.iter().any(Nest::reduces)
                && (is_wide || is_minor || (has_reduction && work <= SMALL_ELEMENTS))
        };
        (is_link_large || (has_reduction && !link.are_siblings)) && can_demote(0) && can_demote(1)
    }
}

/// The access to `buffer` that varies along the most axes.
fn widest_access(nests: &[Nest], buffer: Buffer) -> Option<&Index> {
    let accesses = nests.iter().flat_map(Nest::accesses).filter(|access| access.buffer == buffer);
    accesses.map(|access| &access.index).min_by_key(|index| Reverse(index.varying_axes()))
}

fn regrid(nests: &[Nest], parts: &[SubAxis], grid: usize) -> Vec<Nest> {
    let mut nests = nests.to_vec();
    for nest in &mut nests {
        let parts = [parts, &SubAxis::identity(&nest.extents)[nest.grid..]].concat();
        nest.rearrange(&parts, grid);
    }
    nests
}
