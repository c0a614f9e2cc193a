// The arithmetic of jobs.h on one vector or one scalar, shared so that all back ends are bitwise
// identical. It has no include guard. A back end includes it inside a namespace that defines:
//
//   Floats, Ints                     fp32 and int32 lanes, with the usual operators
//   splat, as_floats, as_ints        a constant in each lane, and bit casts
//   to_floats, to_ints               conversions, the second towards zero
//   round_to_fp16                    rounds to fp16, and converts back to fp32
//   And, IfThenElse, Max, Min, Mul, ShiftRight, Sqrt, Xor       as Highway defines them
//   SHARDLINE_VECTOR_INLINE          the specifiers of each function

SHARDLINE_VECTOR_INLINE Floats compute_abs(Floats values) {
  return as_floats(And(as_ints(values), splat(0x7fffffff)));
}

SHARDLINE_VECTOR_INLINE Floats round_to_bf16(Floats values) {
  const Ints input_bits = as_ints(values);
  const Ints nan_bits = splat(0x7fc00000);
  const Ints bits =
      IfThenElse(And(input_bits, splat(0x7fffffff)) > splat(0x7f800000), nan_bits, input_bits);
  const Ints lowest_kept_bit = And(ShiftRight<16>(bits), splat(1));
  return as_floats(And(bits + lowest_kept_bit + splat(0x7fff), splat(-0x10000)));
}

SHARDLINE_VECTOR_INLINE Floats reconstruct_bf16_master(Floats weight, Ints remainder) {
  // Adding `remainder` to an externally written zero or infinity would produce NaN.
  const Ints magnitude = And(as_ints(weight), splat(0x7fffffff));
  const auto is_finite_nonzero = And(magnitude > splat(0), magnitude < splat(0x7f800000));
  return as_floats(as_ints(weight) + IfThenElse(is_finite_nonzero, remainder, splat(0)));
}

SHARDLINE_VECTOR_INLINE Ints compute_bf16_remainder(Floats master, Floats weight) {
  const Ints magnitude_mask = splat(0x7fffffff);  // The signs are equal, except for NaN.
  const Ints remainder =
      And(as_ints(master), magnitude_mask) - And(as_ints(weight), magnitude_mask);
  return Min(Max(remainder, splat(-32767)), splat(32767));
}

SHARDLINE_VECTOR_INLINE Floats reconstruct_fp16_master(Floats weight, Floats master) {
  return IfThenElse(round_to_fp16(master) == weight, master, weight);
}

SHARDLINE_VECTOR_INLINE void update_moments(const AdamScalars& scalars, Floats g, Floats& m,
                                            Floats& v) {
  m = m + (g - m) * splat(scalars.one_minus_beta1);
  v = v * splat(scalars.beta2) + g * splat(scalars.one_minus_beta2) * g;
}

// Updates the master weight `p` and the moments `m` and `v` with the gradient `g`.
SHARDLINE_VECTOR_INLINE void apply_adam_update(const AdamScalars& scalars, float gradient_scale,
                                               Floats g, Floats& p, Floats& m, Floats& v) {
  g = g * splat(gradient_scale);
  if (scalars.coupled_weight_decay != 0) g = g + p * splat(scalars.coupled_weight_decay);
  update_moments(scalars, g, m, v);
  const Floats denominator = Sqrt(v) * splat(scalars.bias_correction2_rsqrt) + splat(scalars.eps);
  p = p * splat(scalars.decay_multiplier) - m * splat(scalars.step_size) / denominator;
}

// The codec of MomentBlock. Quantization calls compute_moment_level(), takes the absmax of the
// levels in the block as its scale, and then calls the remaining four functions in order.

template <Moment kMoment>
SHARDLINE_VECTOR_INLINE Floats dequantize_moment(Ints code, float scale) {
  constexpr float kStep = 1.0F / (kMaxCode<kMoment> * kMaxCode<kMoment>);
  const Floats root = to_floats(code);
  const Floats level = root * compute_abs(root) * splat(kStep) * splat(scale);
  return kMoment == Moment::kFirst ? level : level * level;
}

template <Moment kMoment>
SHARDLINE_VECTOR_INLINE Floats compute_moment_level(Floats value) {
  return kMoment == Moment::kFirst ? value : Sqrt(Min(value, splat(0x1p126F)));
}

template <Moment kMoment>
SHARDLINE_VECTOR_INLINE Floats compute_squared_code(Floats level, float inverse_scale) {
  constexpr float kMaxSquaredCode = kMaxCode<kMoment> * kMaxCode<kMoment>;
  const Floats scaled = compute_abs(level) * splat(inverse_scale) * splat(kMaxSquaredCode);
  return IfThenElse(scaled < splat(kMaxSquaredCode), scaled, splat(kMaxSquaredCode));
}

// Returns a value in [0, 1). It depends only on `level`, the step's `seed` and the element's
// `index` in its block, so the partitioning of a range does not affect it.
SHARDLINE_VECTOR_INLINE Floats generate_dither(Floats level, std::int32_t seed, Ints index) {
  const Ints lane_seed = Xor(splat(seed), Mul(index, splat(std::int32_t{0x297a2d39})));
  const Ints mixed = Mul(Xor(as_ints(level), lane_seed), splat(std::int32_t{0x2c1b3c6d}));
  return to_floats(And(ShiftRight<9>(mixed), splat(0x7fffff))) * splat(0x1p-23F);
}

// Rounds `root` to an adjacent integer whose square has the expected value `square`.
SHARDLINE_VECTOR_INLINE Floats round_stochastically(Floats square, Floats root, Floats dither) {
  const Floats lower = to_floats(to_ints(root));
  const Floats upper = lower + splat(1.0F);
  return IfThenElse(dither * (lower + upper) < square - lower * lower, upper, lower);
}

template <Moment kMoment>
SHARDLINE_VECTOR_INLINE Ints finalize_code(Floats code, Floats level) {
  if constexpr (kMoment == Moment::kFirst) {
    return to_ints(IfThenElse(level < splat(0.0F), splat(0.0F) - code, code));
  } else {
    return to_ints(IfThenElse(level > splat(0.0F), Max(code, splat(1.0F)), code));
  }
}
