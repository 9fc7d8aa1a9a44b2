//! Random operators. They stay calls, so that one seed gives eager's numbers.

use firesteel_ir::{DType, MemoryFormat, Size, TensorMeta};

use crate::table::creation::{fresh, like};
use crate::{layout, require};

type Wanted = Option<DType>;
type Format = Option<MemoryFormat>;

operators! { b;
    #[FillsRandomly] "bernoulli_.float" | "uniform_" | "normal_" | "random_" | "random_.from" | "random_.to"
        | "exponential_" | "cauchy_" | "log_normal_" | "geometric_" (x) => x.meta.clone();

    #[Random] "rand" | "randn" (sizes: Vec<Size>, dtype: Wanted) => fresh(b, &sizes, dtype);
    #[Random] "rand_like" | "randn_like" (x, dtype: Wanted, _, _, _, format: Format) => like(x, dtype, format);
    #[Random] "normal.float_float" (_, _, sizes: Vec<Size>, _, dtype: Wanted) => fresh(b, &sizes, dtype);
    #[Random] "randperm" (count: Size, dtype: Wanted) => fresh(b, &[count], dtype.or(Some(DType::I64)));
    #[Samples] "randint" (_, sizes: Vec<Size>, dtype: Wanted) => fresh(b, &sizes, dtype.or(Some(DType::I64)));
    #[Samples] "randint.low" (_, _, sizes: Vec<Size>, dtype: Wanted) => fresh(b, &sizes, dtype.or(Some(DType::I64)));
    #[Samples] "randint_like" (x, _, dtype: Wanted, _, _, _, format: Format) => like(x, dtype, format);
    #[Samples] "randint_like.low_dtype" (x, _, _, dtype: Wanted, _, _, _, format: Format) => like(x, dtype, format);
    #[Samples] "bernoulli" | "bernoulli.p" | "poisson" | "normal.Tensor_float" (x) => fresh(b, &x.sizes, Some(x.dtype));
    #[Samples] "normal.float_Tensor" (_, x) => fresh(b, &x.sizes, Some(x.dtype));
    #[Samples] "normal.Tensor_Tensor" (mean, deviation) =>
        fresh(b, &layout::broadcast(b.shapes, [&mean.sizes[..], &deviation.sizes])?, Some(mean.dtype));
    #[Samples] "multinomial" (weights, count: Size) => {
        require(weights.rank() <= 2, "too many dimensions")?;
        fresh(b, &weights.sizes_with(weights.axis(-1)?, count), Some(DType::I64))
    };
    #[Random] "native_dropout" (x, _, training: Option<bool>) => {
        require(training != Some(false) && !x.is_empty(), "a dropout that draws nothing")?;
        (like(x, None, None)?, TensorMeta { dtype: DType::Bool, ..like(x, None, None)? })
    };
}
