//! Random graphs give the same elements when scheduled as when each node is evaluated alone.
//!
//! Elements are wrapping integers, so that answers are exact in any order. Symbols take other
//! values than their hints.

mod generate;
mod reference;

use firesteel_cpu::{Target, compile};
use firesteel_ir::Graph;
use firesteel_ir::machine::ScopedThreads;
use firesteel_ir::schedule::{Schedule, Work};

use crate::generate::{HINTS, Random};
use crate::reference::{Layout, call, evaluate};

/// The memory of the outputs and then of the inputs, or `None` if a step failed, which must leave
/// the inputs alone.
fn run(schedule: &Schedule, inputs: &[Vec<i64>], symbols: &[i64]) -> Option<Vec<Vec<i64>>> {
    let fresh =
        |meta: &firesteel_ir::TensorMeta| vec![i64::MIN; meta.span().eval(symbols) as usize];
    let mut memory: cranelift_entity::PrimaryMap<_, _> =
        schedule.buffers.values().map(fresh).collect();
    schedule
        .inputs
        .iter()
        .zip(inputs)
        .for_each(|(&buffer, contents)| memory[buffer].clone_from(contents));
    for step in &schedule.steps {
        match &step.work {
            Work::Kernel { kernel, arguments } => {
                let pointer = |(buffer, start): &(_, firesteel_ir::Size)| {
                    let bytes = start.eval(symbols) as isize
                        * schedule.buffers[*buffer].dtype.bytes() as isize;
                    memory[*buffer].as_mut_ptr().cast::<u8>().wrapping_offset(bytes)
                };
                let pointers: Vec<_> = arguments.iter().map(pointer).collect();
                let code = compile(kernel, &HINTS, Target::Portable).unwrap();
                // SAFETY: each argument is a whole buffer, and the schedule promises to stay within
                // them.
                if !unsafe { code.run(&pointers, symbols, &ScopedThreads(1)) } {
                    assert!(
                        schedule
                            .inputs
                            .iter()
                            .zip(inputs)
                            .all(|(&buffer, old)| memory[buffer] == *old)
                    );
                    return None;
                }
            }
            Work::Call { args, results, .. } => {
                let mut windows = Vec::new();
                args.iter().for_each(|arg| arg.visit(&mut |window| windows.push(window)));
                let target = results.first().copied().flatten().unwrap_or(windows[0].buffer);
                let layout = Layout::new(
                    if results.is_empty() { &windows[0].meta } else { &schedule.buffers[target] },
                    symbols,
                );
                for point in layout.points() {
                    let element = |at: usize| {
                        memory[windows[at].buffer]
                            [Layout::new(&windows[at].meta, symbols).at(&point)]
                    };
                    memory[target][layout.at(&point)] = call(element(0), element(1));
                }
            }
        }
    }
    Some(
        schedule
            .outputs
            .iter()
            .chain(&schedule.inputs)
            .map(|&buffer| memory[buffer].clone())
            .collect(),
    )
}

fn agree(seed: u64, graph: &Graph, random: &mut Random, cases: &[[i64; 2]]) {
    let for_gpu = firesteel_fuse::Target::Gpu { longest_row_bytes: 8192 };
    let schedules = [firesteel_fuse::schedule(graph), firesteel_fuse::schedule_for(graph, for_gpu)];
    let schedules = schedules.map(Result::unwrap);
    for (schedule, &symbols) in schedules.iter().flat_map(|it| std::iter::repeat(it).zip(cases)) {
        let fill = |&input| {
            (0..graph.meta(input).span().eval(&symbols))
                .map(|_| random.below(19) as i64 - 9)
                .collect()
        };
        let inputs: Vec<Vec<i64>> = graph.inputs.iter().map(fill).collect();
        let actual = run(schedule, &inputs, &symbols);
        let expected = evaluate(graph, &inputs, &symbols);
        assert!(
            actual == expected,
            "seed {seed} with symbols {symbols:?}\n{graph}\n{schedule}\n{actual:?}\n{expected:?}"
        );
    }
}

#[test]
fn column_sums_in_a_kernel_over_rows_agree() {
    let text = "
        v0: i64[2, 256, 256] = input()
        v1: i64[2, 256, 1] = reduce<max, 2>(v0)
        v2: i64[2, 256, 256]{256, 1, 0} = view(v1)
        v3: i64[2, 256, 256] = mul(v0, v2)
        v4: i64[1, 1, 256] = reduce<sum, 0, 1>(v3)
        v5: i64[2, 256, 256]{0, 0, 1} = view(v4)
        v6: i64[2, 256, 256] = sub(v0, v5)
        return v3, v6";
    let graph: Graph = text.parse().unwrap();
    assert!(firesteel_fuse::schedule(&graph).unwrap().to_string().contains("in order"));
    let for_gpu = firesteel_fuse::Target::Gpu { longest_row_bytes: 8192 };
    assert!(
        !firesteel_fuse::schedule_for(&graph, for_gpu).unwrap().to_string().contains("in order")
    );
    agree(0, &graph, &mut Random(0), &[HINTS]);
}

#[test]
fn schedules_agree_with_their_graphs() {
    let count =
        std::env::var("FIRESTEEL_RANDOM_GRAPHS").map_or(1000, |count| count.parse().unwrap());
    for seed in 0..count {
        let mut random = Random(seed);
        let graph = generate::graph(&mut random, 2 + seed as usize % 14);
        agree(seed, &graph, &mut random, &[HINTS, [2, 5], [4, 2]]);
    }
}
