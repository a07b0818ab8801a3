// The vector type of this build's instruction set, and arithmetic on it.
#pragma once

// The AMX kernels are the AVX-512 ones, but for the largest products.
#if defined(AVIARY_AMX)
#define AVIARY_AVX512
#elif defined(AVIARY_AMX_EMULATED)
#define AVIARY_AVX512_EMULATED
#endif

#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(AVIARY_ARM)
#include <arm_neon.h>
#endif

#define AVIARY_INLINE [[gnu::always_inline]] inline
#define AVIARY_UNROLL _Pragma("GCC unroll 16")

namespace aviary::AVIARY_ISA {

#if defined(AVIARY_AVX512) || defined(AVIARY_AVX512_EMULATED)
constexpr int kLanes = 16;
#elif defined(AVIARY_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
// These instruction sets multiply pairs of bfloat16s and quads of bytes directly, and have 32 registers.
#if defined(AVIARY_AVX512) || defined(AVIARY_AVX512_EMULATED) || defined(AVIARY_ARM)
constexpr bool kHasDots = true;
#else
constexpr bool kHasDots = false;
#endif
constexpr int kCacheLine = 64;
constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Words = uint16_t __attribute__((vector_size(4 * kLanes)));
using HalfShorts = int16_t __attribute__((vector_size(2 * kLanes)));
using QuarterBytes = int8_t __attribute__((vector_size(kLanes)));
// Two bfloat16 values a lane. A bfloat16 is the upper half of a float.
using Pairs = uint32_t __attribute__((vector_size(4 * kLanes)));

template <class Vector = Floats>
AVIARY_INLINE Vector load(const void* from) {
    Vector value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class Vector>
AVIARY_INLINE void store(void* to, Vector value) {
    std::memcpy(to, &value, sizeof value);
}

AVIARY_INLINE Floats splat(float value) { return value - Floats{}; }
AVIARY_INLINE Floats first_of(Pairs pairs) { return (Floats)(pairs << 16); }
AVIARY_INLINE Floats second_of(Pairs pairs) { return (Floats)(pairs & 0xffff0000u); }
AVIARY_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
AVIARY_INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
AVIARY_INLINE Floats size_of(Floats values) { return (Floats)((Pairs)values & 0x7fffffffu); }
AVIARY_INLINE Floats power_of_two_from(Floats least) { return (Floats)(((Pairs)least + 0x7fffff) & 0x7f800000); }

AVIARY_INLINE Ints lane_numbers() {
    static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load<Ints>(kNumbers);
}

// Lane i takes the value of lane i ^ Distance.
template <int Distance>
AVIARY_INLINE Floats swap_lanes(Floats values) {
#if defined(__clang__)
    return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
        return __builtin_shufflevector(values, values, (Lane ^ Distance)...);
    }(std::make_integer_sequence<int, kLanes>{});
#else
    return __builtin_shuffle(values, lane_numbers() ^ Distance);
#endif
}

AVIARY_INLINE Floats mul_add(Floats a, Floats b, Floats sum) {
#if defined(AVIARY_AVX512)
    return _mm512_fmadd_ps(a, b, sum);
#elif defined(AVIARY_AVX2)
    return _mm256_fmadd_ps(a, b, sum);
#elif defined(AVIARY_ARM)
    return vfmaq_f32(sum, a, b);
#else
    return a * b + sum;
#endif
}

// `mul_add` for a loop that needs every register. Free to move a sum, the compiler would spill some.
AVIARY_INLINE void mul_add_in_place(Floats a, Floats b, Floats& sum) {
#if defined(AVIARY_AVX2)
    Floats total = sum;
    asm volatile("vfmadd231ps %2, %1, %0" : "+x"(total) : "x"(a), "x"(b));
    sum = total;
#else
    sum = mul_add(a, b, sum);
#endif
}

// `second_of` for such a loop: its mask stays in memory.
AVIARY_INLINE Floats second_in_place(Pairs pairs) {
#if defined(AVIARY_AVX2)
    static constexpr Pairs kMask = Pairs{} + 0xffff0000u;
    asm volatile("vpand %1, %0, %0" : "+x"(pairs) : "m"(kMask));
    return (Floats)pairs;
#else
    return second_of(pairs);
#endif
}

// Left alone, the compiler would finish one chain of steps before it began the next.
AVIARY_INLINE void compute_now([[maybe_unused]] Floats& value) {
#if defined(AVIARY_AVX2)
    asm volatile("" : "+x"(value));
#endif
}

AVIARY_INLINE Floats dot_pairs(Pairs a, Pairs b, Floats sum) {
#if defined(AVIARY_AVX512)
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#elif defined(AVIARY_ARM)
    asm("" : "+w"(b));  // GCC 12 would write a constant as float16.
    return vbfdotq_f32(sum, (bfloat16x8_t)a, (bfloat16x8_t)b);
#else
    return mul_add(first_of(a), first_of(b), mul_add(second_of(a), second_of(b), sum));
#endif
}

// x86 multiplies unsigned bytes by signed ones, so there the weights are stored with this added.
#if defined(AVIARY_ARM)
constexpr int kByteBias = 0;
#else
constexpr int kByteBias = 128;
#endif

// Adds the products of each lane's four bytes.
AVIARY_INLINE Ints dot_bytes(Bytes weights, Bytes inputs, Ints sum) {
#if defined(AVIARY_AVX512)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));  // With the intrinsic, GCC 12 copies every sum.
#elif defined(AVIARY_ARM)
    sum = vdotq_s32(sum, (int8x16_t)weights, (int8x16_t)inputs);
#else
    for (int shift = 0; shift < 32; shift += 8) sum += (Ints)((Pairs)weights << shift >> 24) * ((Ints)((Pairs)inputs << shift) >> 24);
#endif
    return sum;
}

// Adds the products of each lane's two 16-bit values.
AVIARY_INLINE Ints dot_shorts(Shorts a, Shorts b, Ints sum) {
#if defined(AVIARY_AVX512)
    asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // Or the compiler would spill sums.
    return sum;
#elif defined(AVIARY_AVX2)
    asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));  // Or the compiler would spill sums.
    return sum;
