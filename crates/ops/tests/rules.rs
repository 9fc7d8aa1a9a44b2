//! The table's rules on their own, with no PyTorch. `tests/kernels` compares their values with
//! eager's.

use firesteel_ir::{Arg, DType, Effect, Graph, Op, Shapes, TensorMeta};
use firesteel_ops::{Operator, Unsupported, find};

/// The operator and the arguments of the last node of a graph in text form.
fn last_call(text: &str) -> (&'static Operator, Vec<Arg<TensorMeta>>, Graph) {
    let graph: Graph = format!("{text}\nreturn").parse().unwrap();
    let node = graph.nodes.values().next_back().unwrap();
    let Op::Call(call) = &node.op else { panic!("the last node is not a call") };
    let args = node.args.iter().map(|arg| arg.map(&mut |value| graph.meta(*value).clone()));
    (find(&call.name).unwrap(), args.collect(), graph)
}

fn infer(text: &str) -> Result<Vec<Option<TensorMeta>>, Unsupported> {
    let (operator, args, graph) = last_call(text);
    operator.infer(&graph.shapes, &args, DType::F32)
}

/// Checks that the rule gives the layouts that the text declares for the last node's results.
#[track_caller]
fn check(text: &str) {
    let (.., graph) = last_call(text);
    let results = &graph.nodes.values().next_back().unwrap().results;
    let declared: Vec<_> = results.iter().map(|it| it.map(|it| graph.meta(it).clone())).collect();
    assert_eq!(infer(text).unwrap(), declared);
}

#[test]
fn operands_are_broadcast_and_promoted() {
    check("a: i64[3, 1] = input()\nb: f16[4] = input()\nc: f16[3, 4] = aten::add.Tensor(a, b, 1)");
    check("a: i32[3] = input()\nb: f32[3] = aten::div.Tensor(a, a)");
    check("a: f32[3] = input()\nb: bool[3] = aten::lt.Tensor(a, a)");
}

#[test]
fn a_scalar_widens_only_across_kinds_of_dtype() {
    check("a: bf16[3] = input()\nb: f64[] = input()\nc: bf16[3] = aten::mul.Tensor(a, b)");
    check("a: u8[3] = input()\nb: f32[3] = aten::mul.Tensor(a, 0.5)");
}

#[test]
fn an_elementwise_result_keeps_its_operands_order_in_memory() {
    check("a: f32[3, 4]{1, 3} = input()\nb: f32[3, 4]{1, 3} = aten::relu(a)");
    check("a: f32[3, 4]{2, 6} = input()\nb: f32[3, 4]{1, 3} = aten::relu(a)");
}

#[test]
fn sizes_stay_symbolic() {
    check(
        "symbols s0=5
        a: f32[s0, 4] = input()
        b: f32[2*s0, 4] = aten::cat([a, a], 0)",
    );
    check(
        "symbols s0=5
        a: i32[s0, 4] = input()
        b: i64[s0, 1] = aten::sum.dim_IntList(a, [-1], true, none)",
    );
}

#[test]
fn a_view_has_strides_and_its_copying_form_is_contiguous() {
    check("a: f32[3, 4] = input()\nb: f32[4, 3]{1, 4} = aten::t(a)");
    assert!(find("aten::t").unwrap().is_view() && !find("aten::t_copy").unwrap().is_view());
}

#[test]
fn a_foreach_form_applies_its_rule_to_each_item() {
    check(
        "a: f32[3] = input()
        b: f64[2, 2] = input()
        c: f32[3], d: f64[2, 2] = aten::_foreach_sqrt([a, b])",
    );
}

#[test]
fn what_eager_rejects_is_unsupported() {
    for call in ["add.Tensor(a, b, 1)", "mm(a, b)", "sum.dim_IntList(a, [2], false, none)"] {
        let text =
            format!("a: f32[2, 3] = input()\nb: f32[4, 5] = input()\nc: f32[] = aten::{call}");
        assert!(infer(&text).is_err(), "{call}");
    }
    let no_arguments = find("aten::relu").unwrap().infer(&Shapes::default(), &[], DType::F32);
    assert!(no_arguments.is_err() && find("aten::no_such_operator").is_none());
}

#[test]
fn only_integer_division_by_an_unknown_number_may_fail() {
    let may_fail = |dtype: &str, divisor: &str| {
        let text = format!("a: {dtype}[3] = input()\nb: {dtype}[3] = aten::remainder.{divisor}");
        let (operator, args, _) = last_call(&text);
        operator.may_fail(&args)
    };
    assert!(may_fail("i64", "Tensor(a, a)") && may_fail("i64", "Scalar(a, 0)"));
    assert!(!may_fail("i64", "Scalar(a, 2)") && !may_fail("f32", "Tensor(a, a)"));
}

#[test]
fn random_operators_have_an_effect() {
    assert_eq!(find("aten::randn").unwrap().foreign(&[]).effect, Some(Effect::Random));
    assert_eq!(find("aten::zeros").unwrap().foreign(&[]).effect, None);
}

#[test]
fn a_matrix_product_stays_a_call_and_an_activation_does_not() {
    for (call, is_decomposed) in [("mm(a, a)", false), ("silu(a)", true)] {
        let text = format!("a: f32[2, 2] = input()\nb: f32[2, 2] = aten::{call}");
        let (operator, _, mut graph) = last_call(&text);
        let node = graph.nodes.values().next_back().unwrap().clone();
        let result = graph.meta(node.results[0].unwrap()).clone();
        let values = operator.decompose(&mut graph, &node.args, &[Some(&result)], &node.origin);
        assert_eq!(values.is_some(), is_decomposed, "{call}");
    }
}
