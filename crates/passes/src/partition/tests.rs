//! Tests of what the partitioner saves and recomputes, on small joint graphs written as text.

use cranelift_entity::EntityRef;

use super::*;

/// `exp(sin(x))`, whose backward reads `cos(x)` and the result.
const CHAIN: &str = "
    x: f32[64, 64] = input()
    s: f32[64, 64] = sin(x)
    e: f32[64, 64] = exp(s)
    total: f32[1, 1] = reduce<sum, 0, 1>(e)
    g: f32[1, 1] = input()
    spread: f32[64, 64]{0, 0} = view(g)
    ds: f32[64, 64] = mul(spread, e)
    c: f32[64, 64] = cos(x)
    dx: f32[64, 64] = mul(ds, c)
    return total, dx";

/// `sin(x @ w)`, for the gradient of the product.
const PRODUCT: &str = "
    x: f32[64, 64] = input()
    w: f32[64, 64] = input()
    h: f32[64, 64] = aten::mm(x, w)
    y: f32[64, 64] = sin(h)
    g: f32[64, 64] = input()
    c: f32[64, 64] = cos(h)
    dh: f32[64, 64] = mul(g, c)
    return y, dh";

fn joint(text: &str, primals: usize, results: usize) -> Joint {
    Joint { graph: text.parse().unwrap(), primals, results, has_several_nodes: false }
}

fn saved(joint: Joint, budget: f64) -> Vec<Port> {
    let shared: Vec<_> = (0..joint.primals).map(Port::Input).collect();
    let (forward, split) = joint.split(&shared, &[], budget);
    let backward = split.backward(&[0], &|_| true);
    forward.verify().and(backward.graph.verify()).unwrap();
    let ports = backward
        .sources
        .iter()
        .filter_map(|it| if let BackwardInput::Saved(port) = it { Some(*port) } else { None });
    let mut ports: Vec<_> = ports.collect();
    ports.sort_by_key(|port| format!("{port:?}"));
    ports
}

#[test]
fn pointwise_work_is_repeated_from_the_input() {
    assert_eq!(saved(joint(CHAIN, 1, 1), 1.0), [Port::Input(0)]);
}

#[test]
fn an_input_that_eager_does_not_save_is_not_saved_by_reference() {
    let (_, split) = joint(CHAIN, 1, 1).split(&[], &[], 1.0);
    assert!(
        !split.backward(&[0], &|_| true).sources.contains(&BackwardInput::Saved(Port::Input(0)))
    );
}

#[test]
fn a_product_is_saved() {
    assert_eq!(saved(joint(PRODUCT, 2, 1), 1.0), [Port::Output(1)]);
}

#[test]
fn a_budget_repeats_the_product() {
    assert_eq!(saved(joint(PRODUCT, 2, 1), 0.0), [Port::Input(0), Port::Input(1)]);
}

#[test]
fn a_checkpoint_repeats_the_product() {
    let mut joint = joint(PRODUCT, 2, 1);
    (2..4).for_each(|node| joint.graph.nodes[NodeId::new(node)].origin.checkpoint = 1);
    assert_eq!(saved(joint, 1.0), [Port::Input(0), Port::Input(1)]);
}

#[test]
fn a_random_draw_is_saved_whatever_the_budget() {
    let text = PRODUCT.replace("aten::mm", "aten::normal.Tensor_Tensor<random>");
    assert_eq!(saved(joint(&text, 2, 1), 0.0), [Port::Output(1)]);
}

#[test]
fn only_what_the_backward_reads_counts_as_shared() {
    assert_eq!(joint(CHAIN, 1, 1).ports_read(&[0]), [Port::Input(0)]);
    assert_eq!(joint(PRODUCT, 2, 1).ports_read(&[0]), []);
}

#[test]
fn an_undefined_tangent_gives_no_gradient_and_runs_nothing() {
    let text = "
        x: f32[8] = input()
        y: f32[8] = sqrt(x)
        first: f32[8] = input()
        second: f32[8] = input()
        steep: f32[8] = div(second, y)
        both: f32[8] = add(first, steep)
        return y, both, steep";
    let (_, split) = joint(text, 1, 1).split(&[], &[], 1.0);
    let backward = split.backward(&[0, 1], &|tangent| tangent == 0);
    assert_eq!(backward.gradients, [Some(0), None]);
    assert!(!backward.graph.to_string().contains("div"));
}
