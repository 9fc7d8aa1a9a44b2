//! Horizontal fusion: joins launches that run the same code on different tensors, such as an
//! optimizer's updates or the last stages of split reductions.
//!
//! [`plan`] holds such launches back until another step needs one of them. [`write`] gives a
//! function that takes the arrays of all the members, and in which each program finds its own.

use std::fmt::Write;

use firesteel_ir::schedule::Buffer;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Code;

/// The name of the function that does a member's work.
pub(crate) const MEMBER: &str = "member";
/// A kernel's parameters must fit in 4 KiB.
const MOST_POINTERS: usize = 480;
/// A launch that stores this much takes far longer to run than to start.
const MOST_STORED_BYTES: i64 = 512 << 20;
/// The most bytes of intermediates that may stay alive because their readers are held back.
const MOST_HELD_BYTES: i64 = 64 << 20;
/// Code that runs fewer times is not worth compiling in another form.
const FEWEST_USES: usize = 3;
/// In a batch of over `MANY_BLOCKS` blocks, each program takes `TURNS` of them, which pays for its
/// search for its arrays.
const MANY_BLOCKS: i64 = 8192;
const TURNS: i64 = 8;

/// What the members of a batch have in common.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Template {
    pub(crate) code: Code,
    /// The points that one call of the function handles.
    pub(crate) block: i64,
    /// Whether the function masks its points by the count that it is given.
    pub(crate) has_any_length: bool,
    pub(crate) is_count_aligned: bool,
}

pub struct Member {
    pub template: Template,
    pub(crate) points: i64,
}

/// What [`plan`] must know of a step.
#[derive(Default)]
pub struct Step<'a> {
    /// `None` for a step that cannot be held back.
    pub template: Option<&'a Template>,
    pub touched: Vec<Buffer>,
    pub written: Vec<Buffer>,
    pub stored_bytes: i64,
    /// The bytes of the intermediates that it reads.
    pub held_bytes: i64,
    pub may_fail: bool,
    /// Whether it must not run after a failure, since it writes an input or has an effect.
    pub is_irrevocable: bool,
}

/// A batch that is being held back.
#[derive(Default)]
struct Batch<'a> {
    template: Option<&'a Template>,
    members: Vec<usize>,
    touched: FxHashSet<Buffer>,
    written: FxHashSet<Buffer>,
    stored_bytes: i64,
    held_bytes: i64,
    may_fail: bool,
    /// The batches that must run first.
    after: Vec<usize>,
}

impl Batch<'_> {
    fn must_precede(&self, step: &Step<'_>) -> bool {
        self.may_fail && step.is_irrevocable
            || step.touched.iter().any(|buffer| self.written.contains(buffer))
            || step.written.iter().any(|buffer| self.touched.contains(buffer))
    }

    fn has_room_for(&self, step: &Step<'_>, template: &Template) -> bool {
        self.template == Some(template)
            && (self.members.len() + 1) * template.code.parameters.len() <= MOST_POINTERS
            && self.stored_bytes + step.stored_bytes <= MOST_STORED_BYTES
    }
}

#[derive(Default)]
struct Planner<'a> {
    /// By the step that began each. A batch depends only on those that began earlier.
    held: std::collections::BTreeMap<usize, Batch<'a>>,
    order: Vec<Vec<usize>>,
}

impl<'a> Planner<'a> {
    fn release(&mut self, id: usize) {
        if let Some(batch) = self.held.remove(&id) {
            batch.after.iter().for_each(|&earlier| self.release(earlier));
            self.order.push(batch.members);
        }
    }

    fn hold(&mut self, index: usize, step: &Step<'a>, template: &'a Template, after: Vec<usize>) {
        let first = after.last().map_or(0, |last| last + 1);
        let open = self.held.range(first..).find(|(_, batch)| batch.has_room_for(step, template));
        let batch = self.held.entry(open.map_or(index, |(id, _)| *id)).or_default();
        batch.template = Some(template);
        batch.members.push(index);
        batch.touched.extend(&step.touched);
        batch.written.extend(&step.written);
        batch.stored_bytes += step.stored_bytes;
        batch.held_bytes += step.held_bytes;
        batch.may_fail |= step.may_fail;
        batch.after.extend(after);
        while self.held.values().map(|batch| batch.held_bytes).sum::<i64>() > MOST_HELD_BYTES {
            let largest = self.held.iter().max_by_key(|(_, batch)| batch.held_bytes);
            self.release(*largest.expect("the bytes belong to a batch").0);
        }
    }
}

