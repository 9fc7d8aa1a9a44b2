//! Restates a view for another layout of its base.

use firesteel_ir::{Shapes, Size, TensorMeta};

use super::outermost_first;

/// A run of a base's dimensions that is evenly spaced in both of its layouts.
struct Run {
    size: Size,
    before: Size,
    after: Size,
    /// The furthest position along the run that the view reaches.
    reach: Size,
}

/// Restates `view` for a base whose layout has changed from `before` to `after`, so that it picks
/// the same elements. Gives `None` if no such strides are found.
///
/// Each stride of the view is split into steps along the base's runs. The result is correct only if
/// the view never steps past the end of one run into the next.
pub fn translate_view(
    view: &TensorMeta,
    before: &TensorMeta,
    after: &TensorMeta,
    shapes: &Shapes,
) -> Option<TensorMeta> {
    let mut runs: Vec<Run> = Vec::new();
    for dim in outermost_first(before, shapes).into_iter().filter(|&dim| !before.sizes[dim].is(1)) {
        let mut size = before.sizes[dim].clone();
        let before = before.strides[dim].clone();
        let after = after.strides[dim].clone();
        if let Some(outer) =
            runs.pop_if(|outer| outer.before == &size * &before && outer.after == &size * &after)
        {
            size = size * outer.size;
        }
        runs.push(Run { size, before, after, reach: Size::ZERO });
    }

    let mut bounded = Vec::new();
    let mut convert = |distance: &Size, times: Size| {
        let mut rest = distance.clone();
        let mut converted = Size::ZERO;
        for run in &mut runs {
            let both_constant = rest.as_const().and(run.before.as_const()).is_some();
            let steps =
                if both_constant { rest.floor_div(&run.before) } else { rest.split(&run.before).0 };
            rest = rest - &steps * &run.before;
            converted = converted + &steps * &run.after;
            run.reach = &run.reach + &steps * &times;
            bounded.push((Size::ZERO, steps));
        }
        rest.is(0).then_some(converted)
    };
    let offset = convert(&view.offset, Size::ONE)?;
    let strides = view.sizes.iter().zip(&view.strides).map(|(size, stride)| {
        if size.is(1) { Some(stride.clone()) } else { convert(stride, size - 1) }
    });
    let strides = strides.collect::<Option<_>>()?;

    bounded.extend(runs.into_iter().map(|run| (run.reach, run.size - 1)));
    // Test the example values first, so that giving up adds no guard.
    let fits = bounded.iter().all(|(low, high)| shapes.hint(low) <= shapes.hint(high))
        && bounded.iter().all(|(low, high)| shapes.le(low, high));
    fits.then(|| TensorMeta { strides, offset, ..view.clone() })
}