#elif defined(AVIARY_PORTABLE) && defined(__x86_64__)
    return sum + (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#elif defined(AVIARY_ARM)
    return sum + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#else
    const auto low = [](Shorts pairs) { return (Ints)((Pairs)pairs << 16) >> 16; };
    return (Ints)((Pairs)sum + (Pairs)(low(a) * low(b)) + (Pairs)(((Ints)a >> 16) * ((Ints)b >> 16)));
#endif
}

// An addition that stays in its place among `dot_shorts`.
AVIARY_INLINE Shorts add_now(Shorts a, Shorts b) {
#if defined(AVIARY_AVX512)
    Shorts sum;
    asm volatile("vpaddw %2, %1, %0" : "=v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return (Shorts)((Words)a + (Words)b);
#endif
}

// The sum of each two products of an unsigned byte and a signed one. It must fit 16 bits.
AVIARY_INLINE Shorts dot_byte_pairs(Bytes sizes, Bytes factors) {
#if defined(AVIARY_AVX512)
    return (Shorts)_mm512_maddubs_epi16((__m512i)sizes, (__m512i)factors);
#elif defined(AVIARY_AVX2)
    return (Shorts)_mm256_maddubs_epi16((__m256i)sizes, (__m256i)factors);
#else
    return (Shorts)((Words)sizes & 255) * ((Shorts)((Words)factors << 8) >> 8) + (Shorts)((Words)sizes >> 8) * ((Shorts)factors >> 8);
#endif
}

AVIARY_INLINE Bytes look_up(const int8_t (&table)[16], Bytes indices) {
#if defined(AVIARY_AVX512)
    return (Bytes)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table)), (__m512i)indices);
#elif defined(AVIARY_AVX2)
    return (Bytes)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)indices);
#else
    for (size_t i = 0; i < sizeof indices; ++i) indices[i] = table[indices[i]];
    return indices;
#endif
}

AVIARY_INLINE Shorts widen_bytes(const void* from) {
#if defined(AVIARY_AVX512)
    return (Shorts)_mm512_cvtepi8_epi16(load<__m256i>(from));
#elif defined(AVIARY_AVX2)
    return (Shorts)_mm256_cvtepi8_epi16(load<__m128i>(from));
#else
    using HalfBytes = int8_t __attribute__((vector_size(2 * kLanes)));
    return __builtin_convertvector(load<HalfBytes>(from), Shorts);
#endif
}

AVIARY_INLINE Ints widen_shorts(const void* from) {
#if defined(AVIARY_AVX512)
    return (Ints)_mm512_maskz_cvtepi16_epi32(0xffff, load<__m256i>(from));
#elif defined(AVIARY_AVX2)
    return (Ints)_mm256_cvtepi16_epi32(load<__m128i>(from));
#else
    return __builtin_convertvector(load<HalfShorts>(from), Ints);
#endif
}

AVIARY_INLINE Ints widen_quarter(const void* from) {
#if defined(AVIARY_AVX512)
    return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from));
#elif defined(AVIARY_AVX2)
    return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
    return __builtin_convertvector(load<QuarterBytes>(from), Ints);
#endif
}

AVIARY_INLINE HalfShorts round_to_shorts(Floats values) { return __builtin_convertvector((Ints)(values + kRounder), HalfShorts); }

