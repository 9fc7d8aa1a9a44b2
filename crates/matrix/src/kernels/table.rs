//! The macros with which an instruction set implements the SIMD traits and fills its table of kernels.

/// Defines inlined unsafe methods whose bodies are one expression each.
macro_rules! methods {
    ($(fn $name:ident($($parameters:tt)*) $(-> $result:ty)? = $body:expr;)*) => {
        $(#[inline(always)] unsafe fn $name($($parameters)*) $(-> $result)? { $body })*
    };
}

/// Wraps a generic kernel in a function that is compiled with the given target features.
macro_rules! compiled {
    ([$($features:literal)?], $kernel:expr, $job:ty) => {{
        $(#[target_feature(enable = $features)])?
        unsafe fn compiled(job: &mut $job) {
            $kernel(job)
        }
        compiled
    }};
}

macro_rules! multiplier {
    ($features:tt, $vector:ty, $lane:ty, [$($vectors:literal),*], [$($rows:literal),*]) => {
        Multiplier {
            lanes: <$vector>::LANES,
            tiles: &[$([
                compiled!($features, multiply::tile::<$vector, 1, $vectors>, Tile<$lane>),
                compiled!($features, multiply::tile::<$vector, 2, $vectors>, Tile<$lane>),
                compiled!($features, multiply::tile::<$vector, 3, $vectors>, Tile<$lane>),
                compiled!($features, multiply::tile::<$vector, 4, $vectors>, Tile<$lane>),
                compiled!($features, multiply::tile::<$vector, 5, $vectors>, Tile<$lane>),
                compiled!($features, multiply::tile::<$vector, 6, $vectors>, Tile<$lane>),
            ]),*],
            dots: &[$(compiled!($features, multiply::dots::<$vector, $rows>, Dots<$lane>)),*],
            transfer: compiled!($features, transfer::transfer::<$vector>, Transfer<$lane>),
        }
    };
}

/// Every kernel for one instruction set. The lists give the shapes of tiles that fit its registers.
macro_rules! kernels {
    ($features:tt, $single:ty, $double:ty, tile_vectors: $vectors:tt, dot_rows: $rows:tt) => {
        Kernels {
            single: multiplier!($features, $single, f32, $vectors, $rows),
            double: multiplier!($features, $double, f64, $vectors, $rows),
            widen: compiled!($features, narrow::widen::<$single>, Widen),
            narrow_dots: [
                compiled!($features, narrow::dots::<$single, 1>, NarrowDots),
                compiled!($features, narrow::dots::<$single, 2>, NarrowDots),
            ],
            integer_tiles: None,
            softmax: compiled!($features, softmax::softmax::<$single>, Softmax),
            softmax_gradient: compiled!($features, softmax::gradient::<$single>, SoftmaxGradient),
            cell: compiled!($features, cell::step::<$single>, Cell),
            cell_gradient: compiled!($features, cell::gradient::<$single>, CellGradient),
            depthwise: compiled!($features, depthwise::depthwise::<$single>, Depthwise),
            accumulate: [
                compiled!($features, window::accumulate::<$single, false>, Accumulation),
                compiled!($features, window::accumulate::<$single, true>, Accumulation),
            ],
            scatter: compiled!($features, window::scatter::<$single>, Scatter),
            transform: compiled!($features, winograd::transform::<$single>, Transform),
            transform_filters: compiled!(
                $features,
                winograd::transform_filters::<$single>,
                FilterTransform
            ),
        }
    };
}
