//! The fused attention operators of CUDA, which stay calls.
//!
//! Each forward gives its result, the logarithms of its rows' sums, and two parts of a generator's
//! state as `I64`. Lowering and the host convert between these and the schema's results.

use firesteel_ir::{DType, Size, TensorMeta};

use crate::builder::Tensor;
use crate::table::matrix::heads_inside;
use crate::{Result, layout, require};

/// The memory-efficient kernel pads its statistics to a multiple of this many queries.
const QUERY_BLOCK: i64 = 32;

operators! { b;
    #[Attends] "_scaled_dot_product_flash_attention" (query, key, value, _, _, gives_mask: bool) => {
        require(!gives_mask, "a mask for debugging")?;
        let result = like_query(query, key, value)?;
        vec![result, statistics(&query.sizes[..3]), state(&[2.into()]), state(&[])]
    };
    #[Attends] "_scaled_dot_product_cudnn_attention" (query, key, value, _, for_backward: bool, _, _, gives_mask: bool) => {
        require(!gives_mask, "a mask for debugging")?;
        let result = like_query(query, key, value)?;
        (result, for_backward.then(|| statistics(&query.sizes_with(3, Size::ONE))), vec![state(&[]); 2])
    };
    #[Attends] "_scaled_dot_product_efficient_attention" (query, key, value, _, for_backward: bool) => {
        let result = heads_inside(query.dtype, &like_query(query, key, value)?.sizes);
        let padded = (query.size(2) + (QUERY_BLOCK - 1)).floor_div(&QUERY_BLOCK.into()) * QUERY_BLOCK;
        let rows = [query.size(0), query.size(1), if for_backward { padded } else { Size::ZERO }];
        (result, statistics(&rows), vec![state(&[]); 2])
    };

    "_scaled_dot_product_flash_attention_backward" | "_scaled_dot_product_cudnn_attention_backward" (_, query, key, value) =>
        Vec::from([query, key, value].map(|x| layout::preserved(b.shapes, &x)));
    "_scaled_dot_product_efficient_attention_backward"
        (_, query, key, value, bias: Option<Tensor>, _, _, _, _, _, wanted: [bool; 4]) => (
            Vec::from([query, key, value].map(|x| heads_inside(x.dtype, &x.sizes))),
            bias.filter(|_| wanted[3]).map(|bias| TensorMeta::contiguous(bias.dtype, &bias.sizes)),
        );
}

/// The layout of the result, whose dimensions lie in memory in the order of the query's.
fn like_query(query: Tensor, key: Tensor, value: Tensor) -> Result<TensorMeta> {
    let is_alike = |x: &Tensor| x.rank() == 4 && x.dtype == query.dtype && !x.is_empty();
    require([query, key, value].iter().all(is_alike), "unlike or empty operands")?;
    let shapes = query.shapes();
    let same = layout::preserved(shapes, &query);
    if shapes.eq(&query.sizes[3], &value.sizes[3]) {
        return Ok(same);
    }
    let order = layout::order(&same.sizes, &[&same.strides], |a, b| shapes.lt(a, b));
    Ok(TensorMeta::dense(query.dtype, &query.sizes_with(3, value.size(3)), order.into_iter()))
}

fn statistics(sizes: &[Size]) -> TensorMeta {
    TensorMeta::contiguous(DType::F32, sizes)
}

fn state(sizes: &[Size]) -> TensorMeta {
    TensorMeta::contiguous(DType::I64, sizes)
}
