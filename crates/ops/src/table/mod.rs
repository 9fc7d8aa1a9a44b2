//! The operator table's entries, one module for each family. The `_foreach_` forms, and the `_copy`
//! forms of views, are derived from those entries on first use.

mod activation;
mod arithmetic;
mod attention;
mod creation;
mod indexing;
mod loss;
mod math;
mod matrix;
mod movement;
mod normalization;
mod pooling;
mod random;
mod reduction;
mod resampling;
mod standalone;
mod views;

use std::sync::LazyLock;

use rustc_hash::FxHashMap;

use crate::entry::{Entry, Kind};
use crate::{Operator, overflow};

const FAMILIES: &[&[Entry]] = &[
    activation::ENTRIES,
    arithmetic::ENTRIES,
    attention::ENTRIES,
    creation::ENTRIES,
    indexing::ENTRIES,
    loss::ENTRIES,
    math::ENTRIES,
    matrix::ENTRIES,
    movement::ENTRIES,
    normalization::ENTRIES,
    pooling::ENTRIES,
    random::ENTRIES,
    reduction::ENTRIES,
    resampling::ENTRIES,
    views::ENTRIES,
];

/// Parts of the names of the entries whose rules ask `Builder::is_for_cuda`.
const DEPEND_ON_DEVICE: [&str; 3] =
    ["native_layer_norm", "native_batch_norm", "log_sigmoid_forward"];

/// The entries that have a `_foreach_` form of the same stem, with the overloads of that form.
const FOREACH: &[(&str, &[&str])] = &[
    ("add.Tensor mul.Tensor div.Tensor", &[".Scalar", ".ScalarList", ".List", ".Tensor"]),
    (
        "sub.Tensor lerp.Tensor maximum minimum clamp_min clamp_max",
        &[".Scalar", ".ScalarList", ".List"],
    ),
    ("pow.Scalar", &[".Scalar", ".ScalarList", ".List", ".ScalarAndTensor"]),
    ("addcmul addcdiv", &[".Scalar", ".ScalarList"]),
    ("norm.Scalar", &[".Scalar"]),
    (
        "abs acos asin atan ceil clone copy cos cosh erf exp expm1 floor frac log log10 log1p log2 max neg",
        &[""],
    ),
    ("reciprocal round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc zero", &[""]),
];

pub static OPERATORS: LazyLock<FxHashMap<Box<str>, Operator>> = LazyLock::new(|| {
    let mut operators = FxHashMap::default();
    let mut add = |name: String, kind, entry: &Entry| {
        let first_overflow_checked = name
            .trim_start_matches("_foreach_")
            .split('.')
            .next()
            .and_then(overflow::first_overflow_checked);
        let is_foreach = name.starts_with("_foreach_");
        let depends_on_device =
            !name.ends_with("backward") && DEPEND_ON_DEVICE.iter().any(|it| name.contains(it));
        let name = Box::from(if name.contains("::") { name } else { format!("aten::{name}") });
        operators.insert(
            Box::clone(&name),
            Operator {
                name,
                kind,
                rule: entry.rule,
                is_foreach,
                depends_on_device,
                first_overflow_checked,
            },
        );
    };
    for entry in FAMILIES.iter().copied().flatten() {
        for &name in entry.names {
            let (stem, overload) = name.split_at(name.find('.').unwrap_or(name.len()));
            add(name.into(), entry.kind, entry);
            if entry.kind == Kind::View && name != "as_strided" {
                add(format!("{stem}_copy{overload}"), Kind::Pure, entry);
            }
            let form =
                FOREACH.iter().find(|(names, _)| names.split(' ').any(|other| other == name));
            for overload in form.map_or(&[][..], |form| form.1) {
                add(format!("_foreach_{stem}{overload}"), entry.kind, entry);
            }
        }
    }
    operators
});

pub static STANDALONE: LazyLock<FxHashMap<Box<str>, Operator>> = LazyLock::new(|| {
    let entries = standalone::ENTRIES.iter();
    let named = entries.flat_map(|entry| entry.names.iter().map(move |name| (name, entry)));
    let operator = |(name, &Entry { kind, rule, .. }): (&&str, &Entry)| {
        let name = Box::<str>::from(format!("aten::{name}"));
        (
            name.clone(),
            Operator {
                name,
                kind,
                rule,
                is_foreach: false,
                depends_on_device: false,
                first_overflow_checked: None,
            },
        )
    };
    named.map(operator).collect()
});