// The lanes of `low`, and then those of `high`.
AVIARY_INLINE Shorts round_to_shorts(Floats low, Floats high) {
#if defined(AVIARY_AVX512)
    const Words evens = (Words)((Pairs)lane_numbers() * 0x40004 + 0x20000);
    return (Shorts)_mm512_permutex2var_epi16((__m512i)(low + kRounder), (__m512i)evens, (__m512i)(high + kRounder));
#elif defined(AVIARY_AVX2)
    return (Shorts)_mm256_permute4x64_epi64(_mm256_packs_epi32(_mm256_cvtps_epi32(low), _mm256_cvtps_epi32(high)), 0xd8);
#else
    const HalfShorts halves[] = {round_to_shorts(low), round_to_shorts(high)};
    return load<Shorts>(halves);
#endif
}

AVIARY_INLINE QuarterBytes round_to_bytes(Floats values) {
#if defined(AVIARY_AVX512)
    return (QuarterBytes)_mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)(values + kRounder));
#else
    return __builtin_convertvector(round_to_shorts(values), QuarterBytes);
#endif
}

AVIARY_INLINE HalfShorts to_bfloat16(Floats values) {
#if defined(AVIARY_AVX512)
    return (HalfShorts)_mm512_cvtneps_pbh(values);
#elif defined(AVIARY_ARM)
    return (HalfShorts)vcvt_bf16_f32(values);
#else
    return __builtin_convertvector(((Pairs)values + 0x7fff + ((Pairs)values >> 16 & 1)) >> 16, HalfShorts);
#endif
}

// The lanes of `low`, and then those of `high`.
AVIARY_INLINE Pairs to_bfloat16(Floats low, Floats high) {
#if defined(AVIARY_AVX512)
    return (Pairs)_mm512_cvtne2ps_pbh(high, low);
#else
    const HalfShorts halves[] = {to_bfloat16(low), to_bfloat16(high)};
    return load<Pairs>(halves);
#endif
}

AVIARY_INLINE float from_bfloat16(uint16_t value) {
    const uint32_t bits = uint32_t{value} << 16;
    return load<float>(&bits);
}

template <int Distance = kLanes / 2>
AVIARY_INLINE float sum_of(Floats values) {
    if constexpr (Distance == 0) return values[0];
    else return sum_of<Distance / 2>(values + swap_lanes<Distance>(values));
}

template <int Distance = kLanes / 2>
AVIARY_INLINE float max_of(Floats values) {
    if constexpr (Distance == 0) return values[0];
    else return max_of<Distance / 2>(larger(values, swap_lanes<Distance>(values)));
}

// Whether the largest lane is between the two. Not if any is NaN.
AVIARY_INLINE bool peaks_between(Floats values, float low, float high) {
#if defined(AVIARY_AVX512)
    return _mm512_cmp_ps_mask(values, splat(low), _CMP_GT_OQ) && !_mm512_cmp_ps_mask(values, splat(high), _CMP_NLT_UQ);
#else
    return max_of(values) > low && max_of(values < high ? Floats{} : splat(1)) == 0;
#endif
}

// x - floor(x), and 0 for an infinity.
AVIARY_INLINE Floats fraction_of(Floats x) {
#if defined(AVIARY_AVX512)
    return _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#else
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::isinf(x[lane]) ? 0 : x[lane] - std::floor(x[lane]);
    return x;
#endif
}

AVIARY_INLINE Floats times_two_to_floor(Floats values, Floats x) {
#if defined(AVIARY_AVX512)
    return _mm512_maskz_scalef_ps(0xffff, values, x);
#else
    for (int lane = 0; lane < kLanes; ++lane) values[lane] *= std::exp2(std::floor(x[lane]));
    return values;
#endif
}

// `values` in the first `count` lanes, and `filler` in the rest.
AVIARY_INLINE Floats keep_first(Floats values, int count, float filler) { return lane_numbers() < count ? values : splat(filler); }

// e^x as 2^n * e^r with |r| <= ln(2) / 2. Exactly 0 below -87, and for NaN.
AVIARY_INLINE Floats exp(Floats x) {
    const Ints in_range = x > -87.f;
    x = x < 87.f ? x : splat(87.f);
    const Floats rounder = splat(kRounder);
    const Floats shifted = mul_add(x, splat(1.44269504f), rounder);
    const Floats n = shifted - rounder;
    const Floats r = mul_add(n, splat(2.12194440e-4f), mul_add(n, splat(-0.693359375f), x));
    Floats series = splat(1.f / 720);
    for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = mul_add(series, r, splat(term));
    return (Floats)(((Pairs)series + ((Pairs)shifted << 23)) & (Pairs)in_range);
}

constexpr int divide_up(int value, int divisor) { return (value + divisor - 1) / divisor; }
constexpr int round_up(int value, int multiple) { return divide_up(value, multiple) * multiple; }

// Calls `body.template operator()<count>()` for a run-time count from 1 to Most.
template <int Most, class Body>
AVIARY_INLINE void with_constant(int count, Body&& body) {
    if constexpr (Most > 1) {
        if (count < Most) return with_constant<Most - 1>(count, body);
    }
    body.template operator()<Most>();
}

}  // namespace aviary::AVIARY_ISA
