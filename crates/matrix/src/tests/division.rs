//! Counts the tasks into which large calls are divided, for more threads than a test can time.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use firesteel_ir::machine::Threads;
use firesteel_ir::{Graph, Op};

/// Notes the most tasks of any job, and runs none.
struct Counter {
    threads: usize,
    most_tasks: AtomicUsize,
}

impl Threads for Counter {
    fn count(&self) -> usize {
        self.threads
    }

    fn run(&self, tasks: usize, _: &(dyn Fn(usize) + Sync)) {
        assert!(tasks <= self.threads);
        self.most_tasks.fetch_max(tasks, Relaxed);
    }
}

/// Each case has the layouts of its arguments, and then a call. No convolution pads its images,
/// since the copy would be a job too.
const CASES: [(&str, &str); 16] = [
    (
        "f32[1, 256, 30, 30]{230400, 1, 7680, 256}; f32[256, 16, 3, 3]",
        "y: f32[1, 256, 28, 28]{200704, 1, 7168, 256} = aten::convolution(a, b, none, [1], [0], [1], false, [0], 16)",
    ),
    ("i8[512, 768]; i8[768, 768]{1, 768}", "y: i32[512, 768] = aten::_int_mm(a, b)"),
    ("f32[128, 768]; f32[768, 768]{1, 768}", "y: f32[128, 768] = aten::mm(a, b)"),
    ("f32[1, 4096]; f32[4096, 4096]{1, 4096}", "y: f32[1, 4096] = aten::mm(a, b)"),
    ("f32[8192, 256]; f32[256, 16]", "y: f32[8192, 16] = aten::mm(a, b)"),
    ("f32[3, 256, 256]; f32[3, 256, 256]", "y: f32[3, 256, 256] = aten::bmm(a, b)"),
    (
        "f32[1, 512, 7, 7]{25088, 1, 3584, 512}; f32[2048, 512, 1, 1]",
        "y: f32[1, 2048, 7, 7]{100352, 1, 14336, 2048} = aten::convolution(a, b, none, [1], [0], [1], false, [0], 1)",
    ),
    (
        "f32[1, 64, 58, 58]{215296, 1, 3712, 64}; f32[64, 64, 3, 3]",
        "y: f32[1, 64, 56, 56]{200704, 1, 3584, 64} = aten::convolution(a, b, none, [1], [0], [1], false, [0], 1)",
    ),
    (
        "f32[1, 256, 62, 62]{984064, 1, 15872, 256}; f32[256, 1, 7, 7]",
        "y: f32[1, 256, 56, 56]{802816, 1, 14336, 256} = aten::convolution(a, b, none, [1], [0], [1], false, [0], 256)",
    ),
    (
        "f32[32, 32, 30, 30]{28800, 1, 960, 32}; f32[32, 3, 32, 32]; f32[32, 3, 3, 3]",
        "_, y: f32[32, 3, 3, 3], _ = aten::convolution_backward(a, b, c, none, [1], [0], [1], false, [0], 1, [false, true, false])",
    ),
    (
        "f32[32, 32, 30, 30]{28800, 1, 960, 32}; f32[32, 32, 32, 32]{32768, 1, 1024, 32}; f32[32, 1, 3, 3]",
        "_, y: f32[32, 1, 3, 3], _ = aten::convolution_backward(a, b, c, none, [1], [0], [1], false, [0], 32, [false, true, false])",
    ),
    (
        "f32[32, 32, 30, 30]{28800, 1, 960, 32}; f32[32, 32, 32, 32]{32768, 1, 1024, 32}; f32[32, 1, 3, 3]",
        "y: f32[32, 32, 32, 32]{32768, 1, 1024, 32}, _, _ = aten::convolution_backward(a, b, c, none, [1], [0], [1], false, [0], 32, [true, false, false])",
    ),
    (
        "f32[1, 12, 128, 64]",
        "y: f32[1, 12, 128, 64], z: f32[1, 12, 128] = aten::_scaled_dot_product_flash_attention_for_cpu(a, a, a, 0.0, false, none, none)",
    ),
    (
        "f32[1, 8, 512, 64]; f32[1, 2, 512, 64]; f32[1, 8, 512]",
        "x: f32[1, 8, 512, 64], y: f32[1, 2, 512, 64], z: f32[1, 2, 512, 64] = aten::_scaled_dot_product_flash_attention_for_cpu_backward(a, a, b, b, a, c, 0.0, true, none, none)",
    ),
    ("f32[512, 4096]", "y: f32[512, 4096] = aten::cumsum(a, 1, none)"),
    ("f32[64, 4096]", "y: f32[64, 4096], z: i64[64, 4096] = aten::sort.stable(a, true, -1, false)"),
];

fn most_tasks(graph: &Graph, threads: usize) -> usize {
    let node = graph.nodes.values().next_back().unwrap();
    let Op::Call(operator) = &node.op else { unreachable!() };
    let meta = |value| graph.meta(value).clone();
    let args: Vec<_> = node.args.iter().map(|arg| arg.map(&mut |it| meta(*it))).collect();
    let results: Vec<_> = node.results.iter().map(|result| result.map(meta)).collect();
    let routine = crate::find_standalone(&operator.name, &args, &results, &graph.shapes).unwrap();
    let values = node.operands().into_iter().chain(node.results.iter().flatten().copied());
    let mut memory: Vec<_> =
        values.map(|value| vec![0u64; graph.bytes(value) as usize / 8 + 1]).collect();
    let pointers: Vec<_> = memory.iter_mut().map(|it| it.as_mut_ptr().cast()).collect();
    let counter = Counter { threads, most_tasks: 1.into() };
    // SAFETY: each tensor is dense, and has memory of its own.
    unsafe { routine.run(&pointers, &[], &counter, [None; 2]) };
    counter.most_tasks.into_inner()
}

#[test]
fn large_calls_use_three_quarters_of_many_threads() {
    for (arguments, call) in CASES {
        let inputs = arguments
            .split("; ")
            .zip('a'..)
            .map(|(meta, name)| format!("{name}: {meta} = input()\n"));
        let graph: Graph = (inputs.collect::<String>() + call).parse().unwrap();
        for threads in [16, 64] {
            let tasks = most_tasks(&graph, threads);
            assert!(4 * tasks >= 3 * threads, "{tasks} tasks for {threads} threads: {call}");
        }
    }
}