/// The steps in a new order, in lists of those that share a launch.
pub fn plan(steps: &[Step<'_>]) -> Vec<Vec<usize>> {
    let mut uses = FxHashMap::<&Template, usize>::default();
    steps.iter().filter_map(|step| step.template).for_each(|it| *uses.entry(it).or_default() += 1);
    let mut planner = Planner::default();
    for (index, step) in steps.iter().enumerate() {
        let earlier = planner.held.iter().filter(|(_, batch)| batch.must_precede(step));
        let earlier: Vec<usize> = earlier.map(|(id, _)| *id).collect();
        match step.template {
            Some(template)
                if uses[template] >= FEWEST_USES && step.held_bytes <= MOST_HELD_BYTES / 4 =>
            {
                planner.hold(index, step, template, earlier)
            }
            _ => {
                earlier.into_iter().for_each(|id| planner.release(id));
                planner.order.push(vec![index]);
            }
        }
    }
    while let Some(&id) = planner.held.keys().next() {
        planner.release(id);
    }
    planner.order
}

/// The function for members with one template, and the number of its programs. It takes the arrays
/// of each member in turn.
pub fn write(members: &[&Member]) -> (Code, i64) {
    let Template { code, block, has_any_length, .. } = &members[0].template;
    let count = |points: i64, block: i64| (points + block - 1) / block;
    let blocks: i64 = members.iter().map(|member| count(member.points, *block)).sum();
    let turns = if *has_any_length && blocks > MANY_BLOCKS { TURNS } else { 1 };
    let mut starts = vec![0];
    for member in members {
        starts.push(starts[starts.len() - 1] + count(member.points, block * turns));
    }

    let arrays: Vec<_> = (0..code.parameters.len()).map(|array| format!("a{array}")).collect();
    let of_member = |member| arrays.iter().map(move |array| format!("{array}_{member}"));
    let parameters = (0..members.len()).flat_map(of_member).collect::<Vec<_>>().join(", ");
    let name = format!("{}_batch", code.name);
    let mut source = format!("{}\n\n@triton.jit\ndef {name}({parameters}):\n", code.source);
    source += "    program = tl.program_id(0)\n";
    Search { members, starts: &starts, arrays: &arrays }.write(&mut source, 0..members.len(), 1);
    let arrays = arrays.join(", ");
    source += &match turns {
        1 => format!("    {MEMBER}(own, count, {arrays})\n"),
        _ => format!(
            "    end = tl.minimum(own * {turns} + {turns}, (count + {}) // {block})\n    \
             for turn in range(own * {turns}, end):\n        {MEMBER}(turn, count, {arrays})\n",
            block - 1
        ),
    };
    let parameters = members.iter().flat_map(|_| code.parameters.clone()).collect();
    (Code { name, source, parameters, ..code.clone() }, starts[members.len()])
}

/// Writes a binary search for the member that a program belongs to.
struct Search<'a> {
    members: &'a [&'a Member],
    /// The first program of each member.
    starts: &'a [i64],
    arrays: &'a [String],
}

impl Search<'_> {
    fn write(&self, source: &mut String, among: std::ops::Range<usize>, depth: usize) {
        let indent = "    ".repeat(depth);
        let first = among.start;
        if among.len() > 1 {
            let middle = first + among.len() / 2;
            _ = writeln!(source, "{indent}if program < {}:", self.starts[middle]);
            self.write(source, first..middle, depth + 1);
            _ = writeln!(source, "{indent}else:");
            return self.write(source, middle..among.end, depth + 1);
        }
        _ = writeln!(source, "{indent}own = program - {}", self.starts[first]);
        _ = writeln!(
            source,
            "{indent}count = tl.full([], {}, tl.int32)",
            self.members[first].points
        );
        for array in self.arrays {
            _ = writeln!(source, "{indent}{array} = {array}_{first}");
        }
    }
}

#[cfg(test)]
mod tests {
    use cranelift_entity::EntityRef;

    use super::*;

    fn template(name: &str) -> Template {
        let parameters = vec![("*fp32".into(), true); 2];
        let code = Code {
            name: name.into(),
            source: String::new(),
            parameters,
            warps: 1,
            has_races: false,
        };
        Template { code, block: 1, has_any_length: true, is_count_aligned: true }
    }

    fn copy(template: Option<&Template>, from: usize, to: usize) -> Step<'_> {
        let written = vec![Buffer::new(to)];
        Step { template, touched: vec![Buffer::new(from), written[0]], written, ..Step::default() }
    }

    #[test]
    fn chains_become_one_batch_for_each_link() {
        let [first, second] = ["first", "second"].map(template);
        let chain =
            |at: usize| [copy(Some(&first), at, at + 1), copy(Some(&second), at + 1, at + 2)];
        let steps: Vec<_> = [0, 10, 20].into_iter().flat_map(chain).collect();
        assert_eq!(plan(&steps), [vec![0, 2, 4], vec![1, 3, 5]]);
    }

    #[test]
    fn a_batch_runs_before_what_reads_its_results_or_overwrites_its_operands() {
        let template = template("copy");
        let member = |from, to| copy(Some(&template), from, to);
        let steps = [member(0, 1), member(2, 3), copy(None, 3, 4), member(5, 6), member(7, 5)];
        assert_eq!(plan(&steps), [vec![0, 1], vec![2], vec![3], vec![4]]);
    }

    #[test]
    fn checks_run_before_an_input_is_written() {
        let template = template("check");
        let check = |at: usize| Step { may_fail: true, ..copy(Some(&template), at, at + 1) };
        let steps =
            [check(0), check(2), Step { is_irrevocable: true, ..copy(None, 8, 9) }, check(4)];
        assert_eq!(plan(&steps), [vec![0, 1], vec![2], vec![3]]);
    }

    #[test]
    fn few_intermediates_are_kept_alive() {
        let template = template("copy");
        let held_bytes = MOST_HELD_BYTES / 4;
        let member = |at: usize| Step { held_bytes, ..copy(Some(&template), 2 * at, 2 * at + 1) };
        let lengths: Vec<_> =
            plan(&Vec::from_iter((0..7).map(member))).iter().map(Vec::len).collect();
        assert_eq!(lengths, [5, 2]);
    }
}
