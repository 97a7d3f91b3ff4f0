//! Arithmetic on slices, in forms that the compiler vectorizes. Results are the same on every instruction set.

/// Partial results that a reduction keeps side by side.
const WAYS: usize = 16;

/// `e^x` within 2 units in the last place. It is 0 below −87, and infinite above 88.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    /// Adding this leaves the nearest integer in the low bits.
    const ROUND: f32 = 12_582_912.0;
    /// The leading bits of ln 2, whose product with the exponent is exact, and the rest.
    const LN_2: (f32, f32) = (355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32);
    let bounded = x.clamp(-87.0, 88.0);
    let rounded = bounded * std::f32::consts::LOG2_E + ROUND;
    let exponent = rounded - ROUND;
    let rest = bounded - exponent * LN_2.0 - exponent * LN_2.1;
    let mut series = 1.0 / 5040.0;
    for term in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series * rest + term;
    }
    let power = f32::from_bits((rounded.to_bits() << 23).wrapping_add(1f32.to_bits()));
    let result = if x > 88.0 { f32::INFINITY } else { series * power };
    if x < -87.0 { 0.0 } else { result }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

/// `cap · tanh(x / cap)`, within a few units in the last place of `cap`.
#[inline(always)]
pub fn soft_cap(x: f32, cap: f32) -> f32 {
    cap * (2.0 * sigmoid(2.0 * x / cap) - 1.0)
}

#[inline(always)]
pub fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

/// Combines `term(value)` over all values, in an order that depends only on their count.
#[inline(always)]
fn reduce(values: &[f32], empty: f32, term: impl Fn(f32) -> f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let mut ways = [empty; WAYS];
    let (chunks, rest) = values.as_chunks::<WAYS>();
    for chunk in chunks {
        for way in 0..WAYS {
            ways[way] = combine(ways[way], term(chunk[way]));
        }
    }
    // Keeps the compiler from narrowing the loop above to suit the tree below.
    let mut ways = std::hint::black_box(ways);
    for width in [8, 4, 2, 1] {
        for way in 0..width {
            ways[way] = combine(ways[way], ways[way + width]);
        }
    }
    let mut result = ways[0];
    for &value in rest {
        result = combine(result, term(value));
    }
    result
}

#[inline(always)]
pub fn sum_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    reduce(values, 0.0, term, |a, b| a + b)
}

/// For slices of one length.
#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut ways = [0.0; WAYS];
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<WAYS>(), b.as_chunks::<WAYS>());
    for (a, b) in a.iter().zip(b) {
        for way in 0..WAYS {
            ways[way] += a[way] * b[way];
        }
    }
    a_rest.iter().zip(b_rest).fold(sum_of(&ways, |way| way), |sum, (a, b)| sum + a * b)
}

/// The largest term, ignoring NaN.
#[inline(always)]
pub fn max_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    reduce(values, f32::NEG_INFINITY, term, |a, b| if b > a { b } else { a })
}

#[inline(always)]
pub fn scale(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

/// `out += factor · values`
#[inline(always)]
pub fn add_scaled(out: &mut [f32], factor: f32, values: &[f32]) {
    for (out, value) in out.iter_mut().zip(values) {
        *out += factor * value;
    }
}

/// `1 / sqrt(mean(values²) + eps)`
#[inline(always)]
pub fn rms_factor(values: &[f32], eps: f32) -> f32 {
    1.0 / (sum_of(values, |x| x * x) / values.len() as f32 + eps).sqrt()
}

/// `values = weight · values / sqrt(mean(values²) + eps)`
#[inline(always)]
pub fn rms_norm(values: &mut [f32], weight: &[f32], eps: f32) {
    weigh(values, rms_factor(values, eps), weight);
}

/// `values = values · factor · weight`
#[inline(always)]
pub fn weigh(values: &mut [f32], factor: f32, weight: &[f32]) {
    for (value, weight) in values.iter_mut().zip(weight) {
        *value = *value * factor * weight;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_matches_the_standard_library() {
        for x in (-87_000..=88_000).map(|step| step as f32 / 1000.0) {
            let error = f64::from(exp(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 2.0 * f64::from(f32::EPSILON), "exp({x}) is off by {error}");
        }
        assert_eq!([exp(0.0), exp(-100.0), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
        assert!(exp(f32::NAN).is_nan());
        assert_eq!(silu(1e30), 1e30);
        assert_eq!(silu(-1e30), 0.0);
    }
}
